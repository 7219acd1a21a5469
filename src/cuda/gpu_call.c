// Gives each operand of a geometry its place in the kernels' arguments.
#include "gpu_call.h"

#include "call/geometry.h"

static struct gpu_axes copy_axes(struct axes axes) {
    struct gpu_axes copy = {.rank = axes.rank};
    memcpy(copy.at, axes.at, (size_t)axes.rank * sizeof *axes.at);
    return copy;
}

static struct gpu_tensor tensor_of(const struct geometry *g, const struct addresses *at,
                                   enum operand operand) {
    if (!has(g, operand))
        return (struct gpu_tensor){0};
    const struct layout *layout = &g->layouts[operand];
    return (struct gpu_tensor){at->of[operand], layout->type, copy_axes(outer_axes(layout)),
                               copy_axes(inner_axes(layout))};
}

static struct gpu_vector vector_of(const struct geometry *g, const struct addresses *at,
                                   enum operand operand) {
    if (!has(g, operand))
        return (struct gpu_vector){0};
    const struct layout *layout = &g->layouts[operand];
    return (struct gpu_vector){at->of[operand], layout->type, copy_axes(inner_axes(layout))};
}

static struct sample_vectors sample_vectors_of(const struct geometry *g, const struct addresses *at,
                                               enum operand operand) {
    const bool steps = has(g, operand) && g->samples > 1;
    return (struct sample_vectors){vector_of(g, at, operand),
                                   steps ? outer_axes(&g->layouts[operand]).at[0].stride : 0};
}

static void place_statistics(const struct geometry *g, const struct addresses *at,
                             struct gpu_call *call) {
    // Backward reads only what is its source. y holds no mean that would have to be taken off.
    if (!g->backward || g->source == SAVED) {
        call->rstd = vector_of(g, at, OP_RSTD);
        if (!from_output(g))
            call->mean = vector_of(g, at, OP_MEAN);
    }
    if (g->source == RUNNING) {
        call->running_mean = vector_of(g, at, OP_RUNNING_MEAN);
        call->running_var = vector_of(g, at, OP_RUNNING_VAR);
    }
    call->moments = normkit_table_of(g, at, g->source == SHARED ? OP_MOMENTS : OP_PARTS);
    if (writes(g, OP_MOMENTS))
        call->moments_out = normkit_table_of(g, at, OP_MOMENTS);
    if (reads_gradient_sums(g))
        call->gradient_sums = normkit_table_of(g, at, OP_GRADIENT_SUMS);
}

static void place_totals(const struct geometry *g, const struct addresses *at,
                         struct gpu_call *call) {
    if (writes(g, OP_GRADIENT_SUMS)) { // they are this part's dweight and dbias
        const struct table sums = normkit_table_of(g, at, OP_GRADIENT_SUMS);
        for (int total = 0; total < TOTALS && g->parameters > 0; total++)
            call->totals[total] = (struct gpu_vector){table_at(&sums, 0, total, 0),
                                                      NORMKIT_F64,
                                                      {1, {{g->parameters, sums.channel_stride}}}};
    } else if (writes_totals(g)) {
        call->totals[0] = vector_of(g, at, g->backward ? OP_DWEIGHT : OP_RUNNING_MEAN);
        call->totals[1] = vector_of(g, at, g->backward ? OP_DBIAS : OP_RUNNING_VAR);
        call->sample_totals[0] = sample_vectors_of(g, at, OP_DSCALE);
        call->sample_totals[1] = sample_vectors_of(g, at, OP_DSHIFT);
    }
}

void normkit_make_gpu_call(const struct geometry *g, const struct addresses *at,
                           struct gpu_call *call) {
    *call = (struct gpu_call){
        .backward = g->backward,
        .centred = g->centred,
        .by_position = g->by_position,
        .in_rows = g->walk == ROWS,
        .measures = g->source == MEASURED,
        .inference = g->source == RUNNING,
        .from_output = from_output(g),
        .works_from_saved = works_from_saved(g),
        .has_batch_totals = has_batch_totals(g),
        .arithmetic = g->arithmetic,
        .eps = g->eps,

        .lines = g->lines,
        .positions = g->positions,
        .members = g->members,
        .parameters = g->parameters,
        .statistics = g->statistics,
        .line_run = g->line_run,
        .position_run = g->position_run,
        .samples = g->samples,
        .sample_lines = g->sample_lines,

        .momentum = g->momentum,
        .negative_slope = g->negative_slope,
        .accumulates = g->accumulates,
        .unbiased = g->unbiased,
        .zero_centred = g->zero_centred,
        .modulated = g->modulated,
        .sum_type = g->sum_type,
        .round_to = g->round_to,
        .activation = g->activation,

        .x = tensor_of(g, at, g->input),
        .dy = tensor_of(g, at, OP_DY),
        .addend = tensor_of(g, at, g->backward ? OP_DX_ADDEND : OP_RESIDUAL),
        .out = tensor_of(g, at, g->output),
        .sum = tensor_of(g, at, g->backward ? OP_DRESIDUAL : OP_SUM),
        .weight = vector_of(g, at, OP_WEIGHT),
        .bias = vector_of(g, at, OP_BIAS),
        .scale = sample_vectors_of(g, at, OP_SCALE),
        .shift = sample_vectors_of(g, at, OP_SHIFT),
    };
    place_statistics(g, at, call);
    place_totals(g, at, call);
}
