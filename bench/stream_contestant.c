// The limit: a copy for forward, and two reads and a write for backward, with no arithmetic.
#include <omp.h>
#include <stdbool.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "native.h"

#if defined(__AVX512F__)
typedef __m512i block;
#define STORE_PAST_CACHE _mm512_stream_si512
#elif defined(__x86_64__)
typedef __m128i block;
#define STORE_PAST_CACHE _mm_stream_si128
#else
typedef long long block __attribute__((vector_size(16)));
#define STORE_PAST_CACHE(to, value) (*(to) = (value))
#endif

static void pass(const struct workload *w, int64_t begin, int64_t end, bool past_cache) {
    const block *x = w->x, *dy = w->dy;
    block *out = w->out;
    if (!w->backward && !past_cache)
        memcpy(out + begin, x + begin, (size_t)(end - begin) * sizeof(block));
    else if (!w->backward)
        for (int64_t i = begin; i < end; i++)
            STORE_PAST_CACHE(out + i, x[i]);
    else if (!past_cache)
        for (int64_t i = begin; i < end; i++)
            out[i] = x[i] ^ dy[i];
    else
        for (int64_t i = begin; i < end; i++)
            STORE_PAST_CACHE(out + i, x[i] ^ dy[i]);
}

// The tensors must be aligned to 64 bytes.
EXPORT void bench_stream(const struct workload *w, int64_t calls, bool past_cache) {
    int64_t bytes = w->dtype == NORMKIT_F32 ? 4 : 2;
    for (int axis = 0; axis < w->rank; axis++)
        bytes *= w->shape[axis];
    const int64_t blocks = bytes / (int64_t)sizeof(block);
    const int64_t threads = bytes >= 1 << 16 ? omp_get_max_threads() : 1;
    for (int64_t i = 0; i < calls; i++) {
        if (threads == 1) {
            pass(w, 0, blocks, past_cache);
            __asm__ volatile("" ::: "memory"); // or the calls would be merged
            continue;
        }
#pragma omp parallel for schedule(static)
        for (int64_t thread = 0; thread < threads; thread++)
            pass(w, blocks * thread / threads, blocks * (thread + 1) / threads, past_cache);
    }
}
