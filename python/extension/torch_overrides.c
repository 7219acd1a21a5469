// Registers our kernels with PyTorch's dispatcher.
#include "module.h"

#include <string.h>

#include "torch_operators.h"
#include "torch_stack.h"

#define EACH_OPERATOR(DO)                                                                          \
    DO("native_layer_norm", torch_layer_norm)                                                      \
    DO("native_layer_norm_backward", torch_layer_norm_backward)                                    \
    DO("native_group_norm", torch_group_norm)                                                      \
    DO("native_group_norm_backward", torch_group_norm_backward)                                    \
    DO("native_batch_norm", torch_batch_norm)                                                      \
    DO("native_batch_norm_backward", torch_batch_norm_backward)                                    \
    DO("_fused_rms_norm", torch_rms_norm)                                                          \
    DO("_fused_rms_norm_backward", torch_rms_norm_backward)                                        \
    DO("cudnn_batch_norm", torch_cudnn_batch_norm)                                                 \
    DO("cudnn_batch_norm_backward", torch_cudnn_batch_norm_backward)

// The dispatcher does not tell a function which device it was chosen for.
#define ENTRY_POINTS(name, kernel)                                                                 \
    static void kernel##_cpu(value *stack, uint64_t arguments, uint64_t results) {                 \
        kernel(stack, false);                                                                      \
    }                                                                                              \
    static void kernel##_cuda(value *stack, uint64_t arguments, uint64_t results) {                \
        kernel(stack, true);                                                                       \
    }
EACH_OPERATOR(ENTRY_POINTS)

#define OVERRIDE(name, kernel) {name, {kernel##_cpu, kernel##_cuda}, {NULL, NULL}},
static struct override {
    const char *name;
    operator_function *functions[2];
    library registrations[2];
} overrides[] = {EACH_OPERATOR(OVERRIDE)};

enum { OVERRIDES = sizeof overrides / sizeof *overrides };

// Deleting a registration brings PyTorch's own kernel back.
static bool set_override(struct override *entry, bool cuda, bool on) {
    library *registration = &entry->registrations[cuda];
    if (on && !*registration)
        return shim.library_init_impl("aten", cuda ? "CUDA" : "CPU", "normkit", 0, registration) ==
                   0 &&
               shim.library_impl(*registration, entry->name, entry->functions[cuda], TORCH_2_10) ==
                   0;
    if (!on && *registration) {
        shim.delete_library(*registration);
        *registration = NULL;
    }
    return true;
}

PyObject *torch_override(PyObject *module, PyObject *args) {
    const char *name = NULL;
    int cuda = 0, on = 0;
    if (!PyArg_ParseTuple(args, "spp", &name, &cuda, &on))
        return NULL;
    if (!require_shim(cuda))
        return NULL;
    for (int i = 0; i < OVERRIDES; i++)
        if (strcmp(name, overrides[i].name) == 0 && set_override(&overrides[i], cuda, on))
            return Py_NewRef(Py_None);
    return PyErr_Format(PyExc_RuntimeError, "could not override aten::%s", name);
}

PyObject *torch_report_error(PyObject *module, PyObject *args) {
    const char *message = NULL;
    PyObject *raiser = NULL;
    if (!PyArg_ParseTuple(args, "sO!", &message, &PyLong_Type, &raiser))
        return NULL;
    report_pytorchs_error(message, PyLong_AsVoidPtr(raiser));
    return Py_NewRef(Py_None);
}
