#include "reference.h"

#include <stdlib.h>

// Sums `terms` by `group_of`. Compensated, so that long sums keep the extra digits.
static wide *sum_by(const wide *terms, int64_t count, const int64_t *group_of, int64_t groups) {
    wide *sums = allocate(groups, sizeof(wide)), *lost = allocate(groups, sizeof(wide));
    for (int64_t i = 0; i < count; i++) {
        const int64_t group = group_of[i];
        const wide term = terms[i] + lost[group], sum = sums[group] + term;
        lost[group] = term - (sum - sums[group]);
        sums[group] = sum;
    }
    free(lost);
    return sums;
}

static wide *mean_by_statistic(const struct inputs *in, const wide *terms) {
    wide *valid = allocate(in->elements, sizeof(wide));
    for (int64_t i = 0; i < in->elements; i++)
        valid[i] = in->valid[i] ? terms[i] : 0;
    wide *means = sum_by(valid, in->elements, in->statistic_of, in->statistics);
    for (int64_t s = 0; s < in->statistics; s++)
        means[s] /= fmax(in->counts[s], 1);
    free(valid);
    return means;
}

static void update_running(const struct problem *p, const struct inputs *in, const wide *variance,
                           struct reference *ref) {
    wide *mean = ref->results[RUNNING_MEAN] = allocate(in->parameters, sizeof(wide));
    wide *var = ref->results[RUNNING_VAR] = allocate(in->parameters, sizeof(wide));
    const bool updates = p->options & RUNNING && !(p->options & INFERENCE) && in->elements > 0;
    const bool unbiased = !(p->options & BIASED_RUNNING);
    for (int64_t c = 0; c < in->parameters; c++) {
        wide means = 0, variances = 0, with_mean = 0, with_variance = 0;
        for (int64_t s = c; updates && s < in->statistics; s += in->parameters) {
            const wide count = in->counts[s];
            means += ref->results[MEAN_OUT][s];
            variances += count > unbiased ? variance[s] * count / (count - unbiased) : 0;
            with_mean += count > 0;
            with_variance += count > unbiased;
        }
        mean[c] = in->running_mean[c];
        var[c] = in->running_var[c];
        if (with_mean > 0)
            mean[c] += MOMENTUM * (means / with_mean - mean[c]);
        if (with_variance > 0)
            var[c] += MOMENTUM * (variances / with_variance - var[c]);
    }
}

// Returns the activation of z, and stores its derivative.
static wide activate(normkit_activation activation, wide z, bool positive, wide *derivative) {
    if (activation == NORMKIT_SILU || activation == NORMKIT_SIGMOID) {
        const wide sigmoid = 1 / (1 + expl(-z));
        *derivative = sigmoid * (activation == NORMKIT_SILU ? 1 + z * (1 - sigmoid) : 1 - sigmoid);
        return activation == NORMKIT_SILU ? z * sigmoid : sigmoid;
    }
    if (activation == NORMKIT_GELU) {
        const wide share = erfcl(-z / sqrtl(2)) / 2;
        *derivative = share + z * expl(-z * z / 2) / sqrtl(2 * acosl(-1));
        return z * share;
    }
    *derivative = !activation || positive ? 1 : activation == NORMKIT_RELU ? 0 : NEGATIVE_SLOPE;
    return z * *derivative;
}

static void open_gates(const struct problem *p, const struct inputs *in, struct reference *ref) {
    const normkit_activation activation =
        p->fusions & SIGMOID_GATE ? NORMKIT_SIGMOID : NORMKIT_SILU;
    ref->gate = allocate(in->elements, sizeof(wide));
    ref->gate_slope = allocate(in->elements, sizeof(wide));
    ref->last_gate = allocate(in->elements, sizeof(wide));
    for (int64_t i = 0; i < in->elements; i++) {
        ref->gate[i] =
            p->fusions & GATE ? activate(activation, in->side[i], false, &ref->gate_slope[i]) : 1;
        ref->last_gate[i] = gates_first(p) ? 1 : ref->gate[i];
    }
}

static bool has_floor(const struct problem *p) {
    return p->fusions & L2 && !(p->fusions & EPS_UNDER_ROOT);
}

static void forward(const struct problem *p, const struct inputs *in, wide *terms,
                    struct reference *ref) {
    // The mean is taken out twice, since the first is rounded.
    wide *deviation = ref->normal = allocate(in->elements, sizeof(wide));
    wide *mean = ref->results[MEAN_OUT] = allocate(in->statistics, sizeof(wide));
    for (int64_t i = 0; i < in->elements; i++)
        deviation[i] = in->x[i] * (gates_first(p) ? ref->gate[i] : 1);
    for (int round = 0; round < 2 && p->norm != RMS; round++) {
        wide *step = mean_by_statistic(in, deviation);
        for (int64_t s = 0; s < in->statistics; s++) {
            if (p->options & INFERENCE)
                step[s] = round == 0 ? in->running_mean[s % in->parameters] : 0;
            mean[s] += step[s];
        }
        for (int64_t i = 0; i < in->elements; i++)
            deviation[i] -= step[in->statistic_of[i]];
        free(step);
    }

    for (int64_t i = 0; i < in->elements; i++)
        terms[i] = deviation[i] * deviation[i];
    wide *variance = mean_by_statistic(in, terms);
    wide *rstd = ref->results[RSTD_OUT] = allocate(in->statistics, sizeof(wide));
    ref->condition = allocate(in->statistics, sizeof(wide));
    for (int64_t s = 0; s < in->statistics; s++) {
        const wide count = in->counts[s];
        const wide square = p->options & INFERENCE ? in->running_var[s % in->parameters]
                            : p->fusions & L2      ? variance[s] * count
                                                   : variance[s];
        rstd[s] = 1 / (has_floor(p) ? fmaxl(sqrtl(square), p->eps) : sqrtl(square + p->eps));
        ref->condition[s] = gates_first(p) ? 1 + fabsl(mean[s]) * rstd[s] : 1;
    }
    update_running(p, in, variance, ref);
    free(variance);

    for (int64_t i = 0; i < in->elements; i++)
        ref->normal[i] = in->valid[i] ? deviation[i] * rstd[in->statistic_of[i]] : 0;
}

static wide plain_weight(const struct problem *p, const struct inputs *in, int64_t i) {
    const double weight = in->weight[in->parameter_of[i]];
    return p->fusions & ZERO_CENTRED ? round_to(arithmetic_of(p), 1 + weight) : weight;
}

// Sets y, and `dz` to the gradient of the activation's input.
static void apply(const struct problem *p, const struct inputs *in, const double *actual_y,
                  wide *dz, struct reference *ref) {
    wide **arrays[] = {&ref->results[Y],     &ref->results[SUM_OUT], &ref->rounded,
                       &ref->weight,         &ref->bias_size,        &ref->play,
                       &ref->results[DSIDE], &ref->on_corner};
    for (int i = 0; i < COUNT(arrays); i++)
        *arrays[i] = allocate(in->elements, sizeof(wide));
    const wide tolerance = arithmetic_of(p) == NORMKIT_F64 ? 0x1p-49 : 0x1p-20;
    const bool rounds =
        p->round_to && format_of(p->round_to).bytes < format_of(arithmetic_of(p)).bytes;
    for (int64_t i = 0; i < in->elements; i++) {
        const int64_t m = modulation_of(in, i);
        const wide normal = ref->normal[i],
                   size = fmaxl(fabsl(normal), 1) * ref->condition[in->statistic_of[i]];
        const wide shortcut = p->fusions & SHORTCUT ? in->side[i] : 0, gate = ref->last_gate[i];
        const wide bias = in->bias[in->parameter_of[i]] * (1 + (wide)in->scale[m]);
        ref->results[SUM_OUT][i] = in->x[i];
        ref->rounded[i] = rounds ? round_to(p->round_to, (double)normal) : normal;
        if (rounds)
            ref->play[i] = round_to(p->round_to, (double)(normal + tolerance * size)) -
                           round_to(p->round_to, (double)(normal - tolerance * size));
        ref->weight[i] = plain_weight(p, in, i) * (1 + (wide)in->scale[m]);
        ref->bias_size[i] = fabsl(bias) + fabs(in->shift[m]) + fabsl(shortcut);

        const wide z = ref->rounded[i] * ref->weight[i] + bias + in->shift[m] + shortcut;
        ref->on_corner[i] =
            fabsl(z) <= tolerance * (fabsl(ref->weight[i]) * size + ref->bias_size[i]);
        const bool positive = actual_y && ref->on_corner[i] ? actual_y[i] * gate > 0 : z > 0;
        const wide activated = activate(p->activation, z, positive, &dz[i]);
        ref->results[Y][i] = in->valid[i] ? activated * gate : 0;
        dz[i] *= in->dy[i] * gate;
        ref->results[DSIDE][i] =
            p->fusions & GATE ? in->dy[i] * activated * ref->gate_slope[i] : dz[i];
    }
}

static void sum_gradients(const struct problem *p, const struct inputs *in, const wide *dz,
                          wide *terms, struct reference *ref) {
    int64_t *modulation = allocate(in->elements, sizeof(int64_t));
    for (int64_t i = 0; i < in->elements; i++)
        modulation[i] = modulation_of(in, i);
    for (enum result result = DSCALE; result <= DBIAS; result++) {
        const double *before[] = {in->dscale, in->dshift, in->dweight, in->dbias};
        const int64_t count = result_count(in, result);
        const int64_t elements = result > DSHIFT || p->fusions & (SCALE | SHIFT) ? in->elements : 0;
        for (int64_t i = 0; i < elements; i++) {
            const wide scale = 1 + (wide)in->scale[modulation[i]];
            terms[i] = dz[i] * (result == DSHIFT    ? 1
                                : result == DBIAS   ? scale
                                : result == DWEIGHT ? scale * ref->rounded[i]
                                                    : ref->rounded[i] * plain_weight(p, in, i) +
                                                          in->bias[in->parameter_of[i]]);
        }
        ref->results[result] =
            sum_by(terms, elements, result <= DSHIFT ? modulation : in->parameter_of, count);
        for (int64_t i = 0; i < count; i++)
            ref->results[result][i] += before[result - DSCALE][i];
    }
    free(modulation);
}

static void backward(const struct problem *p, const struct inputs *in, const wide *dz, wide *terms,
                     struct reference *ref) {
    wide *dx = ref->results[DX] = allocate(in->elements, sizeof(wide));
    ref->results[DRESIDUAL] = allocate(in->elements, sizeof(wide));
    for (int64_t i = 0; i < in->elements; i++) {
        dx[i] = dz[i] * ref->weight[i];
        terms[i] = dx[i] * ref->normal[i];
    }
    wide *through_mean = mean_by_statistic(in, dx), *through_rstd = mean_by_statistic(in, terms);
    for (int64_t i = 0; i < in->elements; i++) {
        const int64_t s = in->statistic_of[i];
        const wide rstd = ref->results[RSTD_OUT][s];
        const wide count = p->fusions & L2 ? in->counts[s] : 1;
        if (!(p->options & INFERENCE) && !(has_floor(p) && rstd == 1 / (wide)p->eps))
            dx[i] -=
                (p->norm == RMS ? 0 : through_mean[s]) + ref->normal[i] * through_rstd[s] * count;
        dx[i] = in->valid[i] ? dx[i] * rstd : 0;
        if (gates_first(p)) {
            ref->results[DSIDE][i] = dx[i] * in->x[i] * ref->gate_slope[i];
            dx[i] *= ref->gate[i];
        }
        dx[i] += in->addend[i];
        ref->results[DRESIDUAL][i] = dx[i];
        if (p->fusions & DROPOUT)
            dx[i] = in->kept[i] ? dx[i] / (1 - (wide)DROP_RATE) : 0;
    }
    free(through_mean);
    free(through_rstd);
}

struct reference compute_reference(const struct problem *problem, const struct inputs *inputs,
                                   const double *y) {
    struct reference reference = {0};
    wide *dz = allocate(inputs->elements, sizeof(wide));
    wide *terms = allocate(inputs->elements, sizeof(wide));
    open_gates(problem, inputs, &reference);
    forward(problem, inputs, terms, &reference);
    apply(problem, inputs, y, dz, &reference);
    sum_gradients(problem, inputs, dz, terms, &reference);
    backward(problem, inputs, dz, terms, &reference);
    free(dz);
    free(terms);
    return reference;
}

void free_reference(struct reference *reference) {
    for (int i = 0; i < RESULTS; i++)
        free(reference->results[i]);
    wide *arrays[] = {reference->normal,     reference->rounded,   reference->weight,
                      reference->bias_size,  reference->play,      reference->gate,
                      reference->gate_slope, reference->last_gate, reference->condition,
                      reference->on_corner};
    for (int i = 0; i < COUNT(arrays); i++)
        free(arrays[i]);
}
