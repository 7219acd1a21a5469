// The same numbers on every machine. The runner seeds the generator before each test.
#ifndef RANDOM_H
#define RANDOM_H

#include <stddef.h>
#include <stdint.h>

void seed_random(uint64_t seed);
uint64_t random_bits(void);
int64_t random_below(int64_t limit);
double random_normal(void);
uint64_t mix(uint64_t bits);

// While it lasts, random_below takes its choices from these bytes. That is how a fuzzer steers.
extern struct script {
    const uint8_t *bytes;
    size_t size;
} script;

#endif
