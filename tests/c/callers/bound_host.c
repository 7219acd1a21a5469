// An OpenMP program that is run with OMP_PROC_BIND=true, and so is pinned before it starts.
#define _GNU_SOURCE // NOLINT: asks for CPU sets
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>

#include <normkit.h>

// The caller's own task waits, so the other must run on the pool's thread.
static void count_cpus(int64_t begin, int64_t end, void *count) {
    cpu_set_t cpus;
    if (begin > 0)
        *(_Atomic int *)count = sched_getaffinity(0, sizeof cpus, &cpus) ? -1 : CPU_COUNT(&cpus);
    while (*(_Atomic int *)count == 0)
        sched_yield();
}

int main(void) {
    _Atomic int count = 0;
    normkit_pool *pool = normkit_pool_create(2);
    normkit_pool_run(pool, 2, count_cpus, &count);
    normkit_pool_destroy(pool);
    printf("the pool's thread may use %d of %d CPUs\n", count, omp_get_num_procs());
    return count != omp_get_num_procs();
}
