// Included by lines.c. Where parameters vary by line, a line's factors and parameters combine into
// fewer numbers, and save each element one operation in forward and two in backward:
//
//     y  = (x - centre) * weight + bias
//     dx = dy * weight + level + (x - centre) * slope
//
// A folded line gets a gain and rstd of 1 and an offset of -0, and so has the same result in the
// loop for extreme lines.

// Whether a product of `factor` has all its digits, and leaves room for the data. The answers are
// combined with & and |, since a branch would keep the loops from being vectorized.
INLINE int is_safe(real product, real factor) {
    const real size = SCALAR(fabs)(product);
    return (size <= (real)(SIMD_F64 ? 0x1p900 : 0x1p80)) &
           ((size >= (real)(SIMD_F64 ? DBL_MIN : FLT_MIN)) | (factor == 0));
}

// Sets a factor if the line folds. It works on the bits, because gcc would make a choice between
// two reals into a masked store, which is many times slower on AMD.
INLINE void set_if(bool folds, struct factors f, enum factor which, int64_t i, real value) {
    real_bits before, after;
    memcpy(&before, reals(f, which) + i, sizeof before);
    memcpy(&after, &value, sizeof after);
    after = before ^ ((before ^ after) & -(real_bits)folds);
    memcpy(reals(f, which) + i, &after, sizeof after);
}

INLINE void finish_folding(struct factors f, int64_t i, bool folds, real weight) {
    set_if(folds, f, WEIGHT, i, weight);
    set_if(folds, f, GAIN, i, 1);
    set_if(folds, f, OFFSET, i, -(real)0);
}

// A line whose gain is NaN has NaN for its results either way, and need not slow its neighbours.
static bool fold_forward(struct factors f, int64_t count) {
    int unfolded = 0;
    FOR_EACH_LINE (i, count) {
        const real weight = reals(f, WEIGHT)[i], bias = reals(f, BIAS)[i], gain = reals(f, GAIN)[i];
        const real new_weight = SCALAR(exact_fma)(weight, gain, weight * reals(f, GAIN_LOW)[i]);
        const real new_bias = SCALAR(exact_fma)(reals(f, OFFSET)[i], weight, bias);
        const bool folds = (is_safe(new_weight, weight) & is_safe(new_bias, 0)) | (gain != gain);
        set_if(folds, f, BIAS, i, new_bias);
        finish_folding(f, i, folds, new_weight);
        unfolded |= !folds;
    }
    return !unfolded;
}

INLINE bool fold_backward(struct factors f, int64_t count, bool extreme) {
    int unfolded = 0;
    FOR_EACH_LINE (i, count) {
        const real weight = reals(f, WEIGHT)[i], gain = reals(f, GAIN)[i], rstd = reals(f, RSTD)[i];
        const real level = reals(f, LEVEL)[i], slope = reals(f, SLOPE)[i];
        const real new_weight = weight * rstd, size = SCALAR(fabs)(new_weight);
        const real new_level = SCALAR(exact_fma)(reals(f, OFFSET)[i], slope, level) * rstd;
        const real new_slope = slope * rstd * gain;
        // Where nothing is added to dy's term, as in inference, it needs no room.
        const bool alone = (slope == 0) & (level == 0) & (size > 1) & (size < INFINITY);
        bool folds = (is_safe(new_weight, weight) | alone) & is_safe(slope * rstd, slope) &
                     is_safe(new_slope, slope) & is_safe(new_level, 0);
        folds &= !extreme || reals(f, BOOST)[i] == 1;
        folds |= gain != gain;
        set_if(folds, f, SLOPE, i, new_slope);
        set_if(folds, f, LEVEL, i, new_level);
        set_if(folds, f, RSTD, i, 1);
        finish_folding(f, i, folds, new_weight);
        unfolded |= !folds;
    }
    return !unfolded;
}

static bool fold(struct factors f, int64_t count, bool backward) {
    if (!backward)
        return fold_forward(f, count);
    if (!f.extreme)
        return fold_backward(f, count, false);
    bool all = true;
    for (int64_t i = 0; i < count; i++, f.data += sizeof(real))
        all &= fold_backward(f, 1, true);
    return all;
}
