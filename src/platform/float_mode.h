// Each thread works in the default floating-point mode and then restores its own. A host linked
// with -Ofast flushes subnormals, and only in some of its threads.
#ifndef NORMKIT_FLOAT_MODE_H
#define NORMKIT_FLOAT_MODE_H

#include <stdint.h>

#if defined(__x86_64__) || defined(__i386__)
#include <xmmintrin.h>

enum { DEFAULT_FLOAT_MODE = 0x1f80, FLOAT_STATUS_BITS = 0x3f };
static inline uint64_t get_float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
enum { DEFAULT_FLOAT_MODE = 0, FLOAT_STATUS_BITS = 0 };
static inline uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
#include <fenv.h>

enum { DEFAULT_FLOAT_MODE = FE_TONEAREST, FLOAT_STATUS_BITS = 0 };
static inline uint64_t get_float_mode(void) { return (uint64_t)fegetround(); }
static inline void set_float_mode(uint64_t mode) { fesetround((int)mode); }
#endif

// Setting the mode is slow, so the usual case only reads it.
static inline uint64_t enter_default_float_mode(void) {
    const uint64_t mode = get_float_mode();
    if ((mode & ~(uint64_t)FLOAT_STATUS_BITS) != DEFAULT_FLOAT_MODE)
        set_float_mode(DEFAULT_FLOAT_MODE);
    return mode;
}

static inline void restore_float_mode(uint64_t mode) {
    if ((mode & ~(uint64_t)FLOAT_STATUS_BITS) != DEFAULT_FLOAT_MODE)
        set_float_mode(mode);
}

#endif
