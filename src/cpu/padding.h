// Padding: the mask of a tile, and how many of a statistic's values are valid.
#ifndef NORMKIT_PADDING_H
#define NORMKIT_PADDING_H

#include "tiles.h"

struct mask normkit_open_mask(struct worker *w, struct area area);

// A worker's.
struct counts {
    // For each of a band's statistics: the last answer, and sums over windows and over parts.
    double *asked, *guessed, *merged;
    struct area held; // what that answer is for
    // Where lines share their mask, the counts of its parts and then of the whole, or -1.
    double *of_parts;
    const char *mask;
};

// For each of the band's statistics. The result lasts until the next call.
const double *normkit_count_valid(struct worker *w, struct range band, struct range positions);

// Whether lines of one sample all have the same mask, as is usual.
bool normkit_share_mask(const struct geometry *g, struct range lines);

// How many of a channel's instances have enough values for this running statistic.
int64_t normkit_count_instances(const struct geometry *g, const struct addresses *at,
                                int64_t channel, int total);

// The line loops take one count for all their statistics, so they go by runs of equal ones. Without
// padding there is one run, and no `counts`.
struct equal_counts {
    struct range statistics;
    double values; // at least 1, since the sums of no values are 0
    int64_t all;
    const double *counts;
};

static inline bool next_run(struct equal_counts *run) {
    const int64_t first = end_of(run->statistics);
    int64_t end = run->counts ? first : run->all;
    while (end < run->all && run->counts[end] == run->counts[first])
        end++;
    if (run->counts && end > first)
        run->values = run->counts[first] > 1 ? run->counts[first] : 1;
    run->statistics = (struct range){first, end - first};
    return end > first;
}

#define FOR_EACH_RUN(run, first) for (struct equal_counts run = (first); next_run(&run);)

#endif
