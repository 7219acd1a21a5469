// A pass is a Python function that allocates its results, and has the library fill them.
// python/normkit/torch/_passes.py describes its arguments.
#include "module.h"

#include <string.h>

#include "request.h"
#include "torch_tensors.h"

static const char *const function_names[FUNCTIONS][2] = {
    {"layer_norm", "layer_norm_backward"}, {"rms_norm", "rms_norm_backward"},
    {"group_norm", "group_norm_backward"}, {"instance_norm", "instance_norm_backward"},
    {"batch_norm", "batch_norm_backward"}, {"batch_norm_moments", "batch_norm_gradient_sums"},
    {"merge_moments", "merge_moments"}};

enum kind { NOTHING, TENSOR, MOMENTUM };

struct slot {
    enum kind kind;
    const char *name;
    ptrdiff_t offset;    // of a tensor's view, in a request
    PyObject *allocator; // of a result
};

struct pass {
    struct request request; // without its tensors
    bool backward;
    Py_ssize_t input_count, result_count;
    struct slot inputs[MOST_OPERANDS], results[MOST_OPERANDS];
    PyObject *description; // keeps the names and allocators alive
};

// ---- Running ----

// One run of a pass.
struct run {
    struct call call;
    struct request request;
    struct dlpack_tensor first; // its device is the call's
};

static normkit_tensor *view_in(struct run *run, const struct slot *slot) {
    return (normkit_tensor *)((char *)&run->request + slot->offset);
}

static void require_device(struct run *run, const char *name, const struct dlpack_tensor *t) {
    if (has_stopped(&run->call))
        return;
    if (!run->first.device_type)
        run->first = *t;
    if (t->device_type != run->first.device_type || t->device_index != run->first.device_index)
        stop_call(&run->call, REFUSED, "%s is on another device than input", name);
}

static bool read_input(struct run *run, const struct slot *slot, PyObject *object) {
    if (slot->kind == MOMENTUM) {
        run->request.args.forward.momentum = PyFloat_AsDouble(object);
        return !PyErr_Occurred();
    }
    if (object != Py_None) {
        struct dlpack_tensor t;
        view_argument(&run->call, slot->name, object, &t, view_in(run, slot));
        require_device(run, slot->name, &t);
    }
    return true;
}

static PyObject *allocate_results(struct run *run, const struct pass *pass) {
    PyObject *results = PyTuple_New(pass->result_count);
    for (Py_ssize_t i = 0; results && i < pass->result_count; i++) {
        const struct slot *slot = &pass->results[i];
        const bool wanted = slot->kind == TENSOR && !has_stopped(&run->call);
        PyObject *result = wanted ? PyObject_CallNoArgs(slot->allocator) : Py_NewRef(Py_None);
        if (!result || PyTuple_SetItem(results, i, result) != 0) {
            Py_CLEAR(results);
        } else if (wanted) {
            struct dlpack_tensor t;
            view_result(&run->call, slot->name, result, &t, view_in(run, slot));
            require_device(run, slot->name, &t);
        }
    }
    return results;
}

static void call_library(struct run *run, bool backward) {
    struct request *request = &run->request;
    request->forward = backward ? NULL : &request->args.forward;
    request->backward = backward ? &request->args.backward : NULL;
    // Forward's bias and shift are passed on wherever backward needs them.
    if (backward)
        request->backward->flags |= (request->backward->bias.data ? 0 : NORMKIT_NO_BIAS) |
                                    (request->backward->shift.data ? 0 : NORMKIT_NO_SHIFT);
    run->call.device_index = run->first.device_index;
    PyThreadState *state = pause_python(request);
    run_call(&run->call, request->function, request->forward, request->backward);
    release_call(&run->call);
    resume_python(state);
}

static PyObject *run_pass(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    const struct pass *pass = PyCapsule_GetPointer(capsule, NULL);
    if (count > pass->input_count)
        return PyErr_Format(PyExc_TypeError, "expected at most %zd arguments", pass->input_count);
    struct run run;
    start_call(&run.call, function_names[pass->request.function][pass->backward], false);
    run.request = pass->request;
    run.first = (struct dlpack_tensor){0};
    for (Py_ssize_t i = 0; i < count; i++)
        if (!read_input(&run, &pass->inputs[i], args[i]))
            return NULL;
    run.call.cuda = run.first.device_type == DLPACK_CUDA;
    PyObject *results = !run.call.cuda || require_shim(true) ? allocate_results(&run, pass) : NULL;
    if (!results)
        return NULL;
    call_library(&run, pass->backward);
    if (has_stopped(&run.call)) {
        PyErr_SetString(run.call.outcome == REFUSED ? refusal_class : PyExc_RuntimeError,
                        run.call.error);
        Py_CLEAR(results);
    }
    return results;
}

// ---- Preparing ----

static bool name_slot(struct pass *pass, PyObject *name, struct slot *slot) {
    slot->name = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!slot->name)
        return false;
    if (!pass->backward && strcmp(slot->name, "momentum") == 0) {
        slot->kind = MOMENTUM;
        return true;
    }
    const normkit_tensor *view = find_operand(&pass->request, name);
    if (view) {
        slot->kind = TENSOR;
        slot->name = strcmp(slot->name, "x") == 0 ? "input" : slot->name; // as PyTorch calls it
        slot->offset = (const char *)view - (const char *)&pass->request;
    }
    return view;
}

static bool read_description(struct pass *pass) {
    PyObject *function = NULL, *options = NULL, *inputs = NULL, *results = NULL;
    int backward = 0;
    if (!PyArg_ParseTuple(pass->description, "OpOO!O!", &function, &backward, &options,
                          &PyTuple_Type, &inputs, &PyTuple_Type, &results) ||
        !start_request(&pass->request, function, backward, options))
        return false;
    pass->backward = backward;
    pass->input_count = PyTuple_Size(inputs);
    pass->result_count = PyTuple_Size(results);
    if (pass->input_count > MOST_OPERANDS || pass->result_count > MOST_OPERANDS)
        return PyErr_Format(PyExc_TypeError, "a pass has at most %d operands", MOST_OPERANDS);
    for (Py_ssize_t i = 0; i < pass->input_count; i++)
        if (!name_slot(pass, PyTuple_GetItem(inputs, i), &pass->inputs[i]))
            return false;
    for (Py_ssize_t i = 0; i < pass->result_count; i++) {
        PyObject *result = PyTuple_GetItem(results, i), *name = NULL;
        struct slot *slot = &pass->results[i];
        if (result != Py_None && (!PyArg_ParseTuple(result, "UO", &name, &slot->allocator) ||
                                  !name_slot(pass, name, slot)))
            return false;
    }
    return true;
}

static void free_pass(PyObject *capsule) {
    struct pass *pass = PyCapsule_GetPointer(capsule, NULL);
    Py_XDECREF(pass->description);
    PyMem_Free(pass);
}

PyObject *torch_prepare(PyObject *module, PyObject *args) {
    static PyMethodDef definition = {"run_pass", (PyCFunction)(void (*)(void))run_pass,
                                     METH_FASTCALL, NULL};
    struct pass *pass = PyMem_Calloc(1, sizeof *pass);
    PyObject *capsule = pass ? PyCapsule_New(pass, NULL, free_pass) : NULL;
    if (!capsule) {
        PyMem_Free(pass);
        return PyErr_NoMemory();
    }
    pass->description = Py_NewRef(args);
    PyObject *function = read_description(pass) ? PyCFunction_New(&definition, capsule) : NULL;
    Py_DECREF(capsule);
    return function;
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
