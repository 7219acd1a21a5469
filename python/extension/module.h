// The extension's functions. python/normkit/_core.pyi has their signatures.
#ifndef NORMKIT_EXTENSION_MODULE_H
#define NORMKIT_EXTENSION_MODULE_H

#include <Python.h>

PyObject *make_pool(PyObject *module, PyObject *args);
PyObject *run_on_arrays(PyObject *module, PyObject *args);

PyObject *torch_override(PyObject *module, PyObject *args);
PyObject *torch_call_counts(PyObject *module, PyObject *args);

#endif
