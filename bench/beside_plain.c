// Times f32 forward calls beside plain loops, as a program of its own, for where Python cannot go.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "native.h"
#include "normkit.h"

enum { ELEMENTS = 64 * 768, REPEATS = 20, ROUNDS = 21 };
static float x[ELEMENTS], weight[ELEMENTS], bias[ELEMENTS], ours[ELEMENTS], plain[ELEMENTS];

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *times) {
    qsort(times, ROUNDS, sizeof *times, compare);
    return times[ROUNDS / 2];
}

static void run_ours(int centred, int64_t rows, int64_t width) {
    normkit_forward_args args = normkit_make_forward_args(1e-5);
    args.x = NORMKIT_TENSOR(NORMKIT_F32, x, rows, width);
    args.weight = NORMKIT_TENSOR(NORMKIT_F32, weight, width);
    args.bias = NORMKIT_TENSOR(NORMKIT_F32, centred ? bias : NULL, width);
    args.y = NORMKIT_TENSOR(NORMKIT_F32, ours, rows, width);
    if ((centred ? normkit_layer_norm : normkit_rms_norm)(NULL, &args) != NORMKIT_OK)
        puts(normkit_last_error());
}

static void run_plain(int centred, int64_t rows, int64_t width) {
    if (centred)
        plain_layer_norm(plain, x, weight, bias, rows, width, 1e-5F);
    else
        plain_rms_norm(plain, x, weight, rows, width, 1e-5F);
}

// Returns whether the two agree.
static int race(int centred, int64_t rows, int64_t width) {
    double times[2][ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        for (int which = 0; which < 2; which++) {
            const double start = nanoseconds();
            for (int i = 0; i < REPEATS; i++)
                (which ? run_plain : run_ours)(centred, rows, width);
            times[which][round] = (nanoseconds() - start) / (double)(REPEATS * rows * width);
        }
    printf("| %s %d×%d | %.2f | %.2f |\n", centred ? "layer" : "rms", (int)rows, (int)width,
           median(times[0]), median(times[1]));
    for (int64_t i = 0; i < rows * width; i++)
        if (!(fabsf(ours[i] - plain[i]) < 1e-4F))
            return 0;
    return 1;
}

int main(void) {
    for (int i = 0; i < ELEMENTS; i++) {
        x[i] = sinf((float)i);
        weight[i] = cosf((float)i);
        bias[i] = sinf(2 * (float)i);
    }
    printf("| ns an element | normkit, %s | Plain C |\n|---|---|---|\n", normkit_isa());
    for (int centred = 0; centred < 2; centred++)
        if (!race(centred, 1, 4096) || !race(centred, 64, 768)) {
            puts("the results differ");
            return 1;
        }
}
