// Normalizes a GPT-2 training batch, checks the result, and times it beside a copy.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#ifdef _WIN32
#include <windows.h>
#endif

#include <normkit.h>

enum { TOKENS = 2048, WIDTH = 768, ROUNDS = 101 };
static const double EPS = 1e-5;

static _Alignas(64) float x[TOKENS][WIDTH], y[TOKENS][WIDTH], weight[WIDTH], bias[WIDTH];

static float noise(void) {
    static uint32_t state = 1;
    state = state * 1664525 + 1013904223;
    return (float)(state >> 8) * 0x1p-23F - 1;
}

static double largest_error(void) {
    double largest = 0;
    for (int token = 0; token < TOKENS; token++) {
        double mean = 0, variance = 0;
        for (int i = 0; i < WIDTH; i++)
            mean += x[token][i] / (double)WIDTH;
        for (int i = 0; i < WIDTH; i++)
            variance += (x[token][i] - mean) * (x[token][i] - mean) / WIDTH;
        for (int i = 0; i < WIDTH; i++) {
            const double exact = (x[token][i] - mean) / sqrt(variance + EPS) * weight[i] + bias[i];
            const double error = fabs(y[token][i] - exact);
            largest = error <= largest ? largest : isnan(error) ? INFINITY : error;
        }
    }
    return largest;
}

static double microseconds(void) {
#ifdef _WIN32
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (double)ticks.QuadPart * 1e6 / (double)per_second.QuadPart;
#else
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
#endif
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *times) {
    qsort(times, ROUNDS, sizeof *times, compare);
    return times[ROUNDS / 2];
}

static void copy_share(int64_t begin, int64_t end, void *pool) {
    const int64_t first = begin * TOKENS / normkit_pool_threads(pool);
    const int64_t last = end * TOKENS / normkit_pool_threads(pool);
    memcpy(y + first, x + first, (size_t)(last - first) * sizeof *x);
}

int main(void) {
    for (int i = 0; i < WIDTH; i++) {
        weight[i] = 1 + noise() / 2;
        bias[i] = noise();
        for (int token = 0; token < TOKENS; token++)
            x[token][i] = noise();
    }

    normkit_pool *pool = normkit_pool_create(0);
    const normkit_context context = normkit_make_pool_context(pool);
    normkit_forward_args args = normkit_make_forward_args(EPS);
    args.x = NORMKIT_TENSOR(NORMKIT_F32, x, TOKENS, WIDTH);
    args.weight = NORMKIT_TENSOR(NORMKIT_F32, weight, WIDTH);
    args.bias = NORMKIT_TENSOR(NORMKIT_F32, bias, WIDTH);
    args.y = NORMKIT_TENSOR(NORMKIT_F32, y, TOKENS, WIDTH);

    double copy_times[ROUNDS], norm_times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        const double start = microseconds();
        normkit_pool_run(pool, context.threads, copy_share, pool);
        const double middle = microseconds();
        if (normkit_layer_norm(&context, &args) != NORMKIT_OK) {
            puts(normkit_last_error());
            return 1;
        }
        copy_times[round] = middle - start;
        norm_times[round] = microseconds() - middle;
    }
    normkit_pool_destroy(pool);

    const double error = largest_error(), norm = median(norm_times), copy = median(copy_times);
    printf("LayerNorm of %d x %d floats, normkit %s\n", TOKENS, WIDTH, normkit_version());
    printf("instruction set  %s, %d threads\n", normkit_isa(), (int)context.threads);
    printf("largest error    %.1e, against double precision\n", error);
    printf("normkit          %.0f us, %.0f GB/s\n", norm, 2e-3 * sizeof x / norm);
    printf("a copy           %.0f us, %.0f GB/s\n", copy, 2e-3 * sizeof x / copy);
    return error < 1e-6 ? 0 : 1;
}
