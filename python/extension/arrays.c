// Calls the library on objects that have the buffer protocol, without copying them.
#include "module.h"

#include <stdbool.h>

#include "norms.h"

// Below this, giving up the GIL and taking it back would be much of the call's time.
enum { BYTES_TO_RELEASE_GIL = 1 << 16 };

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

enum { MOST_OPERANDS = 11 };

struct call {
    PyObject *operands; // {name: (array, dtype)}
    int count;
    bool failed;
    Py_buffer buffers[MOST_OPERANDS];
};

// Leaves the tensor absent if the operand is, or once an operand has failed.
static void view_operand(struct call *call, const char *name, normkit_tensor *tensor) {
    PyObject *operand = call->failed ? NULL : PyDict_GetItemString(call->operands, name), *array;
    if (!operand)
        return;
    // Without PyBUF_FORMAT, which has no code for bfloat16.
    Py_buffer *buffer = &call->buffers[call->count];
    call->failed = !PyArg_ParseTuple(operand, "Oi", &array, &tensor->dtype) ||
                   PyObject_GetBuffer(array, buffer, PyBUF_STRIDES) != 0;
    if (call->failed)
        return;
    call->count++;
    tensor->data = buffer->buf;
    tensor->rank = buffer->ndim;
    for (int axis = 0; axis < buffer->ndim && axis < NORMKIT_MAX_RANK; axis++) {
        tensor->shape[axis] = buffer->shape[axis];
        tensor->strides[axis] = buffer->strides[axis] / buffer->itemsize;
    }
}

#define VIEW(call, args, field) view_operand(call, #field, &(args).field)

#define VIEW_COMMON(call, args)                                                                    \
    (VIEW(call, args, x), VIEW(call, args, weight), VIEW(call, args, mean),                        \
     VIEW(call, args, rstd), VIEW(call, args, running_mean), VIEW(call, args, running_var))

PyObject *run_on_arrays(PyObject *module, PyObject *args) {
    struct call call;
    normkit_forward_args forward = normkit_make_forward_args(0);
    unsigned norm = 0;
    int is_backward = 0;
    long long groups = 0;
    PyObject *capsule = NULL;
    if (!PyArg_ParseTuple(args, "IpOO!dIILd", &norm, &is_backward, &capsule, &PyDict_Type,
                          &call.operands, &forward.eps, &forward.axes, &forward.flags, &groups,
                          &forward.momentum))
        return NULL;
    normkit_pool *pool = PyCapsule_GetPointer(capsule, POOL_NAME);
    if (!pool)
        return NULL;
    if (norm >= NORMS)
        return PyErr_Format(PyExc_ValueError, "there is no norm %u", norm);

    normkit_backward_args backward = normkit_make_backward_args(forward.eps);
    backward.axes = forward.axes;
    backward.flags = forward.flags;
    backward.groups = forward.groups = groups;
    call.count = 0;
    call.failed = false;
    if (is_backward) {
        VIEW_COMMON(&call, backward);
        VIEW(&call, backward, dy);
        VIEW(&call, backward, dx);
        VIEW(&call, backward, dx_addend);
        VIEW(&call, backward, dweight);
        VIEW(&call, backward, dbias);
    } else {
        VIEW_COMMON(&call, forward);
        VIEW(&call, forward, y);
        VIEW(&call, forward, bias);
    }

    normkit_status status = NORMKIT_OK;
    if (!call.failed) {
        const normkit_context context = normkit_make_pool_context(pool);
        const bool large = call.count > 0 && call.buffers[0].len >= BYTES_TO_RELEASE_GIL;
        PyThreadState *state = large ? PyEval_SaveThread() : NULL;
        status = is_backward ? norms[norm].backward(&context, &backward)
                             : norms[norm].forward(&context, &forward);
        if (state)
            PyEval_RestoreThread(state);
    }
    for (int i = 0; i < call.count; i++)
        PyBuffer_Release(&call.buffers[i]);
    if (status != NORMKIT_OK)
        PyErr_SetString(status == NORMKIT_OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_ValueError,
                        normkit_last_error());
    return call.failed || status != NORMKIT_OK ? NULL : Py_NewRef(Py_None);
}
