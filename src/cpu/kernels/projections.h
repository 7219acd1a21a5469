// The sums that backward needs. With g = dy * weight, over the n values of a statistic:
//
//     dx = rstd * (g - sum(g) / n - normal * sum(g * normal) / n)
//
// A saved mean is rounded, so it serves only as the shift. The same pass measures the drift that
// this leaves in `normal`, and the offset takes it out.
#ifndef NORMKIT_PROJECTIONS_H
#define NORMKIT_PROJECTIONS_H

#include <math.h>

#include "exact.h"
#include "sums.h"

#define PROJECTION_SUMS(sums)                                                                      \
    ((double *[SUMS]){field(sums, SUM_PRODUCT), field(sums, SUM_DY), field(sums, SUM_NORMAL)})

static void project(const struct tile *tile, const struct factors *factors, struct records sums) {
    sum_function *sum = factors->by_position ? sum_column_weighted : sum_column_gradients;
    if (tile->walk == ROWS)
        sum = factors->plain         ? sum_row_products
              : factors->by_position ? sum_row_weighted
                                     : sum_row_gradients;
    if (factors->activation == NORMKIT_SILU)
        sum = tile->walk == ROWS ? sum_row_smooth : sum_column_smooth;
    else if (factors->activation)
        sum = tile->walk == ROWS ? sum_row_rectified : sum_column_rectified;
    sum(tile, factors, 0, line_count(tile), PROJECTION_SUMS(sums));
}

static void project_positions(const struct tile *tile, const struct factors *factors,
                              struct records sums) {
    sum_across_lines(tile, factors, 0, tile->rows, PROJECTION_SUMS(sums));
}

INLINE void weigh_statistic(const real *weights, const real *offsets, struct weighing job,
                            int64_t first) {
    double *product = field(job.sums, SUM_PRODUCT), *dy = field(job.sums, SUM_DY);
    double *normal = field(job.sums, SUM_NORMAL);
    struct tally products = {0}, gradients = {0}, normals = {0};
    for (int64_t i = 0; i < job.members; i++) {
        tally_add(&products, product[first + i] * weights[first + i], SIMD_F64);
        tally_add(&gradients, dy[first + i] * weights[first + i], SIMD_F64);
        tally_add(&normals, normal[first + i], SIMD_F64);
    }
    const double offset = offsets[first];
    const double drift = job.adds_offset ? -offset : normals.sum * (1 / job.count);
    for (int64_t i = 0; i < job.members; i++) {
        field(job.totals, 0)[first + i] = product[first + i] - drift * dy[first + i];
        field(job.totals, 1)[first + i] = dy[first + i];
        product[first + i] = products.sum;
        dy[first + i] = gradients.sum;
        normal[first + i] = normals.sum;
    }
}

static void weigh_channels(const struct factors *factors, const struct weighing *weighing) {
    const real *weights = factors->weight, *offsets = factors->offset;
    struct weighing job = *weighing;
    if (job.members > 1) {
        for (int64_t first = 0; first < job.lines; first += job.members)
            weigh_statistic(weights, offsets, job, first);
        return;
    }
    job.members = 1; // as a constant
    INDEPENDENT_ITERATIONS
    for (int64_t line = 0; line < job.lines; line++)
        weigh_statistic(weights, offsets, job, line);
}

INLINE bool set_slopes(const struct factors *factors, struct records sums, int64_t lines,
                       double count, bool centred) {
    real *offset = factors->offset, *level = factors->level, *slope = factors->slope;
    const double share = 1 / count, largest = largest_gradient_sum(REAL_TYPE);
    int64_t too_large = 0;
    INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < lines; i++) {
        const double product = field(sums, SUM_PRODUCT)[i],
                     g = centred ? field(sums, SUM_DY)[i] : 0;
        const double drift = centred ? field(sums, SUM_NORMAL)[i] * share : 0;
        offset[i] = (real)-drift;
        level[i] = (real)(-g * share);
        slope[i] = (real)((drift * g - product) * share);
        too_large |= !(fabs(product) + fabs(g) <= largest);
    }
    return !too_large;
}

static bool set_gradient_factors(const struct factors *factors, struct records sums, int64_t lines,
                                 double count, bool centred) {
    return centred ? set_slopes(factors, sums, lines, count, true)
                   : set_slopes(factors, sums, lines, count, false);
}

#endif
