#include "passes.h"

#include <string.h>

#include "math/dropout.h"

// ---- The residual and dropout ----

// Dropout goes by rows, and numbers x's elements line by line.
static NOINLINE void add_dropout(const struct worker *w, struct area area, struct addition *job) {
    const struct geometry *g = w->g;
    const uint64_t seed = (uint64_t)integer_at(g, w->at, OP_SEED, 0);
    const int64_t columns = area.positions.count, joined = columns == g->positions ? job->rows : 1;
    for (int64_t row = 0; row < job->rows; row += joined)
        w->line_loops->draw(
            w->staging.kept + row * columns,
            (struct range){(area.lines.first + row) * g->positions + area.positions.first,
                           joined * columns},
            seed, g->dropout);
    // As in copy_mask, a memory checker cannot tell that the last vector's other lanes are dropped.
    memset(w->staging.kept + job->rows * columns, 0, WIDEST_VECTOR);
    job->kept = (struct mask){w->staging.kept, columns, true};
    job->gain = dropout_gain(g->dropout);
}

struct matrix normkit_add_residual(struct worker *w, struct area area) {
    const struct geometry *g = w->g;
    const normkit_dtype tile_type = w->schedule->tile_type;
    const normkit_dtype x_type = is_staged(w, OP_X) ? tile_type : type_of(g, OP_X);
    struct stage *stage = &w->staging.input, for_x = {w->staging.x_to_add, {{0, 0}, {0, 0}}};
    struct addition addition = {.rows = count_rows(w, area),
                                .columns = count_columns(w, area),
                                .x = read_matrix(w, OP_X, area, &for_x),
                                .residual = read_matrix(w, OP_RESIDUAL, area, &w->staging.other),
                                .sum = in_stage(w, stage->memory, area),
                                .wide = x_type != tile_type,
                                .round_to = if_narrower(g, g->sum_type)};
    stage->held = area;
    if (has_dropout(g))
        add_dropout(w, area, &addition);
    if (has(g, OP_SUM) && !is_staged(w, OP_SUM)) {
        const struct matrix sum = in_place(w, OP_SUM, area);
        if (streams(w, OP_SUM, sum, addition.columns)) {
            addition.streamed = sum;
        } else {
            addition.sum = sum;
            stage->held.lines.count = 0;
        }
    }
    w->loops[x_type].copy->add(&addition);
    if (is_staged(w, OP_SUM))
        normkit_copy_tile(w, OP_SUM, FROM_STAGE, area, addition.sum);
    return addition.sum;
}

void normkit_open_fused_input(struct worker *w, struct area area, struct tile *tile) {
    struct stage *stage = &w->staging.input;
    if (is_same_area(stage->held, area)) {
        tile->x = in_stage(w, stage->memory, area);
    } else if (from_output(w->g)) {
        tile->x = normkit_read_staged(w, OP_Y, area, stage);
        normkit_open_parameters(w, area, tile);
        w->line_loops->recover(tile, w->g->positions);
    } else {
        tile->x =
            has(w->g, OP_SUM) ? read_matrix(w, OP_SUM, area, stage) : normkit_add_residual(w, area);
        tile->x.ahead = 0;
    }
}

struct matrix normkit_drop(const struct worker *w, struct area area, struct matrix ds) {
    struct addition job = {.rows = area.lines.count,
                           .columns = area.positions.count,
                           .x = ds,
                           .residual = ds,
                           .sum = write_matrix(w, OP_DX, area, w->staging.output.memory),
                           .lacks_residual = true};
    add_dropout(w, area, &job);
    w->loops[w->g->arithmetic].copy->add(&job);
    return job.sum;
}

// ---- The prologue and the epilogue ----

// Where the next lines' part of an input probably lies. Without one, any address will do.
static struct upcoming upcoming(const struct worker *w, enum operand operand, struct area area) {
    operand = has(w->g, operand) ? operand : w->g->input;
    const struct layout *layout = &w->g->layouts[operand];
    const struct axis line = outer_axes(layout).at[0], position = layout->at[0];
    const bool by_rows = w->order->walk == ROWS;
    return (struct upcoming){
        (uintptr_t)in_place(w, operand, area).data + (uintptr_t)(area.lines.count * line.stride),
        (by_rows ? line : position).stride, (by_rows ? position : line).stride};
}

static struct epilogue describe_pass(struct worker *w, struct area area, bool is_prologue) {
    const struct geometry *g = w->g;
    struct epilogue job = {.rows = count_rows(w, area),
                           .columns = count_columns(w, area),
                           .mask = open_mask(w, area),
                           .upcoming = {upcoming(w, g->input, area), upcoming(w, OP_GATE, area),
                                        upcoming(w, OP_DY, area)},
                           .activation = is_prologue ? NORMKIT_NO_ACTIVATION : g->activation,
                           .gate_activation = g->gate_activation,
                           .negative_slope = g->negative_slope};
    if (has(g, OP_GATE) && is_prologue == has_prologue(g)) {
        job.gate = read_matrix(w, OP_GATE, area, &w->staging.side);
        job.dgate = in_stage(w, w->staging.dside, area);
    }
    return job;
}

void normkit_run_prologue(struct worker *w, struct area area, struct tile *tile) {
    struct stage *stage = &w->staging.gated;
    if (!is_same_area(stage->held, area)) {
        open_input(w, area, tile);
        struct epilogue job = describe_pass(w, area, true);
        job.z = tile->x;
        job.out = in_stage(w, stage->memory, area);
        w->loops[w->g->arithmetic].epilogue(&job);
        stage->held = area;
    }
    tile->x = in_stage(w, stage->memory, area);
}

void normkit_undo_epilogue(struct worker *w, struct area area, struct tile *tile) {
    const struct loops *loops = &w->loops[w->g->arithmetic];
    struct stage *stage = &w->staging.z;
    tile->dy = tile->out = in_stage(w, stage->memory, area);
    if (is_same_area(stage->held, area))
        return;
    tile->stream = false;
    loops->normalize(tile);
    struct epilogue job = describe_pass(w, area, false);
    job.z = job.out = tile->out;
    job.dy = read_matrix(w, OP_DY, area, &w->staging.other);
    loops->epilogue(&job);
    stage->held = area;
}

struct matrix normkit_finish_output(struct worker *w, struct area area, struct tile tile) {
    const struct geometry *g = w->g;
    struct epilogue job = describe_pass(w, area, is_backward(g));
    job.z = job.out = tile.out;
    if (is_backward(g)) {
        job.dy = tile.out;
        open_input(w, area, &tile);
        job.z = tile.x;
        if (has(g, OP_DX_ADDEND))
            job.addend = read_matrix(w, OP_DX_ADDEND, area, &w->staging.addend);
    }
    job.out = write_matrix(w, w->schedule->output, area, job.out.data);
    w->loops[g->arithmetic].epilogue(&job);
    return job.out;
}
