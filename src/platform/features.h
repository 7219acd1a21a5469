// What this CPU can do.
#ifndef NORMKIT_FEATURES_H
#define NORMKIT_FEATURES_H

#include <stdint.h>

#include "build.h"

// Those that the build has. Each has all that those before it have.
#if WITH_AVX512
enum isa { ISA_PORTABLE, ISA_AVX2, ISA_AVX512, ISA_AVX512_BF16, ISAS };
#elif WITH_AVX2
enum isa { ISA_PORTABLE, ISA_AVX2, ISAS };
#elif WITH_NEON
enum isa { ISA_PORTABLE, ISA_NEON, ISAS };
#else
enum isa { ISA_PORTABLE, ISAS };
#endif

// It fits a word, so threads that find it at the same time need no lock.
struct features {
    int32_t cache_bytes; // of the last level, as far as a call can count on it
    uint8_t best;        // an enum isa
    uint8_t isa;         // the one in use, which NORMKIT_ISA may cap
    uint16_t detected;
};

struct features normkit_features(void);

// For tests, to reach every instruction set and the streaming stores.
void normkit_set_features(struct features features);

#endif
