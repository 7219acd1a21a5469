// Which CPUs the process may use, and how many threads it should run on them.
#ifndef NORMKIT_CPUS_H
#define NORMKIT_CPUS_H

#include "system.h"

#if WITH_THREADS

// The size of a pool that was asked for 0 threads. The cgroup files are looked up under `root`,
// which is "" except in tests.
int64_t normkit_default_threads(const char *root);

// Lets a new thread run on all of the process's CPUs, and not just where its creator is pinned.
void normkit_unpin(thread_handle thread);

#endif
#endif
