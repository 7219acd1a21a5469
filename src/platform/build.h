// What this build holds. A host leaves things out by defining macros, which docs/vendoring.md
// lists.
#ifndef NORMKIT_BUILD_H
#define NORMKIT_BUILD_H

#if defined(__x86_64__) && !defined(NORMKIT_NO_AVX2)
#define WITH_AVX2 1
#else
#define WITH_AVX2 0
#endif

#if WITH_AVX2 && !defined(NORMKIT_NO_AVX512) && !defined(NORMKIT_MINIMAL)
#define WITH_AVX512 1
#else
#define WITH_AVX512 0
#endif

#if defined(__aarch64__) && !defined(NORMKIT_NO_NEON)
#define WITH_NEON 1
#else
#define WITH_NEON 0
#endif

#if defined(NORMKIT_NO_THREADS) || defined(__wasm__)
#define WITH_THREADS 0
#else
#define WITH_THREADS 1
#endif

#if defined(NORMKIT_NO_BACKWARD) || defined(NORMKIT_MINIMAL)
#define WITH_BACKWARD 0
#else
#define WITH_BACKWARD 1
#endif

#if defined(NORMKIT_NO_FUSIONS) || defined(NORMKIT_MINIMAL)
#define WITH_FUSIONS 0
#else
#define WITH_FUSIONS 1
#endif

#if defined(NORMKIT_NO_F16) || defined(NORMKIT_MINIMAL)
#define WITH_F16 0
#else
#define WITH_F16 1
#endif

#if defined(NORMKIT_NO_BF16) || defined(NORMKIT_MINIMAL)
#define WITH_BF16 0
#else
#define WITH_BF16 1
#endif

#if defined(NORMKIT_NO_F64) || defined(NORMKIT_MINIMAL)
#define WITH_F64 0
#else
#define WITH_F64 1
#endif

#if defined(NORMKIT_NO_8_BIT) || defined(NORMKIT_MINIMAL)
#define WITH_8_BIT 0
#else
#define WITH_8_BIT 1
#endif

#endif
