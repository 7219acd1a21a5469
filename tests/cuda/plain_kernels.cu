// The plain, packed kernels alone. The other forms take far longer to compile, and move their packs
// by the same functions.
#include "cuda/kernels/backward.cuh"
#include "cuda/kernels/forward.cuh"

#define DIRECTIONS(...)                                                                            \
    forward<tile<false, __VA_ARGS__, PLAIN, true>>, backward<tile<true, __VA_ARGS__, PLAIN, true>>

extern "C" const gpu_kernel plain_kernels[] = {DIRECTIONS(ROWS, false), DIRECTIONS(ROWS, true),
                                               DIRECTIONS(COLUMNS, false),
                                               DIRECTIONS(COLUMNS, true)};
