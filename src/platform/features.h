// What this CPU can do.
#ifndef NORMKIT_FEATURES_H
#define NORMKIT_FEATURES_H

#include <stdint.h>

// Each has all that those before it have.
#if defined(__x86_64__)
enum isa { ISA_PORTABLE, ISA_AVX2, ISA_AVX512, ISA_AVX512_BF16, ISAS };
#elif defined(__aarch64__)
enum isa { ISA_PORTABLE, ISA_NEON, ISAS };
#else
enum isa { ISA_PORTABLE, ISAS };
#endif

struct features {
    enum isa best;
    enum isa isa;        // the one in use, which NORMKIT_ISA may cap
    int64_t cache_bytes; // of the last level, as far as a call can count on it
};

// Detected once. Tests change it, to reach every instruction set and the streaming stores.
struct features *normkit_features(void);

#endif
