// What the library needs of gcc and clang beyond C11.
#ifndef NORMKIT_COMPILER_H
#define NORMKIT_COMPILER_H

#if !defined(__GNUC__) && !defined(__clang__)
#error                                                                                             \
    "normkit's sources need gcc or clang: on Windows, clang-cl or MinGW. cl.exe can use normkit.h."
#endif

#if defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ > 0 && __FLT_EVAL_METHOD__ < 16
#error "normkit needs floats rounded as floats, which x87 code does not do: add -msse2 -mfpmath=sse"
#endif

#include <stdbool.h>
#include <stdint.h>

#include "build.h"

// For the functions that GPU kernels use too.
#ifdef __CUDACC__
#define EVERYWHERE static inline __host__ __device__
#else
#define EVERYWHERE static inline
#endif

// Forced inlining turns constant arguments into specialized code. Without an optimizer to drop the
// dead branches, it would only make the build slow.
#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif
#define NOINLINE __attribute__((noinline))
#define MAYBE_UNUSED __attribute__((unused))
#define COLD __attribute__((cold, noinline))
#ifdef __clang__
#define PRINTF_LIKE __attribute__((format(printf, 1, 2)))
#else // on Windows, gcc takes `printf` to mean that of the 1990s
#define PRINTF_LIKE __attribute__((format(gnu_printf, 1, 2)))
#endif
#define UNLIKELY(condition) __builtin_expect(!!(condition), false)
#define ON_STACK(bytes) __builtin_alloca(bytes)

#ifdef __cplusplus // the GPU kernels
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for
#else
#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#define ROLLED_FOR _Pragma("GCC unroll 1") for
#endif

// Lets the compiler vectorize a loop over arrays that it cannot tell apart. Unrolling a short one
// first would leave it scalar.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed" // it is a hint, which clang may not follow
#define VECTORIZED_FOR _Pragma("clang loop vectorize(assume_safety) unroll(disable)") for
#else
#define VECTORIZED_FOR _Pragma("GCC ivdep") ROLLED_FOR
#endif

// On Windows, gcc spills wide vectors with aligned moves, but does not align the stack (its bug
// 54412). These assembler macros make the moves unaligned, which is as fast. They do not
// survive -flto.
#if defined(__MINGW64__) && defined(__x86_64__) && !defined(__clang__)
#define UNALIGN(aligned, any) ".macro " #aligned " rest:vararg\n" #any " \\rest\n.endm\n"
__asm__(UNALIGN(vmovaps, vmovups) UNALIGN(vmovapd, vmovupd) UNALIGN(vmovdqa, vmovdqu)
            UNALIGN(vmovdqa32, vmovdqu32) UNALIGN(vmovdqa64, vmovdqu64));
#endif

// `bits` is not 0.
static inline int lowest_bit(uint64_t bits) { return __builtin_ctzll(bits); }
static inline int highest_bit(uint64_t bits) { return 63 - __builtin_clzll(bits); }

static inline bool multiply_overflows(int64_t a, int64_t b, int64_t *product) {
    return __builtin_mul_overflow(a, b, product);
}

// They take a number, since the address may lie outside any object.
// NOLINTBEGIN(performance-no-int-to-ptr)
static inline void fetch_to_l1(uintptr_t at) { __builtin_prefetch((const void *)at, 0, 3); }
static inline void fetch_to_l2(uintptr_t at) { __builtin_prefetch((const void *)at, 0, 2); }
// NOLINTEND(performance-no-int-to-ptr)

#endif
