// system.h for Linux, macOS and their kin.
#include "system.h"

#if WITH_THREADS && !defined(_WIN32)
#include <sched.h>
#include <signal.h>
#include <time.h>

#include "cpus.h"

void normkit_init_monitor(struct monitor *monitor) {
    pthread_mutex_init(&monitor->lock, NULL);
    pthread_cond_init(&monitor->condition, NULL);
}

void normkit_destroy_monitor(struct monitor *monitor) {
    pthread_mutex_destroy(&monitor->lock);
    pthread_cond_destroy(&monitor->condition);
}

void normkit_lock(struct monitor *monitor) { pthread_mutex_lock(&monitor->lock); }
void normkit_unlock(struct monitor *monitor) { pthread_mutex_unlock(&monitor->lock); }
void normkit_wake_all(struct monitor *monitor) { pthread_cond_broadcast(&monitor->condition); }
void normkit_wait(struct monitor *monitor) {
    pthread_cond_wait(&monitor->condition, &monitor->lock);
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

static void *run_pthread(void *arg) {
    const struct routine *routine = arg;
    routine->run(routine->arg);
    return NULL;
}

int64_t normkit_start_threads(thread_handle *threads, int64_t count, struct routine *routine) {
    const sigset_t blocked = signals_to_block();
    sigset_t before;
    int64_t started = 0;
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    while (started < count && pthread_create(&threads[started], NULL, run_pthread, routine) == 0)
        normkit_unpin(threads[started++]);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

void normkit_join_thread(thread_handle thread) { pthread_join(thread, NULL); }
void normkit_yield(void) { sched_yield(); }

int64_t normkit_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static _Atomic uint64_t generation = 1;
static void count_fork(void) { generation++; }
static void watch_forks(void) { (void)pthread_atfork(NULL, NULL, count_fork); }

void normkit_count_forks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
}

uint64_t normkit_generation(void) { return generation; }

#endif
