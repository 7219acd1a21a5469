// From x to z, in place. Backward needs it too, to undo an epilogue.
#pragma once

#include "stages.cuh"
#include "statistics.cuh"

namespace {

// Leaves the rounded normalized values in x.
template <typename Tile>
DEVICE void round_normals(const Tile &t, typename Tile::packs &x, const factors &own) {
    const auto lines = t.share(own);
    t.forget_uses(x);
    t.each_word(nothing{}, [&](int step, int word) {
        x[step].set_word(word, [&](int lane) { return lines[lane].normal(x[step][lane]); });
    });
    round_tile(t, x, t.job.call.round_to);
}

template <typename Tile>
DEVICE void normalize(const Tile &t, typename Tile::packs &x, factors own, real own_weight,
                      real own_bias) {
    const gpu_call &call = t.job.call;
    if (Tile::LAYER_FUSIONS && narrows(call.round_to)) {
        round_normals(t, x, own);
        own = {1, 0, 1, -real{0}};
    }
    struct line_numbers {
        factors f;
        real weight, bias;
    };
    const auto lines = t.share(line_numbers{own, own_weight, own_bias});
    with_variant(t, [&](variant v) {
        by_position weight(t, WEIGHT, v.parameter_type), bias(t, BIAS, v.parameter_type);
        const auto enter = [&](int step) {
            weight.enter(step);
            bias.enter(step);
        };
        t.forget_uses(x);
        t.each_word(enter, [&](int step, int word) {
            x[step].set_word(word, [&](int lane) {
                const line_numbers &line = lines[lane];
                const real normal = line.f.normal(x[step][lane]);
                if constexpr (Tile::BY_POSITION)
                    return fma(normal, weight.at(step, lane), bias.at(step, lane));
                const real z = fma(normal, line.weight, line.bias);
                return Tile::ACTIVATES ? activate(call, v, z) : z;
            });
        });
    });
}

} // namespace
