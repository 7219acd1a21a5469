// a * b + c with one rounding: by the CPU's instruction, or else from plain arithmetic. libm's will
// not do. MinGW's gives other bits, and the others cost a call for each element.
#ifndef NORMKIT_FMA_H
#define NORMKIT_FMA_H

#include <math.h>

#include "compiler.h"

// The build defines SIMD_FMA for an instruction set that has it, and C++ is the GPU's kernels.
#if defined(SIMD_FMA) || defined(__cplusplus) || defined(__FMA__) || defined(__aarch64__) ||       \
    defined(__FP_FAST_FMA) || defined(__powerpc64__) || defined(__riscv_d)
#define HAS_FMA 1
#else
#define HAS_FMA 0
#endif

#ifndef __cplusplus
double normkit_emulate_fma(double a, double b, double c);
float normkit_emulate_fmaf(float a, float b, float c);
#endif

#if HAS_FMA
EVERYWHERE double exact_fma(double a, double b, double c) { return fma(a, b, c); }
EVERYWHERE float exact_fmaf(float a, float b, float c) { return fmaf(a, b, c); }
#else
static inline double exact_fma(double a, double b, double c) {
    return normkit_emulate_fma(a, b, c);
}
static inline float exact_fmaf(float a, float b, float c) { return normkit_emulate_fmaf(a, b, c); }
#endif

#endif
