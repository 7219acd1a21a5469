// The plain, packed kernels alone. The other forms take far longer to compile, and move their packs
// by the same functions.
#include "cuda/kernels/backward.cuh"
#include "cuda/kernels/forward.cuh"

#define DIRECTIONS(...)                                                                            \
    forward<tile<false, __VA_ARGS__, PLAIN, true>>, backward<tile<true, __VA_ARGS__, PLAIN, true>>

// By walk, and by whether parameters vary by position.
extern "C" void (*const plain_kernels[])(gpu_job) = {
    DIRECTIONS(true, false), DIRECTIONS(true, true), DIRECTIONS(false, false),
    DIRECTIONS(false, true)};
