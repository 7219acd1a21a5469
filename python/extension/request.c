#include "request.h"

#include <string.h>

enum { ELEMENTS_TO_RELEASE_GIL = 1 << 14 };

#define READ_OPTIONS(options, args, momentum, block_size)                                          \
    PyArg_ParseTuple(options, "dIILdiidLLLLd", &(args)->eps, &(args)->axes, &(args)->flags,        \
                     &(args)->groups, momentum, &(args)->round_to, &(args)->activation,            \
                     &(args)->negative_slope, &(args)->group_size, &(args)->gate_activation,       \
                     &(args)->length_axis, block_size, &(args)->dropout)

bool start_request(struct request *request, PyObject *function, bool backward, PyObject *options) {
    const long number = PyLong_AsLong(function);
    if (number < 0 || number >= FUNCTIONS) {
        PyErr_Format(PyExc_ValueError, "there is no function %R", function);
        return false;
    }
    request->function = (enum function)number;
    request->forward = backward ? NULL : &request->args.forward;
    request->backward = backward ? &request->args.backward : NULL;
    if (backward) {
        *request->backward = normkit_make_backward_args(0);
        return READ_OPTIONS(options, request->backward, &(double){0}, &(int64_t){0});
    }
    *request->forward = normkit_make_forward_args(0);
    return READ_OPTIONS(options, request->forward, &request->forward->momentum,
                        &request->forward->block_size);
}

const struct field *find_field(const struct request *request, PyObject *name) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    const struct field *field = request->forward ? forward_fields : backward_fields;
    for (; text && field->name; field++)
        if (field->name[0] == text[0] && strcmp(field->name, text) == 0)
            return field;
    PyErr_SetObject(PyExc_KeyError, name);
    return NULL;
}

void copy_request(struct request *to, const struct request *from) {
    *to = *from;
    to->forward = from->forward ? &to->args.forward : NULL;
    to->backward = from->backward ? &to->args.backward : NULL;
}

PyThreadState *pause_python(const struct request *request) {
    const normkit_tensor *view = request->forward ? &request->forward->x : &request->backward->dy;
    double elements = 1;
    for (int axis = 0; axis < view->rank && axis < NORMKIT_MAX_RANK; axis++)
        elements *= (double)view->shape[axis];
    return elements >= ELEMENTS_TO_RELEASE_GIL ? PyEval_SaveThread() : NULL;
}

void resume_python(PyThreadState *state) {
    if (state)
        PyEval_RestoreThread(state);
}
