// Forward: measures a tile in registers, and normalizes it.
#pragma once

#include "epilogue.cuh"
#include "math/batch.h"
#include "quantize.cuh"

namespace {

// Unlike find_spread, this corrects the distance to the true quotient. A tile is never summed again
// about a better centre, and a constant line must still have no variance.
DEVICE statistic make_statistic(double prescale, const moments &m, population of) {
    const auto [count, per_value] = of;
    const double rough = m.sum * per_value,
                 distance = fma(fma(-rough, count, m.sum), per_value, rough);
    const double m2 = fma(-m.sum, distance, m.squares);
    return {prescale, m.centre, distance,
            m2 < 0                     ? 0
            : IS_F64 && per_value != 1 ? m2 / count
                                       : m2 * per_value};
}

// The sum of x * prescale - centre over a chunk of a line, and of its square.
struct alignas(PACK_BYTES) chunk_moments {
    real prescale, centre, sum, squares;

    // As if the prescale had been `ratio` times as large.
    DEVICE moments widened(double ratio = 1) const {
        return {centre * ratio, sum * ratio, squares * ratio * ratio, 0};
    }
};

// The mean first, then the deviations from it, whose sum is what its rounding lost. The tile is in
// registers, so a second pass costs no memory traffic, and the centre need not be guessed.
template <typename Tile>
DEVICE chunk_moments measure_scaled(const Tile &t, typename Tile::packs &x, real count,
                                    real prescale) {
    const bool centred = t.job.call.centred;
    const real per_value = 1 / count;
    real centre = 0;
    if (centred) {
        const auto prescales = t.share(prescale);
        t.forget_uses(x);
        const auto total = t.template sum<1>([&](int step, int lane, real *sums) {
            sums[0] = fma(x[step][lane], prescales[lane], sums[0]);
        });
        centre = total.at[0] * per_value;
    }
    const auto f = t.share(factors{prescale, centre, 1, 0});
    t.forget_uses(x);
    const auto total = t.template sum<2>([&](int step, int lane, real *sums) {
        const real deviation = t.if_valid(step, lane, f[lane].deviation(x[step][lane]));
        sums[0] += deviation;
        sums[1] = fma(deviation, deviation, sums[1]);
    });
    return {prescale, centre, centred ? total.at[0] : 0, total.at[1]};
}

// prescale_for_measured needs the whole statistic, but a tile may hold only a chunk of it. So a
// chunk goes by its own mean square: a small one can be scaled up without overflow, and a large one
// is scaled down while the sum over the longest chunk still fits.
DEVICE real prescale_for_chunk(real squares, real count) {
    const auto small = static_cast<real>(limits_of(IS_F64).small_mean);
    constexpr real LARGE_SQUARE = f64_or_f32(0x1p900, 0x1p100F);
    if (squares >= small * small * count && squares <= LARGE_SQUARE * count)
        return 1;
    return squares < 1 ? prescale_up() : prescale_down();
}

// Measures a second time if some line needs a prescale. The others come out the same.
template <typename Tile>
DEVICE chunk_moments measure(const Tile &t, typename Tile::packs &x, int values) {
    const auto count = static_cast<real>(Tile::IS_FULL && values == 0 ? 1 : values);
    real prescale = 1;
    ROLLED_FOR (bool again = false;; again = true) {
        const chunk_moments m = measure_scaled(t, x, count, prescale);
        if (t.has_lines())
            prescale = prescale_for_chunk(fma(m.centre * count, m.centre, m.squares), count);
        if (again || !t.any(prescale != 1))
            return m;
    }
}

template <typename Tile>
__global__ void __launch_bounds__(Tile::THREADS, Tile::BLOCKS)
    forward(const __grid_constant__ arguments<Tile::DENSE> given) {
    const gpu_job &job = job_in(given);
    Tile t(job);
    await_previous_kernel();
    find_valid(t);
    typename Tile::packs x;
    if constexpr (Tile::LAYER_FUSIONS)
        load_sum(t, x);
    else
        t.load(X, x);
    if constexpr (Tile::IS_FULL)
        if (job.call.has_prologue)
            apply_gate(t, x);
    clear_padding(t, x);
    real weight = 1, bias = 0;
    if (job.stage != REDUCE) {
        prefetch_parameters(t);
        if (Tile::DENSE && !Tile::BY_POSITION && job.stage == WHOLE && t.leads())
            prefetch_running_statistics(job, t.own_line());
        weight = of_own_line(t, WEIGHT);
        bias = of_own_line(t, BIAS);
    }
    factors f;
    if (job.stage > REDUCE) {
        f = load_factors<Tile::BY_POSITION>(Tile::DENSE, job, t.own_line());
    } else {
        const int count = count_valid(t);
        const chunk_moments m = measure(t, x, count);
        if (job.stage == REDUCE) {
            if (t.leads())
                record_at<chunk_moments>(job, t.own_line(), t.chunk) = m;
            return;
        }
        constexpr bool MAY_HAVE_EPILOGUE = Tile::ACTIVATES || Tile::IS_FULL;
        const population own = population_of(job, Tile::IS_FULL, count);
        f = settle_statistic<Tile::BY_POSITION, MAY_HAVE_EPILOGUE, Tile::IS_FULL>(
            Tile::DENSE, job, make_statistic(m.prescale, m.widened(), own), own.count, t.own_line(),
            t.leads());
        if (job.factors && t.leads())
            static_cast<factors *>(job.factors)[t.own_line()] = f;
    }
    if (!job.call.out.data)
        return;
    normalize(t, x, f, weight, bias);
    if constexpr (Tile::IS_FULL)
        run_epilogue(t, x);
    clear_padding(t, x);
    if constexpr (GOES_BY_ROWS<Tile>)
        if (job.call.block_size)
            return quantize(t, x);
    t.store(OUT, x);
}

// Moves all chunks' sums to the first one's centre. That cancels no more bits of the variance than
// it takes to count the chunks, which a double can spare unless the data is f64.
template <bool DENSE>
__global__ void __launch_bounds__(MOST_THREADS, 2)
    merge_chunk_moments(const __grid_constant__ arguments<DENSE> given) {
    const gpu_job &job = job_in(given);
    const int64_t longest = job.schedule.chunk_positions;
    await_previous_kernel();
    const population all = merge_counts(job);
    const double total = all.count;
    if (DENSE && thread_rank() == 0)
        prefetch_running_statistics(job, blockIdx.x);

    // A chunk that is all padding has no centre.
    int64_t first = first_member(job) * job.schedule.chunks;
    while (job.counts && total > 0 && job.counts[first] == 0)
        first++;
    const chunk_moments pivot = record_at<chunk_moments>(job, 0, first);
    double prescale = pivot.prescale, centre = pivot.centre, sums[3];
    ROLLED_FOR (bool centred = !IS_F64;;) {
        sum_records<
            chunk_moments>(job, sums, [&](const chunk_moments &m, int64_t line, int64_t chunk) {
            const auto count = static_cast<double>(
                job.counts
                    ? job.counts[line * job.schedule.chunks + chunk]
                    : static_cast<int>(least(longest, job.call.positions - chunk * longest)));
            const moments moved =
                move_moments(m.widened(prescale * inverse(m.prescale)), count, centre, IS_F64);
            return array<double, 3>{{moved.sum, moved.squares, m.prescale < prescale ? 1.0 : 0.0}};
        });
        if (sums[2] > 0) { // all must take the least of their prescales
            prescale = prescale > 1 ? 1 : prescale_down();
            centre = pivot.centre * (prescale * inverse(pivot.prescale));
        } else if (!centred) {
            centre += sums[0] / fmax(total, 1.0);
            centred = true;
        } else {
            break;
        }
    }
    const statistic merged = make_statistic(prescale, {centre, sums[0], sums[1], 0}, all);
    put_for_lines(job, job.factors,
                  settle_statistic<false, true, true>(DENSE, job, merged, total, blockIdx.x,
                                                      thread_rank() == 0));
    if (job.call.moments_out.data && thread_rank() == 0)
        write_moments(
            &job.call.moments_out, blockIdx.x,
            make_channel_moments(total, centre, merged.mean_low, merged.variance, prescale));
}

} // namespace
