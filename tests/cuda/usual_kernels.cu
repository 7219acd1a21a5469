// The kernels for dense operands in whole packs, which is what models use. They compile in a third
// of the time that all take.
#include "cuda/kernels/backward.cuh"
#include "cuda/kernels/forward.cuh"

#define DIRECTIONS(...)                                                                            \
    forward<tile<false, __VA_ARGS__, true>>, backward<tile<true, __VA_ARGS__, true>>
#define FORMS(...) DIRECTIONS(__VA_ARGS__, PLAIN), DIRECTIONS(__VA_ARGS__, FUSED)

// By walk, and by whether parameters vary by position.
extern "C" void (*const usual_kernels[])(gpu_job) = {FORMS(true, false), FORMS(true, true),
                                                     FORMS(false, false), FORMS(false, true)};
