// Changing a number here changes results, though not their bounds.
#include "order.h"

#include "loops/loops.h"

enum {
    // Enough for as many cores, and few enough to merge quickly.
    MOST_PARTS = 64,
    MOST_CHUNKS = 64,
    // Threads cannot share few parameters by windows, so a large call has more chunks of them.
    FEW_PARAMETERS = 256,
    MANY_CHUNKS = 192,

    // A part must repay its guess and its merge.
    PART_VALUES = 16384,  // of one statistic, in a row walk
    SHORTEST_PART = 4096, // of one of its lines
    PART_ROWS = 256,      // in a column walk; twice that if the rows are narrow
    NARROW_COLUMNS = 128,

    // A guess from this many values is within half a deviation of the mean, 999 times in 1000. It
    // pays where a part has several times as many. A long part's are taken from all along it.
    GUESS_VALUES = 64,
    GUESS_ROWS = 48,
    ROW_GUESSES = 4,
    COLUMN_GUESSES = 3,

    LONGEST_JOINED_LINE = 100, // longer ones have enough to sum by themselves
    LONGEST_JOINED_GROUP = 8192,

    // A chunk must be large beside its own totals.
    CHUNK_ELEMENTS = 16384,
    VALUES_PER_TOTAL = 256,
    ROWS_PER_CHUNK = 32, // for whole rows, whose chunks are all that threads can share cheaply
    FEW_CHUNKS = 32,     // more get twice as many rows

    // A batch of whole rows grows to hold a short sample, and so does a tile.
    SHORT_SAMPLE_LINES = LARGEST_BATCH / 2,
    SHORT_SAMPLE_VALUES = 32768,

    COLUMN_BAND_BYTES = 128 << 10, // stays in L2 between the passes
    NARROWEST_COLUMN_BAND = 64,
    // Lines side by side should fill a register, and have enough values to repay a tile.
    NARROWEST_RUN = 8,
    SMALLEST_RUN = 256,
};

// A column walk's rows should be whole vectors, and several of them if enough rows remain.
static bool wants_more_copies(const struct geometry *g, int64_t copies) {
    const int64_t columns = copies * g->line_run,
                  carries = g->positions / (copies * ROWS_PER_CARRY);
    if (2 * columns > WIDEST_SUM)
        return false;
    return columns % WIDEST_VECTOR != 0 ? carries >= 1
                                        : columns < 3 * WIDEST_VECTOR && carries >= 4;
}

static void choose_walk(const struct geometry *g, struct order *o) {
    o->walk = g->walk == ROWS && !prefers_columns(g) ? ROWS : COLUMNS;
    o->pixels = o->walk != g->walk && !g->by_position ? g->position_run : 1;
    const bool gathers = g->by_position &&
                         (g->line_run < NARROWEST_RUN || g->line_run * g->positions < SMALLEST_RUN);
    o->line_run = gathers ? g->sample_lines : g->line_run;
    o->copies = 1;
    if (g->walk == COLUMNS && !g->by_position && g->line_run < 2 * WIDEST_VECTOR)
        while (wants_more_copies(g, o->copies))
            o->copies *= 2;
    o->joins_members = g->members > 1 && g->source == MEASURED && !is_padded(g) &&
                       (o->walk == ROWS ? g->positions <= LONGEST_JOINED_LINE &&
                                              g->members * g->positions <= LONGEST_JOINED_GROUP
                                        : g->positions == 1 && g->members <= WIDEST_SUM);
}

// Into nearly equal parts of about `wanted` positions or more, at multiples of `grain`.
static void cut_positions(const struct geometry *g, int64_t wanted, int64_t grain,
                          struct order *o) {
    o->parts = 1;
    o->part_positions = g->positions;
    if (g->positions <= wanted)
        return;
    const int64_t parts = least(divide_up(g->positions, wanted), MOST_PARTS);
    o->part_positions = round_up(divide_up(g->positions, parts), grain);
    // What does not fill a row of copies joins the last part.
    o->parts = divide_up(g->positions - g->positions % o->copies, o->part_positions);
}

static void cut_row_parts(const struct geometry *g, struct order *o) {
    const bool has_planes = g->position_run < g->positions && g->position_run <= PART_VALUES;
    const int64_t wanted =
        g->members == 1 ? PART_VALUES : most(PART_VALUES / g->members, SHORTEST_PART);
    cut_positions(g, wanted, has_planes ? g->position_run : 4 * WIDEST_VECTOR, o);
    o->guesses = o->part_positions >= SHORTEST_PART      ? ROW_GUESSES
                 : o->part_positions >= 3 * GUESS_VALUES ? 1
                                                         : 0;
    o->guess_positions = o->guesses > 1 ? GUESS_VALUES / 2 : GUESS_VALUES;
}

static void cut_column_parts(const struct geometry *g, struct order *o) {
    const int64_t row = o->copies * o->pixels;
    const bool narrow = !g->by_position && g->line_run * row <= NARROW_COLUMNS;
    cut_positions(g, row * PART_ROWS * (narrow ? 2 : 1), row * ROWS_PER_CARRY, o);
    o->guesses = o->part_positions >= 2 * GUESS_ROWS * row ? COLUMN_GUESSES : 0;
    o->guess_positions = GUESS_ROWS / COLUMN_GUESSES * row;
}

static int64_t chunks_repaid(const struct geometry *g, const struct order *o, int64_t most_useful) {
    const int64_t fitting = o->sample_lines * g->positions / CHUNK_ELEMENTS;
    if (g->parameters <= FEW_PARAMETERS && least(most_useful, fitting / 4) >= MANY_CHUNKS)
        return MANY_CHUNKS;
    return power_of_two_below(clamp(least(most_useful, fitting), 1, MOST_CHUNKS));
}

// Threads share very long rows by their windows too, and each chunk's totals are as long.
static int64_t rows_in_chunk(const struct geometry *g, const struct order *o) {
    const int64_t small = o->sample_lines / g->groups / ROWS_PER_CHUNK;
    const int64_t wanted = g->positions > o->longest_sum ? FEW_CHUNKS : most(small / 2, FEW_CHUNKS);
    const int64_t chunks = chunks_repaid(g, o, least(small, wanted));
    // A round number, so that bands of many sizes divide it.
    const int64_t grain = most(o->short_sample, 1),
                  grains = divide_up(o->sample_lines / grain, chunks);
    return grain *
           (chunks == 1 ? grains : round_up(grains, power_of_two_below(most(grains / 8, 1))));
}

static void cut_samples(const struct geometry *g, struct order *o) {
    const bool is_short = is_modulated(g) && g->groups == 1 && o->walk == ROWS &&
                          g->positions <= o->longest_sum && g->sample_lines <= SHORT_SAMPLE_LINES &&
                          g->sample_lines * g->positions <= SHORT_SAMPLE_VALUES;
    o->short_sample = is_short ? g->sample_lines : 0;
    o->samples = is_short || !is_modulated(g) ? 1 : g->samples;
    o->sample_lines = is_short ? g->lines : g->sample_lines;
    // Rows by position always add to totals, wanted or not: that is cheaper than a second loop.
    o->sums_totals = (writes_totals(g) && !has_batch_totals(g)) ||
                     (is_backward(g) && g->by_position && o->walk == ROWS);
    o->lines_per_carry = TERMS_PER_CARRY * g->groups * most(o->short_sample, 1);
    o->band_lines = 0;
    o->chunk_size = 1;
    if (!o->sums_totals)
        return;
    if (!g->by_position) {
        const int64_t samples = g->lines / g->line_run;
        o->chunk_size =
            divide_up(samples, chunks_repaid(g, o, samples * g->positions / VALUES_PER_TOTAL));
    } else if (o->walk == ROWS) {
        o->chunk_size = rows_in_chunk(g, o);
    } else {
        // An epilogue keeps several copies of the band.
        const int64_t fitting = COLUMN_BAND_BYTES / (has_epilogue(g) ? 4 : 1) /
                                (g->positions * dtype_size(g->arithmetic));
        const int64_t bands =
            divide_up(o->line_run, clamp(fitting, NARROWEST_COLUMN_BAND, WIDEST_SUM));
        o->band_lines = least(round_up(divide_up(o->line_run, bands), WIDEST_VECTOR), o->line_run);
        if (o->line_run > g->line_run)
            o->band_lines = least(gathered_lines(g), o->line_run);
        o->chunk_size =
            divide_up(g->sample_lines / o->line_run * divide_up(o->line_run, o->band_lines),
                      chunks_repaid(g, o, g->sample_lines / VALUES_PER_TOTAL));
    }
}

void normkit_find_order(const struct geometry *g, struct order *order) {
    choose_walk(g, order);
    order->longest_sum = LONGEST_SUM / dtype_size(g->arithmetic);
    (order->walk == ROWS ? cut_row_parts : cut_column_parts)(g, order);
    // A sample's features are usually centred already; a channel's values usually are not.
    if (g->by_position || order->joins_members)
        order->guesses = 0;
    cut_samples(g, order);
}
