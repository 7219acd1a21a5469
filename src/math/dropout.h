// Which elements dropout keeps. The generator is counter-based: an element's random number is a
// hash of the seed and of its own number, so any thread, and backward, can find it alone.
#ifndef NORMKIT_DROPOUT_H
#define NORMKIT_DROPOUT_H

#include "platform/compiler.h"

// So many neighbours share a key. Its hash is the strong one, and theirs is cheap in 32-bit lanes.
enum { ELEMENTS_PER_KEY = 1024 };

// The finalizer of SplitMix64, with Stafford's constants.
EVERYWHERE uint64_t mix_64(uint64_t bits) {
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

EVERYWHERE uint64_t dropout_key(uint64_t seed, int64_t element) {
    return mix_64(mix_64(seed) +
                  (uint64_t)element / ELEMENTS_PER_KEY * UINT64_C(0x9e3779b97f4a7c15));
}

// `number` counts from the key's first element. The multipliers are those of Wellons's lowbias32.
EVERYWHERE bool is_kept(uint64_t key, uint32_t number, uint32_t threshold) {
    uint32_t bits = number * 0x9e3779b9U + (uint32_t)key;
    bits = (bits ^ bits >> 16) * 0x7feb352dU + (uint32_t)(key >> 32);
    return (bits ^ bits >> 15) * 0x846ca68bU > threshold;
}

EVERYWHERE uint32_t dropout_threshold(double dropout) { return (uint32_t)(dropout * UINT32_MAX); }

// What the kept elements are multiplied by.
EVERYWHERE double dropout_gain(double dropout) { return dropout < 1 ? 1 / (1 - dropout) : 0; }

#endif
