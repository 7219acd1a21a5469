// Cuts a plan into tiles, and finds the quickest way to each operand.
#include "schedule.h"

#include "integers.h"

enum {
    SECTOR_BYTES = 32,            // the least that memory transfers
    RESIDENT_THREADS = 132 * 512, // an H100's in backward; a constant, so all GPUs add alike
    MOST_TILES_PER_BLOCK = 256,   // bounds the error of the sums in registers
    MODULATED_RUN_LINES = 32,     // keeps a sample's partial sums small beside it
};

static bool has_fusions(const struct plan *plan) {
    return adds_residual(plan) || plan->sum.data || plan->modulated || plan->zero_centred ||
           plan->from_output || plan->round_to || plan->activation;
}

static void choose_packs(const struct plan *plan, struct gpu_schedule *s) {
    bool uniform = plan->arithmetic == NORMKIT_F32;
    for (int i = 0; i < OPERANDS; i++)
        uniform &= !operand_at(plan, i)->data || operand_at(plan, i)->type == plan->x.type;
    const int64_t run = plan->walk == ROWS ? plan->position_span : plan->line_span;
    s->fused = has_fusions(plan) || (!uniform && plan->arithmetic == NORMKIT_F32);
    // The 16-bit types have fused kernels only for whole packs.
    uniform &= !s->fused || run % (PACK_BYTES / 2) == 0;
    s->type = uniform ? plan->x.type : plan->arithmetic;
    const int lanes = PACK_BYTES / (int)dtype_size(s->type);
    s->lanes = s->type != NORMKIT_F64 && run % lanes == 0 ? lanes : 1;
}

static void shape_row_tiles(const struct plan *plan, int64_t steps, struct gpu_schedule *s) {
    const int64_t packs = plan->positions / s->lanes;
    const int64_t fewest = least(packs, SECTOR_BYTES / (s->lanes * dtype_size(s->type)));
    const int64_t needed = most(divide_up(packs, steps), fewest);
    const int64_t chunks = needed <= MOST_ROW_THREADS ? 1 : divide_up(needed, MOST_THREADS);
    const int64_t width = divide_up(needed, chunks);
    s->width = (int)(width <= WARP ? power_of_two_above(width) : round_up(width, WARP));
    s->height = (int)most((plan->backward ? MOST_THREADS : MOST_THREADS / 2) / s->width, 1);
    s->chunk_positions = s->width * steps * s->lanes;
    s->tiles = divide_up(plan->sample_lines, s->height);
    const bool adds_teams = sums_positions(plan) && s->height > 1;
    const int64_t per_warp = adds_teams ? WARP * TOTALS * s->lanes : MOST_SUMS;
    s->shared_bytes = s->width * s->height / WARP * per_warp * dtype_size(plan->arithmetic);
}

static void shape_column_tiles(const struct plan *plan, int64_t steps, struct gpu_schedule *s) {
    const int64_t span = power_of_two_above(plan->line_span / s->lanes);
    const int64_t sector = SECTOR_BYTES / (s->lanes * dtype_size(s->type));
    int64_t height = power_of_two_above(divide_up(plan->positions, steps));
    if (height * least(span, sector) > MOST_THREADS)
        height = MOST_THREADS / least(span, least(4 * sector, WARP));
    height = most(height, s->lanes); // a thread for each line of a pack
    s->height = (int)height;
    s->width = (int)least(MOST_THREADS / height, WARP);
    s->chunk_positions = height * steps;
    s->tiles = divide_up(plan->sample_lines, s->width * s->lanes);
    const int64_t warps = s->width * height / WARP;
    s->shared_bytes = (warps * MOST_SUMS + MOST_SHARED_REALS) * s->width * s->lanes *
                      dtype_size(plan->arithmetic);
}

static void share_tiles(const struct plan *plan, struct gpu_schedule *s) {
    const int64_t resident_blocks = RESIDENT_THREADS / (s->width * s->height);
    s->tiles_per_block = 1;
    if (sums_positions(plan) && plan->modulated)
        s->tiles_per_block =
            divide_up(MODULATED_RUN_LINES, plan->walk == ROWS ? s->height : s->width * s->lanes);
    else if (sums_positions(plan))
        s->tiles_per_block =
            least(divide_up(s->tiles, most(resident_blocks / s->chunks, 1)), MOST_TILES_PER_BLOCK);
    s->runs_per_modulation = divide_up(s->tiles, s->tiles_per_block);
    const int64_t runs = s->runs_per_modulation * plan->modulations;
    s->blocks = runs * s->chunks;
    s->partial_rows = sums_positions(plan) ? runs
                      : has_totals(plan)   ? plan->lines / plan->parameters
                                           : 0;
}

// Returns false if the axes are too many or too long for a stepper.
static bool make_stepper(const struct axes *axes, struct stepper *stepper) {
    const int64_t extent = axes->at[0].extent;
    *stepper = (struct stepper){.stride = axes->at[0].stride};
    if (axes->rank != 2 || extent * axes->at[1].extent > INT32_MAX)
        return axes->rank == 1;
    stepper->jump = axes->at[1].stride - extent * stepper->stride;
    stepper->shift = (uint32_t)__builtin_ctzll((uint64_t)power_of_two_above(extent)) - 1;
    stepper->magic = (uint32_t)(((INT64_C(1) << (32 + stepper->shift)) - 1) / extent + 1);
    return true;
}

static void find_route(const struct plan *plan, const struct gpu_schedule *s,
                       const struct operand *operand, struct route *route) {
    const bool widens = s->fused && s->type == NORMKIT_F32;
    route->direct = operand->data && (operand->type == s->type || widens) &&
                    make_stepper(&operand->lines, &route->lines) &&
                    make_stepper(&operand->positions, &route->positions);
    if (!route->direct)
        return;
    const bool rows = plan->walk == ROWS;
    const struct axes *across = rows ? &operand->positions : &operand->lines;
    const int64_t size = dtype_size(operand->type);
    const int64_t distances = route->lines.jump | route->positions.jump |
                              ((rows ? plan->lines : plan->positions) > 1
                                   ? (rows ? route->lines : route->positions).stride
                                   : 0);
    route->direct =
        ((uintptr_t)operand->data | (uintptr_t)distances) % (uintptr_t)(s->lanes * size) == 0 &&
        (s->lanes == 1 || (across->at[0].stride == size && across->at[0].extent % s->lanes == 0));
}

void normkit_gpu_schedule(struct gpu_job *job) {
    const struct plan *plan = &job->plan;
    struct gpu_schedule *s = &job->schedule;
    choose_packs(plan, s);
    const int64_t steps = PACKS_PER_THREAD(
        plan->backward, plan->walk == ROWS && plan->parameters_by_position, s->lanes);
    (plan->walk == ROWS ? shape_row_tiles : shape_column_tiles)(plan, steps, s);
    s->chunks = divide_up(plan->positions, s->chunk_positions);
    s->share = 1 / (double)(plan->positions * plan->pooled_lines);
    s->whole = s->chunks == 1 && plan->pooled_lines == 1 && !plan->moments_out.data;
    share_tiles(plan, s);
    for (int i = 0; i < OPERANDS; i++)
        find_route(plan, s, operand_at(plan, i), &job->routes[i]);
}
