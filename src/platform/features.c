#include "features.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "normkit.h"

#if defined(__x86_64__)
static const char *const names[ISAS] = {"portable", "avx2", "avx512", "avx512"};
#elif defined(__aarch64__)
static const char *const names[ISAS] = {"portable", "neon"};
#else
static const char *const names[ISAS] = {"portable"};
#endif

#ifdef __x86_64__
#include <cpuid.h>

// The builtin also checks that the operating system saves the registers.
static enum isa best_isa(void) {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    __builtin_cpu_init();
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && ecx & bit_F16C))
        return ISA_PORTABLE;
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    const bool bf16 = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
    return !avx512 ? ISA_AVX2 : bf16 ? ISA_AVX512_BF16 : ISA_AVX512;
}

// Not sysconf, which on AMD reports the sum of all the socket's caches.
static int64_t largest_cache(void) {
    static const unsigned leaves[] = {4, 0x8000001d}; // Intel's and AMD's
    int64_t largest = 0;
    for (int i = 0; i < 2; i++)
        for (unsigned index = 0; index < 8; index++) {
            unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
            if (!__get_cpuid_count(leaves[i], index, &eax, &ebx, &ecx, &edx) || (eax & 31) == 0)
                break;
            const int64_t ways = (ebx >> 22) + 1, partitions = (ebx >> 12 & 0x3ff) + 1;
            const int64_t line = (ebx & 0xfff) + 1, sets = (int64_t)ecx + 1;
            const int64_t bytes = ways * partitions * line * sets;
            largest = bytes > largest ? bytes : largest;
        }
    return largest;
}
#else
static enum isa best_isa(void) { return ISAS - 1; }
static int64_t largest_cache(void) { return 0; }
#endif

static struct features features;
static atomic_bool detected;

static void detect(void) {
    // A larger cache serves a whole socket: of one with 300 MiB, a call could keep about this much.
    enum { LARGEST_CACHE = 64 << 20, USUAL_CACHE = 32 << 20 };
    const char *cap = getenv("NORMKIT_ISA");
    features.isa = features.best = best_isa();
    for (enum isa isa = 0; cap && isa <= features.best; isa++)
        if (strcmp(cap, names[isa]) == 0)
            features.isa = isa;
    const int64_t bytes = largest_cache();
    features.cache_bytes = bytes == 0 ? USUAL_CACHE : bytes < LARGEST_CACHE ? bytes : LARGEST_CACHE;
    atomic_store_explicit(&detected, true, memory_order_release);
}

struct features *normkit_features(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!atomic_load_explicit(&detected, memory_order_acquire))
        pthread_once(&once, detect);
    return &features;
}

const char *normkit_isa(void) { return names[normkit_features()->isa]; }
