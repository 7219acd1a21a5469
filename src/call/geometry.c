// Sees x as lines and positions.
#include <inttypes.h>
#include <stdlib.h>

#include "error.h"
#include "left_out.h"
#include "shapes.h"

// The distance between neighbours along the last of `axes` that has any.
static int64_t last_stride(const normkit_tensor *x, uint32_t axes) {
    for (; axes; axes &= ~NORMKIT_AXIS(highest_bit(axes)))
        if (x->shape[highest_bit(axes)] > 1)
            return llabs(x->strides[highest_bit(axes)]);
    return INT64_MAX;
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

// ---- The statistics ----

static enum source find_source(const struct request *r, const struct geometry *g) {
    if (r->flags & NORMKIT_INFERENCE)
        return RUNNING;
    if (has(g, OP_MOMENTS) && !writes(g, OP_MOMENTS))
        return SHARED;
    const bool saved = has(g, OP_RSTD) && (has(g, OP_MEAN) || !g->centred || from_output(g));
    // A forward in f64 rounded the gated values otherwise, so its mean may lie far from these.
    const bool may_differ =
        has_prologue(g) && !is_f64(g) && has(g, OP_MEAN) && type_of(g, OP_MEAN) == NORMKIT_F64;
    const bool usable = saved && !may_differ && (!g->has_epilogue || works_from_saved(g));
    return is_backward(g) && usable ? SAVED : MEASURED;
}

// These operands are required only if they would have elements.
static normkit_status check_source(const struct reference *ref, const struct geometry *g) {
    if (g->source == RUNNING && g->parameters > 0 &&
        !(has(g, OP_RUNNING_MEAN) && has(g, OP_RUNNING_VAR)))
        return REFUSE("%s is required in inference",
                      has(g, OP_RUNNING_MEAN) ? "running_var" : "running_mean");
    if (is_backward(g) && g->source == SHARED && !has(g, OP_GRADIENT_SUMS))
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
    if (!WITH_EVERY_OPTION)
        TRY(normkit_check_built(r));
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
    TRY(normkit_describe_operands(r, &ref, g));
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
