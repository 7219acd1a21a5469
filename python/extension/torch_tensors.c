// Calls the library on torch.Tensor objects, without going through PyTorch's dispatcher.
#include "module.h"

#include "dlpack.h"
#include "request.h"
#include "torch_call.h"

static const char *const function_names[FUNCTIONS][2] = {
    {"layer_norm", "layer_norm_backward"}, {"rms_norm", "rms_norm_backward"},
    {"group_norm", "group_norm_backward"}, {"instance_norm", "instance_norm_backward"},
    {"batch_norm", "batch_norm_backward"}, {"batch_norm_moments", "batch_norm_gradient_sums"},
    {"merge_moments", "merge_moments"}};

static const struct dlpack_exchange *exchange;
static PyObject *tensor_class, *parameter_class, *is_neg, *empty_like;

bool require_shim(bool cuda) {
    const char *missing = load_shim();
    missing = !missing && cuda ? load_cuda_shim() : missing;
    if (missing)
        PyErr_Format(PyExc_RuntimeError, "this PyTorch lacks %s, which normkit needs", missing);
    return !missing;
}

PyObject *torch_bind(PyObject *module, PyObject *args) {
    PyObject *capsule = NULL, *tensors = NULL, *parameters = NULL, *allocator = NULL;
    if (!PyArg_ParseTuple(args, "OOOO", &capsule, &tensors, &parameters, &allocator))
        return NULL;
    const struct dlpack_exchange *found = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!found || !(is_neg = PyObject_GetAttrString(tensors, "is_neg")))
        return NULL;
    while (found && found->major_version != DLPACK_MAJOR_VERSION)
        found = found->older;
    if (!found || !found->view)
        return PyErr_Format(PyExc_ImportError, "this PyTorch lacks DLPack 1, which normkit needs");
    exchange = found;
    tensor_class = Py_NewRef(tensors);
    parameter_class = Py_NewRef(parameters);
    empty_like = Py_NewRef(allocator);
    return Py_NewRef(Py_None);
}

// ---- Reading tensors ----

static normkit_dtype dtype_in(const struct dlpack_tensor *t) {
    if (t->kind == DLPACK_BFLOAT)
        return NORMKIT_BF16;
    if (t->kind != DLPACK_FLOAT)
        return 0;
    return t->bits == 64 ? NORMKIT_F64 : t->bits == 32 ? NORMKIT_F32 : NORMKIT_F16;
}

static bool is_empty(const struct dlpack_tensor *t) {
    for (int axis = 0; axis < t->rank; axis++)
        if (t->shape[axis] == 0)
            return true;
    return false;
}

// Sparse, nested and batched tensors fail in `view`. Autograd's efficient zeros have no data.
static bool read_tensor(PyObject *object, struct dlpack_tensor *t) {
    if (!exchange || !PyObject_TypeCheck(object, (PyTypeObject *)tensor_class))
        return false;
    if (exchange->view(object, t) != 0) {
        PyErr_Clear();
        return false;
    }
    return dtype_in(t) && t->rank <= NORMKIT_MAX_RANK && (t->data || is_empty(t)) &&
           (t->device_type == DLPACK_CPU || t->device_type == DLPACK_CUDA);
}

static bool has_cuda(void) {
    static int answer = -1;
    if (answer < 0)
        answer = normkit_check_cuda() == NORMKIT_OK;
    return answer;
}

static bool read_plain_tensor(PyObject *object, struct dlpack_tensor *t) {
    const PyObject *type = (PyObject *)Py_TYPE(object);
    if ((type != tensor_class && type != parameter_class) || !read_tensor(object, t) ||
        (t->device_type == DLPACK_CUDA && !has_cuda()))
        return false;
    // DLPack does not tell of a lazy negation.
    PyObject *negated = PyObject_CallFunctionObjArgs(is_neg, object, NULL);
    Py_XDECREF(negated);
    return negated == Py_False;
}

PyObject *torch_signature(PyObject *module, PyObject *tensors) {
    int64_t words[MOST_OPERANDS * (1 + 2 * NORMKIT_MAX_RANK)], *next = words;
    const Py_ssize_t count = PyTuple_Size(tensors);
    if (count < 0 || count > MOST_OPERANDS)
        return PyErr_Format(PyExc_TypeError, "expected a tuple of at most %d", MOST_OPERANDS);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *object = PyTuple_GetItem(tensors, i);
        struct dlpack_tensor t = {0};
        if (object != Py_None && !read_plain_tensor(object, &t))
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
        *next++ = t.device_type << 16 | dtype_in(&t) << 8 | t.rank;
        for (int axis = 0; axis < t.rank; axis++) {
            *next++ = t.shape[axis];
            *next++ = t.strides[axis];
        }
    }
    return PyBytes_FromStringAndSize((char *)words, (char *)next - (char *)words);
}

// ---- Calls ----

static void describe(const struct dlpack_tensor *t, normkit_tensor *view) {
    // An empty tensor must not pass for an absent one.
    view->data = is_empty(t) ? (void *)view : t->data + t->byte_offset;
    view->dtype = dtype_in(t);
    view->rank = t->rank;
    for (int axis = 0; axis < t->rank; axis++) {
        view->shape[axis] = t->shape[axis];
        view->strides[axis] = t->strides[axis];
    }
}

static bool share_device(const struct dlpack_tensor *a, const struct dlpack_tensor *b) {
    return a->device_type == b->device_type &&
           (a->device_type == DLPACK_CPU || a->device_index == b->device_index);
}

// `input` becomes the first tensor, whose device is the call's.
static bool view_operands(PyObject *names, PyObject *const *tensors, struct request *request,
                          struct dlpack_tensor *input) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(names); i < count; i++) {
        if (tensors[i] == Py_None || PyBool_Check(tensors[i]))
            continue;
        PyObject *name = PyTuple_GetItem(names, i);
        normkit_tensor *view = find_operand(request, name);
        struct dlpack_tensor t;
        if (!view)
            return false;
        if (!read_tensor(tensors[i], &t)) {
            PyErr_Format(PyExc_RuntimeError,
                         "normkit: %U must be a dense floating-point tensor of at most %d "
                         "dimensions, on a CPU or on CUDA",
                         name, NORMKIT_MAX_RANK);
            return false;
        }
        if (!input->device_type)
            *input = t;
        if (!share_device(&t, input)) {
            PyErr_Format(PyExc_RuntimeError, "normkit: %U is on another device than input", name);
            return false;
        }
        describe(&t, view);
    }
    return true;
}

static bool asks_for_backward(PyObject *names, PyObject *const *values) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(names); i < count; i++)
        if (values[i] == Py_True)
            return PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names, i), "backward") == 0;
    return false;
}

static bool run(const struct request *request, const struct dlpack_tensor *input) {
    const bool cuda = input->device_type == DLPACK_CUDA;
    if (!require_shim(cuda))
        return false;
    struct call call;
    start_call(&call, function_names[request->function][!request->forward], cuda);
    call.device_index = input->device_index;
    PyThreadState *state = pause_python(request);
    run_call(&call, request->function, request->forward, request->backward);
    release_call(&call);
    resume_python(state);
    if (has_failed(&call))
        PyErr_SetString(PyExc_RuntimeError, call.error);
    return !has_failed(&call);
}

PyObject *torch_run(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    if (count != 2 || !names)
        return PyErr_Format(PyExc_TypeError, "expected a function, options, and named tensors");
    struct request request;
    struct dlpack_tensor input = {0};
    return start_request(&request, args[0], asks_for_backward(names, args + 2), args[1]) &&
                   view_operands(names, args + 2, &request, &input) && run(&request, &input)
               ? Py_NewRef(Py_None)
               : NULL;
}

// ---- The commonest call ----

static bool is_contiguous(const struct dlpack_tensor *t) {
    int64_t covered = 1;
    for (int axis = t->rank; axis-- > 0; covered *= t->shape[axis])
        if (t->shape[axis] != 1 && t->strides[axis] != covered)
            return false;
    return true;
}

static bool view_row(PyObject *object, const struct dlpack_tensor *x, normkit_tensor *view) {
    struct dlpack_tensor t;
    if (object == Py_None)
        return true;
    if (!read_plain_tensor(object, &t) || !share_device(&t, x) || t.rank != 1 ||
        t.shape[0] != x->shape[x->rank - 1])
        return false;
    describe(&t, view);
    return true;
}

static bool is_width_of(PyObject *shape, const struct dlpack_tensor *x) {
    PyObject *width = PySequence_Size(shape) == 1 ? PySequence_GetItem(shape, 0) : NULL;
    const bool fits = width && x->rank > 0 && PyLong_AsLongLong(width) == x->shape[x->rank - 1];
    Py_XDECREF(width);
    return fits;
}

// (input, shape, weight, bias, eps) -> y, or None unless the call is plain and on packed rows.
PyObject *torch_layer_norm_rows(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 5)
        return PyErr_Format(PyExc_TypeError, "expected 5 arguments");
    struct request request;
    request.function = LAYER;
    request.backward = NULL;
    normkit_forward_args *forward = request.forward = &request.args.forward;
    *forward = normkit_make_forward_args(PyFloat_AsDouble(args[4]));
    PyObject *input = args[0];
    struct dlpack_tensor x, y;
    if (PyErr_Occurred() || !read_plain_tensor(input, &x) || !is_width_of(args[1], &x) ||
        !is_contiguous(&x) || !view_row(args[2], &x, &forward->weight) ||
        !view_row(args[3], &x, &forward->bias)) {
        PyErr_Clear();
        return Py_NewRef(Py_None);
    }
    describe(&x, &forward->x);
    PyObject *output = PyObject_CallFunctionObjArgs(empty_like, input, NULL);
    if (output && exchange->view(output, &y) == 0) {
        describe(&y, &forward->y);
        if (run(&request, &x))
            return output;
    }
    Py_XDECREF(output);
    return NULL;
}

// ---- Counts ----

PyObject *torch_call_counts(PyObject *module, PyObject *args) {
    PyObject *counts = PyDict_New();
    for (int i = 0; counts && i < 2 * NORMS; i++) {
        PyObject *count = PyLong_FromUnsignedLongLong(call_counts[i / 2][i % 2]);
        if (!count || PyDict_SetItemString(counts, function_names[i / 2][i % 2], count) != 0)
            Py_CLEAR(counts);
        Py_XDECREF(count);
    }
    return counts;
}
