// Reads torch.Tensor objects, without going through PyTorch's dispatcher.
#ifndef NORMKIT_TORCH_TENSORS_H
#define NORMKIT_TORCH_TENSORS_H

#include <Python.h>

#include "dlpack.h"
#include "torch_call.h"

// The Python class of a refused call's error.
extern PyObject *refusal_class;

// Stops the call unless the object is a tensor whose memory the library may read as it lies.
void read_argument(struct call *call, const char *name, PyObject *object, struct dlpack_tensor *t);
// For a tensor that we have just allocated.
void read_result(struct call *call, const char *name, PyObject *object, struct dlpack_tensor *t);

// Never NULL, since an empty tensor must not pass for an absent one.
const void *address_of(const struct dlpack_tensor *t);
void describe(const struct dlpack_tensor *t, normkit_tensor *view);
// Whether the two have the same dtype, shape and strides.
bool has_layout(const struct dlpack_tensor *t, const normkit_tensor *view);

#endif
