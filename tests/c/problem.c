#include "problem.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

struct problem complete(struct problem p) {
    p.fusions |= p.fusions & DROPOUT ? RESIDUAL : 0;
    if (p.quantized) { // both forwards must see the same input, in the same arithmetic
        p.options &= ~(unsigned)IN_PLACE;
        p.out_type = p.type;
    }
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
    if (p.fusions & LENGTHS && !p.length_axis)
        p.length_axis = p.rank - (p.axes == NORMKIT_AXIS(p.rank - 1) ? 2 : 1);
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
                   " fusions 0x%x types %d/%d/%d activation %d group size %" PRId64
                   " mask 0x%x length axis %d quantized %d by %" PRId64,
                   p->axes, p->groups, format_of(p->type).name, format_of(p->out_type).name,
                   format_of(p->parameter_type).name, format_of(p->statistic_type).name, p->layout,
                   p->out_layout, p->dy_layout, p->vector_layout, p->distribution, p->options,
                   p->eps, p->fusions, p->residual_type, p->sum_type, p->round_to, p->activation,
                   p->group_size, p->mask_axes, p->length_axis, p->quantized, p->block_size);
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
    in->number_of = allocate(in->elements, sizeof(int64_t));
    in->blocks = others * (p->block_size ? in->parameters / p->block_size : in->parameters > 0);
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
        in->number_of[i] = other * in->parameters + parameter;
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
        return ldexp(1.2345678 * variation,
                     (int)(statistic * 37 % (top > 1 ? 2 * top - 2 : 1)) - top);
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

int64_t index_along(const struct problem *p, uint32_t axes, int64_t element) {
    int64_t index = 0, below = 1;
    for (int axis = p->rank - 1; axis >= 0; element /= p->shape[axis--])
        if (axis < NORMKIT_MAX_RANK && axes & NORMKIT_AXIS(axis)) {
            index += element % p->shape[axis] * below;
            below *= p->shape[axis];
        }
    return index;
}

// A mask has runs that are short, middling or so long that whole statistics are padding.
static void choose_padding(const struct problem *p, struct inputs *in) {
    in->valid = allocate(in->elements, sizeof(double));
    in->lengths = allocate(p->shape[0], sizeof(double));
    in->counts = allocate(in->statistics, sizeof(double));
    const int64_t size =
        p->fusions & MASK && in->elements ? index_along(p, p->mask_axes, in->elements - 1) + 1 : 0;
    const int64_t runs[] = {2, 20, size / 3 + 1}, run = runs[size ? random_bits() % 3 : 0];
    double *mask = allocate(size, sizeof(double));
    for (int64_t i = 0, valid = size && random_bits() % 3; i < size;
         valid ^= random_bits() % (uint64_t)run == 0)
        mask[i++] = (double)valid;
    for (int64_t sample = 0; p->fusions & LENGTHS && sample < p->shape[0]; sample++) {
        const uint64_t longest = (uint64_t)p->shape[p->length_axis], kind = random_bits() % 8;
        in->lengths[sample] =
            (double)(kind == 7 ? longest : (kind < 2 ? kind : random_bits()) % (longest + 1));
    }
    for (int64_t i = 0; i < in->elements; i++) {
        in->valid[i] = p->fusions & MASK ? mask[index_along(p, p->mask_axes, i)]
                       : p->fusions & LENGTHS
                           ? (double)index_along(p, NORMKIT_AXIS(p->length_axis), i) <
                                 in->lengths[index_along(p, 1, i)]
                           : 1;
        in->counts[in->statistic_of[i]] += in->valid[i];
    }
    free(mask);
}

static uint64_t scramble(uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

// Written again here, so that a change to the generator shows.
static bool is_kept(int64_t number) {
    const uint64_t key =
        scramble(scramble((uint64_t)SEED) + (uint64_t)(number / 1024) * 0x9e3779b97f4a7c15);
    uint32_t z = (uint32_t)((uint64_t)(number % 1024) * 0x9e3779b9 + key);
    z = (z ^ z >> 16) * 0x7feb352d + (uint32_t)(key >> 32);
    z = (z ^ z >> 15) * 0x846ca68b;
    return z > floor(DROP_RATE * UINT32_MAX);
}

// In the arithmetic type, with one rounding.
static double add_residual(const struct problem *p, const struct inputs *in, int64_t i) {
    const double gain = !(p->fusions & DROPOUT) ? 1 : 1 / (1 - DROP_RATE);
    if (!in->kept[i])
        return in->residual[i];
    return arithmetic_of(p) == NORMKIT_F64
               ? fused_f64(in->branch[i], gain, in->residual[i])
               : fused_f32((float)in->branch[i], (float)gain, (float)in->residual[i]);
}

struct inputs make_inputs(const struct problem *p) {
    static const enum distribution mixed[] = {NORMAL, HUGE_VALUES, OFFSET, TINY_VALUES, NORMAL};
    struct inputs in;
    index_elements(p, &in);
    choose_padding(p, &in);
    in.kept = allocate(in.elements, sizeof(double));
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
        in.kept[i] = !(p->fusions & DROPOUT) || is_kept(in.number_of[i]);
        if (p->fusions & RESIDUAL) {
            in.branch[i] = round_to(p->type, in.x[i] / 2);
            in.residual[i] =
                round_to(p->residual_type, draw(p, distribution, s, seen[s], count) / 2);
            in.x[i] = round_to(p->sum_type, add_residual(p, &in, i));
        }
        seen[s]++;
    }
    free(seen);

    const double huge = ldexp(1, -6 - format_of(p->out_type).least_exponent);
    const bool huge_dy = p->options & HUGE_DY;
    in.dy = random_array(in.elements, p->out_type, huge_dy ? huge : 0, huge_dy ? huge / 4 : 1);
    for (int64_t i = 0; i < in.elements; i++)
        in.dy[i] = in.valid[i] ? in.dy[i] : 0;
    in.y_scales = allocate(in.blocks, sizeof(double));
    for (int64_t i = 0; p->quantized && i < in.blocks; i++) // some values saturate
        in.y_scales[i] = (float)((double)(2 + i % 3) / largest_code(p->quantized));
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
    void *arrays[] = {in->parameter_of, in->statistic_of, in->x,           in->dy,
                      in->addend,       in->weight,       in->bias,        in->dweight,
                      in->dbias,        in->running_mean, in->running_var, in->branch,
                      in->residual,     in->scale,        in->shift,       in->dscale,
                      in->dshift,       in->side,         in->number_of,   in->valid,
                      in->lengths,      in->counts,       in->kept,        in->y_scales};
    for (int i = 0; i < COUNT(arrays); i++)
        free(arrays[i]);
}
