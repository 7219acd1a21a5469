// What the CMake build says in options, said to the compiler from within each file.

#ifdef __cplusplus
#error "compile normkit's sources as C, not as C++; normkit.h serves both"
#elif !defined(__GNUC__) && !defined(__clang__)
#error "normkit's sources need gcc or clang: on Windows, clang-cl or MinGW, and not cl.exe"
#endif

// Pragmas do not undo all of these: gcc would still compare NaNs wrongly, and clang would fuse.
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) ||             \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "normkit's accuracy needs IEEE arithmetic: add -fno-fast-math after your other options"
#endif

#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#pragma clang diagnostic ignored "-Wpass-failed" // under -g, compiler.h says so too late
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

#include <math.h>

// No root here sets errno. Told so, the compiler takes roots itself, and those of a vector at once.
#ifndef _MSC_VER
__attribute__((const)) double sqrt(double value);
#endif

// No macro tells of clang's lesser unsafe options. Each lets it see that one of these pairs is the
// same, which IEEE arithmetic does not allow.
#ifdef __clang__
__attribute__((error("normkit's accuracy needs IEEE arithmetic: add -fno-fast-math"))) void
normkit_needs_ieee_arithmetic(void);

#define SEEN_AS_SAME(a, b)                                                                         \
    __builtin_constant_p(__builtin_bit_cast(long long, a) == __builtin_bit_cast(long long, b))

__attribute__((used)) static void check_arithmetic(double x) {
    if (SEEN_AS_SAME(x * 3 * 5, x * 15) || SEEN_AS_SAME(x / 3, x * (1.0 / 3)) ||
        SEEN_AS_SAME(x + 0, x) || __builtin_constant_p(x != x) ||
        __builtin_constant_p(x == __builtin_huge_val()))
        normkit_needs_ieee_arithmetic();
}
#endif
