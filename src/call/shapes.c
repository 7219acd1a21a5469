#include "shapes.h"

#include <inttypes.h>

normkit_status normkit_refuse_type(const char *name, const char *wanted) {
    return REFUSE("%s has the wrong dtype: it must be %s", name, wanted);
}

static bool has_same_shape(const normkit_tensor *a, const normkit_tensor *b) {
    bool same = a->rank == b->rank;
    for (int axis = 0; same && axis < a->rank; axis++)
        same = a->shape[axis] == b->shape[axis];
    return same;
}

// Axes of extent 1 are ignored, as are those before `first`. A flat tensor fits if its length does.
static bool fits_shape(const normkit_tensor *tensor, int first, const struct shape *shape) {
    int64_t count = 1;
    int axis = first;
    bool same = true;
    for (int i = 0; i < shape->rank; i++) {
        if (shape->extents[i] == 1)
            continue;
        count *= shape->extents[i];
        while (axis < tensor->rank && tensor->shape[axis] == 1)
            axis++;
        same = same && axis < tensor->rank && tensor->shape[axis++] == shape->extents[i];
    }
    return (same || tensor->rank == 1) && count_along(tensor, UINT32_MAX << first) == count;
}

static normkit_status check_vector(const struct reference *ref, const char *name,
                                   const normkit_tensor *tensor, const struct shape *shape) {
    if (fits_shape(tensor, 0, shape))
        return NORMKIT_OK;
    return REFUSE("%s has shape %s, but %s of shape %s needs %s", name, SHAPE_TEXT(tensor),
                  ref->name, SHAPE_TEXT(ref->x),
                  normkit_shape_text(shape->rank, shape->extents).text);
}

// A lone sample needs no axis.
static bool has_sample_axis(const struct reference *ref, const normkit_tensor *tensor) {
    return tensor->rank > 0 && tensor->shape[0] == ref->x->shape[0];
}

static normkit_status check_sample_vectors(const struct reference *ref, const char *name,
                                           const normkit_tensor *tensor) {
    const int64_t samples = ref->x->shape[0];
    const bool has_axis = has_sample_axis(ref, tensor);
    if (!(ref->line_axes & NORMKIT_AXIS(0)))
        return REFUSE("%s is given, but axis 0, which must hold the samples, is normalized", name);
    if ((has_axis || samples == 1) && fits_shape(tensor, has_axis, &ref->parameters))
        return NORMKIT_OK;
    return REFUSE("%s has shape %s, but %s of shape %s needs %" PRId64 " samples of %s", name,
                  SHAPE_TEXT(tensor), ref->name, SHAPE_TEXT(ref->x), samples,
                  normkit_shape_text(ref->parameters.rank, ref->parameters.extents).text);
}

static normkit_status describe_table(enum operand operand, const normkit_tensor *tensor,
                                     int64_t channels, struct geometry *g) {
    const struct operand_rule *rule = &operand_rules[operand];
    const int parts = rule->shape == MOMENT_TABLES;
    const int rows = rule->shape == SUM_TABLE ? TOTALS : MOMENT_ROWS;
    TRY(normkit_make_layout(rule->name, tensor, parts ? 3 : 1, &g->layouts[operand]));
    if (tensor->dtype != NORMKIT_F64)
        return REFUSE("%s must be f64", rule->name);
    if (tensor->rank != 2 + parts || tensor->shape[parts] != rows ||
        tensor->shape[parts + 1] != channels)
        return REFUSE("%s has shape %s, but needs (%s%d, %" PRId64 ")", rule->name,
                      SHAPE_TEXT(tensor), parts ? "parts, " : "", rows, channels);
    return NORMKIT_OK;
}

static normkit_status describe_mask(const struct reference *ref, const normkit_tensor *mask,
                                    struct layout *layout) {
    TRY(normkit_make_layout("mask", mask, 0, layout));
    if (mask->dtype != NORMKIT_BOOL)
        return normkit_refuse_type("mask", "bool");
    normkit_tensor broadcast = *ref->x;
    broadcast.dtype = NORMKIT_BOOL;
    bool fits = mask->rank <= broadcast.rank;
    for (int axis = broadcast.rank - 1, own = mask->rank - 1; axis >= 0; axis--, own--) {
        const bool repeats = own < 0 || mask->shape[own] == 1;
        fits &= repeats || mask->shape[own] == broadcast.shape[axis];
        broadcast.strides[axis] = repeats ? 0 : mask->strides[own];
    }
    if (!fits)
        return REFUSE("mask has shape %s, which does not broadcast to %s's %s", SHAPE_TEXT(mask),
                      ref->name, SHAPE_TEXT(ref->x));
    return normkit_make_layout("mask", &broadcast, ref->line_axes, layout);
}

static normkit_status describe_scales(const struct reference *ref, const normkit_tensor *scales,
                                      struct geometry *g) {
    struct layout *layout = &g->layouts[OP_Y_SCALES];
    struct shape blocks;
    select_shape(ref->x, ref->line_axes, &blocks);
    const int64_t per_row = g->positions / most(g->block_size, 1);
    blocks.extents[blocks.rank++] = per_row;
    TRY(normkit_make_layout("y_scales", scales, 0, layout));
    if (writes(g, OP_Y_SCALES) || count_along(scales, UINT32_MAX) != 1)
        return check_vector(ref, "y_scales", scales, &blocks);
    layout->at[0] = (struct axis){most(g->lines * per_row, 1), 0};
    return NORMKIT_OK;
}

static normkit_status describe_integers(const struct reference *ref, enum operand operand,
                                        const normkit_tensor *tensor, struct layout *layout) {
    const char *name = operand_rules[operand].name;
    const bool is_seed = operand == OP_SEED;
    TRY(normkit_make_layout(name, tensor, 0, layout));
    if (tensor->dtype != NORMKIT_I64 && (is_seed || tensor->dtype != NORMKIT_I32))
        return normkit_refuse_type(name, is_seed ? "i64" : "i32 or i64");
    return check_vector(ref, name, tensor, &(struct shape){1, {is_seed ? 1 : ref->x->shape[0]}});
}

static normkit_status describe_reals(const struct reference *ref, enum operand operand,
                                     const normkit_tensor *tensor, struct geometry *g) {
    const char *name = operand_rules[operand].name;
    struct layout *layout = &g->layouts[operand];
    switch (operand_rules[operand].shape) {
    case LIKE_X:
        TRY(normkit_make_layout(name, tensor, ref->line_axes, layout));
        if (tensor->dtype == NORMKIT_F64)
            g->arithmetic = NORMKIT_F64;
        return has_same_shape(tensor, ref->x)
                   ? NORMKIT_OK
                   : REFUSE("%s has shape %s, but %s has shape %s", name, SHAPE_TEXT(tensor),
                            ref->name, SHAPE_TEXT(ref->x));
    case PER_PARAMETER:
        TRY(normkit_make_layout(name, tensor, 0, layout));
        return check_vector(ref, name, tensor, &ref->parameters);
    case PER_STATISTIC:
        TRY(normkit_make_layout(name, tensor, 0, layout));
        return check_vector(ref, name, tensor, &ref->statistics);
    case PER_SAMPLE_PARAMETER:
        TRY(normkit_make_layout(name, tensor, has_sample_axis(ref, tensor), layout));
        g->modulated = g->by_position;
        g->samples = ref->x->shape[0];
        g->sample_lines = g->modulated ? g->lines / most(g->samples, 1) : g->lines;
        return check_sample_vectors(ref, name, tensor);
    case PER_BLOCK:
        return describe_scales(ref, tensor, g);
    default:
        return describe_table(operand, tensor, g->parameters, g);
    }
}

static normkit_status describe_operand(const struct reference *ref, enum operand operand,
                                       const normkit_tensor *tensor, struct geometry *g) {
    const enum shape_rule rule = operand_rules[operand].shape;
    if (rule == BROADCAST)
        return describe_mask(ref, tensor, &g->layouts[operand]);
    if (rule == PER_SAMPLE || rule == SINGLE)
        return describe_integers(ref, operand, tensor, &g->layouts[operand]);
    TRY(describe_reals(ref, operand, tensor, g));
    return operand == OP_Y && g->block_size ? NORMKIT_OK
                                            : check_real(operand_rules[operand].name, tensor);
}

static normkit_status check_output(enum operand operand, const normkit_tensor *tensor,
                                   const struct geometry *g) {
    const struct layout *layout = &g->layouts[operand];
    return !writes(g, operand) || layout->begin == layout->end
               ? NORMKIT_OK
               : normkit_check_distinct(operand_rules[operand].name, tensor);
}

normkit_status normkit_describe_operands(const struct request *r, const struct reference *ref,
                                         struct geometry *g) {
    FOR_EACH_OPERAND (operand, r->operands & ~BIT(r->input)) {
        TRY(describe_operand(ref, operand, view_of(r, operand), g));
        TRY(check_output(operand, view_of(r, operand), g));
    }
    return NORMKIT_OK;
}

normkit_status normkit_find_merge_geometry(const normkit_tensor *parts,
                                           const normkit_tensor *moments, struct geometry *g) {
    const bool has_axes = parts->rank > 0 && parts->rank <= NORMKIT_MAX_RANK;
    *g = (struct geometry){.operands = BIT(OP_PARTS) | BIT(OP_MOMENTS),
                           .written = BIT(OP_MOMENTS),
                           .arithmetic = NORMKIT_F64,
                           .parameters = has_axes ? parts->shape[parts->rank - 1] : 0};
    TRY(describe_table(OP_PARTS, parts, g->parameters, g));
    TRY(describe_table(OP_MOMENTS, moments, g->parameters, g));
    return check_output(OP_MOMENTS, moments, g);
}
