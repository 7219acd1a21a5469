// The loops that an engine would write for itself. Only this file is compiled with -Ofast.
#include <math.h>

#include "native.h"

void plain_rms_norm(float *y, const float *x, const float *weight, int64_t rows, int64_t width,
                    float eps) {
    for (int64_t row = 0; row < rows; row++, x += width, y += width) {
        float squares = 0;
        for (int64_t i = 0; i < width; i++)
            squares += x[i] * x[i];
        const float rstd = 1 / sqrtf(squares / (float)width + eps);
        for (int64_t i = 0; i < width; i++)
            y[i] = x[i] * rstd * weight[i];
    }
}

void plain_layer_norm(float *y, const float *x, const float *weight, const float *bias,
                      int64_t rows, int64_t width, float eps) {
    for (int64_t row = 0; row < rows; row++, x += width, y += width) {
        float sum = 0, squares = 0;
        for (int64_t i = 0; i < width; i++)
            sum += x[i];
        const float mean = sum / (float)width;
        for (int64_t i = 0; i < width; i++)
            squares += (x[i] - mean) * (x[i] - mean);
        const float rstd = 1 / sqrtf(squares / (float)width + eps);
        for (int64_t i = 0; i < width; i++)
            y[i] = (x[i] - mean) * rstd * weight[i] + bias[i];
    }
}
