// What the docs' fragments of C take for granted.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <normkit.h>

enum { rows = 256, cols = 768, channels = cols, ranks = 1 };

static float x[rows * cols], y[rows * cols], dy[rows * cols], dx[rows * cols];
static float gamma[cols], dgamma[cols], mean[rows], rstd[rows];
static double moments[4 * channels], all[ranks * 4 * channels], sums[2 * channels];
static normkit_context context;
static normkit_forward_args args, forward;
static normkit_backward_args backward;
static void *stream;

// MPI, for a world of one process.
#define MPI_Allgather(own, count, type, all, ...) memcpy(all, own, (count) * sizeof(double))
#define MPI_Allreduce(...)

static void set_scene(void) {
    context = normkit_make_context(NULL, NULL, 1);
    args = normkit_make_forward_args(1e-5);
    backward = normkit_make_backward_args(1e-5);
    args.x = backward.x = NORMKIT_TENSOR(NORMKIT_F32, x, rows, cols);
    args.y = NORMKIT_TENSOR(NORMKIT_F32, y, rows, cols);
    backward.dy = NORMKIT_TENSOR(NORMKIT_F32, dy, rows, cols);
    backward.dx = NORMKIT_TENSOR(NORMKIT_F32, dx, rows, cols);
    forward = args;
}
