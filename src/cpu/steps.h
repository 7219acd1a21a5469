// The steps of a call. Each works on one band of lines, and its arguments say what it reads and
// what it writes. Its first one only lends it the call's description and some memory to work in.
//
//     measure             x                    -> moments, for each statistic and part
//     settle_statistics   moments, or given    -> factors; mean and rstd; terms of running totals
//     project             x, dy, factors       -> projections, for each line and part
//     settle_gradients    projections, factors -> the rest of the factors; terms of dweight, dbias
//     apply               x, dy, factors       -> y or dx; by position, dweight and dbias
//     merge               the chunks' totals   -> dweight and dbias, or running statistics
#ifndef NORMKIT_STEPS_H
#define NORMKIT_STEPS_H

#include "codes.h"
#include "cpu.h"
#include "padding.h"

// One thread's. Nothing in it lasts from step to step, except as a cache.
struct worker {
    const struct geometry *g;
    const struct order *order;
    const struct schedule *schedule;
    const struct addresses *at;
    const struct loops *loops;
    const struct line_loops *line_loops; // of the arithmetic type

    struct staging staging;
    struct records entry_sums, part_sums, band_sums, statistics;
    struct factors entry_factors, group_factors;
    void *centres;
    struct counts counts;
    char *sample_memory; // if the plan is BY_SAMPLE, in place of all the above
};

// The sums of all parts, if an earlier step has made them. Otherwise `data` is NULL, and the step
// that needs them makes them.
struct part_sums {
    double *data;
    int64_t lines, fields;
};

static inline struct records sums_of_part(struct part_sums sums, int64_t part, int64_t line) {
    const int64_t low_fields = sums.fields - SUM_FIELDS;
    return (struct records){sums.data + (part * sums.fields + low_fields) * sums.lines + line,
                            sums.lines};
}

// A chunk's totals for a window of parameters, while it is being summed.
struct totals {
    struct range window;
    struct records sums;
    void *pending[TOTALS];
    struct range chunk; // its lines
};

// ---- reduce.c ----

// Writes the sum of x and the residual, which the steps then read in place of x.
void normkit_store_sum(struct worker *w, struct range band, struct range positions);
// `prescales`, if given, has one for each statistic.
void normkit_measure(struct worker *w, struct range band, int64_t part, const void *prescales,
                     struct records moments);
void normkit_project(struct worker *w, struct range band, int64_t part, struct factors factors,
                     struct records projections);
// These two merge all parts, into the worker's band_sums, and return those.
struct records normkit_measure_band(struct worker *w, struct range band, const void *prescales,
                                    struct part_sums stored);
struct records normkit_project_band(struct worker *w, struct range band, struct factors factors,
                                    struct part_sums stored);

// ---- statistics.c and gradients.c ----

// `terms` gets each line's terms of the totals, if they are by line.
void normkit_settle_statistics(struct worker *w, struct range band, struct part_sums stored,
                               struct factors *factors, struct records terms);
void normkit_settle_gradients(struct worker *w, struct range band, struct part_sums stored,
                              struct factors *factors, struct records terms);

// Gives the factors those for extreme lines, which start as having no effect.
void normkit_allow_extremes(const struct worker *w, struct factors *factors, int64_t count);
// Spreads a set of factors, and those for extremes if there are any.
void normkit_spread(const struct worker *w, unsigned set, struct factors from, struct repeat repeat,
                    struct factors *to);
void normkit_fold(const struct worker *w, struct range band, struct factors *factors);

static inline bool needs_projections(const struct geometry *g, const struct order *order) {
    return is_backward(g) && (g->source <= SAVED || order->sums_totals);
}

// Whether backward's offset is right as it is, and need not be measured.
static inline bool keeps_offset(const struct geometry *g) {
    return has_epilogue(g) || from_output(g) || g->source > SAVED;
}

// ---- apply.c ----

void normkit_apply(struct worker *w, struct range band, struct range positions,
                   struct factors factors, const struct totals *totals);
// All steps, for as many of the band's first lines as are ordinary. Returns their number.
int64_t normkit_run_whole_rows(struct worker *w, struct range band, struct factors *factors,
                               const struct totals *totals);

// ---- parameters.c ----

// Short samples sum their own totals, tile by tile. The first of these gives the loop zeros for
// that. The second writes their dscale and dshift, and adds to the chunk's totals.
struct row_totals normkit_open_samples(const struct worker *w, struct area area);
void normkit_close_samples(const struct worker *w, struct area area, struct row_totals chunk);

// ---- totals.c ----

// Whether a chunk of rows is so short that its totals need never be carried.
static inline bool keeps_totals_pending(const struct geometry *g, const struct order *order) {
    return g->by_position && order->walk == ROWS && order->chunk_size <= order->lines_per_carry &&
           !g->accumulates && g->repeats == 1;
}

// Whether dscale and dshift are made in the merge, from each sample's own sets.
static inline bool merges_samples(const struct geometry *g, const struct order *order) {
    return is_modulated(g) && !order->short_sample;
}

static inline bool merges_totals(const struct geometry *g, const struct order *order,
                                 const struct schedule *s) {
    return writes_totals(g) && !has_batch_totals(g) &&
           (s->sets > 1 || merges_samples(g, order) || s->grouping == BY_SAMPLE);
}
// Those of a channel are few, and may need the range of a double.
static inline normkit_dtype set_totals_type(const struct geometry *g) {
    return g->by_position ? g->arithmetic : NORMKIT_F64;
}
static inline int totals_of(const struct geometry *g) {
    return count_totals(is_plain(g) ? PLAIN : 0);
}

void normkit_finish_chunk(const struct worker *w, const struct totals *totals, int64_t set,
                          void *set_totals);
// Adds to a sample's dscale or dshift, from an array of the arithmetic type.
void normkit_accumulate(const struct worker *w, struct vector result, struct range range,
                        const char *values);
// Turns one sample's own sums into its terms of dweight and dbias, and writes its dscale and
// dshift.
void normkit_demodulate(const struct worker *w, int64_t sample, struct range parameters,
                        struct records sums);
enum { WIDEST_MERGE = 256 };
void normkit_merge(const struct worker *w, struct range parameters, const void *set_totals);

// What a call writes without reading x: the results of an empty one, and a batch's own tables.
void normkit_write_constants(const struct geometry *g, const struct addresses *at,
                             const struct loops *loops);

// ---- Helpers ----

static inline double get_real(const struct geometry *g, const void *array, int64_t index) {
    return is_f64(g) ? ((const double *)array)[index] : ((const float *)array)[index];
}

static inline void set_real(const struct geometry *g, void *array, int64_t index, double value) {
    if (is_f64(g))
        ((double *)array)[index] = value;
    else
        ((float *)array)[index] = (float)value;
}

static inline struct factors factors_from(const struct geometry *g, struct factors factors,
                                          int64_t line) {
    factors.data += line * dtype_size(g->arithmetic);
    return factors;
}

// How many positions of each line one row of a column walk has.
static inline int64_t row_positions(const struct worker *w, struct area area) {
    return area.positions.count < w->order->copies ? 1 : w->order->copies * w->order->pixels;
}

static inline struct range statistics_of(const struct geometry *g, struct range band) {
    return g->members == 1 ? band
                           : (struct range){band.first / g->members, band.count / g->members};
}

// The first of the runs of a band's statistics that have equally many values in these positions.
static inline struct equal_counts count_values(struct worker *w, struct range band,
                                               struct range positions) {
    return (struct equal_counts){.values = (double)(positions.count * w->g->members),
                                 .all = statistics_of(w->g, band).count,
                                 .counts = is_padded(w->g) ? normkit_count_valid(w, band, positions)
                                                           : NULL};
}

// The same for what whole statistics' sums are divided by.
static inline struct equal_counts find_divisors(struct worker *w, struct range band) {
    return w->g->is_l2 ? (struct equal_counts){.values = 1, .all = band.count}
                       : count_values(w, band, (struct range){0, w->g->positions});
}

// The parameters of a band whose parameters vary by line.
static inline struct range channels_of(const struct geometry *g, struct range band) {
    return (struct range){band.first < g->parameters ? band.first : band.first % g->parameters,
                          band.count};
}

#endif
