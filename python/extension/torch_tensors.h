// Reads torch.Tensor objects, without going through PyTorch's dispatcher.
#ifndef NORMKIT_TORCH_TENSORS_H
#define NORMKIT_TORCH_TENSORS_H

#include <Python.h>

#include "dlpack.h"
#include "torch_call.h"

// The Python class of a refused call's error.
extern PyObject *refusal_class;

// Stops the call unless the object is a tensor whose memory the library may read as it lies.
// `t` and `view` then both describe it.
void view_argument(struct call *call, const char *name, PyObject *object, struct dlpack_tensor *t,
                   normkit_tensor *view);
// For a tensor that we have just allocated.
void view_result(struct call *call, const char *name, PyObject *object, struct dlpack_tensor *t,
                 normkit_tensor *view);

#endif
