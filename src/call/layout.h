// Where an operand's elements lie, relative to its address.
#ifndef NORMKIT_LAYOUT_H
#define NORMKIT_LAYOUT_H

#include "math/dtype.h"

struct axis {
    int64_t extent, stride; // the stride is in bytes
};

// Maps a flat index to a byte offset. Neighbours are merged where the strides allow, and the
// fastest axis comes first. There is always at least one.
struct axes {
    int rank;
    const struct axis *at;
};

// Every operand is indexed twice: by its outer axes, and by its inner ones.
struct layout {
    normkit_dtype type;
    int16_t inner_rank, outer_rank;
    int64_t begin, end; // bytes that bound all elements; equal if there are none
    struct axis at[NORMKIT_MAX_RANK + 1];
};

static inline struct axes inner_axes(const struct layout *layout) {
    const struct axes axes = {layout->inner_rank, layout->at};
    return axes;
}

static inline struct axes outer_axes(const struct layout *layout) {
    const struct axes axes = {layout->outer_rank, layout->at + layout->inner_rank};
    return axes;
}

static inline int64_t axes_offset(struct axes axes, int64_t index) {
    int64_t offset = 0;
    int axis = 0;
    for (; axis + 1 < axes.rank; axis++) {
        offset += index % axes.at[axis].extent * axes.at[axis].stride;
        index /= axes.at[axis].extent;
    }
    return offset + index * axes.at[axis].stride;
}

// How many indices from `index` on are evenly spaced in memory.
static inline int64_t axes_run(struct axes axes, int64_t index) {
    return axes.at[0].extent - (axes.rank == 1 ? index : index % axes.at[0].extent);
}

// Checks that a view is well formed, and describes it. `outer` has a bit for each outer axis.
normkit_status normkit_make_layout(const char *name, const normkit_tensor *tensor, uint32_t outer,
                                   struct layout *layout);

// Makes so many neighbouring outer indices, which divide the first outer axis, the last inner axis.
void normkit_move_inwards(struct layout *layout, int64_t extent);

// Leaves only the first `kept` inner indices, which divide the first inner axis. The rest of the
// inner axes become the first outer ones.
void normkit_move_outwards(struct layout *layout, int64_t kept);

// Of the inner indices, `step` lie between neighbours along an axis of this `extent`. That axis
// keeps only its first `kept`, which is not 0.
void normkit_shorten(struct layout *layout, int64_t step, int64_t extent, int64_t kept);

// For an output, which must not overlap itself.
normkit_status normkit_check_distinct(const char *name, const normkit_tensor *tensor);

#endif
