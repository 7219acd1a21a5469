// A test case for any norm, and its inputs and results as plain arrays in row-major order.
#ifndef PROBLEM_H
#define PROBLEM_H

#include "buffer.h"

enum norm_kind { LAYER, RMS, GROUP, INSTANCE, BATCH, NORM_KINDS };

enum distribution {
    NORMAL,
    RECTIFIED,   // after a ReLU
    PIXELS,      // whole numbers from 0 to 255
    OFFSET,      // a mean of a million deviations, or as many as the type resolves
    DRIFTING,    // a mean that moves from start to end
    CONSTANT,    // a large value throughout
    TWO_VALUED,  // rounding errors that all lean one way
    OUTLIER,     // one large value among many that its square absorbs
    LOG_NORMAL,  // many orders of magnitude
    HUGE_VALUES, // squares overflow
    LARGEST,     // even differences overflow
    TINY_VALUES, // squares underflow
    SUBNORMAL,
    MIXED_SCALES, // ordinary, huge and tiny statistics side by side
    DISTRIBUTIONS,
};

enum option {
    NO_WEIGHT = 1 << 0,
    NO_BIAS = 1 << 1, // and no dbias
    NO_SAVED_STATISTICS = 1 << 2,
    NO_DX = 1 << 3,
    NO_DWEIGHT = 1 << 4,
    IN_PLACE = 1 << 5,
    WITH_ADDEND = 1 << 6,
    ACCUMULATE = 1 << 7, // into dweight and dbias, and with WITH_ADDEND into dx
    RUNNING = 1 << 8,
    BIASED_RUNNING = 1 << 9,
    INFERENCE = 1 << 10,
    HUGE_DY = 1 << 11,
};

enum fusion {
    // Layer and RMS; GroupNorm has a scale and shift too
    RESIDUAL = 1 << 0,
    NO_SUM = 1 << 1,
    SCALE = 1 << 2,
    SHIFT = 1 << 3,
    ZERO_CENTRED = 1 << 4,
    FROM_OUTPUT = 1 << 5,
    // Batch: as three processes would do it, one of them without samples
    IN_PARTS = 1 << 6,
    // Layer and RMS
    GATE = 1 << 7,
    GATE_FIRST = 1 << 8,
    SIGMOID_GATE = 1 << 9,
    // RMS
    L2 = 1 << 10,
    EPS_UNDER_ROOT = 1 << 11,
    // Group, instance and batch
    SHORTCUT = 1 << 12,
    LENGTHS = 1 << 13,
    // All
    MASK = 1 << 14,
    // Layer and RMS, with a residual and with a quantized y
    DROPOUT = 1 << 15,
    GIVEN_SCALES = 1 << 16,
};

// Which of the norm's functions a call is for.
enum step { WHOLE_NORM, OWN_PART, MERGE_PARTS };

// Zero is the usual choice in every field but the norm and the shape.
struct problem {
    enum norm_kind norm;
    int rank;
    int64_t shape[NORMKIT_MAX_RANK];
    uint32_t axes;
    normkit_dtype quantized; // the type of y in one more forward
    int64_t groups, group_size, block_size;
    normkit_dtype type, out_type, parameter_type, statistic_type;
    enum layout layout, out_layout, dy_layout, vector_layout;
    enum distribution distribution;
    unsigned options;
    double eps; // 0 means 1e-5, and ZERO_EPS means 0
    unsigned fusions;
    normkit_dtype residual_type, sum_type, round_to;
    normkit_activation activation;
    enum step step;
    uint32_t mask_axes; // along which it varies
    int length_axis;
};

#define ZERO_EPS (-1.0)
#define SHAPE(...) .rank = COUNT(((int64_t[]){__VA_ARGS__})), .shape = {__VA_ARGS__}
#define MOMENTUM 0.25
#define NEGATIVE_SLOPE 0.2
#define DROP_RATE 0.3
#define SEED (-0x123456789ab000)

static inline normkit_dtype arithmetic_of(const struct problem *p) {
    const bool wide = p->type == NORMKIT_F64 || p->out_type == NORMKIT_F64 ||
                      p->residual_type == NORMKIT_F64 || p->sum_type == NORMKIT_F64;
    return wide ? NORMKIT_F64 : NORMKIT_F32;
}

static inline bool gates_first(const struct problem *p) {
    return p->fusions & GATE && p->fusions & GATE_FIRST;
}

static inline bool has_epilogue(const struct problem *p) {
    return p->activation || p->fusions & SHORTCUT || (p->fusions & GATE && !gates_first(p));
}

static inline bool is_padded_problem(const struct problem *p) {
    return p->fusions & (MASK | LENGTHS);
}

// Backward picks its arithmetic from its own operands, which may leave out forward's widest.
static inline struct problem as_backward_sees(struct problem p) {
    if (p.options & NO_DX)
        p.type = p.residual_type = p.out_type;
    if (p.fusions & FROM_OUTPUT)
        p.sum_type = p.out_type;
    return p;
}

struct inputs {
    int64_t elements, parameters, statistics, modulations, blocks;
    int64_t *parameter_of, *statistic_of; // for each element
    int64_t *number_of;                   // of each element, as rows of features count them
    // x and dy hold ordinary values and 0 in the padding. The library is given NaNs there.
    double *valid, *lengths, *counts; // for each element, sample and statistic
    double *kept;                     // by dropout
    double *y_scales;                 // that are given
    double *x, *dy, *addend;
    double *side;                            // the gate or the shortcut, in y's type
    double *branch, *residual;               // with RESIDUAL, forward's inputs, whose sum is x
    double *scale, *shift, *dscale, *dshift; // for each sample and parameter
    double *weight, *bias, *dweight, *dbias, *running_mean, *running_var;
};

// Those of x's shape, and then one for each statistic, modulation, parameter and block.
enum result {
    Y,
    DX,
    DRESIDUAL,
    DSIDE,
    CODES,
    SUM_OUT,
    MEAN_OUT,
    RSTD_OUT,
    DSCALE,
    DSHIFT,
    DWEIGHT,
    DBIAS,
    RUNNING_MEAN,
    RUNNING_VAR,
    Y_SCALES,
    RESULTS
};

static inline int64_t result_count(const struct inputs *inputs, enum result result) {
    return result <= SUM_OUT    ? inputs->elements
           : result <= RSTD_OUT ? inputs->statistics
           : result <= DSHIFT   ? inputs->modulations
           : result == Y_SCALES ? inputs->blocks
                                : inputs->parameters;
}

// An element's place in scale and shift. They have one sample unless the problem has them.
static inline int64_t modulation_of(const struct inputs *in, int64_t i) {
    const int64_t samples = in->modulations / in->parameters;
    return (samples > 1 ? i / (in->elements / samples) * in->parameters : 0) + in->parameter_of[i];
}

// Replaces the zeros that stand for usual choices.
struct problem complete(struct problem problem);
const char *describe(const struct problem *problem);

// The row-major index of an element of x, in a tensor that has only some of its axes.
int64_t index_along(const struct problem *problem, uint32_t axes, int64_t element);

struct inputs make_inputs(const struct problem *problem);
void free_inputs(struct inputs *inputs);

#endif
