// The contestants that are timed from C. native.py mirrors these declarations.
#ifndef BENCH_NATIVE_H
#define BENCH_NATIVE_H

#include "normkit.h"

#define EXPORT __attribute__((visibility("default")))

enum norm { LAYER, RMS, GROUP, INSTANCE, BATCH };

// Tensors of x's shape share their dense strides. Statistics are f32, or with an epilogue f64.
struct workload {
    int64_t norm, backward, inference, dtype, parameter_dtype, rank, axis, groups, statistics;
    int64_t shape[4], strides[4];
    double eps;
    void *x, *dy, *out, *weight, *bias, *dweight, *dbias, *mean, *rstd, *running_mean, *running_var;

    int64_t x_dtype, dx_dtype; // `dtype` is y's
    int64_t sum_dtype, round_to, activation, modulation_stride, flags, group_size;
    double negative_slope;
    void *residual, *sum, *dsum, *dresidual, *scale, *shift, *dscale, *dshift;
    void *gate, *dgate, *shortcut, *dshortcut;
};

normkit_status run_workload(const normkit_context *context, const struct workload *w);

void plain_rms_norm(float *y, const float *x, const float *weight, int64_t rows, int64_t width,
                    float eps);
void plain_layer_norm(float *y, const float *x, const float *weight, const float *bias,
                      int64_t rows, int64_t width, float eps);

#endif
