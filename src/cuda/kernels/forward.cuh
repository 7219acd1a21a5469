// Forward: measures a tile in registers, and normalizes it.
#pragma once

#include "records.cuh"
#include "stages.cuh"
#include "statistics.cuh"
#include "sync.h"

namespace {

// From the sums of `count` deviations from `shift`, and of their squares; `share` is 1 / count.
DEVICE statistic make_statistic(double scale, double shift, double sum, double squares,
                                double count, double share) {
    // Corrected to the true quotient, so that a constant line has exactly no variance.
    const double rough = sum * share, distance = fma(fma(-rough, count, sum), share, rough);
    const double excess = fma(-sum, distance, squares);
    return {scale, shift, distance, excess < 0 ? 0 : IS_F64 ? excess / count : excess * share};
}

// The sum of x * scale - shift over a chunk of a line, and of its square.
struct alignas(PACK_BYTES) moments {
    real scale, shift, sum, squares;
};

// The mean first, then the deviations from it, whose sum is what its rounding lost.
template <typename Tile>
DEVICE moments measure_scaled(const Tile &t, typename Tile::packs &x, real scale) {
    const bool centred = t.job.plan.centred;
    const real share = 1 / static_cast<real>(t.count());
    real shift = 0;
    if (centred) {
        const auto scales = t.share(scale);
        t.forget_uses(x);
        const auto total = t.template sum<1>(nothing{}, [&](int step, int lane, real *sums) {
            sums[0] = fma(x[step][lane], scales[lane], sums[0]);
        });
        shift = total.at[0] * share;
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
DEVICE void normalize(const Tile &t, typename Tile::packs &x, const factors &own, real own_weight,
                      real own_bias) {
    const plan &plan = t.job.plan;
    struct line_numbers {
        factors f;
        real weight, bias;
    };
    const auto lines = t.share(line_numbers{own, own_weight, own_bias});
    t.with_parameter_type([&](normkit_dtype type) {
        typename Tile::by_position weight(t, WEIGHT), bias(t, BIAS);
        weight.load(type);
        bias.load(type);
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
    real weight = 1, bias = 0;
    if (job.stage != REDUCE) {
        t.prefetch_parameters();
        if (Tile::DENSE && !Tile::BY_POSITION && job.stage == WHOLE && t.leads())
            prefetch_running_statistics(job, t.own_line());
        weight = t.of_own_line(WEIGHT);
        bias = t.of_own_line(BIAS);
    }
    factors f;
    if (job.stage == APPLY) {
        f = load_factors<Tile::BY_POSITION>(Tile::DENSE, job, t.own_line());
    } else {
        const moments m = measure(t, x);
        if (job.stage == REDUCE) {
            if (t.leads())
                record_at<moments>(job, t.own_line(), t.chunk) = m;
            return;
        }
        f = settle_statistic<Tile::BY_POSITION, Tile::ACTIVATES>(
            Tile::DENSE, job,
            make_statistic(m.scale, m.shift, m.sum, m.squares, t.count(), job.schedule.share),
            t.own_line(), t.leads());
        if (job.factors && t.leads())
            static_cast<factors *>(job.factors)[t.own_line()] = f;
    }
    if (job.plan.out.data)
        normalize(t, x, f, weight, bias);
}

// Moves all chunks' sums to the first one's shift. That cancels no more bits of the variance than
// it takes to count the chunks, which a double can spare unless the data is f64.
__global__ void __launch_bounds__(MOST_THREADS, 2)
    merge_moments(const __grid_constant__ gpu_job job) {
    const bool dense = has_dense_vectors(job);
    const int64_t longest = job.schedule.chunk_positions;
    const auto total = static_cast<double>(job.plan.positions * job.plan.pooled_lines);
    if (dense && thread_rank() == 0)
        prefetch_running_statistics(job, blockIdx.x);

    const moments pivot = record_at<moments>(job, first_pooled_line(job), 0);
    double scale = pivot.scale, shift = pivot.shift, sums[3];
    ROLLED_FOR (bool centred = !IS_F64;;) {
        sum_records<moments>(job, sums, [&](const moments &m, int64_t, int64_t chunk) {
            const auto count = static_cast<double>(
                static_cast<int>(least(longest, job.plan.positions - chunk * longest)));
            const double ratio = scale * inverse(m.scale);
            const double gap = m.shift * ratio - shift, own = m.sum * ratio,
                         moved = fma(gap, count, own);
            return array<double, 3>{{moved, fma(gap, moved + own, m.squares * ratio * ratio),
                                     m.scale < scale ? 1.0 : 0.0}};
        });
        if (sums[2] > 0) { // all must take the least of their scales
            scale = scale > 1 ? 1 : DOWN;
            shift = pivot.shift * (scale * inverse(pivot.scale));
        } else if (!centred) {
            shift += sums[0] / total;
            centred = true;
        } else {
            break;
        }
    }
    const statistic merged =
        make_statistic(scale, shift, sums[0], sums[1], total, job.schedule.share);
    put_for_lines(
        job, job.factors,
        settle_statistic<false, true>(dense, job, merged, blockIdx.x, thread_rank() == 0));
    if (job.plan.moments_out.data && thread_rank() == 0) {
        const double back = inverse(scale);
        double low = 0;
        const double high = add_exactly(shift, merged.mean_low, &low);
        write_moments(&job.plan.moments_out, blockIdx.x,
                      {total, high * back, low * back, sqrt(merged.variance) * back});
    }
}

} // namespace
