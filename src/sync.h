// The arithmetic of a BatchNorm across processes, one channel at a time, for CPUs and GPUs.
//
// Moments hold the standard deviation rather than M2, which f64 data could overflow.
#ifndef NORMKIT_SYNC_H
#define NORMKIT_SYNC_H

#include <math.h>
#include <string.h>

#include "exact.h"
#include "plan.h"

enum { MOMENT_ROWS = 4 };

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

// Chan's formula for all parts at once. An absent table has no parts.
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
    double mean = merged.mean * scale, distance = 0, variance = 0;
    for (int round = 0; round < 2; round++) {
        struct tally gaps = {0, 0}, squares = {0, 0};
        mean += distance;
        for (int64_t part = 0; part < parts; part++) {
            const struct channel_moments m = read_moments(table, part, channel);
            const double gap = (m.mean * scale - mean) + m.mean_low * scale;
            const double deviation = m.deviation * scale;
            tally_add(&gaps, gap * m.count, true);
            tally_add(&squares, fma(deviation, deviation, gap * gap) * m.count, true);
        }
        distance = gaps.sum / count;
        variance = squares.sum / count - distance * distance;
    }
    merged.count = count;
    merged.mean = add_exactly(mean, distance, &merged.mean_low) / scale;
    merged.mean_low /= scale;
    merged.deviation = sqrt(variance < 0 ? 0 : variance) / scale;
    return merged;
}

EVERYWHERE double rstd_of(struct channel_moments moments, double eps) {
    const double scale = scale_for_squares(fmax(moments.deviation, sqrt(eps)));
    const double deviation = moments.deviation * scale;
    return scale / sqrt(fma(deviation, deviation, eps * scale * scale));
}

// Whether the totals are the whole batch's, and so come from the tables and not from x.
EVERYWHERE bool has_batch_totals(const struct plan *plan) {
    return plan->moments.data && (!plan->backward || plan->gradient_sums.data);
}

// Stores the sum for one of them. Returns false if the total must stay as it is.
EVERYWHERE bool find_batch_total(const struct plan *plan, int total, int64_t channel, double *sum) {
    if (plan->backward) {
        *sum = read_table(&plan->gradient_sums, 0, total, channel);
        return true;
    }
    const struct channel_moments m = read_moments(&plan->moments, 0, channel);
    const double divisor = fmax(m.count - plan->unbiased_variance, 1.0);
    *sum = total == 0 ? m.mean : m.deviation * m.deviation * (m.count / divisor);
    return m.count > 0;
}

#endif
