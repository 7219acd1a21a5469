// Counts how a call divides among many threads, on a machine with any number of cores. The linker
// sends the library's calls of normkit_loops here, to loops that count their bytes.
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/dispatch.h"
#include "native.h"

enum { MOST_THREADS = 256, MOST_PHASES = 8 };

// A phase lasts from one barrier to the next.
static int64_t bytes_moved[MOST_PHASES][MOST_THREADS];
static _Thread_local int phase;

static const struct loops *real;
static const struct line_loops *real_lines;
static int64_t element;

static void count(int64_t bytes) { bytes_moved[phase][omp_get_thread_num()] += bytes; }
static void count_tile(const struct tile *tile, int tensors) {
    count(tensors * tile->rows * tile->columns * element);
}

static void measure(const struct tile *tile, enum terms terms, struct records sums, bool first) {
    count_tile(tile, 1);
    real->measure(tile, terms, sums, first);
}

static void project(const struct tile *tile, enum terms terms, struct records sums, bool first) {
    count_tile(tile, 2);
    real->project(tile, terms, sums, first);
}

static void normalize(const struct tile *tile) {
    count_tile(tile, 2);
    real->normalize(tile);
}

static void differentiate(const struct tile *tile, const struct row_totals *totals) {
    count_tile(tile, 3);
    real->differentiate(tile, totals);
}

// These three merge the sums of parts and chunks.
static void tally(struct records sums, int which, const double *values, int64_t n, bool first) {
    count(n * (int64_t)sizeof(double));
    real_lines->tally(sums, which, values, n, first);
}

static void carry(struct records sums, int which, const void *values, int64_t n, bool first) {
    count(n * (int64_t)sizeof(float));
    real_lines->carry(sums, which, values, n, first);
}

static void merge(struct records into, double into_values, struct records from, double values,
                  int64_t n) {
    count(n * SUM_FIELDS * (int64_t)sizeof(double));
    real_lines->merge(into, into_values, from, values, n);
}

static struct loops counting[NORMKIT_F64 + 1];

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
const struct loops *__real_normkit_loops(void);
const struct loops *__wrap_normkit_loops(void) { return counting; }

static void start_counting(normkit_dtype type) {
    static const struct usual_row_loops none;
    static struct line_loops lines;
    memcpy(counting, __real_normkit_loops(), sizeof counting);
    real = &__real_normkit_loops()[type];
    // NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
    real_lines = counting[NORMKIT_F32].lines;
    element = dtype_size(type);
    lines = *real_lines;
    lines.tally = tally;
    lines.carry = carry;
    lines.merge = merge;
    counting[type] =
        (struct loops){measure,    project,        normalize, differentiate,  &none,
                       real->copy, real->quantize, NULL,      real->epilogue, real->elements};
    counting[NORMKIT_F32].lines = &lines;
    memset(bytes_moved, 0, sizeof bytes_moved);
}

static void barrier(void *host) {
    phase++;
#pragma omp barrier
}

struct division {
    int64_t bytes, busiest_bytes; // the second adds up the busiest thread of each phase
    int64_t barriers, scratch;
};

// Runs the workload in so many shares. Returns the error's text, or NULL.
EXPORT const char *bench_divide(const struct workload *w, int64_t threads,
                                struct division *result) {
    size_t scratch = 0;
    normkit_context context = normkit_make_share_context(0, threads, barrier, NULL);
    context.workspace_query = &scratch;
    if (threads > MOST_THREADS || run_workload(&context, w) != NORMKIT_OK)
        return threads > MOST_THREADS ? "too many threads" : normkit_last_error();
    context.workspace_query = NULL;
    context.workspace = malloc(scratch + 1);
    context.workspace_size = scratch;
    start_counting((normkit_dtype)w->dtype);

    int failures = 0, barriers = 0;
#pragma omp parallel num_threads(threads) firstprivate(context) reduction(+ : failures) reduction(max : barriers)
    {
        phase = 0;
        context.share = omp_get_thread_num();
        failures += omp_get_num_threads() != threads || run_workload(&context, w) != NORMKIT_OK;
        barriers = phase;
    }
    free(context.workspace);
    *result = (struct division){0, 0, barriers, (int64_t)scratch};
    for (int i = 0; i <= barriers; i++) {
        int64_t busiest = 0;
        for (int thread = 0; thread < threads; thread++) {
            result->bytes += bytes_moved[i][thread];
            busiest = most(busiest, bytes_moved[i][thread]);
        }
        result->busiest_bytes += busiest;
    }
    return failures ? "a share failed" : NULL;
}
