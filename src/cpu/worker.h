// One thread's share of a call, and the steps that it takes on a band of lines.
#ifndef NORMKIT_WORKER_H
#define NORMKIT_WORKER_H

#include <stdatomic.h>
#include <string.h>

#include "arena.h"
#include "kernels/kernels.h"
#include "schedule.h"

enum reduction { MOMENTS, PROJECTIONS };
enum { STORED_FIELDS = M2_LOW + 1 }; // of a finished part; projections need fewer

// The per-line arrays of `struct factors`, which lie one after another.
enum { USUAL_FACTORS = 5, ALL_FACTORS = 9 };

// What all workers of a call share.
struct job {
    const struct plan *plan;
    struct schedule schedule;
    const struct kernels *kernels, *f64_kernels;

    // How many units of each worker's share have been taken up, in the current pass.
    struct progress {
        _Alignas(64) _Atomic int64_t taken;
    } * progress;

    char *partial_totals; // [chunk][total][parameter], if they are merged
    // What a split schedule passes from step to step:
    double *part_records; // [part][field][line]
    char *factors;        // [factor][line]
    bool *rescaled;       // [line]

    char *scratch; // each worker's own
    int64_t scratch_bytes;
};

struct worker {
    const struct job *job;

    // The band in hand, and where the next one starts.
    struct range band;
    int64_t next_line;
    int64_t pitch; // of the per-line arrays
    struct records band_records, part_records, leaf_records;
    struct factors factors;
    // The same for each column, where a line has several. The parameters follow the factors.
    struct records column_records;
    char *column_factors;

    char *staging[OPERANDS];
    // The last tile's x and dy, so that a second pass over it need not copy them again.
    struct held {
        struct range lines;
        int64_t position;
        struct matrix matrix;
    } held[DY + 1];
    bool summed; // the band's residual has been added, and the sum stored
    struct records position_sums;

    struct {
        struct range window;
        int64_t sample;
        char *weight, *bias, *scale, *shift;
    } parameters;

    struct {
        struct range window;
        char *high[TOTALS], *low[TOTALS], *own_high[TOTALS];
    } totals;
};

static inline int total_count(const struct plan *plan) { return is_plain(plan) ? 1 : TOTALS; }

// Whether the kernels need a copy of a parameter, or a stand-in for an absent one.
static inline bool converts(const struct job *job, const struct vector *parameter) {
    const int64_t size = dtype_size(job->plan->arithmetic);
    return !parameter->data || parameter->type != job->plan->arithmetic ||
           parameter->axes.rank > 1 || parameter->axes.at[0].stride != size ||
           ((uintptr_t)parameter->data & (uintptr_t)(size - 1)) != 0 ||
           job->schedule.replicas > 1 || job->plan->modulated || job->plan->zero_centred;
}

static inline bool reads_bias(const struct plan *plan) {
    return plan->backward ? plan->activation || plan->from_output : !is_plain(plan);
}

// Whether dx does not depend on x, which then need not be read, and whose NaNs must not spread.
static inline bool ignores_x(const struct plan *plan) {
    return plan->backward && plan->inference && !plan->activation;
}

// A rounding's type, or 0 if it would change nothing.
static inline normkit_dtype if_narrower(const struct plan *plan, normkit_dtype type) {
    return type && dtype_size(type) < dtype_size(plan->arithmetic) ? type : 0;
}

// `replicas` is a power of two.
static inline void replicate(char *array, int64_t bytes, int64_t replicas) {
    for (; replicas > 1; replicas /= 2, bytes *= 2)
        memcpy(array + bytes, array, (size_t)bytes);
}

// ---- scratch.c ----

// Places the job's arrays and returns their size.
int64_t normkit_place_scratch(struct job *job, struct arena arena);
void normkit_start_worker(struct worker *worker, const struct job *job, int64_t index);

// ---- staging.c ----

// Convert between a vector and an array in the arithmetic type of `kernels`.
void normkit_read_vector(const struct kernels *kernels, const struct vector *vector,
                         struct range range, void *to);
void normkit_write_vector(const struct kernels *kernels, const struct vector *vector,
                          struct range range, const void *from);

// A kernel call's arguments: the tile, and the factors from its first line on.
struct slice {
    struct range lines, positions;
    int64_t replicas;
    struct tile tile;
    const struct factors *factors;
    struct factors moved_factors;
};

// Prepares the slice that starts `line` lines into the band, with the operands before `end`.
void normkit_open_slice(struct worker *worker, int64_t line, struct range positions,
                        enum operand_index end, struct slice *slice);
// Copies staged outputs to their places.
void normkit_store_slice(struct worker *worker, const struct slice *slice);
// Repeats the band's factors for each replica.
void normkit_replicate_factors(struct worker *worker);

// ---- parameters.c ----

// Points the worker's factors at the parameters for its band and these positions.
void normkit_load_parameters(struct worker *worker, struct range positions);

// ---- reduce.c ----

// Reduces one part of the band and stores it in the job, for a split schedule.
void normkit_store_part(struct worker *worker, enum reduction reduction, int64_t part);
// Reduces all of each line into the band's records, from stored parts if `stored`.
void normkit_reduce_band(struct worker *worker, enum reduction reduction, bool stored);
// Finds the moments of each of the band's groups, in the part records. `scales` has one for each.
void normkit_measure_groups(struct worker *worker, void *scales, bool stored);

// ---- statistics.c ----

// Sets the band's shift, gain and offset, and writes the statistics that the call returns.
void normkit_find_statistics(struct worker *worker);
// The same for the tile's first rows, which it also normalizes. Returns their number.
int64_t normkit_normalize_rows(struct worker *worker, const struct tile *tile);
// Lets the band use the factors for rescaled lines, which start as having no effect.
void normkit_allow_rescaling(struct worker *worker);

// ---- gradients.c ----

static inline bool needs_projections(const struct job *job) {
    return job->plan->backward && (!has_foreign_statistics(job->plan) || job->schedule.has_totals);
}

// Sets the band's level and slope, and adds to the totals if parameters vary by line.
void normkit_find_gradients(struct worker *worker);

// ---- apply.c ----

// Comes before the band's leaves are written. It uses up the factors and the leaf records.
void normkit_prepare_output(struct worker *worker);
// Writes the band's output for one leaf, and adds to the totals if parameters vary by position.
void normkit_apply_leaf(struct worker *worker, struct range leaf);

// Does every step for as many of the band's lines as are ordinary, and returns their number.
int64_t normkit_pipeline_band(struct worker *worker);

// ---- totals.c ----

// Between these two, a worker adds one chunk's terms to a window of totals.
void normkit_open_totals(struct worker *worker, int64_t chunk, struct range window);
void normkit_close_totals(struct worker *worker);
// Adds `values`, if given, to a range of one total, and carries.
void normkit_add_to_total(struct worker *worker, int total, struct range range, const void *values);
// Adds up the chunks' partial totals in order, and writes the result.
enum { WIDEST_MERGE = 256 };
void normkit_merge_totals(struct worker *worker, struct range window);

// ---- sync.c ----

void normkit_write_batch_totals(const struct kernels *f64_kernels, const struct plan *plan);
void normkit_merge_parts(const struct plan *plan);

// ---- Per-line values in the arithmetic type ----

static inline double get_real(const struct plan *plan, const void *array, int64_t index) {
    return plan->arithmetic == NORMKIT_F64 ? ((const double *)array)[index]
                                           : ((const float *)array)[index];
}

static inline void set_real(const struct plan *plan, void *array, int64_t index, double value) {
    if (plan->arithmetic == NORMKIT_F64)
        ((double *)array)[index] = value;
    else
        ((float *)array)[index] = (float)value;
}

// The parameters of a band whose parameters vary by line.
static inline struct range band_channels(const struct worker *worker) {
    return (struct range){worker->band.first % worker->job->plan->parameters, worker->band.count};
}

static inline void point_factors(struct factors *factors, char *arrays, int64_t spacing) {
    factors->shift = arrays;
    factors->gain = arrays + spacing;
    factors->offset = arrays + 2 * spacing;
    factors->level = arrays + 3 * spacing;
    factors->slope = arrays + 4 * spacing;
    factors->scale = arrays + 5 * spacing;
    factors->damping = arrays + 6 * spacing;
    factors->boost = arrays + 7 * spacing;
    factors->rstd = arrays + 8 * spacing;
}

#endif
