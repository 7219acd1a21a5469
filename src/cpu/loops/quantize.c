// The loop that writes y as 8-bit codes. It finds y twice, for its scales and for its codes, which
// is quicker than keeping it.
#define BACKWARD false
#include "math/quantize.h"
#include "bytes.h"
#include "formulas.h"

struct coded_row {
    struct lanes factors;
    struct apply_job job;
    int64_t index;
};

INLINE struct coded_row open_row(const struct tile *tile, unsigned form, int64_t index) {
    struct coded_row row = {.job = {.tile = tile, .form = form, .type = STORAGE}, .index = index};
    if (form & BY_POSITION) {
        row.job.offset = parameter_offset(tile, index);
        fetch_for_row(row.job, &row.factors, index);
    }
    return row;
}

// Without BY_POSITION, x is y already.
INLINE void find_y(struct coded_row row, int64_t column, int n, float y[WORDS]) {
    vec value = load_at(row.job, row.job.tile->x, row.index, column, n);
    if (row.job.form & BY_POSITION) {
        fetch_for_columns(row.job, &row.factors, column, n);
        value = find_z(row.job, &row.factors, row.index, column, n);
    }
    value = vec_first(value, n);
    memcpy(y, &value.lo, sizeof value.lo);
    memcpy(y + HALF_WORDS, &value.hi, sizeof value.hi);
}

// One copy serves the ends of blocks, and the rare forms.
static NOINLINE void find_any_y(const struct tile *tile, unsigned form, int64_t index,
                                int64_t column, int n, float y[WORDS]) {
    find_y(open_row(tile, form, index), column, n, y);
}

INLINE int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

INLINE void keep_largest(int32_t largest[WORDS], const float y[WORDS]) {
    FOR_EACH_WORD (i)
        largest[i] = larger(largest[i], magnitude_of(y[i]));
}

INLINE void store_codes(char *to, const float y[WORDS], float multiplier, normkit_dtype type,
                        bool saturates) {
    int32_t words[WORDS];
    FOR_EACH_WORD (i)
        words[i] = code_of(y[i] * multiplier, type, saturates);
    store_low_bytes(to, words);
}

static NOINLINE void store_any_codes(char *to, const float y[WORDS], int n, float multiplier,
                                     normkit_dtype type) {
    char bytes[WORDS];
    if (type == NORMKIT_I8)
        store_codes(bytes, y, multiplier, NORMKIT_I8, true);
    else
        store_codes(bytes, y, multiplier, type == NORMKIT_E4M3 ? NORMKIT_E4M3 : NORMKIT_E5M2, true);
    memcpy(to, bytes, (size_t)n);
}

// `whole` of each block's elements are found inline.
INLINE void find_magnitudes(const struct tile *given, unsigned form, int64_t whole, float *scales) {
    const struct tile tile = *given;
    const int64_t size = tile.formula->block_size;
    for (int64_t index = 0; index < tile.rows; index++) {
        const struct coded_row row = open_row(&tile, form, index);
        for (int64_t first = 0; first < tile.columns; first += size) {
            int32_t lanes[WORDS] = {0}, largest = 0;
            ROLLED_FOR (int64_t done = 0; done < whole; done += WORDS) {
                float y[WORDS];
                find_y(row, first + done, WORDS, y);
                keep_largest(lanes, y);
            }
            ROLLED_FOR (int64_t done = whole; done < size; done += WORDS) {
                float y[WORDS];
                find_any_y(given, form_of(given), index, first + done,
                           (int)least(size - done, WORDS), y);
                keep_largest(lanes, y);
            }
            VECTORIZED_FOR (int i = 0; i < HALF_WORDS; i++)
                largest = larger(largest, larger(lanes[i], lanes[i + HALF_WORDS]));
            *scales++ = float_of_bits(largest);
        }
    }
}

INLINE void write_block(struct coded_row row, struct range columns, char *codes, float multiplier,
                        normkit_dtype type, bool saturates) {
    const struct tile *tile = row.job.tile;
    ROLLED_FOR (int64_t column = columns.first; column < end_of(columns);
                column += WORDS, codes += WORDS) {
        float y[WORDS];
        find_y(row, column, WORDS, y);
        prefetch(L2, address(tile->x, row.index, column), tile->rows * tile->x.stride);
        store_codes(codes, y, multiplier, type, saturates);
    }
}

// Values stay in range under their own scales, if those are finite.
INLINE void write_codes(const struct tile *given, unsigned form, int64_t whole,
                        normkit_dtype type) {
    const struct tile tile = *given;
    const struct formula formula = *given->formula;
    const float *scales = (const float *)tile.scales.data;
    for (int64_t index = 0; index < tile.rows; index++) {
        const struct coded_row row = open_row(&tile, form, index);
        char *codes = tile.out.data + index * tile.out.stride;
        for (int64_t first = 0; first < tile.columns;
             first += formula.block_size, codes += formula.block_stride) {
            const bool saturates = !formula.finds_scales || !(*scales <= FLT_MAX);
            const float multiplier = multiplier_for(*scales++);
            if (saturates)
                write_block(row, (struct range){first, whole}, codes, multiplier, type, true);
            else
                write_block(row, (struct range){first, whole}, codes, multiplier, type, false);
            ROLLED_FOR (int64_t done = whole; done < formula.block_size; done += WORDS) {
                const int n = (int)least(formula.block_size - done, WORDS);
                float y[WORDS];
                find_any_y(given, form_of(given), index, first + done, n, y);
                store_any_codes(codes + done, y, n, multiplier, type);
            }
        }
    }
}

INLINE void quantize_as(const struct tile *tile, unsigned form, int64_t whole) {
    const struct formula *formula = tile->formula;
    float *scales = (float *)tile->scales.data;
    if (formula->finds_scales) {
        find_magnitudes(tile, form, whole, scales);
        const float largest = largest_of(formula->codes);
        const int64_t blocks = tile->rows * tile->scales.stride / (int64_t)sizeof(float);
        VECTORIZED_FOR (int64_t i = 0; i < blocks; i++)
            scales[i] = scale_for(bits_of_float(scales[i]), largest);
    }
    if (formula->codes == NORMKIT_I8)
        write_codes(tile, form, whole, NORMKIT_I8);
    else
        write_codes(tile, form, whole,
                    formula->codes == NORMKIT_E4M3 ? NORMKIT_E4M3 : NORMKIT_E5M2);
}

void LOOPS_NAME(quantize, VARIANT)(const struct tile *tile) {
    const unsigned form = form_of(tile);
    const int64_t whole = tile->formula->block_size & -WORDS;
    if (SIMD_SPECIALIZES == ALL_FORMS && form == (BY_POSITION | PLAIN))
        quantize_as(tile, BY_POSITION | PLAIN, whole);
    else if (SIMD_SPECIALIZES == ALL_FORMS && form == BY_POSITION)
        quantize_as(tile, BY_POSITION, whole);
    else
        quantize_as(tile, 0, !IS_NARROW && form == 0 ? whole : 0);
}
