// A C program that sees only the public header and the shared library.
#include <math.h>
#include <stdio.h>

#include <normkit.h>

int main(void) {
    const size_t rows = 2, cols = 2;
    const float x[] = {1, 3, 50, 10}, gamma[] = {2, 4};
    float y[4];
    const normkit_status status = normkit_layer_norm(
        NULL, &(normkit_forward_args){.size = sizeof(normkit_forward_args),
                                      .eps = 1e-5,
                                      .x = NORMKIT_TENSOR(NORMKIT_F32, x, rows, cols),
                                      .weight = NORMKIT_TENSOR(NORMKIT_F32, gamma, cols),
                                      .y = NORMKIT_TENSOR(NORMKIT_F32, y, rows, cols)});
    printf("%g %g %g %g %s\n", y[0], y[1], y[2], y[3], normkit_last_error());
    return status != NORMKIT_OK || fabsf(y[0] + 2) > 1e-4F || fabsf(y[3] + 4) > 1e-4F;
}
