#include "twin.h"

static struct operands forward_operands(normkit_forward_args *a, enum step step) {
    const enum role in = step == WHOLE_NORM ? INPUT : IGNORED;
    const enum role out = step == WHOLE_NORM ? OUTPUT : IGNORED;
    const enum role running = a->flags & NORMKIT_INFERENCE ? in : out;
    const enum role padding = step == MERGE_PARTS ? IGNORED : INPUT;
    // clang-format off
    return (struct operands){19, {
        {&a->x, INPUT}, {&a->weight, in}, {&a->bias, in}, {&a->residual, in}, {&a->scale, in},
        {&a->shift, in}, {&a->y, out}, {&a->sum, out}, {&a->mean, out}, {&a->rstd, out},
        {&a->running_mean, running}, {&a->running_var, running},
        {&a->gate, in}, {&a->shortcut, in}, {&a->mask, padding}, {&a->lengths, padding}, {&a->seed, in},
        {&a->y_scales, a->flags & NORMKIT_GIVEN_SCALES ? in : out},
        {&a->moments, step == WHOLE_NORM ? INPUT : OUTPUT}}};
    // clang-format on
}

static struct operands backward_operands(normkit_backward_args *a, enum step step) {
    const enum role in = step == WHOLE_NORM ? INPUT : IGNORED;
    const enum role out = step == WHOLE_NORM ? OUTPUT : IGNORED;
    // clang-format off
    return (struct operands){27, {
        {a->y.data ? &a->y : &a->x, INPUT}, {a->y.data ? &a->x : &a->y, INPUT}, {&a->dy, INPUT},
        {&a->weight, INPUT}, {&a->bias, INPUT}, {&a->mean, INPUT}, {&a->rstd, INPUT},
        {&a->running_mean, INPUT}, {&a->running_var, INPUT}, {&a->scale, INPUT},
        {&a->shift, INPUT}, {&a->moments, INPUT}, {&a->dx_addend, in}, {&a->dx, out},
        {&a->dweight, out}, {&a->dbias, out}, {&a->dresidual, out}, {&a->dscale, out},
        {&a->gate, INPUT}, {&a->shortcut, INPUT}, {&a->dgate, out}, {&a->dshortcut, out},
        {&a->mask, INPUT}, {&a->lengths, INPUT}, {&a->seed, INPUT},
        {&a->dshift, out}, {&a->gradient_sums, step == WHOLE_NORM ? INPUT : OUTPUT}}};
    // clang-format on
}

struct operands operands_of(struct request *request) {
    return request->is_backward ? backward_operands(&request->args.backward, request->problem.step)
                                : forward_operands(&request->args.forward, request->problem.step);
}

normkit_status submit(const normkit_context *context, const struct request *request,
                      const void *args) {
    return try_call(context, &request->problem, request->is_backward ? NULL : args, args);
}

// The order of x's strides picks the walk, and so the bits. In a tie, positions come first.
static void pack_in_order_of(const normkit_tensor *x, const struct request *request,
                             normkit_tensor *packed) {
    const bool layer = request->problem.norm <= RMS && request->problem.step == WHOLE_NORM;
    uint32_t axes = request->args.forward.axes;
    axes = axes ? axes : NORMKIT_AXIS(layer ? x->rank - 1 : 1);
    int64_t keys[NORMKIT_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++) {
        const bool is_line = (axes >> axis & 1) != layer;
        keys[axis] = x->shape[axis] > 1 ? llabs(x->strides[axis]) * 16 + is_line * 8 + 7 - axis : 0;
    }
    for (int axis = 0; axis < x->rank; axis++) {
        packed->strides[axis] = 1;
        for (int other = 0; other < x->rank; other++)
            packed->strides[axis] *= keys[other] < keys[axis] ? x->shape[other] : 1;
    }
}

static normkit_tensor moved(normkit_tensor view, const char *from, const char *to) {
    view.data = to + ((const char *)view.data - from);
    return view;
}

static void check_same_values(const struct request *request, int operand,
                              const normkit_tensor *view, const normkit_tensor *twin) {
    double *left = read_view(view), *right = read_view(twin);
    for (int64_t i = 0, count = element_count(view); i < count; i++)
        CHECK_THAT(same_bits(left[i], right[i]), "%s: operand %d has %a at %ld, and its twin %a",
                   describe(&request->problem), operand, left[i], (long)i, right[i]);
    free(left);
    free(right);
}

void check_against_twin(struct request request, char *before, const char *after, size_t size) {
    struct request twin = request;
    const struct operands own = operands_of(&request), twins = operands_of(&twin);
    struct buffer buffers[MOST_OPERANDS] = {0};
    for (int i = 0; i < own.count; i++) {
        const normkit_tensor *view = own.at[i].view;
        if (own.at[i].role == IGNORED || !view->data || element_count(view) == 0)
            continue;
        const normkit_tensor original = moved(*view, after, before);
        if (view->dtype == NORMKIT_I64) { // which would lose digits as a double
            *twins.at[i].view = original;
            continue;
        }
        buffers[i] = make_buffer(view->dtype, view->rank, view->shape, PACKED, AT_END, NULL);
        if (i == 0)
            pack_in_order_of(view, &request, &buffers[i].tensor);
        double *values = read_view(&original);
        write_view(&buffers[i].tensor, values);
        free(values);
        *twins.at[i].view = buffers[i].tensor;
    }
    CHECK_THAT(submit(NULL, &twin, &twin.args) == NORMKIT_OK, "only the twin is refused: %s",
               normkit_last_error());

    for (int i = 0; i < own.count; i++) {
        if (own.at[i].role == OUTPUT && buffers[i].mapping) {
            const normkit_tensor original = moved(*own.at[i].view, after, before);
            check_same_values(&request, i, own.at[i].view, &buffers[i].tensor);
            poison_view(own.at[i].view);
            poison_view(&original);
        }
        free_buffer(&buffers[i]);
    }
    CHECK_THAT(memcmp(before, after, size) == 0, "%s: a byte outside the outputs was written",
               describe(&request.problem));
}
