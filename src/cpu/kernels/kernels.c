// The one kernel source. The build compiles it for each instruction set and arithmetic type, and
// names each table in KERNEL_TABLE.
#include "apply.h"
#include "convert.h"
#include "fold.h"
#include "moments.h"
#include "pipeline.h"
#include "projections.h"
#include "stages.h"

static void fence(void) { simd_fence(); }

const struct kernels KERNEL_TABLE = {
    .arithmetic = REAL_TYPE,
    .measure = measure,
    .clear_moments = clear_moments,
    .merge_moments = merge_moments,
    .pool_moments = pool_moments,
    .finish_moments = finish_moments,
    .set_factors = set_factors,
    .fold = fold,
    .normalize = normalize,
    .project = project,
    .project_positions = project_positions,
    .weigh_channels = weigh_channels,
    .set_gradient_factors = set_gradient_factors,
    .differentiate = differentiate,
    .normalize_rows = normalize_rows,
    .differentiate_rows = differentiate_whole_rows,
    .add = add,
    .recover = recover,
    .modulate = modulate,
    .carry = carry,
    .widen = widen,
    .narrow = narrow,
    .spread = spread,
    .fence = fence,
};
