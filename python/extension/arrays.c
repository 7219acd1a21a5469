// Calls the library on objects that have the buffer protocol.
#include "module.h"

#include "dlpack.h"
#include "request.h"

// threadpoolctl knows a library by a symbol that it exports.
Py_EXPORTED_SYMBOL const char normkit_extension = 0;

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

// What a DLPack capsule points to, since version 1. Before that, the tensor came first.
struct dlpack_versioned {
    uint32_t major_version, minor_version;
    void *unused[2];
    uint64_t flags;
    struct dlpack_tensor tensor;
};

static struct dlpack_tensor *open_capsule(PyObject *capsule) {
    if (!PyCapsule_IsValid(capsule, "dltensor_versioned"))
        return PyCapsule_GetPointer(capsule, "dltensor");
    struct dlpack_versioned *contents = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (contents->major_version == DLPACK_MAJOR_VERSION)
        return &contents->tensor;
    PyErr_Format(PyExc_BufferError, "its DLPack has version %u", contents->major_version);
    return NULL;
}

// Relabels bfloat16 as 16-bit integers, and returns whether it did.
PyObject *prepare_for_numpy(PyObject *module, PyObject *capsule) {
    enum { UNSIGNED_KIND = 1 };
    struct dlpack_tensor *tensor = open_capsule(capsule);
    if (!tensor)
        return NULL;
    const bool is_bfloat16 = tensor->kind == DLPACK_BFLOAT && tensor->bits == 16;
    if (is_bfloat16)
        tensor->kind = UNSIGNED_KIND;
    return PyBool_FromLong(is_bfloat16);
}

struct buffers {
    int count;
    Py_buffer at[MOST_OPERANDS];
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

static bool view_operands(PyObject *operands, struct request *request, struct buffers *buffers) {
    PyObject *name = NULL, *operand = NULL;
    for (Py_ssize_t place = 0; PyDict_Next(operands, &place, &name, &operand);) {
        const struct field *field = find_field(request, name);
        if (!field || !view_array(operand, buffers, view_in(request, field)))
            return false;
    }
    return true;
}

static PyObject *run(const struct request *request, normkit_pool *pool) {
    const normkit_context context = normkit_make_pool_context(pool);
    PyThreadState *state = pause_python(request);
    const normkit_status status =
        call_function(request->function, &context, request->forward, request->backward);
    resume_python(state);
    if (status == NORMKIT_OK)
        return Py_NewRef(Py_None);
    PyErr_SetString(status == NORMKIT_OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_ValueError,
                    normkit_last_error());
    return NULL;
}

PyObject *run_on_arrays(PyObject *module, PyObject *args) {
    struct request request;
    int backward = 0;
    PyObject *function = NULL, *capsule = NULL, *operands = NULL, *options = NULL;
    if (!PyArg_ParseTuple(args, "OpOO!O", &function, &backward, &capsule, &PyDict_Type, &operands,
                          &options) ||
        !start_request(&request, function, backward, options))
        return NULL;
    normkit_pool *pool = PyCapsule_GetPointer(capsule, POOL_NAME);
    struct buffers buffers;
    buffers.count = 0;
    PyObject *result =
        pool && view_operands(operands, &request, &buffers) ? run(&request, pool) : NULL;
    for (int i = 0; i < buffers.count; i++)
        PyBuffer_Release(&buffers.at[i]);
    return result;
}
