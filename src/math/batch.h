// The arithmetic of a BatchNorm across processes, one channel at a time, for CPUs and GPUs.
//
// A channel's moments hold the standard deviation rather than the sum of squares, which f64 data
// could overflow.
#ifndef NORMKIT_BATCH_H
#define NORMKIT_BATCH_H

#include <math.h>
#include <string.h>

#include "moments.h"
#include "totals.h"

enum { MOMENT_ROWS = 4 };

// Rows of doubles with a column for each channel, from one or more parts of a batch.
struct table {
    char *data;
    int64_t parts, part_stride, row_stride, channel_stride;
};

struct channel_moments {
    double count, mean, mean_low, deviation;
};

EVERYWHERE char *table_at(const struct table *table, int64_t part, int row, int64_t channel) {
    return table->data + part * table->part_stride + row * table->row_stride +
           channel * table->channel_stride;
}

EVERYWHERE double read_table(const struct table *table, int64_t part, int row, int64_t channel) {
    double value;
    memcpy(&value, table_at(table, part, row, channel), sizeof value);
    return value;
}

EVERYWHERE struct channel_moments read_moments(const struct table *table, int64_t part,
                                               int64_t channel) {
    const struct channel_moments moments = {
        read_table(table, part, 0, channel), read_table(table, part, 1, channel),
        read_table(table, part, 2, channel), read_table(table, part, 3, channel)};
    return moments;
}

EVERYWHERE void write_moments(const struct table *table, int64_t channel,
                              struct channel_moments moments) {
    memcpy(table_at(table, 0, 0, channel), &moments.count, sizeof(double));
    memcpy(table_at(table, 0, 1, channel), &moments.mean, sizeof(double));
    memcpy(table_at(table, 0, 2, channel), &moments.mean_low, sizeof(double));
    memcpy(table_at(table, 0, 3, channel), &moments.deviation, sizeof(double));
}

// A power of two that lets values of this size, and their differences, be squared.
EVERYWHERE double scale_for_squares(double size) {
    return size > 0x1p450 ? 0x1p-600 : size < 0x1p-400 ? 0x1p600 : 1;
}

// From the mean and variance of x * prescale.
EVERYWHERE struct channel_moments make_channel_moments(double count, double mean, double mean_low,
                                                       double variance, double prescale) {
    double low = 0;
    const double high = add_exactly(mean, mean_low, &low);
    const struct channel_moments moments = {count, high / prescale, low / prescale,
                                            sqrt(variance) / prescale};
    return moments;
}

// An absent table has no parts.
EVERYWHERE struct channel_moments merge_parts(const struct table *table, int64_t channel) {
    const int64_t parts = table->data ? table->parts : 0;
    struct channel_moments merged = {0, 0, 0, 0};
    double count = 0, size = 0;
    for (int64_t part = 0; part < parts; part++) {
        const struct channel_moments m = read_moments(table, part, channel);
        count += m.count;
        size = fmax(size, fmax(fabs(m.mean), m.deviation));
        if (m.count > merged.count)
            merged = m;
    }
    if (count == merged.count)
        return merged;

    // The first round finds the mean, and the second the spread about it.
    const double scale = scale_for_squares(size);
    struct moments all = {merged.mean * scale, 0, 0, 0};
    for (int round = 0; round < 2; round++) {
        struct tally sum = {0, 0}, squares = {0, 0};
        all.centre += all.sum / count;
        for (int64_t part = 0; part < parts; part++) {
            const struct channel_moments m = read_moments(table, part, channel);
            const double low = m.mean_low * scale, deviation = m.deviation * scale;
            const struct moments own = {m.mean * scale, low * m.count,
                                        exact_fma(deviation, deviation, low * low) * m.count, 0};
            const struct moments moved = move_moments(own, m.count, all.centre, true);
            tally_add(&sum, moved.sum, true);
            tally_add(&squares, moved.squares, true);
        }
        all.sum = sum.sum;
        all.squares = squares.sum;
    }
    const struct spread spread = find_spread(all, 1 / count, true);
    return make_channel_moments(count, spread.mean, spread.mean_low, spread.m2 / count, scale);
}

EVERYWHERE double rstd_of(struct channel_moments moments, double eps) {
    const double scale = scale_for_squares(fmax(moments.deviation, sqrt(eps)));
    const double deviation = moments.deviation * scale;
    return scale / sqrt(exact_fma(deviation, deviation, eps * scale * scale));
}

// The batch's mean if `total` is 0, and otherwise its variance, for the running statistics.
EVERYWHERE double batch_statistic(struct channel_moments m, int total, bool unbiased) {
    return total == 0 ? m.mean : m.deviation * m.deviation * variance_share(m.count, 1, unbiased);
}

#endif
