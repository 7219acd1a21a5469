// Forward: measures a tile in registers, and normalizes it.
#pragma once

#include "records.cuh"
#include "stages.cuh"
#include "statistics.cuh"
#include "sync.h"

namespace {

// The sum of x * scale - shift over a chunk of a line, and of its square.
struct alignas(PACK_BYTES) moments {
    real scale, shift, sum, squares;

    // A division, so that a constant line has exactly no variance.
    DEVICE statistic over(double count) const {
        const double distance = sum / count, spread = squares / count - distance * distance;
        return {scale, shift, distance, spread < 0 ? 0 : spread};
    }
};

// The mean first, then the deviations from it, whose sum is what its rounding lost.
template <typename Tile>
DEVICE moments measure_scaled(const Tile &t, typename Tile::packs &x, real scale) {
    const bool centred = t.job.plan.centred;
    real shift = 0;
    if (centred) {
        const auto scales = t.share(scale);
        t.forget_uses(x);
        const auto total = t.template sum<1>(nothing{}, [&](int step, int lane, real *sums) {
            sums[0] = fma(x[step][lane], scales[lane], sums[0]);
        });
        shift = total.at[0] * (1 / static_cast<real>(t.count()));
    }
    const auto f = t.share(factors{scale, shift, 1, 0});
    t.forget_uses(x);
    const auto total = t.template sum<2>(nothing{}, [&](int step, int lane, real *sums) {
        const real deviation = f[lane].deviation(x[step][lane]);
        sums[0] += deviation;
        sums[1] = fma(deviation, deviation, sums[1]);
    });
    return {scale, shift, centred ? total.at[0] : 0, total.at[1]};
}

// Measures a second time if some line needs a scale. The others come out the same.
template <typename Tile>
DEVICE moments measure(const Tile &t, typename Tile::packs &x) {
    const auto count = static_cast<real>(t.count());
    real scale = 1;
    ROLLED_FOR (bool again = false;; again = true) {
        const moments m = measure_scaled(t, x, scale);
        const real squares = fma(m.shift * count, m.shift, m.squares);
        if (t.has_lines() && !(squares >= LEAST_SQUARE * count && squares <= MOST_SQUARE * count))
            scale = squares < 1 ? UP : DOWN;
        if (again || !t.any(scale != 1))
            return m;
    }
}

template <typename Tile>
DEVICE void normalize(const Tile &t, typename Tile::packs &x, const factors &own) {
    const plan &plan = t.job.plan;
    struct line_numbers {
        factors f;
        real weight, bias;
    };
    const auto lines = t.share(line_numbers{own, t.of_own_line(WEIGHT), t.of_own_line(BIAS)});
    typename Tile::by_position weight(t, WEIGHT), bias(t, BIAS);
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
                return fma(Tile::LAYER_FUSIONS ? round_to(plan.round_to, normal) : normal,
                           weight.at(step, lane), bias.at(step, lane));
            const real z = fma(normal, line.weight, line.bias);
            return Tile::ACTIVATES ? activate(plan, z) : z;
        });
    });
    t.store(OUT, x);
}

template <typename Tile>
__global__ void __launch_bounds__(Tile::THREADS, Tile::BLOCKS)
    forward(const __grid_constant__ gpu_job job) {
    const Tile t(job);
    typename Tile::packs x;
    if constexpr (Tile::LAYER_FUSIONS)
        load_sum(t, x);
    else
        t.load(X, x);
    factors f;
    if (job.stage == APPLY) {
        f = load_factors<Tile::BY_POSITION>(job, t.own_line());
    } else {
        const moments m = measure(t, x);
        if (job.stage == REDUCE) {
            if (t.leads())
                record_at<moments>(job, t.own_line(), t.chunk) = m;
            return;
        }
        f = settle_statistic<Tile::ACTIVATES>(job, m.over(t.count()), t.own_line(), t.leads());
        if (job.factors && t.leads())
            static_cast<factors *>(job.factors)[t.own_line()] = f;
    }
    if (job.plan.out.data)
        normalize(t, x, f);
}

// Chan's formula for many chunks at once, in the least of their scales.
__global__ void __launch_bounds__(MOST_THREADS) merge_moments(const __grid_constant__ gpu_job job) {
    const int64_t longest = job.schedule.chunk_positions;
    const auto total = static_cast<double>(job.plan.positions * job.plan.pooled_lines);
    const auto count_of = [&](int64_t chunk) {
        return static_cast<double>(least(longest, job.plan.positions - chunk * longest));
    };
    double votes[2];
    sum_records<moments>(job, votes, [](const moments &m, int64_t, int64_t) {
        return array<double, 2>{{m.scale < 1 ? 1.0 : 0.0, m.scale <= 1 ? 1.0 : 0.0}};
    });
    const double scale = votes[0] > 0 ? DOWN : votes[1] > 0 ? 1 : UP;

    // The first round finds the mean, and the second the spread about it.
    const moments &pivot = record_at<moments>(job, first_pooled_line(job), 0);
    double mean = pivot.shift * (scale * inverse(pivot.scale)), sums[2] = {};
    for (int round = 0; round < 2; round++) {
        mean += sums[0] / total;
        sum_records<moments>(job, sums, [&](const moments &m, int64_t, int64_t chunk) {
            const double count = count_of(chunk), ratio = scale * inverse(m.scale);
            const statistic s = m.over(count);
            const double gap = (s.mean * ratio - mean) + s.mean_low * ratio;
            return array<double, 2>{
                {gap * count, (s.variance * ratio * ratio + gap * gap) * count}};
        });
    }
    const double distance = sums[0] / total, spread = sums[1] / total - distance * distance;
    const statistic merged = {scale, mean, distance, spread < 0 ? 0 : spread};
    put_for_lines(job, job.factors,
                  settle_statistic<true>(job, merged, blockIdx.x, thread_rank() == 0));
    if (job.plan.moments_out.data && thread_rank() == 0) {
        const double back = inverse(scale);
        double low = 0;
        const double high = add_exactly(mean, distance, &low);
        write_moments(&job.plan.moments_out, blockIdx.x,
                      {total, high * back, low * back, sqrt(merged.variance) * back});
    }
}

} // namespace
