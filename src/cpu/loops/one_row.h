// Included by sum.c: all of LayerNorm or RMSNorm for one ordinary row, such as a token's. It has
// the bits of the usual steps, and takes about as long as they would take to call each other.

INLINE double total_of(reg lanes) {
    real total;
    lanes = add_lanes_of(&lanes, 1, 1);
    memcpy(&total, &lanes, sizeof total);
    return total + 0;
}

INLINE void write_lanes(const struct one_row *row, bool centred, normkit_dtype type,
                        struct normalizer n, int64_t at, int count) {
    const vec x = load(row->x + at * ELEMENT, count), gain = vec_splat((real)n.gain);
    const vec weight = vec_load(type, row->weight + at * dtype_size(type), count);
    const vec y = centred ? vec_fma(vec_fma(x, gain, vec_splat((real)n.offset)), weight,
                                    vec_load(type, row->bias + at * dtype_size(type), count))
                          : vec_mul(vec_mul(x, gain), weight);
    vec_store(STORAGE, row->y + at * ELEMENT, y, count);
}

// `type` is the parameters'.
INLINE void write_row(struct one_row row, bool centred, normkit_dtype type, struct normalizer n) {
    int64_t at = 0;
    ROLLED_FOR (; at + VEC_LANES <= row.length; at += VEC_LANES)
        write_lanes(&row, centred, type, n, at, VEC_LANES);
    if (at < row.length)
        write_lanes(&row, centred, type, n, at, (int)row.length & (VEC_LANES - 1));
}

INLINE bool normalize_typed_row(struct one_row *row, bool centred) {
    struct tile tile;
    tile.columns = row->length;
    tile.x = (struct matrix){(char *)row->x, 0, 0};
    reg sums[SUM_FIELDS];
    sum_row((struct sum_job){&tile, centred ? 0 : PLAIN, POWERS, true, false}, 0, false, sums);

    const double values = (double)row->length, per_value = 1 / values;
    const struct moments m = {0, centred ? total_of(sums[SUM]) : 0, total_of(sums[SQUARES]), 0};
    const struct spread s = find_spread(m, per_value, SIMD_F64);
    row->mean = s.mean + s.mean_low;
    row->rstd = find_rstd(s, values, row->eps, SIMD_F64);
    const struct normalizer n =
        make_normalizer(s.mean, s.mean_low, s.m2 * per_value, row->rstd, SIMD_F64);
    if (!is_ordinary(row->mean, row->rstd, SIMD_F64) ||
        (centred && (n.centre != 0 || is_off_centre(m, values, per_value))))
        return false;
    if (IS_NARROW && row->narrow_parameters) // NOLINT(bugprone-branch-clone): the types differ
        write_row(*row, centred, STORAGE, n);
    else
        write_row(*row, centred, REAL_TYPE, n);
    return true;
}

static bool normalize_row(struct one_row *row) {
    return row->bias ? normalize_typed_row(row, true) : normalize_typed_row(row, false);
}
