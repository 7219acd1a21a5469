// The functions between BEGIN_TARGET and END_TARGET may use more instructions than the host's.

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features)                                                                     \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
// Left to reorder a loop's expressions, gcc runs out of registers. It need align only loops.
#pragma GCC optimize("no-tree-ter", "no-align-jumps")
#endif

#if WITH_AVX2
#include <immintrin.h>
#ifdef _MSC_VER // there, clang's immintrin.h has only what the command line allows
// clang-format off
#include <pmmintrin.h>
#include <tmmintrin.h>
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#include <avx512fintrin.h>
#include <avx512vlintrin.h>
#include <avx512bwintrin.h>
#include <avx512dqintrin.h>
#include <avx512vlbwintrin.h>
#include <avx512vbmiintrin.h>
#include <avx512bf16intrin.h>
// clang-format on
#endif
#elif WITH_NEON
#include <arm_neon.h>
#endif
