// Usage: normkit_tests [--digest] [--quick] [--seed N] [--skip NAME] [part of the tests' names]
#include "check.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct {
    const char *name;
    void (*run)(void);
} tests[256];
static int test_count, failures;
static uint64_t digest;
bool digest_only;

void register_test(const char *name, void (*test)(void)) {
    if (test_count == COUNT(tests))
        abort();
    tests[test_count].name = name;
    tests[test_count++].run = test;
}

void report_failure(const char *file, int line, const char *format, ...) {
    if (failures++ >= 10)
        return;
    va_list values;
    va_start(values, format);
    printf("  %s:%d: ", file, line);
    vprintf(format, values);
    printf("\n");
    va_end(values);
}

void add_to_digest(const double *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = 1;
        if (!isnan(values[i]))
            memcpy(&bits, &values[i], sizeof bits);
        digest = mix(digest + 1) ^ bits;
    }
}

static void skip_tests(const char *part_of_name) {
    for (int i = 0; i < test_count; i++)
        if (strstr(tests[i].name, part_of_name))
            tests[i].run = NULL;
}

int main(int argc, char **argv) {
    const char *filter = "";
    uint64_t seed = 1;
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], "--digest") == 0)
            digest_only = true;
        else if (strcmp(argv[i], "--quick") == 0)
            quick = true;
        else if (strcmp(argv[i], "--seed") == 0 && i + 1 < argc)
            seed = strtoull(argv[++i], NULL, 10);
        else if (strcmp(argv[i], "--skip") == 0 && i + 1 < argc)
            skip_tests(argv[++i]);
        else
            filter = argv[i];

    int passed = 0, failed = 0;
    printf("seed %" PRIu64 "\n", seed);
    for (int i = 0; i < test_count; i++) {
        if (!strstr(tests[i].name, filter) || !tests[i].run)
            continue;
        seed_random(seed);
        digest = 0;
        failures = 0;
        tests[i].run();
        printf("%s %s", failures ? "FAILED" : "ok    ", tests[i].name);
        printf(digest_only ? " %016" PRIx64 "\n" : "\n", digest);
        (void)fflush(stdout);
        *(failures ? &failed : &passed) += 1;
    }
    printf("%d passed, %d failed\n", passed, failed);
    return failed > 0 || passed == 0;
}
