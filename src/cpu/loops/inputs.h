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
            const int64_t own = parameter_offset(tile, row) / (int64_t)sizeof(real);
            FOR_EACH_LINE (i, columns)
                x[i] = recover_normal(x[i], weight[own + i], bias[own + i], largest);
        }
    }
}

static void add_one(void *values, int64_t count) {
    FOR_EACH_LINE (i, count)
        ((real *)values)[i] += 1;
}

// It may write up to WORDS bytes too many.
static void draw(char *kept, struct range elements, uint64_t seed, double dropout) {
    const uint32_t threshold = dropout_threshold(dropout);
    for (int64_t element = elements.first, count = 0; element < end_of(elements);
         element += count, kept += count) {
        const uint64_t key = dropout_key(seed, element);
        const uint32_t first = (uint32_t)(element % ELEMENTS_PER_KEY);
        count = least(ELEMENTS_PER_KEY - first, end_of(elements) - element);
        for (uint32_t done = 0; done < count; done += WORDS) {
            int32_t words[WORDS];
            FOR_EACH_WORD (i)
                words[i] = -is_kept(key, first + done + (uint32_t)i, threshold);
            store_low_bytes(kept + done, words);
        }
    }
}

// ---- Modulation ----

INLINE char *row_of(struct matrix matrix, int64_t row) { return matrix.data + row * matrix.stride; }
INLINE real get(const char *row, int64_t i) {
    return element_load(REAL_TYPE, row + i * (int64_t)sizeof(real));
}
INLINE void put(char *row, int64_t i, real value) {
    element_store(REAL_TYPE, row + i * (int64_t)sizeof(real), value);
}

// Without a scale it multiplies nothing, since 0 times an infinite bias would be NaN.
INLINE void modulate_as(const struct modulation *job, int which, bool scales, bool shifts) {
    const real *values = which == 0 ? job->weight : job->bias;
    const int64_t count = job->count;
    for (int64_t sample = 0; sample < job->samples; sample++) {
        const char *scale = scales ? row_of(job->scales, sample) : NULL;
        const char *shift = shifts ? row_of(job->shifts, sample) : NULL;
        char *own = row_of(job->to[which], sample);
        FOR_EACH_LINE (i, count) {
            const real value =
                scales ? SCALAR(exact_fma)(values[i], get(scale, i), values[i]) : values[i];
            put(own, i, shifts ? value + get(shift, i) : value);
        }
    }
}

static void modulate(const struct modulation *job) {
    for (int which = 0; which < (job->bias ? 2 : 1); which++) {
        const bool scales = job->scales.data, shifts = which == 1 && job->shifts.data;
        if (scales && shifts)
            modulate_as(job, 1, true, true);
        else if (scales)
            modulate_as(job, which, true, false);
        else if (shifts)
            modulate_as(job, 1, false, true);
        else
            modulate_as(job, which, false, false);
    }
}

// The formulas are those of math/totals.h, in the arithmetic type.
static void demodulate(const struct modulation *job, const struct row_totals *totals) {
    const int64_t count = job->count;
    const real *weight = job->weight, *bias = job->bias;
    real *dweight = totals->pending[0], *dbias = totals->pending[1];
    for (int64_t sample = 0, due = next_carry(totals, 0); sample < job->samples; sample++) {
        const char *scale = row_of(job->scales, sample);
        const char *products = row_of(job->from[0], sample), *dys = row_of(job->from[1], sample);
        char *dscale = row_of(job->to[0], sample), *dshift = row_of(job->to[1], sample);
        FOR_EACH_LINE (i, count) {
            const real product = get(products, i), dy = get(dys, i), own = get(scale, i);
            dweight[i] += SCALAR(exact_fma)(product, own, product);
            dbias[i] += SCALAR(exact_fma)(dy, own, dy);
            put(dscale, i, SCALAR(exact_fma)(weight[i], product, bias[i] * dy));
            put(dshift, i, dy);
        }
        if (sample + 1 == due) {
            carry_totals(totals, TOTALS, due);
            due = next_carry(totals, due);
        }
    }
}
