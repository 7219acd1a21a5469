// Which options and operands a norm takes, and which need each other.
#include <math.h>

#include "error.h"
#include "request.h"

static bool is_one_of(const struct request *r, enum owners owners) { return owners >> r->norm & 1; }

static COLD normkit_status refuse_foreign(const char *name, enum owners owners) {
    return REFUSE("%s is given, but %s", name,
                  owners == CENTRED_NORMS     ? "RMS norm has no mean"
                  : owners == FEATURE_NORMS   ? "only layer and RMS norm have it"
                  : owners == CHANNEL_NORMS   ? "only group, instance and batch norm have it"
                  : owners == MODULATED_NORMS ? "only layer, RMS and group norm have it"
                  : owners == RMS_NORM_ONLY   ? "only RMS norm has it"
                  : owners == TRACKING_NORMS  ? "only batch and instance norm have it"
                                              : "only batch norm has it");
}

static normkit_status check_owner(const struct request *r, const char *name, enum owners owners) {
    return is_one_of(r, owners) ? NORMKIT_OK : refuse_foreign(name, owners);
}

// The name of the first of a pair that is given, or NULL.
static const char *either(const struct request *r, enum operand first, enum operand second) {
    return gives(r, first)    ? operand_rules[first].name
           : gives(r, second) ? operand_rules[second].name
                              : NULL;
}

static normkit_status check_flags(const struct request *r) {
    const uint32_t running = NORMKIT_INFERENCE | NORMKIT_BIASED_RUNNING_VAR;
    if (r->flags >= 2 * NORMKIT_GIVEN_SCALES)
        return FAIL(NORMKIT_UNSUPPORTED, "flags is 0x%x, with bits that this version does not know",
                    r->flags);
    if (r->flags & NORMKIT_ACCUMULATE && !r->backward)
        return REFUSE("flags has NORMKIT_ACCUMULATE, which is for backward only");
    if (r->flags & NORMKIT_NO_BIAS && gives(r, OP_BIAS))
        return REFUSE("bias is given, but flags has NORMKIT_NO_BIAS");
    if (r->flags & NORMKIT_NO_SHIFT && gives(r, OP_SHIFT))
        return REFUSE("shift is given, but flags has NORMKIT_NO_SHIFT");
    if (r->flags & running && !is_one_of(r, TRACKING_NORMS))
        return REFUSE(
            "flags refers to running statistics, which only batch and instance norm have");
    if (r->flags & NORMKIT_ZERO_CENTERED)
        TRY(check_owner(r, "NORMKIT_ZERO_CENTERED", FEATURE_NORMS));
    if (r->flags & NORMKIT_GATE_FIRST)
        TRY(check_owner(r, "NORMKIT_GATE_FIRST", FEATURE_NORMS));
    if (r->flags & NORMKIT_L2 && r->flags & NORMKIT_L2_EPS_UNDER_ROOT)
        return REFUSE(
            "flags has NORMKIT_L2 and NORMKIT_L2_EPS_UNDER_ROOT, which exclude each other");
    if (r->flags & (NORMKIT_L2 | NORMKIT_L2_EPS_UNDER_ROOT))
        TRY(check_owner(r, "an L2 flag", RMS_NORM_ONLY));
    return NORMKIT_OK;
}

static normkit_status check_statistics(const struct request *r) {
    const char *running = either(r, OP_RUNNING_MEAN, OP_RUNNING_VAR);
    const char *saved = either(r, OP_MEAN, OP_RSTD);
    const bool inference = r->flags & NORMKIT_INFERENCE;
    if (running && !inference && r->backward)
        return REFUSE("%s is given, but backward uses it only in inference", running);
    if (running && !inference && !isfinite(r->momentum))
        return REFUSE("momentum is %g, but must be finite", r->momentum);
    if (inference && (saved || gives(r, OP_MOMENTS)))
        return REFUSE("%s is given, but inference has only running statistics",
                      saved ? saved : "moments");
    if (saved && gives(r, OP_MOMENTS))
        return REFUSE("%s is given, but moments takes its place", saved);
    return NORMKIT_OK;
}

static normkit_status check_activation(const struct request *r) {
    if (r->activation < 0 || r->activation > NORMKIT_SIGMOID)
        return FAIL(NORMKIT_UNSUPPORTED, "activation is %d, which this version does not know",
                    r->activation);
    if (r->negative_slope != 0 && r->activation != NORMKIT_LEAKY_RELU)
        return REFUSE("negative_slope is set, but only a leaky ReLU has one");
    if (!isfinite(r->negative_slope))
        return REFUSE("negative_slope is %g, but must be finite", r->negative_slope);
    return NORMKIT_OK;
}

static normkit_status check_epilogue(const struct request *r) {
    if (r->input == OP_Y)
        return REFUSE(
            "y is given in place of x, but an activation, gate or shortcut cannot be undone");
    FOR_EACH_OPERAND (saved, asks_for_epilogue(r) ? r->operands & (BIT(OP_MEAN) | BIT(OP_RSTD)) : 0)
        if (view_of(r, saved)->dtype != NORMKIT_F64)
            return REFUSE("%s must be f64, for backward to find the %s's exact input",
                          operand_rules[saved].name, r->activation ? "activation" : "epilogue");
    return NORMKIT_OK;
}

static normkit_status check_dropout(const struct request *r) {
    TRY(check_owner(r, "dropout", FEATURE_NORMS));
    return r->dropout >= 0 && r->dropout <= 1
               ? NORMKIT_OK
               : REFUSE("dropout is %g, but must lie between 0 and 1", r->dropout);
}

static normkit_status check_quantizing(const struct request *r) {
    if (asks_to_quantize(r))
        return check_owner(r, "a quantized y", FEATURE_NORMS);
    return REFUSE("%s is given, but only a forward with an 8-bit y has it",
                  gives(r, OP_Y_SCALES) ? "y_scales"
                  : r->block_size       ? "block_size"
                                        : "NORMKIT_GIVEN_SCALES");
}

// An absent operand could be one that was forgotten, so its absence has to be stated.
static normkit_status require_stated(const struct request *r, enum operand operand,
                                     const char *needed_by) {
    const bool bias = operand == OP_BIAS;
    if (gives(r, operand) || r->flags & (bias ? NORMKIT_NO_BIAS : NORMKIT_NO_SHIFT))
        return NORMKIT_OK;
    return REFUSE("%s is required with %s: give forward's, or set %s if it had none",
                  operand_rules[operand].name, needed_by,
                  bias ? "NORMKIT_NO_BIAS" : "NORMKIT_NO_SHIFT");
}

normkit_status normkit_check_companions(const struct request *r) {
    if (gives(r, OP_SUM) && !gives(r, OP_RESIDUAL))
        return REFUSE("sum is given, but residual is not");
    if (r->dropout > 0 && !gives(r, OP_SEED))
        return REFUSE("seed is required with dropout");
    if (r->dropout > 0 && !r->backward && !gives(r, OP_RESIDUAL))
        return REFUSE("dropout is set, but residual is not given");
    if (asks_to_quantize(r) && !gives(r, OP_Y_SCALES))
        return REFUSE("y_scales is required, since y has an 8-bit type");
    if (!r->backward)
        return NORMKIT_OK;
    const char *beside_dx = either(r, OP_DX_ADDEND, OP_DRESIDUAL);
    if (beside_dx && !gives(r, OP_DX))
        return REFUSE("%s is given, but dx is not", beside_dx);
    if (r->input == OP_Y)
        TRY(check_owner(r, "y", FEATURE_NORMS));
    if (gives(r, OP_DGATE) && !gives(r, OP_GATE))
        return REFUSE("dgate is given, but gate is not");
    if (gives(r, OP_DSHORTCUT) && !gives(r, OP_SHORTCUT))
        return REFUSE("dshortcut is given, but shortcut is not");
    const char *needs_z = r->input == OP_Y        ? "y"
                          : !asks_for_epilogue(r) ? NULL
                          : r->activation         ? "an activation"
                                                  : either(r, OP_GATE, OP_SHORTCUT);
    if (needs_z || gives(r, OP_DSCALE))
        TRY(require_stated(r, OP_BIAS, needs_z ? needs_z : "dscale"));
    const bool may_shift =
        r->input == OP_Y || gives(r, OP_SCALE) || either(r, OP_DSCALE, OP_DSHIFT);
    return needs_z && may_shift ? require_stated(r, OP_SHIFT, needs_z) : NORMKIT_OK;
}

normkit_status normkit_check_options(const struct request *r) {
    if (!(r->eps >= 0) || isinf(r->eps))
        return REFUSE("eps is %g, but must be finite and not negative", r->eps);
    if (r->groups != 0 && r->norm != NORMKIT_GROUP_NORM)
        return REFUSE("groups is set, but only group norm has groups");
    if (r->flags)
        TRY(check_flags(r));
    FOR_EACH_OPERAND (operand, r->operands)
        TRY(check_owner(r, operand_rules[operand].name, operand_rules[operand].owners));
    TRY(check_statistics(r));
    if (r->round_to < 0 || r->round_to > NORMKIT_F64)
        return REFUSE("round_to is %d, but must be NORMKIT_F16, _BF16, _F32 or _F64", r->round_to);
    if (r->round_to)
        TRY(check_owner(r, "round_to", FEATURE_NORMS));
    if (r->activation || r->negative_slope != 0)
        TRY(check_activation(r));
    if (asks_for_epilogue(r) || gives(r, OP_GATE))
        TRY(check_epilogue(r));
    if (r->gate_activation && r->gate_activation != NORMKIT_SILU &&
        r->gate_activation != NORMKIT_SIGMOID)
        return REFUSE("gate_activation is %lld, but must be NORMKIT_SILU or NORMKIT_SIGMOID",
                      (long long)r->gate_activation);
    if (r->group_size)
        TRY(check_owner(r, "group_size", FEATURE_NORMS));
    if (gives(r, OP_MASK) && gives(r, OP_LENGTHS))
        return REFUSE("mask and lengths are both given, but exclude each other");
    if (r->dropout != 0)
        TRY(check_dropout(r));
    if (asks_to_quantize(r) || gives(r, OP_Y_SCALES) || r->block_size ||
        r->flags & NORMKIT_GIVEN_SCALES)
        TRY(check_quantizing(r));
    if (r->input == OP_Y && gives(r, OP_X))
        return REFUSE("y is given, but so is x, whose place it takes");
    return NORMKIT_OK;
}
