// Forward: measures a tile in registers, and normalizes it.
#pragma once

#include "records.cuh"
#include "statistics.cuh"
#include "tile.cuh"

// The sum of x * scale - shift over a chunk of a line, and of its square.
struct alignas(PACK_BYTES) moments {
    real scale, shift, sum, squares;

    // A division, so that a constant line has exactly no variance.
    DEVICE statistic over(double count) const {
        const double distance = sum / count, spread = squares / count - distance * distance;
        return {scale, shift, distance, spread < 0 ? 0 : spread};
    }
};

// Adds the `terms(x, line)` of a thread's elements, a pack at a time, and then those of its team.
template <int TERMS, typename Tile, typename Terms>
static DEVICE void sum_moments(const Tile &t, const typename Tile::packed (&x)[Tile::STEPS],
                               real (&sums)[TERMS * Tile::LINES], Terms terms) {
    UNROLL for (real &sum : sums)
        sum = 0;
    UNROLL for (int step = 0; step < Tile::STEPS; step++) {
        if (!t.has(step))
            continue;
        UNROLL for (int line = 0; line < Tile::LINES; line++) {
            real own[TERMS] = {};
            real *into = Tile::SPOTS > 1 ? own : sums + line * TERMS;
            UNROLL for (int spot = 0; spot < Tile::SPOTS; spot++)
                terms(static_cast<real>(x[step].at[line + spot]), line, into);
            UNROLL for (int term = 0; term < TERMS; term++)
                if (Tile::SPOTS > 1)
                    sums[term] += own[term];
        }
    }
    t.sum_over_team(sums);
}

// The mean first, then the deviations from it, whose sum is what its rounding lost.
template <typename Tile>
static DEVICE void measure_scaled(const Tile &t, const typename Tile::packed (&x)[Tile::STEPS],
                                  moments (&m)[Tile::LINES]) {
    const bool centred = t.job.plan.centred;
    real totals[Tile::LINES] = {}, sums[2 * Tile::LINES];
    if (centred)
        sum_moments<1>(t, x, totals, [&](real value, int line, real *into) {
            into[0] = fma(value, m[line].scale, into[0]);
        });
    const real share = 1 / static_cast<real>(t.count());
    UNROLL for (int line = 0; line < Tile::LINES; line++)
        m[line].shift = totals[line] * share;
    sum_moments<2>(t, x, sums, [&](real value, int line, real *into) {
        const real deviation = fma(value, m[line].scale, -m[line].shift);
        into[0] += deviation;
        into[1] = fma(deviation, deviation, into[1]);
    });
    UNROLL for (int line = 0; line < Tile::LINES; line++) {
        m[line].sum = centred ? sums[2 * line] : 0;
        m[line].squares = sums[2 * line + 1];
    }
}

// Measures a second time if some line needs a scale. The others come out the same.
template <typename Tile>
static DEVICE void measure(const Tile &t, const typename Tile::packed (&x)[Tile::STEPS],
                           moments (&m)[Tile::LINES]) {
    const auto count = static_cast<real>(t.count());
    UNROLL for (moments &line : m)
        line.scale = 1;
    for (bool first = true;; first = false) {
        measure_scaled(t, x, m);
        if (!first)
            return;
        bool extreme = false;
        UNROLL for (moments &line : m) {
            const real squares = fma(line.shift * count, line.shift, line.squares);
            if (t.has_lines() && !(squares >= LEAST_SQUARE * count && squares <= MOST_SQUARE * count)) {
                line.scale = squares < 1 ? UP : DOWN;
                extreme = true;
            }
        }
        if (!any_thread(extreme))
            return;
    }
}

template <typename Tile>
static DEVICE void normalize(const Tile &t, const typename Tile::packed (&x)[Tile::STEPS],
                             const factors (&f)[Tile::LINES]) {
    // Adding -0 changes nothing, not even the sign of a zero.
    typename Tile::parameter weight(t, t.job.plan.weight, 1), bias(t, t.job.plan.bias, -real{0});
    UNROLL for (int step = 0; step < Tile::STEPS; step++) {
        if (!t.has(step))
            continue;
        weight.move_to(t, step);
        bias.move_to(t, step);
        typename Tile::packed y;
        UNROLL for (int i = 0; i < Tile::LANES; i++)
            y.at[i] = fma(f[i % Tile::LINES].normal(x[step].at[i]), weight[i], bias[i]);
        t.store_step(step, y);
    }
}

template <typename Tile>
static __global__ void __launch_bounds__(Tile::THREADS)
    forward(const __grid_constant__ gpu_job job) {
    const Tile t(job);
    typename Tile::packed x[Tile::STEPS];
    factors f[Tile::LINES];
    t.load_all(X, x);
    if (job.stage == APPLY) {
        UNROLL for (int i = 0; i < Tile::LINES; i++)
            f[i] = load_factors<Tile::BY_POSITION>(job, t.readable_line() + i);
    } else {
        moments m[Tile::LINES];
        measure(t, x, m);
        if (job.stage == REDUCE) {
            UNROLL for (int i = 0; i < Tile::LINES; i++)
                if (t.leads())
                    record_at<moments>(job, t.line + i, t.chunk) = m[i];
            return;
        }
        UNROLL for (int i = 0; i < Tile::LINES; i++) {
            f[i] = settle_statistic(job, m[i].over(t.count()), t.line + i, t.leads());
            if (job.factors && t.leads())
                static_cast<factors *>(job.factors)[t.line + i] = f[i];
        }
    }
    if (job.plan.out.data)
        normalize(t, x, f);
}

// Chan's formula for many chunks at once, in the least of their scales.
static __global__ void __launch_bounds__(MOST_THREADS)
    merge_moments(const __grid_constant__ gpu_job job) {
    const int64_t longest = job.schedule.chunk_positions;
    const auto total = static_cast<double>(job.plan.positions * job.plan.pooled_lines);
    const auto count_of = [&](int64_t chunk) {
        return static_cast<double>(least(longest, job.plan.positions - chunk * longest));
    };
    double votes[2];
    sum_records<moments>(job, votes, [](const moments &m, int64_t, int64_t) {
        return pack<double, 2>{{m.scale < 1 ? 1.0 : 0.0, m.scale <= 1 ? 1.0 : 0.0}};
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
            return pack<double, 2>{{gap * count, (s.variance * ratio * ratio + gap * gap) * count}};
        });
    }
    const double distance = sums[0] / total, spread = sums[1] / total - distance * distance;
    const statistic merged = {scale, mean, distance, spread < 0 ? 0 : spread};
    put_for_lines(job, job.factors, settle_statistic(job, merged, blockIdx.x, thread_rank() == 0));
}
