#ifndef _GNU_SOURCE
#define _GNU_SOURCE // NOLINT: asks for CPU sets
#endif
#include "cpus.h"

#if WITH_THREADS
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "integers.h"

#if defined(__linux__) && !defined(__ANDROID__) // whose C library cannot move another thread
#include <sched.h>
#include <unistd.h>

// ---- Affinity ----

// Weak, so that these are NULL in a program without OpenMP.
__attribute__((weak)) int omp_get_num_places(void);
__attribute__((weak)) int omp_get_place_num_procs(int place);
__attribute__((weak)) void omp_get_place_proc_ids(int place, int *cpus);

// Told to bind its threads, libgomp pins the main thread before any other code runs. Only its
// places then say which CPUs the process was given.
static void add_openmp_places(cpu_set_t *cpus) {
    if (!omp_get_num_places || !(getenv("OMP_PROC_BIND") || getenv("OMP_PLACES")))
        return;
    for (int place = 0; place < omp_get_num_places(); place++) {
        int members[CPU_SETSIZE];
        const int count = omp_get_place_num_procs(place);
        if (count > CPU_SETSIZE)
            continue;
        omp_get_place_proc_ids(place, members);
        for (int i = 0; i < count; i++)
            CPU_SET(members[i], cpus);
    }
}

static void add_cpus_of(pid_t thread, cpu_set_t *cpus) {
    cpu_set_t own;
    if (sched_getaffinity(thread, sizeof own, &own) == 0)
        CPU_OR(cpus, cpus, &own);
}

// Linux has a set for each thread and none for the process, so the main thread's stands for that.
// The result is empty on a machine with more CPUs than a set holds.
static cpu_set_t process_cpus(void) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    add_cpus_of(0, &cpus);
    add_cpus_of(getpid(), &cpus);
    add_openmp_places(&cpus);
    return cpus;
}

static cpu_set_t cpus_at_load;
__attribute__((constructor)) static void remember_cpus(void) { add_cpus_of(0, &cpus_at_load); }

void normkit_unpin(thread_handle thread) {
    cpu_set_t cpus = process_cpus();
    // The main thread has been pinned too, and one CPU is of no use to a second thread.
    if (CPU_COUNT(&cpus) == 1)
        CPU_OR(&cpus, &cpus, &cpus_at_load);
    (void)pthread_setaffinity_np(thread, sizeof cpus, &cpus);
}

static int64_t allowed_cpus(void) {
    const cpu_set_t cpus = process_cpus();
    return CPU_COUNT(&cpus) > 0 ? CPU_COUNT(&cpus) : sysconf(_SC_NPROCESSORS_ONLN);
}

// ---- A container's CPU quota ----

enum { LONGEST_PATH = 1024 };

static FILE *open_file(const char *root, const char *mount, const char *group, const char *name) {
    char path[2 * LONGEST_PATH];
    (void)snprintf(path, sizeof path, "%s%s%s/%s", root, mount, group, name);
    return fopen(path, "re");
}

// Returns one of the numbers on a file's first line, or 0 if there is none.
static int64_t read_number(FILE *file, int index) {
    char line[64], *rest = line;
    int64_t number = 0;
    if (!file)
        return 0;
    if (fgets(line, sizeof line, file))
        for (int i = 0; i <= index; i++)
            number = strtoll(rest, &rest, 10);
    (void)fclose(file);
    return number;
}

// In whole CPUs, rounded up. Every group above this one limits it too.
static int64_t group_quota(const char *root, bool version_2, char *group) {
    const char *mount = version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    const char *quota_file = version_2 ? "cpu.max" : "cpu.cfs_quota_us";
    const char *period_file = version_2 ? "cpu.max" : "cpu.cfs_period_us";
    int64_t cpus = INT64_MAX;
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        *end = '\0';
        const int64_t quota = read_number(open_file(root, mount, group, quota_file), 0);
        const int64_t period = read_number(open_file(root, mount, group, period_file), version_2);
        if (quota > 0 && period > 0) // no limit is written as "max" or -1
            cpus = least(cpus, divide_up(quota, period));
    }
    return cpus;
}

// Each line is "number:controllers:group". Version 2 of cgroups names no controllers.
static int64_t cpu_quota(const char *root) {
    FILE *groups = open_file(root, "/proc/self", "", "cgroup");
    int64_t cpus = INT64_MAX;
    if (!groups)
        return cpus;
    for (char line[LONGEST_PATH]; fgets(line, sizeof line, groups);) {
        char *rest = line;
        (void)strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (!rest)
            continue;
        const bool version_2 = controllers[0] == '\0';
        bool limits_cpu = version_2;
        while (controllers)
            limits_cpu |= strcmp(strsep(&controllers, ","), "cpu") == 0;
        if (limits_cpu)
            cpus = least(cpus, group_quota(root, version_2, rest));
    }
    (void)fclose(groups);
    return cpus;
}

static int64_t usable_cpus(const char *root) { return least(allowed_cpus(), cpu_quota(root)); }

#elif defined(_WIN32)

// The mask is empty if the process has threads in several groups of 64 CPUs.
static int64_t usable_cpus(const char *root) {
    DWORD_PTR allowed = 0, all = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
    return allowed ? count_bits(allowed) : (int64_t)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

#else
#include <unistd.h>

void normkit_unpin(thread_handle thread) {}
static int64_t usable_cpus(const char *root) { return sysconf(_SC_NPROCESSORS_ONLN); }

#endif

int64_t normkit_default_threads(const char *root) {
    // It may be a list, whose first number is for the outermost level.
    const char *setting = getenv("OMP_NUM_THREADS");
    const int64_t wanted = setting ? strtoll(setting, NULL, 10) : 0;
    return wanted > 0 ? wanted : most(usable_cpus(root), 1);
}

#endif
