// Fusions: what happens to a tile in registers after it is loaded and before it is stored. Only the
// kernels of fused tiles have them, and choose among them as they run.
#pragma once

#include "math/factors.h"
#include "tile.cuh"

namespace {

// `type` may be 0, or no narrower than `real`.
DEVICE real round_to(normkit_dtype type, real value) {
    if (type == NORMKIT_BF16)
        return __bfloat162float(IS_F64 ? __double2bfloat16(value)
                                       : __float2bfloat16(static_cast<float>(value)));
    if (type == NORMKIT_F16)
        return __half2float(IS_F64 ? __double2half(value)
                                   : __float2half(static_cast<float>(value)));
    return type == NORMKIT_F32 ? static_cast<float>(value) : value;
}

DEVICE real activate(const gpu_call &call, real z) {
    if (call.activation == NORMKIT_SILU)
        return z / (1 + exp(-z));
    if (call.activation == NORMKIT_RELU)
        return z < 0 ? 0 : z;
    return call.activation && z < 0 ? z * static_cast<real>(call.negative_slope) : z;
}

// The gradient of the activation's input z, from that of its output.
DEVICE real pass_gradient(const gpu_call &call, real z, real dy) {
    if (call.activation == NORMKIT_SILU) {
        constexpr real SATURATED = f64_or_f32(600, 60);
        z = fmin(fmax(z, -SATURATED), SATURATED);
        const real odds = exp(-z), sigmoid = 1 / (1 + odds);
        return dy * (sigmoid * fma(z * odds, sigmoid, real{1}));
    }
    if (!call.activation || z > 0)
        return dy;
    return call.activation == NORMKIT_RELU ? 0 : dy * static_cast<real>(call.negative_slope);
}

// The sum may replace x or the residual, so a second launch reads it instead.
template <typename Tile>
DEVICE void load_sum(const Tile &t, typename Tile::packs &x) {
    const gpu_call &call = t.job.call;
    const bool is_stored = call.sum.data && t.job.stage == APPLY;
    t.load(is_stored ? SUM : X, x);
    if (is_stored || !call.addend.data)
        return;
    typename Tile::packs residual;
    t.load(ADDEND, residual);
    t.each_word(nothing{}, [&](int step, int word) {
        x[step].set_word(word, [&](int lane) {
            const real sum = x[step][lane] + residual[step][lane];
            return IS_HALF ? sum : round_to(call.sum_type, sum);
        });
    });
    if (call.sum.data)
        t.store_copy(SUM, x);
}

// Turns y into the normalized value.
template <typename Tile>
DEVICE void recover_normals(const Tile &t, typename Tile::packs &y) {
    const real largest = sqrt(static_cast<real>(t.job.call.positions));
    typename Tile::by_position weight(t, WEIGHT), bias(t, BIAS);
    weight.load();
    bias.load();
    const auto enter = [&](int step) {
        weight.enter(step);
        bias.enter(step);
    };
    t.each_word(enter, [&](int step, int word) {
        y[step].set_word(word, [&](int lane) {
            const real w = weight.at(step, lane),
                       quotient = (y[step][lane] - bias.at(step, lane)) / w;
            return RECOVERED_NORMAL(quotient, w, largest);
        });
    });
}

} // namespace
