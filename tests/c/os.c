#include "os.h"

#include <math.h>

#include "check.h"
#include "platform/fma.h"
#include "platform/system.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <unistd.h>
#endif

static void require(bool succeeded) {
    if (!succeeded)
        abort();
}

// ---- Pages ----

#ifdef _WIN32
void *map_pages(size_t bytes) {
    void *pages = VirtualAlloc(NULL, bytes, MEM_RESERVE, PAGE_NOACCESS);
    require(pages);
    return pages;
}

void open_pages(void *first, size_t bytes, enum page_access access) {
    DWORD before;
    require(VirtualAlloc(first, bytes, MEM_COMMIT, PAGE_READWRITE));
    require(access != READ_ONLY || VirtualProtect(first, bytes, PAGE_READONLY, &before));
}

void unmap_pages(void *first, size_t bytes) { require(VirtualFree(first, 0, MEM_RELEASE)); }

#elif defined(__wasm__)
void *map_pages(size_t bytes) {
    void *pages = aligned_alloc(PAGE_MULTIPLE, bytes);
    require(pages);
    return pages;
}

void open_pages(void *first, size_t bytes, enum page_access access) {}
void unmap_pages(void *first, size_t bytes) { free(first); }

#else
#include <sys/mman.h>

void *map_pages(size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(pages != MAP_FAILED);
    return pages;
}

void open_pages(void *first, size_t bytes, enum page_access access) {
    require(mprotect(first, bytes, access == READ_ONLY ? PROT_READ : PROT_READ | PROT_WRITE) == 0);
}

void unmap_pages(void *first, size_t bytes) { require(munmap(first, bytes) == 0); }
#endif

// ---- Threads ----

#if WITH_THREADS
struct thread {
    struct routine routine;
    thread_handle handle;
};

struct thread *start_thread(void (*run)(void *arg), void *arg) {
    struct thread *thread = allocate(1, sizeof *thread);
    thread->routine = (struct routine){run, arg};
    require(normkit_start_threads(&thread->handle, 1, &thread->routine) == 1);
    return thread;
}

void join_thread(struct thread *thread) {
    normkit_join_thread(thread->handle);
    free(thread);
}
#else
struct thread *start_thread(void (*run)(void *arg), void *arg) {
    abort();
}
void join_thread(struct thread *thread) { abort(); }
#endif

// A barrier that is made of a lock orders more than it must, and would hide races from TSan.
#if WITH_LINUX
struct barrier {
    pthread_barrier_t barrier;
};

struct barrier *make_barrier(int threads) {
    struct barrier *barrier = allocate(1, sizeof *barrier);
    require(pthread_barrier_init(&barrier->barrier, NULL, (unsigned)threads) == 0);
    return barrier;
}

void wait_at_barrier(struct barrier *barrier) { pthread_barrier_wait(&barrier->barrier); }

void free_barrier(struct barrier *barrier) {
    pthread_barrier_destroy(&barrier->barrier);
    free(barrier);
}

#elif WITH_THREADS
struct barrier {
    struct monitor monitor;
    int64_t threads, arrivals;
};

struct barrier *make_barrier(int threads) {
    struct barrier *barrier = allocate(1, sizeof *barrier);
    normkit_init_monitor(&barrier->monitor);
    barrier->threads = threads;
    return barrier;
}

void wait_at_barrier(struct barrier *barrier) {
    normkit_lock(&barrier->monitor);
    const int64_t full = (barrier->arrivals++ / barrier->threads + 1) * barrier->threads;
    if (barrier->arrivals == full)
        normkit_wake_all(&barrier->monitor);
    while (barrier->arrivals < full)
        normkit_wait(&barrier->monitor);
    normkit_unlock(&barrier->monitor);
}

void free_barrier(struct barrier *barrier) {
    normkit_destroy_monitor(&barrier->monitor);
    free(barrier);
}

#else
struct barrier *make_barrier(int threads) {
    require(threads == 1);
    return NULL;
}

void wait_at_barrier(struct barrier *barrier) {}
void free_barrier(struct barrier *barrier) {}
#endif

// ---- The C library ----

#ifdef _WIN32
void sleep_briefly(void) { Sleep(1); }

void set_variable(const char *name, const char *value) {
    require(_putenv_s(name, value ? value : "") == 0);
}

// MinGW's own do not always round correctly.
double fused_f64(double a, double b, double c) { return normkit_emulate_fma(a, b, c); }
float fused_f32(float a, float b, float c) { return normkit_emulate_fmaf(a, b, c); }

#else
void sleep_briefly(void) { usleep(100); }

void set_variable(const char *name, const char *value) {
    require((value ? setenv(name, value, 1) : unsetenv(name)) == 0);
}

double fused_f64(double a, double b, double c) { return fma(a, b, c); }
float fused_f32(float a, float b, float c) { return fmaf(a, b, c); }
#endif
