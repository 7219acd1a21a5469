#include <string.h>

#include "steps.h"

// ---- One line's mask ----

// Lines have the same mask if this is the same.
static const char *mask_of(const struct geometry *g, const struct addresses *at, int64_t line) {
    if (has(g, OP_MASK))
        return at->of[OP_MASK] + axes_offset(outer_axes(&g->layouts[OP_MASK]), line);
    const int64_t first_sample = line / g->parameters;
    return at->of[OP_LENGTHS] + first_sample * g->layouts[OP_LENGTHS].at[0].stride;
}

bool normkit_share_mask(const struct geometry *g, struct range lines) {
    if (!has(g, OP_MASK) || lines.count == 1)
        return true;
    const struct axes axes = outer_axes(&g->layouts[OP_MASK]);
    return axes.at[0].stride == 0 && axes_run(axes, lines.first) >= lines.count;
}

static void spell_lengths(const struct geometry *g, const struct addresses *at, int64_t line,
                          struct range positions, char *to) {
    const int64_t period = g->longest * g->length_step;
    for (int64_t position = positions.first, count = 0; position < end_of(positions);
         position += count, to += count) {
        const int64_t sample = line / g->parameters + position / g->pixels; // one of them is 0
        const int64_t valid = integer_at(g, at, OP_LENGTHS, sample) * g->length_step,
                      past = position % period;
        count = least((past < valid ? valid : period) - past, end_of(positions) - position);
        memset(to, -(past < valid), (size_t)count);
    }
}

// The compiler makes a copy of it for a stride of 1.
static void read_bytes(char *to, const char *from, int64_t stride, int64_t count) {
    VECTORIZED_FOR (int64_t i = 0; i < count; i++)
        to[i] = (char)-(from[i * stride] != 0);
}

static void read_line(const struct geometry *g, const struct addresses *at, int64_t line,
                      struct range positions, char *to) {
    if (has(g, OP_LENGTHS)) {
        spell_lengths(g, at, line, positions, to);
        return;
    }
    const struct axes axes = inner_axes(&g->layouts[OP_MASK]);
    const char *mask = mask_of(g, at, line);
    const int64_t stride = axes.at[0].stride;
    for (int64_t position = positions.first, count = 0; position < end_of(positions);
         position += count, to += count) {
        const char *from = mask + axes_offset(axes, position);
        count = least(axes_run(axes, position), end_of(positions) - position);
        if (stride == 0)
            memset(to, -(*from != 0), (size_t)count);
        else
            read_bytes(to, from, stride, count);
    }
}

// Whether these lines' bytes lie side by side, at each position.
static bool lie_side_by_side(const struct geometry *g, struct range lines) {
    const struct axes axes = outer_axes(&g->layouts[OP_MASK]);
    return axes.at[0].stride == 1 && axes_run(axes, lines.first) >= lines.count;
}

static const char *across_lines(const struct worker *w, const char *mask, int64_t position) {
    return mask + axes_offset(inner_axes(&w->g->layouts[OP_MASK]), position);
}

// ---- A tile's ----

// Short copies of a constant size are quicker, and each overwrites what the last wrote too much.
static struct mask spread_over_columns(const struct worker *w, struct area area, const char *line,
                                       char *to) {
    const int64_t pixels = w->order->pixels, each = row_positions(w, area);
    const int64_t width = area.lines.count;
    if (each == 1)
        return (struct mask){line, 1, false};
    for (int64_t i = 0; pixels == 1 && i < area.positions.count; i++)
        for (int64_t column = 0; column < width; column += WIDEST_VECTOR)
            memset(to + i * width + column, line[i], WIDEST_VECTOR);
    for (int64_t i = 0; pixels > 1 && i < area.positions.count; i += pixels)
        for (int64_t column = 0; column < width; column++)
            memcpy(to + i * width + column * pixels, line + i, WIDEST_VECTOR);
    return (struct mask){to, width * each, true};
}

static struct mask gather_columns(const struct worker *w, struct area area, char *to) {
    const int64_t pixels = w->order->pixels, width = area.lines.count;
    const struct mask mask = {to, width * row_positions(w, area), true};
    if (pixels == 1 && lie_side_by_side(w->g, area.lines)) {
        const char *first = mask_of(w->g, w->at, area.lines.first);
        for (int64_t i = 0; i < area.positions.count; i++)
            read_bytes(to + i * width, across_lines(w, first, area.positions.first + i), 1, width);
        return mask;
    }
    for (int64_t column = 0; column < width; column++) {
        read_line(w->g, w->at, area.lines.first + column, area.positions, w->staging.mask_line);
        for (int64_t i = 0; i < area.positions.count; i += pixels)
            for (int64_t pixel = 0; pixel < pixels; pixel++)
                to[i * width + column * pixels + pixel] = w->staging.mask_line[i + pixel];
    }
    return mask;
}

static struct mask copy_mask(const struct worker *w, struct area area, char *to) {
    const int64_t count = area.positions.count;
    // The last vector reads on. Its other lanes are dropped, but a memory checker cannot tell.
    memset(w->staging.mask_line + count, 0, WIDEST_VECTOR);
    memset(to + area.lines.count * count, 0, WIDEST_VECTOR);
    if (normkit_share_mask(w->g, area.lines)) {
        char *line = w->staging.mask_line;
        read_line(w->g, w->at, area.lines.first, area.positions, line);
        return !memchr(line, 0, (size_t)count) ? (struct mask){NULL, 0, false}
               : w->order->walk == ROWS        ? (struct mask){line, 0, true}
                                               : spread_over_columns(w, area, line, to);
    }
    if (w->order->walk == COLUMNS)
        return gather_columns(w, area, to);
    for (int64_t row = 0; row < area.lines.count; row++)
        read_line(w->g, w->at, area.lines.first + row, area.positions, to + row * count);
    return (struct mask){to, count, true};
}

struct mask normkit_open_mask(struct worker *w, struct area area) {
    struct staging *staging = &w->staging;
    if (!is_same_area(staging->mask.held, area))
        staging->opened = copy_mask(w, area, staging->mask.memory);
    staging->mask.held = area;
    return staging->opened;
}

// ---- Counts ----

// So many can be counted in bytes, whose vectors have the most lanes.
enum { BYTE_COUNT = 240 };

// It may stop once it has found `enough`.
static int64_t count_line(const struct geometry *g, const struct addresses *at, int64_t line,
                          struct range positions, int64_t enough) {
    char bytes[8 * BYTE_COUNT];
    int64_t count = 0;
    const int64_t at_once = enough < BYTE_COUNT ? 8 * enough : (int64_t)sizeof bytes;
    for (int64_t first = positions.first; first < end_of(positions) && count < enough;
         first += at_once) {
        const int64_t read = least(at_once, end_of(positions) - first);
        read_line(g, at, line, (struct range){first, read}, bytes);
        memset(bytes + read, 0, (size_t)(round_up(read, BYTE_COUNT) - read));
        for (const char *some = bytes; some < bytes + read; some += BYTE_COUNT) {
            uint8_t found = 0;
            for (int i = 0; i < BYTE_COUNT; i++)
                found -= (uint8_t)some[i];
            count += found;
        }
    }
    return count;
}

static double count_shared(struct worker *w, int64_t line, struct range positions) {
    struct counts *counts = &w->counts;
    const int64_t parts = w->order->parts;
    const int64_t part = positions.count == w->g->positions
                             ? parts
                             : least(positions.first / w->order->part_positions, parts - 1);
    const struct range own = part_range(w->g, w->order, part);
    if (part < parts && (own.first != positions.first || own.count != positions.count))
        return (double)count_line(w->g, w->at, line, positions, INT64_MAX);
    const char *mask = mask_of(w->g, w->at, line);
    for (int64_t i = 0; mask != counts->mask && i <= parts; i++)
        counts->of_parts[i] = -1;
    counts->mask = mask;
    if (counts->of_parts[part] < 0)
        counts->of_parts[part] = (double)count_line(w->g, w->at, line, positions, INT64_MAX);
    return counts->of_parts[part];
}

static void count_side_by_side(const struct worker *w, struct area area, double *counts) {
    memset(counts, 0, (size_t)area.lines.count * sizeof *counts);
    for (int64_t done = 0; done < area.lines.count; done += WIDEST_SUM) {
        const int64_t width = least(WIDEST_SUM, area.lines.count - done);
        const char *mask = mask_of(w->g, w->at, area.lines.first + done);
        for (int64_t position = area.positions.first; position < end_of(area.positions);) {
            uint8_t found[WIDEST_SUM] = {0};
            for (const int64_t end = least(position + BYTE_COUNT, end_of(area.positions));
                 position < end; position++) {
                const char *row = across_lines(w, mask, position);
                VECTORIZED_FOR (int64_t i = 0; i < width; i++)
                    found[i] += row[i] != 0;
            }
            for (int64_t i = 0; i < width; i++)
                counts[done + i] += found[i];
        }
    }
}

const double *normkit_count_valid(struct worker *w, struct range band, struct range positions) {
    const int64_t members = w->g->members, statistics = band.count / members;
    const struct area area = {band, positions};
    double *counts = w->counts.asked;
    if (is_same_area(w->counts.held, area))
        return counts;
    w->counts.held = area;
    if (normkit_share_mask(w->g, band)) {
        const double count = count_shared(w, band.first, positions) * (double)members;
        for (int64_t i = 0; i < statistics; i++)
            counts[i] = count;
        return counts;
    }
    if (lie_side_by_side(w->g, band))
        count_side_by_side(w, area, counts);
    else
        for (int64_t i = 0; i < band.count; i++)
            counts[i] = (double)count_line(w->g, w->at, band.first + i, positions, INT64_MAX);
    for (int64_t i = 0; members > 1 && i < band.count; i++)
        counts[i / members] = counts[i] + (i % members ? counts[i / members] : 0);
    return counts;
}

int64_t normkit_count_instances(const struct geometry *g, const struct addresses *at,
                                int64_t channel, int total) {
    int64_t instances = 0;
    for (int64_t line = channel; line < g->lines; line += g->parameters)
        instances += has_enough((double)count_line(g, at, line, (struct range){0, g->positions}, 2),
                                total, g->unbiased);
    return instances;
}
