// A program built with -Ofast, which lends its OpenMP threads. They all flush subnormals.
#include <stdio.h>
#include <string.h>

#include <normkit.h>

enum { ROWS = 256, COLUMNS = 512, THREADS = 4 };

static void parallel_for(void *passes, int64_t count, normkit_task task, void *arg) {
    ++*(int *)passes;
#pragma omp parallel for num_threads(THREADS)
    for (int64_t i = 0; i < count; i++)
        task(i, i + 1, arg);
}

static int count_flushing_threads(void) {
    static volatile float subnormal = 0x1p-140F, large = 0x1p100F;
    int count = 0;
#pragma omp parallel num_threads(THREADS) reduction(+ : count)
    count += subnormal * large < 0x1p-50F;
    return count;
}

int main(void) {
    static uint32_t x[ROWS * COLUMNS]; // the bits of the floats 1 and 3 times 2^-149
    static float y[ROWS * COLUMNS];
    for (int i = 0; i < ROWS * COLUMNS; i++)
        x[i] = i % 2 ? 3 : 1;
    int passes = 0, wrong = 0;
    const normkit_context context = normkit_make_context(parallel_for, &passes, THREADS);
    normkit_forward_args args = normkit_make_forward_args(0);
    args.x = NORMKIT_TENSOR(NORMKIT_F32, x, ROWS, COLUMNS);
    args.y = NORMKIT_TENSOR(NORMKIT_F32, y, ROWS, COLUMNS);
    const normkit_status status = normkit_layer_norm(&context, &args);

    const float expected[] = {-1, 1}; // compared as bytes, since -Ofast assumes there is no NaN
    for (int i = 0; i < ROWS * COLUMNS; i += 2)
        wrong += memcmp((const char *)&y[i], (const char *)expected, sizeof expected) != 0;
    const int flushing = count_flushing_threads();
    printf("%d passes, %d wrong, %d threads still flush\n", passes, wrong, flushing);
    return status != NORMKIT_OK || passes == 0 || wrong > 0 || flushing != THREADS;
}
