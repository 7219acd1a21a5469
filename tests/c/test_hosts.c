// The library inside other programs: many callers, fork, and odd floating-point modes.
#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cpu/float_mode.h"
#include "verify.h"

enum { ROWS = 256, COLUMNS = 512, CALLERS = 4 };
static float x[ROWS * COLUMNS], expected[ROWS * COLUMNS];

static bool normalize(normkit_pool *pool, float *y) {
    const normkit_context context = normkit_make_pool_context(pool);
    normkit_forward_args args = normkit_make_forward_args(1e-5);
    args.x = NORMKIT_TENSOR(NORMKIT_F32, x, ROWS, COLUMNS);
    args.y = NORMKIT_TENSOR(NORMKIT_F32, y, ROWS, COLUMNS);
    return normkit_layer_norm(&context, &args) == NORMKIT_OK;
}

static void prepare(void) {
    for (int i = 0; i < ROWS * COLUMNS; i++)
        x[i] = (float)random_normal();
    CHECK(normalize(NULL, expected));
}

static bool gives_expected(normkit_pool *pool) {
    float *y = allocate(COUNT(x), sizeof(float));
    const bool same =
        normalize(pool, y) && memcmp((char *)y, (char *)expected, sizeof expected) == 0;
    free(y);
    return same;
}

static _Atomic int wrong_calls;

static void *call_repeatedly(void *pool) {
    for (int i = 0; i < 50; i++)
        wrong_calls += !gives_expected(pool);
    wrong_calls += normkit_last_error()[0] != 0; // the main thread's error is not this one's
    return NULL;
}

TEST(callers_may_share_a_pool) {
    prepare();
    CHECK(normkit_layer_norm(NULL, NULL) != NORMKIT_OK);
    normkit_pool *pool = normkit_pool_create(3);
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++)
        CHECK(pthread_create(&callers[i], NULL, call_repeatedly, pool) == 0);
    for (int i = 0; i < CALLERS; i++)
        pthread_join(callers[i], NULL);
    CHECK(wrong_calls == 0);
    normkit_pool_destroy(pool);
}

// Each of two tasks waits for the other, so they finish only if they run on two threads.
static void meet(int64_t begin, int64_t end, void *arrived) {
    ++*(_Atomic int *)arrived;
    while (*(_Atomic int *)arrived < 2)
        usleep(100);
}

TEST(a_forked_child_gets_new_threads) {
    prepare();
    normkit_pool *pool = normkit_pool_create(2);
    CHECK(gives_expected(pool));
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
    CHECK(gives_expected(pool));
    normkit_pool_destroy(pool);
}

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
