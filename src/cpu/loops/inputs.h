// Included by lines.c: what prepares the tile loops' input in the arithmetic type.

INLINE real recover_normal(real y, real weight, real bias, real largest) {
    const real quotient = (y - bias) / weight;
    return RECOVERED_NORMAL(quotient, weight, largest);
}

// The tile's weight and bias are copies, and so aligned.
static void recover(const struct tile *tile, int64_t positions) {
    const real *weight = (const real *)tile->weight, *bias = (const real *)tile->bias;
    const real largest = (real)sqrt((double)positions);
    const int64_t columns = tile->columns;
    for (int64_t row = 0; row < tile->rows; row++) {
        real *x = (real *)(tile->x.data + row * tile->x.stride);
        if (tile->formula->form & BY_COLUMNS) {
            FOR_EACH_LINE (i, columns)
                x[i] = recover_normal(x[i], weight[row], bias[row], largest);
        } else {
            const int64_t own = sample_offset(tile, row) / (int64_t)sizeof(real);
            FOR_EACH_LINE (i, columns)
                x[i] = recover_normal(x[i], weight[own + i], bias[own + i], largest);
        }
    }
}

static void add_one(void *values, int64_t count) {
    FOR_EACH_LINE (i, count)
        ((real *)values)[i] += 1;
}

// Without a scale it multiplies nothing, since 0 times an infinite bias would be NaN.
INLINE real scaled(real value, const real *scale, int64_t i) {
    return scale ? SCALAR(fma)(value, scale[i], value) : value;
}

INLINE void modulate_sample(const struct modulation *job, int64_t at, const real *scale,
                            bool shifts) {
    const int64_t count = job->count;
    const real *weight = job->weight, *bias = job->bias;
    real *own_weight = (real *)job->tables[0] + at, *own_bias = (real *)job->tables[1] + at;
    FOR_EACH_LINE (i, count)
        own_weight[i] = scaled(weight[i], scale, i);
    if (bias && shifts) {
        FOR_EACH_LINE (i, count)
            own_bias[i] += scaled(bias[i], scale, i);
    } else if (bias) {
        FOR_EACH_LINE (i, count)
            own_bias[i] = scaled(bias[i], scale, i);
    }
}

static void modulate(const struct modulation *job, bool scales, bool shifts) {
    const real *all = scales ? job->scales : NULL;
    for (int64_t at = 0; at < job->samples * job->count; at += job->count)
        if (all)
            modulate_sample(job, at, all + at, shifts);
        else
            modulate_sample(job, at, NULL, shifts);
}

static void demodulate(const struct modulation *job, struct records sums) {
    const int64_t count = job->count;
    const real *weight = job->weight, *bias = job->bias;
    for (int64_t at = 0; at < job->samples * count; at += count) {
        const real *scale = (const real *)job->scales + at, *dy = (real *)job->tables[1] + at;
        real *product = (real *)job->tables[0] + at;
        FOR_EACH_LINE (i, count) {
            add_to(sums, 0, i, modulated_term(product[i], scale[i]));
            add_to(sums, 1, i, modulated_term(dy[i], scale[i]));
            product[i] = (real)modulated_dscale(product[i], dy[i], weight[i], bias[i]);
        }
    }
}

// ---- Copies ----

INLINE void copy_row(bool widens, normkit_dtype type, char *stored, int64_t stride, char *packed,
                     int64_t count) {
    FOR_EACH_LINE (i, count) {
        char *at = packed + i * (int64_t)sizeof(real);
        if (widens)
            element_store(REAL_TYPE, at, element_load(type, stored + i * stride));
        else
            element_store(type, stored + i * stride, element_load(REAL_TYPE, at));
    }
}

// Statistics pass between doubles and narrower types in most calls, and an absent vector is a
// repeated number. So those have loops with a constant stride, as have reversed and stepped input.
INLINE void copy_typed(bool widens, normkit_dtype type, struct block b, char *packed,
                       int64_t pitch) {
    for (int64_t row = 0; row < b.rows; row++, b.data += b.row_stride, packed += pitch)
        if (SIMD_F64 && type != REAL_TYPE && b.column_stride == dtype_size(type))
            copy_row(widens, type, b.data, dtype_size(type), packed, b.columns);
        else if (type == REAL_TYPE && b.column_stride == 0 && widens)
            copy_row(true, type, b.data, 0, packed, b.columns);
        else if (type == REAL_TYPE && b.column_stride == -dtype_size(type) && widens)
            copy_row(true, type, b.data, -dtype_size(type), packed, b.columns);
        else if (type == REAL_TYPE && b.column_stride == 2 * dtype_size(type) && widens)
            copy_row(true, type, b.data, 2 * dtype_size(type), packed, b.columns);
        else
            copy_row(widens, type, b.data, b.column_stride, packed, b.columns);
}

INLINE void copy_elements(bool widens, struct block b, char *packed, int64_t pitch) {
    if (b.type == NORMKIT_F32)
        copy_typed(widens, NORMKIT_F32, b, packed, pitch);
    else if (b.type == NORMKIT_BF16)
        copy_typed(widens, NORMKIT_BF16, b, packed, pitch);
    else if (b.type == NORMKIT_F16)
        copy_typed(widens, NORMKIT_F16, b, packed, pitch);
    else
        copy_typed(widens, NORMKIT_F64, b, packed, pitch);
}

static void widen(const struct block *block, char *packed, int64_t pitch) {
    copy_elements(true, *block, packed, pitch);
}

static void narrow(const struct block *block, char *packed, int64_t pitch) {
    copy_elements(false, *block, packed, pitch);
}
