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

// `replicas` is a power of two.
static void replicate(char *array, int64_t bytes, int64_t replicas) {
    for (; replicas > 1; replicas /= 2, bytes *= 2)
        memcpy(array + bytes, array, (size_t)bytes);
}

void normkit_replicate_factors(struct worker *worker) {
    const int64_t real = dtype_size(worker->job->plan->arithmetic);
    const int64_t replicas = worker->job->schedule.replicas;
    const int count = worker->factors.rescaled ? ALL_FACTORS : USUAL_FACTORS;
    for (int i = 0; replicas > 1 && i < count; i++)
        replicate((char *)worker->factors.shift + i * worker->pitch * real,
                  worker->band.count * real, replicas);
}

static const void *load_parameter(struct worker *worker, const struct vector *parameter,
                                  float if_absent, char *buffer, int64_t first, bool refill) {
    const struct job *job = worker->job;
    const struct range window = worker->parameters.window;
    const int64_t real = dtype_size(job->plan->arithmetic);
    if (!converts(job, parameter))
        return parameter->data + first * real;
    if (refill) {
        if (parameter->data)
            normkit_read_vector(job->kernels, parameter, window, buffer);
        else
            job->kernels->widen(
                buffer, 0, &(struct block){(char *)&if_absent, NORMKIT_F32, 1, window.count, 0, 0});
        replicate(buffer, window.count * real, job->schedule.replicas);
    }
    return buffer + (first - window.first) * real;
}

void normkit_load_parameters(struct worker *worker, struct range positions) {
    const struct plan *plan = worker->job->plan;
    const struct range needed = plan->parameters_by_position ? positions : band_channels(worker);
    struct range *window = &worker->parameters.window;
    const bool refill =
        needed.first < window->first || needed.first + needed.count > window->first + window->count;
    if (refill) {
        window->count = worker->job->schedule.parameter_window;
        window->first = least(needed.first, plan->parameters - window->count);
    }
    worker->factors.weight =
        load_parameter(worker, &plan->weight, 1, worker->parameters.weight, needed.first, refill);
    // Adding -0 changes nothing, not even the sign of a zero.
    if (!plan->backward && !worker->factors.plain)
        worker->factors.bias = load_parameter(worker, &plan->bias, -0.0F, worker->parameters.bias,
                                              needed.first, refill);
}

// ---- Tiles ----

static void copy_tile(const struct worker *worker, enum operand_index index,
                      const struct slice *slice) {
    const struct job *job = worker->job;
    const struct operand *operand = operand_at(job->plan, index);
    const bool by_rows = job->plan->walk == ROWS;
    const struct axes *down = by_rows ? &operand->lines : &operand->positions;
    const struct axes *across = by_rows ? &operand->positions : &operand->lines;
    const struct range rows = by_rows ? slice->lines : slice->positions;
    const struct range columns = by_rows ? slice->positions : slice->lines;

    struct block block = {.type = operand->type,
                          .row_stride = down->at[0].stride,
                          .column_stride = across->at[0].stride};
    for (int64_t row = 0; row < rows.count; row += block.rows) {
        block.rows = least(axes_run(down, rows.first + row), rows.count - row);
        for (int64_t column = 0; column < columns.count; column += block.columns) {
            block.columns = least(axes_run(across, columns.first + column), columns.count - column);
            block.data = operand->data + axes_offset(down, rows.first + row) +
                         axes_offset(across, columns.first + column);
            char *packed = worker->staging[index] +
                           (row * columns.count + column) * dtype_size(job->plan->arithmetic);
            if (index == OUT)
                job->kernels->narrow(&block, packed, columns.count);
            else
                job->kernels->widen(packed, columns.count, &block);
        }
    }
}

// How far ahead of its loads a kernel should prefetch: to its next block of rows.
static inline int64_t distance_ahead(const struct worker *worker, const struct operand *operand,
                                     int64_t stride, bool writes) {
    const struct plan *plan = worker->job->plan;
    const struct schedule *s = &worker->job->schedule;
    if (plan->walk == COLUMNS)
        return stride * (writes ? 8 : 16);
    if (!s->stream)
        return 0;
    if (s->pipelined)
        return stride * divide_up(32768, plan->positions * dtype_size(operand->type));
    return axes_offset(&operand->lines, worker->next_line) -
           axes_offset(&operand->lines, worker->band.first);
}

static inline struct matrix open_matrix(struct worker *worker, enum operand_index index,
                                        const struct slice *slice, bool writes) {
    const struct job *job = worker->job;
    const struct plan *plan = job->plan;
    const struct operand *operand = operand_at(plan, index);
    const struct matrix copy = {worker->staging[index],
                                slice->tile.columns * dtype_size(slice->tile.type), 0};
    if (!operand->data)
        return index == OUT ? copy : (struct matrix){NULL, 0, 0};
    if (index == X && writes && plan->backward && plan->inference) {
        // dx does not depend on x, which need not be read and whose NaNs must not spread.
        memset(copy.data, 0, (size_t)copy.stride);
        return (struct matrix){copy.data, 0, 0};
    }
    if (job->schedule.staged[index]) {
        if (index != OUT)
            copy_tile(worker, index, slice);
        return copy;
    }
    const int64_t stride = plan->walk == ROWS ? operand->lines.at[0].stride
                                              : operand->positions.at[0].stride * slice->replicas;
    return (struct matrix){operand->data + axes_offset(&operand->lines, slice->lines.first) +
                               axes_offset(&operand->positions, slice->positions.first),
                           stride, distance_ahead(worker, operand, stride, writes)};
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

void normkit_open_slice(struct worker *worker, int64_t line, struct range positions,
                        enum operand_index end, struct slice *slice) {
    const struct plan *plan = worker->job->plan;
    const struct schedule *s = &worker->job->schedule;
    slice->lines =
        (struct range){worker->band.first + line, least(s->slice_lines, worker->band.count - line)};
    slice->positions = positions;
    slice->replicas = positions.count >= s->replicas ? s->replicas : 1;
    slice->factors = line == 0 ? &worker->factors : &slice->moved_factors;
    if (line > 0)
        move_factors(worker, line, &slice->moved_factors);

    struct tile *tile = &slice->tile;
    const bool writes = end == OPERANDS;
    tile->type = s->tile_type;
    tile->walk = plan->walk;
    tile->stream = s->stream;
    tile->rows = plan->walk == ROWS ? slice->lines.count : positions.count / slice->replicas;
    tile->columns = plan->walk == ROWS ? positions.count : slice->lines.count * slice->replicas;
    tile->x = open_matrix(worker, X, slice, writes);
    if (end > DY && plan->backward)
        tile->dy = open_matrix(worker, DY, slice, writes);
    if (writes && plan->backward)
        tile->addend = open_matrix(worker, ADDEND, slice, writes);
    if (!writes)
        return;
    tile->out = open_matrix(worker, OUT, slice, writes);
    const char *out = plan->out.data;
    tile->repeatable = out != plan->x.data && out != plan->dy.data && out != plan->addend.data;
}

void normkit_store_slice(struct worker *worker, const struct slice *slice) {
    if (worker->job->schedule.staged[OUT])
        copy_tile(worker, OUT, slice);
}
