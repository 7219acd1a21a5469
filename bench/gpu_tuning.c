// Lets the benchmark change the GPU's tuning numbers without a rebuild.
#include <stdbool.h>
#include <string.h>

#include "cuda/tuning.h"
#include "native.h"

// An empty name restores them all. Returns an error's text, or NULL.
EXPORT const char *bench_gpu_tune(const char *name, int64_t value) {
    static struct gpu_tuning original;
    static bool has_original;
    if (!has_original)
        original = normkit_gpu_tuning;
    has_original = true;
    if (!*name) {
        normkit_gpu_tuning = original;
        return NULL;
    }
#define NUMBER(field)                                                                              \
    { #field, &normkit_gpu_tuning.field }
    const struct {
        const char *name;
        int64_t *value;
    } numbers[] = {NUMBER(least_spread),        NUMBER(spread_threads),   NUMBER(row_block_threads),
                   NUMBER(total_block_threads), NUMBER(resident_threads), NUMBER(column_sectors),
                   NUMBER(modulated_run_lines)};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        if (strcmp(name, numbers[i].name) == 0) {
            *numbers[i].value = value;
            return NULL;
        }
    return "there is no such tuning number";
}
