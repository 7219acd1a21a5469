#include "random.h"

static uint64_t state;
struct script script;

uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 31) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 29) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 32;
}

void seed_random(uint64_t seed) { state = mix(seed); }
uint64_t random_bits(void) { return mix(state += UINT64_C(0x9e3779b97f4a7c15)); }

int64_t random_below(int64_t limit) {
    if (script.size == 0)
        return (int64_t)(random_bits() % (uint64_t)limit);
    uint64_t bits = 0;
    for (int64_t rest = limit - 1; rest > 0 && script.size > 0; rest >>= 8, script.size--)
        bits = bits << 8 | *script.bytes++;
    return (int64_t)(bits % (uint64_t)limit);
}

// Near enough, and without libm, whose last bits differ between machines.
double random_normal(void) {
    double sum = -3;
    for (int i = 0; i < 6; i++)
        sum += (double)(random_bits() >> 11) * 0x1p-53;
    return sum * 1.4142135623730951;
}
