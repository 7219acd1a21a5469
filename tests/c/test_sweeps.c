// Sweeps of shapes, data, types, layouts and options, each held to every promise.
#include "sweeps.h"

TEST(row_lengths_around_every_width) {
    static const int64_t widths[] = {4, 8, 16, 32, 48, 64, 128, 256, 512, 1024, 2048, 4096, 8192};
    for (int w = 0; w < COUNT(widths); w++)
        for (int64_t length = widths[w] - (w ? 1 : 4); length <= widths[w] + (w ? 1 : 2); length++)
            for (int t = 0; t < COUNT(types); t++) {
                const int64_t rows = length < 300 ? 19 : 3;
                verify((struct problem){LAYER, SHAPE(rows, length), .type = types[t]});
                verify((struct problem){RMS, SHAPE(rows, length), .type = types[t],
                                        .options = NO_BIAS});
                verify((struct problem){INSTANCE, SHAPE(1, rows, length), .type = types[t]});
            }
    print_worst_errors();
}

TEST(every_tail_length) {
    for (int64_t length = 33; length < 64; length++)
        for (int t = 0; t < COUNT(types); t++) {
            verify((struct problem){LAYER, SHAPE(length - 32, length), .type = types[t],
                                    .distribution = OFFSET});
            verify((struct problem){BATCH, SHAPE(length - 30, length), .type = types[t],
                                    .distribution = OFFSET});
        }
    print_worst_errors();
}

TEST(channel_counts_and_column_lengths) {
    static const int64_t channels[] = {1, 2, 3, 10, 16, 24, 33, 48, 64, 65, 513};
    static const int64_t lengths[] = {1, 2, 15, 17, 97, 513, 1030};
    for (int c = 0; c < COUNT(channels); c++)
        for (int l = 0; l < COUNT(lengths) - (channels[c] > 100); l++) {
            const normkit_dtype type = types[(c + l) % COUNT(types)];
            verify((struct problem){BATCH, SHAPE(lengths[l], channels[c]), .type = type});
            verify((struct problem){LAYER, SHAPE(2, lengths[l], channels[c]),
                                    .axes = NORMKIT_AXIS(1), .type = type});
        }
    print_worst_errors();
}

TEST(channels_per_group) {
    static const int64_t members[] = {1, 3, 10, 70, 600};
    for (int m = 0; m < COUNT(members); m++)
        for (int64_t groups = 1; groups <= 4; groups += 3)
            for (int64_t side = 1; side <= (members[m] < 100 ? 13 : 7); side += 6)
                for (enum layout layout = PACKED; layout <= CHANNELS_LAST;
                     layout += CHANNELS_LAST - PACKED)
                    verify((struct problem){
                        GROUP, SHAPE(2, groups * members[m], side, side), .groups = groups,
                        .type = types[(m + side) % COUNT(types)], .layout = layout});
    print_worst_errors();
}

// Each group of a sample is then a row, with parameters and totals of its own.
TEST(groups_of_small_planes_in_many_samples) {
    static const int64_t shapes[][4] = {// samples, groups, members and pixels
                                        {700, 3, 2, 1},  {150, 5, 4, 4}, {70, 32, 8, 1},
                                        {200, 1, 7, 9},  {5, 7, 40, 32}, {66, 2, 3, 33},
                                        {2, 300, 3, 25}, {3, 2, 256, 32}};
    for (int i = 0; i < COUNT(shapes); i++)
        for (int form = 0; form < 2; form++) {
            const int64_t *n = shapes[i];
            verify((struct problem){GROUP, SHAPE(n[0], n[1] * n[2], n[3]), .groups = n[1],
                                    .type = types[(i + form) % COUNT(types)],
                                    .layout = form && i % 2 ? PADDED : PACKED,
                                    .distribution = form ? MIXED_SCALES : RECTIFIED,
                                    .options = form ? ACCUMULATE | WITH_ADDEND : 0});
        }
    print_worst_errors();
}

TEST(a_middle_axis_with_a_short_one_inside) {
    for (int64_t inner = 2; inner <= 17; inner++)
        verify((struct problem){inner % 3 ? LAYER : RMS, SHAPE(45, inner < 8 ? 70 : 9, inner),
                                .axes = NORMKIT_AXIS(1), .type = types[inner % COUNT(types)],
                                .out_type = types[inner / 2 % 3]});
    print_worst_errors();
}

TEST(small_planes_in_many_samples) {
    static const int64_t planes[] = {2, 7, 16, 32, 33};
    for (int i = 0; i < COUNT(planes); i++)
        for (int mixed = 0; mixed < 2; mixed++)
            verify((struct problem){BATCH, SHAPE(2 * planes[i] + mixed, 600 / planes[i], planes[i]),
                                    .type = types[i % COUNT(types)],
                                    .out_type = types[(i + mixed) % COUNT(types)],
                                    .distribution = RECTIFIED, .options = RUNNING});
    print_worst_errors();
}

TEST(hard_distributions_on_every_walk) {
    for (enum distribution d = 0; d < DISTRIBUTIONS; d++)
        for (int w = 0; w < COUNT(walks); w++)
            for (int t = 0; t < 3; t++) {
                struct problem problem = walks[w];
                problem.distribution = d;
                problem.type = t == 0 ? NORMKIT_F32 : t == 1 ? NORMKIT_F64 : types[1 + w % 2];
                problem.eps = d >= TINY_VALUES || d == OUTLIER ? ZERO_EPS : 0;
                problem.options |= (w + t) % 3 == 0 ? NO_SAVED_STATISTICS : 0;
                problem.statistic_type = (w + t) % 3 == 1 ? NORMKIT_F64 : 0;
                verify_one_of_many(problem);
            }
    print_worst_errors();
}

TEST(constant_input_with_any_eps) {
    static const double eps[] = {5e-324, 1e-300, 1e-45, 1e-12, 1e60};
    for (int e = 0; e < COUNT(eps); e++)
        for (int t = 0; t < COUNT(types); t += 3) {
            verify((struct problem){LAYER, SHAPE(200, 77), .type = types[t],
                                    .distribution = CONSTANT, .eps = eps[e], .options = NO_DX});
            verify((struct problem){BATCH, SHAPE(77, 200), .type = types[t],
                                    .distribution = CONSTANT, .eps = eps[e], .options = NO_DX});
            // Here no neighbour is small enough to be measured again.
            verify((struct problem){LAYER, SHAPE(9, 1), .type = types[t], .eps = eps[e],
                                    .options = NO_DX});
        }
}

// Their rstd fits its type only while it is scaled.
TEST(subnormal_rows_without_eps) {
    for (int t = 0; t < COUNT(types); t++)
        verify((struct problem){t % 2 ? RMS : LAYER, SHAPE(5, 45), .type = types[t],
                                .distribution = SUBNORMAL, .eps = ZERO_EPS, .options = NO_BIAS});
}

// The normalized values are then tiny, and dweight must be accurate beside them.
TEST(a_deviation_far_below_both_the_mean_and_the_root_of_eps) {
    for (int w = 0; w < COUNT(walks); w++)
        for (int kind = 0; kind < 3; kind++) {
            struct problem p = walks[w];
            p.type = kind == 2 ? NORMKIT_F64 : NORMKIT_F32;
            p.options |= kind == 1 && p.norm >= INSTANCE ? INFERENCE : 0;
            p.options |= kind == 0 ? NO_SAVED_STATISTICS : 0;
            p.activation = kind == 2 && p.norm > RMS ? NORMKIT_SILU : NORMKIT_NO_ACTIVATION;
            p = complete(p);
            struct inputs in = make_inputs(&p);
            const double size = kind == 0 && w % 2 ? 0x1p-80 : 1; // so that squares underflow
            for (int64_t i = 0; i < in.elements; i++)
                in.x[i] = round_to(p.type, (0x1p-10 + in.x[i] * 0x1p-24) * size);
            for (int64_t i = 0; i < in.parameters; i++)
                in.running_mean[i] = 0x1p-10;
            struct solution solution = verify_inputs(&p, &in);
            free_solution(&solution);
            free_inputs(&in);
        }
    print_worst_errors();
}

TEST(gradients_whose_sums_overflow) {
    for (int w = 0; w < COUNT(walks); w++)
        for (int t = 0; t < COUNT(types); t += 3) {
            struct problem problem = walks[w];
            problem.type = types[t];
            problem.options |= HUGE_DY;
            verify(problem);
        }
    print_worst_errors();
}

TEST(each_option_on_every_walk) {
    for (unsigned option = NO_WEIGHT; option <= INFERENCE; option *= 2)
        for (int w = 0; w < COUNT(walks); w++) {
            struct problem problem = walks[w];
            problem.type = types[random_below(2)];
            problem.options |= option | (option == ACCUMULATE ? WITH_ADDEND : 0) |
                               (option == BIASED_RUNNING ? RUNNING : 0);
            if (option < RUNNING || problem.norm >= INSTANCE)
                verify(problem);
        }
    print_worst_errors();
}

TEST(many_samples_and_long_statistics) {
    verify((struct problem){LAYER, SHAPE(20000, 24)});
    verify((struct problem){RMS, SHAPE(200, 5000), .type = NORMKIT_BF16, .options = NO_BIAS});
    verify((struct problem){LAYER, SHAPE(600, 4100), .options = ACCUMULATE});
    verify((struct problem){LAYER, SHAPE(1, 1 << 20), .distribution = OFFSET});
    verify((struct problem){LAYER, SHAPE(1, 1 << 20), .type = NORMKIT_F64,
                            .distribution = TWO_VALUED});
    verify((struct problem){LAYER, SHAPE(5, 40, 50, 50), .axes = NORMKIT_AXIS(1),
                            .type = NORMKIT_F64});
    verify((struct problem){INSTANCE, SHAPE(300, 6, 8, 8), .options = RUNNING});
    verify((struct problem){GROUP, SHAPE(4, 64, 36, 36), .groups = 8, .layout = CHANNELS_LAST});
    verify((struct problem){BATCH, SHAPE(3, 3, 211, 211), .layout = CHANNELS_LAST,
                            .distribution = PIXELS, .options = RUNNING});
    verify((struct problem){BATCH, SHAPE(70, 2, 60, 60), .type = NORMKIT_F64,
                            .distribution = DRIFTING});
    print_worst_errors();
}

// Strides may choose the other walk, whose bits differ. These do not.
TEST(strided_input_has_the_bits_of_packed_input) {
    for (int w = 0; w < COUNT(walks); w++)
        for (int t = 0; t < 2; t++) {
            struct problem p = walks[w];
            p.type = types[t];
            p = complete(p);
            struct inputs in = make_inputs(&p);
            struct solution packed = solve(&p, &in, (struct setting){0});
            const bool trailing = p.norm <= RMS && p.rank == 2, last = p.layout == CHANNELS_LAST;
            for (enum layout layout = PADDED; layout < LAYOUTS; layout++) {
                if (last ? layout != CHANNELS_LAST_PADDED
                         : layout > (trailing ? TRANSPOSED : REVERSED))
                    continue;
                p.layout = p.out_layout = p.dy_layout = p.vector_layout = layout;
                struct solution strided = solve(&p, &in, (struct setting){.offset = AT_END});
                check_same(&p, &in, &strided, &packed, "when strided");
                free_solution(&strided);
            }
            free_solution(&packed);
            free_inputs(&in);
        }
}

#ifndef ON_GPU // where the size of the type decides the order of additions
TEST(half_results_are_the_f32_results_rounded_once) {
    for (int w = 0; w < COUNT(walks); w++)
        for (int t = 1; t <= 2; t++) {
            struct problem p = walks[w];
            p.type = types[t];
            p = complete(p);
            struct inputs in = make_inputs(&p);
            struct solution half = solve(&p, &in, (struct setting){0});
            p.type = p.out_type = p.residual_type = p.sum_type = NORMKIT_F32;
            struct solution single = solve(&p, &in, (struct setting){0});
            for (int64_t i = 0; i < in.elements; i++)
                for (enum result result = Y; result <= DX; result++)
                    single.results[result][i] = round_to(types[t], single.results[result][i]);
            check_same(&p, &in, &half, &single, "in 16 bits");
            free_solution(&half);
            free_solution(&single);
            free_inputs(&in);
        }
}
#endif

TEST(a_nan_or_infinity_spoils_only_its_own_statistic) {
    for (int w = 0; w < COUNT(walks); w++)
        for (int kind = 0; kind < 2; kind++) {
            const struct problem p = complete(walks[w]);
            struct inputs in = make_inputs(&p);
            struct solution clean = solve(&p, &in, (struct setting){0});
            const int64_t spoiled = random_below(in.elements);
            in.x[spoiled] = kind ? NAN : INFINITY;
            struct solution dirty = solve(&p, &in, (struct setting){.threads = 7});
            CHECK(isnan(dirty.results[Y][spoiled]));
            for (int64_t i = 0; i < in.elements; i++)
                if (in.statistic_of[i] != in.statistic_of[spoiled])
                    CHECK(dirty.results[Y][i] == clean.results[Y][i] &&
                          dirty.results[DX][i] == clean.results[DX][i]);
            free_solution(&clean);
            free_solution(&dirty);
            free_inputs(&in);
        }
}

TEST(random_problems) {
    for (int i = 0; i < 600; i++)
        verify_one_of_many(random_problem());
    print_worst_errors();
}
