// The bundled thread pool. It is our own because libgomp hangs in a forked child.
#include "system.h"

#if WITH_THREADS
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "cpus.h"
#include "integers.h"
#include "normkit.h"

struct normkit_pool {
    int64_t threads;

    // The process that the rest belongs to, times two; plus one while a caller has the pool.
    _Atomic uint64_t owner;
    struct monitor monitor;
    struct routine routine;
    int64_t started;
    _Atomic int sleepers;
    _Atomic bool stopping;

    normkit_task task;
    void *arg;
    // Each counter has a cache line to itself.
    char gap_before[64];
    _Atomic int64_t unclaimed; // indices are claimed from the top down
    char gap_between[64];
    _Atomic int64_t unfinished;
    char gap_after[64];

    thread_handle helpers[];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void run_unclaimed(normkit_pool *pool) {
    int64_t index = pool->unclaimed;
    while (index > 0)
        if (atomic_compare_exchange_weak(&pool->unclaimed, &index, index - 1)) {
            pool->task(index, index + 1, pool->arg);
            pool->unfinished--;
            index = pool->unclaimed;
        }
}

static bool has_news(normkit_pool *pool) { return pool->unclaimed > 0 || pool->stopping; }

// Spins for a moment, since calls tend to follow each other, and then sleeps.
static void wait_for_news(normkit_pool *pool) {
    enum { SPIN_NANOSECONDS = 100000 };
    const int64_t end = normkit_nanoseconds() + SPIN_NANOSECONDS;
    for (; normkit_nanoseconds() < end; relax())
        if (has_news(pool))
            return;
    normkit_lock(&pool->monitor);
    pool->sleepers++;
    while (!has_news(pool))
        normkit_wait(&pool->monitor);
    pool->sleepers--;
    normkit_unlock(&pool->monitor);
}

static void help(void *arg) {
    normkit_pool *pool = arg;
    while (!pool->stopping) {
        run_unclaimed(pool);
        wait_for_news(pool);
    }
}

static void wake_helpers(normkit_pool *pool) {
    if (pool->sleepers == 0)
        return;
    normkit_lock(&pool->monitor);
    normkit_wake_all(&pool->monitor);
    normkit_unlock(&pool->monitor);
}

// If a thread cannot start, the others do its work.
static void start_helpers(normkit_pool *pool, int64_t wanted) {
    if (pool->started < wanted)
        pool->started += normkit_start_threads(pool->helpers + pool->started,
                                               wanted - pool->started, &pool->routine);
}

// Fails if another thread has the pool. In a new process, whatever the parent's threads held or
// were doing is void, and the pool starts afresh.
static bool acquire(normkit_pool *pool) {
    const uint64_t idle = 2 * normkit_generation();
    uint64_t owner = pool->owner;
    if (owner == idle + 1 || !atomic_compare_exchange_strong(&pool->owner, &owner, idle + 1))
        return false;
    if (owner != idle) {
        normkit_init_monitor(&pool->monitor);
        pool->started = 0;
        pool->sleepers = 0;
        pool->unclaimed = 0;
    }
    return true;
}

void normkit_pool_run(void *host, int64_t count, normkit_task task, void *arg) {
    normkit_pool *pool = host;
    if (count <= 0)
        return;
    if (!pool || count == 1 || !acquire(pool)) {
        task(0, count, arg);
        return;
    }
    start_helpers(pool, least(count, pool->threads) - 1);
    pool->task = task;
    pool->arg = arg;
    pool->unfinished = count - 1;
    pool->unclaimed = count - 1;
    wake_helpers(pool);

    task(0, 1, arg);
    run_unclaimed(pool);
    for (int64_t spins = 0; pool->unfinished > 0; spins++)
        if (spins < 4096)
            relax();
        else
            normkit_yield(); // a helper may be waiting for this CPU
    pool->owner--;
}

normkit_pool *normkit_pool_create(int64_t threads) {
    enum { MOST_THREADS = 4096 };
    if (threads < 0)
        return NULL;
    normkit_count_forks();
    threads = least(threads > 0 ? threads : normkit_default_threads(""), MOST_THREADS);
    normkit_pool *pool = malloc(sizeof *pool + (size_t)threads * sizeof *pool->helpers);
    if (pool)
        *pool = (normkit_pool){.threads = threads, .routine = {help, pool}};
    return pool;
}

void normkit_pool_destroy(normkit_pool *pool) {
    if (!pool)
        return;
    acquire(pool);
    pool->stopping = true;
    wake_helpers(pool);
    for (int64_t i = 0; i < pool->started; i++)
        normkit_join_thread(pool->helpers[i]);
    normkit_destroy_monitor(&pool->monitor);
    free(pool);
}

int64_t normkit_pool_threads(const normkit_pool *pool) { return pool ? pool->threads : 1; }

#endif
