// The library inside other programs: many callers, fork, and odd floating-point modes.
#include <fenv.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "platform/float_mode.h"
#include "sweeps.h"

#if WITH_THREADS
enum { ROWS = 256, COLUMNS = 512, CALLERS = 4 };
static float x[ROWS * COLUMNS], expected[ROWS * COLUMNS];

static bool normalize(normkit_pool *pool, float *y) {
    const normkit_context context = normkit_make_pool_context(pool);
    normkit_forward_args args = normkit_make_forward_args(1e-5);
    args.x = NORMKIT_TENSOR(NORMKIT_F32, x, ROWS, COLUMNS);
    args.y = NORMKIT_TENSOR(NORMKIT_F32, y, ROWS, COLUMNS);
    return normkit_layer_norm(&context, &args) == NORMKIT_OK;
}

static bool gives_expected(normkit_pool *pool) {
    float *y = allocate(COUNT(x), sizeof(float));
    const bool same =
        normalize(pool, y) && memcmp((char *)y, (char *)expected, sizeof expected) == 0;
    free(y);
    return same;
}

// ---- Many callers ----

static void prepare(void) {
    for (int i = 0; i < ROWS * COLUMNS; i++)
        x[i] = (float)random_normal();
    CHECK(normalize(NULL, expected));
}

static _Atomic int wrong_calls, next_caller;

// Each caller makes a mistake of its own, and must still hear of that one after the others'.
static void call_repeatedly(void *pool) {
    const int caller = next_caller++;
    wrong_calls += normkit_last_error()[0] != 0;
    normkit_forward_args mistake = normkit_make_forward_args(-1 - caller);
    char error[32];
    (void)snprintf(error, sizeof error, "eps is %d,", -1 - caller);
    for (int i = 0; i < 20; i++) {
        wrong_calls += normkit_rms_norm(NULL, &mistake) == NORMKIT_OK;
        wrong_calls += !gives_expected(i % CALLERS == caller ? NULL : pool);
        wrong_calls += !strstr(normkit_last_error(), error);
    }
}

TEST(concurrent_callers_share_a_pool_but_not_their_errors) {
    prepare();
    CHECK(normkit_layer_norm(NULL, NULL) != NORMKIT_OK);
    normkit_pool *pool = normkit_pool_create(3);
    struct thread *callers[CALLERS];
    for (int i = 0; i < CALLERS; i++)
        callers[i] = start_thread(call_repeatedly, pool);
    for (int i = 0; i < CALLERS; i++)
        join_thread(callers[i]);
    CHECK(wrong_calls == 0);
    normkit_pool_destroy(pool);
}

struct share {
    struct thread *thread;
    normkit_task task;
    void *arg;
    int64_t index;
};

static void run_share(void *arg) {
    const struct share *share = arg;
    share->task(share->index, share->index + 1, share->arg);
}

// Nothing orders these threads, so TSan sees a race even if they happen to take turns.
static void run_on_new_threads(void *passes, int64_t count, normkit_task task, void *arg) {
    struct share shares[CALLERS];
    ++*(int *)passes;
    for (int64_t i = 0; i < count; i++) {
        shares[i] = (struct share){.task = task, .arg = arg, .index = i};
        shares[i].thread = start_thread(run_share, &shares[i]);
    }
    for (int64_t i = 0; i < count; i++)
        join_thread(shares[i].thread);
}

static normkit_status call_on_new_threads(const normkit_context *unused, const struct problem *p,
                                          const normkit_forward_args *forward,
                                          const normkit_backward_args *backward) {
    int passes = 0;
    const normkit_context context = normkit_make_context(run_on_new_threads, &passes, CALLERS);
    const normkit_status status = try_call(&context, p, forward, backward);
    CHECK_THAT(passes > 0 || !forward, "%s: ran on one thread", describe(p));
    return status;
}

// TSan sees only the portable kernels' loads and stores.
TEST(slow_concurrent_workers_on_every_walk) {
    for (int i = 0; i < 2 * COUNT(walks); i++)
        verify_setting(large_walk(i, 140000),
                       (struct setting){.isa = PORTABLE, .caller = call_on_new_threads});
}

// ---- Fork ----

#if WITH_POSIX
#include <sys/wait.h>
#include <unistd.h>

// Each of two tasks waits for the other, so they finish only if they run on two threads.
static void meet(int64_t begin, int64_t end, void *arrived) {
    ++*(_Atomic int *)arrived;
    while (*(_Atomic int *)arrived < 2)
        sleep_briefly();
}

static void check_child(normkit_pool *pool) {
    const pid_t child = fork();
    if (child == 0) {
        alarm(20);
        _Atomic int arrived = 0;
        normkit_pool_run(pool, 2, meet, &arrived);
        const bool right = gives_expected(pool);
        normkit_pool_destroy(pool);
        _exit(!right);
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

TEST(a_forked_child_gets_new_threads) {
    prepare();
    normkit_pool *pool = normkit_pool_create(2);
    CHECK(gives_expected(pool));
    check_child(pool);
    CHECK(gives_expected(pool));
    normkit_pool_destroy(pool);
}

static _Atomic int waiting_tasks;

static void wait_for_release(int64_t begin, int64_t end, void *arg) {
    waiting_tasks++;
    while (waiting_tasks > 0)
        sleep_briefly();
}

static void hold(void *pool) { normkit_pool_run(pool, 2, wait_for_release, NULL); }

TEST(a_forked_child_gets_a_pool_that_another_thread_was_using) {
    prepare();
    normkit_pool *pool = normkit_pool_create(2);
    struct thread *holder = start_thread(hold, pool);
    while (waiting_tasks < 2)
        sleep_briefly();
    check_child(pool);
    waiting_tasks = 0;
    join_thread(holder);
    normkit_pool_destroy(pool);
}
#endif

// ---- Floating-point modes ----

TEST(the_hosts_floating_point_mode_changes_nothing) {
    const struct problem p =
        complete((struct problem){LAYER, SHAPE(40, 300), .distribution = SUBNORMAL});
    struct inputs in = make_inputs(&p);
    for (int64_t i = 0; i < in.elements; i++)
        x[i] = (float)in.x[i];
    free_inputs(&in);
    CHECK(normalize(NULL, expected) && expected[0] != 0);

    const uint64_t usual = get_float_mode();
    fesetround(FE_UPWARD);
#if defined(__x86_64__)
    set_float_mode(get_float_mode() | 0x8040); // as -Ofast leaves it: subnormals are flushed
#elif defined(__aarch64__)
    set_float_mode(get_float_mode() | 1 << 24);
#endif
    const uint64_t odd = get_float_mode();
    const bool same = gives_expected(NULL), restored = get_float_mode() == odd;
    fesetround(FE_TONEAREST);
    set_float_mode(usual);
    CHECK(same && restored);
}
#endif
