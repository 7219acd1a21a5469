#include "parts.h"

#include <stdlib.h>

enum { PARTS = 3, EMPTY_PART = 1 };

static const normkit_tensor absent;

static normkit_tensor slice(normkit_tensor tensor, int64_t first, int64_t end) {
    if (tensor.data && first < end)
        tensor.data =
            (const char *)tensor.data + first * tensor.strides[0] * format_of(tensor.dtype).bytes;
    tensor.shape[0] = end - first;
    return tensor;
}

static normkit_tensor part_of(normkit_tensor tensor, int part) {
    const int64_t cuts[] = {0, tensor.shape[0] / 3, tensor.shape[0] / 3, tensor.shape[0]};
    return slice(tensor, cuts[part], cuts[part + 1]);
}

// A mask may be the same for all samples.
static void cut_padding(const struct problem *p, int part, normkit_tensor *mask,
                        normkit_tensor *lengths) {
    *mask = p->mask_axes & 1 ? part_of(*mask, part) : *mask;
    *lengths = part_of(*lengths, part);
}

static normkit_tensor table_of(normkit_tensor tables, int part) {
    tables = slice(tables, part, part + 1);
    return normkit_make_tensor(NORMKIT_F64, tables.data, 2, tables.shape + 1, tables.strides + 1);
}

static struct buffer make_tables(const struct problem *p, struct setting setting, int64_t parts,
                                 int64_t rows, const double *values) {
    const int64_t shape[] = {parts, rows, p->shape[__builtin_ctz(p->axes)]};
    return make_buffer(NORMKIT_F64, 3, shape, p->vector_layout, setting.offset, values);
}

static void call_step(struct problem p, enum step step, struct setting setting,
                      const normkit_forward_args *forward, const normkit_backward_args *backward) {
    p.step = step;
    call(&p, setting, forward, backward);
}

// Every process would get both totals. Here the empty one writes the first, and another the second.
static void share_totals(int part, normkit_tensor *first, normkit_tensor *second) {
    *first = part == EMPTY_PART ? *first : absent;
    *second = part == PARTS - 1 ? *second : absent;
}

static void forward_in_parts(const struct problem *p, struct setting setting,
                             const normkit_forward_args *whole, normkit_tensor moments) {
    struct buffer gathered = make_tables(p, setting, PARTS, 4, NULL);
    for (int part = 0; part < PARTS; part++) {
        normkit_forward_args args = *whole;
        args.x = part_of(args.x, part);
        cut_padding(p, part, &args.mask, &args.lengths);
        args.moments = table_of(gathered.tensor, part);
        call_step(*p, OWN_PART, setting, &args, NULL);
    }
    call_step(*p, MERGE_PARTS, setting,
              &(normkit_forward_args){.x = gathered.tensor, .moments = moments}, NULL);
    free_buffer(&gathered);
    for (int part = 0; part < PARTS; part++) {
        normkit_forward_args args = *whole;
        args.x = part_of(args.x, part);
        cut_padding(p, part, &args.mask, &args.lengths);
        args.y = part_of(args.y, part);
        args.shortcut = part_of(args.shortcut, part);
        args.moments = moments;
        share_totals(part, &args.running_mean, &args.running_var);
        call(p, setting, &args, NULL);
    }
}

static normkit_backward_args backward_of(const struct problem *p, normkit_backward_args args,
                                         int part, normkit_tensor moments, normkit_tensor sums) {
    normkit_tensor *operands[] = {&args.x,         &args.dy,       &args.dx,
                                  &args.dx_addend, &args.shortcut, &args.dshortcut};
    for (int i = 0; i < COUNT(operands); i++)
        *operands[i] = part_of(*operands[i], part);
    cut_padding(p, part, &args.mask, &args.lengths);
    args.moments = moments;
    args.gradient_sums = sums;
    share_totals(part, &args.dweight, &args.dbias);
    return args;
}

static void backward_in_parts(const struct problem *p, struct setting setting,
                              const normkit_backward_args *whole, normkit_tensor moments) {
    struct buffer gathered = make_tables(p, setting, PARTS, 2, NULL);
    for (int part = 0; part < PARTS; part++) {
        const normkit_backward_args args =
            backward_of(p, *whole, part, moments, table_of(gathered.tensor, part));
        call_step(*p, OWN_PART, setting, NULL, &args);
    }
    double *sums = read_buffer(&gathered);
    for (int64_t size = gathered.count / PARTS, i = size; i < gathered.count; i++)
        sums[i % size] += sums[i];
    struct buffer total = make_tables(p, setting, 1, 2, sums);
    make_read_only(&total);
    for (int part = 0; part < PARTS; part++) {
        const normkit_backward_args args =
            backward_of(p, *whole, part, moments, table_of(total.tensor, 0));
        call(p, setting, NULL, &args);
    }
    free(sums);
    free_buffer(&gathered);
    free_buffer(&total);
}

void call_in_parts(const struct problem *problem, struct setting setting,
                   const normkit_forward_args *forward, const normkit_backward_args *backward) {
    struct buffer moments = make_tables(problem, setting, 1, 4, NULL);
    forward_in_parts(problem, setting, forward, table_of(moments.tensor, 0));
    backward_in_parts(problem, setting, backward, table_of(moments.tensor, 0));
    free_buffer(&moments);
}
