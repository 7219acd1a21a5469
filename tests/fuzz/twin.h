// Judges any accepted call by its twin: the same call on packed copies of the operands, each
// between guard pages of its own. Those are the calls that the reference judges.
#ifndef TWIN_H
#define TWIN_H

#include "call.h"

struct request {
    struct problem problem; // only for its norm and step
    bool is_backward;
    union args {
        normkit_forward_args forward;
        normkit_backward_args backward;
    } args;
};

enum { MOST_OPERANDS = 27 };

// All of a request's views, present or not, with x or what stands for it first.
struct operands {
    int count;
    struct operand {
        normkit_tensor *view;
        enum role { IGNORED, INPUT, OUTPUT } role;
    } at[MOST_OPERANDS];
};

struct operands operands_of(struct request *request);

// `args` may be other than the request's own.
normkit_status submit(const normkit_context *context, const struct request *request,
                      const void *args);

// `after` is the `size` bytes that hold all operands, and `before` a copy from before the call.
// Spoils both.
void check_against_twin(struct request request, char *before, const char *after, size_t size);

#endif
