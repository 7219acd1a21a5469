// What the kernels offer the rest of the CPU back end: one table for each instruction set and
// arithmetic type. Arrays given as `void *` hold that type.
#ifndef NORMKIT_KERNELS_H
#define NORMKIT_KERNELS_H

#include "plan.h"

// Rows of adjacent elements. Distances are in bytes.
struct matrix {
    char *data;
    int64_t stride;
    int64_t ahead; // to the data that will be needed next, for prefetching
};

// How far to prefetch into L1 along a row. Outputs need it most: in a model they are seldom in
// cache, and a store that misses holds up all others.
enum { NEAR_AHEAD = 2048 };

// A block of lines and positions, with the same type in all operands.
struct tile {
    int64_t rows, columns;
    struct matrix x, dy, addend, out;
    normkit_dtype type;
    enum walk walk;
    bool stream;     // write `out` past the cache; its elements must then be aligned
    bool repeatable; // `out` replaces no input, so an element may be written twice
};

// The most bytes, in the arithmetic type, that a tile's rows may have if they are summed.
enum { LONGEST_ROW = 65536 };
// The most columns that a tile of a column walk may have.
enum { WIDEST_COLUMNS = 512 };

// It sums strips of a few rows. More would outrun the hardware's prefetchers, and evict each other
// where they lie a power of two apart. Only narrow tiles repay going down several strips at a time.
enum { STRIP_ROWS = 4, NARROW_ROW = 256 };
static inline int64_t strip_depth(int64_t row_bytes) {
    return STRIP_ROWS * (row_bytes <= NARROW_ROW / 2 ? 8 : row_bytes <= NARROW_ROW ? 4 : 1);
}

// Kernels may overwrite this many entries past the last line of a per-line array.
enum { SPARE_LINES = 16 };

// What is known of each line of a tile, and the parameters:
//
//     normal = (x * scale - shift) * gain + offset
//     y      = activation(normal * weight + bias)
//     dx     = (dy * damping * weight + level + normal * slope) * boost * rstd + addend
//
// In the last line, dy has passed back through the activation.
struct factors {
    void *shift, *gain, *offset, *level, *slope;
    const void *weight, *bias;
    bool by_position; // weight and bias have an element for each position, not for each line
    bool plain;       // shift, offset, level and bias are zero, and are not read

    normkit_dtype round_to;        // by position: for normal, where it meets the weight; or 0
    normkit_activation activation; // by line
    double negative_slope;
    bool inference; // then dx has no slope, and an infinite x must not spoil it

    // Powers of two bring extreme lines into range. rstd undoes boost and damping.
    // Unless `rescaled`, these arrays are not read: the powers are 1, and rstd is gain.
    bool rescaled;
    void *scale, *damping, *boost, *rstd;
};

// Some doubles for each line, stored field by field.
struct records {
    double *data;
    int64_t pitch;
};

// A value that must be more precise than a double is the sum of two fields. M2 is the sum of
// squared deviations.
// The last two are the sums that moments are made from.
enum moment_field { MEAN, MEAN_LOW, M2, M2_LOW, RSTD, RAW_SQUARES, RAW_SUM, MOMENT_FIELDS };
enum sum_field { SUM_PRODUCT, SUM_DY, SUM_NORMAL, SUMS, SUM_FIELDS = 2 * SUMS }; // then low parts

static inline double *field(struct records records, int index) {
    return records.data + index * records.pitch;
}

static inline struct records records_from(struct records records, int64_t line) {
    return (struct records){records.data + line, records.pitch};
}

// Past this, a line's dy must be damped, or dx might overflow on its way.
static inline double largest_gradient_sum(normkit_dtype arithmetic) {
    return arithmetic == NORMKIT_F64 ? 0x1p996 : 0x1p100;
}

// What `normalize_rows` needs in order to find statistics, and where it leaves them.
struct row_statistics {
    struct records moments;
    double eps, least_rstd, most_rstd;
    bool centred;
};

// Where rows add each column's dy * normal and, unless plain, dy. They are carried at fixed lines
// of a chunk, so that how it was cut into tiles does not matter. See `carry`.
enum { LINES_PER_CARRY = 64 };
struct column_totals {
    void *high[TOTALS], *low[TOTALS];
    int64_t lines_before; // in the chunk, before the tile
};

// Finds each channel's dweight and dbias from its sums, and then gives every line the weighted sums
// of its whole statistic.
struct weighing {
    struct records sums, totals;
    int64_t lines, members;
    double count;     // of a statistic's values
    bool adds_offset; // the statistics are not x's own, so the factors' offset stands for the drift
};

// sum = x + residual. x has the others' type, or else they have the arithmetic's.
struct addition {
    int64_t rows, columns;
    struct matrix x, residual, sum;
    struct matrix streamed; // optional: a copy of sum, in whole cache lines, past the cache
    normkit_dtype x_type, type, round_to;
};

// A strided block of elements in any type. Distances are in bytes.
struct block {
    char *data;
    normkit_dtype type;
    int64_t rows, columns, row_stride, column_stride;
};

struct kernels {
    normkit_dtype arithmetic;

    // Finds each line's moments, of x * scale. `guess`, if given, is near each mean.
    // Overwrites the factors' shift.
    void (*measure)(const struct tile *, const struct factors *, bool centred, const double *guess,
                    struct records moments);
    // Sets the fields before RSTD to 0.
    void (*clear_moments)(struct records moments, int64_t lines);
    // Joins the moments of `count` more values to those of `into_count`.
    void (*merge_moments)(struct records into, double into_count, struct records from, double count,
                          int64_t lines);
    // Joins each run of `members` records, of `count` values each, into one.
    void (*pool_moments)(struct records into, struct records from, int64_t runs, int64_t members,
                         double count);
    // Sets RSTD, and makes MEAN the nearest double. `scale`, if given, is what x was multiplied by.
    void (*finish_moments)(struct records moments, int64_t lines, double count, double eps,
                           const void *scale);
    // Sets shift, gain and offset, and leaves in slope what gain lost in rounding. Returns false if
    // an RSTD is outside [least, most], or a mean is huge. `count` is 0 unless M2 was measured.
    bool (*set_factors)(const struct factors *, struct records moments, int64_t lines, double count,
                        double least, double most);
    // Must precede `normalize` and `differentiate` if parameters vary by line, unless there is an
    // activation. Makes gain and rstd 1 and offset 0, and points the factors at new parameters.
    // Returns false if some line was too extreme for that: the factors must then become `rescaled`.
    bool (*fold)(struct factors *, int64_t lines, bool backward, void *weight, void *bias);
    void (*normalize)(const struct tile *, const struct factors *);

    // Sums normal without its offset, g, and their product along each line. g is dy, times weight
    // if that is by position. With an activation, normal has its offset and is not summed.
    void (*project)(const struct tile *, const struct factors *, struct records sums);
    // Sums dy and dy * normal across the lines of a column walk, for each position.
    void (*project_positions)(const struct tile *, const struct factors *, struct records sums);
    void (*weigh_channels)(const struct factors *, const struct weighing *);
    // From the sums of g, sets offset, level and slope. Returns false if sums are too large.
    bool (*set_gradient_factors)(const struct factors *, struct records sums, int64_t lines,
                                 double count, bool centred);
    // Writes dx. `totals` is for a row walk with parameters by position, and otherwise NULL.
    void (*differentiate)(const struct tile *, const struct factors *,
                          const struct column_totals *totals);

    // Faster ways through the steps above, for complete rows with parameters by position. Each
    // stops before an extreme line, and returns how many rows it wrote.
    int64_t (*normalize_rows)(const struct tile *, const struct factors *,
                              const struct row_statistics *);
    int64_t (*differentiate_rows)(const struct tile *, const struct factors *, struct records sums,
                                  bool centred, const struct column_totals *);

    void (*add)(const struct addition *);
    // Turns a tile's x, which is a copy of y in the arithmetic type, into deviations from the mean.
    void (*recover)(const struct tile *, const struct factors *, int64_t positions);
    // values = (values + from_one) * (1 + scales) + shifts. The last two are optional.
    void (*modulate)(void *values, const void *scales, const void *shifts, bool from_one,
                     int64_t count);

    // Adds `values`, if given, to `low`; then moves into `high` as much of `low` as it can hold.
    void (*carry)(void *high, void *low, const void *values, int64_t count);

    // Convert between a block and packed rows, `pitch` elements apart, of the arithmetic type.
    void (*widen)(void *to, int64_t pitch, const struct block *from);
    void (*narrow)(const struct block *to, const void *from, int64_t pitch);
    // Writes each of `count` values `copies` times in a row, and up to SPARE_LINES more.
    void (*spread)(void *to, const void *from, int64_t count, int64_t copies);

    // Must follow a thread's last streamed tile.
    void (*fence)(void);
};

#endif
