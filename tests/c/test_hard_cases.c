// Small inputs that other libraries get wrong, with values worked out by hand.
#include <fenv.h>
#include <stdlib.h>

#include "sweeps.h"

// Values that repeat to fill an array.
struct pattern {
    int count;
    const double *values;
};

#define REPEAT(...)                                                                                \
    ((struct pattern){COUNT(((double[]){__VA_ARGS__})), (const double[]){__VA_ARGS__}})

struct example {
    struct pattern x, dy, weight, bias, results[RESULTS];
};

static void fill(double *array, int64_t count, struct pattern pattern, double otherwise) {
    for (int64_t i = 0; i < count; i++)
        array[i] = pattern.count ? pattern.values[i % pattern.count] : otherwise;
}

static void check_example(struct problem problem, struct example example) {
    problem = complete(problem);
    struct inputs in = make_inputs(&problem);
    fill(in.x, in.elements, example.x, 0);
    fill(in.dy, in.elements, example.dy, 1);
    fill(in.weight, in.parameters, example.weight, 1);
    fill(in.bias, in.parameters, example.bias, 0);
    for (int64_t i = 0; i < in.elements; i++)
        in.x[i] = round_to(problem.type, in.x[i]);
    struct solution solution = verify_inputs(&problem, &in);
    for (enum result result = 0; result < RESULTS; result++) {
        const struct pattern expected = example.results[result];
        for (int64_t i = 0; expected.count && i < result_count(&in, result); i++) {
            const double actual = solution.results[result][i],
                         exact = expected.values[i % expected.count];
            CHECK_THAT(fabs(actual - exact) <= 1e-5 * fabs(exact), "%s: result %d has %g, not %g",
                       describe(&problem), result, actual, exact);
        }
    }
    free_solution(&solution);
    free_inputs(&in);
}

TEST(a_large_mean_costs_no_digits) {
    check_example((struct problem){LAYER, SHAPE(1, 4)},
                  (struct example){REPEAT(50000, 50002, 50004, 50006),
                                   .results[Y] = REPEAT(-1.34164, -0.447213, 0.447213, 1.34164)});
    for (enum norm_kind norm = GROUP; norm <= BATCH; norm++)
        for (enum layout layout = PACKED; layout < LAYOUTS; layout++)
            check_example(
                (struct problem){norm, SHAPE(1, 4, 2, 2), .groups = norm == GROUP ? 2 : 0,
                                 .layout = layout},
                (struct example){REPEAT(5000, 5001, 5002, 5003),
                                 .results[Y] = REPEAT(-1.341635, -0.447212, 0.447212, 1.341635)});
}

TEST(a_large_constant_gives_zero) {
    for (enum norm_kind norm = GROUP; norm <= BATCH; norm++)
        for (enum layout layout = PACKED; layout < LAYOUTS; layout++)
            check_example((struct problem){norm, SHAPE(2, 4, 10, 10),
                                           .groups = norm == GROUP ? 2 : 0, .layout = layout},
                          (struct example){REPEAT(12345678), .results[Y] = REPEAT(0)});
}

TEST(one_value_gives_the_bias_and_no_weight_gradient) {
    for (enum norm_kind norm = LAYER; norm <= BATCH; norm += norm == LAYER ? 2 : 1)
        check_example((struct problem){norm, SHAPE(1, 1), .groups = norm == GROUP},
                      (struct example){
                          REPEAT(777777), .weight = REPEAT(2), .bias = REPEAT(0.5),
                          .results = {[Y] = REPEAT(0.5), [DX] = REPEAT(0), [DWEIGHT] = REPEAT(0)}});
}

TEST(squares_that_overflow) {
    for (enum norm_kind norm = LAYER; norm <= BATCH; norm++)
        check_example((struct problem){norm, SHAPE(1, 1, 4), .groups = norm == GROUP},
                      (struct example){REPEAT(1e20, -1e20), .results[Y] = REPEAT(1, -1)});
}

TEST(bf16_sums_are_not_kept_in_bf16) {
    for (enum norm_kind norm = LAYER; norm <= RMS; norm++)
        check_example(
            (struct problem){norm, SHAPE(4096, 64), .type = NORMKIT_BF16},
            (struct example){REPEAT(1, -1),
                             .results = {[DWEIGHT] = REPEAT(4096, -4096), [DBIAS] = REPEAT(4096)}});
    for (enum norm_kind norm = INSTANCE; norm <= BATCH; norm++)
        check_example((struct problem){norm, SHAPE(1, 1, 2), .type = NORMKIT_BF16,
                                       .options = NO_WEIGHT | NO_BIAS},
                      (struct example){REPEAT(100, 100.5), .results[Y] = REPEAT(-1, 1)});
}

TEST(dy_in_another_layout_than_x) {
    check_example((struct problem){INSTANCE, SHAPE(1, 2, 2, 2), .dy_layout = CHANNELS_LAST},
                  (struct example){REPEAT(0, 1, 2, 3), REPEAT(0, 1, 0, 0, 0, 0, 0, 0),
                                   .results[DX] = REPEAT(-0.357769, 0.626097, -0.178885, -0.0894429,
                                                         0, 0, 0, 0)});
}

TEST(a_zero_weight_keeps_its_gradient) {
    check_example(
        (struct problem){RMS, SHAPE(1, 2), .eps = ZERO_EPS, .options = NO_BIAS},
        (struct example){
            REPEAT(3, 4), .weight = REPEAT(0, 1),
            .results = {
                [DX] = REPEAT(-0.135765, 0.101823), [DWEIGHT] = REPEAT(0.848528, 1.131371)}});
}

TEST(empty_input_gives_zero_gradients_and_keeps_running_statistics) {
    const struct example zeros = {.results = {[DWEIGHT] = REPEAT(0), [DBIAS] = REPEAT(0)}};
    check_example((struct problem){LAYER, SHAPE(0, 4)}, zeros);
    check_example((struct problem){GROUP, SHAPE(2, 4, 0, 5), .groups = 2}, zeros);
    check_example((struct problem){INSTANCE, SHAPE(0, 4, 5, 5), .options = RUNNING}, zeros);
    check_example((struct problem){BATCH, SHAPE(0, 4, 5, 5), .options = RUNNING}, zeros);
}

TEST(zero_variance_without_eps_gives_nan) {
    for (enum norm_kind norm = LAYER; norm <= BATCH; norm++) {
        const struct problem p = complete(
            (struct problem){norm, SHAPE(2, 3, 40), .groups = norm == GROUP, .eps = ZERO_EPS});
        struct inputs in = make_inputs(&p);
        fill(in.x, in.elements, REPEAT(norm == RMS ? 0 : 3), 0);
        struct solution solution = solve(&p, &in, (struct setting){0});
        for (int64_t i = 0; i < in.elements; i++)
            CHECK(isnan(solution.results[Y][i]));
        free_solution(&solution);
        free_inputs(&in);
    }
}

TEST(gradients_that_overflow_before_rstd_brings_them_back) {
    for (enum norm_kind norm = LAYER; norm <= BATCH; norm++) {
        const struct problem problem = {norm, SHAPE(1, 1, 4), .groups = norm == GROUP,
                                        .options = NO_DWEIGHT | HUGE_DY};
        const struct pattern x = REPEAT(0x1p40, 0x1p40, -0x1p40, -0x1p40);
        check_example(problem,
                      (struct example){x, REPEAT(0x1p70, 0, 0x1p70, 0), REPEAT(0x1p70),
                                       .results[DX] = norm == RMS ? REPEAT(0x1p100, 0, 0x1p100, 0)
                                                                  : REPEAT(0x1p99, -0x1p99)});
    }
}

TEST(a_weight_whose_product_with_rstd_underflows_or_overflows) {
    const double big = 0x1p50, small = 0x1p-50, heavy = 0x1p100, light = 0x1p-100;
    const struct example example = {
        REPEAT(big, big, -big, -big, small, small, -small, -small, 2, 2, -2, -2),
        REPEAT(big, 0, big, 0, small, 0, small, 0, 1, 0, 1, 0), REPEAT(light, heavy, 3),
        .results = {
            [Y] = REPEAT(light, light, -light, -light, heavy, heavy, -heavy, -heavy, 3, 3, -3, -3),
            [DX] = REPEAT(light / 2, -light / 2, light / 2, -light / 2, heavy / 2, -heavy / 2,
                          heavy / 2, -heavy / 2, 0.75, -0.75, 0.75, -0.75)}};
    for (enum norm_kind norm = GROUP; norm <= BATCH; norm++)
        for (enum layout layout = PACKED; layout < LAYOUTS; layout++)
            check_example((struct problem){norm, SHAPE(2, 12, 4), .groups = norm == GROUP ? 12 : 0,
                                           .layout = layout, .eps = ZERO_EPS},
                          example);
}

TEST(inference_with_extreme_running_statistics) {
    const struct problem p = complete((struct problem){BATCH, SHAPE(1, 2), .eps = ZERO_EPS,
                                                       .options = INFERENCE | NO_WEIGHT | NO_BIAS});
    struct inputs in = make_inputs(&p);
    fill(in.x, 2, REPEAT(1e12F, 3e38F), 0);
    fill(in.running_mean, 2, REPEAT(0, -3e38F), 0);
    fill(in.running_var, 2, REPEAT(1e-36F, 100), 0);
    struct solution solution = solve(&p, &in, (struct setting){0});
    const double *y = solution.results[Y];
    CHECK(fabs(y[0] / 1e30 - 1) < 1e-6 && fabs(y[1] / 6e37 - 1) < 1e-6);
    free_solution(&solution);
    free_inputs(&in);
}

TEST(inference_with_a_subnormal_variance) {
    const struct problem p =
        complete((struct problem){BATCH, SHAPE(2, 1), .type = NORMKIT_F64, .eps = ZERO_EPS,
                                  .options = INFERENCE | NO_WEIGHT | NO_BIAS});
    struct inputs in = make_inputs(&p);
    fill(in.x, 2, REPEAT(0x1p-530, 0), 0);
    in.running_mean[0] = 0;
    in.running_var[0] = 0x1p-1060;
    struct solution solution = verify_inputs(&p, &in);
    CHECK(solution.results[Y][0] == 1 && solution.results[Y][1] == 0);
    free_solution(&solution);
    free_inputs(&in);
}

TEST(inference_gradient_that_overflows_before_rstd_brings_it_back) {
    const struct problem p = complete((struct problem){
        BATCH, SHAPE(1, 1), .eps = ZERO_EPS, .options = INFERENCE | NO_DWEIGHT | HUGE_DY});
    struct inputs in = make_inputs(&p);
    in.dy[0] = 0x1p30;
    in.weight[0] = 0x1p100;
    in.running_var[0] = 0x1p14;
    struct solution solution = verify_inputs(&p, &in);
    CHECK(solution.results[DX][0] == 0x1p123);
    free_solution(&solution);
    free_inputs(&in);
}

TEST(inference_dweight_whose_terms_overflow_before_they_cancel) {
    for (int w = 0; w < COUNT(walks); w++)
        for (int t = 0; walks[w].norm == BATCH && t < COUNT(types); t += 3) {
            struct problem p = walks[w];
            p.type = types[t];
            p.distribution = LARGEST;
            p.options = INFERENCE;
            verify(p);
        }
    const struct problem p = complete((struct problem){BATCH, SHAPE(4, 1), .eps = ZERO_EPS,
                                                       .options = INFERENCE | NO_WEIGHT | NO_BIAS});
    struct inputs in = make_inputs(&p);
    fill(in.x, 4, REPEAT(0x1p127), 0);
    fill(in.dy, 4, REPEAT(1, 1, -1.5, 0x1p-100), 0);
    in.running_mean[0] = 0;
    in.running_var[0] = 1;
    struct solution solution = verify_inputs(&p, &in);
    CHECK(solution.results[DWEIGHT][0] == 0x1p126 && solution.results[DX][3] == 0x1p-100);
    free_solution(&solution);
    free_inputs(&in);
}

// Threads decide which lines share a band, so the bits would differ between the settings.
TEST(a_line_that_is_nearly_extreme_ignores_its_extreme_neighbour) {
    const struct problem p = complete((struct problem){INSTANCE, SHAPE(1, 16, 4096)});
    struct inputs in = make_inputs(&p);
    for (int64_t i = 0; i < in.elements; i++) {
        in.x[i] *= i < 4096 ? 0x1p90 : 0x1p56;
        in.dy[i] *= 0x1p-10;
    }
    struct solution solution = verify_inputs(&p, &in);
    free_solution(&solution);
    free_inputs(&in);
}

TEST(awkward_widths_and_many_rows) {
    static const int64_t widths[] = {3, 33, 267, 3584, 12289, 16383, 16384, 16385, 70001};
    for (int i = 0; i < COUNT(widths); i++)
        verify((struct problem){i % 2 ? RMS : LAYER, SHAPE(3, widths[i]), .layout = PADDED});
    check_example((struct problem){LAYER, SHAPE(65536, 2)},
                  (struct example){REPEAT(1, 3), .results[Y] = REPEAT(-0.999995, 0.999995)});
}

// ---- Running statistics ----

struct running {
    double mean, variance;
};

enum way { BY_BATCH, BY_INSTANCE, BY_MOMENTS, WAYS };

// For one channel that holds -1 and `second`.
static struct running updated(enum way way, double second, struct running running,
                              double momentum) {
    const double x[] = {-1, second};
    double y[2] = {0}, moments[4] = {0};
    normkit_forward_args args = normkit_make_forward_args(1e-5);
    args.x = NORMKIT_TENSOR(NORMKIT_F64, x, 1, 1, 2);
    args.y = NORMKIT_TENSOR(NORMKIT_F64, y, 1, 1, 2);
    args.running_mean = NORMKIT_TENSOR(NORMKIT_F64, &running.mean, 1);
    args.running_var = NORMKIT_TENSOR(NORMKIT_F64, &running.variance, 1);
    args.momentum = momentum;
    if (way == BY_MOMENTS) {
        args.moments = NORMKIT_TENSOR(NORMKIT_F64, moments, 4, 1);
        call(&(struct problem){BATCH, .step = OWN_PART}, (struct setting){0}, &args, NULL);
    }
    call(&(struct problem){way == BY_INSTANCE ? INSTANCE : BATCH}, (struct setting){0}, &args,
         NULL);
    return running;
}

TEST(a_momentum_of_0_or_1_ignores_the_other_term) {
    for (enum way way = 0; way < WAYS; way++) {
        const struct running kept = updated(way, NAN, (struct running){3, 4}, 0);
        const struct running replaced = updated(way, 5, (struct running){NAN, INFINITY}, 1);
        CHECK(kept.mean == 3 && kept.variance == 4);
        CHECK(replaced.mean == 2 && replaced.variance == 18);
    }
}

#ifdef FE_DOWNWARD
TEST(the_hosts_rounding_mode_does_not_reach_running_statistics) {
    for (enum way way = 0; way < WAYS; way++) {
        fesetround(FE_DOWNWARD);
        const struct running running = updated(way, 1, (struct running){1, 1}, 0.1);
        fesetround(FE_TONEAREST);
        CHECK(running.mean == 0.9);
    }
}
#endif
