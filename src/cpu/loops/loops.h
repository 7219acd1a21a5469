// What the loops offer the steps. They touch nothing but what their arguments name.
//
// Tile loops go over the data, and are compiled for each instruction set and storage type. Line
// loops go over numbers of which each line has one, and are compiled for each instruction set and
// arithmetic type. Arrays given as `void *` hold the arithmetic type.
#ifndef NORMKIT_LOOPS_H
#define NORMKIT_LOOPS_H

#include "math/dtype.h"
#include "math/totals.h"

// ---- Numbers for each line ----

// math/factors.h has the formulas.
enum factor {
    CENTRE,
    PRESCALE,
    GAIN,
    OFFSET,
    RSTD,
    LEVEL,
    SLOPE,
    WEIGHT, // these two only if parameters vary by line
    BIAS,
    GAIN_LOW, // what gain lost in rounding
    DAMPING,
    BOOST, // multiplies dx, where rstd alone would overflow
    FACTORS
};

// Sets of them have a bit for each.
enum {
    NORMALIZER = 1 << CENTRE | 1 << GAIN | 1 << OFFSET,
    FOR_EXTREMES = 1 << PRESCALE | 1 << DAMPING | 1 << BOOST, // set only if factors are `extreme`
};

// An array for each factor, `pitch` bytes apart.
struct factors {
    char *data;
    int64_t pitch;
    bool extreme;
};

static inline void *factor(struct factors factors, enum factor which) {
    return factors.data + which * factors.pitch;
}

// An array of doubles for each field, `pitch` elements apart. With f64 arithmetic, a sum's field
// has a twin, LOW_PART of it, for what the sum lost in rounding.
struct records {
    double *data;
    int64_t pitch;
};

#define LOW_PART(field) (-1 - (field))
enum moment_field { SQUARES, SUM, SUMMED_ABOUT };    // of x - centre; and that centre
enum projection_field { PRODUCT, GRADIENT, NORMAL }; // sums of g * normal, g and normal
enum { SUM_FIELDS = 3 };
enum statistic_field { MEAN, MEAN_LOW, VARIANCE, EXACT_RSTD, STATISTIC_FIELDS };

static inline double *field(struct records records, int which) {
    return records.data + which * records.pitch;
}

static inline struct records records_from(struct records records, int64_t index) {
    return (struct records){records.data + index, records.pitch};
}

// ---- Tiles ----

// Rows of adjacent elements. Distances are in bytes.
struct matrix {
    char *data;
    int64_t stride;
    int64_t ahead; // to the data that will be needed next, for prefetching
};

// A byte for each element of a tile, or for each row: -1 if it is valid, and 0 for padding. Without
// any padding it has no data. A loop may read up to WIDEST_VECTOR bytes past a row.
struct mask {
    const char *data;
    int64_t stride; // 0 if the rows share their bytes
    bool by_column;
};

// What a loop computes. The usual combinations have loops of their own, and the others share one
// that tests these bits as it runs. Both give the same result.
enum form {
    BY_COLUMNS = 1 << 0,  // a line is a column of the tile, and not a row
    BY_POSITION = 1 << 1, // weight and bias have an element for each position, and not each line
    PLAIN = 1 << 2,       // RMSNorm without a bias: centre, offset, level and bias are left out
    ROUNDS = 1 << 3,      // normal is rounded before it meets the weight
    RECTIFIES = 1 << 4,   // a ReLU or leaky ReLU follows
    SMOOTH = 1 << 5,      // SiLU follows
    MASKED = 1 << 6,      // there is padding. Loops that activate look for it as they run.
    EXTREME = 1 << 7,     // some line needs prescale, damping or boost, or could not be folded
};

// What stays the same for all tiles of a call.
struct formula {
    unsigned form;
    normkit_dtype round_to;
    bool leaks, inference; // in inference dx has no slope, and a NaN in x must not spoil it
    double negative_slope;
    int64_t strip_rows; // how many rows `apply` takes at each column before it moves on
    // For `quantize`: a row's blocks of codes lie `block_stride` bytes apart.
    normkit_dtype codes;
    bool finds_scales;
    int64_t block_size, block_stride;
};

// Some lines and positions, with the same storage type in all operands.
struct tile {
    int64_t rows, columns;
    struct matrix x, dy, addend, out;  // addend.data may be NULL
    struct matrix shortcut, dshortcut; // only for a form that activates; either may have no data
    struct matrix scales;              // only for `quantize`: a float for each block, with no gaps
    struct mask mask;
    struct factors factors;    // from the first line on
    const char *weight, *bias; // by position, from the first position on
    // Where rows have parameters of their own, as tokens or groups do, the distance in bytes to
    // each row's. It is also that to its pending totals. Otherwise NULL.
    const int64_t *parameter_offsets;
    const struct formula *formula;
    bool stream; // write `out` past the cache
};

static inline int64_t parameter_offset(const struct tile *tile, int64_t row) {
    return UNLIKELY(tile->parameter_offsets) ? tile->parameter_offsets[row] : 0;
}

enum {
    WIDEST_SUM = 512,    // the most columns that may be summed down
    LONGEST_SUM = 65536, // the most bytes of the arithmetic type that may be summed along a row
    // Sums down columns move to doubles after this many rows, and dweight and dbias of rows after
    // this many terms. Tiles must not be cut between.
    ROWS_PER_CARRY = 32,
    TERMS_PER_CARRY = 64,
    CACHE_LINE = 64,
};

// The first two are moments, and the rest take dy.
enum terms {
    POWERS,     // of each line: x * x and x
    DEVIATIONS, // the same of x - centre
    // Of each line: g * normal, g and normal. g is dy, times the weight if that is by position.
    // normal has no offset, unless there is an activation.
    PROJECTIONS,
    POSITION_TOTALS, // of each position, across the lines of a column walk: dy * normal and dy
};

// How many of those sums a loop makes. With an activation, normal's own sum has no use.
static inline int count_sums(unsigned form, enum terms terms) {
    return form & PLAIN ? 1 : terms == PROJECTIONS && !(form & (RECTIFIES | SMOOTH)) ? 3 : 2;
}

// A plain call has no dbias.
static inline int count_totals(unsigned form) { return form & PLAIN ? 1 : TOTALS; }

// Where rows with parameters by position add up dweight and dbias, as they write dx.
struct row_totals {
    struct records sums;        // without data if the chunk is so short that `pending` holds it all
    void *pending[TOTALS];      // zeros, or the sums since the last carry
    int64_t count, runs, pitch; // of each: so many runs of `count`, `pitch` elements apart
    int64_t lines_before, lines; // in the chunk: before the tile, and in all
    int64_t lines_per_carry;
};

// A strided block of elements. Distances are in bytes.
struct block {
    char *data;
    normkit_dtype type;
    int64_t rows, columns, row_stride, column_stride;
};

// Copies between a block and rows of the arithmetic type, `pitch` bytes apart.
typedef void copy_loop(const struct block *block, char *packed, int64_t pitch);

// sum = x + residual. If `wide`, all but x are in the arithmetic type.
struct addition {
    int64_t rows, columns;
    struct matrix x, residual, sum;
    struct matrix streamed; // optional: a copy of sum, in whole cache lines, past the cache
    // With dropout, x counts only where it is kept, and times `gain`.
    struct mask kept;
    double gain;
    bool lacks_residual; // as in backward, which only drops
    bool wide;
    normkit_dtype round_to; // or 0
};

// How often a line may be summed again about a better centre. A constant one takes the most: once
// to come near, once to hit the value, and once to confirm it.
enum { MOST_REPEATS = 3 };

// Adds to `sums`, or if `first` overwrites them.
typedef void sum_loop(const struct tile *, enum terms, struct records sums, bool first);

// LayerNorm with a bias, or RMSNorm without one. The weight and bias have the arithmetic type, or
// the row's own.
struct one_row {
    const char *x, *weight, *bias;
    char *y;
    int64_t length;
    double eps;
    bool narrow_parameters;
    double mean, rstd; // results
};

// For rows whose centre is 0, without a rounding. The portable loops have none of these.
struct usual_row_loops {
    // Gives the tile its weight and bias as write_and_sum takes them, perhaps as copies in `room`.
    void (*arrange_parameters)(struct tile *, void *room);
    // Writes the tile's y, and sums the POWERS of as many rows after it.
    void (*write_and_sum)(const struct tile *, struct records sums);
    // Returns false, having written nothing, if the row is off centre or extreme.
    bool (*normalize_row)(struct one_row *);
};

typedef void normalize_loop(const struct tile *);
typedef void differentiate_loop(const struct tile *, const struct row_totals *); // or NULL

struct copy_loops {
    void (*add)(const struct addition *);
    copy_loop *widen, *narrow;
    void (*fence)(void); // must follow a thread's last streamed tile
};

// ---- Line loops ----

// How the numbers of `count` owners spread over a longer array: each takes `adjacent` entries in a
// row, and the whole pattern comes `copies` times.
struct repeat {
    int64_t count, adjacent, copies;
};

// From each channel's projections to its dweight and dbias, and to the weighted sums of its whole
// statistic, which take the projections' place.
struct weighing {
    struct records sums, totals;
    struct factors factors;
    int64_t lines, members;
    double per_value; // 1 / the number of a statistic's values
    bool adds_offset; // the statistics are not x's own, so their offset is right as it is
};

// Each matrix has a row of `count` reals for each of some samples, at any alignment.
struct modulation {
    int64_t samples, count;
    const void *weight, *bias;    // one row for all
    struct matrix scales, shifts; // either may have no data
    struct matrix from[TOTALS], to[TOTALS];
};

// out = activation(z) * gate_activation(gate), all in the arithmetic type. A prologue is
// the same, with x as z. Given dy, it finds gradients instead: `out` is then z's plus `addend`.
// Only z and `out` must have data, and an output may be one of the inputs.
struct epilogue {
    int64_t rows, columns;
    struct matrix z, gate, dy, addend, out, dgate;
    struct mask mask;
    // The loop is slow enough to hide the wait for the next tile's inputs, of any type.
    struct upcoming {
        uintptr_t data;
        int64_t stride, size;
    } upcoming[3];
    normkit_activation activation, gate_activation;
    double negative_slope;
};
typedef void epilogue_loop(const struct epilogue *);

// All steps for a tile of whole rows, a batch at a time while it is in L1.
enum { LARGEST_BATCH = 64 };
struct whole_rows {
    const struct loops *loops;
    bool quantizes;
    int64_t batch;
    bool centred;
    double eps, *mean, *rstd; // forward writes the two, for each row
    bool pipelines;           // forward may write a batch while it sums the next
    void *room;               // which in bf16 takes twice a row of reals, in whole vectors
    bool keeps_offset;        // for backward's set_slopes
};

struct line_loops {
    // Adds up the sums of each owner's entries. If it has several adjacent ones, `into` may be
    // `from`.
    void (*join)(struct records into, struct records from, int fields, struct repeat);
    void (*spread)(void *to, const void *from, struct repeat);
    // Adds `values` to a field of sums, or if `first` overwrites it.
    void (*tally)(struct records sums, int which, const double *values, int64_t count, bool first);

    // The same for values of the arithmetic type.
    void (*carry)(struct records sums, int which, const void *values, int64_t count, bool first);

    // Sets each centre to a sum over the number of its values.
    void (*average)(void *centres, const double *sums, int64_t count, double values);
    // Notes the centres in the moments, and moves those that lie too far from the mean. Returns a
    // range that holds all that moved.
    struct range (*recentre)(struct records moments, void *centres, int64_t count, double values);
    void (*merge)(struct records into, double into_values, struct records from, double values,
                  int64_t count);
    // From moments to statistics. `prescales` may be NULL.
    void (*settle)(struct records statistics, struct records moments, int64_t count, double values,
                   double eps, const void *prescales);
    // Sets EXACT_RSTD from VARIANCE.
    void (*settle_running)(struct records statistics, int64_t count, double eps);
    // Sets the factors up to RSTD. Returns whether all statistics are ordinary.
    bool (*set_factors)(struct factors, struct records statistics, int64_t count);

    void (*weigh)(const struct weighing *);
    // Sets LEVEL, SLOPE and perhaps OFFSET. Returns false if some line needs damping.
    bool (*set_slopes)(struct factors, struct records sums, int64_t count, double per_value,
                       bool centred, bool keeps_offset);
    // Where parameters vary by line and there is no activation, the loops expect gain, offset and
    // rstd to have gone into the other factors. Returns false if some line was too extreme for it.
    bool (*fold)(struct factors, int64_t count, bool backward);

    // These stop before a batch with an extreme line, and return how many rows they wrote.
    int64_t (*normalize_rows)(const struct tile *, const struct whole_rows *);
    int64_t (*differentiate_rows)(const struct tile *, const struct whole_rows *,
                                  const struct row_totals *);

    // Turns a tile's x, which is a copy of y in the arithmetic type, into the normalized values.
    void (*recover)(const struct tile *, int64_t positions);
    void (*add_one)(void *values, int64_t count);
    // Writes each sample's own weight and, unless `bias` is NULL, its bias.
    void (*modulate)(const struct modulation *);
    // Turns each sample's own totals into its dscale and dshift, and adds its terms of dweight and
    // dbias to the chunk's, whose `lines` count samples. It needs a bias and scales.
    void (*demodulate)(const struct modulation *, const struct row_totals *);
    // Writes a byte for each of x's elements, which says whether dropout keeps it.
    void (*draw)(char *kept, struct range elements, uint64_t seed, double dropout);
};

// For any block, element by element.
struct element_loops {
    copy_loop *widen, *narrow;
};

// For one type. Only f32 and f64 have the last three, and f64 has no `quantize`. What the
// build leaves out is NULL, but f64 keeps its `elements`, for the statistics.
struct loops {
    sum_loop *measure, *project; // of the terms without dy, and with it
    normalize_loop *normalize;
    differentiate_loop *differentiate;
    const struct usual_row_loops *usual_rows;
    const struct copy_loops *copy;
    normalize_loop *quantize;
    const struct line_loops *lines;
    epilogue_loop *epilogue;
    const struct element_loops *elements;
};

// The build names each of those, as in normkit_measure_avx2_bf16, by defining VARIANT.
#define JOIN_NAME(job, variant) normkit_##job##_##variant
#define LOOPS_NAME(job, variant) JOIN_NAME(job, variant)

#endif
