// The order of additions, which fixes the bits of every result. It follows from the geometry alone:
// not from threads, caches, addresses or the instruction set. The order within one sample does not
// depend on how many samples there are.
#ifndef NORMKIT_ORDER_H
#define NORMKIT_ORDER_H

#include "call/geometry.h"

enum { WIDEST_VECTOR = 32 }; // in elements; cuts fall on its multiples where they can

struct order {
    enum walk walk; // the geometry's, unless rows would be too short

    // A column walk takes so many lines as one run. Short runs by position are gathered into one.
    int64_t line_run;
    // A column walk gives a line several columns where that fills the vectors. A row of its tiles
    // is then `copies` positions of all lines, or the `pixels` positions of one small plane each.
    int64_t copies, pixels;
    bool joins_members; // a group's lines are so short that they are measured as one row

    // A line's positions are cut into parts, each summed by itself and then merged in order.
    int64_t parts, part_positions;
    int64_t longest_sum; // in a row walk, a part is summed in pieces of at most this many positions
    // A part's first centre is the mean of a few windows of positions, or without them 0.
    int64_t guesses, guess_positions;

    // A modulated sample has chunks of its own, unless it is short, as a token is. Then several
    // share a tile, and all count as one sample here.
    int64_t samples, sample_lines;
    int64_t short_sample; // its lines, or 0

    // Totals are summed over each chunk of samples or lines, and the chunks are merged in order.
    bool sums_totals;
    int64_t chunk_size;      // by line in samples, by position in lines; in a column walk, in bands
    int64_t lines_per_carry; // by position in a row walk, where totals are pending at first
    int64_t band_lines; // in a column walk by position, which sums across its lines; otherwise 0
};

// Whether rows would be too short to repay their horizontal sums, so that a column walk is faster.
// LayerNorm's are then transposed. BatchNorm's samples become the rows.
static inline bool prefers_columns(const struct geometry *g) {
    enum { FEWEST_FEATURES = 5, MOST_PIXELS = 32 };
    const int64_t length = g->position_run;
    if (g->by_position)
        return length < FEWEST_FEATURES && g->centred && !is_modulated(g) &&
               g->parameters == length && !has_groups(g) && !quantizes(g) && !has_dropout(g);
    return length > 1 && length <= MOST_PIXELS && g->positions >= 2 * length * length;
}

// A channel of a few pixels would not repay its own sums and factors.
static inline bool prefers_joined_groups(const struct geometry *g) {
    enum { MOST_PIXELS = 32, MOST_VALUES = 32768, LONGEST_GROUP = 8192 };
    return g->members > 1 && !has_sample_parameters(g) && !has(g, OP_SHORTCUT) && !is_padded(g) &&
           (g->walk == ROWS || g->positions == 1) &&
           g->positions <= MOST_PIXELS / (has_epilogue(g) ? 4 : 1) &&
           g->parameters * g->positions <= MOST_VALUES &&
           g->members * g->positions <= LONGEST_GROUP;
}

// How many lines of short runs are gathered at a time. Their copies stay in L1.
static inline int64_t gathered_lines(const struct geometry *g) {
    enum { BYTES = 8 << 10, FEWEST = 16, MOST = 256 };
    return power_of_two_below(
        clamp(BYTES / (g->positions * dtype_size(g->arithmetic)), FEWEST, MOST));
}

static inline bool sums_by_position(const struct geometry *g, const struct order *order) {
    return g->by_position && order->sums_totals;
}

static inline struct range part_range(const struct geometry *g, const struct order *order,
                                      int64_t part) {
    const int64_t first = part * order->part_positions;
    return (struct range){first,
                          part + 1 < order->parts ? order->part_positions : g->positions - first};
}

// For a geometry that is not empty.
void normkit_find_order(const struct geometry *g, struct order *order);

#endif
