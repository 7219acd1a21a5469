// Cuts a call into tiles, and finds the quickest way to each operand.
#include "schedule.h"

#include "math/totals.h"

enum {
    SECTOR_BYTES = 32,            // the least that memory transfers
    RESIDENT_THREADS = 132 * 512, // an H100's in backward; a constant, so all GPUs add alike
    MOST_TILES_PER_BLOCK = 256,   // bounds the error of the sums in registers
    MODULATED_RUN_LINES = 32,     // keeps a sample's partial sums small beside it
    MOST_DENSE_INDEX = 1 << 30,   // leaves room in an int for a last tile's idle threads
};

struct gpu_tuning normkit_gpu_tuning = {1, 512, 0, 4, 32};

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
    // The 16-bit types have fused kernels only for whole packs.
    const bool uniform = is_uniform(call) && (!has_fusions(call) || run % (PACK_BYTES / 2) == 0);
    s->type = uniform ? call->x.type : call->arithmetic;
    const int lanes = PACK_BYTES / (int)dtype_size(s->type);
    s->lanes = s->type != NORMKIT_F64 && run % lanes == 0 ? lanes : 1;
}

static void shape_row_tiles(const struct gpu_call *call, int64_t steps, struct gpu_schedule *s) {
    const int64_t packs = call->positions / s->lanes;
    const int64_t fewest = least(packs, SECTOR_BYTES / (s->lanes * dtype_size(s->type)));
    const int64_t needed = most(divide_up(packs, steps), fewest);
    const int64_t chunks = needed <= MOST_ROW_THREADS ? 1 : divide_up(needed, MOST_THREADS);
    const int64_t width = divide_up(needed, chunks);
    s->width = (int)(width <= WARP ? power_of_two_above(width) : round_up(width, WARP));
    // Teams of several warps wait for each other, which pays only if they share their totals.
    const int threads = sums_positions(call) ? MOST_THREADS : s->width > WARP ? 0 : 4 * WARP;
    s->height = (int)most(threads / s->width, 1);
    s->chunk_positions = s->width * steps * s->lanes;
    s->tiles = divide_up(call->sample_lines, s->height);
    const bool adds_teams = sums_positions(call) && s->height > 1;
    const int64_t per_warp = adds_teams ? WARP * TOTALS * s->lanes : MOST_SUMS;
    s->shared_bytes = s->width * s->height / WARP * per_warp * dtype_size(call->arithmetic);
}

static void shape_column_tiles(const struct gpu_call *call, int64_t steps, struct gpu_schedule *s) {
    const int64_t packs = power_of_two_above(call->line_run / s->lanes);
    const int64_t sector = SECTOR_BYTES / (s->lanes * dtype_size(s->type));
    int64_t height = power_of_two_above(divide_up(call->positions, steps));
    if (height * least(packs, sector) > MOST_THREADS)
        height = MOST_THREADS / least(packs, least(normkit_gpu_tuning.column_width * sector, WARP));
    height = most(height, s->lanes); // a thread for each line of a pack
    s->height = (int)height;
    s->width = (int)least(MOST_THREADS / height, WARP);
    s->chunk_positions = height * steps;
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
    const int64_t resident_blocks =
        132 * most(normkit_gpu_tuning.resident_threads / (s->width * s->height), 1);
    s->tiles_per_block = 1;
    if (sums_positions(call) && call->modulated)
        s->tiles_per_block = divide_up(normkit_gpu_tuning.modulated_run_lines,
                                       call->in_rows ? s->height : s->width * s->lanes);
    else if (sums_positions(call))
        s->tiles_per_block =
            least(divide_up(s->tiles, most(resident_blocks / s->chunks, 1)), MOST_TILES_PER_BLOCK);
    s->runs_per_sample = divide_up(s->tiles, s->tiles_per_block);
    const int64_t runs = s->runs_per_sample * call->samples;
    s->blocks = runs * s->chunks;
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
    bool dense = s->type != NORMKIT_F64 && most(call->lines, call->positions) <= MOST_DENSE_INDEX;
    for (int i = 0; i < ROLES; i++) {
        const struct gpu_tensor *tensor = tensor_in(call, i);
        dense &= !tensor->data || is_dense_route(call, tensor, &s->routes[i]);
    }
    const struct gpu_vector *const by_element[] = {&call->mean,         &call->rstd,
                                                   &call->running_mean, &call->running_var,
                                                   &call->totals[0],    &call->totals[1]};
    for (size_t i = 0; i < sizeof by_element / sizeof *by_element; i++)
        dense &= is_dense_vector(by_element[i], 1, 0);

    for (int i = 0; i < TOTALS; i++)
        dense &= is_dense_vector(&call->sample_totals[i].first, 1, call->sample_totals[i].stride);

    int64_t form = !dense ? GATHERING : has_fusions(call) || !is_uniform(call) ? FUSED : PLAIN;
    form = most(form, form_for_parameter(call, s, &call->weight, 0));
    form = most(form, form_for_parameter(call, s, &call->bias, 0));
    form = most(form, form_for_parameter(call, s, &call->scale.first, call->scale.stride));
    form = most(form, form_for_parameter(call, s, &call->shift.first, call->shift.stride));
    return form == FUSED && s->lanes == 1 ? GATHERING : (enum form)form;
}

void normkit_choose_form(struct gpu_job *job) {
    struct gpu_schedule *s = &job->schedule;
    for (int i = 0; i < ROLES; i++)
        find_route(&job->call, s, tensor_in(&job->call, i), &s->routes[i]);
    s->form = find_form(job);
}

void normkit_gpu_schedule(struct gpu_job *job) {
    const struct gpu_call *call = &job->call;
    struct gpu_schedule *s = &job->schedule;
    choose_packs(call, s);
    const int64_t steps =
        PACKS_PER_THREAD(call->backward, call->in_rows && call->by_position, s->lanes);
    (call->in_rows ? shape_row_tiles : shape_column_tiles)(call, steps, s);
    s->chunks = divide_up(call->positions, s->chunk_positions);
    s->per_value = 1 / (double)(call->positions * call->members);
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
