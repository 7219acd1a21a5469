#include "problem.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

struct problem complete(struct problem p) {
    p.type = p.type ? p.type : NORMKIT_F32;
    p.out_type = p.out_type && !(p.options & IN_PLACE) ? p.out_type : p.type;
    p.residual_type = p.residual_type && p.fusions & RESIDUAL ? p.residual_type : p.type;
    if (!p.sum_type || !(p.fusions & RESIDUAL) || p.options & IN_PLACE)
        p.sum_type = p.residual_type;
    if (p.fusions & NO_SUM && p.fusions & RESIDUAL)
        p.sum_type = p.type == p.residual_type                                 ? p.type
                     : p.type == NORMKIT_F64 || p.residual_type == NORMKIT_F64 ? NORMKIT_F64
                                                                               : NORMKIT_F32;
    p.parameter_type = p.parameter_type ? p.parameter_type : p.type;
    p.statistic_type =
        p.statistic_type == NORMKIT_F64 || has_epilogue(&p) ? NORMKIT_F64 : arithmetic_of(&p);
    p.out_layout = p.out_layout && !(p.options & IN_PLACE) ? p.out_layout : p.layout;
    p.dy_layout = p.dy_layout ? p.dy_layout : p.layout;
    p.axes = p.axes ? p.axes : NORMKIT_AXIS(p.norm <= RMS ? p.rank - 1 : 1);
    p.eps = p.eps == ZERO_EPS ? 0 : p.eps == 0 ? 1e-5 : p.eps;
    if (p.options & INFERENCE || p.fusions & IN_PARTS)
        p.options |= NO_SAVED_STATISTICS;
    // A gated value must fit. And no bound says how a rounding moves an activation's slope.
    if (p.fusions & GATE && (p.distribution == LARGEST || p.distribution == SUBNORMAL))
        p.distribution = HUGE_VALUES;
    p.round_to = p.activation ? 0 : p.round_to;
    if (p.fusions & FROM_OUTPUT)
        p.options &= ~(unsigned)NO_SAVED_STATISTICS;
    return p;
}

const char *describe(const struct problem *p) {
    static const char *const names[] = {"layer", "rms", "group", "instance", "batch"};
    static char text[400];
    int length = snprintf(text, sizeof text, "%s norm", names[p->norm]);
    for (int axis = 0; axis < p->rank; axis++)
        length += snprintf(text + length, 24, "%c%" PRId64, axis ? 'x' : ' ', p->shape[axis]);
    (void)snprintf(text + length, sizeof text - (size_t)length,
                   " axes 0x%x groups %" PRId64
                   " types %s/%s/%s/%s layouts %d/%d/%d/%d distribution %d options 0x%x eps %g"
                   " fusions 0x%x types %d/%d/%d activation %d group size %" PRId64,
                   p->axes, p->groups, format_of(p->type).name, format_of(p->out_type).name,
                   format_of(p->parameter_type).name, format_of(p->statistic_type).name, p->layout,
                   p->out_layout, p->dy_layout, p->vector_layout, p->distribution, p->options,
                   p->eps, p->fusions, p->residual_type, p->sum_type, p->round_to, p->activation,
                   p->group_size);
    return text;
}

static void index_elements(const struct problem *p, struct inputs *in) {
    int64_t others = 1;
    in->parameters = 1;
    for (int axis = 0; axis < p->rank; axis++)
        *(p->axes & NORMKIT_AXIS(axis) ? &in->parameters : &others) *= p->shape[axis];
    const int64_t groups = p->norm == GROUP ? p->groups : in->parameters;
    in->elements = in->parameters * others;
    const int64_t runs = p->group_size ? in->parameters / p->group_size : 1;
    in->statistics = p->norm <= RMS     ? others * runs
                     : p->norm == BATCH ? groups
                                        : p->shape[0] * groups;
    in->modulations = in->parameters * (p->fusions & (SCALE | SHIFT) ? p->shape[0] : 1);
    in->parameter_of = allocate(in->elements, sizeof(int64_t));
    in->statistic_of = allocate(in->elements, sizeof(int64_t));

    for (int64_t i = 0; i < in->elements; i++) {
        int64_t parameter = 0, other = 0, below = in->elements;
        for (int axis = 0; axis < p->rank; axis++) {
            int64_t *index = p->axes & NORMKIT_AXIS(axis) ? &parameter : &other;
            below /= p->shape[axis];
            *index = *index * p->shape[axis] + i / below % p->shape[axis];
        }
        const int64_t sample = p->norm == BATCH ? 0 : i / (in->elements / p->shape[0]);
        in->parameter_of[i] = parameter;
        in->statistic_of[i] = p->norm <= RMS
                                  ? other * runs + parameter / (in->parameters / runs)
                                  : sample * groups + parameter / (in->parameters / groups);
    }
}

// `seen` of the statistic's `count` values came before this one.
static double draw(const struct problem *p, enum distribution distribution, int64_t statistic,
                   int64_t seen, int64_t count) {
    const struct format format = format_of(p->type);
    const int top = 1 - format.least_exponent;
    const double normal = random_normal(), variation = 1 + (double)(statistic % 97) / 97;
    switch (distribution) {
    case RECTIFIED:
        return fmax(normal, 0);
    case PIXELS:
        return (double)random_below(256);
    case OFFSET:
        return ldexp(variation, format.precision - 5) + normal;
    case DRIFTING:
        return 100 * (double)seen / (double)count + normal;
    case CONSTANT:
        return ldexp(1.2345678 * variation, (int)(statistic * 37 % (2 * top - 2)) - top);
    case TWO_VALUED:
        return (seen / (1 + statistic % 3 * 31)) % 2 ? 0.7 * variation : -0.3;
    case OUTLIER:
        return seen == statistic % count
                   ? 1
                   : ldexp(variation, -(p->type == NORMKIT_F64 ? 27 : 13) - (int)(statistic % 3));
    case LOG_NORMAL:
        return ldexp(1 + fabs(random_normal()), (int)(2.5 * normal));
    case HUGE_VALUES:
        return ldexp(normal + (double)(statistic % 2 * 100), top * 9 / 16 - 1);
    case LARGEST:
        return ldexp(normal / 4.3 * 1.9, top);
    case TINY_VALUES:
        return ldexp(normal + (double)(statistic % 2 * 100), -top * 5 / 8);
    case SUBNORMAL:
        return rint(normal * 20) * spacing_at(p->type, 0);
    default:
        return normal;
    }
}

static double *random_array(int64_t count, normkit_dtype type, double mean, double deviation) {
    double *values = allocate(count, sizeof(double));
    for (int64_t i = 0; i < count; i++)
        values[i] = round_to(type, mean + deviation * random_normal());
    return values;
}

struct inputs make_inputs(const struct problem *p) {
    static const enum distribution mixed[] = {NORMAL, HUGE_VALUES, OFFSET, TINY_VALUES, NORMAL};
    struct inputs in;
    index_elements(p, &in);
    in.x = allocate(in.elements, sizeof(double));
    in.branch = allocate(in.elements, sizeof(double));
    in.residual = allocate(in.elements, sizeof(double));
    int64_t *seen = allocate(in.statistics, sizeof(int64_t));
    for (int64_t i = 0; i < in.elements; i++) {
        const int64_t s = in.statistic_of[i];
        const enum distribution distribution =
            p->distribution == MIXED_SCALES ? mixed[s % COUNT(mixed)] : p->distribution;
        const int64_t count = in.elements / in.statistics;
        in.x[i] = round_to(p->type, draw(p, distribution, s, seen[s], count));
        if (p->fusions & RESIDUAL) {
            in.branch[i] = round_to(p->type, in.x[i] / 2);
            in.residual[i] =
                round_to(p->residual_type, draw(p, distribution, s, seen[s], count) / 2);
            in.x[i] =
                round_to(p->sum_type, round_to(arithmetic_of(p), in.branch[i] + in.residual[i]));
        }
        seen[s]++;
    }
    free(seen);

    const double huge = ldexp(1, -6 - format_of(p->out_type).least_exponent);
    const bool huge_dy = p->options & HUGE_DY;
    in.dy = random_array(in.elements, p->out_type, huge_dy ? huge : 0, huge_dy ? huge / 4 : 1);
    in.addend = random_array(in.elements, p->type, 0, p->options & WITH_ADDEND ? 1 : 0);
    in.side = p->fusions & (GATE | SHORTCUT) ? random_array(in.elements, p->out_type, 0, 1.5)
                                             : allocate(in.elements, sizeof(double));

    // Parameters are rounded to the arithmetic type, so they are drawn no wider than it.
    const struct problem backward = as_backward_sees(*p);
    const normkit_dtype type =
        p->parameter_type == NORMKIT_F64 ? arithmetic_of(&backward) : p->parameter_type;
    const double spread = p->fusions & FROM_OUTPUT ? 0.125 : 1; // there, no weight may be near 0
    in.weight = random_array(in.parameters, type, p->fusions & ZERO_CENTRED ? 0 : 1,
                             p->options & NO_WEIGHT ? 0 : spread);
    in.bias = random_array(in.parameters, type, 0, p->options & NO_BIAS ? 0 : 1);
    in.dweight = random_array(in.parameters, type, 0, p->options & ACCUMULATE ? 1 : 0);
    in.dbias = random_array(in.parameters, type, 0, p->options & ACCUMULATE ? 1 : 0);
    in.running_mean = random_array(in.parameters, p->statistic_type, 0.5, 1);
    in.running_var = random_array(in.parameters, p->statistic_type, 2, 0.4);
    in.scale = random_array(in.modulations, type, 0, p->fusions & SCALE ? spread : 0);
    in.shift = random_array(in.modulations, type, 0, p->fusions & SHIFT ? 1 : 0);
    in.dscale = random_array(in.modulations, type, 0, p->options & ACCUMULATE ? 1 : 0);
    in.dshift = random_array(in.modulations, type, 0, p->options & ACCUMULATE ? 1 : 0);
    return in;
}

void free_inputs(struct inputs *in) {
    void *arrays[] = {in->parameter_of, in->statistic_of, in->x,        in->dy,    in->addend,
                      in->weight,       in->bias,         in->dweight,  in->dbias, in->running_mean,
                      in->running_var,  in->branch,       in->residual, in->scale, in->shift,
                      in->dscale,       in->dshift,       in->side};
    for (int i = 0; i < COUNT(arrays); i++)
        free(arrays[i]);
}
