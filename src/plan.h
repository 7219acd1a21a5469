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

// A vector for each sample, `stride` bytes apart.
struct sample_vectors {
    struct vector first;
    int64_t stride;
};

EVERYWHERE struct vector of_sample(const struct sample_vectors *vectors, int64_t sample) {
    struct vector vector = vectors->first;
    if (vector.data)
        vector.data += sample * vectors->stride;
    return vector;
}

// Rows of doubles with a column for each channel, from one or more parts of a batch.
struct table {
    char *data;
    int64_t parts, part_stride, row_stride, channel_stride;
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

    // `addend` is the residual or dx_addend, `out` is y or dx, and `sum` is the sum or dresidual.
    struct operand x, dy, addend, out, sum;
    struct vector weight, bias, mean, rstd, running_mean, running_var;

    // Sums over all samples, one for each parameter: dweight and dbias in backward, the running
    // mean and variance in forward. updated_total() says what each becomes.
    struct vector totals[TOTALS];
    double momentum;
    bool accumulates, unbiased_variance;

    // Fusions. A type is 0 if there is no such rounding.
    bool zero_centred, modulated;
    bool from_output; // x holds forward's y
    normkit_dtype sum_type, round_to;
    normkit_activation activation;
    double negative_slope;
    int64_t modulations, sample_lines; // the samples and their lines; unless modulated, 1 and all
    struct sample_vectors scale, shift, sample_totals[TOTALS]; // dscale and dshift

    // A batch across processes. With both tables of moments, the call only merges.
    struct table moments, gradient_sums, moments_out;
};

enum operand_index { X, DY, ADDEND, OUT, SUM, OPERANDS };

EVERYWHERE const struct operand *operand_at(const struct plan *plan, enum operand_index index) {
    return index == X     ? &plan->x
           : index == DY  ? &plan->dy
           : index == OUT ? &plan->out
           : index == SUM ? &plan->sum
                          : &plan->addend;
}

EVERYWHERE bool has_totals(const struct plan *plan) {
    return plan->totals[0].data || plan->totals[1].data;
}

// A term whose share is 0 is left out, because 0 times a NaN or an infinity would spoil the rest.
EVERYWHERE double updated_total(const struct plan *plan, double before, double sum) {
    if (plan->backward)
        return plan->accumulates ? before + sum : sum;
    return plan->momentum == 0   ? before
           : plan->momentum == 1 ? sum
                                 : (1 - plan->momentum) * before + plan->momentum * sum;
}

EVERYWHERE bool has_sample_totals(const struct plan *plan) {
    return plan->sample_totals[0].first.data || plan->sample_totals[1].first.data;
}

EVERYWHERE bool adds_residual(const struct plan *plan) {
    return !plan->backward && plan->addend.data;
}

// Whether the statistics were not taken from this x alone.
static inline bool has_foreign_statistics(const struct plan *plan) {
    return plan->inference || plan->moments.data;
}

// Whether statistics must be measured, as they are not given.
static inline bool needs_moments(const struct plan *plan) {
    return !has_foreign_statistics(plan) &&
           !(plan->backward && plan->rstd.data &&
             (plan->mean.data || !plan->centred || plan->from_output));
}

// An activation's backward must find forward's very values from the saved statistics, so forward
// then takes its factors from them too. They are too coarse for f64 data, which is measured again.
EVERYWHERE bool works_from_saved(const struct plan *plan) {
    return plan->activation && plan->arithmetic != NORMKIT_F64;
}

enum norm { LAYER_NORM, RMS_NORM, GROUP_NORM, INSTANCE_NORM, BATCH_NORM };

// Each also leaves the operands in `views`, for a workspace to be checked against.
struct views;
normkit_status normkit_plan_forward(enum norm norm, const normkit_forward_args *args,
                                    struct plan *plan, struct views *views);
normkit_status normkit_plan_backward(enum norm norm, const normkit_backward_args *args,
                                     struct plan *plan, struct views *views);

normkit_status normkit_plan_moments(const normkit_forward_args *args, struct plan *plan,
                                    struct views *views);
normkit_status normkit_plan_merge(const normkit_tensor *parts, const normkit_tensor *moments,
                                  struct plan *plan, struct views *views);
normkit_status normkit_plan_gradient_sums(const normkit_backward_args *args, struct plan *plan,
                                          struct views *views);

#endif
