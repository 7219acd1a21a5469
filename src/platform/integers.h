#ifndef NORMKIT_INTEGERS_H
#define NORMKIT_INTEGERS_H

#include "compiler.h"

EVERYWHERE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
EVERYWHERE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
EVERYWHERE int64_t clamp(int64_t a, int64_t low, int64_t high) { return least(most(a, low), high); }

// For positive numbers. Small calls mostly take the first branch, and are spared a division.
static inline int64_t divide_up(int64_t a, int64_t b) { return a <= b ? 1 : (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return (a + b - 1) / b * b; }
static inline int64_t power_of_two_below(int64_t a) {
    return INT64_C(1) << highest_bit((uint64_t)a);
}
static inline int64_t power_of_two_above(int64_t a) { return power_of_two_below(2 * a - 1); }

// Not the builtin, for which a DLL would need one of MinGW's.
static inline int count_bits(uint64_t bits) {
    int count = 0;
    for (; bits; bits &= bits - 1)
        count++;
    return count;
}

// The indices [first, first + count).
struct range {
    int64_t first, count;
};

static inline int64_t end_of(struct range range) { return range.first + range.count; }

#endif
