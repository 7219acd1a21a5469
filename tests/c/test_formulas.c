// Gates, shortcuts, groups of features and L2 norms.
#include "reference.h"
#include "sweeps.h"

TEST(each_formula_on_every_walk) {
    for (int w = 0; w < COUNT(walks); w++)
        for (int f = 0; f < formula_count(&walks[w]); f++) {
            struct problem p = with_formula(walks[w], f);
            p.type = types[(w + f) % COUNT(types)];
            p.distribution = (w + f / 2) % 2 ? OFFSET : NORMAL;
            p.options |= (w + f) % 5 == 0 ? NO_SAVED_STATISTICS : 0;
            p.options |= (w + f) % 7 == 0 ? NO_DX : 0;
            verify_one_of_many(p);
        }
    print_worst_errors();
}

TEST(formulas_on_hard_distributions) {
    for (enum distribution d = CONSTANT; d < DISTRIBUTIONS; d++)
        for (int w = (int)d % 2; w < COUNT(walks); w += 2) {
            struct problem p = with_formula(walks[w], (int)random_below(formula_count(&walks[w])));
            p.distribution = d;
            p.type = random_below(3) ? NORMKIT_F32 : NORMKIT_F64;
            p.eps = d >= TINY_VALUES && d % 2 ? ZERO_EPS : 0;
            p.options |= d == SUBNORMAL ? NO_DWEIGHT : 0; // as the normalized values are then too
            p.fusions &= d == SUBNORMAL ? ~(unsigned)SCALE : ~0U;
            verify_one_of_many(p);
        }
    print_worst_errors();
}

TEST(groups_of_features_in_many_rows_and_in_long_ones) {
    verify((struct problem){RMS, SHAPE(300, 6, 16), .axes = 6, .group_size = 16,
                            .type = NORMKIT_BF16});
    verify(
        (struct problem){LAYER, SHAPE(140, 3, 10), .axes = 6, .group_size = 5, .layout = PADDED});
    verify((struct problem){LAYER, SHAPE(3, 4, 7), .group_size = 1});
    verify((struct problem){RMS, SHAPE(3, 4, 7), .axes = 6, .group_size = 28});
    verify((struct problem){RMS, SHAPE(4, 2 * 17000), .group_size = 17000, .fusions = SCALE});
    verify((struct problem){RMS, SHAPE(0, 8), .group_size = 4, .fusions = GATE});
    verify((struct problem){LAYER, SHAPE(3, 0), .group_size = 4});
    print_worst_errors();
}

// Tiny extents are equal by chance, and so can make one kind of call look like another.
TEST(all_tiny_groups) {
    for (int64_t channels = 1; channels <= 8; channels++)
        for (int64_t groups = 1; groups <= channels; groups++)
            for (int64_t pixels = 1; pixels <= 4 && channels % groups == 0; pixels++) {
                verify_one_of_many(
                    (struct problem){GROUP, SHAPE(3, channels, pixels), .groups = groups});
                verify_one_of_many((struct problem){LAYER, SHAPE(3, channels * pixels),
                                                    .group_size = channels / groups * pixels});
            }
}

// Where it is the floor that divides, the gradient has no term for the length.
TEST(l2_norms_above_and_below_their_floor) {
    static const double floors[] = {1e-30, 1e-12, 7, 1e12};
    for (int i = 0; i < 4 * COUNT(floors); i++)
        verify((struct problem){RMS, SHAPE(40, 50), .eps = floors[i / 4], .fusions = L2,
                                .type = i % 2 ? NORMKIT_F64 : NORMKIT_F32,
                                .distribution = MIXED_SCALES,
                                .options = NO_BIAS | (i / 2 % 2 ? NO_SAVED_STATISTICS : 0)});
    for (int i = 0; i < 2 * COUNT(floors); i++)
        verify((struct problem){RMS, SHAPE(40, 50), .eps = floors[i / 2],
                                .fusions = L2 | FROM_OUTPUT, .options = NO_BIAS,
                                .type = i % 2 ? NORMKIT_F64 : NORMKIT_F32});
    const struct problem p =
        complete((struct problem){RMS, SHAPE(2, 9), .fusions = L2, .options = NO_BIAS});
    struct inputs in = make_inputs(&p);
    memset(in.x, 0, 9 * sizeof(double));
    struct solution solution = verify_inputs(&p, &in);
    CHECK(solution.results[Y][0] == 0 && solution.results[RSTD_OUT][0] == 1e5);
    free_solution(&solution);
    free_inputs(&in);
    print_worst_errors();
}

TEST(smooth_activations_over_their_whole_range) {
    for (int i = 0; i < 6; i++) {
        const struct problem p = complete(
            (struct problem){BATCH, SHAPE(1, 1, 4000), .type = i % 2 ? NORMKIT_F64 : NORMKIT_F32,
                             .eps = ZERO_EPS, .options = INFERENCE | NO_WEIGHT | NO_BIAS,
                             .fusions = SHORTCUT, .activation = NORMKIT_SILU + i / 2});
        struct inputs in = make_inputs(&p);
        in.running_mean[0] = 0;
        in.running_var[0] = 1;
        for (int64_t e = 0; e < in.elements; e++) {
            in.x[e] = ldexp(in.x[e], e % 10 ? (int)(e % 10) - 3 : (int)random_below(200) - 100);
            in.side[e] = 0;
        }
        struct solution solution = verify_inputs(&p, &in);
        struct reference ref = compute_reference(&p, &in, NULL);
        for (int64_t e = 0; can_judge(p.type) && e < in.elements; e++) {
            // Far out on the negative side, an error in proportion to z would hide a wrong tail.
            const wide u = spacing_at(p.type, 1) / 2, size = p.activation == NORMKIT_SIGMOID ? 1
                                                             : in.x[e] < 0 ? fmin(-in.x[e], 1)
                                                                           : in.x[e];
            CHECK(fabsl(solution.results[Y][e] - ref.results[Y][e]) <= 6 * u * size);
            CHECK(fabsl(solution.results[DX][e] - ref.results[DX][e]) <= 8 * u * fabs(in.dy[e]));
        }
        free_solution(&solution);
        free_reference(&ref);
        free_inputs(&in);
    }
}

TEST(backward_of_a_row_finds_the_side_that_forward_took) {
    for (int i = 0; i < 8; i++) {
        const struct problem p = complete((struct problem){
            LAYER, SHAPE(1, i / 4 ? 20000 : 90), .type = i % 2 ? NORMKIT_F64 : NORMKIT_F32,
            .distribution = OFFSET, .options = i / 2 % 2 ? NO_SAVED_STATISTICS : 0,
            .activation = NORMKIT_RELU});
        struct inputs in = make_inputs(&p);
        struct reference ref = compute_reference(&p, &in, NULL);
        for (int64_t e = 0; e < in.elements; e++)
            in.bias[e] = round_to(p.type, (double)(-ref.normal[e] * ref.weight[e]));
        struct solution solution = verify_inputs(&p, &in);
        free_solution(&solution);
        free_reference(&ref);
        free_inputs(&in);
    }
}
