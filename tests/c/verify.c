#include "verify.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "reference.h"

static const char *const result_names[] = {"y",
                                           "dx",
                                           "dresidual",
                                           "dgate or dshortcut",
                                           "codes",
                                           "sum",
                                           "mean",
                                           "rstd",
                                           "dscale",
                                           "dshift",
                                           "dweight",
                                           "dbias",
                                           "running_mean",
                                           "running_var",
                                           "y_scales"};
static double worst[RESULTS];

void print_worst_errors(void) {
    if (!digest_only)
        printf("       worst errors: y %.1fu, dx %.1fu, dweight %.1fu, dbias %.1fu\n", worst[Y],
               worst[DX], worst[DWEIGHT], worst[DBIAS]);
    memset(worst, 0, sizeof worst);
}

struct judge {
    const struct problem *problem;
    const struct inputs *in;
    const struct solution *solution;
    struct reference ref;
    normkit_dtype arithmetic;
};

static normkit_dtype result_type(const struct problem *p, enum result result) {
    return result == Y || result == DSIDE        ? p->out_type
           : result == DX                        ? p->type
           : result == DRESIDUAL                 ? p->residual_type
           : result == SUM_OUT                   ? p->sum_type
           : result >= DSCALE && result <= DBIAS ? p->parameter_type
                                                 : p->statistic_type;
}

// The error beyond the smallest subnormal and the one rounding to a narrower type.
static wide error_at(const struct judge *judge, enum result result, int64_t i) {
    const normkit_dtype type = result_type(judge->problem, result);
    const double value = judge->solution->results[result][i];
    const wide exact = judge->ref.results[result][i];
    const double rounded = round_to(type, (double)exact);
    if (isnan(exact) || isinf(rounded))
        return (isnan(exact) ? !isfinite(value)
                             : !(fabs(value) < fabsl(exact) / 2) || !isfinite(value) ||
                                   isinf(round_to(type, value * 1.01)))
                   ? 0
                   : INFINITY;
    if (isinf(value) && format_of(type).precision < format_of(judge->arithmetic).precision) {
        const double top = power_of_two(1 - format_of(type).least_exponent);
        const double least_to_overflow = 2 * top - spacing_at(type, top) / 2;
        return fabsl(copysign(least_to_overflow, value) - exact);
    }
    const wide allowed = (type == judge->arithmetic ? 0 : spacing_at(type, value) / 2) +
                         (wide)spacing_at(judge->arithmetic, 0);
    return isfinite(value) ? fmaxl(fabsl(value - exact) - allowed, 0) : INFINITY;
}

static bool uses_y(const struct problem *p, enum result result) {
    return p->fusions & FROM_OUTPUT &&
           (result == DX || result == DRESIDUAL || result == DSCALE || result == DWEIGHT);
}

static wide condition_at(const struct judge *judge, int64_t i) {
    return judge->ref.condition[judge->in->statistic_of[i]];
}

// What the error of y is in proportion to, before a gate.
static wide size_of_y(const struct judge *judge, int64_t i) {
    const struct reference *ref = &judge->ref;
    return fabsl(ref->weight[i]) * fmaxl(1, fabsl(ref->normal[i])) * condition_at(judge, i) +
           ref->bias_size[i] + (judge->problem->activation == NORMKIT_SIGMOID);
}

static void judge_error(const struct judge *judge, enum result result, int64_t index, wide error,
                        wide unit, double limit) {
    const struct problem *p = judge->problem;
    const wide u =
        ldexp(1, -format_of(uses_y(p, result) ? p->out_type : judge->arithmetic).precision);
    const double units = error == 0 ? 0 : (double)(error / (unit * u));
    worst[result] = fmax(worst[result], units);
    CHECK_THAT(units <= limit, "%s: %s[%" PRId64 "] is off by %.3gu, past %gu",
               describe(judge->problem), result_names[result], index, units, limit);
}

static void judge_forward(const struct judge *judge) {
    const struct inputs *in = judge->in;
    const struct problem *p = judge->problem;
    // f64 has no wider type for its statistics, so off-centre data costs it a little more.
    const bool more_roundings =
        has_epilogue(p) || p->fusions & (SCALE | SHIFT | IN_PARTS | GATE | MASK | LENGTHS);
    const bool ordinary = p->distribution <= (judge->arithmetic == NORMKIT_F64 ? NORMAL : PIXELS) &&
                          in->elements >= 32 * in->statistics && !more_roundings;
    for (int64_t i = 0; i < in->elements; i++) {
        if (!in->valid[i])
            continue;
        const int64_t c = in->parameter_of[i];
        const wide gate = fabsl(judge->ref.last_gate[i]),
                   weight = fabsl(judge->ref.weight[i]) * gate;
        judge_error(judge, Y, i, fmaxl(error_at(judge, Y, i) - weight * judge->ref.play[i], 0),
                    size_of_y(judge, i) * gate, ordinary ? 4 : 16);
        if (judge->solution->results[SUM_OUT])
            CHECK_THAT(judge->solution->results[SUM_OUT][i] == in->x[i], "%s: wrong sum",
                       describe(p));
        if (p->distribution == CONSTANT && p->norm != RMS && p->eps > 0 && !has_epilogue(p) &&
            !(p->fusions & (SCALE | SHIFT | GATE | DROPOUT)) && !(p->options & INFERENCE))
            CHECK_THAT(judge->solution->results[Y][i] == round_to(p->out_type, in->bias[c]),
                       "%s: constant input does not give the bias", describe(p));
    }

    wide *const *exact = judge->ref.results;
    wide *mean_size = allocate(in->parameters, sizeof(wide));
    for (int64_t s = 0; s < in->statistics; s++) {
        const wide size = fabsl(exact[MEAN_OUT][s]) + 1 / exact[RSTD_OUT][s];
        if (judge->solution->results[MEAN_OUT])
            judge_error(judge, MEAN_OUT, s, error_at(judge, MEAN_OUT, s), size, 16);
        if (judge->solution->results[RSTD_OUT])
            judge_error(judge, RSTD_OUT, s, error_at(judge, RSTD_OUT, s),
                        exact[RSTD_OUT][s] * judge->ref.condition[s], 16);
        if (in->parameters > 0)
            mean_size[s % in->parameters] = fmaxl(mean_size[s % in->parameters], size);
    }
    for (int64_t c = 0; judge->solution->results[RUNNING_MEAN] && c < in->parameters; c++) {
        judge_error(judge, RUNNING_MEAN, c, error_at(judge, RUNNING_MEAN, c),
                    fabs(in->running_mean[c]) + mean_size[c], 16);
        judge_error(judge, RUNNING_VAR, c, error_at(judge, RUNNING_VAR, c), exact[RUNNING_VAR][c],
                    32);
    }
    free(mean_size);
}

static void judge_padding(const struct judge *judge) {
    static const enum result results[] = {Y, DX, DRESIDUAL, DSIDE};
    for (int r = 0; r < COUNT(results); r++) {
        const double *values = judge->solution->results[results[r]];
        for (int64_t i = 0; values && i < judge->in->elements; i++)
            if (!judge->in->valid[i] && judge->ref.results[results[r]][i] == 0)
                CHECK_THAT(values[i] == 0, "%s: %s[%" PRId64 "] is padding, but is %g",
                           describe(judge->problem), result_names[results[r]], i, values[i]);
    }
}

// A code is right if no other lies nearer to some y within the bounds.
static void judge_codes(const struct judge *judge) {
    const struct problem *p = judge->problem;
    const struct inputs *in = judge->in;
    const double *scales = judge->solution->results[Y_SCALES], top = largest_code(p->quantized);
    wide *largest = allocate(in->blocks, sizeof(wide)), *doubt = allocate(in->blocks, sizeof(wide));
    for (int64_t i = 0; i < in->elements; i++) {
        const int64_t block = in->number_of[i] / (in->elements / in->blocks);
        const wide y = judge->ref.results[Y][i], scale = scales[block];
        const wide play =
            (0x1p-20 * size_of_y(judge, i) + fabsl(judge->ref.weight[i]) * judge->ref.play[i]) *
                fabsl(judge->ref.last_gate[i]) +
            0x1p-149;
        largest[block] = fmaxl(largest[block], fabsl(y));
        doubt[block] = fmaxl(doubt[block], play);
        const int code = (int)judge->solution->results[CODES][i];
        const wide error = fabsl(value_of_code(p->quantized, code) * scale - y);
        for (int other = code + 255; isfinite(y) && other <= code + 257; other += 2)
            CHECK_THAT(
                error <= 2 * play + fabsl(value_of_code(p->quantized, other % 256) * scale - y) ||
                    (!isnan(error) && isnan(value_of_code(p->quantized, other % 256))),
                "%s: codes[%" PRId64 "] is %d, for %Lg over %Lg", describe(p), i, code, y, scale);
        const wide step = p->quantized == NORMKIT_I8 ? scale : fmaxl(fabsl(y) / 4, scale / 512);
        CHECK(!isfinite(y) || error <= play + step + fmaxl(fabsl(y) - top * scale, 0));
    }
    for (int64_t block = 0; !(p->fusions & GIVEN_SCALES) && block < in->blocks; block++)
        CHECK_THAT(fabsl(scales[block] * top - largest[block]) <=
                           doubt[block] * 1.1 + 0x1p-126 * top ||
                       isnan(doubt[block]),
                   "%s: y_scales[%" PRId64 "] is %g, for %Lg", describe(p), block, scales[block],
                   largest[block]);
    free(largest);
    free(doubt);
}

static void judge_dx(const struct judge *judge, enum result result) {
    const struct inputs *in = judge->in;
    wide *errors = allocate(in->statistics, sizeof(wide)),
         *sizes = allocate(in->statistics, sizeof(wide));
    for (int64_t i = 0; i < in->elements; i++) {
        const int64_t s = in->statistic_of[i];
        // With the gate first, that of the norm's own dx.
        const wide factor = result == DSIDE               ? fabs(in->x[i])
                            : gates_first(judge->problem) ? fmaxl(fabsl(judge->ref.gate[i]), 1)
                                                          : 1;
        const wide error = factor > 0 ? error_at(judge, result, i) / factor : 0;
        const wide size = (in->valid[i] ? judge->ref.results[RSTD_OUT][s] : 0) * in->dy[i] *
                          judge->ref.last_gate[i] * judge->ref.weight[i] * condition_at(judge, i);
        errors[s] += error * error;
        sizes[s] += size * size + (result == DSIDE ? 0 : (wide)in->addend[i] * in->addend[i]);
    }
    for (int64_t s = 0; s < in->statistics; s++)
        judge_error(judge, result, s, sqrtl(errors[s]), sqrtl(sizes[s]), 32);
    free(errors);
    free(sizes);
}

// Of a shortcut, or of a gate that comes last.
static void judge_side_gradient(const struct judge *judge) {
    const struct inputs *in = judge->in;
    const bool is_shortcut = judge->problem->fusions & SHORTCUT;
    for (int64_t i = 0; i < in->elements; i++) {
        const wide dy = fabs(in->dy[i]),
                   play = dy * fabsl(judge->ref.weight[i] * judge->ref.gate_slope[i]) *
                          judge->ref.play[i];
        judge_error(judge, DSIDE, i, fmaxl(error_at(judge, DSIDE, i) - play, 0),
                    dy * (size_of_y(judge, i) + is_shortcut), 16);
    }
}

// The error is set against the gradient's norm. With few parameters that can cancel to nearly
// nothing by chance, so it counts as at least the norm that a random dy gives on average.
static void judge_parameter_gradient(const struct judge *judge, enum result result) {
    const struct inputs *in = judge->in;
    const int64_t count = result_count(in, result);
    const bool recovered = uses_y(judge->problem, result);
    wide errors = 0, actual = 0, expected = 0, *play = allocate(count, sizeof(wide));
    for (int64_t i = 0; i < in->elements; i++) {
        const int64_t c = in->parameter_of[i], m = modulation_of(in, i);
        const wide weight = fabs(in->weight[c]) + !!(judge->problem->fusions & ZERO_CENTRED);
        const wide dy = fabsl(in->dy[i] * judge->ref.last_gate[i]) *
                        (result >= DWEIGHT ? fabs(1 + in->scale[m]) : 1);
        const wide per_normal = result == DWEIGHT ? dy : result == DSCALE ? dy * weight : 0;
        // A recovered value has y's error over the weight, even where it should be 0.
        const wide normal = recovered ? size_of_y(judge, i) / fabsl(judge->ref.weight[i])
                                      : fabsl(judge->ref.normal[i]) + (condition_at(judge, i) - 1);
        const wide term = per_normal * normal + (result == DSCALE    ? dy * fabs(in->bias[c])
                                                 : result == DWEIGHT ? 0
                                                                     : dy);
        expected += isfinite(term) ? term * term : 0;
        play[result >= DWEIGHT ? c : m] += per_normal * judge->ref.play[i];
    }
    for (int64_t i = 0; i < count; i++) {
        const wide error = fmaxl(error_at(judge, result, i) - play[i], 0);
        const wide exact = judge->ref.results[result][i];
        errors += error * error;
        actual += isfinite(exact) ? exact * exact : 0;
    }
    free(play);
    judge_error(judge, result, 0, sqrtl(errors), sqrtl(fmaxl(actual, expected)),
                recovered ? 8 : 32);
}

void check_accuracy(const struct problem *p, const struct inputs *in,
                    const struct solution *solution) {
    if (!can_judge(arithmetic_of(p)))
        return;
    struct judge judge = {p, in, solution, compute_reference(p, in, solution->results[Y]),
                          arithmetic_of(p)};
    judge_forward(&judge);
    judge_padding(&judge);
    if (p->quantized)
        judge_codes(&judge);
    const struct problem backward = as_backward_sees(*p);
    if (arithmetic_of(&backward) != judge.arithmetic) {
        free_reference(&judge.ref);
        judge.ref = compute_reference(&backward, in, solution->results[Y]);
        judge.arithmetic = arithmetic_of(&backward);
    }
    bool finite_statistics = true; // without them backward promises nothing
    for (int64_t s = 0; solution->results[RSTD_OUT] && s < in->statistics; s++)
        finite_statistics &= !isinf(solution->results[RSTD_OUT][s]);
    for (enum result result = DX; result <= DRESIDUAL; result++)
        if (finite_statistics && solution->results[result])
            judge_dx(&judge, result);
    if (finite_statistics && solution->results[DSIDE] && !(p->options & HUGE_DY))
        gates_first(p) ? judge_dx(&judge, DSIDE) : judge_side_gradient(&judge);
    for (enum result result = DSCALE; result <= DBIAS; result++)
        if (finite_statistics && solution->results[result] && !(p->options & HUGE_DY))
            judge_parameter_gradient(&judge, result);
    free_reference(&judge.ref);
}

void check_same(const struct problem *p, const struct inputs *in, const struct solution *a,
                const struct solution *b, const char *difference) {
    for (enum result result = 0; result < RESULTS; result++)
        for (int64_t i = 0; a->results[result] && i < result_count(in, result); i++) {
            const double left = a->results[result][i], right = b->results[result][i];
            if (same_bits(left, right))
                continue;
            CHECK_THAT(false, "%s: %s[%" PRId64 "] is %a, but %a %s", describe(p),
                       result_names[result], i, right, left, difference);
            break;
        }
}

static void check_last_sample_alone(struct problem p, struct inputs in, struct solution batch) {
    const bool depends_on_batch = p.norm == BATCH ? !(p.options & INFERENCE) : p.axes & 1;
    if (p.shape[0] < 2 || in.elements == 0 || depends_on_batch || p.axes & 1 || p.fusions & DROPOUT)
        return;
    const int64_t skipped = in.elements - in.elements / p.shape[0];
    in.elements -= skipped;
    in.statistics /= p.norm == BATCH ? 1 : p.shape[0];
    in.x += skipped;
    in.dy += skipped;
    in.addend += skipped;
    in.side += skipped;
    in.valid += skipped;
    in.lengths += p.shape[0] - 1;
    in.y_scales += in.blocks - in.blocks / p.shape[0];
    in.blocks /= p.shape[0];
    in.branch += skipped;
    in.residual += skipped;
    const int64_t modulations_skipped = in.modulations - in.parameters;
    in.modulations = in.parameters;
    in.scale += modulations_skipped;
    in.shift += modulations_skipped;
    in.dscale += modulations_skipped;
    in.dshift += modulations_skipped;
    p.shape[0] = 1;
    struct solution alone = solve(&p, &in, (struct setting){.threads = 5});
    struct solution part = {0};
    for (enum result result = 0; result <= DSHIFT; result++)
        if (batch.results[result] && result != MEAN_OUT && result != RSTD_OUT)
            part.results[result] =
                batch.results[result] + (result <= SUM_OUT ? skipped : modulations_skipped);
    check_same(&p, &in, &part, &alone, "in a batch");
    free_solution(&alone);
}

struct solution verify_inputs(const struct problem *p, const struct inputs *in) {
    const struct solution solution = solve(p, in, (struct setting){0});
    for (enum result result = 0; result < RESULTS; result++)
        if (solution.results[result])
            add_to_digest(solution.results[result], result_count(in, result));
    if (!digest_only)
        check_accuracy(p, in, &solution);

    // In a quick run, problems take every other setting, in turns.
    static int turn;
    const bool halves = quick && !digest_only;
    for (int i = halves ? turn++ % 2 : 0; i < (digest_only ? 1 : setting_count); i += 1 + halves) {
        struct setting setting = settings[i];
        setting.isa = digest_only ? 0 : setting.isa;
        struct solution other = solve(p, in, setting);
        char difference[48];
        (void)snprintf(difference, sizeof difference, "in setting %d", i);
        check_same(p, in, &other, &solution, difference);
        free_solution(&other);
    }
    if (!digest_only)
        check_last_sample_alone(*p, *in, solution);
    return solution;
}

void verify(struct problem problem) {
    problem = complete(problem);
    struct inputs inputs = make_inputs(&problem);
    struct solution solution = verify_inputs(&problem, &inputs);
    free_solution(&solution);
    free_inputs(&inputs);
}

bool quick;

void verify_one_of_many(struct problem problem) {
    if (!quick || random_bits() % 4 == 0)
        verify(problem);
}

void verify_setting(struct problem problem, struct setting setting) {
    problem = complete(problem);
    struct inputs inputs = make_inputs(&problem);
    struct solution usual = solve(&problem, &inputs, (struct setting){0});
    struct solution other = solve(&problem, &inputs, setting);
    check_same(&problem, &inputs, &other, &usual, "in this setting");
    free_solution(&usual);
    free_solution(&other);
    free_inputs(&inputs);
}
