// The problems that sweeps start from.
#ifndef SWEEPS_H
#define SWEEPS_H

#include "verify.h"

static const normkit_dtype types[] = {NORMKIT_F32, NORMKIT_BF16, NORMKIT_F16, NORMKIT_F64};

// One problem for each way through the kernels and the schedule.
static const struct problem walks[] = {
    {LAYER, SHAPE(70, 45)},
    {LAYER, SHAPE(7, 1001)},
    {LAYER, SHAPE(600, 3)},
    {LAYER, SHAPE(3, 20000)},
    {RMS, SHAPE(19, 200), .options = NO_BIAS},
    {RMS, SHAPE(3, 9000), .options = NO_BIAS},
    {LAYER, SHAPE(2, 96, 7, 7), .axes = NORMKIT_AXIS(1)},
    {RMS, SHAPE(2, 600, 35), .axes = NORMKIT_AXIS(1)},
    {GROUP, SHAPE(2, 30, 7, 7), .groups = 3},
    {GROUP, SHAPE(1, 6, 70, 70), .groups = 1},
    {GROUP, SHAPE(1, 70, 25, 25), .groups = 7, .layout = CHANNELS_LAST},
    {INSTANCE, SHAPE(3, 5, 18, 18)},
    {INSTANCE, SHAPE(2, 3, 45, 45), .layout = CHANNELS_LAST},
    {BATCH, SHAPE(9, 20, 7, 7)},
    {BATCH, SHAPE(1100, 35)},
    {BATCH, SHAPE(260, 5, 2, 3)},
    {GROUP, SHAPE(3, 600), .groups = 12},
    {GROUP, SHAPE(4, 12, 2, 3), .groups = 4},
    {LAYER, SHAPE(9, 20, 3), .axes = NORMKIT_AXIS(1)},
};

enum { MODULATION = SCALE | SHIFT };

static const struct problem layer_fusions[] = {
    {.fusions = RESIDUAL},
    {.fusions = RESIDUAL, .options = IN_PLACE | WITH_ADDEND},
    {.fusions = RESIDUAL | NO_SUM, .options = IN_PLACE},
    {.fusions = RESIDUAL, .residual_type = NORMKIT_F32, .options = WITH_ADDEND},
    {.fusions = MODULATION},
    {.fusions = ZERO_CENTRED},
    {.round_to = NORMKIT_BF16},
    {.fusions = FROM_OUTPUT},
    {.fusions = RESIDUAL | MODULATION | ZERO_CENTRED, .round_to = NORMKIT_F16},
};

static inline int fusion_count(const struct problem *p) {
    return p->norm <= RMS ? COUNT(layer_fusions) : NORMKIT_SILU;
}

static inline struct problem with_fusion(struct problem p, int index) {
    if (p.norm > RMS) {
        p.activation = (normkit_activation)(1 + index % NORMKIT_SILU);
        return p;
    }
    const struct problem *fusion = &layer_fusions[index];
    p.fusions = fusion->fusions;
    p.options |= fusion->options;
    p.residual_type = fusion->residual_type;
    p.round_to = fusion->round_to;
    return p;
}

// Those with a pass over the tile, groups or another divisor. The last two are for RMSNorm alone.
static const struct problem layer_formulas[] = {
    {.fusions = GATE, .round_to = NORMKIT_BF16},
    {.fusions = GATE | GATE_FIRST, .group_size = 1, .options = WITH_ADDEND},
    {.fusions = GATE | SIGMOID_GATE | RESIDUAL, .options = IN_PLACE},
    {.activation = NORMKIT_GELU},
    {.activation = NORMKIT_RELU, .fusions = MODULATION, .group_size = 1},
    {.group_size = 1},
    {.fusions = L2},
    {.fusions = L2 | EPS_UNDER_ROOT, .activation = NORMKIT_SILU},
};

// The last two are for GroupNorm alone.
static const struct problem channel_formulas[] = {
    {.fusions = SHORTCUT, .activation = NORMKIT_RELU},
    {.fusions = SHORTCUT, .options = IN_PLACE | WITH_ADDEND},
    {.activation = NORMKIT_GELU},
    {.fusions = MODULATION, .options = ACCUMULATE},
    {.fusions = MODULATION | SHORTCUT, .activation = NORMKIT_SILU},
};

static inline int formula_count(const struct problem *p) {
    return p->norm <= RMS ? COUNT(layer_formulas) - (p->norm == RMS ? 0 : 2)
                          : COUNT(channel_formulas) - (p->norm == GROUP ? 0 : 2);
}

// The largest divisor of the last normalized axis, up to half of it.
static inline int64_t group_size_for(const struct problem *p) {
    const int64_t extent = p->shape[p->axes ? 31 - __builtin_clz(p->axes) : p->rank - 1];
    int64_t size = extent < 2 ? 1 : extent / 2;
    while (extent % size != 0)
        size--;
    return size;
}

static inline struct problem with_formula(struct problem p, int index) {
    const struct problem *formula =
        p.norm <= RMS ? &layer_formulas[index] : &channel_formulas[index];
    p.fusions = formula->fusions;
    p.options |= formula->options;
    p.round_to = formula->round_to;
    p.activation = formula->activation;
    p.group_size = formula->group_size ? group_size_for(&p) : 0;
    return p;
}

enum { PADDINGS = 4 };

// The usual mask, which all channels or rows share; one for each element; one for each sample; and
// lengths, where there is an axis for them.
static inline struct problem with_padding(struct problem p, int index) {
    const uint32_t all = NORMKIT_AXIS(p.rank) - 1, axes = complete(p).axes;
    const bool has_lengths = index == 3 && p.norm > RMS && p.rank > 2;
    p.fusions |= has_lengths ? LENGTHS : MASK;
    p.mask_axes = has_lengths     ? 0
                  : index == 1    ? all
                  : index == 2    ? 1
                  : p.norm <= RMS ? axes
                                  : all & ~axes;
    return p;
}

static inline struct problem with_codes(struct problem p, int index) {
    p.quantized = NORMKIT_I8 + index % 3;
    p.block_size = index / 3 % 2 ? group_size_for(&p) : 0;
    p.fusions |= index / 6 % 2 ? GIVEN_SCALES : 0;
    return p;
}

// One of 2 * COUNT(walks): each walk, large enough for threads along its first axis or its last.
static inline struct problem large_walk(int i, int64_t elements) {
    struct problem p = walks[i / 2];
    p = i % 3 ? p : with_fusion(p, i / 3 % fusion_count(&p));
    p = i % 3 == 1 ? with_formula(p, i / 3 % formula_count(&p)) : p;
    p.options |= p.norm >= INSTANCE ? RUNNING : 0;
    p.distribution = i % 5 ? NORMAL : MIXED_SCALES;
    const normkit_tensor view = normkit_make_tensor(NORMKIT_F32, NULL, p.rank, p.shape, NULL);
    p.shape[i % 2 ? p.rank - 1 : 0] *= 1 + elements / element_count(&view);
    return p;
}

// Fills in all but the norm and the shape.
static inline struct problem with_random_options(struct problem p) {
    int64_t elements = 1;
    for (int axis = 0; axis < p.rank; axis++)
        elements *= p.shape[axis];
    const int channel = p.norm <= RMS ? 0 : (int)(1 + random_below(p.rank - 1));
    p.axes = p.norm <= RMS ? (uint32_t)random_below(1 << p.rank) : NORMKIT_AXIS(channel);
    if (p.norm == GROUP)
        for (p.groups = 1 + random_below(p.shape[channel] + 1); p.shape[channel] % p.groups != 0;)
            p.groups--;

    normkit_dtype *chosen[] = {&p.type, &p.out_type, &p.parameter_type, &p.statistic_type};
    enum layout *layouts[] = {&p.layout, &p.out_layout, &p.dy_layout, &p.vector_layout};
    for (int i = 0; i < 4; i++) {
        *chosen[i] = i == 0 || random_below(3) == 0 ? types[random_below(COUNT(types))] : 0;
        *layouts[i] =
            i == 0 || random_below(3) == 0 ? (enum layout)random_below(LAYOUTS) : SAME_AS_X;
    }
    p.distribution = (enum distribution)random_below(LOG_NORMAL + 1);
    p.options = (unsigned)random_below(p.norm >= INSTANCE ? 2 * INFERENCE : RUNNING);
    p.options &= (unsigned)random_bits();
    if (elements == p.shape[channel] * (p.norm == INSTANCE ? p.shape[0] : 1) && p.options & RUNNING)
        p.options |= BIASED_RUNNING;
    return p;
}

static inline struct problem random_problem(void) {
    static const int64_t extents[] = {0, 1, 1,  2,  2,  3,  3,   4,   5,
                                      7, 9, 16, 20, 33, 70, 130, 600, 4500};
    struct problem p = {.norm = (enum norm_kind)random_below(NORM_KINDS)};
    p.rank = (int)(p.norm <= RMS ? 1 + random_below(5) : 2 + random_below(4));
    int64_t elements = INT64_MAX;
    while (elements > 100000 || (elements == 0 && random_below(4) > 0)) {
        elements = 1;
        for (int axis = 0; axis < p.rank; axis++)
            elements *= p.shape[axis] = extents[random_below(COUNT(extents))];
    }
    for (int axis = 0; elements == 0 && axis < p.rank; axis++)
        p.shape[axis] %= 8;
    return with_random_options(p);
}

static inline normkit_dtype sometimes_a_type(void) {
    return random_below(3) == 0 ? types[random_below(COUNT(types))] : 0;
}

static inline unsigned sometimes(unsigned fusions) {
    return random_below(3) == 0 ? (unsigned)random_bits() & fusions : 0;
}

static inline struct problem with_random_padding(struct problem p) {
    const uint32_t pixel_axes = (NORMKIT_AXIS(p.rank) - 2) & ~p.axes;
    const int axis = (int)random_below(p.rank);
    p.length_axis = p.norm > RMS && pixel_axes >> axis & 1 ? axis : 0;
    p.fusions |= p.length_axis ? LENGTHS : MASK;
    p.mask_axes = p.length_axis ? 0 : (uint32_t)random_below(1 << p.rank);
    return p;
}

static inline struct problem with_random_fusions(struct problem p, bool in_parts) {
    if (p.norm > RMS) {
        p.activation = (normkit_activation)random_below(NORMKIT_SIGMOID + 1);
        p.fusions = p.norm == BATCH && !(p.options & INFERENCE) && in_parts ? IN_PARTS : 0;
        p.fusions |= sometimes(SHORTCUT | (p.norm == GROUP ? MODULATION : 0));
        return random_below(3) == 2 ? with_random_padding(p) : p;
    }
    p.fusions = (unsigned)random_below(2 * FROM_OUTPUT);
    if (p.rank == 1 || p.axes & 1)
        p.fusions &= ~(unsigned)MODULATION;
    p.residual_type = sometimes_a_type();
    p.sum_type = sometimes_a_type();
    p.round_to = p.fusions & FROM_OUTPUT ? 0 : sometimes_a_type();
    p.distribution = p.fusions & FROM_OUTPUT ? NORMAL : p.distribution;
    p.group_size = sometimes(1) ? group_size_for(&p) : 0;
    p.fusions |= p.norm == RMS && !(p.fusions & FROM_OUTPUT) ? sometimes(L2 | EPS_UNDER_ROOT) : 0;
    if (!(p.fusions & FROM_OUTPUT)) {
        p.fusions |= (unsigned)random_bits() & (GATE | GATE_FIRST | SIGMOID_GATE);
        p.activation = (normkit_activation)(sometimes(7) % (NORMKIT_SIGMOID + 1));
    }
    p.fusions |= sometimes(DROPOUT);
    p = random_below(4) == 3 ? with_codes(p, (int)random_below(12)) : p;
    return random_below(4) == 3 ? with_random_padding(p) : p;
}

#endif
