// A checked call, reduced to what every norm has in common, without any address.
//
// x is seen as lines of equally many positions. A statistic covers all positions of `members`
// neighbouring lines, which is 1 except in GroupNorm.
//
//                    a line is            its positions are       parameters vary by
//     layer, rms     a row of features    the normalized axes     position
//     group          a sample's channel   the pixels              line
//     instance       a sample's channel   the pixels              line
//     batch          a channel            all samples' pixels     line
#ifndef NORMKIT_GEOMETRY_H
#define NORMKIT_GEOMETRY_H

#include "layout.h"
#include "math/batch.h"
#include "operands.h"

// How lines lie in memory: as the rows of a matrix, or side by side as its columns.
enum walk { ROWS, COLUMNS };

// Where the statistics come from. The first two are x's own, and code relies on that order.
enum source {
    MEASURED, // from x
    SAVED,    // in backward, from mean and rstd
    RUNNING,  // in inference, from running_mean and running_var
    SHARED,   // in a batch across processes, from moments
};

struct geometry {
    operand_set operands, written;
    enum operand input, output; // x, or in backward perhaps y; and y or dx

    bool backward;
    bool centred;     // false for RMSNorm
    bool by_position; // of the parameters. Otherwise line i has parameter i % parameters.
    enum source source;
    enum walk walk;
    normkit_dtype arithmetic; // f32 or f64
    double eps;

    int64_t lines, positions, members, parameters, statistics;
    int64_t line_run;     // lines come in runs of this many, as the channels of one sample do
    int64_t position_run; // and so do positions, as the pixels of one plane do
    // With scale and shift, the samples; else 1. If those go by position, `modulated` is set, and
    // each has `sample_lines`; else that is all lines.
    int64_t samples, sample_lines;
    // By position, so many neighbouring lines have different parameters, and so many neighbouring
    // positions the same. Both are 1 unless a line is a group of features or channels.
    int64_t groups, repeats;

    double momentum, negative_slope;
    bool accumulates, unbiased, zero_centred, modulated;
    normkit_dtype sum_type, round_to;               // 0 if there is no such rounding
    normkit_activation activation, gate_activation; // the latter is 0 without a gate
    // Something follows the weight and bias: a shortcut, an activation or a gate. Or a gate comes
    // before the norm.
    bool has_epilogue, has_prologue;
    // An L2 norm is RMSNorm without the division by the number of values. If it has a `floor`, that
    // is the least length, and eps is 0.
    bool is_l2;
    double floor;

    double dropout;
    // A quantized y has a scale for each so many elements of a row. Otherwise it is 0.
    int64_t block_size;
    // With lengths: a sample has `pixels` positions, and a length counts runs of `length_step` of
    // them, up to `longest`.
    int64_t pixels, length_step, longest;
    int64_t batch_elements; // x's; or if x is one sample that was cut out, its whole batch's

    // Set for the call's operands only. Like x, a mask or an operand of its shape has the lines as
    // its outer axes, and the positions as its inner ones. A vector has only inner ones, unless
    // there is one for each sample or row.
    struct layout layouts[OPERANDS];
};

// The WITH_ constants in these let the compiler drop the code of what a build leaves out.

static inline bool has_any(const struct geometry *g, operand_set set) {
    return g->operands & (WITH_FUSIONS ? set : set & ~FUSED_OPERANDS);
}
static inline bool has(const struct geometry *g, enum operand operand) {
    return has_any(g, BIT(operand));
}
static inline bool writes(const struct geometry *g, enum operand operand) {
    return g->written >> operand & 1;
}
static inline normkit_dtype type_of(const struct geometry *g, enum operand operand) {
    return g->layouts[operand].type;
}

static inline bool has_epilogue(const struct geometry *g) {
    return WITH_FUSIONS && g->has_epilogue;
}
static inline bool has_prologue(const struct geometry *g) {
    return WITH_FUSIONS && g->has_prologue;
}
static inline bool has_dropout(const struct geometry *g) { return WITH_FUSIONS && g->dropout > 0; }
static inline bool is_modulated(const struct geometry *g) { return WITH_FUSIONS && g->modulated; }
static inline bool is_backward(const struct geometry *g) { return WITH_BACKWARD && g->backward; }
static inline bool quantizes(const struct geometry *g) { return WITH_8_BIT && g->block_size; }
static inline bool is_f64(const struct geometry *g) {
    return WITH_F64 && g->arithmetic == NORMKIT_F64;
}

static inline bool is_empty(const struct geometry *g) { return g->lines == 0 || g->positions == 0; }
static inline bool from_output(const struct geometry *g) {
    return WITH_BACKWARD && g->input == OP_Y;
}
static inline bool has_groups(const struct geometry *g) { return g->groups * g->repeats > 1; }

static inline bool is_padded(const struct geometry *g) {
    return has_any(g, BIT(OP_MASK) | BIT(OP_LENGTHS));
}
static inline bool reads_gradient_sums(const struct geometry *g) {
    return has(g, OP_GRADIENT_SUMS) && !writes(g, OP_GRADIENT_SUMS);
}

// Whether the call writes a pair of totals: sums over all samples, one for each parameter.
static inline bool writes_totals(const struct geometry *g) {
    return g->written & (BIT(OP_RUNNING_MEAN) | BIT(OP_RUNNING_VAR) | BIT(OP_DWEIGHT) |
                         BIT(OP_DBIAS) | BIT(OP_DSCALE) | BIT(OP_DSHIFT) | BIT(OP_GRADIENT_SUMS));
}

// Whether they are those of a whole batch across processes, and so come from its tables.
static inline bool has_batch_totals(const struct geometry *g) {
    return g->source == SHARED && (!is_backward(g) || reads_gradient_sums(g));
}

// An epilogue's backward must find forward's very values from the saved statistics, so forward
// then takes its factors from them too. They are too coarse for f64 data, which is measured again.
static inline bool works_from_saved(const struct geometry *g) {
    return has_epilogue(g) && !is_f64(g);
}

// The rstd of a statistic whose values are all the same, or of none.
static inline double rstd_of_constant(const struct geometry *g) {
    return 1 / (g->floor > 0 ? g->floor : sqrt(g->eps));
}

static inline bool has_sample_parameters(const struct geometry *g) {
    return has_any(g, BIT(OP_SCALE) | BIT(OP_SHIFT) | BIT(OP_DSCALE) | BIT(OP_DSHIFT));
}

// By position, the parameters of a sample's `groups` lines, with their repeats.
static inline int64_t parameter_positions(const struct geometry *g) {
    return g->groups * g->positions;
}

// Of lengths or the seed, on the CPU.
static inline int64_t integer_at(const struct geometry *g, const struct addresses *at,
                                 enum operand operand, int64_t index) {
    const char *from = at->of[operand] + index * g->layouts[operand].at[0].stride;
    int64_t wide = 0;
    int32_t narrow = 0;
    if (type_of(g, operand) == NORMKIT_I64)
        memcpy(&wide, from, sizeof wide);
    else
        memcpy(&narrow, from, sizeof narrow);
    return wide + narrow;
}

// Sees a GroupNorm by position instead: a line is a whole group of a sample.
void normkit_join_groups(struct geometry *g);

// For the operands of a batch across processes. It has no data if the call has no such operand.
struct table normkit_table_of(const struct geometry *g, const struct addresses *at,
                              enum operand operand);

#endif
