// The loop for what surrounds a norm: an activation and a gate. It runs on a tile that
// is in cache, so that no combination of them needs loops of its own.
#include "activation.h"

// A function and its derivative.
struct curve {
    vec value, slope;
};

// Either the sigmoid, or z times it.
INLINE struct curve logistic(bool times_z, bool backward, vec z) {
    const vec one = vec_splat(1), near = clamp_lanes(z, OVERFLOWING, SATURATED);
    const vec odds = exp_of_negative(near), sigmoid = vec_div(one, vec_add(one, odds));
    const vec value = times_z ? vec_mul(z, sigmoid) : sigmoid;
    if (!backward)
        return (struct curve){value, value};
    // 1 - sigmoid, where that does not cancel, and else without it.
    const vec rest = vec_if_less(near, vec_splat(0), vec_sub(one, sigmoid), vec_mul(odds, sigmoid));
    return (struct curve){value, vec_mul(sigmoid, times_z ? vec_fma(near, rest, one) : rest)};
}

// The normal distribution's tail past a >= 0 is exp(-a * a / 2) * t * polynomial(t - 1/2), with
// t = 1 / (1 + a / 4). This least-squares fit is within u / 2. Past FAR_OUT, the tail counts as 0.
#if SIMD_F64
#define FAR_OUT 34.0
static const real TAIL_POLYNOMIAL[] = {
    -0x1.8350ecf9fc1a9p-10, 0x1.7a57e5c60c5d5p-8,  -0x1.a0a2701c83021p-8, -0x1.fabc3dd4ba863p-9,
    0x1.8c4c3559928f0p-7,   0x1.02cc1644c5280p-10, -0x1.27c79dd765f8cp-6, -0x1.0938b0f1ce340p-11,
    0x1.e4c8994c7e2cep-6,   0x1.17a3ad7ce3337p-7,  -0x1.ab835fdfe0b0fp-5, -0x1.c816f7e513475p-5,
    0x1.ee2765ba3aabfp-5,   0x1.eec4cbefa37b3p-3,  0x1.7dff2c0015d35p-2,  0x1.8c6dbf2d57beap-2,
    0x1.373e3a8936457p-2,   0x1.82b4bb8c94e98p-3};
#else
#define FAR_OUT 10.875F
static const real TAIL_POLYNOMIAL[] = {-0x1.79308ap-4F, 0x1.1480bap-4F, 0x1.f20a34p-3F,
                                       0x1.7d31f4p-2F,  0x1.8c7c06p-2F, 0x1.37412ep-2F,
                                       0x1.82b40ep-3F};
#endif

INLINE struct curve gelu(vec z) {
    const vec zero = vec_splat(0), one = vec_splat(1), half = vec_splat((real)0.5);
    const vec a = vec_min(vec_splat(FAR_OUT), vec_max(vec_sub(zero, z), z));
    const vec t = vec_div(one, vec_fma(a, vec_splat((real)0.25), one)), s = vec_sub(t, half);
    vec sum = vec_splat(TAIL_POLYNOMIAL[0]);
    UNROLLED_FOR (size_t i = 1; i < sizeof TAIL_POLYNOMIAL / sizeof(real); i++)
        sum = vec_fma(sum, s, vec_splat(TAIL_POLYNOMIAL[i]));
    const vec bell =
        vec_if_less(a, vec_splat(FAR_OUT), exp_of_negative(vec_mul(vec_mul(a, half), a)), zero);
    const vec tail = vec_mul(bell, vec_mul(sum, t));
    const vec share = vec_if_less(z, zero, tail, vec_sub(one, tail));
    const vec density = vec_mul(bell, vec_splat((real)0x1.9884533d43651p-2)); // over sqrt(2 pi)
    return (struct curve){vec_mul(z, share),
                          vec_fma(clamp_lanes(z, -FAR_OUT, FAR_OUT), density, share)};
}

INLINE vec load_from(struct matrix matrix, int64_t row, int64_t column, int n) {
    return load(address(matrix, row, column), n);
}

INLINE void store_to(struct matrix matrix, int64_t row, int64_t column, vec value, int n) {
    vec_store(STORAGE, address(matrix, row, column), value, n);
}

INLINE void run_vector(const struct epilogue *job, bool backward, int64_t row, int64_t column,
                       int n) {
    const vec z = load_from(job->z, row, column, n);
    vec y = z, dy = backward ? load_from(job->dy, row, column, n) : z, dz = dy;
    if (job->activation >= NORMKIT_SILU) {
        const struct curve f = job->activation == NORMKIT_GELU
                                   ? gelu(z)
                                   : logistic(job->activation == NORMKIT_SILU, backward, z);
        y = f.value;
        dz = vec_mul(dy, f.slope);
    } else if (job->activation) {
        const struct formula formula = {.leaks = job->activation == NORMKIT_LEAKY_RELU,
                                        .negative_slope = job->negative_slope};
        y = activate(RECTIFIES, &formula, z);
        dz = pass_gradient(RECTIFIES, &formula, z, dy);
    }
    vec out = backward ? dz : y, dgate = y;
    if (job->gate.data) {
        const struct curve f = logistic(job->gate_activation == NORMKIT_SILU, backward,
                                        load_from(job->gate, row, column, n));
        out = vec_mul(out, f.value);
        dgate = vec_mul(vec_mul(dy, f.slope), y);
    }
    if (job->mask.data) {
        out = if_valid(job->mask, STORAGE, row, column, out);
        dgate = if_valid(job->mask, STORAGE, row, column, dgate);
    }
    if (backward && job->addend.data)
        out = vec_add(out, load_from(job->addend, row, column, n));
    if (backward && job->dgate.data)
        store_to(job->dgate, row, column, dgate, n);
    prefetch(L1, address(job->out, row, column), job->out.ahead);
    store_to(job->out, row, column, out, n);
}

static NOINLINE void run_part(const struct epilogue *job, int64_t row, int64_t column, int n) {
    run_vector(job, job->dy.data, row, column, n);
}

INLINE void run_tile(const struct epilogue *given, bool backward) {
    const struct epilogue job = *given;
    const int64_t whole = SIMD_SPECIALIZES == ALL_FORMS && !SIMD_F64 ? job.columns & -VEC_LANES : 0;
    for (int64_t row = 0; row < job.rows; row++) {
        ROLLED_FOR (int64_t column = 0; column < whole; column += VEC_LANES) {
            UNROLLED_FOR (int i = 0; i < 2 + backward; i++)
                UNROLLED_FOR (int lane = 0; lane < VEC_LANES; lane += CACHE_LINE / ELEMENT)
                    fetch_to_l2(job.upcoming[i].data +
                                (uintptr_t)(row * job.upcoming[i].stride +
                                            (column + lane) * job.upcoming[i].size));
            run_vector(&job, backward, row, column, VEC_LANES);
        }
        ROLLED_FOR (int64_t column = whole; column < job.columns; column += VEC_LANES)
            run_part(given, row, column, (int)least(job.columns - column, VEC_LANES));
    }
}

void LOOPS_NAME(epilogue, VARIANT)(const struct epilogue *job) {
    if (job->dy.data)
        run_tile(job, true);
    else
        run_tile(job, false);
}
