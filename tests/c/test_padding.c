// Masks and lengths.
#include "sweeps.h"

TEST(each_padding_on_every_walk) {
    for (int w = 0; w < COUNT(walks); w++)
        for (int i = 0; i < 2 * PADDINGS; i++) {
            struct problem p = walks[w];
            p = i < PADDINGS  ? p
                : (w + i) % 2 ? with_fusion(p, (w + i) / 2 % fusion_count(&p))
                              : with_formula(p, (w + i) / 2 % formula_count(&p));
            p = with_padding(p, i % PADDINGS);
            p.type = types[(w + i + i / 4) % COUNT(types)];
            p.distribution = (w + i / 2) % 2 && !(p.fusions & FROM_OUTPUT) ? OFFSET : NORMAL;
            p.options |= p.norm < INSTANCE ? 0 : (w + i) % 5 ? RUNNING : INFERENCE;
            p.options |= (w + i) % 3 == 0 ? NO_SAVED_STATISTICS : 0;
            p.fusions |= p.norm == BATCH && i % 3 == 1 && p.options & RUNNING ? IN_PARTS : 0;
            verify_one_of_many(p);
        }
    print_worst_errors();
}

TEST(padding_on_hard_distributions) {
    for (enum distribution d = DRIFTING; d < DISTRIBUTIONS; d++)
        for (int w = (int)d % 3; w < COUNT(walks); w += 3) {
            struct problem p = with_padding(walks[w], (int)random_below(PADDINGS));
            p.distribution = d;
            p.type = random_below(3) ? NORMKIT_F32 : NORMKIT_F64;
            p.eps = d >= TINY_VALUES && d % 2 ? ZERO_EPS : 0;
            p.options |= d == SUBNORMAL ? NO_DWEIGHT : 0;
            verify_one_of_many(p);
        }
    print_worst_errors();
}

TEST(padding_of_a_batch_with_several_parts) {
    verify((struct problem){BATCH, SHAPE(7, 3, 9000), .fusions = LENGTHS, .options = RUNNING,
                            .distribution = OFFSET});
    verify((struct problem){BATCH, SHAPE(5, 400, 40), .axes = 4, .fusions = LENGTHS,
                            .options = RUNNING, .type = NORMKIT_BF16});
    verify((struct problem){BATCH, SHAPE(4, 2, 30, 5, 3), .fusions = LENGTHS | IN_PARTS,
                            .length_axis = 3, .options = RUNNING});
    verify((struct problem){GROUP, SHAPE(2, 16, 3000), .groups = 2, .fusions = LENGTHS | SCALE,
                            .options = ACCUMULATE});
    print_worst_errors();
}

// Its neighbours' masks lie where its last vector reads on.
TEST(a_channel_of_padding_has_no_gradient_even_with_a_nan_weight) {
    const struct problem p = complete((struct problem){INSTANCE, SHAPE(1, 4, 5), .fusions = MASK,
                                                       .mask_axes = 6, .activation = NORMKIT_SILU});
    struct inputs in = make_inputs(&p);
    for (int64_t i = 0; i < in.elements; i++)
        in.valid[i] = in.parameter_of[i] != 1;
    in.weight[1] = NAN;
    struct solution solution = solve(&p, &in, (struct setting){0});
    CHECK(solution.results[DWEIGHT][1] == 0 && solution.results[DBIAS][1] == 0);
    for (int64_t i = 5; i < 10; i++)
        CHECK(solution.results[Y][i] == 0 && solution.results[DX][i] == 0);
    free_solution(&solution);
    free_inputs(&in);
}

#ifndef ON_GPU // whose tiles cannot follow lengths that lie on the device

static void check_alone(const struct problem *p, const struct inputs *in,
                        const struct solution *batch, int64_t sample) {
    struct problem alone = *p;
    alone.fusions &= ~(unsigned)LENGTHS;
    alone.shape[0] = 1;
    alone.shape[p->length_axis] = (int64_t)in->lengths[sample];
    struct inputs own = make_inputs(&alone);
    double *y = allocate(own.elements, sizeof(double)),
           *dx = allocate(own.elements, sizeof(double));
    memcpy(own.weight, in->weight, (size_t)in->parameters * sizeof(double));
    memcpy(own.bias, in->bias, (size_t)in->parameters * sizeof(double));
    for (int64_t i = sample * in->elements / p->shape[0], packed = 0; packed < own.elements; i++) {
        own.x[packed] = in->x[i];
        own.dy[packed] = in->dy[i];
        y[packed] = batch->results[Y][i];
        dx[packed] = batch->results[DX][i];
        packed += in->valid[i] != 0;
    }
    struct solution solution = solve(&alone, &own, (struct setting){0});
    struct solution part = {{[Y] = y, [DX] = dx}};
    check_same(&alone, &own, &part, &solution, "with lengths");
    free_solution(&solution);
    free_solution(&part);
    free_inputs(&own);
}

#if WITH_64_BIT_POINTERS
static size_t workspace_for(int64_t channels, int64_t groups, int64_t length, bool has_lengths) {
    // x may reach over all that lies above it, so the lengths lie below.
    static int32_t memory[] = {1, 0, 0};
    const int32_t *lengths = memory, *data = memory + 1;
    size_t needed = 0;
    normkit_forward_args args = normkit_make_forward_args(0);
    args.groups = groups;
    const normkit_tensor x = NORMKIT_TENSOR(NORMKIT_F32, data, 1, channels, length);
    args.x = args.y = x;
    args.lengths = has_lengths ? NORMKIT_TENSOR(NORMKIT_I32, lengths, 1) : args.lengths;
    const normkit_context context = {.size = sizeof context, .workspace_query = &needed};
    CHECK(normkit_group_norm(&context, &args) == NORMKIT_OK);
    return needed;
}

TEST(with_lengths_there_is_room_for_a_sample_of_any_length) {
    for (int64_t channels = 1; channels <= 1 << 16; channels *= 4)
        for (int64_t groups = 1; groups <= channels; groups *= 4) {
            const size_t room = workspace_for(channels, groups, 1 << 22, true);
            for (int64_t length = 1; length <= 1 << 22; length += 1 + length / 3)
                CHECK(workspace_for(channels, groups, length, false) <= room);
        }
}
#endif

TEST(with_lengths_a_sample_has_the_bits_that_it_has_alone) {
    static const struct problem problems[] = {
        {GROUP, SHAPE(12, 8, 40), .groups = 2},
        {GROUP, SHAPE(8, 24, 300), .groups = 4, .layout = CHANNELS_LAST,
         .activation = NORMKIT_GELU},
        {GROUP, SHAPE(6, 4, 9, 11), .groups = 1, .length_axis = 2, .type = NORMKIT_BF16},
        {INSTANCE, SHAPE(4, 2, 40000), .distribution = OFFSET},
        {INSTANCE, SHAPE(6, 3, 7, 30), .layout = CHANNELS_LAST, .type = NORMKIT_F64},
    };
    for (int i = 0; i < COUNT(problems); i++) {
        struct problem p = problems[i];
        p.fusions = LENGTHS;
        p = complete(p);
        struct inputs in = make_inputs(&p);
        struct solution batch = solve(&p, &in, (struct setting){.threads = 3});
        for (int64_t sample = 0; sample < p.shape[0]; sample++)
            check_alone(&p, &in, &batch, sample);
        free_solution(&batch);
        free_inputs(&in);
    }
}

#endif
