// One call of the library, as the Python package describes it.
#ifndef NORMKIT_EXTENSION_REQUEST_H
#define NORMKIT_EXTENSION_REQUEST_H

#include <Python.h>

#include "fields.h"
#include "functions.h"

struct request {
    enum function function;
    normkit_forward_args *forward; // one of these two is NULL, and the other points to `args`
    normkit_backward_args *backward;
    union {
        normkit_forward_args forward;
        normkit_backward_args backward;
    } args;
};

// Each sets a Python error if it fails. `options` is an Options of _options.py.
bool start_request(struct request *request, PyObject *function, bool backward, PyObject *options);
const struct field *find_field(const struct request *request, PyObject *name);

static inline normkit_tensor *view_in(struct request *request, const struct field *field) {
    return (normkit_tensor *)((char *)&request->args + field->view);
}

void copy_request(struct request *to, const struct request *from);

// Gives up the GIL, unless that would be much of the call's time.
PyThreadState *pause_python(const struct request *request);
void resume_python(PyThreadState *state);

#endif
