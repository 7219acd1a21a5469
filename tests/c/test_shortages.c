// When memory or threads run out. The linker sends the library's requests for them here.
#include <errno.h>

#include "platform/system.h"
#include "prepared.h"
#include "sweeps.h"

static bool out_of_memory;
static int denials, failed_allocations;

static void *no_memory(void) {
    failed_allocations++;
    return NULL;
}

void *real_malloc(size_t size) __asm__("__real_malloc");
void *scarce_malloc(size_t size) __asm__("__wrap_malloc");
void *scarce_malloc(size_t size) { return out_of_memory ? no_memory() : real_malloc(size); }

#ifndef _WIN32 // which has no aligned_alloc
void *real_aligned_alloc(size_t alignment, size_t size) __asm__("__real_aligned_alloc");
void *scarce_aligned_alloc(size_t alignment, size_t size) __asm__("__wrap_aligned_alloc");
void *scarce_aligned_alloc(size_t alignment, size_t size) {
    return out_of_memory ? no_memory() : real_aligned_alloc(alignment, size);
}
#endif

// A failure must leave all as it was. In place, a second try would show if it had not.
static normkit_status call_without_memory(const normkit_context *context, const struct problem *p,
                                          const normkit_forward_args *forward,
                                          const normkit_backward_args *backward) {
    out_of_memory = true;
    const normkit_status status = try_call(context, p, forward, backward);
    out_of_memory = false;
    if (status != NORMKIT_OUT_OF_MEMORY)
        return status;
    denials++;
    CHECK(strstr(normkit_last_error(), "could not allocate") && !context->workspace);
    return try_call(context, p, forward, backward);
}

TEST(a_call_without_memory_writes_nothing_and_a_workspace_spares_it) {
    denials = 0;
    for (int w = 0; w < COUNT(walks); w++) {
        struct problem p = walks[w];
        p.options |= IN_PLACE | ACCUMULATE | (p.norm >= INSTANCE ? RUNNING : 0);
        p.fusions = p.norm == BATCH ? IN_PARTS : 0;
        for (int workspace = 0; workspace < 2; workspace++)
            verify_setting(p, (struct setting){.threads = 3,
                                               .workspace = workspace,
                                               .caller = call_without_memory});
    }
    CHECK(denials >= 5);
}

// It first tries without the workspace, where an unprepared call would allocate.
static normkit_status run_without_memory(const normkit_context *context, const struct problem *p,
                                         const normkit_forward_args *forward,
                                         const normkit_backward_args *backward) {
    normkit_context bare = *context;
    bare.workspace = NULL;
    out_of_memory = true;
    normkit_status status = try_prepared(&bare, p, forward, backward);
    CHECK(status == (context->workspace_size > 0 ? NORMKIT_INVALID_ARGUMENT : NORMKIT_OK));
    if (status != NORMKIT_OK) {
        denials++;
        status = try_prepared(context, p, forward, backward);
    }
    out_of_memory = false;
    return status;
}

TEST(a_prepared_call_never_allocates) {
    denials = failed_allocations = 0;
    for (int w = 0; w < COUNT(walks); w++) {
        struct problem p = walks[w];
        p.options |= IN_PLACE | ACCUMULATE;
        verify_setting(
            p, (struct setting){.threads = 3, .workspace = true, .caller = run_without_memory});
    }
    CHECK(failed_allocations == 0 && denials >= 5);
}

TEST(a_pool_without_memory_is_null_and_runs_serially) {
    out_of_memory = true;
    normkit_pool *pool = normkit_pool_create(4);
    out_of_memory = false;
    const normkit_context context = normkit_make_pool_context(pool);
    float x[] = {1, 3};
    normkit_forward_args args = normkit_make_forward_args(0);
    args.x = args.y = NORMKIT_TENSOR(NORMKIT_F32, x, 2);
    CHECK(!pool && normkit_layer_norm(&context, &args) == NORMKIT_OK && x[0] == -1);
    normkit_pool_destroy(pool);
}

#if WITH_POSIX
static int threads_left = -1; // negative for no limit

typedef int starter(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
starter real_start __asm__("__real_pthread_create"), scarce_start __asm__("__wrap_pthread_create");
int scarce_start(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *arg) {
    if (threads_left == 0) {
        denials++;
        return EAGAIN;
    }
    if (threads_left > 0)
        threads_left--;
    return real_start(thread, how, run, arg);
}

static normkit_status call_in_new_pool(const normkit_context *unused, const struct problem *p,
                                       const normkit_forward_args *forward,
                                       const normkit_backward_args *backward) {
    normkit_pool *pool = normkit_pool_create(4);
    const normkit_context context = normkit_make_pool_context(pool);
    const normkit_status status = try_call(&context, p, forward, backward);
    normkit_pool_destroy(pool);
    return status;
}

TEST(the_threads_that_start_do_the_work_of_those_that_do_not) {
    for (int allowed = 0; allowed < 3; allowed++) {
        threads_left = allowed;
        denials = 0;
        verify_setting((struct problem){LAYER, SHAPE(256, 300)},
                       (struct setting){.caller = call_in_new_pool});
        CHECK(denials >= 2);
    }
    threads_left = -1;
}
#endif
