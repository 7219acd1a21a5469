// What the host tells the kernels.
//
// A block holds a tile of lines and positions in its registers. Its threads form a grid that is
// `width` wide along memory and `height` deep. Each takes a few packs of adjacent elements: in a
// row walk a pack lies along one line, and in a column walk it spans several.
//
// If a tile holds whole statistics, one launch does everything. Otherwise lines are cut into
// chunks: one launch reduces each to a record, one merges the records, and one writes the output.
#ifndef NORMKIT_JOB_H
#define NORMKIT_JOB_H

#include "gpu_call.h"

enum { WARP = 32, PACK_BYTES = 16, MOST_ROW_THREADS = 512, MOST_THREADS = 256 };

// What shared memory holds for a line: sums from each warp, and numbers for the threads to share.
enum { MOST_SUMS = 3, MOST_SHARED_REALS = 12 };

// A column walk first posts every thread's sums. The padding spreads lines over the memory banks.
enum { POSTS_PER_LANE = MOST_THREADS + 8 };
#define COLUMN_SUM_REALS(backward, lanes)                                                          \
    (((backward) ? 3 : 2) * (MOST_THREADS + ((lanes) > 1 ? (lanes)*POSTS_PER_LANE : 0)))

// Backward holds two tensors, and with parameters by position their gradients too.
#define PACKS_PER_THREAD(backward, lanes) (((backward) ? 4 : 8) * ((lanes) == 1 ? 2 : 1))
enum { MOST_HELD_DY_SUMS = 16 };

// What a kernel can do. Each form does all that those before it do, with the same bits, in more
// registers and instructions.
enum form {
    PLAIN,     // dense operands of the packs' type
    FUSED,     // fusions, and 16-bit operands in packs of f32
    FULL,      // gates, shortcuts, groups and all other options, only in packs of f32
    GATHERING, // any strides, alignment and types
    FORMS
};

// For n < 2^31, n / d = ((n * magic >> 32) + n) >> shift.
struct divisor {
    uint32_t magic, shift;
};

// Two axes without a division: offset = index * stride + index / extent * jump.
struct stepper {
    int64_t stride, jump;
    struct divisor by_extent;
};

// Unless `direct`, an operand is gathered element by element, from any type and address.
struct route {
    bool direct;
    struct stepper lines, positions;
};

// A tile's shape depends on one sample's shape and types alone, so neither strides, alignment, the
// batch nor the GPU can change a sample's bits.
struct gpu_schedule {
    enum form form;
    normkit_dtype type;           // of the packs
    int lanes;                    // elements in a pack: 1 if the shape does not allow PACK_BYTES
    normkit_dtype parameter_type; // of weight and bias, if they agree and are not modulated; else 0
    int width, height;
    int spread;         // a row has 2^spread times the threads that it needs, with fewer steps each
    int step_positions; // from one of a thread's packs to its next
    int64_t shared_bytes;
    bool one_scale;                    // a dense form has a single y_scale for all blocks
    bool whole;                        // a tile holds whole statistics
    int64_t chunks, chunk_positions;   // of each line
    double per_value;                  // 1 / the number of a statistic's values
    double largest_rstd;               // 1 / an L2 norm's floor, or else infinite
    double mean_share, variance_share; // of one statistic in the running ones
    int64_t tiles;                     // across the lines that share their parameters
    // Totals by position stay in registers while a block goes through its tiles.
    int64_t tiles_per_block, blocks;
    int64_t runs_per_sample; // a block's run of tiles has one scale and shift
    int64_t partial_rows;    // how many partial sums each total has
    int64_t neighbours;      // blocks side by side in memory: a row's chunks, or all runs
    struct divisor by_neighbours, by_parameters, by_members;
    struct route routes[ROLES];
};

// Quantizing may take one more launch, FIND_LARGEST, before APPLY.
enum stage { WHOLE, REDUCE, FIND_LARGEST, APPLY };

// Records, factors and slopes each take this many numbers of the arithmetic type.
enum { ENTRY_REALS = 4 };

struct gpu_job {
    struct gpu_schedule schedule;
    enum stage stage;

    // In the workspace; NULL if the call has no need of them.
    void *records;    // [line][chunk]
    void *factors;    // [line]
    void *slopes;     // [line]
    int32_t *counts;  // [line][chunk]: of the valid values, with padding
    int32_t *largest; // [block]: magnitudes of a quantized y
    void *partials;   // [row][total][parameter]: of the arithmetic type by position, else doubles

    struct gpu_call call;
};

// What the gathering form takes. The others take the job alone, which is a quarter of the size.
struct job_with_axes {
    struct gpu_job job;
    struct axis lists[MOST_GPU_AXES];
};

// Whether the call needs sums over its lines.
EVERYWHERE bool reduces(const struct gpu_call *call) {
    return !(call->inference || call->moments.data) || (call->backward && has_totals(call));
}

EVERYWHERE bool sums_positions(const struct gpu_call *call) {
    return call->by_position && (has_totals(call) || has_sample_totals(call));
}

// A tile finds its rows' scales by itself if they are whole, and one block each.
EVERYWHERE bool tables_magnitudes(const struct gpu_job *job) {
    return job->call.finds_scales &&
           !(job->schedule.whole && job->call.block_size == job->call.positions);
}

// RMSNorm has no dbias, and is spared its sums.
EVERYWHERE bool sums_dy(const struct gpu_call *call) {
    return call->by_position && (call->totals[1].data || (call->modulated && sums_positions(call)));
}

// A kernel takes a gpu_job or a job_with_axes.
typedef void (*gpu_kernel)(void);

// The small kernels that come between and after the tiles.
enum helper { MERGE_MOMENTS, MERGE_PROJECTIONS, FINISH_TOTALS, FINISH_MODULATED, HELPERS };

// One table for each type of pack.
struct gpu_kernels {
    gpu_kernel tile[2][2][2][FORMS][2]; // [backward][in rows][by position][form][packed]
    gpu_kernel helpers[2][HELPERS];     // [gathering]
    gpu_kernel finish_empty, settle_batch, clear_magnitudes; // always gathering
};

#ifndef __cplusplus
extern const struct gpu_kernels normkit_gpu_f32, normkit_gpu_f16, normkit_gpu_bf16, normkit_gpu_f64;

// As the runtime takes it. C has no cast from a function to data.
static inline const void *address_of(gpu_kernel kernel) {
    const union {
        gpu_kernel kernel;
        const void *address;
    } both = {kernel};
    return both.address;
}
#endif

#endif
