#include "steps.h"

// Whether the loop can write y where it lies. Where a block spans lines, it takes several as a row.
static bool writes_in_place(const struct geometry *g) {
    const struct layout *y = &g->layouts[OP_Y];
    if (y->outer_rank > 1 || y->at[0].stride != 1)
        return false;
    if (g->positions % g->block_size != 0)
        return y->inner_rank == 1 && outer_axes(y).at[0].stride == g->positions;
    return y->inner_rank == 1 || (y->inner_rank == 2 && y->at[0].extent == g->block_size);
}

static int64_t lines_per_row(const struct geometry *g) {
    return g->positions % g->block_size == 0 ? 1 : g->groups;
}

void normkit_describe_codes(const struct geometry *g, struct formula *formula) {
    const struct layout *y = &g->layouts[OP_Y];
    formula->codes = y->type;
    formula->finds_scales = writes(g, OP_Y_SCALES);
    formula->block_size = g->block_size;
    formula->block_stride =
        writes_in_place(g) && y->inner_rank == 2 ? y->at[1].stride : g->block_size;
}

static struct range blocks_of(const struct geometry *g, struct range lines) {
    return (struct range){lines.first * g->positions / g->block_size,
                          lines.count * g->positions / g->block_size};
}

void normkit_open_codes(const struct worker *w, struct range lines, struct tile *tile) {
    const struct geometry *g = w->g;
    const int64_t stride = outer_axes(&g->layouts[OP_Y]).at[0].stride, each = lines_per_row(g);
    tile->out = writes_in_place(g)
                    ? (struct matrix){w->at->of[OP_Y] + lines.first * stride, each * stride, 0}
                    : (struct matrix){w->staging.codes, each * g->positions, 0};
    tile->scales = (struct matrix){(char *)w->staging.block_scales,
                                   each * g->positions / g->block_size * (int64_t)sizeof(float), 0};
    if (!writes(g, OP_Y_SCALES))
        normkit_read_vector(w->loops, vector_of(g, w->at, OP_Y_SCALES, 0), blocks_of(g, lines), 0,
                            NORMKIT_F32, w->staging.block_scales);
}

void normkit_close_codes(const struct worker *w, struct range lines) {
    const struct geometry *g = w->g;
    if (writes(g, OP_Y_SCALES))
        normkit_write_vector(w->loops, vector_of(g, w->at, OP_Y_SCALES, 0), blocks_of(g, lines),
                             NORMKIT_F32, w->staging.block_scales);
    if (writes_in_place(g))
        return;
    const struct axes lines_of_y = outer_axes(&g->layouts[OP_Y]);
    const struct axes positions = inner_axes(&g->layouts[OP_Y]);
    const char *codes = w->staging.codes;
    for (int64_t line = lines.first; line < end_of(lines); line++)
        for (int64_t done = 0; done < g->positions; done += positions.at[0].extent) {
            char *run =
                w->at->of[OP_Y] + axes_offset(lines_of_y, line) + axes_offset(positions, done);
            for (int64_t i = 0; i < positions.at[0].extent; i++)
                run[i * positions.at[0].stride] = *codes++;
        }
}

void normkit_quantize_band(const struct worker *w, struct range band) {
    const struct geometry *g = w->g;
    const int64_t each = lines_per_row(g), size = sizeof(float);
    struct formula formula = w->schedule->formula;
    formula.form = 0;
    struct tile tile = {.rows = band.count / each,
                        .columns = each * g->positions,
                        .x = {w->staging.output.memory, each * g->positions * size, 0},
                        .formula = &formula};
    if (is_f64(g)) {
        const struct block floats = {w->staging.floats,         NORMKIT_F32, 1,
                                     band.count * g->positions, 0,           size};
        normkit_narrow(w->loops, NORMKIT_F64, &floats, tile.x.data, 0);
        tile.x.data = floats.data;
    }
    normkit_open_codes(w, band, &tile);
    w->loops[NORMKIT_F32].quantize(&tile);
    normkit_close_codes(w, band);
}
