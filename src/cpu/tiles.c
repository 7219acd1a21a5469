#include "passes.h"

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

// ---- Inputs ----

void normkit_open_tile(struct worker *w, struct area area, struct tile *tile) {
    tile->rows = count_rows(w, area);
    tile->columns = count_columns(w, area);
    tile->formula = &w->schedule->formula;
    tile->parameter_offsets = NULL;
    tile->mask = open_mask(w, area);
    if (has_prologue(w->g))
        normkit_run_prologue(w, area, tile);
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
        normkit_undo_epilogue(w, area, tile);
    else
        tile->dy = read_matrix(w, OP_DY, area, &w->staging.other);
}

// ---- Outputs ----

static bool finishes_output(const struct geometry *g) {
    return is_backward(g) ? has_prologue(g) : stages_epilogue(g);
}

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
        tile->out =
            in_stage(w, (is_backward(w->g) ? w->staging.output : w->staging.z).memory, area);
        tile->stream = false;
        return;
    }
    tile->addend = has(w->g, OP_DX_ADDEND) ? read_matrix(w, OP_DX_ADDEND, area, &w->staging.addend)
                                           : (struct matrix){NULL, 0, 0};
    tile->out = write_matrix(w, s->output, area, w->staging.output.memory);
    tile->stream = s->streamed && streams(w, s->output, tile->out, tile->columns);
}

void normkit_close_output(struct worker *w, struct area area, const struct tile *tile) {
    const struct geometry *g = w->g;
    const enum operand written = w->schedule->output;
    if (quantizes_tiles(g)) {
        normkit_close_codes(w, area.lines);
        return;
    }
    struct matrix out = finishes_output(g) ? normkit_finish_output(w, area, *tile) : tile->out;
    if (has(g, OP_DRESIDUAL) && written != OP_DRESIDUAL)
        normkit_copy_tile(w, OP_DRESIDUAL, FROM_STAGE, area, out);
    const bool drops = has_dropout(g) && has(g, OP_DX);
    if (drops)
        out = normkit_drop(w, area, out);
    if (has(g, g->output) && !quantizes(g) &&
        (is_staged(w, g->output) || (written != g->output && !drops)))
        normkit_copy_tile(w, g->output, FROM_STAGE, area, out);
    // These come last, since they may replace an input.
    if (has(w->g, OP_DGATE))
        normkit_copy_tile(w, OP_DGATE, FROM_STAGE, area, in_stage(w, w->staging.dside, area));
    if (is_staged(w, OP_DSHORTCUT))
        normkit_copy_tile(w, OP_DSHORTCUT, FROM_STAGE, area, tile->dshortcut);
}

// ---- Factors ----

struct factors normkit_spread_factors(const struct worker *w, struct factors factors,
                                      int64_t lines) {
    const struct geometry *g = w->g;
    const struct repeat repeat = {lines, w->order->pixels, w->order->copies};
    if (repeat.adjacent * repeat.copies == 1)
        return factors;
    struct factors spread = w->entry_factors;
    const unsigned gradients = is_backward(g) ? 1 << RSTD | 1 << LEVEL | 1 << SLOPE : 0;
    normkit_spread(w, NORMALIZER | 1 << WEIGHT | 1 << BIAS | gradients, factors, repeat, &spread);
    return spread;
}
