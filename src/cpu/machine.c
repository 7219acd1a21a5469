#include "machine.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "integers.h"

extern const struct kernels normkit_portable_f32, normkit_portable_f64, normkit_avx2_f32,
    normkit_avx2_f64, normkit_avx512_f32, normkit_avx512_f64, normkit_avx512_bf16_f32,
    normkit_neon_f32, normkit_neon_f64;

static const struct isa isas[] = {
    {"portable", &normkit_portable_f32, &normkit_portable_f64},
#if defined(__x86_64__)
    {"avx2", &normkit_avx2_f32, &normkit_avx2_f64},
    {"avx512", &normkit_avx512_f32, &normkit_avx512_f64},
    {"avx512", &normkit_avx512_bf16_f32, &normkit_avx512_f64},
#elif defined(__aarch64__)
    {"neon", &normkit_neon_f32, &normkit_neon_f64},
#endif
};

#ifdef __x86_64__
#include <cpuid.h>

// The builtin also checks that the operating system saves the registers.
static int count_isas(void) {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    __builtin_cpu_init();
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && ecx & bit_F16C))
        return 1;
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    const bool bf16 = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
    return !avx512 ? 2 : bf16 ? 4 : 3;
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
            largest = most(largest, ways * partitions * line * sets);
        }
    return largest;
}
#else
static int count_isas(void) { return sizeof isas / sizeof *isas; }
static int64_t largest_cache(void) { return 0; }
#endif

static struct machine machine;

static void detect(void) {
    const char *cap = getenv("NORMKIT_ISA");
    machine.isas = isas;
    machine.isa_count = count_isas();
    machine.isa = &isas[machine.isa_count - 1];
    for (int i = 0; cap && i < machine.isa_count; i++)
        if (strcmp(cap, isas[i].name) == 0)
            machine.isa = &isas[i];
    const int64_t cache_bytes = largest_cache();
    // A larger cache serves a whole socket: of one with 300 MiB, a call could keep about this much.
    machine.cache_bytes = cache_bytes > 0 ? least(cache_bytes, 64 << 20) : 32 << 20;
}

struct machine *normkit_machine(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, detect);
    return &machine;
}

const char *normkit_isa(void) { return normkit_machine()->isa->name; }
