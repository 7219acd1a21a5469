// Gives each operand of a geometry its place in the kernels' arguments.
#include "gpu_call.h"

#include "call/geometry.h"

struct placer {
    const struct geometry *g;
    const struct addresses *at;
    struct axis *next; // where the next list of axes goes
};

static void place_axes(struct placer *p, struct axes axes, struct gpu_axes *to) {
    *to = (struct gpu_axes){(int16_t)axes.rank, (int16_t)((char *)p->next - (char *)to)};
    for (int i = 0; i < axes.rank; i++)
        *p->next++ = axes.at[i];
}

static void place_tensor(struct placer *p, enum operand operand, struct gpu_tensor *to) {
    if (!has(p->g, operand))
        return;
    to->data = p->at->of[operand];
    to->type = type_of(p->g, operand);
    place_axes(p, outer_axes(&p->g->layouts[operand]), &to->lines);
    place_axes(p, inner_axes(&p->g->layouts[operand]), &to->positions);
}

static void place_vector(struct placer *p, enum operand operand, struct gpu_vector *to) {
    if (!has(p->g, operand))
        return;
    to->data = p->at->of[operand];
    to->type = type_of(p->g, operand);
    place_axes(p, inner_axes(&p->g->layouts[operand]), &to->axes);
}

static void place_sample_vectors(struct placer *p, enum operand operand,
                                 struct sample_vectors *to) {
    place_vector(p, operand, &to->first);
    if (has(p->g, operand) && p->g->samples > 1)
        to->stride = outer_axes(&p->g->layouts[operand]).at[0].stride;
}

static void place_statistics(struct placer *p, struct gpu_call *call) {
    const struct geometry *g = p->g;
    // Backward reads only what is its source. y holds no mean that would have to be taken off.
    if (!g->backward || g->source == SAVED) {
        place_vector(p, OP_RSTD, &call->rstd);
        if (!from_output(g))
            place_vector(p, OP_MEAN, &call->mean);
    }
    if (g->source == RUNNING) {
        place_vector(p, OP_RUNNING_MEAN, &call->running_mean);
        place_vector(p, OP_RUNNING_VAR, &call->running_var);
    }
    call->moments = normkit_table_of(g, p->at, g->source == SHARED ? OP_MOMENTS : OP_PARTS);
    if (writes(g, OP_MOMENTS))
        call->moments_out = normkit_table_of(g, p->at, OP_MOMENTS);
    if (reads_gradient_sums(g))
        call->gradient_sums = normkit_table_of(g, p->at, OP_GRADIENT_SUMS);
}

static void place_padding(struct placer *p, struct gpu_call *call) {
    place_tensor(p, OP_MASK, &call->mask);
    if (!has(p->g, OP_LENGTHS))
        return;
    place_vector(p, OP_LENGTHS, &call->lengths);
    call->pixels = p->g->pixels;
    call->length_step = p->g->length_step;
    call->longest = p->g->longest;
}

static void place_totals(struct placer *p, struct gpu_call *call) {
    const struct geometry *g = p->g;
    if (writes(g, OP_GRADIENT_SUMS)) { // they are this part's dweight and dbias
        const struct table sums = normkit_table_of(g, p->at, OP_GRADIENT_SUMS);
        const struct axis channels = {g->parameters, sums.channel_stride};
        for (int total = 0; total < TOTALS && g->parameters > 0; total++) {
            call->totals[total].data = table_at(&sums, 0, total, 0);
            call->totals[total].type = NORMKIT_F64;
            place_axes(p, (struct axes){1, &channels}, &call->totals[total].axes);
        }
    } else if (writes_totals(g)) {
        place_vector(p, g->backward ? OP_DWEIGHT : OP_RUNNING_MEAN, &call->totals[0]);
        place_vector(p, g->backward ? OP_DBIAS : OP_RUNNING_VAR, &call->totals[1]);
        place_sample_vectors(p, OP_DSCALE, &call->sample_totals[0]);
        place_sample_vectors(p, OP_DSHIFT, &call->sample_totals[1]);
    }
}

void normkit_make_gpu_call(const struct geometry *g, const struct addresses *at,
                           struct gpu_call *call, struct axis lists[MOST_GPU_AXES]) {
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
        .has_epilogue = g->has_epilogue,
        .has_prologue = g->has_prologue,
        .is_l2 = g->is_l2,
        .eps = g->eps,
        .floor = g->floor,
        .dropout = g->dropout,
        .finds_scales = writes(g, OP_Y_SCALES),
        .block_size = g->block_size,

        .lines = g->lines,
        .positions = g->positions,
        .members = g->members,
        .parameters = g->parameters,
        .statistics = g->statistics,
        .line_run = g->line_run,
        .position_run = g->position_run,
        .samples = g->samples,
        .sample_lines = g->sample_lines,
        .groups = g->groups,

        .momentum = g->momentum,
        .negative_slope = g->negative_slope,
        .accumulates = g->accumulates,
        .unbiased = g->unbiased,
        .zero_centred = g->zero_centred,
        .modulated = g->modulated,
        .sum_type = g->sum_type,
        .round_to = g->round_to,
        .activation = g->activation,
        .gate_activation = g->gate_activation,
    };
    struct placer placer = {g, at, lists}, *p = &placer;
    place_tensor(p, g->input, &call->x);
    place_tensor(p, OP_DY, &call->dy);
    place_tensor(p, g->backward ? OP_DX_ADDEND : OP_RESIDUAL, &call->addend);
    place_tensor(p, g->output, &call->out);
    place_tensor(p, g->backward ? OP_DRESIDUAL : OP_SUM, &call->sum);
    place_tensor(p, g->by_position ? OP_GATE : OP_SHORTCUT, &call->side);
    place_tensor(p, g->by_position ? OP_DGATE : OP_DSHORTCUT, &call->dside);
    place_padding(p, call);
    place_vector(p, OP_SEED, &call->seed);
    place_vector(p, OP_Y_SCALES, &call->y_scales);
    place_vector(p, OP_WEIGHT, &call->weight);
    place_vector(p, OP_BIAS, &call->bias);
    place_sample_vectors(p, OP_SCALE, &call->scale);
    place_sample_vectors(p, OP_SHIFT, &call->shift);
    place_statistics(p, call);
    place_totals(p, call);
}
