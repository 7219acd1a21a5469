// The one kernel source. The build compiles it for each STORAGE type, and names each table in
// KERNEL_TABLE. All else is in an unnamed namespace, as it differs from one compilation to the
// next.
#include "backward.cuh"
#include "forward.cuh"
#include "sync.cuh"

namespace {

// The schedule never asks for those that are left out.
template <bool BACKWARD, bool IN_ROWS, bool BY_POSITION, form FORM, bool PACKED>
constexpr auto kernel() noexcept -> void (*)(gpu_job) {
    using Tile = tile<BACKWARD, IN_ROWS, BY_POSITION, FORM, PACKED>;
    if constexpr (IS_F64 ? PACKED || FORM != GATHERING
                         : !PACKED && (FORM == FUSED || (FORM == GATHERING && IS_HALF)))
        return nullptr;
    else if constexpr (BACKWARD)
        return backward<Tile>;
    else
        return forward<Tile>;
}

} // namespace

#define PACKINGS(...)                                                                              \
    { kernel<__VA_ARGS__, false>(), kernel<__VA_ARGS__, true>() }
#define EACH_FORM(...)                                                                             \
    { PACKINGS(__VA_ARGS__, PLAIN), PACKINGS(__VA_ARGS__, FUSED), PACKINGS(__VA_ARGS__, GATHERING) }
#define PARAMETERS(...)                                                                            \
    { EACH_FORM(__VA_ARGS__, false), EACH_FORM(__VA_ARGS__, true) }
#define WALKS(...)                                                                                 \
    { PARAMETERS(__VA_ARGS__, false), PARAMETERS(__VA_ARGS__, true) }

extern "C" const gpu_kernels KERNEL_TABLE = {{WALKS(false), WALKS(true)},
                                             {merge_chunk_moments, merge_projections},
                                             finish_totals,
                                             finish_modulated,
                                             finish_empty,
                                             settle_batch};
