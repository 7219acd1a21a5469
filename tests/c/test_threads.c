// The pool's threads: how many there are, where they run, and which signals they take.
#define _GNU_SOURCE // NOLINT: asks for CPU sets
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "check.h"
#include "normkit.h"
#include "platform/cpus.h"

// ---- The number of threads ----

#if WITH_THREADS
static int64_t default_with(const char *omp_num_threads) {
    set_variable("OMP_NUM_THREADS", omp_num_threads);
    normkit_pool *pool = normkit_pool_create(0);
    const int64_t threads = normkit_pool_threads(pool);
    normkit_pool_destroy(pool);
    set_variable("OMP_NUM_THREADS", NULL);
    return threads;
}

TEST(the_default_thread_count_follows_omp_num_threads) {
    CHECK(default_with("1") == 1 && default_with("7") == 7 && default_with("5,2") == 5);
    const int64_t usual = normkit_default_threads("");
    CHECK(default_with("") == usual && default_with("many") == usual &&
          default_with("-1") == usual);
}

struct visit {
    void (*action)(void);
    _Atomic bool done;
};

// The caller's own task waits, so the other must run on the pool's thread.
static void visit(int64_t begin, int64_t end, void *arg) {
    struct visit *v = arg;
    while (begin == 0 && !v->done)
        sleep_briefly();
    if (begin > 0) {
        v->action();
        v->done = true;
    }
}

static void on_a_pool_thread(void (*action)(void)) {
    normkit_pool *pool = normkit_pool_create(2);
    normkit_pool_run(pool, 2, visit, &(struct visit){action, false});
    normkit_pool_destroy(pool);
}

static _Thread_local bool is_caller;
static bool ran_elsewhere;
static void look_at_thread(void) { ran_elsewhere = !is_caller; }

TEST(a_pool_of_two_has_a_second_thread) {
    is_caller = true;
    on_a_pool_thread(look_at_thread);
    CHECK(ran_elsewhere);
}
#else
TEST(without_threads_a_pool_has_only_its_caller) {
    for (int64_t threads = 0; threads < 2; threads++) {
        normkit_pool *pool = normkit_pool_create(threads);
        CHECK(pool && normkit_pool_threads(pool) == 1);
        normkit_pool_destroy(pool);
    }
    CHECK(!normkit_pool_create(2));
}
#endif

// ---- Signals ----

#if WITH_POSIX
#include <signal.h>

static volatile char *page;
static sigset_t blocked;

#ifdef __APPLE__
enum { PAGE_FAULT = SIGBUS, OTHER_FAULT = SIGSEGV };
#else
enum { PAGE_FAULT = SIGSEGV, OTHER_FAULT = SIGBUS };
#endif

static void open_page(int signal) {
    open_pages((void *)page, PAGE_MULTIPLE, READ_AND_WRITE); // NOLINT(bugprone-signal-handler)
}

static void touch_page(void) {
    pthread_sigmask(SIG_SETMASK, NULL, &blocked);
    *page = 1;
}

TEST(a_fault_on_a_pool_thread_reaches_the_hosts_handler) {
    struct sigaction before;
    page = map_pages(PAGE_MULTIPLE);
    sigaction(PAGE_FAULT, &(struct sigaction){.sa_handler = open_page}, &before);
    on_a_pool_thread(touch_page);
    sigaction(PAGE_FAULT, &before, NULL);
    CHECK(*page == 1 && !sigismember(&blocked, OTHER_FAULT) && sigismember(&blocked, SIGINT));
    unmap_pages((void *)page, PAGE_MULTIPLE);
}
#endif

// ---- CPU sets and quotas ----

#if WITH_LINUX
#include <ftw.h>
#include <sched.h>
#include <sys/stat.h>

static cpu_set_t seen;
static void look_at_cpus(void) { sched_getaffinity(0, sizeof seen, &seen); }

static void *call_while_pinned(void *default_threads) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    on_a_pool_thread(look_at_cpus);
    *(int64_t *)default_threads = normkit_default_threads("");
    return NULL;
}

TEST(a_pinned_caller_does_not_pin_the_pool) {
    cpu_set_t all;
    CHECK(sched_getaffinity(0, sizeof all, &all) == 0);
    pthread_t caller;
    int64_t threads = 0;
    CHECK(pthread_create(&caller, NULL, call_while_pinned, &threads) == 0 &&
          pthread_join(caller, NULL) == 0);
    CHECK(CPU_EQUAL(&seen, &all) && threads == normkit_default_threads(""));

    call_while_pinned(&threads);
    CHECK(sched_setaffinity(0, sizeof all, &all) == 0 && CPU_EQUAL(&seen, &all));
}

static void write_file(const char *root, const char *name, const char *text) {
    char path[256];
    (void)snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = strchr(path + strlen(root), '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    return remove(path);
}

TEST(the_default_thread_count_follows_a_cpu_quota) {
    char root[] = "/tmp/normkit-XXXXXX";
    CHECK(mkdtemp(root));
    set_variable("OMP_NUM_THREADS", NULL);
    const int64_t all = normkit_default_threads(root);

    write_file(root, "proc/self/cgroup", "0::/pod/job\n");
    write_file(root, "sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
    CHECK(normkit_default_threads(root) == all);
    write_file(root, "sys/fs/cgroup/pod/job/cpu.max", "150000 100000\n");
    CHECK(normkit_default_threads(root) == (all > 1 ? 2 : 1));
    write_file(root, "sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
    CHECK(normkit_default_threads(root) == 1);

    // Version 1, as a container sees it: its own group is the top one.
    write_file(root, "proc/self/cgroup", "4:cpuset:/other\n3:cpu,cpuacct:/docker/1f\n");
    write_file(root, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    write_file(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    CHECK(normkit_default_threads(root) == all);
    write_file(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
    CHECK(normkit_default_threads(root) == 1);
    CHECK(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}
#endif
