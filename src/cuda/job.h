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

#include "plan.h"

enum { WARP = 32, PACK_BYTES = 16, MOST_ROW_THREADS = 512, MOST_THREADS = 256 };

// What shared memory holds for a line: sums from each warp, and numbers for the threads to share.
enum { MOST_SUMS = 3, MOST_SHARED_REALS = 12 };

// Backward holds two tensors, and in a row with parameters by position their gradients too.
#define PACKS_PER_THREAD(backward, row_by_position, lanes)                                         \
    ((lanes) == 1 ? ((backward) ? 8 : 16) : !(backward) ? 8 : (row_by_position) ? 16 / (lanes) : 4)

// All but `blocks` and `tiles_per_block` depend on one sample's shape and types alone, so neither
// strides, alignment, the batch nor the GPU can change a sample's bits.
struct gpu_schedule {
    normkit_dtype type; // of the packs
    int lanes;          // elements in a pack: 1 if the shape does not allow PACK_BYTES
    bool fused;         // takes the kernels that have the fusions, and widen 16-bit operands
    int width, height;
    int64_t shared_bytes;
    bool whole;                      // a tile holds whole statistics
    int64_t chunks, chunk_positions; // of each line
    double share;                    // of one value in its statistic
    int64_t tiles;                   // across the lines that share their parameters
    // Totals by position stay in registers while a block goes through its tiles.
    int64_t tiles_per_block, blocks;
    int64_t runs_per_modulation; // a block's run of tiles has one scale and shift
    int64_t partial_rows;        // how many partial sums each total has
};

// Two axes without a division: offset = index * stride + (index * magic >> 32 >> shift) * jump.
struct stepper {
    int64_t stride, jump;
    uint32_t magic, shift;
};

// Unless `direct`, an operand is gathered element by element, from any type and address.
struct route {
    bool direct;
    struct stepper lines, positions;
};

enum stage { WHOLE, REDUCE, APPLY };

// Records, factors and slopes each take this many numbers of the arithmetic type.
enum { ENTRY_REALS = 4 };

struct gpu_job {
    struct plan plan;
    struct gpu_schedule schedule;
    struct route routes[OPERANDS];
    enum stage stage;

    // In the workspace; NULL if the call has no need of them.
    void *records;  // [line][chunk]
    void *factors;  // [line]
    void *slopes;   // [line]
    void *partials; // [row][total][parameter]: of the arithmetic type by position, else doubles
};

EVERYWHERE bool sums_positions(const struct plan *plan) {
    return plan->parameters_by_position && (has_totals(plan) || has_sample_totals(plan));
}

// One table for each type of pack. Every kernel takes a `struct gpu_job`.
struct gpu_kernels {
    const void *tile[2][2][2][2][2]; // [backward][walk][parameters by position][fused][lanes > 1]
    const void *merge[2];            // [backward]
    const void *finish_totals, *finish_modulated, *finish_empty, *settle_batch;
};

#endif
