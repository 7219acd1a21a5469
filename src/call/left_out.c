#include "left_out.h"

#include <inttypes.h>

#include "error.h"

normkit_status normkit_refuse_backward(void) {
    return FAIL(NORMKIT_UNSUPPORTED, "backward was left out of this build, by NORMKIT_NO_BACKWARD");
}

// Statistics, parameters and tables may be f64 in any build: they need no arithmetic in f64.
static normkit_status check_built(const char *name, int32_t type, bool is_data) {
    static const struct {
        const char *name, *macro;
    } types[] = {[NORMKIT_F16] = {"f16", "F16"},     [NORMKIT_BF16] = {"bf16", "BF16"},
                 [NORMKIT_F64] = {"f64", "F64"},     [NORMKIT_I8] = {"i8", "8_BIT"},
                 [NORMKIT_E4M3] = {"e4m3", "8_BIT"}, [NORMKIT_E5M2] = {"e5m2", "8_BIT"}};
    if (is_built((normkit_dtype)type) || (type == NORMKIT_F64 && !is_data))
        return NORMKIT_OK;
    return FAIL(NORMKIT_UNSUPPORTED,
                "%s is %s, which was left out of this build, by NORMKIT_NO_%s or NORMKIT_ONLY_F32",
                name, types[type].name, types[type].macro);
}

normkit_status normkit_check_types_built(const struct request *r) {
    FOR_EACH_OPERAND (operand, r->operands)
        TRY(check_built(operand_rules[operand].name, view_of(r, operand)->dtype,
                        operand_rules[operand].shape == LIKE_X));
    if (!r->backward && !gives(r, OP_Y)) // the step that only measures is told y's type too
        TRY(check_built("y", view_of(r, OP_Y)->dtype, true));
    return check_built("round_to", r->round_to, false);
}

#if !WITH_THREADS
// It has no state, so one serves all.
struct normkit_pool {
    char unused;
};

normkit_pool *normkit_pool_create(int64_t threads) {
    static normkit_pool pool;
    if (threads > 1)
        normkit_set_error("threads is %" PRId64 ", but threads were left out of this build, by "
                          "NORMKIT_NO_THREADS or for WebAssembly",
                          threads);
    return threads == 0 || threads == 1 ? &pool : NULL;
}

void normkit_pool_destroy(normkit_pool *pool) {}
int64_t normkit_pool_threads(const normkit_pool *pool) { return 1; }

void normkit_pool_run(void *pool, int64_t count, normkit_task task, void *arg) {
    if (count > 0)
        task(0, count, arg);
}
#endif
