// The bundled thread pool. It is our own because libgomp hangs in a forked child.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

#include "cpus.h"
#include "integers.h"
#include "normkit.h"

struct normkit_pool {
    int64_t threads;

    // The process that the rest belongs to, times two; plus one while a caller has the pool.
    _Atomic uint64_t owner;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    int64_t started;
    _Atomic int sleepers;
    _Atomic bool stopping;

    normkit_task task;
    void *arg;
    _Alignas(64) _Atomic int64_t unclaimed; // indices are claimed from the top down
    _Alignas(64) _Atomic int64_t unfinished;

    pthread_t helpers[];
};

// Tells a forked child from its parent.
static _Atomic uint64_t generation = 1;
static void count_fork(void) { generation++; }
static void watch_forks(void) { (void)pthread_atfork(NULL, NULL, count_fork); }

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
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
    for (const int64_t end = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < end; relax())
        if (has_news(pool))
            return;
    pthread_mutex_lock(&pool->mutex);
    pool->sleepers++;
    while (!has_news(pool))
        pthread_cond_wait(&pool->wake, &pool->mutex);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->mutex);
}

static void *help(void *arg) {
    normkit_pool *pool = arg;
    while (!pool->stopping) {
        run_unclaimed(pool);
        wait_for_news(pool);
    }
    return NULL;
}

static void wake_helpers(normkit_pool *pool) {
    if (pool->sleepers == 0)
        return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

// Signals are left to the host's threads, except those that a thread raises by its own doing. If
// one of those is blocked, the process is killed instead of the host's handler being called.
static sigset_t signals_to_block(void) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    sigset_t signals;
    sigfillset(&signals);
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
        sigdelset(&signals, faults[i]);
    return signals;
}

// If a thread cannot start, the others do its work.
static void start_helpers(normkit_pool *pool, int64_t wanted) {
    if (pool->started >= wanted)
        return;
    const sigset_t blocked = signals_to_block();
    sigset_t before;
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    while (pool->started < wanted &&
           pthread_create(&pool->helpers[pool->started], NULL, help, pool) == 0)
        normkit_unpin(pool->helpers[pool->started++]);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Fails if another thread has the pool. In a new process, whatever the parent's threads held or
// were doing is void, and the pool starts afresh.
static bool acquire(normkit_pool *pool) {
    const uint64_t idle = 2 * generation;
    uint64_t owner = pool->owner;
    if (owner == idle + 1 || !atomic_compare_exchange_strong(&pool->owner, &owner, idle + 1))
        return false;
    if (owner != idle) {
        pthread_mutex_init(&pool->mutex, NULL);
        pthread_cond_init(&pool->wake, NULL);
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
            sched_yield(); // a helper may be waiting for this CPU
    pool->owner--;
}

normkit_pool *normkit_pool_create(int64_t threads) {
    enum { MOST_THREADS = 4096 };
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (threads < 0)
        return NULL;
    pthread_once(&once, watch_forks);
    threads = least(threads > 0 ? threads : normkit_default_threads(""), MOST_THREADS);
    const int64_t size = (int64_t)sizeof(normkit_pool) + threads * (int64_t)sizeof(pthread_t);
    normkit_pool *pool = aligned_alloc(64, (size_t)round_up(size, 64));
    if (pool)
        *pool = (normkit_pool){.threads = threads};
    return pool;
}

void normkit_pool_destroy(normkit_pool *pool) {
    if (!pool)
        return;
    acquire(pool);
    pool->stopping = true;
    wake_helpers(pool);
    for (int64_t i = 0; i < pool->started; i++)
        pthread_join(pool->helpers[i], NULL);
    pthread_mutex_destroy(&pool->mutex);
    pthread_cond_destroy(&pool->wake);
    free(pool);
}

int64_t normkit_pool_threads(const normkit_pool *pool) { return pool ? pool->threads : 1; }
