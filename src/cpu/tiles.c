#include "math/dropout.h"
#include "steps.h"

// ---- Areas ----

static int64_t until_multiple(int64_t first, int64_t run) {
    return run - (first < run ? first : first % run);
}

// Positions that do not fill a row of copies make a tile of their own.
static struct range positions_from(const struct worker *w, int64_t first, int64_t end) {
    int64_t count = least(w->schedule->tile_positions, end - first);
    if (w->order->walk == ROWS)
        count = least(count, until_multiple(first, w->g->position_run));
    else if (count > w->order->copies)
        count &= -w->order->copies;
    return (struct range){first, count};
}

static struct range lines_from(const struct worker *w, int64_t first, int64_t end) {
    const struct schedule *s = w->schedule;
    return (struct range){
        first, least(least(s->tile_lines, end - first), until_multiple(first, s->tile_run))};
}

bool normkit_next_tile(const struct worker *w, struct area whole, struct area *tile) {
    if (tile->lines.count > 0 && end_of(tile->lines) < end_of(whole.lines)) {
        tile->lines = lines_from(w, end_of(tile->lines), end_of(whole.lines));
        return true;
    }
    const int64_t first = tile->lines.count > 0 ? end_of(tile->positions) : whole.positions.first;
    if (first == end_of(whole.positions))
        return false;
    tile->positions = positions_from(w, first, end_of(whole.positions));
    tile->lines = lines_from(w, whole.lines.first, end_of(whole.lines));
    return true;
}

static int64_t count_rows(const struct worker *w, struct area area) {
    const int64_t each = row_positions(w, area);
    return w->order->walk == ROWS ? area.lines.count
           : each == 1            ? area.positions.count
                                  : area.positions.count / each;
}

static int64_t count_columns(const struct worker *w, struct area area) {
    return w->order->walk == ROWS ? area.positions.count
                                  : area.lines.count * row_positions(w, area);
}

// ---- Operands ----

static bool is_staged(const struct worker *w, enum operand operand) {
    return w->schedule->staged >> operand & 1;
}

INLINE struct matrix in_place(const struct worker *w, enum operand operand, struct area area) {
    const struct layout *layout = &w->g->layouts[operand];
    const struct axes lines = outer_axes(layout), positions = inner_axes(layout);
    const int64_t stride = w->order->walk == ROWS ? lines.at[0].stride
                           : w->order->pixels > 1 ? positions.at[1].stride
                                                  : positions.at[0].stride * row_positions(w, area);
    return (struct matrix){w->at->of[operand] + axes_offset(lines, area.lines.first) +
                               axes_offset(positions, area.positions.first),
                           stride, stride * w->schedule->input_ahead};
}

static struct matrix in_stage(const struct worker *w, char *memory, struct area area) {
    const struct schedule *s = w->schedule;
    return (struct matrix){memory,
                           count_columns(w, area) * dtype_size(s->tile_type) + s->stage_padding, 0};
}

void normkit_copy(const struct worker *w, enum operand operand, enum direction direction,
                  bool lines_down, struct area area, char *copy, int64_t pitch) {
    const struct layout *layout = &w->g->layouts[operand];
    const struct axes down = lines_down ? outer_axes(layout) : inner_axes(layout);
    const struct axes across = lines_down ? inner_axes(layout) : outer_axes(layout);
    const struct range rows = lines_down ? area.lines : area.positions;
    const struct range columns = lines_down ? area.positions : area.lines;
    const normkit_dtype arithmetic = w->g->arithmetic;
    struct block block = {.type = layout->type,
                          .row_stride = down.at[0].stride,
                          .column_stride = across.at[0].stride};
    for (int64_t row = 0; row < rows.count; row += block.rows) {
        block.rows = least(axes_run(down, rows.first + row), rows.count - row);
        for (int64_t column = 0; column < columns.count; column += block.columns) {
            block.columns = least(axes_run(across, columns.first + column), columns.count - column);
            block.data = w->at->of[operand] + axes_offset(down, rows.first + row) +
                         axes_offset(across, columns.first + column);
            char *packed = copy + row * pitch + column * dtype_size(arithmetic);
            if (direction == TO_STAGE)
                normkit_widen(w->loops, arithmetic, &block, packed, pitch);
            else
                normkit_narrow(w->loops, arithmetic, &block, packed, pitch);
        }
    }
}

static void copy_tile(const struct worker *w, enum operand operand, enum direction direction,
                      struct area area, struct matrix copy) {
    const int64_t pixels = w->order->pixels;
    if (pixels == 1)
        normkit_copy(w, operand, direction, w->order->walk == ROWS, area, copy.data,
                     copy.stride / row_positions(w, area));
    for (int64_t row = 0; pixels > 1 && row < count_rows(w, area); row++)
        normkit_copy(w, operand, direction, true,
                     (struct area){area.lines, {area.positions.first + row * pixels, pixels}},
                     copy.data + row * copy.stride, pixels * dtype_size(w->g->arithmetic));
}

static NOINLINE struct matrix read_staged(const struct worker *w, enum operand operand,
                                          struct area area, struct stage *stage) {
    const struct matrix copy = in_stage(w, stage->memory, area);
    if (!is_same_area(stage->held, area))
        copy_tile(w, operand, TO_STAGE, area, copy);
    stage->held = area;
    return copy;
}

INLINE struct matrix read_matrix(const struct worker *w, enum operand operand, struct area area,
                                 struct stage *stage) {
    return is_staged(w, operand) ? read_staged(w, operand, area, stage)
                                 : in_place(w, operand, area);
}

INLINE struct mask open_mask(struct worker *w, struct area area) {
    return is_padded(w->g) ? normkit_open_mask(w, area) : (struct mask){NULL, 0, false};
}

// A quantized y waits in a copy of its whole band.
static struct matrix in_band(const struct worker *w, struct area area) {
    const struct schedule *s = w->schedule;
    const int64_t size = dtype_size(s->tile_type), stride = w->g->positions * size;
    const int64_t row = area.lines.first % s->run_lines % s->band_lines;
    return (struct matrix){w->staging.output.memory + row * stride + area.positions.first * size,
                           stride, 0};
}

INLINE struct matrix write_matrix(const struct worker *w, enum operand operand, struct area area,
                                  char *stage) {
    const struct schedule *s = w->schedule;
    if (quantizes_bands(w->g))
        return in_band(w, area);
    struct matrix out = has(w->g, operand) && !is_staged(w, operand) ? in_place(w, operand, area)
                                                                     : in_stage(w, stage, area);
    // Past a window of a row lies another thread's output.
    const bool is_shared = s->windows > 1 && w->g->by_position;
    out.ahead = w->order->walk == COLUMNS
                    ? most(s->output_ahead, s->formula.strip_rows) * out.stride
                : is_shared ? 0
                            : normkit_tuning.output_ahead;
    return out;
}

// ---- x ----

// Streaming pays only for an output that is not in cache from being read, and takes whole elements.
static bool streams(const struct worker *w, enum operand operand, struct matrix out,
                    int64_t columns) {
    if (!(w->schedule->streamed >> operand & 1))
        return false;
    FOR_EACH_OPERAND (other, w->g->operands & ~w->g->written)
        if (w->at->of[other] == w->at->of[operand])
            return false;
    const int64_t size = dtype_size(w->schedule->tile_type), bytes = columns * size;
    if (((uintptr_t)out.data | (uintptr_t)(out.stride | bytes)) % CACHE_LINE == 0)
        return true;
    // Cut at their ends, rows no longer share the loads and stores of dweight, and so need more.
    const int64_t cost = w->g->backward && w->g->by_position ? 4 : 1;
    return operand != OP_SUM && (uintptr_t)out.data % (uintptr_t)size == 0 &&
           bytes / cost >= normkit_tuning.ragged_stream_bytes;
}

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
    if (g->dropout > 0)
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
        copy_tile(w, OP_SUM, FROM_STAGE, area, addition.sum);
    return addition.sum;
}

// After a residual it is the sum, and from the output it is the normalized value.
static NOINLINE void open_fused_input(struct worker *w, struct area area, struct tile *tile) {
    struct stage *stage = &w->staging.input;
    if (is_same_area(stage->held, area)) {
        tile->x = in_stage(w, stage->memory, area);
    } else if (from_output(w->g)) {
        tile->x = read_staged(w, OP_Y, area, stage);
        normkit_open_parameters(w, area, tile);
        w->line_loops->recover(tile, w->g->positions);
    } else {
        tile->x =
            has(w->g, OP_SUM) ? read_matrix(w, OP_SUM, area, stage) : normkit_add_residual(w, area);
        tile->x.ahead = 0;
    }
}

INLINE void open_input(struct worker *w, struct area area, struct tile *tile) {
    if (from_output(w->g) || has(w->g, OP_RESIDUAL))
        open_fused_input(w, area, tile);
    else
        tile->x = read_matrix(w, OP_X, area, &w->staging.input);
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
    if (has(g, OP_GATE) && is_prologue == g->has_prologue) {
        job.gate = read_matrix(w, OP_GATE, area, &w->staging.side);
        job.dgate = in_stage(w, w->staging.dside, area);
    }
    return job;
}

static NOINLINE void run_prologue(struct worker *w, struct area area, struct tile *tile) {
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

// Finds z as forward did, and turns it into its gradient, which the loops then take for dy.
static NOINLINE void undo_epilogue(struct worker *w, struct area area, struct tile *tile) {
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

// Runs forward's epilogue or undoes the prologue. Returns where the result lies.
static NOINLINE struct matrix finish_output(struct worker *w, struct area area, struct tile tile) {
    const struct geometry *g = w->g;
    struct epilogue job = describe_pass(w, area, g->backward);
    job.z = job.out = tile.out;
    if (g->backward) {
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

static bool finishes_output(const struct geometry *g) {
    return g->backward ? g->has_prologue : stages_epilogue(g);
}

// ---- Inputs ----

void normkit_open_tile(struct worker *w, struct area area, struct tile *tile) {
    tile->rows = count_rows(w, area);
    tile->columns = count_columns(w, area);
    tile->formula = &w->schedule->formula;
    tile->parameter_offsets = NULL;
    tile->mask = open_mask(w, area);
    if (w->g->has_prologue)
        run_prologue(w, area, tile);
    else
        open_input(w, area, tile);
}

void normkit_open_shortcut(struct worker *w, struct area area, struct tile *tile) {
    tile->shortcut = has(w->g, OP_SHORTCUT) ? read_matrix(w, OP_SHORTCUT, area, &w->staging.side)
                                            : (struct matrix){NULL, 0, 0};
}

void normkit_open_gradient(struct worker *w, struct area area, struct tile *tile) {
    normkit_open_shortcut(w, area, tile);
    if (stages_epilogue(w->g))
        undo_epilogue(w, area, tile);
    else
        tile->dy = read_matrix(w, OP_DY, area, &w->staging.other);
}

// ---- Outputs ----

void normkit_open_output(struct worker *w, struct area area, struct tile *tile) {
    const struct schedule *s = w->schedule;
    tile->dshortcut = has(w->g, OP_DSHORTCUT)
                          ? write_matrix(w, OP_DSHORTCUT, area, w->staging.dside)
                          : (struct matrix){NULL, 0, 0};
    if (quantizes_tiles(w->g)) {
        normkit_open_codes(w, area.lines, tile);
        return;
    }
    if (finishes_output(w->g)) {
        tile->addend = (struct matrix){NULL, 0, 0};
        tile->out = in_stage(w, (w->g->backward ? w->staging.output : w->staging.z).memory, area);
        tile->stream = false;
        return;
    }
    tile->addend = has(w->g, OP_DX_ADDEND) ? read_matrix(w, OP_DX_ADDEND, area, &w->staging.addend)
                                           : (struct matrix){NULL, 0, 0};
    tile->out = write_matrix(w, s->output, area, w->staging.output.memory);
    tile->stream = s->streamed && streams(w, s->output, tile->out, tile->columns);
}

// Returns where dx lies.
static NOINLINE struct matrix drop(const struct worker *w, struct area area, struct matrix ds) {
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

void normkit_close_output(struct worker *w, struct area area, const struct tile *tile) {
    const struct geometry *g = w->g;
    const enum operand written = w->schedule->output;
    if (quantizes_tiles(g)) {
        normkit_close_codes(w, area.lines);
        return;
    }
    struct matrix out = finishes_output(g) ? finish_output(w, area, *tile) : tile->out;
    if (has(g, OP_DRESIDUAL) && written != OP_DRESIDUAL)
        copy_tile(w, OP_DRESIDUAL, FROM_STAGE, area, out);
    const bool drops = g->dropout > 0 && has(g, OP_DX);
    if (drops)
        out = drop(w, area, out);
    if (has(g, g->output) && !g->block_size &&
        (is_staged(w, g->output) || (written != g->output && !drops)))
        copy_tile(w, g->output, FROM_STAGE, area, out);
    // These come last, since they may replace an input.
    if (has(w->g, OP_DGATE))
        copy_tile(w, OP_DGATE, FROM_STAGE, area, in_stage(w, w->staging.dside, area));
    if (is_staged(w, OP_DSHORTCUT))
        copy_tile(w, OP_DSHORTCUT, FROM_STAGE, area, tile->dshortcut);
}

// ---- Factors ----

struct factors normkit_spread_factors(const struct worker *w, struct factors factors,
                                      int64_t lines) {
    const struct geometry *g = w->g;
    const struct repeat repeat = {lines, w->order->pixels, w->order->copies};
    if (repeat.adjacent * repeat.copies == 1)
        return factors;
    struct factors spread = w->entry_factors;
    const unsigned gradients = g->backward ? 1 << RSTD | 1 << LEVEL | 1 << SLOPE : 0;
    normkit_spread(w, NORMALIZER | 1 << WEIGHT | 1 << BIAS | gradients, factors, repeat, &spread);
    return spread;
}
