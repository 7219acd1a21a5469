// Checks on a call's views that are the same for every norm.
#ifndef NORMKIT_VIEWS_H
#define NORMKIT_VIEWS_H

#include <stdbool.h>

#include "normkit.h"

enum access {
    READ,
    WRITE,
    READ_ELEMENTWISE,  // an input that an elementwise output may replace in place
    WRITE_ELEMENTWISE, // an output of x's shape
};

// The views admitted so far, and the bytes [begin, end) that bound each.
struct views {
    int count;
    struct view {
        const normkit_tensor *tensor;
        const char *name;
        enum access access;
        uintptr_t begin, end;
    } at[20];
};

// Checks that `tensor` is well formed and that it neither overwrites nor is overwritten by an
// earlier view. Inputs must be admitted before outputs.
normkit_status normkit_admit_view(struct views *views, const char *name,
                                  const normkit_tensor *tensor, enum access access);

// Checks that the workspace shares no byte with an admitted view.
normkit_status normkit_check_workspace(const struct views *views, const void *workspace,
                                       size_t size);

#endif
