#include "torch_tensors.h"

#include "module.h"
#include "request.h"

PyObject *refusal_class;
static const struct dlpack_exchange *exchange;
static PyObject *tensor_class, *parameter_class, *is_neg, *requires_grad, *address_attribute;
static PyObject *is_inference_mode_enabled;

bool require_shim(bool cuda) {
    const char *missing = load_shim();
    missing = !missing && cuda ? load_cuda_shim() : missing;
    if (missing)
        PyErr_Format(PyExc_RuntimeError, "this PyTorch lacks %s, which normkit needs", missing);
    return !missing;
}

PyObject *torch_bind(PyObject *module, PyObject *args) {
    PyObject *capsule = NULL, *tensors = NULL, *parameters = NULL, *address = NULL, *refusal = NULL;
    PyObject *inference = NULL;
    if (!PyArg_ParseTuple(args, "OOOUOO", &capsule, &tensors, &parameters, &address, &refusal,
                          &inference) ||
        !require_shim(false))
        return NULL;
    const struct dlpack_exchange *found = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!found || !(is_neg = PyObject_GetAttrString(tensors, "is_neg")) ||
        !(requires_grad = PyUnicode_InternFromString("requires_grad")))
        return NULL;
    while (found && found->major_version != DLPACK_MAJOR_VERSION)
        found = found->older;
    if (!found || !found->view)
        return PyErr_Format(PyExc_ImportError, "this PyTorch lacks DLPack 1, which normkit needs");
    exchange = found;
    tensor_class = Py_NewRef(tensors);
    parameter_class = Py_NewRef(parameters);
    address_attribute = Py_NewRef(address);
    refusal_class = Py_NewRef(refusal);
    is_inference_mode_enabled = Py_NewRef(inference);
    return Py_NewRef(Py_None);
}

static normkit_dtype dtype_in(const struct dlpack_tensor *t) {
    switch (t->kind) {
    case DLPACK_FLOAT:
        return t->bits == 64 ? NORMKIT_F64 : t->bits == 32 ? NORMKIT_F32 : NORMKIT_F16;
    case DLPACK_BFLOAT:
        return NORMKIT_BF16;
    case DLPACK_INT:
        return t->bits == 64   ? NORMKIT_I64
               : t->bits == 32 ? NORMKIT_I32
               : t->bits == 8  ? NORMKIT_I8
                               : 0;
    case DLPACK_BOOL:
        return NORMKIT_BOOL;
    default:
        return t->kind == DLPACK_E4M3 ? NORMKIT_E4M3 : t->kind == DLPACK_E5M2 ? NORMKIT_E5M2 : 0;
    }
}

static bool is_empty(const struct dlpack_tensor *t) {
    for (int axis = 0; axis < t->rank; axis++)
        if (t->shape[axis] == 0)
            return true;
    return false;
}

// Sparse, nested and batched tensors fail in `view`.
static bool read_tensor(PyObject *object, struct dlpack_tensor *t) {
    const PyObject *type = (PyObject *)Py_TYPE(object);
    if (type != tensor_class && type != parameter_class)
        return false;
    if (exchange->view(object, t) != 0) {
        PyErr_Clear();
        return false;
    }
    return dtype_in(t) && t->rank <= NORMKIT_MAX_RANK &&
           (t->device_type == DLPACK_CPU || t->device_type == DLPACK_CUDA);
}

static void require_storage_of(struct call *call, const char *name, PyObject *object,
                               const struct dlpack_tensor *t) {
    PyObject *address = PyObject_GetAttr(object, address_attribute);
    void *implementation = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    if (!implementation) {
        PyErr_Clear();
        stop_call(call, REFUSED, "the storage of %s cannot be found", name);
        return;
    }
    // The C interface takes the address of an at::Tensor, which holds nothing but this pointer.
    require_storage(call, name, (tensor)&implementation, (struct dims){t->rank, t->shape},
                    t->strides, dtype_in(t));
}

PyObject *torch_check_storage(PyObject *module, PyObject *args) {
    const char *name = NULL;
    PyObject *object = NULL;
    if (!PyArg_ParseTuple(args, "sO", &name, &object))
        return NULL;
    struct call call;
    struct dlpack_tensor t;
    start_call(&call, "norm", false);
    if (read_tensor(object, &t))
        require_storage_of(&call, name, object, &t);
    return call.outcome == FAILED ? PyErr_Format(PyExc_RuntimeError, "%s", call.error)
                                  : Py_NewRef(Py_None);
}

static bool is_true(PyObject *answer) {
    Py_XDECREF(answer);
    return answer == Py_True;
}

PyObject *torch_signature(PyObject *module, PyObject *operands) {
    int64_t words[MOST_OPERANDS * (1 + 2 * NORMKIT_MAX_RANK)], *next = words;
    const Py_ssize_t count = PyTuple_Size(operands);
    if (count < 0 || count > MOST_OPERANDS)
        return PyErr_Format(PyExc_TypeError, "expected a tuple of operands");
    // Inference mode records nothing, even where gradients have been enabled inside it.
    const bool records =
        shim.is_grad_enabled() && !is_true(PyObject_CallNoArgs(is_inference_mode_enabled));
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *object = PyTuple_GetItem(operands, i);
        struct dlpack_tensor t;
        if (object == Py_None) {
            *next++ = 0;
        } else if (read_tensor(object, &t)) {
            const bool wanted = records && is_true(PyObject_GetAttr(object, requires_grad));
            *next++ = (int64_t)t.device_index << 32 | t.device_type << 24 | wanted << 16 |
                      dtype_in(&t) << 8 | t.rank;
            for (int axis = 0; axis < t.rank; axis++) {
                *next++ = t.shape[axis];
                *next++ = t.strides[axis];
            }
        } else if (PyFloat_Check(object) || PyLong_Check(object)) {
            *next++ = 1;
        } else {
            return Py_NewRef(Py_None);
        }
    }
    return PyBytes_FromStringAndSize((char *)words, (char *)next - (char *)words);
}

const void *address_of(const struct dlpack_tensor *t) {
    return is_empty(t) ? (const void *)t : t->data + t->byte_offset;
}

void describe(const struct dlpack_tensor *t, normkit_tensor *view) {
    view->data = address_of(t);
    view->dtype = dtype_in(t);
    view->rank = t->rank;
    for (int axis = 0; axis < t->rank; axis++) {
        view->shape[axis] = t->shape[axis];
        view->strides[axis] = t->strides[axis];
    }
}

bool has_layout(const struct dlpack_tensor *t, const normkit_tensor *view) {
    if (t->rank != view->rank || (int32_t)dtype_in(t) != view->dtype)
        return false;
    for (int axis = 0; axis < t->rank; axis++)
        if (t->shape[axis] != view->shape[axis] || t->strides[axis] != view->strides[axis])
            return false;
    return true;
}

// DLPack does not tell of a lazy negation.
static bool is_negated(PyObject *object) {
    PyObject *answer = PyObject_CallFunctionObjArgs(is_neg, object, NULL);
    Py_XDECREF(answer);
    return answer != Py_False;
}

void read_argument(struct call *call, const char *name, PyObject *object, struct dlpack_tensor *t) {
    if (!read_tensor(object, t) || is_negated(object)) {
        PyErr_Clear();
        stop_call(call, REFUSED, "%s is no plain, dense tensor of a type that we know", name);
        return;
    }
    require_storage_of(call, name, object, t);
    if (!t->data && !is_empty(t)) // autograd's zeros have a storage without memory
        stop_call(call, REFUSED, "%s has no data", name);
}

void read_result(struct call *call, const char *name, PyObject *object, struct dlpack_tensor *t) {
    if (!read_tensor(object, t))
        stop_call(call, REFUSED, "%s was not allocated as a plain tensor", name);
}
