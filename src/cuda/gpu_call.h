// A geometry and its addresses, as the kernels take them. It is passed by value, so it holds only
// what they read, and no pointer to host memory. Fields mean what they do in call/geometry.h.
#ifndef NORMKIT_GPU_CALL_H
#define NORMKIT_GPU_CALL_H

#include "call/layout.h"
#include "math/batch.h"

// As `struct axes`. Most kernels have no need of the list, so it lies past the end of their
// arguments, `distance` bytes after this struct. A copy elsewhere cannot find it.
struct gpu_axes {
    int16_t rank, distance;
};

EVERYWHERE const struct axis *list_of(const struct gpu_axes *axes) {
    return (const struct axis *)((const char *)axes + axes->distance);
}

// An operand of x's shape. Like a vector, it is absent if `data` is NULL.
struct gpu_tensor {
    char *data;
    normkit_dtype type;
    struct gpu_axes lines, positions;
};

// An operand with one element for each parameter or for each statistic.
struct gpu_vector {
    char *data;
    normkit_dtype type;
    struct gpu_axes axes;
};

// A vector for each sample, `stride` bytes apart.
struct sample_vectors {
    struct gpu_vector first;
    int64_t stride;
};

struct gpu_call {
    bool backward, centred, by_position, in_rows;
    bool measures, inference; // the source of the statistics is MEASURED, or RUNNING
    bool from_output, works_from_saved, has_batch_totals;
    normkit_dtype arithmetic;
    bool has_epilogue, has_prologue, is_l2, finds_scales;
    double eps, floor, dropout;
    int64_t block_size, pixels, length_step, longest;

    int64_t lines, positions, members, parameters, statistics;
    int64_t line_run, position_run, samples, sample_lines, groups;

    double momentum, negative_slope;
    bool accumulates, unbiased, zero_centred, modulated;
    normkit_dtype sum_type, round_to;
    normkit_activation activation, gate_activation;

    // `x` is y in backward from the output. `addend` is the residual or dx_addend, `out` is y or
    // dx, and `sum` is the sum or dresidual. `side` is the gate or the shortcut.
    struct gpu_tensor x, dy, addend, out, sum, side, dside, mask;
    struct gpu_vector weight, bias, mean, rstd, lengths, seed, y_scales;
    struct gpu_vector running_mean, running_var; // in inference
    // dweight and dbias, the running statistics in training, or the rows of gradient_sums.
    struct gpu_vector totals[TOTALS];
    struct sample_vectors scale, shift, sample_totals[TOTALS]; // dscale and dshift

    // A batch across processes. With both tables of moments, the call only merges.
    struct table moments, gradient_sums, moments_out;
};

// Forward and backward share their loads and stores, which therefore know a tensor by its role.
enum role { X, DY, ADDEND, OUT, SUM, SIDE, DSIDE, MASK, ROLES };

EVERYWHERE const struct gpu_tensor *tensor_in(const struct gpu_call *call, enum role role) {
    return role == X       ? &call->x
           : role == DY    ? &call->dy
           : role == OUT   ? &call->out
           : role == SUM   ? &call->sum
           : role == SIDE  ? &call->side
           : role == DSIDE ? &call->dside
           : role == MASK  ? &call->mask
                           : &call->addend;
}

EVERYWHERE bool has_padding(const struct gpu_call *call) {
    return call->mask.data || call->lengths.data;
}

EVERYWHERE bool has_totals(const struct gpu_call *call) {
    return call->totals[0].data || call->totals[1].data;
}

EVERYWHERE bool has_sample_totals(const struct gpu_call *call) {
    return call->sample_totals[0].first.data || call->sample_totals[1].first.data;
}

EVERYWHERE bool has_modulation(const struct gpu_call *call) {
    return call->scale.first.data || call->shift.first.data || has_sample_totals(call);
}

// Enough for the lines and positions of each tensor, and for the vectors that a call can have: 10,
// and lengths or a seed.
enum { MOST_GPU_AXES = ROLES * (NORMKIT_MAX_RANK + 1) + 10 * NORMKIT_MAX_RANK + 1 };

// Their header is C that nvcc cannot read as C++.
struct geometry;
struct addresses;

// Fills `lists` with the operands' axes. It must lie after `call`, in the same struct.
void normkit_make_gpu_call(const struct geometry *g, const struct addresses *at,
                           struct gpu_call *call, struct axis lists[MOST_GPU_AXES]);

#endif
