// What the CMake build says in options, said to the compiler from within each file.

#if defined(__cplusplus) || !(defined(__GNUC__) || defined(__clang__))
#error "normkit's sources are C, and need gcc or clang: on Windows, clang-cl or MinGW, not cl.exe"
#endif

#if defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ > 0 && __FLT_EVAL_METHOD__ < 16
#error "normkit needs floats rounded as floats, which x87 code does not do: add -msse2 -mfpmath=sse"
#endif

// Pragmas do not undo all of these: gcc would still compare NaNs wrongly, and clang would fuse.
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) ||             \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "normkit's accuracy needs IEEE arithmetic: add -fno-fast-math after your other options"
#endif

#ifdef __clang__
// No macro tells of clang's lesser unsafe options, but it refuses this pragma under them.
#pragma clang diagnostic ignored "-Wignored-pragmas"
#pragma float_control(except, on, push) // normkit needs IEEE arithmetic: add -fno-fast-math
#pragma float_control(pop)
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off", "no-math-errno", "no-trapping-math")
#pragma GCC optimize("tree-loop-vectorize", "vect-cost-model=dynamic")
// Where it vectorizes straight code, gcc 12 drops the rounding from (double)(float)x.
#pragma GCC optimize("no-tree-slp-vectorize")
#endif

_Static_assert(sizeof 1.0 == sizeof(double), "normkit needs -fno-single-precision-constant");

#pragma GCC diagnostic ignored "-Wshadow"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#define _DARWIN_C_SOURCE 1
#ifndef _CRT_SECURE_NO_WARNINGS
#define _CRT_SECURE_NO_WARNINGS
#endif
