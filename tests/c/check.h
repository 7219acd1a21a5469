// A minimal test runner. TEST(name) { ... } defines a test, and a failed CHECK fails it.
#ifndef CHECK_H
#define CHECK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include "os.h"
#include "random.h"

void register_test(const char *name, void (*test)(void));

#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void register_##name(void) { register_test(#name, name); } \
    static void name(void)

__attribute__((format(C11_PRINTF, 3, 4))) void report_failure(const char *file, int line,
                                                              const char *format, ...);

#define CHECK_THAT(condition, ...)                                                                 \
    ((condition) ? (void)0 : report_failure(__FILE__, __LINE__, __VA_ARGS__))
#define CHECK(condition) CHECK_THAT(condition, "%s", #condition)

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

// Zeroed memory. Ends the run if there is none.
static inline void *allocate(int64_t count, size_t size) {
    void *memory = calloc((size_t)count + 1, size);
    if (!memory)
        abort();
    return memory;
}

// With --digest, the runner skips the slow reference and prints a hash of all results instead, to
// be compared between machines.
extern bool digest_only;
void add_to_digest(const double *values, int64_t count);

// With --quick, the longest sweeps are sampled, for builds that run slowly.
extern bool quick;

#endif
