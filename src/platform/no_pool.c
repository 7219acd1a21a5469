// Stands in for the pool in a build without threads.
#include "build.h"
#include "normkit.h"

#if !WITH_THREADS
#include <inttypes.h>
#include <stdio.h>

#include "thread_text.h"

// It has no state, so one serves all.
struct normkit_pool {
    char unused;
};

normkit_pool *normkit_pool_create(int64_t threads) {
    static normkit_pool pool;
    if (threads > 1)
        (void)snprintf(normkit_thread_text(), THREAD_TEXT_SIZE,
                       "threads is %" PRId64 ", but threads were left out of this build, by "
                       "NORMKIT_NO_THREADS or for WebAssembly",
                       threads);
    return threads == 0 || threads == 1 ? &pool : NULL;
}

void normkit_pool_destroy(normkit_pool *pool) {}
int64_t normkit_pool_threads(const normkit_pool *pool) { return 1; }

void normkit_pool_run(void *pool, int64_t count, normkit_task task, void *arg) {
    if (count > 0)
        task(0, count, arg);
}
#endif
