// What the pool needs of the operating system. posix.c and windows.c provide it.
#ifndef NORMKIT_SYSTEM_H
#define NORMKIT_SYSTEM_H

#include <stdint.h>

#include "build.h"

#if WITH_THREADS

#ifdef _WIN32
#include <windows.h>
typedef HANDLE thread_handle;
struct monitor {
    SRWLOCK lock;
    CONDITION_VARIABLE condition;
};
#else
#include <pthread.h>
typedef pthread_t thread_handle;
struct monitor {
    pthread_mutex_t lock;
    pthread_cond_t condition;
};
#endif

// A monitor is a lock, and a condition that its holder may wait for.
void normkit_init_monitor(struct monitor *monitor);
void normkit_destroy_monitor(struct monitor *monitor);
void normkit_lock(struct monitor *monitor);
void normkit_unlock(struct monitor *monitor);
void normkit_wait(struct monitor *monitor);
void normkit_wake_all(struct monitor *monitor);

// It must outlive the threads that run it.
struct routine {
    void (*run)(void *arg);
    void *arg;
};

// Returns how many of the threads could be started.
int64_t normkit_start_threads(thread_handle *threads, int64_t count, struct routine *routine);
void normkit_join_thread(thread_handle thread);
void normkit_yield(void);

// On a clock that never goes back.
int64_t normkit_nanoseconds(void);

// After normkit_count_forks, a forked child has a higher generation than its parent. None is 0.
void normkit_count_forks(void);
uint64_t normkit_generation(void);

#endif
#endif
