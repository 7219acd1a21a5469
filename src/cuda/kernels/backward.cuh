// Backward: sums over a tile in registers, and turns it into dx. math/factors.h has the formulas.
#pragma once

#include "epilogue.cuh"
#include "position_totals.cuh"
#include "records.cuh"

namespace {

// From the sums of g * normal and of g, which have yet to be multiplied by `weight`.
template <typename T>
DEVICE real damping_for(T product, T g, T weight) {
    const T size = (fabs(product) + fabs(g)) * fmax(fabs(weight), T{1});
    return needs_damping(size, IS_F64) ? static_cast<real>(damping_of(IS_F64)) : 1;
}

// Sums over a chunk of a line, where `normal` has no offset and g is dy * damping, times the weight
// if that is by position.
struct alignas(PACK_BYTES) projections {
    real damping, product, g, normal;
};

// dx = (dy * damping * weight + level + normal * slope) * rstd / damping
struct alignas(PACK_BYTES) line_slopes {
    real damping, offset, level, slope;
};

// The sums are over a whole statistic, and include the weight.
DEVICE line_slopes make_line_slopes(const gpu_job &job, const factors &f, real damping,
                                    double product, double g, double normal, population of) {
    const gpu_call &call = job.call;
    if (call.inference ||
        (call.floor > 0 &&
         is_floored(f.gain, job.schedule.largest_rstd * inverse(f.prescale), IS_F64)))
        return {damping, f.offset, 0, 0};
    const slopes s =
        make_slopes(product, call.centred ? g : 0, call.centred ? normal : 0, of.per_value);
    return {damping, static_cast<real>(s.offset), static_cast<real>(s.level),
            static_cast<real>(s.slope)};
}

DEVICE real undamping(real damping) {
    return damping == 1 ? 1 : static_cast<real>(1 / damping_of(IS_F64));
}

// For parameters by line, from a line's own sums.
DEVICE void put_line_gradients(bool dense, bool modulates, const gpu_job &job, int64_t line,
                               const line_slopes &s, double product, double dy) {
    const gpu_call &call = job.call;
    const real back = undamping(s.damping);
    product = channel_dweight(product, dy, s.offset) * back;
    dy *= back;
    if (modulates && has_modulation(&call)) {
        const int64_t sample = sample_of(dense, job, line), channel = channel_of(dense, job, line);
        const double dscale =
            modulated_dscale(product, dy, of_line(dense, false, job, WEIGHT, line),
                             of_line(dense, false, job, BIAS, line));
        ROLLED_FOR (int total = 0; total < TOTALS; total++)
            write_total(dense, call, call.sample_totals[total].first, channel,
                        total == 0 ? dscale : dy, sample * call.sample_totals[total].stride);
        const real scale = call.scale.first.data ? read<real>(dense, call.scale.first, channel,
                                                              sample * call.scale.stride)
                                                 : 0;
        product = modulated_term(product, scale);
        dy = modulated_term(dy, scale);
    }
    if (has_totals(&call))
        put_line_totals(dense, job, line, product, dy);
}

template <typename Tile>
struct gradient_tile {
    static constexpr bool BY_POSITION = Tile::BY_POSITION;

    const Tile &t;
    typename Tile::packs x, dy;
    factors f;        // of the thread's own line,
    real line_weight; // which is 1 if weights go by position

    DEVICE explicit gradient_tile(const Tile &tile) : t(tile) {
        t.load(X, x);
        t.load(DY, dy);
        line_weight = of_own_line(t, WEIGHT);
        f = load_factors<BY_POSITION>(Tile::DENSE, t.job, t.own_line());
        if constexpr (Tile::LAYER_FUSIONS)
            if (holds_normals())
                recover_normals(t, x);
        if constexpr (Tile::IS_FULL) {
            if (t.job.call.has_prologue)
                apply_gate(t, x);
            if (t.job.call.has_epilogue) {
                typename Tile::packs z;
                UNROLLED_FOR (int step = 0; step < Tile::STEPS; step++)
                    z[step] = x[step];
                normalize(t, z, f, line_weight, of_own_line(t, BIAS));
                undo_epilogue(t, z, dy);
            }
            clear_padding(t, dy);
        }
    }

    DEVICE bool holds_normals() const { return Tile::LAYER_FUSIONS && t.job.call.from_output; }
    DEVICE factors factors_of_x() const { return holds_normals() ? factors{1, 0, 1, 0} : f; }
    DEVICE real line_bias() const { return Tile::ACTIVATES ? of_own_line(t, BIAS) : 0; }

    // dy, passed back through the activation, whose input must have forward's very bits.
    DEVICE real gradient(variant v, int step, int lane, const factors &line, real w,
                         real bias) const {
        if constexpr (Tile::ACTIVATES)
            return pass_gradient(t.job.call, v, fma(line.normal(x[step][lane]), w, bias),
                                 dy[step][lane]);
        return dy[step][lane];
    }

    DEVICE projections project_damped(real damping) {
        struct line_numbers {
            factors f;
            real damping, weight, bias;
        };
        const auto lines = t.share(line_numbers{factors_of_x(), damping, line_weight, line_bias()});
        array<real, 3> own;
        with_variant(t, [&](variant v) {
            by_position weight(t, WEIGHT, v.parameter_type);
            const auto enter = [&](int step) { weight.enter(step); };
            t.forget_uses(x);
            t.forget_uses(dy);
            own = t.template sum_own<3>(enter, [&](int step, int lane, real *sums) {
                const line_numbers &line = lines[lane];
                const real normal =
                    t.if_valid(step, lane, line.f.deviation(x[step][lane]) * line.f.gain);
                const real g = gradient(v, step, lane, line.f, line.weight, line.bias) *
                               line.damping * (BY_POSITION ? weight.at(step, lane) : 1);
                sums[0] = fma(g, normal, sums[0]);
                sums[1] += g;
                sums[2] += normal;
            });
        });
        const auto total = t.sum_team(own);
        return {damping, total.at[0], total.at[1], holds_normals() ? 0 : total.at[2]};
    }

    // Projects a second time if some line needs damping. The others come out the same.
    DEVICE projections project() {
        real damping = 1;
        ROLLED_FOR (bool again = false;; again = true) {
            const projections p = project_damped(damping);
            damping = damping_for(p.product, p.g, line_weight);
            if (again || !t.any(damping != 1))
                return p;
        }
    }

    DEVICE line_slopes find_slopes() {
        const gpu_job &job = t.job;
        if (job.stage == APPLY)
            return job.slopes ? static_cast<const line_slopes *>(job.slopes)[t.own_line()]
                              : line_slopes{1, f.offset, 0, 0};
        const population own = population_of(job, Tile::IS_FULL, count_valid(t));
        const projections p = project();
        const double w = line_weight;
        const line_slopes s =
            make_line_slopes(job, f, p.damping, p.product * w, p.g * w, p.normal, own);
        if (job.stage == REDUCE && t.leads())
            record_at<projections>(job, t.own_line(), t.chunk) = p;
        else if (!BY_POSITION && t.leads())
            put_line_gradients(Tile::DENSE, Tile::IS_FULL, job, t.own_line(), s, p.product, p.g);
        return s;
    }

    // An absent addend is -0, which changes no sum. The compiler drops the other steps' loads.
    DEVICE void load_addend(typename Tile::packs &to, int first_step, int end_step) const {
        typename Tile::packs all;
        UNROLLED_FOR (auto &values : all)
            values = Tile::packed::filled(-real{0});
        if (t.job.call.addend.data)
            t.load(ADDEND, all);
        UNROLLED_FOR (int step = first_step; step < end_step; step++)
            to[step] = all[step];
    }

    DEVICE void differentiate(const line_slopes &s, position_totals<Tile> &totals) {
        const gpu_call &call = t.job.call;
        struct line_numbers {
            factors f;
            line_slopes s;
            // rstd / damping is two factors, in case it does not fit in one.
            real weight, rstd, boost, bias;
        };
        const bool fits = f.prescale <= 1, inference = !BY_POSITION && call.inference;
        const real damping = inference ? 1 : s.damping;
        const real rstd = f.gain * ((fits ? f.prescale : 1) * undamping(damping));
        // Inference is not damped, so a small rstd must meet a large weight before dy does.
        const bool folds = inference && !(Tile::HAS_FUSIONS && call.activation) && rstd < 1 &&
                           fabs(line_weight) > 1;
        const auto lines = t.share(line_numbers{factors_of_x(),
                                                {damping, s.offset, s.level, s.slope},
                                                folds ? line_weight * rstd : line_weight,
                                                folds ? 1 : rstd,
                                                fits ? 1 : f.prescale,
                                                line_bias()});
        if (BY_POSITION && sums_dy(&call)) {
            t.forget_uses(dy);
            totals.add_dy(dy);
        }
        const bool adds = Tile::HAS_FUSIONS && call.addend.data;
        constexpr bool ADDS_FIRST = Tile::HAS_FUSIONS && IS_HALF; // before dx is rounded
        typename Tile::packs &dx = dy, addend;
        // Rows are short of registers, so half of the addend waits for those that step 0 frees.
        constexpr bool SPLITS = ADDS_FIRST && Tile::DENSE && BY_POSITION && Tile::IN_ROWS;
        constexpr int EARLY_STEPS = SPLITS ? Tile::STEPS / 2 : Tile::STEPS;
        if (ADDS_FIRST)
            load_addend(addend, 0, EARLY_STEPS);
        with_variant(t, [&](variant v) {
            by_position weight(t, WEIGHT, v.parameter_type);
            const auto enter = [&](int step) {
                if (SPLITS && step == 1)
                    load_addend(addend, EARLY_STEPS, Tile::STEPS);
                weight.enter(step);
            };
            t.forget_uses(x);
            t.forget_uses(dy);
            t.each_word(enter, [&](int step, int word) {
                dx[step].set_word(word, [&](int lane) {
                    const line_numbers &line = lines[lane];
                    const real normal = t.if_valid(
                        step, lane,
                        fma(line.f.deviation(x[step][lane]), line.f.gain, line.s.offset));
                    const real given = gradient(v, step, lane, line.f, line.weight, line.bias);
                    if constexpr (BY_POSITION)
                        totals.add_product(step, lane, given,
                                           Tile::LAYER_FUSIONS ? round_to(call.round_to, normal)
                                                               : normal);
                    const real w = BY_POSITION ? weight.at(step, lane) : line.weight;
                    real centred = fma(given * line.s.damping, w, line.s.level);
                    if (!inference) // where x's NaNs must not spread
                        centred = fma(normal, line.s.slope, centred);
                    const real own = centred * line.rstd * line.boost;
                    return ADDS_FIRST ? own + addend[step][lane] : own;
                });
            });
        });
        if constexpr (Tile::IS_FULL && BY_POSITION)
            if (call.has_prologue) {
                t.load(X, x);
                undo_gate(t, x, dx);
            }
        clear_padding(t, dx);
        if (adds && !IS_HALF) { // only now is there room for it
            t.load(ADDEND, addend);
            t.each_word(nothing{}, [&](int step, int word) {
                dx[step].words[word] += addend[step].words[word];
            });
        }
        if (Tile::LAYER_FUSIONS && call.out.data && call.sum.data)
            t.store_copy(SUM, dx);
        if constexpr (GOES_BY_ROWS<Tile>)
            if (call.dropout > 0) {
                const auto gain = static_cast<real>(dropout_gain(call.dropout));
                drop(
                    t, dx, [&](int step, int word) { return dx[step][word] * gain; },
                    [](int, int) { return real{0}; });
            }
        if (call.out.data)
            t.store(OUT, dx);
    }

    // What a tile waits for is asked for while the one before it is worked on.
    DEVICE void prefetch(bool has_next) const {
        const gpu_call &call = t.job.call;
        if (Tile::HAS_FUSIONS && call.addend.data && t.job.stage != REDUCE)
            t.prefetch_tile(ADDEND, t.line);
        const auto next = t.next_line();
        if (!has_next || next >= t.end_line())
            return;
        t.prefetch_tile(X, next);
        t.prefetch_tile(DY, next);
        if (Tile::IS_FULL && call.side.data)
            t.prefetch_tile(SIDE, next);
        if (Tile::DENSE && t.rank_in_team() == 0) {
            prefetch_element(call.mean, next);
            prefetch_element(call.rstd, next);
        }
    }
};

template <typename Tile>
__global__ void __launch_bounds__(Tile::THREADS, Tile::BLOCKS)
    backward(const __grid_constant__ arguments<Tile::DENSE> given) {
    const gpu_job &job = job_in(given);
    Tile t(job);
    await_previous_kernel();
    position_totals<Tile> totals(job.call);
    ROLLED_FOR (int left = t.run_tiles(); left > 0; left--, t.line = t.next_line()) {
        t.forget_addresses();
        find_valid(t);
        gradient_tile<Tile> gradients(t);
        gradients.prefetch(left > 1);
        const line_slopes s = gradients.find_slopes();
        t.forget_addresses();
        if (job.stage != REDUCE)
            gradients.differentiate(s, totals);
    }
    if (Tile::BY_POSITION && job.stage != REDUCE && sums_positions(&job.call))
        totals.put(Tile(job)); // made anew, to hold fewer registers until now
}

// Adds up a statistic's projections, all damped if any needs it.
template <bool DENSE>
__global__ void __launch_bounds__(MOST_THREADS)
    merge_projections(const __grid_constant__ arguments<DENSE> given) {
    const gpu_job &job = job_in(given);
    const gpu_call &call = job.call;
    const bool by_line = !call.by_position;
    const int64_t first = first_member(job);
    await_previous_kernel();
    const auto weight_of = [&](int64_t member) -> double {
        return by_line && member < call.members ? of_line(DENSE, true, job, WEIGHT, first + member)
                                                : 1;
    };
    const factors f = load_factors<false>(DENSE, job, first);
    const double first_weight = weight_of(threadIdx.y);

    real damping = 1;
    // This thread's share of a line's sums, and how many of its records are damped.
    const auto sum_share = [&](int64_t member) {
        tally tallies[4] = {};
        if (member < call.members)
            tally_line<projections>(
                job, first + member, tallies, [&](const projections &p, int64_t, int64_t) {
                    const double factor = p.damping < 1 ? 1 : damping;
                    return array<double, 4>{
                        {p.product * factor, p.g * factor, p.normal, p.damping < 1 ? 1.0 : 0.0}};
                });
        return array<double, 4>{{tallies[0].sum, tallies[1].sum, tallies[2].sum, tallies[3].sum}};
    };
    double sums[4];
    array<double, 4> share = {};
    ROLLED_FOR (;;) {
        tally tallies[4] = {};
        ROLLED_FOR (int64_t member = threadIdx.y; member < call.members; member += blockDim.y) {
            share = sum_share(member);
            const double weight = member == threadIdx.y ? first_weight : weight_of(member);
            UNROLLED_FOR (int i = 0; i < 4; i++)
                tally_add(&tallies[i], i < 2 ? share.at[i] * weight : share.at[i], IS_F64);
        }
        UNROLLED_FOR (int i = 0; i < 4; i++)
            sums[i] = tallies[i].sum;
        sum_block(sums);
        if (sums[3] == 0 || damping < 1)
            break;
        damping = static_cast<real>(damping_of(IS_F64));
    }
    const line_slopes s =
        make_line_slopes(job, f, damping, sums[0], sums[1], sums[2], merge_counts(job));
    put_for_lines(job, job.slopes, s);

    if (!by_line || !(has_totals(&call) || has_sample_totals(&call)))
        return;
    ROLLED_FOR (int64_t done = 0; done < call.members; done += blockDim.y) {
        const int64_t member = done + threadIdx.y;
        if (call.members > blockDim.y) // or it is still at hand
            share = sum_share(member);
        double own[2] = {share.at[0], share.at[1]};
        sum_across(own);
        if (member < call.members && threadIdx.x == 0)
            put_line_gradients(DENSE, true, job, first + member, s, own[0], own[1]);
    }
}

} // namespace
