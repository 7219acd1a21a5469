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

// One input or result.
struct slot {
    enum kind kind;
    const char *name;
    const struct field *field; // of a tensor
    PyObject *allocator;       // of a result
};

// The library's prepared call, and what it was prepared for. It never changes, because other
// threads may be running it without the GIL.
struct prepared {
    normkit_prepared call;
    size_t workspace_size;
    struct request request; // its tensors' addresses are stale, and only tell which were given
    int64_t backend, threads;
};

struct pass {
    struct request request; // without its tensors
    bool backward;
    Py_ssize_t input_count, slot_count;
    struct slot slots[2 * MOST_OPERANDS]; // the inputs, and then the results
    PyObject *description;                // keeps the names and allocators alive
    bool has_run;
    struct prepared *prepared; // NULL until the second run, since many passes run only once
};

// One run of a pass.
struct run {
    struct call call;
    double momentum;
    int32_t device_type;                             // of the first tensor
    struct dlpack_tensor tensors[2 * MOST_OPERANDS]; // by slot; `device_type` is 0 in an absent one
};

// ---- A run's tensors ----

static void require_device(struct run *run, const char *name, const struct dlpack_tensor *t) {
    if (has_stopped(&run->call))
        return;
    if (!run->device_type) {
        run->device_type = t->device_type;
        run->call.device_index = t->device_index;
    }
    if (t->device_type != run->device_type || t->device_index != run->call.device_index)
        stop_call(&run->call, REFUSED, "%s is on another device than input", name);
}

static bool read_input(struct run *run, const struct slot *slot, PyObject *object,
                       struct dlpack_tensor *t) {
    if (slot->kind == MOMENTUM) {
        run->momentum = PyFloat_AsDouble(object);
        return !PyErr_Occurred();
    }
    if (object != Py_None) {
        read_argument(&run->call, slot->name, object, t);
        require_device(run, slot->name, t);
    }
    return true;
}

static PyObject *allocate_results(struct run *run, const struct pass *pass) {
    PyObject *results = PyTuple_New(pass->slot_count - pass->input_count);
    for (Py_ssize_t i = pass->input_count; results && i < pass->slot_count; i++) {
        const struct slot *slot = &pass->slots[i];
        const bool wanted = slot->kind == TENSOR && !has_stopped(&run->call);
        PyObject *result = wanted ? PyObject_CallNoArgs(slot->allocator) : Py_NewRef(Py_None);
        if (!result || PyTuple_SetItem(results, i - pass->input_count, result) != 0) {
            Py_CLEAR(results);
        } else if (wanted) {
            read_result(&run->call, slot->name, result, &run->tensors[i]);
            require_device(run, slot->name, &run->tensors[i]);
        }
    }
    return results;
}

// ---- Running ----

// If this fails, the pass merely stays unprepared.
static struct prepared *prepare(struct call *call, const struct request *request) {
    struct prepared *prepared = PyMem_Malloc(sizeof *prepared);
    if (!prepared)
        return NULL;
    normkit_context context = torch_context(call);
    context.workspace_query = &prepared->workspace_size;
    prepared->backend = context.backend;
    prepared->threads = context.threads;
    copy_request(&prepared->request, request);
    if (prepare_function(&prepared->call, request->function, &context, request->forward,
                         request->backward) == NORMKIT_OK)
        return prepared;
    PyMem_Free(prepared);
    return NULL;
}

static void run_unprepared(struct run *run, struct pass *pass) {
    struct request request;
    copy_request(&request, &pass->request);
    for (Py_ssize_t i = 0; i < pass->slot_count; i++)
        if (run->tensors[i].device_type)
            describe(&run->tensors[i], view_in(&request, pass->slots[i].field));
    if (request.forward)
        request.forward->momentum = run->momentum;
    else // forward's bias and shift are passed on wherever backward needs them
        request.backward->flags |= (request.backward->bias.data ? 0 : NORMKIT_NO_BIAS) |
                                   (request.backward->shift.data ? 0 : NORMKIT_NO_SHIFT);
    PyThreadState *state = pause_python(&request);
    run_call(&run->call, request.function, request.forward, request.backward);
    release_call(&run->call);
    resume_python(state);

    if (has_stopped(&run->call) || (int)request.function >= NORMS)
        return;
    if (pass->has_run && !pass->prepared)
        pass->prepared = prepare(&run->call, &request);
    pass->has_run = true;
}

// Returns false, having run nothing, if more than addresses differ from what was prepared.
static bool run_prepared(struct run *run, const struct pass *pass) {
    struct prepared *prepared = pass->prepared;
    struct request *request = &prepared->request;
    normkit_context context = torch_context(&run->call);
    if (context.backend != prepared->backend || context.threads != prepared->threads ||
        (request->forward && request->forward->momentum != run->momentum))
        return false;
    normkit_addresses addresses = {.size = sizeof addresses};
    for (Py_ssize_t i = 0; i < pass->slot_count; i++) {
        if (pass->slots[i].kind != TENSOR)
            continue;
        const struct field *field = pass->slots[i].field;
        const struct dlpack_tensor *t = &run->tensors[i];
        const normkit_tensor *view = view_in(request, field);
        if (t->device_type && has_layout(t, view))
            *address_in(&addresses, field) = address_of(t);
        else if (t->device_type || view->data)
            return false;
    }
    PyThreadState *state = pause_python(request);
    run_prepared_call(&run->call, &context, &prepared->call, prepared->workspace_size, &addresses);
    count_call(&run->call, request->function, pass->backward);
    release_call(&run->call);
    resume_python(state);
    return true;
}

static PyObject *run_pass(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    struct pass *pass = PyCapsule_GetPointer(capsule, NULL);
    if (count > pass->input_count)
        return PyErr_Format(PyExc_TypeError, "expected at most %zd arguments", pass->input_count);
    struct run run;
    start_call(&run.call, function_names[pass->request.function][pass->backward], false);
    run.momentum = pass->backward ? 0 : pass->request.args.forward.momentum;
    run.device_type = 0;
    for (Py_ssize_t i = 0; i < pass->slot_count; i++)
        run.tensors[i].device_type = 0;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!read_input(&run, &pass->slots[i], args[i], &run.tensors[i]))
            return NULL;
    run.call.cuda = run.device_type == DLPACK_CUDA;
    PyObject *results = !run.call.cuda || require_shim(true) ? allocate_results(&run, pass) : NULL;
    if (!results)
        return NULL;
    if (!has_stopped(&run.call) && !(pass->prepared && run_prepared(&run, pass)))
        run_unprepared(&run, pass);
    if (has_stopped(&run.call)) {
        PyErr_SetString(run.call.outcome == REFUSED ? refusal_class : PyExc_RuntimeError,
                        run.call.error);
        Py_CLEAR(results);
    }
    return results;
}

// ---- Making a pass ----

static bool name_slot(struct pass *pass, PyObject *name, struct slot *slot) {
    slot->name = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!slot->name)
        return false;
    if (!pass->backward && strcmp(slot->name, "momentum") == 0) {
        slot->kind = MOMENTUM;
        return true;
    }
    slot->kind = TENSOR;
    slot->name = strcmp(slot->name, "x") == 0 ? "input" : slot->name; // as PyTorch calls it
    slot->field = find_field(&pass->request, name);
    return slot->field;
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
    const Py_ssize_t result_count = PyTuple_Size(results);
    pass->slot_count = pass->input_count + result_count;
    if (pass->input_count > MOST_OPERANDS || result_count > MOST_OPERANDS)
        return PyErr_Format(PyExc_TypeError, "a pass has at most %d operands", MOST_OPERANDS);
    for (Py_ssize_t i = 0; i < pass->input_count; i++)
        if (!name_slot(pass, PyTuple_GetItem(inputs, i), &pass->slots[i]))
            return false;
    for (Py_ssize_t i = 0; i < result_count; i++) {
        PyObject *result = PyTuple_GetItem(results, i), *name = NULL;
        struct slot *slot = &pass->slots[pass->input_count + i];
        if (result != Py_None && (!PyArg_ParseTuple(result, "UO", &name, &slot->allocator) ||
                                  !name_slot(pass, name, slot)))
            return false;
    }
    return true;
}

static void free_pass(PyObject *capsule) {
    struct pass *pass = PyCapsule_GetPointer(capsule, NULL);
    Py_XDECREF(pass->description);
    PyMem_Free(pass->prepared);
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
