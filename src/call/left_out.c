#include "left_out.h"

#include "error.h"

#ifdef NORMKIT_MINIMAL
#define LEFT_OUT(macro) "was left out of this build, by NORMKIT_MINIMAL"
#else
#define LEFT_OUT(macro) "was left out of this build, by " macro
#endif

normkit_status normkit_refuse_backward(void) {
    return FAIL(NORMKIT_UNSUPPORTED, "backward " LEFT_OUT("NORMKIT_NO_BACKWARD"));
}

// Statistics, parameters and tables may be f64 in any build: they need no arithmetic in f64.
static normkit_status check_type_built(const char *name, int32_t type, bool is_data) {
    static const char *const reasons[] = {
        [NORMKIT_F16] = "f16, which " LEFT_OUT("NORMKIT_NO_F16"),
        [NORMKIT_BF16] = "bf16, which " LEFT_OUT("NORMKIT_NO_BF16"),
        [NORMKIT_F64] = "f64, which " LEFT_OUT("NORMKIT_NO_F64"),
        [NORMKIT_I8] = "i8, which " LEFT_OUT("NORMKIT_NO_8_BIT"),
        [NORMKIT_E4M3] = "e4m3, which " LEFT_OUT("NORMKIT_NO_8_BIT"),
        [NORMKIT_E5M2] = "e5m2, which " LEFT_OUT("NORMKIT_NO_8_BIT")};
    if (is_built((normkit_dtype)type) || (type == NORMKIT_F64 && !is_data))
        return NORMKIT_OK;
    return FAIL(NORMKIT_UNSUPPORTED, "%s is %s", name, reasons[type]);
}

// The name of one that the call asks for, or NULL.
static const char *find_fusion(const struct request *r) {
    const operand_set fused = r->operands & FUSED_OPERANDS;
    return r->dropout != 0 ? "dropout"
           : r->activation ? "activation"
           : r->round_to   ? "round_to"
           : fused         ? operand_rules[lowest_bit(fused)].name
                           : NULL;
}

normkit_status normkit_check_built(const struct request *r) {
    if (!WITH_FUSIONS && find_fusion(r))
        return FAIL(NORMKIT_UNSUPPORTED, "%s " LEFT_OUT("NORMKIT_NO_FUSIONS"), find_fusion(r));
    FOR_EACH_OPERAND (operand, r->operands)
        TRY(check_type_built(operand_rules[operand].name, view_of(r, operand)->dtype,
                             operand_rules[operand].shape == LIKE_X));
    if (!r->backward && !gives(r, OP_Y)) // the step that only measures is told y's type too
        TRY(check_type_built("y", view_of(r, OP_Y)->dtype, true));
    return check_type_built("round_to", r->round_to, false);
}
