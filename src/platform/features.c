#include "features.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "integers.h"
#include "normkit.h"

#if WITH_AVX2
#include <cpuid.h>

static const char *const isa_names[] = {"portable", "avx2", "avx512", "avx512"};

struct cpuid {
    unsigned eax, ebx, ecx, edx;
};

// Zeros for a leaf that the CPU lacks.
static struct cpuid read_cpuid(unsigned leaf, unsigned index) {
    struct cpuid id = {0, 0, 0, 0};
    __get_cpuid_count(leaf, index, &id.eax, &id.ebx, &id.ecx, &id.edx);
    return id;
}

// The registers that the operating system saves for each thread, and so lets us use.
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Not __builtin_cpu_supports: it relies on the compiler's run-time library, and with some linkers
// answers no to everything.
static enum isa best_isa(void) {
    enum { YMM = 0x06, ZMM = 0xe6 };
    const struct cpuid basic = read_cpuid(1, 0), extended = read_cpuid(7, 0);
    if (!has_all(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
        !has_all(saved_registers(), YMM) || !(extended.ebx & bit_AVX2))
        return ISA_PORTABLE;
#if WITH_AVX512
    enum { BF16 = 1 << 5 };
    if (has_all(saved_registers(), ZMM) &&
        has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
        return extended.ecx & bit_AVX512VBMI && extended.eax >= 1 && read_cpuid(7, 1).eax & BF16
                   ? ISA_AVX512_BF16
                   : ISA_AVX512;
#endif
    return ISA_AVX2;
}

// Not sysconf, which on AMD reports the sum of all the socket's caches.
static int64_t largest_cache(void) {
    static const unsigned leaves[] = {4, 0x8000001d}; // Intel's and AMD's
    int64_t largest = 0;
    for (int i = 0; i < 2; i++)
        for (unsigned index = 0; index < 8; index++) {
            const struct cpuid id = read_cpuid(leaves[i], index);
            if ((id.eax & 31) == 0)
                break;
            const int64_t ways = (id.ebx >> 22) + 1, partitions = (id.ebx >> 12 & 0x3ff) + 1;
            const int64_t line = (id.ebx & 0xfff) + 1, sets = (int64_t)id.ecx + 1;
            const int64_t bytes = ways * partitions * line * sets;
            largest = bytes > largest ? bytes : largest;
        }
    return largest;
}
#else
static const char *const isa_names[] = {"portable", "neon"};
static enum isa best_isa(void) { return ISAS - 1; }
static int64_t largest_cache(void) { return 0; }
#endif

static COLD struct features detect(void) {
    // A larger cache serves a whole socket: of one with 300 MiB, a call could keep about this much.
    enum { LARGEST_CACHE = 64 << 20, USUAL_CACHE = 32 << 20 };
    const int64_t bytes = largest_cache();
    const uint8_t best = (uint8_t)best_isa();
    struct features features = {(int32_t)(bytes ? least(bytes, LARGEST_CACHE) : USUAL_CACHE), best,
                                best, true};
    const char *cap = getenv("NORMKIT_ISA");
    for (uint8_t isa = 0; cap && isa <= best; isa++)
        if (strcmp(cap, isa_names[isa]) == 0)
            features.isa = isa;
    normkit_set_features(features);
    return features;
}

static _Atomic struct features known_features;

void normkit_set_features(struct features features) {
    atomic_store_explicit(&known_features, features, memory_order_relaxed);
}

struct features normkit_features(void) {
    const struct features known = atomic_load_explicit(&known_features, memory_order_relaxed);
    return known.detected ? known : detect();
}

const char *normkit_isa(void) { return isa_names[normkit_features().isa]; }
