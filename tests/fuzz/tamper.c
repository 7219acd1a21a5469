#include "tamper.h"

#include "prepared.h"
#include "twin.h"

enum { ROUNDS = 3, MARGIN = 512, MOST_ELEMENTS = 1 << 18, LARGEST_STRUCT = 1 << 17 };

// All operands lie in one block, so that they can overlap, and any stray write shows.
struct block {
    char *bytes;
    int64_t size;
};

// Mostly small, and otherwise at the edge of what 32, 56 or 64 bits hold.
static int64_t any_integer(void) {
    if (random_below(4) < 3)
        return random_below(12) - 2;
    const uint64_t power = UINT64_C(1) << random_below(64);
    const uint64_t near = power + (uint64_t)random_below(3) - 1;
    return (int64_t)(random_below(4) == 3 ? -near : near);
}

static double any_real(void) {
    static const double reals[] = {0, -0.0, 1, 0.5, -1, 5e-324, 1e-40, 1e40, 1e308, INFINITY, NAN};
    return reals[random_below(COUNT(reals))];
}

static size_t any_size(size_t proper) {
    return random_below(4) == 3 ? (size_t)any_integer()
                                : 8 * (size_t)random_below((int64_t)proper / 8 + 4);
}

// ---- Changes ----

// Moves the operands into a new block, now and then with another type.
static struct block gather(const struct operands *operands) {
    struct block block = {NULL, MARGIN};
    normkit_tensor sources[MOST_OPERANDS];
    int64_t offsets[MOST_OPERANDS];
    const bool retypes = random_below(4) == 3;
    for (int i = 0; i < operands->count; i++) {
        normkit_tensor *view = operands->at[i].view;
        sources[i] = *view;
        if (retypes && view->data && view->dtype <= NORMKIT_F64 && random_below(2))
            view->dtype = (int32_t)(1 + random_below(NORMKIT_F64));
        const struct span span = view->data ? span_of(view) : (struct span){0, 0};
        offsets[i] = block.size - span.begin;
        block.size += (span.end - span.begin + 63) / 64 * 64;
    }
    block.size += MARGIN;
    block.bytes = allocate(block.size, 1);
    for (int i = 0; i < operands->count; i++) {
        if (!sources[i].data)
            continue;
        double *values = read_view(&sources[i]);
        operands->at[i].view->data = block.bytes + offsets[i];
        write_view(operands->at[i].view, values);
        free(values);
    }
    return block;
}

static normkit_tensor *choose_view(const struct operands *operands) {
    int index = (int)random_below(operands->count);
    const bool may_be_absent = random_below(8) == 7;
    for (int tries = operands->count; !may_be_absent && tries > 0; tries--)
        index = (index + !operands->at[index].view->data) % operands->count;
    return operands->at[index].view;
}

static const void *nudged(const void *data) {
    const uintptr_t address = (uintptr_t)data + (uintptr_t)any_integer();
    return (const void *)address; // NOLINT(performance-no-int-to-ptr)
}

// Gives two views alternate elements, or alternate rows, of the memory of one.
static void interleave(normkit_tensor *view, normkit_tensor *other, int axis) {
    const uint64_t step = (uint64_t)other->strides[axis] * (uint64_t)format_of(other->dtype).bytes;
    *view = *other;
    view->data = (const void *)((uintptr_t)other->data + step); // NOLINT(performance-no-int-to-ptr)
    for (int outer = 0; outer <= axis; outer++)
        view->strides[outer] = other->strides[outer] =
            (int64_t)(2 * (uint64_t)other->strides[outer]);
}

// In all views that have the old extent, so that their shapes may still agree.
static void change_extent(const struct operands *operands, int64_t old, int64_t extent) {
    for (int i = 0; i < operands->count; i++)
        for (int axis = 0; axis < NORMKIT_MAX_RANK; axis++)
            if (operands->at[i].view->shape[axis] == old)
                operands->at[i].view->shape[axis] = extent;
}

static void change_view(const struct operands *operands) {
    normkit_tensor *view = choose_view(operands), *other = choose_view(operands);
    const int axis = (int)random_below(
        view->rank > 0 && view->rank < NORMKIT_MAX_RANK ? view->rank : NORMKIT_MAX_RANK);
    // clang-format off
    switch (random_below(16)) {
    case 0: view->strides[axis] = 0; break;
    case 1: view->strides[axis] = any_integer(); break;
    case 2: view->strides[axis] = other->strides[random_below(NORMKIT_MAX_RANK)]; break;
    case 3: view->shape[axis] = any_integer(); break;
    case 4: change_extent(operands, view->shape[axis], any_integer()); break;
    case 5: view->rank = (int32_t)any_integer(); break;
    case 6: view->dtype = (int32_t)any_integer(); break;
    case 7: view->extension = view->data; break;
    case 8: view->data = NULL; break;
    case 9: view->data = nudged(view->data); break;
    case 10: view->data = nudged(other->data); break;
    case 11: view->data = other->data; break;
    case 12: interleave(view, other, axis); break;
    default: *view = *other;
    }
    // clang-format on
}

static void change_option(struct request *request) {
    normkit_forward_args *forward = &request->args.forward;
    normkit_backward_args *backward = &request->args.backward;
#define FIELD(name) *(request->is_backward ? &backward->name : &forward->name)
    // clang-format off
    switch (random_below(15)) {
    case 0: FIELD(eps) = any_real(); break;
    case 1: FIELD(axes) = (uint32_t)any_integer(); break;
    case 2: FIELD(flags) ^= (uint32_t)any_integer(); break;
    case 3: FIELD(groups) = any_integer(); break;
    case 4: FIELD(round_to) = (int32_t)any_integer(); break;
    case 5: FIELD(activation) = (int32_t)any_integer(); break;
    case 6: FIELD(negative_slope) = any_real(); break;
    case 7: *(request->is_backward ? &backward->eps : &forward->momentum) = any_real(); break;
    case 8: request->problem.norm = (enum norm_kind)random_below(NORM_KINDS); break;
    case 9: request->problem.step = (enum step)random_below(MERGE_PARTS + 1); break;
    case 10: FIELD(group_size) = any_integer(); break;
    case 11: FIELD(length_axis) = any_integer(); break;
    case 12: FIELD(dropout) = any_real(); break;
    case 13: *(request->is_backward ? &backward->gate_activation : &forward->block_size) = any_integer(); break;
    default: FIELD(size) = any_size(request->is_backward ? sizeof *backward : sizeof *forward);
    }
    // clang-format on
}

static void change_context(normkit_context *context) {
    // clang-format off
    switch (random_below(4)) {
    case 0: *context = normkit_make_context(normkit_pool_run, NULL, any_integer()); break;
    case 1: context->backend = any_integer(); break;
    case 2: context->size = any_size(sizeof *context); break;
    default: context->workspace_size -= context->workspace_size > 0;
    }
    // clang-format on
}

// Returns the struct as a program with another header would hold it: in just as many bytes as its
// first field says. Clears what lies past them in the original.
static void *as_its_size_says(void *original, size_t proper) {
    const size_t size = *(size_t *)original;
    const size_t held = size < sizeof size || size > LARGEST_STRUCT ? sizeof size : size;
    char *copy = calloc(held, 1);
    CHECK(copy);
    memcpy(copy, original, held < proper ? held : proper);
    if (held < proper)
        memset((char *)original + held, 0, proper - held);
    else if (held > proper)
        copy[held - 1] = (char)random_below(2);
    return copy;
}

// ---- What must come of them ----

enum soundness { IN_BLOCK, ELSEWHERE, MALFORMED };

// In long doubles, which none of this overflows.
static enum soundness soundness_of(const normkit_tensor *view, struct block block) {
    if (view->rank < 0 || view->rank > NORMKIT_MAX_RANK || view->dtype < NORMKIT_F32 ||
        view->dtype > NORMKIT_I64 || view->extension)
        return MALFORMED;
    const long double size = format_of(view->dtype).bytes;
    long double count = 1, begin = (long double)(uintptr_t)view->data - (uintptr_t)block.bytes;
    long double end = begin + size;
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->shape[axis] < 0)
            return MALFORMED;
        const long double reach = size * (view->shape[axis] - 1) * view->strides[axis];
        *(reach < 0 ? &begin : &end) += reach;
        count *= view->shape[axis];
    }
    if (count > 0 && fmaxl(count, end - begin) > INT64_MAX)
        return MALFORMED;
    return count == 0 || (begin >= 0 && end <= block.size && count <= MOST_ELEMENTS) ? IN_BLOCK
                                                                                     : ELSEWHERE;
}

// `args` is the request's own, as another header would hold them.
static normkit_status submit_prepared(const normkit_context *context, const struct request *request,
                                      const void *args) {
    const normkit_norm norm = NORMKIT_LAYER_NORM + request->problem.norm;
    const normkit_addresses addresses =
        addresses_of(request->is_backward ? NULL : &request->args.forward, &request->args.backward);
    normkit_prepared prepared;
    const normkit_status status = request->is_backward
                                      ? normkit_prepare_backward(&prepared, norm, context, args)
                                      : normkit_prepare(&prepared, norm, context, args);
    return status != NORMKIT_OK ? status : normkit_run(&prepared, context, &addresses);
}

static void check_call(struct request *request, normkit_context context, struct block block) {
    const size_t proper =
        request->is_backward ? sizeof request->args.backward : sizeof request->args.forward;
    const bool merges = !request->is_backward && request->problem.step == MERGE_PARTS;
    if (merges) // which takes no struct
        request->args.forward.size = proper;
    void *args = as_its_size_says(&request->args, proper);
    request->args.forward.size = proper;

    const struct operands operands = operands_of(request);
    enum soundness worst = IN_BLOCK;
    for (int i = 0; i < operands.count; i++)
        if (operands.at[i].role != IGNORED && operands.at[i].view->data) {
            const enum soundness soundness = soundness_of(operands.at[i].view, block);
            worst = soundness > worst ? soundness : worst;
        }
    // The library cannot know that memory is not the caller's, so such a call may only ask.
    size_t needed = 0;
    if (worst == ELSEWHERE) {
        context.size = sizeof context;
        context.workspace_query = &needed;
    }
    normkit_context *held_context = as_its_size_says(&context, sizeof context);

    char *before = memcpy(allocate(block.size, 1), block.bytes, (size_t)block.size);
    CHECK(normkit_layer_norm(NULL, NULL) != NORMKIT_OK); // leaves an error to be replaced
    const bool prepares = request->problem.step == WHOLE_NORM && random_below(3) == 2;
    const normkit_status status =
        (prepares ? submit_prepared : submit)(held_context, request, args);
    const char *error = normkit_last_error();
    if (status == NORMKIT_OK)
        CHECK(worst != MALFORMED);
    else
        CHECK(status != NORMKIT_OUT_OF_MEMORY && error[0] && strcmp(error, "args is NULL") != 0);
    if (status == NORMKIT_OK && worst == IN_BLOCK)
        check_against_twin(*request, before, block.bytes, (size_t)block.size);
    else
        CHECK_THAT(memcmp(before, block.bytes, (size_t)block.size) == 0, "wrote, after: %s", error);
    free(before);
    free(held_context);
    free(args);
}

normkit_status tamper_and_call(const normkit_context *good_context, const struct problem *problem,
                               const normkit_forward_args *forward,
                               const normkit_backward_args *backward) {
    for (int round = 0; round < ROUNDS; round++) {
        normkit_context context =
            good_context ? *good_context : normkit_make_context(NULL, NULL, 1);
        struct request request = {*problem, !forward};
        if (forward)
            request.args.forward = *forward;
        else
            request.args.backward = *backward;
        const struct operands operands = operands_of(&request);
        const struct block block = gather(&operands);
        for (int64_t changes = 1 + random_below(2) * random_below(5); changes > 0; changes--) {
            const int64_t kind = random_below(8);
            if (kind < 5)
                change_view(&operands);
            else if (kind < 7)
                change_option(&request);
            else
                change_context(&context);
        }
        check_call(&request, context, block);
        free(block.bytes);
    }
    const bool prepares = good_context && good_context->workspace && random_below(2);
    return (prepares ? try_prepared : try_call)(good_context, problem, forward, backward);
}
