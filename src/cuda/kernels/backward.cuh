// Backward. With g = dy * weight, over the n values of a statistic:
//
//     dx = rstd * (g - sum(g) / n - normal * sum(g * normal) / n)
//
// A saved mean is rounded, so it serves only as the shift. The same pass measures the drift that
// this leaves in `normal`, and the offset takes it out.
#pragma once

#include "records.cuh"
#include "statistics.cuh"
#include "tile.cuh"

// Huge gradients may overflow in their sums, or times the weight, although dx fits.
constexpr real LARGEST_SUM = IS_F64 ? 0x1p996 : 0x1p100, DAMPING = IS_F64 ? 0x1p-512 : 0x1p-64;

// Sums over a chunk of a line, where `normal` has no offset and g is dy * damping, times the weight
// if that is by position.
struct alignas(PACK_BYTES) projections {
    real damping, product, g, normal;

    DEVICE bool too_large(real weight) const {
        return !((fabs(product) + fabs(g)) * fmax(fabs(weight), real{1}) <= LARGEST_SUM);
    }
};

// dx = (dy * damping * weight + level + normal * slope) * rstd / damping
struct alignas(PACK_BYTES) slopes {
    real damping, offset, level, slope;
};

// The sums are over a whole statistic, and include the weight.
static DEVICE slopes make_slopes(const plan &plan, const factors &f, real damping, double product,
                                 double g, double normal, double share) {
    if (plan.inference)
        return {damping, f.offset, 0, 0};
    const double drift = plan.centred ? normal * share : 0, mean_g = plan.centred ? g * share : 0;
    return {damping, static_cast<real>(-drift), static_cast<real>(-mean_g),
            static_cast<real>(drift * mean_g - product * share)};
}

static DEVICE real undamping(real damping) { return damping == 1 ? 1 : 1 / DAMPING; }

// For parameters by line, from a line's own sums.
static DEVICE void put_line_gradients(const gpu_job &job, int64_t line, const slopes &s,
                                      double product, double dy) {
    const real back = undamping(s.damping);
    put_line_totals(job, line, (product + s.offset * dy) * back, dy * back);
}

template <typename Tile> struct gradient_tile {
    static constexpr int LINES = Tile::LINES, LANES = Tile::LANES, STEPS = Tile::STEPS;
    static constexpr bool BY_POSITION = Tile::BY_POSITION;
    // dweight and dbias for a thread's positions.
    using position_sums = real[STEPS][TOTALS * Tile::SPOTS];

    const Tile &t;
    typename Tile::packed x[STEPS], dy[STEPS];
    typename Tile::parameter weight;
    factors f[LINES];
    slopes s[LINES];

    DEVICE explicit gradient_tile(const Tile &tile) : t(tile), weight(tile, tile.job.plan.weight, 1) {
        t.load_all(X, x);
        t.load_all(DY, dy);
        UNROLL for (int i = 0; i < LINES; i++)
            f[i] = load_factors<BY_POSITION>(t.job, t.readable_line() + i);
    }

    DEVICE real line_weight(int line) const { return BY_POSITION ? 1 : weight[line]; }

    DEVICE void project_damped(projections (&p)[LINES]) {
        real sums[MOST_SUMS * LINES] = {};
        UNROLL for (int step = 0; step < STEPS; step++) {
            if (!t.has(step))
                continue;
            weight.move_to(t, step);
            UNROLL for (int i = 0; i < LANES; i++) {
                const int line = i % LINES;
                const real normal = f[line].deviation(x[step].at[i]) * f[line].gain;
                real g = static_cast<real>(dy[step].at[i]) * p[line].damping;
                g = BY_POSITION ? g * weight[i] : g;
                sums[line] = fma(g, normal, sums[line]);
                sums[LINES + line] += g;
                sums[2 * LINES + line] += normal;
            }
        }
        t.sum_over_team(sums);
        UNROLL for (int i = 0; i < LINES; i++)
            p[i] = {p[i].damping, sums[i], sums[LINES + i], sums[2 * LINES + i]};
    }

    // Projects a second time if some line needs damping. The others come out the same.
    DEVICE void project(projections (&p)[LINES]) {
        UNROLL for (projections &line : p)
            line.damping = 1;
        for (bool first = true;; first = false) {
            project_damped(p);
            if (!first)
                return;
            bool extreme = false;
            UNROLL for (int i = 0; i < LINES; i++)
                if (p[i].too_large(line_weight(i))) {
                    p[i].damping = DAMPING;
                    extreme = true;
                }
            if (!any_thread(extreme))
                return;
        }
    }

    DEVICE void find_slopes() {
        const gpu_job &job = t.job;
        if (job.stage == APPLY) {
            UNROLL for (int i = 0; i < LINES; i++)
                s[i] = job.slopes ? static_cast<const slopes *>(job.slopes)[t.readable_line() + i]
                                  : slopes{1, 0, 0, 0};
            return;
        }
        projections p[LINES];
        project(p);
        UNROLL for (int i = 0; i < LINES; i++) {
            const double w = line_weight(i);
            s[i] = make_slopes(job.plan, f[i], p[i].damping, p[i].product * w, p[i].g * w,
                               p[i].normal, job.schedule.share);
            if (job.stage == REDUCE && t.leads())
                record_at<projections>(job, t.line + i, t.chunk) = p[i];
            else if (!BY_POSITION && t.leads() && has_totals(&job.plan))
                put_line_gradients(job, t.line + i, s[i], p[i].product, p[i].g);
        }
    }

    DEVICE void differentiate(position_sums &totals) {
        const plan &plan = t.job.plan;
        // rstd / damping, as two factors in case it does not fit in one.
        real rstd[LINES], boost[LINES];
        UNROLL for (int i = 0; i < LINES; i++) {
            const bool fits = f[i].scale <= 1;
            rstd[i] = f[i].gain * (fits ? f[i].scale * undamping(s[i].damping) : undamping(s[i].damping));
            boost[i] = fits ? 1 : f[i].scale;
            f[i].offset = s[i].offset;
        }
        UNROLL for (int step = 0; step < STEPS; step++) {
            if (!t.has(step))
                continue;
            weight.move_to(t, step);
            real dx[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                const int line = i % LINES, spot = i % Tile::SPOTS;
                const real normal = f[line].normal(x[step].at[i]), given = dy[step].at[i];
                if constexpr (BY_POSITION) {
                    totals[step][TOTALS * spot] = fma(given, normal, totals[step][TOTALS * spot]);
                    totals[step][TOTALS * spot + 1] += given;
                }
                dx[i] = fma(given * s[line].damping, weight[i], s[line].level);
                if (BY_POSITION || !plan.inference) // where x's NaNs must not spread
                    dx[i] = fma(normal, s[line].slope, dx[i]);
                dx[i] = dx[i] * rstd[line] * boost[line];
            }
            if (plan.addend.data) {
                const auto addend = t.load_step(ADDEND, step, t.job.routes[ADDEND].direct);
                UNROLL for (int i = 0; i < LANES; i++)
                    dx[i] += static_cast<real>(addend.at[i]);
            }
            typename Tile::packed result;
            UNROLL for (int i = 0; i < LANES; i++)
                result.at[i] = dx[i];
            if (plan.out.data)
                t.store_step(step, result);
        }
    }
};

template <typename Tile>
static DEVICE void put_position_sums(const Tile &t,
                                     typename gradient_tile<Tile>::position_sums &totals) {
    UNROLL for (int step = 0; step < Tile::STEPS; step++) {
        t.sum_over_teams(totals[step]);
        if (step < t.steps && t.team() == 0)
            UNROLL for (int i = 0; i < TOTALS * Tile::SPOTS; i++)
                put_partial(t.job, t.run, i % TOTALS, t.position_at(step) + i / TOTALS, totals[step][i]);
    }
}

template <typename Tile>
static __global__ void __launch_bounds__(Tile::THREADS)
    backward(const __grid_constant__ gpu_job job) {
    Tile t(job);
    typename gradient_tile<Tile>::position_sums totals = {};
    const int tiles = Tile::BY_POSITION ? static_cast<int>(job.schedule.tiles_per_block) : 1;
    for (int done = 0; done < tiles; done++, t.line += t.tile_lines()) {
        gradient_tile<Tile> gradients(t);
        if (done + 1 < tiles) {
            t.prefetch_next_tile(X);
            t.prefetch_next_tile(DY);
        }
        gradients.find_slopes();
        if (job.stage != REDUCE)
            gradients.differentiate(totals);
    }
    if (Tile::BY_POSITION && job.stage != REDUCE && has_totals(&job.plan))
        put_position_sums(t, totals);
}

// Adds up a statistic's projections, all damped if any needs it.
static __global__ void __launch_bounds__(MOST_THREADS)
    merge_projections(const __grid_constant__ gpu_job job) {
    const plan &plan = job.plan;
    const bool weighs = !plan.parameters_by_position && plan.weight.data;
    const int64_t first = first_pooled_line(job), first_channel = first % plan.parameters;
    const auto weight_of = [&](int64_t line) -> double {
        return weighs ? read_parameters<1>(plan.weight, first_channel + (line - first), 1).at[0] : 1;
    };
    double damped[1], sums[3];
    sum_records<projections>(job, damped, [&](const projections &p, int64_t, int64_t) {
        return pack<double, 1>{{p.damping < 1 ? 1.0 : 0.0}};
    });
    const real damping = damped[0] > 0 ? DAMPING : 1;
    const auto terms = [&](const projections &p, double weight) {
        const double factor = weight * (p.damping < 1 ? 1 : damping);
        return pack<double, 3>{{p.product * factor, p.g * factor, p.normal}};
    };
    sum_records<projections>(job, sums, [&](const projections &p, int64_t line, int64_t) {
        return terms(p, weight_of(line));
    });
    const slopes s = make_slopes(plan, load_factors<false>(job, first), damping, sums[0], sums[1],
                                 sums[2], job.schedule.share);
    put_for_lines(job, job.slopes, s);

    if (plan.parameters_by_position || !has_totals(&plan))
        return;
    for (int64_t done = 0; done < plan.pooled_lines; done += blockDim.y) {
        const int64_t line = first + done + threadIdx.y;
        const bool has_line = line < first + plan.pooled_lines;
        tally tallies[3] = {};
        if (has_line)
            tally_line<projections>(job, line, tallies,
                                    [&](const projections &p, int64_t, int64_t) { return terms(p, 1); });
        double own[2] = {tallies[0].sum, tallies[1].sum};
        sum_across(own);
        if (has_line && threadIdx.x == 0)
            put_line_gradients(job, line, s, own[0], own[1]);
    }
}
