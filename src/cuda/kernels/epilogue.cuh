// The full form's passes around the norm: a gate before it, and a shortcut, an activation and a
// gate after it. Its packs hold reals, a word each.
#pragma once

#include "normalize.cuh"

namespace {

// A function and its derivative.
struct curve {
    real value, slope;
};

// Either the sigmoid, or z times it.
DEVICE curve logistic(bool times_z, real z) {
    constexpr real SATURATED = f64_or_f32(600, 60);
    const real odds = exp(-z), sigmoid = 1 / (1 + odds);
    const real rest = z < 0 ? 1 - sigmoid : odds * sigmoid; // the latter does not cancel
    return {times_z ? z * sigmoid : sigmoid,
            sigmoid *
                (times_z ? fma(fmin(fmax(z, -2 * SATURATED), SATURATED), rest, real{1}) : rest)};
}

// It is so long that a call adds little, and saves registers.
RARE curve gelu(real z) {
    constexpr auto ROOT_OF_HALF = static_cast<real>(0x1.6a09e667f3bcdp-1),
                   PEAK = static_cast<real>(0x1.9884533d43651p-2); // 1 / sqrt(2 pi)
    const real share = erfc(-z * ROOT_OF_HALF) / 2, near = fmin(fmax(z, real{-40}), real{40});
    return {z * share, fma(near * PEAK, exp(-near * near / 2), share)};
}

// Calls `visit(a's element, b's, c's)` for each of the thread's.
template <typename Tile, typename Visit>
DEVICE void each_real(const Tile &t, typename Tile::packs &a, typename Tile::packs &b,
                      typename Tile::packs &c, Visit visit) {
    t.each_word(nothing{}, [&](int step, int word) {
        visit(a[step].words[word], b[step].words[word], c[step].words[word]);
    });
}

// Calls `pass(function)`, compiled for each. The function takes z and dy, and returns the
// activation and z's gradient.
template <typename Pass>
DEVICE void with_activation(const gpu_call &call, Pass pass) {
    const auto of_the_loops = [&](bool silu) {
        return [&call, silu](real z, real dy) {
            return curve{activate(call, {{}, silu}, z), pass_gradient(call, {{}, silu}, z, dy)};
        };
    };
    const auto of = [](curve f, real dy) { return curve{f.value, dy * f.slope}; };
    if (call.activation == NORMKIT_GELU)
        pass([&](real z, real dy) { return of(gelu(z), dy); });
    else if (call.activation == NORMKIT_SIGMOID)
        pass([&](real z, real dy) { return of(logistic(false, z), dy); });
    else if (call.activation == NORMKIT_SILU)
        pass(of_the_loops(true));
    else
        pass(of_the_loops(false));
}

DEVICE curve open_gate(const gpu_call &call, real gate) {
    return logistic(call.gate_activation == NORMKIT_SILU, gate);
}

template <typename Tile>
DEVICE void apply_gate(const Tile &t, typename Tile::packs &x) {
    typename Tile::packs gate;
    t.load(SIDE, gate);
    each_real(t, x, gate, gate,
              [&](real &value, real own, real) { value *= open_gate(t.job.call, own).value; });
}

template <typename Tile>
DEVICE void add_shortcut(const Tile &t, typename Tile::packs &z) {
    if (Tile::BY_POSITION || !t.job.call.side.data)
        return;
    typename Tile::packs shortcut;
    t.load(SIDE, shortcut);
    each_real(t, z, shortcut, shortcut, [](real &value, real own, real) { value += own; });
}

template <typename Tile>
DEVICE bool gates_last(const Tile &t) {
    return Tile::BY_POSITION && t.job.call.side.data && !t.job.call.has_prologue;
}

template <typename Tile>
DEVICE void run_epilogue(const Tile &t, typename Tile::packs &z) {
    add_shortcut(t, z);
    if (t.job.call.activation)
        with_activation(t.job.call, [&](auto function) {
            each_real(t, z, z, z,
                      [&](real &value, real, real) { value = function(value, 0).value; });
        });
    if (gates_last(t))
        apply_gate(t, z);
}

// Turns the gradient of `gated` * the gate's activation into that of `gated`, and writes the
// gate's.
template <typename Tile>
DEVICE void undo_gate(const Tile &t, typename Tile::packs &gated, typename Tile::packs &gradient) {
    typename Tile::packs gate;
    t.load(SIDE, gate);
    each_real(t, gate, gated, gradient, [&](real &own, real value, real &dy) {
        const curve f = open_gate(t.job.call, own);
        own = dy * f.slope * value;
        dy *= f.value;
    });
    clear_padding(t, gate);
    if (t.job.call.dside.data && t.job.stage != REDUCE)
        t.store(DSIDE, gate);
}

// Turns dy into z's gradient. It takes z in place of x.
template <typename Tile>
DEVICE void undo_epilogue(const Tile &t, typename Tile::packs &z, typename Tile::packs &dy) {
    const gpu_call &call = t.job.call;
    typename Tile::packs slopes;
    add_shortcut(t, z);
    with_activation(call, [&](auto function) {
        each_real(t, z, dy, slopes, [&](real &value, real &gradient, real &slope) {
            // A gate needs dy as it came, and so the activation's slope waits.
            const curve f = function(value, gates_last(t) ? 1 : gradient);
            value = f.value;
            slope = f.slope;
            gradient = gates_last(t) ? gradient : slope;
        });
    });
    if (gates_last(t)) {
        undo_gate(t, z, dy);
        each_real(t, dy, slopes, slopes, [](real &gradient, real slope, real) {
            gradient = slope == 0 ? 0 : gradient * slope;
        });
    } else if (!Tile::BY_POSITION && call.dside.data && t.job.stage != REDUCE) {
        clear_padding(t, dy);
        t.store_copy(DSIDE, dy);
    }
}

} // namespace
