// How a plan is cut into pieces of work.
//
// Positions are cut into leaves, which one kernel call reduces, and leaves are grouped into parts.
// Sums merge leaf by leaf and then part by part. These cuts depend only on the extents that are
// reduced, so neither threads nor batch size can change a result.
//
// Lines are cut into bands of whole statistics, and bands into slices. A slice of a leaf is a tile.
// A thread takes whole regions: runs of bands that add to the same partial totals.
#ifndef NORMKIT_SCHEDULE_H
#define NORMKIT_SCHEDULE_H

#include "integers.h"
#include "plan.h"

// RMSNorm as models use it has kernels of its own.
static inline bool is_plain(const struct plan *plan) {
    return !plan->centred && plan->walk == ROWS && !plan->bias.data && !plan->totals[1].data &&
           !plan->modulated && !plan->round_to && !plan->from_output;
}

enum { WIDEST_VECTOR = 32 }; // in elements; cuts fall on its multiples where they can

struct schedule {
    int64_t leaf_positions, leaves_per_span, leaves, leaves_per_part, parts;
    // A column walk over few lines reads this many positions as one row, to fill the vectors. The
    // positions that are left over make the last leaf.
    int64_t replicas;

    int64_t band_lines, slice_lines, slices;
    // A region is one of `slots` bands in each sample of a chunk. With parameters by position there
    // is one slot, and a line is a sample.
    int64_t chunk_samples, chunks, slots;
    int64_t chunks_per_modulation; // the lines of a chunk share their scale and shift

    int64_t workers;
    // Normally a thread finishes a band while it is in cache. If there are too few regions for
    // that, each pass over the data is split by parts and slices, and all threads share it.
    bool split;
    // Or, if rows with totals by position make too few regions, this many threads share each: first
    // by bands, to find the factors, and then by windows of positions, which changes no sum.
    int64_t windows;

    bool pipelined; // a band is one tile of complete rows, which one kernel call can finish

    bool has_totals, merges_totals;
    bool carries; // otherwise a chunk is so short that `low` holds all of its totals
    normkit_dtype totals_type;
    int64_t totals_window;    // how many totals a thread works on at a time
    int64_t parameter_window; // how many parameters it keeps converted

    // Kernels need one type and adjacent elements. Other operands are copied tile by tile.
    normkit_dtype tile_type;
    bool staged[OPERANDS];
    bool stream, stream_sum; // an output would not stay in cache anyway
};

void normkit_schedule(const struct plan *plan, int64_t threads, int64_t cache_bytes,
                      struct schedule *schedule);

static inline struct range leaf_range(const struct plan *plan, const struct schedule *schedule,
                                      int64_t leaf) {
    if (schedule->leaves == 1)
        return (struct range){0, plan->positions};
    const int64_t length = plan->position_span - plan->position_span % schedule->replicas;
    const int64_t span = leaf / schedule->leaves_per_span;
    const int64_t first = leaf % schedule->leaves_per_span * schedule->leaf_positions;
    if (span * plan->position_span == plan->positions)
        return (struct range){length, plan->positions - length};
    return (struct range){span * plan->position_span + first,
                          least(schedule->leaf_positions, length - first)};
}

static inline struct range part_leaves(const struct schedule *schedule, int64_t part) {
    const int64_t first = part * schedule->leaves_per_part;
    return (struct range){first, least(schedule->leaves_per_part, schedule->leaves - first)};
}

#endif
