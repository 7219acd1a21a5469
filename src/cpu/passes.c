// The order of the work, and its division among threads.
#include "passes.h"

#include <string.h>

#include "float_mode.h"

// ---- Regions and their bands ----

struct region {
    int64_t chunk, first_line, end_line;
};

static struct region region_at(const struct job *job, int64_t index) {
    const struct plan *plan = job->plan;
    const struct schedule *s = &job->schedule;
    const int64_t chunk = s->slots == 1 ? index : index / s->slots, slot = index - chunk * s->slots;
    const int64_t lines = s->chunk_samples * (plan->parameters_by_position ? 1 : plan->line_span);
    const int64_t sample = plan->modulated ? chunk / s->chunks_per_modulation : 0;
    const int64_t start = sample * plan->sample_lines;
    const int64_t first = start + (chunk - sample * s->chunks_per_modulation) * lines;
    return (struct region){chunk, first + slot * s->band_lines,
                           least(first + lines, start + plan->sample_lines)};
}

// Takes up the region's band that starts at `line`. Returns false if there is none.
static bool enter_band(struct worker *worker, struct region region, int64_t line) {
    const struct plan *plan = worker->job->plan;
    const struct schedule *s = &worker->job->schedule;
    if (line >= region.end_line)
        return false;
    int64_t count = least(s->band_lines, region.end_line - line);
    if (plan->line_span < plan->lines)
        count = least(count, plan->line_span - line % plan->line_span);
    if (plan->parameters_by_position && plan->walk == ROWS) {
        for (int i = 0; i < OPERANDS; i++)
            if (operand_at(plan, i)->data && !s->staged[i])
                count = least(count, axes_run(&operand_at(plan, i)->lines, line));
    }
    worker->band = (struct range){line, count};
    const bool skips = !plan->parameters_by_position && line + plan->line_span < region.end_line;
    worker->next_line = line + (skips ? plan->line_span : count);
    return true;
}

static bool enter_next_band(struct worker *worker, struct region region) {
    const struct plan *plan = worker->job->plan;
    return enter_band(worker, region,
                      worker->band.first +
                          (plan->parameters_by_position ? worker->band.count : plan->line_span));
}

#define FOR_EACH_BAND(worker, region)                                                              \
    for (bool more = enter_band(worker, region, (region).first_line); more;                        \
         more = enter_next_band(worker, region))

static bool sums_by_position(const struct job *job) {
    return job->schedule.has_totals && job->plan->parameters_by_position;
}

static bool applies(const struct job *job) { return job->plan->out.data || sums_by_position(job); }

// Opens the totals of the region's channels, or of all positions.
static void open_region_totals(struct worker *worker, struct region region) {
    const struct plan *plan = worker->job->plan;
    enter_band(worker, region, region.first_line);
    normkit_open_totals(worker, region.chunk,
                        plan->parameters_by_position ? (struct range){0, plan->positions}
                                                     : band_channels(worker));
}

// ---- The usual schedule: each band from start to finish ----

static void run_region(struct worker *worker, int64_t index) {
    const struct job *job = worker->job;
    const struct schedule *s = &job->schedule;
    const struct region region = region_at(job, index);
    if (s->has_totals)
        open_region_totals(worker, region);
    FOR_EACH_BAND(worker, region) {
        worker->summed = false;
        if (s->pipelined) {
            const struct range band = worker->band;
            const int64_t done = normkit_pipeline_band(worker);
            worker->band = (struct range){band.first + done, band.count - done};
            if (done == band.count)
                continue;
        }
        normkit_find_statistics(worker);
        if (job->plan->backward)
            normkit_find_gradients(worker);
        if (!applies(job))
            continue;
        normkit_prepare_output(worker);
        for (int64_t leaf = 0; leaf < s->leaves; leaf++)
            normkit_apply_leaf(worker, leaf_range(job->plan, s, leaf));
    }
    if (s->has_totals)
        normkit_close_totals(worker);
}

// ---- The split schedule: each step for all bands, with the factors kept in between ----

static void exchange_factors(struct worker *worker, bool keeps) {
    const struct job *job = worker->job;
    const struct range band = worker->band;
    const int64_t real = dtype_size(job->plan->arithmetic);
    if (keeps)
        memset(job->rescaled + band.first, worker->factors.rescaled, (size_t)band.count);
    else
        worker->factors.rescaled = job->rescaled[band.first];
    for (int i = 0; i < (worker->factors.rescaled ? ALL_FACTORS : USUAL_FACTORS); i++) {
        char *kept = job->factors + (i * job->plan->lines + band.first) * real;
        char *own = (char *)worker->factors.shift + i * worker->pitch * real;
        memcpy(keeps ? kept : own, keeps ? own : kept, (size_t)(band.count * real));
    }
    if (!keeps)
        normkit_replicate_factors(worker);
}

static void keep_factors(struct worker *worker) { exchange_factors(worker, true); }
static void recall_factors(struct worker *worker) { exchange_factors(worker, false); }

// One slice of one part of each band in a region.
struct piece {
    struct region region;
    int64_t part, slice;
};

static struct piece piece_at(const struct job *job, int64_t index) {
    const struct schedule *s = &job->schedule;
    // In the order of memory, as far as that goes.
    const bool rows = job->plan->walk == ROWS;
    const int64_t within = index % (s->parts * s->slices);
    return (struct piece){region_at(job, index / (s->parts * s->slices)),
                          rows ? within % s->parts : within / s->slices,
                          rows ? within / s->parts : within % s->slices};
}

// Narrows the band to the piece's slice, if it has that many.
static bool enter_slice(struct worker *worker, struct piece piece) {
    const int64_t lines = worker->job->schedule.slice_lines, skipped = piece.slice * lines;
    worker->band =
        (struct range){worker->band.first + skipped, least(lines, worker->band.count - skipped)};
    return worker->band.count > 0;
}

#define FOR_EACH_SLICE(worker, piece)                                                              \
    FOR_EACH_BAND(worker, (piece).region)                                                          \
    for (struct range whole = (worker)->band; whole.count > 0;                                     \
         (worker)->band = whole, whole.count = 0)                                                  \
        if (enter_slice(worker, piece))

static void measure_piece(struct worker *worker, int64_t index) {
    const struct piece piece = piece_at(worker->job, index);
    worker->summed = false;
    FOR_EACH_SLICE(worker, piece) { normkit_store_part(worker, MOMENTS, piece.part); }
}

static void project_piece(struct worker *worker, int64_t index) {
    const struct piece piece = piece_at(worker->job, index);
    FOR_EACH_SLICE(worker, piece) {
        recall_factors(worker);
        normkit_store_part(worker, PROJECTIONS, piece.part);
    }
}

static void apply_piece(struct worker *worker, int64_t index) {
    const struct job *job = worker->job;
    const struct piece piece = piece_at(job, index);
    const struct range leaves = part_leaves(&job->schedule, piece.part);
    for (int64_t i = 0; i < leaves.count; i++) {
        const struct range leaf = leaf_range(job->plan, &job->schedule, leaves.first + i);
        if (sums_by_position(job))
            normkit_open_totals(worker, piece.region.chunk, leaf);
        FOR_EACH_SLICE(worker, piece) {
            recall_factors(worker);
            normkit_prepare_output(worker);
            normkit_apply_leaf(worker, leaf);
        }
        if (sums_by_position(job))
            normkit_close_totals(worker);
    }
}

static void settle_region(struct worker *worker, int64_t index, bool gradients) {
    const struct job *job = worker->job;
    const struct region region = region_at(job, index);
    const bool sums =
        job->schedule.has_totals && !sums_by_position(job) && gradients == job->plan->backward;
    if (sums)
        open_region_totals(worker, region);
    FOR_EACH_BAND(worker, region) {
        if (gradients) {
            recall_factors(worker);
            normkit_find_gradients(worker);
        } else {
            normkit_find_statistics(worker);
        }
        keep_factors(worker);
    }
    if (sums)
        normkit_close_totals(worker);
}

static void settle_statistics(struct worker *worker, int64_t index) {
    settle_region(worker, index, false);
}
static void settle_gradients(struct worker *worker, int64_t index) {
    settle_region(worker, index, true);
}

// ---- Regions that are shared by bands, and then by windows ----

static void settle_bands(struct worker *worker, int64_t index) {
    const int64_t windows = worker->job->schedule.windows;
    const struct region region = region_at(worker->job, index / windows);
    int64_t band = 0;
    FOR_EACH_BAND(worker, region) {
        if (band++ % windows != index % windows)
            continue;
        normkit_find_statistics(worker);
        normkit_find_gradients(worker);
        keep_factors(worker);
    }
}

static void apply_window(struct worker *worker, int64_t index) {
    const struct job *job = worker->job;
    const struct schedule *s = &job->schedule;
    const struct region region = region_at(job, index / s->windows);
    const int64_t width = round_up(divide_up(s->leaf_positions, s->windows), WIDEST_VECTOR);
    const int64_t skipped = index % s->windows * width;
    for (int64_t i = 0; i < s->leaves; i++) {
        const struct range leaf = leaf_range(job->plan, s, i);
        const struct range window = {leaf.first + skipped, least(width, leaf.count - skipped)};
        if (window.count <= 0)
            continue;
        normkit_open_totals(worker, region.chunk, window);
        FOR_EACH_BAND(worker, region) {
            recall_factors(worker);
            normkit_apply_leaf(worker, window);
        }
        normkit_close_totals(worker);
    }
}

// ---- Merging totals ----

static int64_t merge_width(const struct job *job) {
    return least(job->schedule.totals_window, WIDEST_MERGE);
}

static void merge_window(struct worker *worker, int64_t index) {
    const int64_t width = merge_width(worker->job), first = index * width;
    normkit_merge_totals(
        worker, (struct range){first, least(width, worker->job->plan->parameters - first)});
}

// ---- Threads ----

struct pass {
    const struct job *job;
    void (*step)(struct worker *, int64_t unit);
    int64_t units, workers;
    bool backwards;
};

static struct range share_of(const struct pass *pass, int64_t worker) {
    const int64_t first = worker * pass->units / pass->workers;
    return (struct range){first, (worker + 1) * pass->units / pass->workers - first};
}

static void run_units(const struct pass *pass, struct worker *worker, struct range share,
                      int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i++)
        pass->step(worker, share.first + (pass->backwards ? share.count - 1 - i : i));
}

// A worker starts with the same share in every pass, so it finds in its cache what the last one
// left. Then it helps the others, since cores seldom run equally fast.
static void run_shares(const struct pass *pass, struct worker *worker, int64_t index) {
    for (int64_t turn = 0; turn < pass->workers; turn++) {
        const int64_t owner = (index + turn) % pass->workers;
        const struct range share = share_of(pass, owner);
        const int64_t grain = divide_up(share.count, 32);
        _Atomic int64_t *taken = &pass->job->progress[owner].taken;
        while (atomic_load_explicit(taken, memory_order_relaxed) < share.count) {
            const int64_t begin = atomic_fetch_add_explicit(taken, grain, memory_order_relaxed);
            run_units(pass, worker, share, begin, least(begin + grain, share.count));
        }
    }
}

static void run_workers(int64_t begin, int64_t end, void *arg) {
    const struct pass *pass = arg;
    const uint64_t float_mode = enter_default_float_mode();
    struct worker worker;
    normkit_start_worker(&worker, pass->job, begin);
    if (pass->workers == 1)
        run_units(pass, &worker, (struct range){0, pass->units}, 0, pass->units);
    for (int64_t index = begin; pass->workers > 1 && index < end; index++)
        run_shares(pass, &worker, index);
    if (pass->job->schedule.stream || pass->job->schedule.stream_sum)
        pass->job->kernels->fence();
    restore_float_mode(float_mode);
}

static void run_pass(const normkit_context *context, struct pass pass) {
    pass.workers = clamp(pass.workers, 1, least(pass.units, pass.job->schedule.workers));
    if (pass.workers == 1) {
        run_workers(0, 1, &pass);
        return;
    }
    for (int64_t i = 0; i < pass.workers; i++)
        atomic_init(&pass.job->progress[i].taken, 0);
    context->parallel_for(context->host, pass.workers, run_workers, &pass);
}

void normkit_run_passes(const normkit_context *context, const struct job *job) {
    enum { MERGES_PER_WORKER = 16384 };
    const struct plan *plan = job->plan;
    const struct schedule *s = &job->schedule;
    const int64_t regions = s->chunks * s->slots;
    if (s->windows > 1) {
        run_pass(context,
                 (struct pass){job, settle_bands, regions * s->windows, s->workers, false});
        run_pass(context,
                 (struct pass){job, apply_window, regions * s->windows, s->workers, false});
    } else if (!s->split) {
        run_pass(context, (struct pass){job, run_region, regions, s->workers, false});
    } else {
        const int64_t pieces = regions * s->parts * s->slices;
        const int64_t settlers = plan->lines * s->parts / MERGES_PER_WORKER;
        if (needs_moments(plan))
            run_pass(context, (struct pass){job, measure_piece, pieces, s->workers, false});
        run_pass(context, (struct pass){job, settle_statistics, regions, settlers, false});
        if (needs_projections(job))
            run_pass(context, (struct pass){job, project_piece, pieces, s->workers, false});
        if (plan->backward)
            run_pass(context, (struct pass){job, settle_gradients, regions, settlers, false});
        // Backwards, because the pieces that were read last are still in cache.
        if (applies(job))
            run_pass(context, (struct pass){job, apply_piece, pieces, s->workers, true});
    }
    if (s->merges_totals && (has_totals(plan) || has_sample_totals(plan)))
        run_pass(context,
                 (struct pass){job, merge_window, divide_up(plan->parameters, merge_width(job)),
                               plan->parameters * s->chunks / MERGES_PER_WORKER, false});
}
