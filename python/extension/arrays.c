// Calls the library on objects that have the buffer protocol, or on tensors given by address.
#include "module.h"

#include <stdbool.h>
#include <string.h>

#include "norms.h"
#include "torch_shim.h"

// Below this, giving up the GIL and taking it back would be much of the call's time.
enum { ELEMENTS_TO_RELEASE_GIL = 1 << 14 };

static const char POOL_NAME[] = "normkit.pool";

static void destroy_pool(PyObject *capsule) {
    normkit_pool_destroy(PyCapsule_GetPointer(capsule, POOL_NAME));
}

// A call holds a reference to its pool, so another thread may replace the pool meanwhile.
PyObject *make_pool(PyObject *module, PyObject *args) {
    long long threads = 0;
    if (!PyArg_ParseTuple(args, "L", &threads))
        return NULL;
    normkit_pool *pool = normkit_pool_create(threads);
    if (!pool)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(pool, POOL_NAME, destroy_pool);
    if (!capsule) {
        normkit_pool_destroy(pool);
        return NULL;
    }
    return Py_BuildValue("NL", capsule, (long long)normkit_pool_threads(pool));
}

// ---- Operands ----

struct field {
    const char *name;
    size_t offset;
};

#define F(name)                                                                                    \
    { #name, offsetof(normkit_forward_args, name) }
static const struct field forward_fields[] = {
    F(x),           F(y),        F(weight), F(bias),  F(mean),  F(rstd),    F(running_mean),
    F(running_var), F(residual), F(sum),    F(scale), F(shift), F(moments), {NULL, 0}};
#define B(name)                                                                                    \
    { #name, offsetof(normkit_backward_args, name) }
static const struct field backward_fields[] = {
    B(x),           B(dy),        B(weight),  B(mean),    B(rstd),
    B(dx),          B(dx_addend), B(dweight), B(dbias),   B(running_mean),
    B(running_var), B(bias),      B(scale),   B(shift),   B(dresidual),
    B(dscale),      B(dshift),    B(y),       B(moments), B(gradient_sums),
    {NULL, 0}};

struct buffers {
    int count;
    Py_buffer at[sizeof backward_fields / sizeof *backward_fields];
};

// (array, dtype)
static bool view_array(PyObject *operand, struct buffers *buffers, normkit_tensor *view) {
    PyObject *array = NULL;
    Py_buffer *buffer = &buffers->at[buffers->count];
    // Without PyBUF_FORMAT, which has no code for bfloat16.
    if (!PyArg_ParseTuple(operand, "Oi", &array, &view->dtype) ||
        PyObject_GetBuffer(array, buffer, PyBUF_STRIDES) != 0)
        return false;
    buffers->count++;
    view->data = buffer->buf;
    view->rank = buffer->ndim;
    for (int axis = 0; axis < buffer->ndim && axis < NORMKIT_MAX_RANK; axis++) {
        view->shape[axis] = buffer->shape[axis];
        view->strides[axis] = buffer->strides[axis] / buffer->itemsize;
    }
    return true;
}

// (address, dtype, shape, strides)
static bool view_address(PyObject *operand, normkit_tensor *view) {
    PyObject *address = NULL, *shape = NULL, *strides = NULL;
    if (!PyArg_ParseTuple(operand, "OiOO", &address, &view->dtype, &shape, &strides))
        return false;
    view->data = PyLong_AsVoidPtr(address);
    view->rank = (int32_t)PyTuple_Size(shape);
    bool empty = false;
    for (int axis = 0; axis < view->rank && axis < NORMKIT_MAX_RANK; axis++) {
        view->shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
        view->strides[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides, axis));
        empty |= view->shape[axis] == 0;
    }
    if (empty) // it must not pass for an absent one
        view->data = view;
    return !PyErr_Occurred();
}

static bool view_operands(PyObject *operands, const struct field *fields, void *args,
                          struct buffers *buffers) {
    PyObject *key = NULL, *operand = NULL;
    for (Py_ssize_t place = 0; PyDict_Next(operands, &place, &key, &operand);) {
        const char *name = PyUnicode_AsUTF8AndSize(key, NULL);
        const struct field *field = fields;
        while (name && field->name && strcmp(field->name, name) != 0)
            field++;
        if (!name || !field->name) {
            PyErr_SetObject(PyExc_KeyError, key);
            return false;
        }
        normkit_tensor *view = (normkit_tensor *)((char *)args + field->offset);
        if (!(PyTuple_Size(operand) == 2 ? view_array(operand, buffers, view)
                                         : view_address(operand, view)))
            return false;
    }
    return true;
}

// ---- Calls ----

// `where` is a pool, None for PyTorch's threads, or CUDA's (stream, workspace, workspace size).
static bool make_context(PyObject *where, normkit_context *context) {
    if (where == Py_None) {
        const char *missing = load_shim();
        if (missing)
            PyErr_Format(PyExc_RuntimeError, "this PyTorch lacks %s, which normkit needs", missing);
        else
            *context = torch_threads();
    } else if (PyTuple_Check(where)) {
        PyObject *stream = NULL, *workspace = NULL;
        Py_ssize_t size = 0;
        if (PyArg_ParseTuple(where, "OOn", &stream, &workspace, &size))
            *context = normkit_make_cuda_context(PyLong_AsVoidPtr(stream),
                                                 PyLong_AsVoidPtr(workspace), (size_t)size);
    } else {
        *context = normkit_make_pool_context(PyCapsule_GetPointer(where, POOL_NAME));
    }
    return !PyErr_Occurred();
}

// Two more numbers follow the norms', for a batch across processes. A merge's parts are x.
enum { OWN_PART = NORMS, MERGE_PARTS, FUNCTIONS };

static normkit_status dispatch(unsigned function, const normkit_context *context,
                               const normkit_forward_args *forward,
                               const normkit_backward_args *backward) {
    if (function == MERGE_PARTS)
        return normkit_merge_moments(context, &forward->x, &forward->moments);
    if (function == OWN_PART)
        return backward ? normkit_batch_norm_gradient_sums(context, backward)
                        : normkit_batch_norm_moments(context, forward);
    return backward ? norms[function].backward(context, backward)
                    : norms[function].forward(context, forward);
}

static bool is_large(const normkit_tensor *view) {
    double elements = 1;
    for (int axis = 0; axis < view->rank && axis < NORMKIT_MAX_RANK; axis++)
        elements *= (double)view->shape[axis];
    return elements >= ELEMENTS_TO_RELEASE_GIL;
}

// Returns 0, or without running the size of the workspace that CUDA needs and was not given.
static PyObject *run(unsigned function, normkit_context context,
                     const normkit_forward_args *forward, const normkit_backward_args *backward) {
    size_t needed = 0;
    normkit_status status = NORMKIT_OK;
    if (context.backend == NORMKIT_CUDA && !context.workspace) {
        normkit_context query = context;
        query.workspace_query = &needed;
        status = dispatch(function, &query, forward, backward);
    }
    if (status == NORMKIT_OK && needed == 0) {
        PyThreadState *state =
            is_large(backward ? &backward->dy : &forward->x) ? PyEval_SaveThread() : NULL;
        status = dispatch(function, &context, forward, backward);
        if (state)
            PyEval_RestoreThread(state);
    }
    if (status == NORMKIT_OK)
        return PyLong_FromSize_t(needed);
    PyErr_SetString(status == NORMKIT_OUT_OF_MEMORY  ? PyExc_MemoryError
                    : status == NORMKIT_DEVICE_ERROR ? PyExc_RuntimeError
                                                     : PyExc_ValueError,
                    normkit_last_error());
    return NULL;
}

PyObject *run_on_arrays(PyObject *module, PyObject *args) {
    normkit_forward_args forward = normkit_make_forward_args(0);
    normkit_context context;
    unsigned function = 0;
    int is_backward = 0;
    long long groups = 0;
    PyObject *where = NULL, *operands = NULL;
    if (!PyArg_ParseTuple(args, "IpOO!(dIILdiid)", &function, &is_backward, &where, &PyDict_Type,
                          &operands, &forward.eps, &forward.axes, &forward.flags, &groups,
                          &forward.momentum, &forward.round_to, &forward.activation,
                          &forward.negative_slope) ||
        !make_context(where, &context))
        return NULL;
    if (function >= FUNCTIONS)
        return PyErr_Format(PyExc_ValueError, "there is no function %u", function);

    normkit_backward_args backward = normkit_make_backward_args(forward.eps);
    backward.axes = forward.axes;
    backward.flags = forward.flags;
    backward.groups = forward.groups = groups;
    backward.round_to = forward.round_to;
    backward.activation = forward.activation;
    backward.negative_slope = forward.negative_slope;

    struct buffers buffers;
    buffers.count = 0;
    const bool viewed = is_backward ? view_operands(operands, backward_fields, &backward, &buffers)
                                    : view_operands(operands, forward_fields, &forward, &buffers);
    PyObject *result =
        viewed ? run(function, context, &forward, is_backward ? &backward : NULL) : NULL;
    for (int i = 0; i < buffers.count; i++)
        PyBuffer_Release(&buffers.at[i]);
    return result;
}
