// The one kernel source. The build compiles it for each STORAGE type, and names each table in
// KERNEL_TABLE. All else is in an unnamed namespace, as it differs from one compilation to the
// next.
#include "backward.cuh"
#include "forward.cuh"
#include "sync.cuh"

namespace {

// The schedule never asks for those that are left out.
template <bool BACKWARD, bool IN_ROWS, bool BY_POSITION, form FORM, bool PACKED>
constexpr auto tile_kernel() noexcept -> void (*)(arguments<FORM != GATHERING>) {
    using Tile = tile<BACKWARD, IN_ROWS, BY_POSITION, FORM, PACKED>;
    if constexpr (IS_F64    ? PACKED || FORM != GATHERING
                  : IS_HALF ? FORM == FULL || (!PACKED && FORM != PLAIN)
                            : !PACKED && FORM != PLAIN && FORM != GATHERING)
        return nullptr;
    else if constexpr (BACKWARD)
        return backward<Tile>;
    else
        return forward<Tile>;
}

} // namespace

// A cast in C's style, which compilers take as a constant. The table then needs no constructor.
#define KERNEL(...) (gpu_kernel)(__VA_ARGS__)
#define PACKINGS(...)                                                                              \
    { KERNEL(tile_kernel<__VA_ARGS__, false>()), KERNEL(tile_kernel<__VA_ARGS__, true>()) }
#define EACH_FORM(...)                                                                             \
    {                                                                                              \
        PACKINGS(__VA_ARGS__, PLAIN), PACKINGS(__VA_ARGS__, FUSED), PACKINGS(__VA_ARGS__, FULL),   \
            PACKINGS(__VA_ARGS__, GATHERING)                                                       \
    }
#define PARAMETERS(...)                                                                            \
    { EACH_FORM(__VA_ARGS__, false), EACH_FORM(__VA_ARGS__, true) }
#define WALKS(...)                                                                                 \
    { PARAMETERS(__VA_ARGS__, false), PARAMETERS(__VA_ARGS__, true) }
#define EACH_HELPER(DENSE)                                                                         \
    {                                                                                              \
        KERNEL(&merge_chunk_moments<DENSE>), KERNEL(&merge_projections<DENSE>),                    \
            KERNEL(&finish_totals<DENSE>), KERNEL(&finish_modulated<DENSE>)                        \
    }

extern "C" const gpu_kernels KERNEL_TABLE = {{WALKS(false), WALKS(true)},
                                             {EACH_HELPER(!IS_F64), EACH_HELPER(false)},
                                             KERNEL(finish_empty),
                                             KERNEL(settle_batch),
                                             KERNEL(clear_magnitudes)};
