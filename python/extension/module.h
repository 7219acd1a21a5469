// The extension's functions. python/normkit/_core.pyi has their signatures.
#ifndef NORMKIT_EXTENSION_MODULE_H
#define NORMKIT_EXTENSION_MODULE_H

#include <Python.h>
#include <stdbool.h>

PyObject *make_pool(PyObject *module, PyObject *args);
PyObject *prepare_for_numpy(PyObject *module, PyObject *capsule);
PyObject *run_on_arrays(PyObject *module, PyObject *args);

// Loads PyTorch's C interface, or sets a Python error.
bool require_shim(bool cuda);

PyObject *torch_bind(PyObject *module, PyObject *args);
PyObject *torch_check_storage(PyObject *module, PyObject *args);
PyObject *torch_signature(PyObject *module, PyObject *tensors);
PyObject *torch_prepare(PyObject *module, PyObject *args);
PyObject *torch_override(PyObject *module, PyObject *args);
PyObject *torch_report_error(PyObject *module, PyObject *args);
PyObject *torch_call_counts(PyObject *module, PyObject *args);

#endif
