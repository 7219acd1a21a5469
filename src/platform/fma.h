// a * b + c with one rounding: by the CPU's instruction, or else from plain arithmetic. libm's will
// not do. MinGW's gives other bits, and the others cost a call for each element.
#ifndef NORMKIT_FMA_H
#define NORMKIT_FMA_H

#include <math.h>

#include "compiler.h"

// The vendored files name their instruction set by a pragma, which in clang defines no __FMA__.
// They define SIMD_FMA instead.
#if defined(SIMD_FMA) || defined(__FMA__) || defined(__aarch64__) || defined(__FP_FAST_FMA) ||     \
    defined(__powerpc64__) || defined(__riscv_d)
#define HAS_FMA 1
#else
#define HAS_FMA 0
#endif

#ifndef __cplusplus
double normkit_emulate_fma(double a, double b, double c);
float normkit_emulate_fmaf(float a, float b, float c);
#endif

#ifdef __cplusplus // the GPU's kernels
EVERYWHERE double exact_fma(double a, double b, double c) { return fma(a, b, c); }
#elif HAS_FMA // the builtins are instructions even without an optimizer
static inline double exact_fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
static inline float exact_fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else
static inline double exact_fma(double a, double b, double c) {
    return normkit_emulate_fma(a, b, c);
}
static inline float exact_fmaf(float a, float b, float c) { return normkit_emulate_fmaf(a, b, c); }
#endif

// Without an optimizer, gcc would call MinGW's sqrt too, which rounds twice.
#if defined(__MINGW32__) && defined(__SSE2__) && !defined(__OPTIMIZE__)
static inline double exact_sqrt(double a) {
    __asm__("sqrtsd %0, %0" : "+x"(a));
    return a;
}
#define sqrt exact_sqrt
#endif

#endif
