// Prepared calls and shares. Every problem meets both in `settings`; test_arguments.c has refusals.
#include "prepared.h"
#include "shares.h"
#include "sweeps.h"

// Solves once as usual, and demands those bits in each setting.
static void check_settings(const struct problem *p, const struct inputs *in,
                           const struct setting *others, int count) {
    struct solution usual = solve(p, in, (struct setting){0});
    for (int i = 0; i < count; i++) {
        struct solution other = solve(p, in, others[i]);
        check_same(p, in, &other, &usual, others[i].shares ? "by shares" : "in this setting");
        free_solution(&other);
    }
    free_solution(&usual);
}

TEST(a_prepared_call_runs_on_any_number_of_threads_or_shares) {
    static const struct setting others[] = {
        {.prepared = 64},
        {.prepared = 64, .threads = 3},
        {.prepared = 64, .threads = 2, .shares = true},
        {.prepared = 1, .threads = 3},
        {.prepared = 2, .threads = 7},
        {.prepared = 2, .threads = 5, .shares = true},
    };
    for (int i = 0; i < 2 * COUNT(walks); i += quick ? 5 : 1) {
        const struct problem p = complete(large_walk(i, 66000));
        struct inputs in = make_inputs(&p);
        check_settings(&p, &in, others, COUNT(others));
        free_inputs(&in);
    }
}

// The loop for a few rows gives up at such a row, and the driver must find x as it was.
TEST(one_of_a_few_rows_may_be_extreme) {
    static const struct setting others[] = {{.prepared = 1},
                                            {.prepared = 3, .threads = 3},
                                            {.threads = 3, .shares = true},
                                            {.prepared = 3, .threads = 3, .shares = true}};
    static const int64_t shapes[][2] = {{1, 768}, {4, 768}, {64, 40}, {2, 8192}};
    for (int i = 0; i < 8 * COUNT(shapes); i++) {
        const int64_t rows = shapes[i / 8][0], columns = shapes[i / 8][1];
        const struct problem p = complete((struct problem){
            i & 1 ? RMS : LAYER, SHAPE(rows, columns), .type = i % 3 ? NORMKIT_F32 : NORMKIT_BF16,
            .parameter_type = NORMKIT_F32,
            .options = (i & 1 ? NO_BIAS : 0) | (i & 2 ? IN_PLACE : 0)});
        struct inputs in = make_inputs(&p);
        double *row = in.x + (i & 4 ? rows - 1 : 0) * columns;
        for (int64_t j = 0; j < columns; j++)
            row[j] = round_to(p.type, row[j] * 1e30);
        struct solution solution = solve(&p, &in, others[0]);
        check_accuracy(&p, &in, &solution);
        check_settings(&p, &in, others, COUNT(others));
        free_solution(&solution);
        free_inputs(&in);
    }
}

// ---- Shares ----

#if WITH_THREADS
TEST(there_may_be_more_shares_than_work) {
    static const struct problem problems[] = {
        {LAYER, SHAPE(1, 768)},
        {LAYER, SHAPE(0, 8)},
        {LAYER, SHAPE(2, 20000), .options = ACCUMULATE | IN_PLACE},
        {GROUP, SHAPE(1, 2, 3), .groups = 1, .options = ACCUMULATE},
        {BATCH, SHAPE(1100, 35), .options = RUNNING | ACCUMULATE},
        {BATCH, SHAPE(6, 2), .options = RUNNING | ACCUMULATE, .fusions = IN_PARTS}};
    for (int i = 0; i < 2 * COUNT(problems); i++)
        verify_setting(problems[i / 2],
                       (struct setting){.threads = 16, .shares = true, .prepared = i % 2 * 16});
}
#endif

enum { MOST_ELEMENTS = 1 << 16, MOST_COLUMNS = 8192 };
static float x[MOST_ELEMENTS], weight[MOST_COLUMNS], expected[MOST_ELEMENTS];

// Leaves the usual call's result in `expected`.
static normkit_forward_args solved_rows(const struct problem *p) {
    for (int i = 0; i < MOST_ELEMENTS; i++)
        x[i] = weight[i % MOST_COLUMNS] = (float)(i % 11 - 4);
    normkit_forward_args args = normkit_make_forward_args(1e-5);
    args.x = normkit_make_tensor(NORMKIT_F32, x, 2, p->shape, NULL);
    args.y = normkit_make_tensor(NORMKIT_F32, expected, 2, p->shape, NULL);
    args.weight = NORMKIT_TENSOR(NORMKIT_F32, weight, p->shape[1]);
    call_in(NULL, p, &args, NULL);
    return args;
}

static bool is_expected(const void *y, const struct problem *p) {
    return memcmp(y, (const char *)expected, (size_t)(p->shape[0] * p->shape[1]) * sizeof(float)) ==
           0;
}

// The shares run in turn, as they may if none waits for another.
TEST(shares_of_usual_rows_need_no_barrier_in_forward) {
    static const int64_t shapes[][2] = {{1, 4096}, {7, 768}, {5, 8192}, {16, 4096}, {500, 128}};
    for (int i = 0; i < 2 * COUNT(shapes); i++) {
        const struct problem p = {i % 2 ? RMS : LAYER, SHAPE(shapes[i / 2][0], shapes[i / 2][1])};
        normkit_forward_args args = solved_rows(&p);
        float *y = allocate(MOST_ELEMENTS, sizeof(float));
        args.y.data = y;
        normkit_context context = normkit_make_share_context(0, 4, forbidden_barrier, NULL);
        context.workspace_query = &context.workspace_size;
        call_in(&context, &p, &args, NULL);
        context.workspace_query = NULL;
        context.workspace = allocate((int64_t)context.workspace_size, 1);
        for (; context.share < context.threads; context.share++)
            call_in(&context, &p, &args, NULL);
        CHECK(is_expected(y, &p));
        free(context.workspace);
        free(y);
    }
}

#if WITH_THREADS
// These are large enough that all shares start at once. run_shares compares their barriers.
TEST(slow_concurrent_shares_on_every_walk) {
    barriers_passed = 0;
    for (int i = 0; i < 2 * COUNT(walks); i++) {
        struct problem p = large_walk(i, 66000);
        p.fusions |= p.norm == BATCH && i % 2 ? IN_PARTS : 0;
        verify_setting(
            p, (struct setting){
                   .isa = PORTABLE, .threads = 4, .shares = true, .prepared = i % 3 % 2 * 4});
    }
    CHECK(barriers_passed >= COUNT(walks));
}

// ---- One prepared call on many threads ----

struct runner {
    struct thread *thread;
    const struct problem *problem;
    const normkit_prepared *prepared;
    size_t workspace_size;
    bool right;
};

static void run_repeatedly(void *arg) {
    struct runner *runner = arg;
    normkit_context context = normkit_make_context(NULL, NULL, 1);
    context.workspace_size = runner->workspace_size;
    context.workspace = allocate((int64_t)context.workspace_size, 1);
    float *y = allocate(MOST_ELEMENTS, sizeof(float));
    const normkit_addresses at = {.size = sizeof at, .x = x, .y = y, .weight = weight};
    for (int i = 0; i < 20; i++) {
        y[0] = NAN;
        runner->right &= normkit_run(runner->prepared, &context, &at) == NORMKIT_OK &&
                         is_expected(y, runner->problem);
    }
    free(y);
    free(context.workspace);
}

TEST(concurrent_runs_of_one_prepared_call) {
    static const struct problem problems[] = {
        {RMS, SHAPE(1, 768)}, {LAYER, SHAPE(3, 8192)}, {BATCH, SHAPE(600, 35)}};
    for (const struct problem *p = problems; p < problems + COUNT(problems); p++) {
        const normkit_forward_args args = solved_rows(p);
        normkit_prepared prepared;
        size_t needed = 0;
        normkit_context query = normkit_make_context(NULL, NULL, 1);
        query.workspace_query = &needed;
        CHECK(prepare_copy(&prepared, &query, p, &args, NULL) == NORMKIT_OK);
        const normkit_prepared before = prepared;
        struct runner runners[4];
        for (struct runner *r = runners; r < runners + COUNT(runners); r++) {
            *r = (struct runner){
                .problem = p, .prepared = &prepared, .workspace_size = needed, .right = true};
            r->thread = start_thread(run_repeatedly, r);
        }
        for (struct runner *r = runners; r < runners + COUNT(runners); r++) {
            join_thread(r->thread);
            CHECK(r->right);
        }
        CHECK(memcmp(&prepared, &before, sizeof before) == 0);
    }
}
#endif

TEST(a_shift_without_a_scale_leaves_an_infinite_bias_as_it_is) {
    const float row[] = {1, 3}, bias[] = {-INFINITY, 0}, shift[] = {1, 1};
    float y[2];
    normkit_forward_args args = normkit_make_forward_args(0);
    args.x = NORMKIT_TENSOR(NORMKIT_F32, row, 1, 2);
    args.bias = NORMKIT_TENSOR(NORMKIT_F32, bias, 2);
    args.shift = NORMKIT_TENSOR(NORMKIT_F32, shift, 1, 2);
    args.y = NORMKIT_TENSOR(NORMKIT_F32, y, 1, 2);
    CHECK(normkit_layer_norm(NULL, &args) == NORMKIT_OK && y[0] == -INFINITY && y[1] == 2);
}
