// system.h for Windows.
#include "system.h"

#if WITH_THREADS && defined(_WIN32)
#include <process.h>

void normkit_init_monitor(struct monitor *monitor) {
    InitializeSRWLock(&monitor->lock);
    InitializeConditionVariable(&monitor->condition);
}

void normkit_destroy_monitor(struct monitor *monitor) {}
void normkit_lock(struct monitor *monitor) { AcquireSRWLockExclusive(&monitor->lock); }
void normkit_unlock(struct monitor *monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
void normkit_wake_all(struct monitor *monitor) { WakeAllConditionVariable(&monitor->condition); }
void normkit_wait(struct monitor *monitor) {
    SleepConditionVariableSRW(&monitor->condition, &monitor->lock, INFINITE, 0);
}

static unsigned __stdcall run_windows_thread(void *arg) {
    const struct routine *routine = arg;
    routine->run(routine->arg);
    return 0;
}

// A new thread may run on all of the process's CPUs, wherever its creator is pinned.
int64_t normkit_start_threads(thread_handle *threads, int64_t count, struct routine *routine) {
    for (int64_t started = 0; started < count; started++) {
        threads[started] = (HANDLE)_beginthreadex(NULL, 0, run_windows_thread, routine, 0, NULL);
        if (!threads[started])
            return started;
    }
    return count;
}

void normkit_join_thread(thread_handle thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}

void normkit_yield(void) { SwitchToThread(); }

int64_t normkit_nanoseconds(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (int64_t)((double)ticks.QuadPart * 1e9 / (double)per_second.QuadPart);
}

// Windows has no fork.
void normkit_count_forks(void) {}
uint64_t normkit_generation(void) { return 1; }

#endif
