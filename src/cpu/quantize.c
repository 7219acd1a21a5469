// The step that turns a band's y into 8-bit codes and their scales.
#include "steps.h"

static void scatter(const char *codes, char *y, struct axes flat, struct range elements) {
    for (int64_t element = elements.first, count = 0; element < end_of(elements);
         element += count, codes += count) {
        char *to = y + axes_offset(flat, element);
        count = least(axes_run(flat, element), end_of(elements) - element);
        for (int64_t i = 0; i < count; i++)
            to[i * flat.at[0].stride] = codes[i];
    }
}

// The loop writes blocks that are adjacent codes where they belong, as many at once as are evenly
// spaced.
static void write_in_place(const struct worker *w, struct axes flat, struct range blocks,
                           struct quantizing job) {
    const bool has_gaps = flat.rank > 1 && flat.at[0].extent == job.size;
    const struct axes past_gaps = {flat.rank - 1, flat.at + 1};
    job.stride = has_gaps ? flat.at[1].stride : job.size;
    for (int64_t block = blocks.first; block < end_of(blocks); block += job.blocks) {
        const int64_t even =
            has_gaps ? axes_run(past_gaps, block) : axes_run(flat, block * job.size) / job.size;
        job.blocks = least(even, end_of(blocks) - block);
        job.codes = w->at->of[OP_Y] + axes_offset(flat, block * job.size);
        w->line_loops->quantize(&job);
        job.values =
            (const char *)job.values + job.blocks * job.size * dtype_size(w->g->arithmetic);
        job.scales += job.blocks;
    }
}

void normkit_quantize(const struct worker *w, struct range band) {
    const struct geometry *g = w->g;
    const struct range elements = {band.first * g->positions, band.count * g->positions};
    const struct range blocks = {elements.first / g->block_size, elements.count / g->block_size};
    const struct vector scales = vector_of(g, w->at, OP_Y_SCALES, 0);
    const struct quantizing job = {.values = w->staging.output.memory,
                                   .blocks = blocks.count,
                                   .size = g->block_size,
                                   .stride = g->block_size,
                                   .codes = w->staging.codes,
                                   .scales = w->staging.block_scales,
                                   .finds_scales = writes(g, OP_Y_SCALES),
                                   .type = type_of(g, OP_Y)};
    if (!job.finds_scales)
        normkit_read_vector(w->loops, scales, blocks, 0, NORMKIT_F32, job.scales);
    struct layout layout = g->layouts[OP_Y];
    normkit_move_outwards(&layout, 1);
    const struct axes flat = layout.outer_rank > 0 ? outer_axes(&layout) : inner_axes(&layout);
    if (flat.at[0].stride == 1 && flat.at[0].extent % job.size == 0) {
        write_in_place(w, flat, blocks, job);
    } else {
        w->line_loops->quantize(&job);
        scatter(job.codes, w->at->of[OP_Y], flat, elements);
    }
    if (job.finds_scales)
        normkit_write_vector(w->loops, scales, blocks, NORMKIT_F32, job.scales);
}
