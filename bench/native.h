// The contestants that are timed from C. native.py mirrors these declarations.
#ifndef BENCH_NATIVE_H
#define BENCH_NATIVE_H

#include "normkit.h"

#define EXPORT __attribute__((visibility("default")))

enum norm { LAYER, RMS, GROUP, INSTANCE, BATCH };

// x, dy and out share a type, a shape and dense strides. Statistics are f32.
struct workload {
    int64_t norm, backward, inference, dtype, parameter_dtype, rank, axis, groups, statistics;
    int64_t shape[4], strides[4];
    double eps;
    void *x, *dy, *out, *weight, *bias, *dweight, *dbias, *mean, *rstd, *running_mean, *running_var;
};

#endif
