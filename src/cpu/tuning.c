// The numbers that tune speed. They were measured on x86-64, and none changes a result.
#include "schedule.h"

struct tuning normkit_tuning = {
    // ---- Threads ----
    .worker_elements = 16384, // fewer are done sooner than a thread wakes
    .line_elements = 32,      // a shorter line takes as long as one of this length
    .merge_elements = 32768,  // the same for the steps that merge parts and chunks
    .window_elements = 65536, // fewer do not repay a second reading of rows, by another core
    .window_bytes = 4096,     // in narrower pieces of a row, threads prefetch each other's output
    .chunks_per_worker = 4,   // with fewer, an odd one keeps the other threads waiting

    // ---- Caches ----
    .row_band_bytes = 256 << 10, // stays in L2 between two passes, beside the output
    .tile_bytes = 64 << 10,      // enough to hide the cost of calling a loop
    .stage_bytes = 32 << 10,     // of copied rows: fewer would stay in L1, but cost more calls
    .pass_bytes = 16 << 10,      // of a tile with an epilogue or prologue, which has several copies
    .most_band_lines = 256,      // bounds the memory for each line's numbers
    .transposed_lines = 32,      // a transposing copy should use pairs of cache lines
    .parameter_window = 32768,   // converted once, where that is enough for all rows

    // ---- Whole rows ----
    .forward_batch_bytes = 16384, // a batch stays in L1, beside the parameters
    .backward_batch_bytes = 16384,
    .few_rows_elements = 16384, // up to this, a call may skip the driver
    .shortest_pipelined = 32,   // elements; shorter rows gain nothing
    .crowded_bytes = 6144,      // rows of reals from this to twice this fit L1 only one by one
    .longest_paired = 6144,     // bounds the copies of the parameters that bf16 needs for that

    // ---- Strips ----
    // They must be small enough that memory is still written nearly in order. Streams that lie a
    // power of two apart are several times slower than one.
    .short_row = 128, // elements, up to which the loop over a single row is mostly overhead
    .short_strip = 16,
    .narrow_bytes = 256, // of a column walk's rows, up to which they are nearly one stream
    .narrow_strip = 8,
    .column_strip = 4,

    // ---- Prefetching and streaming ----
    .output_ahead = 2048,        // bytes along a row
    .stream_ahead = 32768,       // bytes of the inputs, where they come from memory
    .ragged_stream_bytes = 2048, // a row's ends go through the cache, slowly, so they must be rare
};
