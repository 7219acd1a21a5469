// The one kernel source. The build compiles it for each STORAGE type, and names each table in
// KERNEL_TABLE. All else is in an unnamed namespace, as it differs from one compilation to the
// next.
#include "backward.cuh"
#include "forward.cuh"
#include "sync.cuh"

// f64 is never packed, and a fused 16-bit tile always is: neither has a second kernel.
#define KERNEL(kernel, ...) reinterpret_cast<const void *>(kernel<tile<__VA_ARGS__>>)
#define PACKINGS(...)                                                                              \
    {                                                                                              \
        {KERNEL(__VA_ARGS__, false, false), KERNEL(__VA_ARGS__, false, !IS_F64)}, {                \
            KERNEL(__VA_ARGS__, true, IS_HALF), KERNEL(__VA_ARGS__, true, !IS_F64)                 \
        }                                                                                          \
    }
#define PARAMETERS(...)                                                                            \
    { PACKINGS(__VA_ARGS__, false), PACKINGS(__VA_ARGS__, true) }
#define WALKS(...)                                                                                 \
    { PARAMETERS(__VA_ARGS__, ROWS), PARAMETERS(__VA_ARGS__, COLUMNS) }

extern "C" const gpu_kernels KERNEL_TABLE = {
    {WALKS(forward, false), WALKS(backward, true)},
    {reinterpret_cast<const void *>(merge_moments),
     reinterpret_cast<const void *>(merge_projections)},
    reinterpret_cast<const void *>(finish_totals),
    reinterpret_cast<const void *>(finish_modulated),
    reinterpret_cast<const void *>(finish_empty),
    reinterpret_cast<const void *>(settle_batch),
};
