// Cuts a call into tiles, and finds the quickest way to each operand.
#include "schedule.h"

#include <math.h>

#include "math/totals.h"
#include "tuning.h"

enum {
    SECTOR_BYTES = 32,           // the least that memory transfers
    PROCESSORS = 132,            // an H100's SMs
    MOST_TILES_PER_BLOCK = 256,  // bounds the error of the sums in registers
    MOST_DENSE_INDEX = 1 << 30,  // leaves room in an int for a last tile's idle threads
    MOST_DENSE_GROUPS = 1 << 12, // which lie so many times as far past the last line
};

struct gpu_tuning normkit_gpu_tuning = {
    .least_spread = 0,
    .spread_threads = PROCESSORS * 512,
    .row_block_threads = 128,
    .total_block_threads = 256,
    .resident_threads = 512,
    .column_sectors = 4,
    .modulated_run_lines = 32,
};
static const struct gpu_tuning *const tuning = &normkit_gpu_tuning;

static bool needs_full_form(const struct gpu_call *call) {
    return call->side.data || call->groups > 1 || call->activation > NORMKIT_SILU ||
           has_padding(call) || call->block_size || call->dropout > 0 ||
           (call->by_position ? call->activation != 0 : has_modulation(call));
}

static bool has_fusions(const struct gpu_call *call) {
    return call->addend.data || call->sum.data || call->modulated || call->zero_centred ||
           call->from_output || call->round_to || call->activation;
}

static bool is_uniform(const struct gpu_call *call) {
    bool uniform = call->arithmetic == NORMKIT_F32;
    for (int i = 0; i < ROLES; i++)
        uniform &= !tensor_in(call, i)->data || tensor_in(call, i)->type == call->x.type;
    return uniform;
}

static void choose_packs(const struct gpu_call *call, struct gpu_schedule *s) {
    const int64_t run = call->in_rows ? call->position_run : call->line_run;
    // The 16-bit types have fused kernels only for whole packs, and round only to themselves.
    const bool uniform =
        is_uniform(call) && !needs_full_form(call) &&
        (!has_fusions(call) || run % (PACK_BYTES / 2) == 0) &&
        (!call->round_to || call->round_to == call->x.type || dtype_size(call->round_to) > 2);
    s->type = uniform ? call->x.type : call->arithmetic;
    const int lanes = PACK_BYTES / (int)dtype_size(s->type);
    s->lanes =
        s->type != NORMKIT_F64 && run % lanes == 0 && call->block_size % lanes == 0 ? lanes : 1;

    const normkit_dtype bias_type = call->bias.data ? call->bias.type : s->type;
    s->parameter_type = call->weight.data ? call->weight.type : bias_type;
    if (call->scale.first.data || call->shift.first.data ||
        (call->bias.data && bias_type != s->parameter_type))
        s->parameter_type = 0;
}

// With few rows, most of a GPU would stand idle while a few threads go through their steps.
// The spread also decides which rows share a block. So that dscale and dshift do not depend on the
// batch, their rows spread only until one sample fills a block.
static int spread_for(const struct gpu_call *call, int64_t chunks, int64_t width, int64_t steps) {
    const bool by_sample = call->modulated && sums_positions(call);
    const int64_t teams = by_sample ? call->sample_lines / call->groups : call->lines * chunks;
    const int64_t threads = by_sample ? tuning->total_block_threads : tuning->spread_threads;
    int spread = 0;
    while (2 << spread <= steps && width * (2 << spread) <= MOST_ROW_THREADS &&
           (spread < tuning->least_spread || teams <= threads / (width * (2 << spread))))
        spread++;
    return spread;
}

static void shape_row_tiles(const struct gpu_call *call, int64_t steps, struct gpu_schedule *s) {
    const int64_t packs = call->positions / s->lanes;
    const int64_t fewest = least(packs, SECTOR_BYTES / (s->lanes * dtype_size(s->type)));
    const int64_t needed = most(divide_up(packs, steps), fewest);
    const int64_t chunks = needed <= MOST_ROW_THREADS ? 1 : divide_up(needed, MOST_THREADS);
    int64_t width = divide_up(needed, chunks);
    width = width <= WARP ? power_of_two_above(width) : round_up(width, WARP);
    s->step_positions = (int)width * s->lanes;
    s->spread = spread_for(call, chunks, width, packs > width ? steps : 1);
    s->width = (int)width << s->spread;
    // Teams of several warps wait for each other, which pays only if they share their totals.
    const int64_t threads = sums_positions(call) ? tuning->total_block_threads
                            : s->width > WARP    ? 0
                                                 : tuning->row_block_threads;
    s->height = (int)most(threads / s->width, 1);
    s->tiles = divide_up(call->sample_lines / call->groups, s->height);
    // Teams add up their totals a pack at a time.
    const int64_t spilled = sums_dy(call) ? most(steps * s->lanes - MOST_HELD_DY_SUMS, 0) : 0;
    const int64_t per_warp = sums_positions(call) ? WARP * (s->lanes + spilled) : MOST_SUMS;
    s->shared_bytes = s->width * s->height / WARP * per_warp * dtype_size(call->arithmetic);
}

static void shape_column_tiles(const struct gpu_call *call, int64_t steps, struct gpu_schedule *s) {
    const int64_t packs = power_of_two_above(call->line_run / s->lanes);
    const int64_t sector = SECTOR_BYTES / (s->lanes * dtype_size(s->type));
    int64_t height = power_of_two_above(divide_up(call->positions, steps));
    if (height * least(packs, sector) > MOST_THREADS)
        height = MOST_THREADS / least(packs, least(tuning->column_sectors * sector, WARP));
    height = most(height, s->lanes); // a thread for each line of a pack
    s->height = (int)height;
    s->width = (int)least(MOST_THREADS / height, WARP);
    s->step_positions = (int)height;
    s->spread = 0;
    s->tiles = divide_up(call->sample_lines, s->width * s->lanes);
    s->shared_bytes =
        (COLUMN_SUM_REALS(call->backward, s->lanes) + MOST_SHARED_REALS * s->width * s->lanes) *
        dtype_size(call->arithmetic);
}

static struct divisor make_divisor(int64_t d) {
    if (d <= 1 || d > INT32_MAX)
        return (struct divisor){0, d <= 1 ? 0 : 31};
    const int64_t power = power_of_two_above(d);
    return (struct divisor){(uint32_t)(((power - d) << 32) / d + 1),
                            (uint32_t)lowest_bit((uint64_t)power)};
}

static void share_tiles(const struct gpu_call *call, struct gpu_schedule *s) {
    s->tiles_per_block = 1;
    if (sums_positions(call) && call->modulated) {
        s->tiles_per_block =
            divide_up(tuning->modulated_run_lines, call->in_rows ? s->height : s->width * s->lanes);
    } else if (sums_positions(call)) {
        // An SM holds only whole blocks, and a wave that is partly empty takes as long as any.
        const int64_t resident = most(tuning->resident_threads / (s->width * s->height), 1);
        const int64_t runs = most(PROCESSORS * resident / (s->chunks * call->groups), 1);
        const int64_t waves = divide_up(s->tiles, runs * MOST_TILES_PER_BLOCK);
        s->tiles_per_block = divide_up(s->tiles, runs * waves);
    }
    s->runs_per_sample = divide_up(s->tiles, s->tiles_per_block);
    const int64_t runs = s->runs_per_sample * (call->modulated ? call->samples : 1);
    s->blocks = runs * call->groups * s->chunks;
    s->neighbours = call->in_rows ? s->chunks : runs;
    s->partial_rows = sums_positions(call) ? runs
                      : has_totals(call)   ? call->lines / call->parameters
                                           : 0;
}

// Returns false if the axes are too many or too long for a stepper.
static bool make_stepper(const struct gpu_axes *axes, struct stepper *stepper) {
    const struct axis *list = list_of(axes);
    const int64_t extent = list[0].extent;
    *stepper = (struct stepper){.stride = list[0].stride};
    if (axes->rank != 2 || extent * list[1].extent > INT32_MAX)
        return axes->rank == 1;
    stepper->jump = list[1].stride - extent * stepper->stride;
    stepper->by_extent = make_divisor(extent);
    return true;
}

static void find_route(const struct gpu_call *call, const struct gpu_schedule *s,
                       const struct gpu_tensor *tensor, struct route *route) {
    route->direct = tensor->data && (tensor->type == s->type || s->type == NORMKIT_F32) &&
                    make_stepper(&tensor->lines, &route->lines) &&
                    make_stepper(&tensor->positions, &route->positions);
    if (!route->direct)
        return;
    const bool rows = call->in_rows;
    const struct axis *across = list_of(rows ? &tensor->positions : &tensor->lines);
    const int64_t size = dtype_size(tensor->type);
    const int64_t distances = route->lines.jump | route->positions.jump |
                              ((rows ? call->lines : call->positions) > 1
                                   ? (rows ? route->lines : route->positions).stride
                                   : 0);
    if (tensor == &call->mask) // which is read byte by byte, with any strides
        return;
    route->direct =
        ((uintptr_t)tensor->data | (uintptr_t)distances) % (uintptr_t)(s->lanes * size) == 0 &&
        (s->lanes == 1 || (across->stride == size && across->extent % s->lanes == 0));
}

// ---- The leanest form that can take the operands ----

static bool is_dense_route(const struct gpu_call *call, const struct gpu_tensor *tensor,
                           const struct route *route) {
    // Only BatchNorm's lines, which go from plane to plane, are common enough to pay for jumps.
    if (!call->in_rows)
        return route->direct && tensor->positions.rank == 1;
    return route->direct && route->positions.stride == dtype_size(tensor->type) &&
           (!call->by_position || tensor->positions.rank == 1);
}

// Whether `lanes` elements can be moved at once, also a multiple of `distance` bytes further on.
static bool is_dense_vector(const struct gpu_vector *v, int lanes, int64_t distance) {
    if (!v->data)
        return true;
    const int64_t size = dtype_size(v->type);
    return v->axes.rank == 1 &&
           (list_of(&v->axes)->stride == size || list_of(&v->axes)->extent == 1) &&
           ((uintptr_t)v->data | (uintptr_t)distance) %
                   (uintptr_t)least(lanes * size, PACK_BYTES) ==
               0;
}

static bool has_one_scale(const struct gpu_call *call) {
    const struct gpu_vector *v = &call->y_scales;
    return v->axes.rank == 1 && list_of(&v->axes)->stride == 0 &&
           (uintptr_t)v->data % (uintptr_t)dtype_size(v->type) == 0;
}

static enum form form_for_parameter(const struct gpu_call *call, const struct gpu_schedule *s,
                                    const struct gpu_vector *v, int64_t distance) {
    const bool in_packs = call->by_position && call->in_rows;
    if (!is_dense_vector(v, in_packs ? s->lanes : 1, distance))
        return GATHERING;
    if (!v->data || !call->by_position)
        return PLAIN;
    if (v->type == NORMKIT_F32 || v->type == s->type)
        return !call->weight.data || v->type == call->weight.type ? PLAIN : FUSED;
    return s->type == NORMKIT_F32 && v->type != NORMKIT_F64 ? FUSED : GATHERING;
}

static enum form find_form(const struct gpu_job *job) {
    const struct gpu_call *call = &job->call;
    const struct gpu_schedule *s = &job->schedule;
    bool dense = s->type != NORMKIT_F64 && most(call->lines, call->positions) <= MOST_DENSE_INDEX &&
                 call->groups <= MOST_DENSE_GROUPS && call->parameters <= MOST_DENSE_INDEX;
    for (int i = 0; i < ROLES; i++) {
        const struct gpu_tensor *tensor = tensor_in(call, i);
        dense &= !tensor->data ||
                 (i == MASK ? s->routes[i].direct : is_dense_route(call, tensor, &s->routes[i]));
    }
    const struct gpu_vector *const by_element[] = {
        &call->mean,      &call->rstd,      &call->running_mean, &call->running_var,
        &call->totals[0], &call->totals[1], &call->lengths,      &call->seed};
    for (size_t i = 0; i < sizeof by_element / sizeof *by_element; i++)
        dense &= is_dense_vector(by_element[i], 1, 0);
    dense &= is_dense_vector(&call->y_scales, 1, 0) || has_one_scale(call);

    for (int i = 0; i < TOTALS; i++)
        dense &= is_dense_vector(&call->sample_totals[i].first, 1, call->sample_totals[i].stride);

    int64_t form = !dense                                   ? GATHERING
                   : needs_full_form(call)                  ? FULL
                   : has_fusions(call) || !is_uniform(call) ? FUSED
                                                            : PLAIN;
    form = most(form, form_for_parameter(call, s, &call->weight, 0));
    form = most(form, form_for_parameter(call, s, &call->bias, 0));
    form = most(form, form_for_parameter(call, s, &call->scale.first, call->scale.stride));
    form = most(form, form_for_parameter(call, s, &call->shift.first, call->shift.stride));
    return form != PLAIN && s->lanes == 1 ? GATHERING : (enum form)form;
}

void normkit_choose_form(struct gpu_job *job) {
    struct gpu_schedule *s = &job->schedule;
    for (int i = 0; i < ROLES; i++)
        find_route(&job->call, s, tensor_in(&job->call, i), &s->routes[i]);
    s->one_scale = has_one_scale(&job->call);
    s->form = find_form(job);
}

void normkit_gpu_schedule(struct gpu_job *job) {
    const struct gpu_call *call = &job->call;
    struct gpu_schedule *s = &job->schedule;
    choose_packs(call, s);
    const int64_t steps = PACKS_PER_THREAD(call->backward, s->lanes);
    (call->in_rows ? shape_row_tiles : shape_column_tiles)(call, steps, s);
    s->chunk_positions = s->step_positions * steps;
    s->chunks = divide_up(call->positions, s->chunk_positions);
    s->per_value = call->is_l2 ? 1 : 1 / (double)(call->positions * call->members);
    s->largest_rstd = call->floor > 0 ? 1 / call->floor : INFINITY;
    s->whole = s->chunks == 1 && call->members == 1 && !call->moments_out.data;
    share_tiles(call, s);
    if (!call->backward && has_totals(call)) {
        s->mean_share = 1 / (double)s->partial_rows;
        s->variance_share =
            variance_share((double)call->positions, (double)s->partial_rows, call->unbiased);
    }
    s->by_neighbours = make_divisor(s->neighbours);
    s->by_parameters = make_divisor(call->parameters);
    s->by_members = make_divisor(call->members);
    normkit_choose_form(job);
}
