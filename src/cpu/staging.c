// Brings operands into the form that kernels take: in place if they fit, or else as a small copy.
#include <string.h>

#include "worker.h"

// ---- Vectors ----

static inline void convert_vector(const struct kernels *kernels, const struct vector *vector,
                                  struct range range, char *packed, bool reads) {
    for (int64_t done = 0; done < range.count;) {
        const int64_t index = range.first + done;
        const struct block block = {.data = vector->data + axes_offset(&vector->axes, index),
                                    .type = vector->type,
                                    .rows = 1,
                                    .columns =
                                        least(axes_run(&vector->axes, index), range.count - done),
                                    .column_stride = vector->axes.at[0].stride};
        char *at = packed + done * dtype_size(kernels->arithmetic);
        if (reads)
            kernels->widen(at, 0, &block);
        else
            kernels->narrow(&block, at, 0);
        done += block.columns;
    }
}

void normkit_read_vector(const struct kernels *kernels, const struct vector *vector,
                         struct range range, void *to) {
    convert_vector(kernels, vector, range, to, true);
}

void normkit_write_vector(const struct kernels *kernels, const struct vector *vector,
                          struct range range, const void *from) {
    convert_vector(kernels, vector, range, (char *)from, false);
}

void normkit_replicate_factors(struct worker *worker) {
    const int64_t real = dtype_size(worker->job->plan->arithmetic);
    const int64_t replicas = worker->job->schedule.replicas;
    const int count = worker->factors.rescaled ? ALL_FACTORS : USUAL_FACTORS;
    for (int i = 0; replicas > 1 && i < count; i++)
        replicate((char *)worker->factors.shift + i * worker->pitch * real,
                  worker->band.count * real, replicas);
}

// ---- Tiles ----

// Between part of an operand and rows of the arithmetic type, `pitch` elements apart.
static void copy_blocks(const struct job *job, const struct operand *operand, struct range lines,
                        struct range positions, char *copy, int64_t pitch, bool stores) {
    const bool by_rows = job->plan->walk == ROWS || job->schedule.line_columns > 1;
    const struct axes *down = by_rows ? &operand->lines : &operand->positions;
    const struct axes *across = by_rows ? &operand->positions : &operand->lines;
    const struct range rows = by_rows ? lines : positions, columns = by_rows ? positions : lines;
    const int64_t real = dtype_size(job->plan->arithmetic);
    struct block block = {.type = operand->type,
                          .row_stride = down->at[0].stride,
                          .column_stride = across->at[0].stride};
    for (int64_t row = 0; row < rows.count; row += block.rows) {
        block.rows = least(axes_run(down, rows.first + row), rows.count - row);
        for (int64_t column = 0; column < columns.count; column += block.columns) {
            block.columns = least(axes_run(across, columns.first + column), columns.count - column);
            block.data = operand->data + axes_offset(down, rows.first + row) +
                         axes_offset(across, columns.first + column);
            char *packed = copy + (row * pitch + column) * real;
            if (stores)
                job->kernels->narrow(&block, packed, pitch);
            else
                job->kernels->widen(packed, pitch, &block);
        }
    }
}

static void copy_tile(const struct worker *worker, enum operand_index index,
                      const struct slice *slice, struct matrix copy, bool stores) {
    const struct job *job = worker->job;
    const struct operand *operand = operand_at(job->plan, index);
    const int64_t pixels = job->schedule.line_columns;
    if (pixels == 1)
        copy_blocks(job, operand, slice->lines, slice->positions, copy.data,
                    copy.stride / (dtype_size(job->plan->arithmetic) * slice->replicas), stores);
    for (int64_t sample = 0; pixels > 1 && sample < slice->tile.rows; sample++)
        copy_blocks(job, operand, slice->lines,
                    (struct range){slice->positions.first + sample * pixels, pixels},
                    copy.data + sample * copy.stride, pixels, stores);
}

static inline int64_t column_depth(const struct schedule *s) {
    return strip_depth(slice_columns(s) * dtype_size(s->tile_type));
}

// How far ahead of its loads a kernel should prefetch: to its next block of rows.
static inline int64_t distance_ahead(const struct worker *worker, const struct operand *operand,
                                     int64_t stride, bool writes) {
    const struct plan *plan = worker->job->plan;
    const struct schedule *s = &worker->job->schedule;
    if (plan->walk == COLUMNS)
        return stride * least(column_depth(s), writes ? 8 : INT64_MAX);
    if (!s->stream)
        return 0;
    if (s->pipelined)
        return stride * divide_up(32768, plan->positions * dtype_size(operand->type));
    return axes_offset(&operand->lines, worker->next_line) -
           axes_offset(&operand->lines, worker->band.first);
}

static inline struct matrix staging_of(const struct worker *worker, enum operand_index index,
                                       const struct slice *slice) {
    return (struct matrix){worker->staging[index],
                           slice->tile.columns * dtype_size(slice->tile.type), 0};
}

static inline struct matrix in_place(const struct worker *worker, enum operand_index index,
                                     const struct slice *slice, bool writes) {
    const struct plan *plan = worker->job->plan;
    const struct operand *operand = operand_at(plan, index);
    const int64_t stride = row_stride(plan, &worker->job->schedule, operand) * slice->replicas;
    return (struct matrix){operand->data + axes_offset(&operand->lines, slice->lines.first) +
                               axes_offset(&operand->positions, slice->positions.first),
                           stride, distance_ahead(worker, operand, stride, writes)};
}

static inline struct matrix read_matrix(const struct worker *worker, enum operand_index index,
                                        const struct slice *slice, bool writes) {
    if (!worker->job->schedule.staged[index])
        return in_place(worker, index, slice, writes);
    copy_tile(worker, index, slice, staging_of(worker, index, slice), false);
    return staging_of(worker, index, slice);
}

// The sum may replace x or the residual, so only a tile's first pass stores it.
static struct matrix add_residual(const struct worker *worker, const struct slice *slice) {
    const struct plan *plan = worker->job->plan;
    const struct schedule *s = &worker->job->schedule;
    if (plan->sum.data && worker->summed)
        return read_matrix(worker, SUM, slice, false);
    const bool direct = plan->sum.data && !s->staged[SUM];
    struct addition addition = {.rows = slice->tile.rows,
                                .columns = slice->tile.columns,
                                .x = read_matrix(worker, X, slice, false),
                                .residual = read_matrix(worker, ADDEND, slice, false),
                                .sum = staging_of(worker, SUM, slice),
                                .x_type = s->staged[X] ? s->tile_type : plan->x.type,
                                .type = s->tile_type,
                                .round_to = if_narrower(plan, plan->sum_type)};
    if (direct)
        *(s->stream_sum ? &addition.streamed : &addition.sum) = in_place(worker, SUM, slice, true);
    worker->job->kernels->add(&addition);
    if (s->staged[SUM])
        copy_tile(worker, SUM, slice, addition.sum, true);
    addition.sum.ahead = 0;
    return addition.sum;
}

static void stage_input(struct worker *worker, enum operand_index index, struct slice *slice) {
    const struct plan *plan = worker->job->plan;
    struct matrix *matrix = index == X ? &slice->tile.x : &slice->tile.dy;
    struct held *held = &worker->held[index];
    if (held->lines.count == slice->lines.count && held->lines.first == slice->lines.first &&
        held->position == slice->positions.first) {
        *matrix = held->matrix;
        return;
    }
    *matrix = adds_residual(plan) ? add_residual(worker, slice)
                                  : read_matrix(worker, index, slice, false);
    if (index == X && plan->from_output)
        worker->job->kernels->recover(&slice->tile, slice->factors, plan->positions);
    *held = (struct held){slice->lines, slice->positions.first, *matrix};
}

static inline void open_x(struct worker *worker, struct slice *slice, bool writes) {
    const struct plan *plan = worker->job->plan;
    if (writes && ignores_x(plan)) {
        const struct matrix zeros = staging_of(worker, X, slice);
        slice->tile.x = (struct matrix){memset(zeros.data, 0, (size_t)zeros.stride), 0, 0};
        worker->held[X].lines.count = 0;
    } else if (worker->job->schedule.staged[X] || adds_residual(plan)) {
        stage_input(worker, X, slice);
    } else {
        slice->tile.x = in_place(worker, X, slice, writes);
    }
}

static void move_factors(const struct worker *worker, int64_t line, struct factors *moved) {
    const int64_t real = dtype_size(worker->job->plan->arithmetic);
    *moved = worker->factors;
    point_factors(moved, (char *)moved->shift + line * real, worker->pitch * real);
    if (!moved->by_position && moved->weight)
        moved->weight = (const char *)moved->weight + line * real;
    if (!moved->by_position && moved->bias)
        moved->bias = (const char *)moved->bias + line * real;
}

// Gives each column the factors of its line. Such a band is one slice.
static void spread_factors(const struct worker *worker, enum operand_index end,
                           struct factors *spread) {
    const struct job *job = worker->job;
    const struct factors *own = &worker->factors;
    const int64_t real = dtype_size(job->plan->arithmetic), lines = worker->band.count;
    const int64_t spacing = worker->column_records.pitch * real;
    const int64_t pixels = job->schedule.line_columns;
    char *weight = worker->column_factors + ALL_FACTORS * spacing, *bias = weight + spacing;
    *spread = *own;
    point_factors(spread, worker->column_factors, spacing);
    spread->weight = weight;
    spread->bias = bias;
    for (int i = 0; i < (own->rescaled ? ALL_FACTORS : end > DY ? USUAL_FACTORS : 0); i++)
        job->kernels->spread(worker->column_factors + i * spacing,
                             (char *)own->shift + i * worker->pitch * real, lines, pixels);
    if (end == OPERANDS || (end > DY && own->activation)) {
        job->kernels->spread(weight, own->weight, lines, pixels);
        if (reads_bias(job->plan))
            job->kernels->spread(bias, own->bias, lines, pixels);
    }
}

void normkit_open_slice(struct worker *worker, int64_t line, struct range positions,
                        enum operand_index end, struct slice *slice) {
    const struct plan *plan = worker->job->plan;
    const struct schedule *s = &worker->job->schedule;
    slice->lines =
        (struct range){worker->band.first + line, least(s->slice_lines, worker->band.count - line)};
    slice->positions = positions;
    slice->replicas = positions.count >= s->replicas ? s->replicas : 1;
    slice->factors = &slice->moved_factors;
    if (s->line_columns > 1)
        spread_factors(worker, end, &slice->moved_factors);
    else if (line > 0)
        move_factors(worker, line, &slice->moved_factors);
    else
        slice->factors = &worker->factors;

    struct tile *tile = &slice->tile;
    const bool writes = end == OPERANDS;
    tile->type = s->tile_type;
    tile->walk = plan->walk;
    tile->stream = s->stream;
    const int64_t row_positions = slice->replicas * s->line_columns;
    tile->rows = plan->walk == ROWS ? slice->lines.count : positions.count / row_positions;
    tile->columns = plan->walk == ROWS ? positions.count : slice->lines.count * row_positions;
    open_x(worker, slice, writes);
    if (end > DY && plan->backward && s->staged[DY])
        stage_input(worker, DY, slice);
    else if (end > DY && plan->backward)
        tile->dy = in_place(worker, DY, slice, writes);
    if (!writes)
        return;
    tile->addend = plan->backward && plan->addend.data ? read_matrix(worker, ADDEND, slice, writes)
                                                       : (struct matrix){NULL, 0, 0};
    const char *out = plan->out.data;
    tile->out = out && !s->staged[OUT] ? in_place(worker, OUT, slice, writes)
                                       : staging_of(worker, OUT, slice);
    // Past a window lies another thread's output.
    tile->out.ahead = plan->walk == COLUMNS ? column_depth(s) / STRIP_ROWS * tile->out.stride
                      : s->windows == 1     ? NEAR_AHEAD
                                            : 0;
    tile->repeatable = out != plan->x.data && out != plan->dy.data && out != plan->addend.data;
}

void normkit_store_slice(struct worker *worker, const struct slice *slice) {
    const struct job *job = worker->job;
    if (job->schedule.staged[OUT])
        copy_tile(worker, OUT, slice, slice->tile.out, true);
    if (job->schedule.staged[SUM] && job->plan->backward)
        copy_tile(worker, SUM, slice, slice->tile.out, true);
}
