// Sees x as lines and positions, and checks every other operand's shape against it.
#include <inttypes.h>
#include <stdlib.h>

#include "error.h"
#include "request.h"

struct shape {
    int rank;
    int64_t extents[NORMKIT_MAX_RANK];
};

// What the other operands are checked against.
struct reference {
    const normkit_tensor *x;
    const char *name;
    uint32_t line_axes; // the rest are positions
    struct shape parameters, statistics;
};

#define SHAPE_TEXT(tensor) normkit_shape_text((tensor)->rank, (tensor)->shape).text

static uint32_t all_axes(const normkit_tensor *tensor) { return NORMKIT_AXIS(tensor->rank) - 1; }

static int64_t count_along(const normkit_tensor *tensor, uint32_t axes) {
    int64_t count = 1;
    for (axes &= all_axes(tensor); axes; axes &= axes - 1)
        count *= tensor->shape[lowest_bit(axes)];
    return count;
}

static void select_shape(const normkit_tensor *tensor, uint32_t axes, struct shape *shape) {
    for (shape->rank = 0; axes; axes &= axes - 1)
        shape->extents[shape->rank++] = tensor->shape[lowest_bit(axes)];
}

// The distance between neighbours along the last of `axes` that has any.
static int64_t last_stride(const normkit_tensor *x, uint32_t axes) {
    for (; axes; axes &= ~NORMKIT_AXIS(highest_bit(axes)))
        if (x->shape[highest_bit(axes)] > 1)
            return llabs(x->strides[highest_bit(axes)]);
    return INT64_MAX;
}

static COLD normkit_status refuse_type(const char *name, const char *wanted) {
    return REFUSE("%s has the wrong dtype: it must be %s", name, wanted);
}

static normkit_status check_real(const char *name, const normkit_tensor *tensor) {
    return tensor->dtype <= NORMKIT_F64 ? NORMKIT_OK : refuse_type(name, "f32, f16, bf16 or f64");
}

// ---- x ----

static uint32_t default_axes(const struct request *r, const normkit_tensor *x) {
    const bool has_last = r->norm <= NORMKIT_RMS_NORM && x->rank > 0 && x->rank <= NORMKIT_MAX_RANK;
    return r->axes ? r->axes : NORMKIT_AXIS(has_last ? x->rank - 1 : 1);
}

static normkit_status see_features(struct reference *ref, uint32_t normalized, struct geometry *g) {
    const normkit_tensor *x = ref->x;
    if (x->rank == 0)
        return REFUSE("x has no axis to normalize: its rank is 0");
    select_shape(x, normalized, &ref->parameters);
    select_shape(x, ref->line_axes, &ref->statistics);

    // Leading axes never decide the walk, so that a sample has the same bits in any batch.
    const uint32_t inner_lines = ref->line_axes & ~(normalized ^ (normalized - 1));
    g->walk =
        inner_lines && last_stride(x, inner_lines) < last_stride(x, normalized) ? COLUMNS : ROWS;
    g->members = 1;
    g->parameters = g->position_run = g->positions;
    g->statistics = g->lines;
    g->line_run = g->walk == COLUMNS ? count_along(x, inner_lines) : g->lines;
    return NORMKIT_OK;
}

// Only the statistics' shape changes for now. The layouts follow when all have been checked.
static normkit_status see_groups(struct reference *ref, int64_t size, struct geometry *g) {
    const int64_t last = ref->parameters.extents[ref->parameters.rank - 1];
    if (size < 1 || (last % size != 0 && size != g->positions))
        return REFUSE("group_size is %" PRId64 ", but must be a positive divisor of the last "
                      "normalized axis, whose extent is %" PRId64,
                      size, last);
    g->groups = g->positions / size;
    ref->statistics.extents[ref->statistics.rank++] = g->groups;
    return NORMKIT_OK;
}

static void split_groups(struct geometry *g, int64_t size) {
    g->position_run = g->positions = size;
    g->line_run = g->statistics = g->lines *= g->groups;
    g->sample_lines *= g->groups;
    g->walk = ROWS;
    FOR_EACH_OPERAND (operand, is_empty(g) ? 0 : g->operands & (operands_like_x() | BIT(OP_MASK)))
        normkit_move_outwards(&g->layouts[operand], size);
}

static normkit_status see_channels(const struct request *r, struct reference *ref, uint32_t channel,
                                   struct geometry *g) {
    const normkit_tensor *x = ref->x;
    const bool batch = r->norm == NORMKIT_BATCH_NORM;
    if (x->rank < 2)
        return REFUSE("x needs a sample axis and a channel axis, but its shape is %s",
                      SHAPE_TEXT(x));
    if (channel & (channel - 1))
        return REFUSE("axes must name one channel axis, but names %d", count_bits(channel));
    if (channel == NORMKIT_AXIS(0) && !batch)
        return REFUSE("the channel axis cannot be axis 0, which holds the samples");
    const int64_t channels = count_along(x, channel);
    const int64_t groups = r->norm == NORMKIT_GROUP_NORM ? r->groups : channels;
    if (r->norm == NORMKIT_GROUP_NORM &&
        (groups < 1 || channels % groups != 0 ||
         (channels == 0 && groups > INT64_MAX / most(x->shape[0], 1))))
        return REFUSE("groups is %" PRId64 ", but must be a positive divisor of x's %" PRId64
                      " channels",
                      groups, channels);
    ref->parameters = (struct shape){1, {channels}};
    ref->statistics = batch ? ref->parameters : (struct shape){2, {x->shape[0], groups}};

    const uint32_t positions = all_axes(x) & ~ref->line_axes;
    const int64_t pixels = count_along(x, positions & ~NORMKIT_AXIS(0));
    g->walk = last_stride(x, channel) < last_stride(x, positions) ? COLUMNS : ROWS;
    g->members = channels > groups ? channels / groups : 1;
    g->parameters = g->line_run = channels;
    g->statistics = batch ? channels : x->shape[0] * groups;
    g->position_run = g->walk == ROWS && channels > 1 && pixels > 1 ? pixels : g->positions;
    return NORMKIT_OK;
}

static normkit_status see_x(const struct request *r, struct reference *ref, struct geometry *g) {
    const normkit_tensor *x = ref->x = view_of(r, r->input);
    const uint32_t axes = default_axes(r, x);
    ref->name = operand_rules[r->input].name;
    g->by_position = r->norm <= NORMKIT_RMS_NORM;
    ref->line_axes = g->by_position                  ? ~axes
                     : r->norm == NORMKIT_BATCH_NORM ? axes
                                                     : axes | NORMKIT_AXIS(0);
    TRY(normkit_make_layout(ref->name, x, ref->line_axes, &g->layouts[r->input]));
    TRY(check_real(ref->name, x));
    if (r->axes & ~all_axes(x))
        return REFUSE("axes names axis %d, but x has rank %d", highest_bit(r->axes), x->rank);
    ref->line_axes &= all_axes(x);
    g->lines = count_along(x, ref->line_axes);
    g->positions = count_along(x, ~ref->line_axes);
    return g->by_position ? see_features(ref, axes, g) : see_channels(r, ref, axes, g);
}

// ---- The other operands ----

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
        return refuse_type("mask", "bool");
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

static normkit_status see_lengths(const struct reference *ref, int64_t axis, struct geometry *g) {
    const uint32_t pixel_axes = all_axes(ref->x) & ~ref->line_axes & ~NORMKIT_AXIS(0);
    if (!pixel_axes || ref->line_axes == NORMKIT_AXIS(0))
        return REFUSE("lengths needs axes of samples, channels and more, but x has shape %s",
                      SHAPE_TEXT(ref->x));
    axis = axis ? axis : highest_bit(pixel_axes);
    if (axis < 0 || axis >= ref->x->rank || !(pixel_axes >> axis & 1))
        return REFUSE(
            "length_axis is %" PRId64 ", but must be an axis of x other than the channels'", axis);
    g->pixels = count_along(ref->x, pixel_axes);
    g->length_step = count_along(ref->x, pixel_axes & ~(NORMKIT_AXIS(axis + 1) - 1));
    g->longest = ref->x->shape[axis];
    return NORMKIT_OK;
}

static normkit_status see_blocks(int64_t size, struct geometry *g) {
    if (size < 0 || (size > 0 && g->positions % size != 0))
        return REFUSE("block_size is %" PRId64
                      ", but must be a positive divisor of a row's %" PRId64 " features",
                      size, g->positions);
    g->block_size = size ? size : most(g->positions, 1);
    return NORMKIT_OK;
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
        return refuse_type(name, is_seed ? "i64" : "i32 or i64");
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

// ---- The statistics ----

static enum source find_source(const struct request *r, const struct geometry *g) {
    if (r->flags & NORMKIT_INFERENCE)
        return RUNNING;
    if (has(g, OP_MOMENTS) && !writes(g, OP_MOMENTS))
        return SHARED;
    const bool saved = has(g, OP_RSTD) && (has(g, OP_MEAN) || !g->centred || from_output(g));
    return g->backward && saved && (!g->has_epilogue || works_from_saved(g)) ? SAVED : MEASURED;
}

// These operands are required only if they would have elements.
static normkit_status check_source(const struct reference *ref, const struct geometry *g) {
    if (g->source == RUNNING && g->parameters > 0 &&
        !(has(g, OP_RUNNING_MEAN) && has(g, OP_RUNNING_VAR)))
        return REFUSE("%s is required in inference",
                      has(g, OP_RUNNING_MEAN) ? "running_var" : "running_mean");
    if (g->backward && g->source == SHARED && !has(g, OP_GRADIENT_SUMS))
        return REFUSE("gradient_sums is required with moments");
    if (has(g, OP_GRADIENT_SUMS) && g->source != SHARED && g->parameters > 0)
        return REFUSE("moments is required with gradient_sums");
    if (from_output(g) && !has(g, OP_RSTD) && g->statistics > 0)
        return REFUSE("rstd is required when y takes the place of x");
    if (writes(g, OP_RUNNING_VAR) && g->source == MEASURED && g->unbiased && g->positions == 1 &&
        g->lines > 0)
        return REFUSE("running_var needs more than one value for each statistic, to be unbiased, "
                      "but x has shape %s",
                      SHAPE_TEXT(ref->x));
    return NORMKIT_OK;
}

// ---- A call ----

static void copy_options(const struct request *r, struct geometry *g) {
    g->operands = r->operands;
    g->written = r->written;
    g->input = r->input;
    g->output = r->backward ? OP_DX : OP_Y;
    g->backward = r->backward;
    g->centred = r->norm != NORMKIT_RMS_NORM;
    g->is_l2 = r->flags & (NORMKIT_L2 | NORMKIT_L2_EPS_UNDER_ROOT);
    g->floor = r->flags & NORMKIT_L2 ? r->eps : 0;
    g->eps = r->flags & NORMKIT_L2 ? 0 : r->eps;
    g->momentum = r->momentum;
    g->dropout = r->dropout;
    g->block_size = 0;
    g->negative_slope = r->negative_slope;
    g->accumulates = r->flags & NORMKIT_ACCUMULATE;
    g->unbiased = !(r->flags & NORMKIT_BIASED_RUNNING_VAR);
    g->zero_centred = r->flags & NORMKIT_ZERO_CENTERED && gives(r, OP_WEIGHT);
    g->round_to = from_output(g) ? 0 : (normkit_dtype)r->round_to; // y has been through it
    g->activation = (normkit_activation)r->activation;
    g->gate_activation = !gives(r, OP_GATE)   ? NORMKIT_NO_ACTIVATION
                         : r->gate_activation ? (normkit_activation)r->gate_activation
                                              : NORMKIT_SILU;
    g->has_epilogue = asks_for_epilogue(r);
    g->has_prologue = gives(r, OP_GATE) && r->flags & NORMKIT_GATE_FIRST;
}

static normkit_dtype find_sum_type(const struct geometry *g) {
    if (!has(g, OP_RESIDUAL))
        return 0;
    if (has(g, OP_SUM))
        return type_of(g, OP_SUM);
    const normkit_dtype a = type_of(g, OP_X), b = type_of(g, OP_RESIDUAL);
    return a == b ? a : a == NORMKIT_F64 || b == NORMKIT_F64 ? NORMKIT_F64 : NORMKIT_F32;
}

normkit_status normkit_find_geometry(const struct request *r, struct geometry *g) {
    struct reference ref;
    TRY(normkit_check_options(r));
    TRY(see_x(r, &ref, g));
    if (!is_empty(g)) // an empty operand may have no data, and so pass for an absent one
        TRY(normkit_check_companions(r));
    copy_options(r, g);
    // The step that only measures a batch's part is told y's type, to measure as precisely.
    const bool wide_y = !r->backward && view_of(r, OP_Y)->dtype == NORMKIT_F64;
    g->arithmetic = ref.x->dtype == NORMKIT_F64 || wide_y ? NORMKIT_F64 : NORMKIT_F32;
    g->modulated = false;
    g->samples = g->groups = g->repeats = 1;
    g->sample_lines = g->lines;
    if (r->group_size)
        TRY(see_groups(&ref, r->group_size, g));
    if (asks_to_quantize(r))
        TRY(see_blocks(r->block_size, g));
    if (gives(r, OP_LENGTHS))
        TRY(see_lengths(&ref, r->length_axis, g));
    if (g->block_size || g->dropout > 0) { // which go along rows
        g->walk = ROWS;
        g->line_run = g->lines;
    }
    FOR_EACH_OPERAND (operand, r->operands & ~BIT(r->input)) {
        TRY(describe_operand(&ref, operand, view_of(r, operand), g));
        TRY(check_output(operand, view_of(r, operand), g));
    }
    if (g->groups != 1)
        split_groups(g, r->group_size);
    g->batch_elements = g->lines * g->positions;
    g->sum_type = find_sum_type(g);
    g->source = find_source(r, g);
    return check_source(&ref, g);
}

void normkit_join_groups(struct geometry *g) {
    FOR_EACH_OPERAND (operand, g->operands & operands_like_x())
        normkit_move_inwards(&g->layouts[operand], g->members);
    g->by_position = true;
    g->walk = ROWS;
    g->groups = g->parameters / g->members;
    g->repeats = g->positions;
    g->position_run = g->positions *= g->members;
    g->line_run = g->sample_lines = g->lines = g->statistics;
    g->members = 1;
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

struct table normkit_table_of(const struct geometry *g, const struct addresses *at,
                              enum operand operand) {
    if (!has(g, operand))
        return (struct table){0};
    const struct layout *layout = &g->layouts[operand];
    const struct axes rows = outer_axes(layout);
    int64_t count = layout->begin != layout->end;
    for (int axis = 0; axis < rows.rank; axis++)
        count *= rows.at[axis].extent;
    const int64_t parts = operand == OP_PARTS ? count / MOMENT_ROWS : 1;
    return (struct table){at->of[operand], parts, parts > 1 ? axes_offset(rows, MOMENT_ROWS) : 0,
                          rows.at[0].stride, layout->at[0].stride};
}
