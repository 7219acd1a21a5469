// Fusions: what happens to a tile in registers after it is loaded and before it is stored. Only the
// kernels of fused tiles have them. An option is chosen once for a tile, not for each element: it
// is a pass of its own, or the pass is compiled for it.
#pragma once

#include "math/dropout.h"
#include "math/factors.h"
#include "padding.cuh"
#include "parameters.cuh"

namespace {

// What a pass over the elements was compiled for.
struct variant {
    normkit_dtype parameter_type; // or 0 for any
    bool silu;
};

template <typename Tile, typename Pass>
DEVICE void with_variant(const Tile &t, Pass pass) {
    constexpr bool TYPED = Tile::DENSE && Tile::BY_POSITION && Tile::LINES == 1;
    const normkit_dtype type = t.job.schedule.parameter_type;
    if (Tile::ACTIVATES && t.job.call.activation == NORMKIT_SILU)
        pass(variant{{}, true});
    else if (TYPED && (type == DTYPE<stored> || !(IS_HALF || Tile::HAS_FUSIONS)))
        pass(variant{DTYPE<stored>, false});
    else if (TYPED && Tile::WIDENS && type == NORMKIT_BF16)
        pass(variant{NORMKIT_BF16, false});
    else
        pass(variant{TYPED && !Tile::HAS_FUSIONS ? DTYPE<real> : normkit_dtype{}, false});
}

// ---- Rounding. 16-bit packs meet no other type than their own. ----

DEVICE real as_bf16(real value) {
    return __bfloat162float(IS_F64 ? __double2bfloat16(value)
                                   : __float2bfloat16(static_cast<float>(value)));
}

DEVICE real as_f16(real value) {
    return __half2float(IS_F64 ? __double2half(value) : __float2half(static_cast<float>(value)));
}

// `type` may be 0. All candidates are worked out first, so that choosing takes no branch.
DEVICE real round_to(normkit_dtype type, real value) {
    const real f16 = DTYPE<stored> == NORMKIT_BF16 ? value : as_f16(value),
               bf16 = DTYPE<stored> == NORMKIT_F16 ? value : as_bf16(value),
               f32 = static_cast<float>(value);
    value = type == NORMKIT_F32 ? f32 : value;
    value = type == NORMKIT_F16 ? f16 : value;
    return type == NORMKIT_BF16 ? bf16 : value;
}

DEVICE bool narrows(normkit_dtype type) {
    return type && type != NORMKIT_F64 && type != DTYPE<real>;
}

template <typename Tile>
DEVICE void round_tile(const Tile &t, typename Tile::packs &x, normkit_dtype type) {
    const auto pass = [&](normkit_dtype known) {
        t.each_word(nothing{}, [&](int step, int word) {
            x[step].set_word(word, [&](int lane) { return round_to(known, x[step][lane]); });
        });
    };
    if (IS_F64)
        pass(type);
    else if (!IS_HALF && narrows(type))
        with_half_type(type, pass);
}

// ---- Activations ----

// The hardware's approximations are off by far less than a 16-bit result's last digit.
DEVICE real exponential(real z) { return IS_HALF ? __expf(static_cast<float>(z)) : exp(z); }
DEVICE real quotient(real a, real b) {
    return IS_HALF ? __fdividef(static_cast<float>(a), static_cast<float>(b)) : a / b;
}

// What the activations other than SiLU make of a value on their negative side.
DEVICE real leak(const gpu_call &call, real value) {
    const real leaked = value * (call.activation ? static_cast<real>(call.negative_slope) : 1);
    return call.activation == NORMKIT_RELU ? 0 : leaked;
}

DEVICE real activate(const gpu_call &call, variant v, real z) {
    if (v.silu)
        return quotient(z, 1 + exponential(-z));
    const real leaked = leak(call, z);
    return z < 0 ? leaked : z;
}

// The gradient of the activation's input z, from that of its output.
DEVICE real pass_gradient(const gpu_call &call, variant v, real z, real dy) {
    if (v.silu) {
        constexpr real SATURATED = f64_or_f32(600, 60);
        z = fmin(fmax(z, -SATURATED), SATURATED);
        const real odds = exponential(-z), sigmoid = quotient(1, 1 + odds);
        return dy * (sigmoid * fma(z * odds, sigmoid, real{1}));
    }
    const real leaked = leak(call, dy);
    return z > 0 ? dy : leaked;
}

// ---- Passes ----

// Makes each value `kept(step, word)`, or if dropout takes it, `dropped(step, word)`.
template <typename Tile, typename Kept, typename Dropped>
DEVICE void drop(const Tile &t, typename Tile::packs &values, Kept kept, Dropped dropped) {
    const gpu_call &call = t.job.call;
    const auto seed = static_cast<uint64_t>(read_integer(Tile::DENSE, call.seed, 0));
    const uint32_t threshold = dropout_threshold(call.dropout);
    uint32_t keeps = 0;
    ROLLED_FOR (int step = 0; t.has(step); step++) {
        const int64_t element = t.line * call.positions + t.position_at(step);
        const uint64_t key = dropout_key(seed, element);
        UNROLLED_FOR (int lane = 0; lane < Tile::LANES; lane++)
            keeps |= uint32_t{is_kept(key, static_cast<uint32_t>(element % ELEMENTS_PER_KEY + lane),
                                      threshold)}
                     << (step * Tile::LANES + lane);
    }
    t.each_word(nothing{}, [&](int step, int word) {
        values[step].words[word] =
            keeps >> (step * Tile::LANES + word) & 1 ? kept(step, word) : dropped(step, word);
    });
}

template <typename Tile>
constexpr bool GOES_BY_ROWS = Tile::IS_FULL &&Tile::BY_POSITION &&Tile::IN_ROWS;

template <typename Tile>
DEVICE void add_residual(const Tile &t, typename Tile::packs &x,
                         const typename Tile::packs &residual) {
    if constexpr (GOES_BY_ROWS<Tile>)
        if (t.job.call.dropout > 0) {
            const auto gain = static_cast<real>(dropout_gain(t.job.call.dropout));
            return drop(
                t, x,
                [&](int step, int word) { return fma(x[step][word], gain, residual[step][word]); },
                [&](int step, int word) { return residual[step][word]; });
        }
    t.each_word(nothing{}, [&](int step, int word) {
        x[step].set_word(word, [&](int lane) { return x[step][lane] + residual[step][lane]; });
    });
}

// The sum may replace x or the residual, so a second launch reads it instead.
template <typename Tile>
DEVICE void load_sum(const Tile &t, typename Tile::packs &x) {
    const gpu_call &call = t.job.call;
    const bool is_stored = call.sum.data && t.job.stage > REDUCE;
    t.load(is_stored ? SUM : X, x);
    if (is_stored || !call.addend.data)
        return;
    typename Tile::packs residual;
    t.load(ADDEND, residual);
    add_residual(t, x, residual);
    round_tile(t, x, call.sum_type);
    if (call.sum.data)
        t.store_copy(SUM, x);
}

// Turns y into the normalized value.
template <typename Tile>
DEVICE void recover_normals(const Tile &t, typename Tile::packs &y) {
    const real largest = sqrt(static_cast<real>(t.job.call.positions));
    by_position weight(t, WEIGHT), bias(t, BIAS);
    const auto enter = [&](int step) {
        weight.enter(step);
        bias.enter(step);
    };
    t.each_word(enter, [&](int step, int word) {
        y[step].set_word(word, [&](int lane) {
            const real w = weight.at(step, lane),
                       normal = (y[step][lane] - bias.at(step, lane)) / w;
            return RECOVERED_NORMAL(normal, w, largest);
        });
    });
}

} // namespace
