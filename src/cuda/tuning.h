// The numbers that shape the GPU's schedule, chosen for an H100. They are the same for every GPU,
// so that all give the same bits. Only the benchmark changes them, to look for better ones.
#ifndef NORMKIT_GPU_TUNING_H
#define NORMKIT_GPU_TUNING_H

#include <stdint.h>

struct gpu_tuning {
    int64_t least_spread;        // as `spread` in job.h, for a row of any batch
    int64_t spread_threads;      // a small batch's rows are spread until it has so many threads
    int64_t row_block_threads;   // short rows share a block of this size,
    int64_t total_block_threads; // or of this one if they sum by position
    int64_t resident_threads;    // how many of the latter fit in an SM
    int64_t column_sectors;      // the width of a tile of long columns
    int64_t modulated_run_lines; // keeps a sample's partial sums small beside it
};

extern struct gpu_tuning normkit_gpu_tuning;

#endif
