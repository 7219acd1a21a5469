// The header's bounds on scratch memory and on the stack.
#include "plans.h"
#include "platform/compiler.h"
#include "platform/integers.h"
#include "sweeps.h"

#if WITH_64_BIT_POINTERS
// Queries touch no data, so the tensors need not exist.
static normkit_tensor elsewhere(int place, normkit_tensor view) {
    view.data = (void *)((uintptr_t)place << 59); // NOLINT(performance-no-int-to-ptr)
    return view;
}

// Of a problem of rank 3 with one axis in `axes`. `x` has its strides, and so has dy unless the
// problem's out_layout is PACKED.
static int64_t scratch_for(struct problem p, normkit_tensor x, bool is_backward, int64_t threads) {
    const int64_t width = x.shape[__builtin_ctz(p.axes)];
    const normkit_tensor absent = {0}, vector = NORMKIT_TENSOR(NORMKIT_F32, NULL, width);
    const normkit_tensor by_sample = NORMKIT_TENSOR(NORMKIT_F32, NULL, x.shape[0], width);
    const normkit_tensor y = normkit_make_tensor(p.out_type ? p.out_type : p.type, NULL, 3, x.shape,
                                                 p.out_layout == PACKED ? NULL : x.strides);
    const normkit_forward_args forward = {
        .size = sizeof forward,
        .axes = p.axes,
        .groups = p.groups,
        .activation = p.activation,
        .flags = p.norm >= INSTANCE ? NORMKIT_BIASED_RUNNING_VAR : 0,
        .x = elsewhere(1, x),
        .y = elsewhere(2, y),
        .weight = elsewhere(3, vector),
        .running_var = p.norm >= INSTANCE ? elsewhere(4, vector) : absent,
        .residual = p.fusions & RESIDUAL ? elsewhere(5, x) : absent,
        .scale = p.fusions & SCALE ? elsewhere(6, by_sample) : absent,
        .gate = p.fusions & GATE ? elsewhere(10, x) : absent,
        .shortcut = p.fusions & SHORTCUT ? elsewhere(10, x) : absent,
        .mask = p.fusions & MASK
                    ? elsewhere(11, normkit_make_tensor(NORMKIT_BOOL, NULL, 3, x.shape, NULL))
                    : absent};
    const normkit_backward_args backward = {.size = sizeof backward,
                                            .axes = p.axes,
                                            .flags = NORMKIT_NO_BIAS | NORMKIT_NO_SHIFT,
                                            .gate = forward.gate,
                                            .dgate = forward.gate,
                                            .shortcut = forward.shortcut,
                                            .dshortcut = forward.shortcut,
                                            .mask = forward.mask,
                                            .groups = p.groups,
                                            .activation = p.activation,
                                            .x = forward.x,
                                            .dy = forward.y,
                                            .weight = forward.weight,
                                            .scale = forward.scale,
                                            .dx = forward.x,
                                            .dx_addend = forward.x,
                                            .dresidual = forward.residual,
                                            .dweight = elsewhere(7, vector),
                                            .dbias = elsewhere(8, vector),
                                            .dscale = p.fusions & SCALE ? elsewhere(9, by_sample)
                                                                        : absent};
    size_t needed = 0;
    normkit_context context = normkit_make_context(normkit_pool_run, NULL, threads);
    context.workspace_query = &needed;
    call_in(&context, &p, is_backward ? NULL : &forward, &backward);
    return (int64_t)needed;
}

static normkit_tensor x_of(const struct problem *p, int fastest, int64_t step) {
    normkit_tensor x = normkit_make_tensor(p->type, NULL, 3, p->shape, NULL);
    for (int place = 0; place < 3; place++) {
        const int axis = (fastest + 3 - place) % 3;
        x.strides[axis] = step;
        step *= p->shape[axis];
    }
    return x;
}

TEST(scratch_memory_stays_within_the_stated_bound) {
    for (int i = 0; i < 200000; i++) {
        struct problem p = {(enum norm_kind)random_below(NORM_KINDS), .rank = 3};
        const int fastest = (int)random_below(3), axis = p.norm <= RMS ? 1 + i / 2 % 2 : 1;
        for (int a = 0; a < 3; a++)
            p.shape[a] = 1 + random_below(INT64_C(1) << random_below(a == fastest ? 23 : 14));
        for (int a = 0; i % 3 == 0 && a < 3; a++) // these fill their tiles
            p.shape[a] = power_of_two_below(p.shape[a]);
        p.axes = NORMKIT_AXIS(axis);
        p.groups = p.norm != GROUP ? 0 : random_below(2) ? 1 : p.shape[1];
        p.type = types[random_below(COUNT(types))];
        p.out_type = sometimes_a_type();
        p.out_layout = random_below(3) ? SAME_AS_X : PACKED;
        p.fusions = p.norm <= RMS ? (unsigned)random_bits() & (RESIDUAL | SCALE) : 0;
        p.fusions |= sometimes(MASK | (p.norm <= RMS ? GATE : SHORTCUT));
        p.activation = (normkit_activation)sometimes(NORMKIT_GELU | NORMKIT_RELU);

        const normkit_tensor x = x_of(&p, fastest, 1 + random_below(2));
        const bool is_backward = i % 2;
        const int64_t threads = 1 + random_below(1 << random_below(7));
        const int64_t needed = scratch_for(p, x, is_backward, threads);
        const int64_t limit =
            threads * ((4 << 20) + (p.groups ? 320 * p.shape[1] / p.groups : 0)) +
            element_count(&x) * format_of(p.type).bytes / 4 +
            (is_backward && p.fusions & SCALE ? 16 * p.shape[0] * p.shape[axis] : 0);
        CHECK_THAT(needed <= limit, "%s: needs %ld bytes for %ld threads", describe(&p),
                   (long)needed, (long)threads);
        // With lengths, each thread has about the first term for a sample of any length.
        if ((p.norm == GROUP || p.norm == INSTANCE) && p.shape[0] == 1)
            CHECK_THAT(scratch_for(p, x, is_backward, 1) <=
                           (3 << 20) + (p.groups ? 320 * p.shape[1] / p.groups : 0),
                       "%s needs too much", describe(&p));
    }
}

// Mostly the benchmark's, as samples, channels and pixels.
static const struct problem workloads[] = {
    {LAYER, SHAPE(1, 768, 1)},
    {LAYER, SHAPE(128, 768, 1)},
    {LAYER, SHAPE(3136, 96, 1)},
    {LAYER, SHAPE(65536, 32, 1)},
    {LAYER, SHAPE(2048, 768, 1)},
    {LAYER, SHAPE(1500, 1001, 1)},
    {LAYER, SHAPE(8192, 4096, 1)},
    {RMS, SHAPE(1, 4096, 1)},
    {RMS, SHAPE(512, 4096, 1)},
    {RMS, SHAPE(16384, 128, 1)},
    {BATCH, SHAPE(32, 64, 56 * 56)},
    {BATCH, SHAPE(32, 512, 7 * 7)},
    {BATCH, SHAPE(4096, 256, 1)},
    {BATCH, SHAPE(128, 512, 2 * 2)},
    {GROUP, SHAPE(2, 320, 64 * 64), .groups = 32},
    {INSTANCE, SHAPE(1, 128, 128 * 128)},
    {GROUP, SHAPE(1, 128, 256 * 256), .groups = 32},
    {INSTANCE, SHAPE(4, 256, 32 * 32)},
};

static void check_growth(struct problem p, bool channels_last, bool is_backward, int64_t threads) {
    enum { ON_STACK = 36 << 10 }; // up to which a query answers 0
    int64_t usual = 0;
    // With idle threads, longer lines both wake more of them and give each more scratch.
    const int axes = threads > 8 ? 1 : p.shape[2] > 1 ? 3 : 2;
    for (int grown = -1; grown < axes; grown++) {
        struct problem q = p;
        if (grown >= 0)
            q.shape[grown] *= 10;
        normkit_tensor x = x_of(&q, 2, 1);
        if (channels_last) {
            x.strides[1] = 1;
            x.strides[2] = q.shape[1];
        }
        const int64_t needed = scratch_for(q, x, is_backward, threads);
        usual = grown >= 0 ? usual : needed ? needed : ON_STACK;
        CHECK_THAT(needed <= 10 * usual, "%s: %ld threads need %ld bytes, up from %ld",
                   describe(&q), (long)threads, (long)needed, (long)usual);
    }
}

TEST(scratch_memory_grows_no_faster_than_the_data) {
    for (int w = 0; w < COUNT(workloads); w++)
        for (int form = 0; form < 8; form++)
            for (int64_t threads = 1; threads <= 64; threads *= 8) {
                struct problem p = workloads[w];
                p.axes = NORMKIT_AXIS(1);
                p.type = form & 1 ? NORMKIT_BF16 : NORMKIT_F32;
                check_growth(p, form & 2, form & 4, threads);
            }
}

TEST(a_scale_for_each_token_needs_no_more_scratch_for_more_tokens) {
    struct problem p = {LAYER, SHAPE(1 << 13, 1, 768), .axes = NORMKIT_AXIS(2), .type = NORMKIT_F32,
                        .fusions = SCALE};
    for (int is_backward = 0; is_backward < 2; is_backward++) {
        struct problem more = p;
        more.shape[0] *= 64;
        CHECK(scratch_for(more, x_of(&more, 2, 1), is_backward, 4) ==
              scratch_for(p, x_of(&p, 2, 1), is_backward, 4));
    }
}

static int64_t workers_of_64(normkit_norm norm, int64_t groups, normkit_tensor x,
                             bool is_backward) {
    const normkit_forward_args forward = {.size = sizeof forward,
                                          .axes = NORMKIT_AXIS(1),
                                          .groups = groups,
                                          .x = elsewhere(1, x),
                                          .y = elsewhere(2, x)};
    const normkit_backward_args backward = {
        .size = sizeof backward,
        .axes = forward.axes,
        .groups = groups,
        .x = forward.x,
        .dy = forward.y,
        .dx = forward.y,
        .dweight = elsewhere(3, NORMKIT_TENSOR(NORMKIT_F32, NULL, x.shape[1]))};
    return facts_of_plan(norm, is_backward ? NULL : &forward, &backward, 64).workers;
}

// A thread repays its waking from 16,384 elements on. Rows' backward keeps its partial sums few.
TEST(a_megabyte_feeds_as_many_threads_as_its_size_allows) {
    for (int w = 0; w < COUNT(workloads); w++)
        for (int form = 0; form < 8; form++) {
            struct problem p = workloads[w];
            p.type = form & 1 ? NORMKIT_BF16 : NORMKIT_F32;
            normkit_tensor x = x_of(&p, 2, 1);
            if (form & 2) {
                x.strides[1] = 1;
                x.strides[2] = p.shape[1];
            }
            const int64_t elements = element_count(&x), allowed = least(elements / 16384, 64);
            const int64_t workers =
                workers_of_64(NORMKIT_LAYER_NORM + p.norm, p.groups, x, form & 4);
            CHECK_THAT(elements * format_of(p.type).bytes < 1 << 20 ||
                           workers >= (form & 4 && p.norm <= RMS ? allowed / 2 : allowed),
                       "%s: form %d has work for %ld threads", describe(&p), form, (long)workers);
        }
}
#endif

#if defined(NDEBUG) && WITH_THREADS        // the bound is that of a release build
enum { PAINT = 0xa5, PAINTED = 96 << 10 }; // musl's threads have 128 KiB
static uintptr_t most_stack_used;

// Returns where the paint begins. It lies where the caller's next call will have its frames.
static NOINLINE uintptr_t paint_stack(void) {
    unsigned char area[PAINTED];
    memset(area, PAINT, sizeof area);
    uintptr_t bottom = (uintptr_t)area;
    __asm__ volatile("" : "+r"(bottom) : : "memory"); // or the compiler would drop the paint
    return bottom;
}

struct errand {
    const normkit_context *context;
    const struct problem *problem;
    const normkit_forward_args *forward;
    const normkit_backward_args *backward;
    normkit_status status;
};

static void run_errand(void *arg) {
    struct errand *e = arg;
    const uintptr_t top = (uintptr_t)__builtin_frame_address(0);
    uintptr_t deepest = paint_stack();
    e->status = try_call(e->context, e->problem, e->forward, e->backward);
    while (*(const volatile unsigned char *)deepest == PAINT) // NOLINT(performance-no-int-to-ptr)
        deepest++;
    most_stack_used = top - deepest > most_stack_used ? top - deepest : most_stack_used;
}

static normkit_status call_on_painted_stack(const normkit_context *context, const struct problem *p,
                                            const normkit_forward_args *forward,
                                            const normkit_backward_args *backward) {
    struct errand errand = {context, p, forward, backward};
    join_thread(start_thread(run_errand, &errand));
    return errand.status;
}

TEST(slow_calls_use_at_most_50_kib_of_stack) {
    for (int i = 0; i < 600; i++) {
        struct problem p = random_problem();
        p.distribution = i % 3 ? p.distribution : MIXED_SCALES;
        p = complete(i / 4 % 2 ? with_random_fusions(p, i % 5) : p);
        struct inputs in = make_inputs(&p);
        struct solution solution =
            solve(&p, &in,
                  (struct setting){
                      .isa = i % 4, .threads = i % 5 ? 0 : 7, .caller = call_on_painted_stack});
        free_solution(&solution);
        free_inputs(&in);
    }
    CHECK_THAT(most_stack_used <= 50 << 10, "a call used %zu bytes", (size_t)most_stack_used);
}
#endif
