#include "reference.h"

#include <stdlib.h>

// Sums `terms` by `group_of` and divides. Compensated, so that long sums keep the extra digits.
static wide *sum_by(const wide *terms, int64_t count, const int64_t *group_of, int64_t groups,
                    wide divisor) {
    wide *sums = allocate(groups, sizeof(wide)), *lost = allocate(groups, sizeof(wide));
    for (int64_t i = 0; i < count; i++) {
        const int64_t group = group_of[i];
        const wide term = terms[i] + lost[group], sum = sums[group] + term;
        lost[group] = term - (sum - sums[group]);
        sums[group] = sum;
    }
    for (int64_t group = 0; group < groups; group++)
        sums[group] /= divisor;
    free(lost);
    return sums;
}

static wide *mean_by_statistic(const struct inputs *in, const wide *terms) {
    return sum_by(terms, in->elements, in->statistic_of, in->statistics,
                  in->elements > 0 ? (wide)in->elements / (wide)in->statistics : 1);
}

static void update_running(const struct problem *p, const struct inputs *in, const wide *variance,
                           struct reference *ref) {
    wide *mean = ref->results[RUNNING_MEAN] = allocate(in->parameters, sizeof(wide));
    wide *var = ref->results[RUNNING_VAR] = allocate(in->parameters, sizeof(wide));
    const bool updates = p->options & RUNNING && !(p->options & INFERENCE) && in->elements > 0;
    for (int64_t c = 0; c < in->parameters; c++) {
        mean[c] = in->running_mean[c] * (wide)(updates ? 1 - MOMENTUM : 1);
        var[c] = in->running_var[c] * (wide)(updates ? 1 - MOMENTUM : 1);
    }
    for (int64_t s = 0; updates && s < in->statistics; s++) {
        const wide count = (wide)in->elements / (wide)in->statistics;
        const wide weight = MOMENTUM * (wide)in->parameters / (wide)in->statistics;
        mean[s % in->parameters] += weight * ref->results[MEAN_OUT][s];
        var[s % in->parameters] +=
            weight * variance[s] * (p->options & BIASED_RUNNING ? 1 : count / (count - 1));
    }
}

static void forward(const struct problem *p, const struct inputs *in, wide *terms,
                    struct reference *ref) {
    // The mean is taken out twice, since the first is rounded.
    wide *deviation = ref->normal = allocate(in->elements, sizeof(wide));
    wide *mean = ref->results[MEAN_OUT] = allocate(in->statistics, sizeof(wide));
    for (int64_t i = 0; i < in->elements; i++)
        deviation[i] = in->x[i];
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
    for (int64_t s = 0; s < in->statistics; s++)
        rstd[s] =
            1 / sqrtl((p->options & INFERENCE ? in->running_var[s % in->parameters] : variance[s]) +
                      p->eps);
    update_running(p, in, variance, ref);
    free(variance);

    wide *y = ref->results[Y] = allocate(in->elements, sizeof(wide));
    for (int64_t i = 0; i < in->elements; i++) {
        ref->normal[i] = deviation[i] * rstd[in->statistic_of[i]];
        y[i] = ref->normal[i] * in->weight[in->parameter_of[i]] + in->bias[in->parameter_of[i]];
    }
}

static void backward(const struct problem *p, const struct inputs *in, wide *terms,
                     struct reference *ref) {
    for (int64_t i = 0; i < in->elements; i++)
        terms[i] = in->dy[i];
    ref->results[DBIAS] = sum_by(terms, in->elements, in->parameter_of, in->parameters, 1);
    for (int64_t i = 0; i < in->elements; i++)
        terms[i] *= ref->normal[i];
    ref->results[DWEIGHT] = sum_by(terms, in->elements, in->parameter_of, in->parameters, 1);
    for (int64_t c = 0; c < in->parameters; c++) {
        ref->results[DWEIGHT][c] += in->dweight[c];
        ref->results[DBIAS][c] += in->dbias[c];
    }

    wide *dx = ref->results[DX] = allocate(in->elements, sizeof(wide));
    for (int64_t i = 0; i < in->elements; i++) {
        dx[i] = (wide)in->dy[i] * in->weight[in->parameter_of[i]];
        terms[i] = dx[i] * ref->normal[i];
    }
    wide *through_mean = mean_by_statistic(in, dx), *through_rstd = mean_by_statistic(in, terms);
    for (int64_t i = 0; i < in->elements; i++) {
        const int64_t s = in->statistic_of[i];
        if (!(p->options & INFERENCE))
            dx[i] -= (p->norm == RMS ? 0 : through_mean[s]) + ref->normal[i] * through_rstd[s];
        dx[i] = dx[i] * ref->results[RSTD_OUT][s] + in->addend[i];
    }
    free(through_mean);
    free(through_rstd);
}

struct reference compute_reference(const struct problem *problem, const struct inputs *inputs) {
    struct reference reference;
    wide *terms = allocate(inputs->elements, sizeof(wide));
    forward(problem, inputs, terms, &reference);
    backward(problem, inputs, terms, &reference);
    free(terms);
    return reference;
}

void free_reference(struct reference *reference) {
    for (int i = 0; i < RESULTS; i++)
        free(reference->results[i]);
    free(reference->normal);
}
