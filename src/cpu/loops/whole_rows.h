// Included by lines.c: all steps of LayerNorm or RMSNorm for whole rows, a batch at a time.
// The results have the bits of the usual steps, which take over at a batch with an extreme line.

INLINE void move_matrix(struct matrix *matrix, const struct matrix *from, int64_t row) {
    matrix->data = from->data + row * from->stride;
}

// A batch's sums with their low parts, and what forward makes of them.
struct batch {
    _Alignas(CACHE_LINE) double sums[2 * SUM_FIELDS][LARGEST_BATCH];
    int64_t outcomes[LARGEST_BATCH];
    real factors[OFFSET + 1][LARGEST_BATCH];
    double *mean, *rstd;
};

INLINE struct records sums_of(struct batch *batch) {
    return (struct records){batch->sums[SUM_FIELDS], LARGEST_BATCH};
}

INLINE struct factors factors_of(struct batch *batch) {
    return (struct factors){(char *)batch->factors, sizeof batch->factors[0], false};
}

enum outcome { SETTLED = 0, OFF_CENTRE = 1, OUT_OF_RANGE = 2, HAS_CENTRE = 4 };

// What is the same for all rows.
struct row_constants {
    double values, per_value, eps;
};

// Does the work of settle and set_factors. Returns the OR of the rows' outcomes.
INLINE int64_t settle_lines(struct batch *batch, struct range lines, struct row_constants c,
                            bool centred, bool about_zero) {
    double *means = batch->mean, *rstds = batch->rstd;
    int64_t all = SETTLED;
    FOR_EACH_LINE (j, lines.count) {
        const int64_t i = lines.first + j;
        const struct records sums = sums_of(batch);
        const struct moments m = {about_zero ? 0 : field(sums, SUMMED_ABOUT)[i],
                                  centred ? field(sums, SUM)[i] : 0, field(sums, SQUARES)[i],
                                  SIMD_F64 ? field(sums, LOW_PART(SQUARES))[i] : 0};
        const struct spread s = find_spread(m, c.per_value, SIMD_F64);
        const double rstd = find_rstd(s, c.values, c.eps, SIMD_F64);
        const struct normalizer n =
            make_normalizer(s.mean, s.mean_low, s.m2 * c.per_value, rstd, SIMD_F64);
        put_normalizer(factors_of(batch), i, n);
        means[i] = s.mean + s.mean_low;
        rstds[i] = rstd;
        int64_t outcome = is_ordinary(s.mean + s.mean_low, rstd, SIMD_F64) ? SETTLED : OUT_OF_RANGE;
        if (centred && about_zero) {
            outcome = n.centre != 0 ? outcome | HAS_CENTRE : outcome;
            outcome = is_off_centre(m, c.values, c.per_value) ? OFF_CENTRE : outcome;
            batch->outcomes[i] = outcome;
        }
        all |= outcome;
    }
    return all;
}

// The compiler's loop takes whole registers of lines, and the rest one by one. Told of four at a
// time, it gives a batch of a few long rows a vector's roots and divisions too.
INLINE int64_t settle_batch(struct batch *batch, int64_t count, struct row_constants c,
                            bool centred) {
    int64_t outcome = SETTLED, done = 0;
    for (; count < REG_LANES && done + 4 <= count; done += 4)
        outcome |= settle_lines(batch, (struct range){done, 4}, c, centred, true);
    return outcome | settle_lines(batch, (struct range){done, count - done}, c, centred, true);
}

// Sums some rows again, about better centres, and settles them.
static int64_t settle_again(const struct tile *tile, const struct whole_rows *job,
                            struct batch *batch, struct range all, struct row_constants c) {
    real centres[LARGEST_BATCH];
    memset(centres + all.first, 0, (size_t)all.count * sizeof(real));
    struct range lines = all;
    struct tile again = *tile;
    for (int repeat = 0;; repeat++) {
        const struct range moved = recentre(records_from(sums_of(batch), lines.first),
                                            centres + lines.first, lines.count, c.values);
        if (moved.count == 0 || repeat == MOST_REPEATS)
            return settle_lines(batch, all, c, true, false);
        lines = (struct range){lines.first + moved.first, moved.count};
        again.rows = lines.count;
        again.factors.data = (char *)(centres + lines.first);
        move_matrix(&again.x, &tile->x, lines.first);
        job->loops->measure(&again, DEVIATIONS, records_from(sums_of(batch), lines.first), true);
    }
}

// Off-centre rows that lie close go together. Those between them come out the same.
static NOINLINE int64_t settle_off_centre(const struct tile *tile, const struct whole_rows *job,
                                          struct batch *batch, struct row_constants c) {
    enum { WIDEST_GAP = 8 };
    int64_t outcome = HAS_CENTRE;
    for (int64_t first = 0; first < tile->rows; first++) {
        if (batch->outcomes[first] != OFF_CENTRE)
            continue;
        int64_t last = first;
        for (int64_t row = first + 1; row < least(last + WIDEST_GAP, tile->rows); row++)
            last = batch->outcomes[row] == OFF_CENTRE ? row : last;
        outcome |= settle_again(tile, job, batch, (struct range){first, last + 1 - first}, c);
        first = last;
    }
    return outcome;
}

// The loop that writes one batch and sums the next streams only whole cache lines.
INLINE bool may_pipeline(const struct tile *tile, const struct whole_rows *job) {
    enum { LINE_OF_HALVES = CACHE_LINE / 2 };
    const bool is_ragged =
        ((uintptr_t)tile->out.data | (uintptr_t)tile->out.stride) % CACHE_LINE != 0 ||
        tile->columns % LINE_OF_HALVES != 0;
    return job->pipelines && job->loops->usual_rows->write_and_sum &&
           tile->rows >= 2 * job->batch && !(tile->stream && is_ragged);
}

static int64_t normalize_rows(const struct tile *tile, const struct whole_rows *job) {
    const struct row_constants c = {(double)tile->columns, 1 / (double)tile->columns, job->eps};
    struct batch batch;
    struct tile own = *tile;
    own.factors = factors_of(&batch);
    const bool pipelines = may_pipeline(tile, job);
    struct tile pipelined = own;
    if (pipelines)
        job->loops->usual_rows->arrange_parameters(&pipelined, job->room);
    bool is_summed = false;
    for (int64_t row = 0; row < tile->rows; row += own.rows) {
        const struct range lines = {0, least(job->batch, tile->rows - row)};
        own.rows = lines.count;
        move_matrix(&own.x, &tile->x, row);
        move_matrix(&own.out, &tile->out, row);
        if (tile->parameter_offsets)
            own.parameter_offsets = tile->parameter_offsets + row;
        batch.mean = job->mean + row;
        batch.rstd = job->rstd + row;
        if (!is_summed)
            job->loops->measure(&own, POWERS, sums_of(&batch), true);
        int64_t outcome = job->centred ? settle_batch(&batch, lines.count, c, true)
                                       : settle_batch(&batch, lines.count, c, false);
        if (outcome & OFF_CENTRE)
            outcome |= settle_off_centre(&own, job, &batch, c);
        if (outcome & OUT_OF_RANGE)
            return row;
        is_summed = pipelines && outcome == SETTLED && row + 2 * own.rows <= tile->rows;
        if (is_summed) {
            pipelined.rows = own.rows;
            pipelined.x.data = own.x.data;
            pipelined.out.data = own.out.data;
            job->loops->usual_rows->write_and_sum(&pipelined, sums_of(&batch));
        } else if (job->quantizes) {
            move_matrix(&own.scales, &tile->scales, row);
            job->loops->quantize(&own);
        } else {
            job->loops->normalize(&own);
        }
    }
    return tile->rows;
}

// The tile has its factors up to RSTD.
static int64_t differentiate_rows(const struct tile *tile, const struct whole_rows *job,
                                  const struct row_totals *totals) {
    const double per_value = 1 / (double)tile->columns;
    struct batch batch;
    struct tile own = *tile;
    struct row_totals own_totals = *totals;
    for (int64_t row = 0; row < tile->rows; row += own.rows) {
        own.rows = least(job->batch, tile->rows - row);
        own.factors.data = tile->factors.data + row * (int64_t)sizeof(real);
        move_matrix(&own.x, &tile->x, row);
        move_matrix(&own.dy, &tile->dy, row);
        move_matrix(&own.out, &tile->out, row);
        if (tile->addend.data)
            move_matrix(&own.addend, &tile->addend, row);
        if (tile->parameter_offsets)
            own.parameter_offsets = tile->parameter_offsets + row;
        own_totals.lines_before = totals->lines_before + row;
        job->loops->project(&own, PROJECTIONS, sums_of(&batch), true);
        if (!set_slopes(own.factors, sums_of(&batch), own.rows, per_value, job->centred,
                        job->keeps_offset))
            return row;
        job->loops->differentiate(&own, &own_totals);
    }
    return tile->rows;
}
