// Every tensor that a call can have, and the one table that says what each must be.
#ifndef NORMKIT_OPERANDS_H
#define NORMKIT_OPERANDS_H

#include <stddef.h>

#include "math/dtype.h"

// Inputs come before the outputs that could overwrite them, so that an error blames the output.
enum operand {
    OP_X,
    OP_DY,
    OP_RESIDUAL,
    OP_DX_ADDEND,
    OP_GATE,
    OP_SHORTCUT,
    OP_WEIGHT,
    OP_BIAS,
    OP_SCALE,
    OP_SHIFT,
    OP_MASK,
    OP_LENGTHS,
    OP_SEED,
    OP_PARTS,
    OP_MOMENTS,
    OP_SUM,
    OP_Y,
    OP_Y_SCALES,
    OP_MEAN,
    OP_RSTD,
    OP_RUNNING_MEAN,
    OP_RUNNING_VAR,
    OP_GRADIENT_SUMS,
    OP_DX,
    OP_DRESIDUAL,
    OP_DGATE,
    OP_DSHORTCUT,
    OP_DSCALE,
    OP_DSHIFT,
    OP_DWEIGHT,
    OP_DBIAS,
    OPERANDS
};

// A set of operands has a bit for each.
typedef uint32_t operand_set;
_Static_assert(OPERANDS <= 32, "each has a bit");
#define BIT(operand) (UINT32_C(1) << (operand))
#define FUSED_OPERANDS                                                                             \
    (BIT(OP_RESIDUAL) | BIT(OP_SUM) | BIT(OP_DRESIDUAL) | BIT(OP_GATE) | BIT(OP_DGATE) |           \
     BIT(OP_SHORTCUT) | BIT(OP_DSHORTCUT) | BIT(OP_SCALE) | BIT(OP_SHIFT) | BIT(OP_DSCALE) |       \
     BIT(OP_DSHIFT) | BIT(OP_MASK) | BIT(OP_LENGTHS) | BIT(OP_SEED))
#define FOR_EACH_OPERAND(operand, set)                                                             \
    for (operand_set operand##_left = (set), operand;                                              \
         operand##_left && (operand = (operand_set)lowest_bit(operand##_left), true);              \
         operand##_left &= operand##_left - 1)

enum shape_rule {
    LIKE_X,
    PER_PARAMETER,
    PER_STATISTIC,
    PER_SAMPLE_PARAMETER, // an axis of samples, and then the weight's shape
    PER_BLOCK,            // of a quantized y
    BROADCAST,            // bool, with axes that x has or that have an extent of 1
    PER_SAMPLE,           // these two are integers
    SINGLE,
    MOMENT_TABLE, // these three are f64, with a column for each channel
    SUM_TABLE,
    MOMENT_TABLES,
};

// The norms that take an operand, with a bit for each normkit_norm.
enum owners {
    ALL_NORMS = 0x3e,
    CENTRED_NORMS = ALL_NORMS & ~(1 << NORMKIT_RMS_NORM),
    FEATURE_NORMS = 1 << NORMKIT_LAYER_NORM | 1 << NORMKIT_RMS_NORM,
    CHANNEL_NORMS = ALL_NORMS & ~FEATURE_NORMS,
    MODULATED_NORMS = FEATURE_NORMS | 1 << NORMKIT_GROUP_NORM,
    RMS_NORM_ONLY = 1 << NORMKIT_RMS_NORM,
    TRACKING_NORMS = 1 << NORMKIT_INSTANCE_NORM | 1 << NORMKIT_BATCH_NORM,
    BATCH_NORM_ONLY = 1 << NORMKIT_BATCH_NORM,
};

enum access { UNUSED, READ, WRITTEN };

struct operand_rule {
    const char *name;
    enum shape_rule shape;
    enum owners owners;
    struct {
        enum access access;
        size_t offset; // of its view in the arguments
    } in[2];           // forward and backward
    size_t address;    // its offset in normkit_addresses
};

#define FORWARD(name, access) access, offsetof(normkit_forward_args, name)
#define BACKWARD(name, access) access, offsetof(normkit_backward_args, name)
#define ROW(name, shape, owners, ...)                                                              \
    { #name, shape, owners, {__VA_ARGS__ }, offsetof(normkit_addresses, name) }
#define IN_FORWARD(name, shape, owners, access) ROW(name, shape, owners, {FORWARD(name, access)})
#define IN_BACKWARD(name, shape, owners, access)                                                   \
    ROW(name, shape, owners, {UNUSED, 0}, {BACKWARD(name, access)})
#define IN_BOTH(name, shape, owners, forward, backward)                                            \
    ROW(name, shape, owners, {FORWARD(name, forward)}, {BACKWARD(name, backward)})

// Given scales are only read, as running statistics are in inference, and the steps of a batch
// across processes write their tables. It stands in the header so that loops over it unroll into a
// few instructions.
// clang-format off
static const struct operand_rule operand_rules[OPERANDS] = {
    [OP_X]             = IN_BOTH    (x,             LIKE_X,               ALL_NORMS,       READ,    READ),
    [OP_Y]             = IN_BOTH    (y,             LIKE_X,               ALL_NORMS,       WRITTEN, READ),
    [OP_RESIDUAL]      = IN_FORWARD (residual,      LIKE_X,               FEATURE_NORMS,   READ),
    [OP_SUM]           = IN_FORWARD (sum,           LIKE_X,               FEATURE_NORMS,   WRITTEN),
    [OP_DY]            = IN_BACKWARD(dy,            LIKE_X,               ALL_NORMS,                READ),
    [OP_DX_ADDEND]     = IN_BACKWARD(dx_addend,     LIKE_X,               ALL_NORMS,                READ),
    [OP_DX]            = IN_BACKWARD(dx,            LIKE_X,               ALL_NORMS,                WRITTEN),
    [OP_DRESIDUAL]     = IN_BACKWARD(dresidual,     LIKE_X,               FEATURE_NORMS,            WRITTEN),
    [OP_GATE]          = IN_BOTH    (gate,          LIKE_X,               FEATURE_NORMS,   READ,    READ),
    [OP_DGATE]         = IN_BACKWARD(dgate,         LIKE_X,               FEATURE_NORMS,            WRITTEN),
    [OP_SHORTCUT]      = IN_BOTH    (shortcut,      LIKE_X,               CHANNEL_NORMS,   READ,    READ),
    [OP_DSHORTCUT]     = IN_BACKWARD(dshortcut,     LIKE_X,               CHANNEL_NORMS,            WRITTEN),
    [OP_WEIGHT]        = IN_BOTH    (weight,        PER_PARAMETER,        ALL_NORMS,       READ,    READ),
    [OP_BIAS]          = IN_BOTH    (bias,          PER_PARAMETER,        ALL_NORMS,       READ,    READ),
    [OP_RUNNING_MEAN]  = IN_BOTH    (running_mean,  PER_PARAMETER,        TRACKING_NORMS,  WRITTEN, READ),
    [OP_RUNNING_VAR]   = IN_BOTH    (running_var,   PER_PARAMETER,        TRACKING_NORMS,  WRITTEN, READ),
    [OP_DWEIGHT]       = IN_BACKWARD(dweight,       PER_PARAMETER,        ALL_NORMS,                WRITTEN),
    [OP_DBIAS]         = IN_BACKWARD(dbias,         PER_PARAMETER,        ALL_NORMS,                WRITTEN),
    [OP_MEAN]          = IN_BOTH    (mean,          PER_STATISTIC,        CENTRED_NORMS,   WRITTEN, READ),
    [OP_RSTD]          = IN_BOTH    (rstd,          PER_STATISTIC,        ALL_NORMS,       WRITTEN, READ),
    [OP_SCALE]         = IN_BOTH    (scale,         PER_SAMPLE_PARAMETER, MODULATED_NORMS, READ,    READ),
    [OP_SHIFT]         = IN_BOTH    (shift,         PER_SAMPLE_PARAMETER, MODULATED_NORMS, READ,    READ),
    [OP_DSCALE]        = IN_BACKWARD(dscale,        PER_SAMPLE_PARAMETER, MODULATED_NORMS,          WRITTEN),
    [OP_DSHIFT]        = IN_BACKWARD(dshift,        PER_SAMPLE_PARAMETER, MODULATED_NORMS,          WRITTEN),
    [OP_MASK]          = IN_BOTH    (mask,          BROADCAST,            ALL_NORMS,       READ,    READ),
    [OP_LENGTHS]       = IN_BOTH    (lengths,       PER_SAMPLE,           CHANNEL_NORMS,   READ,    READ),
    [OP_SEED]          = IN_BOTH    (seed,          SINGLE,               FEATURE_NORMS,   READ,    READ),
    [OP_Y_SCALES]      = IN_FORWARD (y_scales,      PER_BLOCK,            FEATURE_NORMS,   WRITTEN),
    [OP_MOMENTS]       = IN_BOTH    (moments,       MOMENT_TABLE,         BATCH_NORM_ONLY, READ,    READ),
    [OP_GRADIENT_SUMS] = IN_BACKWARD(gradient_sums, SUM_TABLE,            BATCH_NORM_ONLY,          READ),
    [OP_PARTS]         = {"parts", MOMENT_TABLES, BATCH_NORM_ONLY, {{UNUSED, 0}}, 0},
};
// clang-format on

#undef FORWARD
#undef BACKWARD
#undef ROW
#undef IN_FORWARD
#undef IN_BACKWARD
#undef IN_BOTH

static inline operand_set operands_like_x(void) {
    operand_set set = 0;
    UNROLLED_FOR (int operand = 0; operand < OPERANDS; operand++)
        set |= operand_rules[operand].shape == LIKE_X ? BIT(operand) : 0;
    return set;
}

// Where each operand lies. In a norm's call, one that it could have but lacks is NULL.
struct addresses {
    char *of[OPERANDS];
};

#endif
