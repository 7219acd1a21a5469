// A tile's weights and biases. A zero-centred weight and a sample's scale and shift go into them.
#pragma once

#include "tile.cuh"

namespace {

enum parameter { WEIGHT, BIAS };

// Adding -0 changes nothing, not even the sign of a zero.
DEVICE real if_absent(parameter which) { return which == WEIGHT ? 1 : -real{0}; }
DEVICE const gpu_vector &source(const gpu_call &call, parameter which) {
    return which == WEIGHT ? call.weight : call.bias;
}

DEVICE real of_line(bool dense, bool modulates, const gpu_job &job, parameter which, int64_t line) {
    const gpu_call &call = job.call;
    const auto of = [&](const gpu_vector &v, int64_t stride) {
        return read<real>(dense, v, channel_of(dense, job, line),
                          sample_of(dense, job, line) * stride);
    };
    real value = source(call, which).data ? of(source(call, which), 0) : if_absent(which);
    if (modulates && call.scale.first.data)
        value = fma(value, of(call.scale.first, call.scale.stride), value);
    if (modulates && which == BIAS && call.shift.first.data)
        value += of(call.shift.first, call.shift.stride);
    return value;
}

template <typename Tile>
DEVICE real of_own_line(const Tile &t, parameter which) {
    return Tile::BY_POSITION ? if_absent(which)
                             : of_line(Tile::DENSE, Tile::IS_FULL, t.job, which, t.own_line());
}

// They are first needed when all else is ready, and are asked for one step at a time.
template <typename Tile>
DEVICE void prefetch_parameters(const Tile &t) {
    constexpr int LINE_ELEMENTS = 32;
    if constexpr (Tile::DENSE && Tile::BY_POSITION)
        ROLLED_FOR (int at = t.rank_in_team() * LINE_ELEMENTS; at < t.count() && t.team() == 0;
                    at += t.team_size() * LINE_ELEMENTS) {
            prefetch_element(t.job.call.weight, t.first_parameter() + t.chunk_start() + at);
            prefetch_element(t.job.call.bias, t.first_parameter() + t.chunk_start() + at);
        }
}

// Holds those of all steps where each is used again, or else of one step.
template <typename Tile>
class by_position {
    static constexpr int SPOTS = Tile::SPOTS, HELD = Tile::LINES > 1 ? Tile::STEPS : 1;
    const Tile &t;
    parameter which;
    normkit_dtype known_type;
    array<real, SPOTS> values[HELD] = {};

    DEVICE array<real, SPOTS> of(const gpu_vector &v, int step, int64_t offset, real absent) const {
        if constexpr (Tile::DENSE)
            return read_dense<SPOTS>(v.data, offset, known_type ? known_type : v.type,
                                     t.parameter_at(step), absent);
        else
            return read_strided<SPOTS>(v, offset, t.parameter_at(step), absent);
    }

    DEVICE array<real, SPOTS> of_step(int step) const {
        const gpu_call &call = t.job.call;
        auto own = of(source(call, which), step, 0, if_absent(which));
        if (Tile::LAYER_FUSIONS && which == WEIGHT)
            UNROLLED_FOR (real &value : own.at)
                value += call.zero_centred ? 1 : -real{0};
        if (!Tile::LAYER_FUSIONS || known_type)
            return own;
        if (call.scale.first.data) {
            const auto scale = of(call.scale.first, step, t.sample * call.scale.stride, 0);
            UNROLLED_FOR (int i = 0; i < SPOTS; i++)
                own.at[i] = fma(own.at[i], scale.at[i], own.at[i]);
        }
        if (which == BIAS && call.shift.first.data) {
            const auto shift = of(call.shift.first, step, t.sample * call.shift.stride, 0);
            UNROLLED_FOR (int i = 0; i < SPOTS; i++)
                own.at[i] += shift.at[i];
        }
        return own;
    }

  public:
    // `type` is the schedule's `parameter_type` if the caller was compiled for it, or else 0.
    DEVICE by_position(const Tile &tile, parameter which_, normkit_dtype type = {})
        : t(tile), which(which_), known_type(type) {
        UNROLLED_FOR (int step = 0; Tile::BY_POSITION && HELD > 1 && step < HELD; step++)
            if (t.has_position(step))
                values[step] = of_step(step);
    }
    DEVICE void enter(int step) {
        if constexpr (Tile::BY_POSITION && HELD == 1)
            values[0] = of_step(step);
    }
    DEVICE real at(int step, int lane) const { return values[step % HELD].at[lane % SPOTS]; }
};

} // namespace
