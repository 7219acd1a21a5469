// All that the harness needs of the operating system, and which tests a system can run.
#ifndef OS_H
#define OS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "platform/build.h"

// Beside WITH_THREADS, these say which tests are built.
#if WITH_THREADS && !defined(_WIN32)
#define WITH_POSIX 1 // fork and signals
#else
#define WITH_POSIX 0
#endif

#if WITH_THREADS && defined(__linux__)
#define WITH_LINUX 1 // CPU sets and cgroups
#else
#define WITH_LINUX 0
#endif

#define WITH_64_BIT_POINTERS (UINTPTR_MAX > UINT32_MAX)

// ---- Pages ----

enum { PAGE_MULTIPLE = 1 << 16 }; // of every system's page size
enum page_access { READ_ONLY, READ_AND_WRITE };

// Pages fault until they are opened, except on WebAssembly. A failure ends the run.
void *map_pages(size_t bytes);
void open_pages(void *first, size_t bytes, enum page_access access);
void unmap_pages(void *first, size_t bytes);

// ---- Threads ----

// Ends the run if it cannot.
struct thread *start_thread(void (*run)(void *arg), void *arg);
void join_thread(struct thread *thread);
void sleep_briefly(void);

struct barrier *make_barrier(int threads);
void wait_at_barrier(struct barrier *barrier);
void free_barrier(struct barrier *barrier);

// ---- The C library ----

#if defined(__MINGW32__) && !defined(__clang__)
#define C11_PRINTF gnu_printf // as a name in the `format` attribute
#else
#define C11_PRINTF printf
#endif

// NULL removes the variable.
void set_variable(const char *name, const char *value);

// fma and fmaf, with the one rounding that C promises.
double fused_f64(double a, double b, double c);
float fused_f32(float a, float b, float c);

#endif
