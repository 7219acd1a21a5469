// Fusions, and BatchNorm across processes, each held to every promise.
#include <stdlib.h>

#include "reference.h"
#include "sweeps.h"

TEST(each_fusion_on_every_walk) {
    for (int w = 0; w < COUNT(walks); w++)
        for (int f = 0; f < fusion_count(&walks[w]); f++) {
            struct problem p = with_fusion(walks[w], f);
            p.type = p.residual_type ? types[1 + w % 2] : types[(w + f) % COUNT(types)];
            p.distribution = (w + f / 2) % 2 ? OFFSET : NORMAL;
            verify(p);
        }
    print_worst_errors();
}

// Only such rows let the sum be streamed. An extreme one must then read it back.
TEST(sums_in_rows_of_whole_cache_lines) {
    for (int t = 0; t < COUNT(types); t++)
        verify((struct problem){t % 2 ? RMS : LAYER, SHAPE(21, 96), .type = types[t],
                                .distribution = t == 0 ? MIXED_SCALES : OFFSET,
                                .fusions = RESIDUAL});
}

TEST(fusions_on_hard_distributions) {
    for (enum distribution d = CONSTANT; d < DISTRIBUTIONS; d++)
        for (int w = (int)d % 2; w < COUNT(walks); w += 2) {
            struct problem p = with_fusion(walks[w], (int)random_below(COUNT(layer_fusions)));
            p.distribution = d;
            p.type = p.residual_type ? NORMKIT_BF16 : random_below(3) ? NORMKIT_F32 : NORMKIT_F64;
            p.eps = d >= TINY_VALUES || d == OUTLIER ? ZERO_EPS : 0;
            verify_one_of_many(p);
        }
    print_worst_errors();
}

TEST(modulation_of_few_and_many_tokens) {
    static const int64_t shapes[][3] = {{40, 1, 64},  {200, 1, 200}, {160, 3, 72},
                                        {33, 32, 33}, {9, 33, 70},   {3, 2, 9000},
                                        {3, 7, 40},   {2, 150, 264}, {2, 3, 17000}};
    for (int s = 0; s < COUNT(shapes); s++)
        for (int t = 0; t < 2; t++)
            verify((struct problem){
                t ? LAYER : RMS, SHAPE(shapes[s][0], shapes[s][1], shapes[s][2]), .type = types[t],
                .fusions = MODULATION, .options = t ? NO_WEIGHT | NO_BIAS | NO_DWEIGHT : ACCUMULATE,
                .vector_layout = s % 2 ? PADDED : PACKED});
    // An extreme line makes the loop for whole rows hand its tile back halfway.
    for (int64_t tokens = 1; tokens <= 3; tokens += 2) {
        verify((struct problem){LAYER, SHAPE(50, tokens, 300), .fusions = MODULATION,
                                .distribution = MIXED_SCALES, .options = IN_PLACE});
        verify((struct problem){RMS, SHAPE(70, tokens, 40), .fusions = MODULATION,
                                .options = HUGE_DY});
        verify((struct problem){LAYER, SHAPE(70, tokens, 40),
                                .fusions = MODULATION | FROM_OUTPUT | ZERO_CENTRED});
    }
    verify((struct problem){LAYER, SHAPE(2, 8, 64, 72), .axes = NORMKIT_AXIS(1),
                            .fusions = MODULATION});
    print_worst_errors();
}

TEST(f64_parameters_are_rounded_to_the_arithmetic_type) {
    for (int w = 0; w < COUNT(walks); w += 2) {
        struct problem p = walks[w];
        p.parameter_type = NORMKIT_F64;
        p.fusions = p.norm <= RMS ? MODULATION : 0;
        p = complete(p);
        struct inputs in = make_inputs(&p);
        struct solution rounded = solve(&p, &in, (struct setting){0});
        for (int64_t i = 0; i < in.modulations; i++) {
            in.scale[i] *= 1 + 0x1p-30;
            in.shift[i] *= 1 + 0x1p-30;
        }
        for (int64_t i = 0; i < in.parameters; i++) {
            in.weight[i] *= 1 + 0x1p-30;
            in.bias[i] *= 1 + 0x1p-30;
        }
        struct solution precise = solve(&p, &in, (struct setting){0});
        check_same(&p, &in, &rounded, &precise, "digits past f32's");
        free_solution(&rounded);
        free_solution(&precise);
        free_inputs(&in);
    }
}

// Half of each channel's values are put on a ReLU's corner, where the last bit picks the side.
TEST(backward_finds_the_side_that_forward_took) {
    for (int i = 0; i < 12; i++) {
        const struct problem p = complete((struct problem){
            BATCH, SHAPE(6, 40, 4, 8), .type = i % 2 ? NORMKIT_F64 : NORMKIT_F32,
            .layout = i / 2 % 2 ? CHANNELS_LAST : PACKED, .distribution = TWO_VALUED,
            .options = i / 4 == 1 ? NO_SAVED_STATISTICS : 0, .fusions = i / 4 == 2 ? IN_PARTS : 0,
            .activation = NORMKIT_RELU});
        struct inputs in = make_inputs(&p);
        struct reference ref = compute_reference(&p, &in, NULL);
        for (int64_t e = 0; e < in.elements; e++)
            in.bias[in.parameter_of[e]] =
                round_to(p.type, (double)(-ref.normal[e] * ref.weight[e]));
        struct solution solution = verify_inputs(&p, &in);
        free_solution(&solution);
        free_reference(&ref);
        free_inputs(&in);
    }
}

// In inference with these statistics, z is x.
TEST(activations_over_their_whole_range) {
    for (int i = 0; i < 2 * NORMKIT_SILU; i++) {
        const struct problem p = complete((struct problem){
            BATCH, SHAPE(1, 1, 4000), .type = i % 2 ? NORMKIT_F64 : NORMKIT_F32, .eps = ZERO_EPS,
            .options = INFERENCE | NO_WEIGHT | NO_BIAS, .activation = 1 + i / 2});
        struct inputs in = make_inputs(&p);
        in.running_mean[0] = 0;
        in.running_var[0] = 1;
        for (int64_t e = 0; e < in.elements; e++)
            in.x[e] = ldexp(in.x[e], e % 10 ? (int)(e % 10) : (int)random_below(200) - 100);
        struct solution solution = verify_inputs(&p, &in);
        struct reference ref = compute_reference(&p, &in, NULL);
        for (int64_t e = 0; can_judge(p.type) && e < in.elements; e++) {
            const wide u = spacing_at(p.type, 1) / 2, y = ref.results[Y][e];
            CHECK(fabsl(solution.results[Y][e] - y) <=
                  u * fabsl(y) * (6 + fabs(fmin(in.x[e], 0)) / 2) + 1e-35);
            CHECK(fabsl(solution.results[DX][e] - ref.results[DX][e]) <= 8 * u * fabs(in.dy[e]));
        }
        free_solution(&solution);
        free_reference(&ref);
        free_inputs(&in);
    }
}

TEST(an_infinite_input_has_a_finite_gradient_in_inference) {
    for (int i = 0; i < 2; i++) {
        const struct problem p = complete(
            (struct problem){BATCH, SHAPE(2, 3, 40), .layout = i ? CHANNELS_LAST : PACKED,
                             .options = INFERENCE | NO_WEIGHT, .activation = NORMKIT_RELU});
        struct inputs in = make_inputs(&p);
        in.x[0] = INFINITY;
        in.x[1] = -INFINITY;
        struct solution solution = solve(&p, &in, (struct setting){0});
        CHECK(solution.results[Y][0] == INFINITY && solution.results[Y][1] == 0);
        CHECK(fabs(solution.results[DX][0] - in.dy[0] / sqrt(in.running_var[0] + p.eps)) < 1e-6);
        CHECK(solution.results[DX][1] == 0);
        free_solution(&solution);
        free_inputs(&in);
    }
}

TEST(backward_from_the_output_survives_zero_weights) {
    for (int w = 0; w < COUNT(walks); w++) {
        if (walks[w].norm > RMS)
            continue;
        struct problem p = walks[w];
        p.fusions = FROM_OUTPUT;
        p.type = types[w % 2];
        p.parameter_type = NORMKIT_F32;
        p = complete(p);
        struct inputs in = make_inputs(&p);
        in.weight[1] = 0;
        in.weight[2] = 0x1p-140;
        struct solution solution = solve(&p, &in, (struct setting){0});
        struct reference ref = compute_reference(&p, &in, NULL);
        for (int64_t i = 0; i < in.elements; i++)
            CHECK(in.parameter_of[i] == 1 || in.parameter_of[i] == 2
                      ? isfinite(solution.results[DX][i])
                      : fabsl(solution.results[DX][i] - ref.results[DX][i]) <
                            (w % 2 ? 0.05 : 1e-5));
        CHECK(solution.results[DWEIGHT][1] == 0 && isfinite(solution.results[DWEIGHT][2]));
        free_solution(&solution);
        free_reference(&ref);
        free_inputs(&in);
    }
}

TEST(a_batch_in_parts_is_normalized_as_one) {
    static const struct problem batches[] = {
        {BATCH, SHAPE(7, 12, 8, 8)},
        {BATCH, SHAPE(700, 24)},
        {BATCH, SHAPE(2, 3, 40, 40), .layout = CHANNELS_LAST},
    };
    for (enum distribution d = 0; d < DISTRIBUTIONS; d++)
        for (int t = 0; t < 3; t++) {
            struct problem p = batches[(d + t) % COUNT(batches)];
            p.type = t == 0 ? NORMKIT_F32 : t == 1 ? NORMKIT_F64 : types[1 + d % 2];
            p.distribution = d;
            p.eps = d >= TINY_VALUES || d == OUTLIER ? ZERO_EPS : 0;
            p.options = d == NORMAL && t == 0 ? HUGE_DY : RUNNING;
            p.fusions = IN_PARTS;
            p.activation = t == 2 ? d % 4 : 0;
            if (d != SUBNORMAL || t != 1) // whose rstd is past f64
                verify(p);
        }
    print_worst_errors();
}

TEST(a_batch_in_parts_is_measured_as_precisely_as_y_asks) {
    for (int t = 0; t < 3; t++)
        verify((struct problem){BATCH, SHAPE(7, 5, 40), .type = types[t], .out_type = NORMKIT_F64,
                                .distribution = OFFSET, .fusions = IN_PARTS});
}

// Without x and dx, backward has no f64 operand.
TEST(backward_may_have_narrower_arithmetic_than_forward) {
    verify((struct problem){LAYER, SHAPE(30, 70), .type = NORMKIT_F64, .out_type = NORMKIT_F32,
                            .options = NO_DX, .fusions = FROM_OUTPUT});
    verify((struct problem){LAYER, SHAPE(30, 70), .type = NORMKIT_F64, .out_type = NORMKIT_F32,
                            .options = NO_DX, .fusions = RESIDUAL, .sum_type = NORMKIT_F32});
    // The two then round the gated values differently, by far more than the root of eps.
    verify((struct problem){LAYER, SHAPE(30, 1), .type = NORMKIT_F32, .distribution = CONSTANT,
                            .options = NO_DX, .fusions = RESIDUAL | GATE | GATE_FIRST,
                            .residual_type = NORMKIT_F64, .sum_type = NORMKIT_F32,
                            .activation = NORMKIT_RELU});
}

TEST(backward_from_an_output_that_is_all_bias) {
    for (int t = 0; t < COUNT(types); t++)
        verify((struct problem){LAYER, SHAPE(16, 3, 1), .type = types[t],
                                .fusions = FROM_OUTPUT | SCALE});
}

#ifndef ON_GPU
// Too few rows to cut, so threads share them by windows of positions.
TEST(a_few_long_rows_with_any_fusions) {
    for (int i = 0; i < 10; i++) {
        const struct problem p = {i % 2 ? RMS : LAYER, SHAPE(1, 27, 5001),
                                  .type = types[i % COUNT(types)],
                                  .distribution = i % 3 ? NORMAL : MIXED_SCALES,
                                  .layout = i % 4 == 1 ? REVERSED : PACKED};
        verify(i % 3 ? with_random_fusions(p, false) : p);
    }
}
#endif

TEST(random_fused_problems) {
    for (int i = 0; i < 200; i++)
        verify_one_of_many(with_random_fusions(random_problem(), i % 2));
    print_worst_errors();
}
