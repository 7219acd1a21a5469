// A checked call, reduced to what every norm has in common. Back ends see nothing else.
//
// The data is a set of lines, each with the same number of positions. A statistic covers all
// positions of `pooled_lines` neighbouring lines.
//
//                    a line is            its positions are       parameters vary by
//     layer, rms     a sample             the normalized axes     position
//     group          a sample's channel   the pixels              line
//     instance       a sample's channel   the pixels              line
//     batch          a channel            all samples' pixels     line
#ifndef NORMKIT_PLAN_H
#define NORMKIT_PLAN_H

#include <stdbool.h>

#include "integers.h"
#include "normkit.h"

static inline int64_t dtype_size(normkit_dtype type) {
    return type == NORMKIT_F64 ? 8 : type == NORMKIT_F32 ? 4 : 2;
}

// Maps a flat index to a byte offset. Neighbours are merged where the strides allow, and the
// fastest axis comes first. There is always at least one.
struct axes {
    int rank;
    struct {
        int64_t extent, stride;
    } at[NORMKIT_MAX_RANK];
};

static inline int64_t axes_offset(const struct axes *axes, int64_t index) {
    int64_t offset = 0;
    int axis = 0;
    for (; axis + 1 < axes->rank; axis++) {
        offset += index % axes->at[axis].extent * axes->at[axis].stride;
        index /= axes->at[axis].extent;
    }
    return offset + index * axes->at[axis].stride;
}

// How many indices from `index` on are evenly spaced in memory.
static inline int64_t axes_run(const struct axes *axes, int64_t index) {
    return axes->at[0].extent - (axes->rank == 1 ? index : index % axes->at[0].extent);
}

// An operand of x's shape. Like a vector, it is absent, and otherwise unset, if `data` is NULL.
struct operand {
    char *data;
    normkit_dtype type;
    struct axes lines, positions;
};

// An operand with one element for each parameter or for each statistic.
struct vector {
    char *data;
    normkit_dtype type;
    struct axes axes;
};

// Which way lines lie in memory: as the rows of a matrix, or side by side as its columns.
enum walk { ROWS, COLUMNS };

enum { TOTALS = 2 };

struct plan {
    bool backward;
    bool centred;                // false for RMSNorm
    bool inference;              // statistics come from running_mean and running_var
    bool parameters_by_position; // otherwise by line: line i has parameter i % parameters
    enum walk walk;
    normkit_dtype arithmetic;
    double eps;

    int64_t lines, positions, pooled_lines, parameters, statistics;
    int64_t line_span;     // lines come in runs of this many, as the channels of one sample do
    int64_t position_span; // and so do positions, as the pixels of one plane do

    struct operand x, dy, addend, out; // `out` is y or dx
    struct vector weight, bias, mean, rstd, running_mean, running_var;

    // Sums over all samples, one for each parameter: dweight and dbias in backward, the running
    // mean and variance in forward. Each becomes keep * itself + gain * sum.
    struct vector totals[TOTALS];
    double totals_keep, totals_gain;
    bool unbiased_variance;
};

enum operand_index { X, DY, ADDEND, OUT, OPERANDS };

EVERYWHERE const struct operand *operand_at(const struct plan *plan, enum operand_index index) {
    return index == X     ? &plan->x
           : index == DY  ? &plan->dy
           : index == OUT ? &plan->out
                          : &plan->addend;
}

EVERYWHERE bool has_totals(const struct plan *plan) {
    return plan->totals[0].data || plan->totals[1].data;
}

// Whether statistics must be measured, as they are not given.
static inline bool needs_moments(const struct plan *plan) {
    return !plan->inference &&
           !(plan->backward && plan->rstd.data && (plan->mean.data || !plan->centred));
}

enum norm { LAYER_NORM, RMS_NORM, GROUP_NORM, INSTANCE_NORM, BATCH_NORM };

normkit_status normkit_plan_forward(enum norm norm, const normkit_forward_args *args,
                                    struct plan *plan);
normkit_status normkit_plan_backward(enum norm norm, const normkit_backward_args *args,
                                     struct plan *plan);

#endif
