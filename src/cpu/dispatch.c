#include "dispatch.h"

#include "platform/features.h"

// cmake/library.cmake and amalgamation/generate.py compile these.
#define DECLARE(variant)                                                                           \
    sum_loop LOOPS_NAME(measure, variant), LOOPS_NAME(project, variant);                           \
    extern const struct usual_row_loops LOOPS_NAME(usual_rows, variant);                           \
    epilogue_loop LOOPS_NAME(epilogue, variant);                                                   \
    normalize_loop LOOPS_NAME(normalize, variant), LOOPS_NAME(quantize, variant);                  \
    differentiate_loop LOOPS_NAME(differentiate, variant);                                         \
    extern const struct copy_loops LOOPS_NAME(copy, variant);                                      \
    extern const struct line_loops LOOPS_NAME(lines, variant);                                     \
    extern const struct element_loops LOOPS_NAME(elements, variant);
#define DECLARE_ISA(isa)                                                                           \
    DECLARE(isa##_f32) DECLARE(isa##_f16) DECLARE(isa##_bf16) DECLARE(isa##_f64)

// A loop that the build leaves out is never named to the linker.
#define LOOP(job, variant, built) ((built) ? &LOOPS_NAME(job, variant) : NULL)
#define TILES(variant, built)                                                                      \
    .measure = LOOP(measure, variant, built), .normalize = LOOP(normalize, variant, built),        \
    .project = LOOP(project, variant, (built) && WITH_BACKWARD),                                   \
    .differentiate = LOOP(differentiate, variant, (built) && WITH_BACKWARD),                       \
    .usual_rows = LOOP(usual_rows, variant, built), .copy = LOOP(copy, variant, built)
#define IN_F32(variant, built)                                                                     \
    TILES(variant, built), .quantize = LOOP(quantize, variant, (built) && WITH_8_BIT)
#define REALS(variant, built)                                                                      \
    .lines = LOOP(lines, variant, built),                                                          \
    .epilogue = LOOP(epilogue, variant, (built) && WITH_FUSIONS),                                  \
    .elements = &LOOPS_NAME(elements, variant)
#define TABLE(isa, bf16_isa, f64_isa)                                                              \
    {                                                                                              \
        [NORMKIT_F32] = {IN_F32(isa##_f32, true), REALS(isa##_f32, true)},                         \
        [NORMKIT_F16] = {IN_F32(isa##_f16, WITH_F16)},                                             \
        [NORMKIT_BF16] = {IN_F32(bf16_isa##_bf16, WITH_BF16)},                                     \
        [NORMKIT_F64] = {TILES(f64_isa##_f64, WITH_F64), REALS(f64_isa##_f64, WITH_F64)},          \
    }

DECLARE_ISA(portable)
DECLARE_ISA(avx2)
DECLARE_ISA(avx512)
DECLARE_ISA(avx512bf16)
DECLARE_ISA(neon)

// f64 is too rare, and gains too little, to have loops for AVX-512 too.
static const struct loops tables[ISAS][NORMKIT_F64 + 1] = {
    [ISA_PORTABLE] = TABLE(portable, portable, portable),
#if WITH_AVX2
    [ISA_AVX2] = TABLE(avx2, avx2, avx2),
#endif
#if WITH_AVX512
    [ISA_AVX512] = TABLE(avx512, avx512, avx2),
    [ISA_AVX512_BF16] = TABLE(avx512, avx512bf16, avx2),
#endif
#if WITH_NEON
    [ISA_NEON] = TABLE(neon, neon, neon),
#endif
};

const struct loops *normkit_loops(void) { return tables[normkit_features().isa]; }

static bool fits_vectors(normkit_dtype arithmetic, const struct block *block) {
    const int64_t size = dtype_size(block->type);
    return arithmetic_for(block->type) == arithmetic && is_built(arithmetic) &&
           (block->column_stride == size || (block->row_stride == size && block->rows > 1));
}

void normkit_widen(const struct loops *loops, normkit_dtype arithmetic, const struct block *from,
                   char *to, int64_t pitch) {
    (fits_vectors(arithmetic, from) ? loops[from->type].copy->widen
                                    : loops[arithmetic].elements->widen)(from, to, pitch);
}

void normkit_narrow(const struct loops *loops, normkit_dtype arithmetic, const struct block *to,
                    const char *from, int64_t pitch) {
    (fits_vectors(arithmetic, to) ? loops[to->type].copy->narrow
                                  : loops[arithmetic].elements->narrow)(to, (char *)from, pitch);
}
