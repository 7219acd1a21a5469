#include "module.h"

#include "normkit.h"

static PyObject *isa(PyObject *module, PyObject *args) {
    return PyUnicode_FromString(normkit_isa());
}
static PyObject *version(PyObject *module, PyObject *args) {
    return PyUnicode_FromString(normkit_version());
}

static PyObject *check_cuda(PyObject *module, PyObject *args) {
    return normkit_check_cuda() == NORMKIT_OK
               ? Py_NewRef(Py_None)
               : PyErr_Format(PyExc_RuntimeError, "%s", normkit_last_error());
}

static PyMethodDef methods[] = {
    {"isa", isa, METH_NOARGS, NULL},
    {"version", version, METH_NOARGS, NULL},
    {"check_cuda", check_cuda, METH_NOARGS, NULL},
    {"make_pool", make_pool, METH_VARARGS, NULL},
    {"prepare_for_numpy", prepare_for_numpy, METH_O, NULL},
    {"run", run_on_arrays, METH_VARARGS, NULL},
    {"torch_bind", torch_bind, METH_VARARGS, NULL},
    {"torch_check_storage", torch_check_storage, METH_VARARGS, NULL},
    {"torch_signature", torch_signature, METH_O, NULL},
    {"torch_prepare", torch_prepare, METH_VARARGS, NULL},
    {"torch_override", torch_override, METH_VARARGS, NULL},
    {"torch_report_error", torch_report_error, METH_VARARGS, NULL},
    {"torch_call_counts", torch_call_counts, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "normkit._core",
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__core(void) { return PyModuleDef_Init(&definition); }
