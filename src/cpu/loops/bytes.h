// For the loops that write bytes. Compilers vectorize their rules well, but not the narrowing. So
// they find a word for each byte, and `store_low_bytes` stores those.
#ifndef NORMKIT_BYTES_H
#define NORMKIT_BYTES_H

#include "carry.h"

enum { WORDS = SIMD_REGISTER_BYTES / 2, HALF_WORDS = WORDS / 2 };

// One register at a time, so that the words never reach memory.
#define FOR_EACH_WORD(i)                                                                           \
    UNROLLED_FOR (int half = 0; half < WORDS; half += HALF_WORDS)                                  \
        VECTORIZED_FOR (int i = half; i < half + HALF_WORDS; i++)

#endif
