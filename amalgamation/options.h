// What the CMake build says in options, said to the compiler from within each file.

#if defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ > 0 && __FLT_EVAL_METHOD__ < 16
#error "normkit needs floats rounded as floats, which x87 code does not do: add -msse2 -mfpmath=sse"
#endif

#ifdef __clang__
// No pragma stops clang from fusing and reordering under these.
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "normkit's accuracy needs IEEE arithmetic: compile its files with -fno-fast-math at the end"
#endif
#pragma STDC FP_CONTRACT OFF
#pragma clang fp reassociate(off)
#pragma clang diagnostic ignored "-Wshadow"
#pragma clang diagnostic ignored "-Wunused-function"
#pragma clang diagnostic ignored "-Wunused-parameter"
#elif defined(__GNUC__)
#pragma GCC optimize("no-fast-math", "no-unsafe-math-optimizations", "no-finite-math-only")
#pragma GCC optimize("no-associative-math", "no-reciprocal-math", "signed-zeros")
#pragma GCC optimize("fp-contract=off", "no-single-precision-constant")
#pragma GCC optimize("no-math-errno", "no-trapping-math", "tree-loop-vectorize",                   \
                     "vect-cost-model=dynamic")
// Where it vectorizes straight code, gcc 12 drops the rounding from (double)(float)x.
#pragma GCC optimize("no-tree-slp-vectorize")
#pragma GCC diagnostic ignored "-Wshadow"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#undef __FAST_MATH__
#endif

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#define _DARWIN_C_SOURCE 1
#ifndef _CRT_SECURE_NO_WARNINGS
#define _CRT_SECURE_NO_WARNINGS
#endif
