// A quantized y, and dropout.
#include "sweeps.h"

TEST(codes_and_dropout_on_every_walk) {
    for (int w = 0; w < COUNT(walks); w++)
        for (int i = 0; walks[w].norm <= RMS && i < 12; i++) {
            struct problem p = walks[w];
            p = i % 4 == 1 ? with_fusion(p, (w + i / 4) % fusion_count(&p)) : p;
            p = i % 4 == 2 ? with_formula(p, (w + i / 4) % formula_count(&p)) : p;
            p = i % 4 == 3 && w % 2 ? with_padding(p, i / 4) : p;
            p.type = types[(w + i / 2) % COUNT(types)];
            p.fusions |= (w + i) % 3 == 0 ? DROPOUT : 0;
            verify_one_of_many((w + i) % 6 ? with_codes(p, (w + 5 * i) % 12) : p);
        }
    print_worst_errors();
}

// With a weight of 0, y is the bias.
static struct solution quantize_values(normkit_dtype type, unsigned fusions, int64_t block_size,
                                       const double *values, int64_t count) {
    const struct problem p = complete((struct problem){
        LAYER, SHAPE(1, count), .fusions = fusions, .quantized = type, .block_size = block_size});
    struct inputs in = make_inputs(&p);
    in.y_scales[0] = 1;
    memset(in.weight, 0, (size_t)count * sizeof(double));
    memcpy(in.bias, values, (size_t)count * sizeof(double));
    const struct solution solution = solve(&p, &in, (struct setting){0});
    for (int i = 0; i < setting_count; i++) {
        struct solution other = solve(&p, &in, settings[i]);
        check_same(&p, &in, &other, &solution, "in another setting");
        free_solution(&other);
    }
    free_inputs(&in);
    return solution;
}

TEST(every_code_and_every_tie_between_two) {
    for (normkit_dtype type = NORMKIT_I8; type <= NORMKIT_E5M2; type++) {
        double values[4 * 256], expected[4 * 256];
        int count = 0;
        for (int code = 0; code < 255; code++) {
            const double low = value_of_code(type, code), high = value_of_code(type, code + 1);
            if (isnan(low + high) || code == 127)
                continue;
            const float tie = (float)((low + high) / 2);
            const double cases[][2] = {{low, low},
                                       {nextafterf(tie, (float)low), low},
                                       {tie, code % 2 ? high : low},
                                       {nextafterf(tie, (float)high), high}};
            for (int i = 0; i < COUNT(cases); i++, count++) {
                values[count] = cases[i][0];
                expected[count] = cases[i][1];
            }
        }
        const double top = largest_code(type), bottom = type == NORMKIT_I8 ? -128 : -top;
        const double ends[][2] = {{1.2 * top, top},
                                  {INFINITY, top},
                                  {-1e30, bottom},
                                  {NAN, type == NORMKIT_I8 ? 0 : NAN}};
        for (int i = 0; i < COUNT(ends); i++, count++) {
            values[count] = ends[i][0];
            expected[count] = ends[i][1];
        }
        struct solution solution = quantize_values(type, GIVEN_SCALES, 0, values, count);
        for (int i = 0; i < count; i++) {
            const double actual = value_of_code(type, (int)solution.results[CODES][i]);
            CHECK_THAT(actual == expected[i] || same_bits(actual, expected[i]), "%g gives %g",
                       values[i], actual);
        }
        free_solution(&solution);
    }
}

TEST(the_scales_of_zeros_of_nans_and_of_extreme_values) {
    const double values[] = {0, 0, 1, NAN, INFINITY, 2, 0x1p-140, 0, -0x1p127, 1};
    for (normkit_dtype type = NORMKIT_I8; type <= NORMKIT_E5M2; type++) {
        struct solution solution = quantize_values(type, 0, 2, values, COUNT(values));
        const double *scales = solution.results[Y_SCALES], *codes = solution.results[CODES];
        CHECK(scales[0] == 0 && value_of_code(type, (int)codes[0]) == 0 &&
              value_of_code(type, (int)codes[1]) == 0);
        CHECK(isnan(scales[1]) && isinf(scales[2]) && scales[3] == 0x1p-126);
        CHECK(value_of_code(type, (int)codes[8]) == -largest_code(type));
        free_solution(&solution);
    }
}

#ifndef ON_GPU

TEST(strides_write_q8_0_blocks_in_place) {
    enum { ROWS = 3, BLOCKS = 5, SIZE = 32 };
    struct {
        uint16_t scale;
        int8_t codes[SIZE];
    } blocks[ROWS][BLOCKS];
    float x[ROWS][BLOCKS][SIZE], y[ROWS][BLOCKS][SIZE];
    for (int i = 0; i < ROWS * BLOCKS * SIZE; i++)
        x[i / (BLOCKS * SIZE)][i / SIZE % BLOCKS][i % SIZE] = (float)random_normal();
    normkit_forward_args args = normkit_make_forward_args(1e-5);
    args.axes = NORMKIT_AXIS(1) | NORMKIT_AXIS(2);
    args.x = NORMKIT_TENSOR(NORMKIT_F32, x, ROWS, BLOCKS, SIZE);
    args.y = NORMKIT_TENSOR(NORMKIT_F32, y, ROWS, BLOCKS, SIZE);
    CHECK(normkit_rms_norm(NULL, &args) == NORMKIT_OK);
    args.y = normkit_make_tensor(NORMKIT_I8, blocks[0]->codes, 3, args.x.shape,
                                 (int64_t[]){34 * BLOCKS, 34, 1});
    args.y_scales =
        normkit_make_tensor(NORMKIT_F16, blocks, 2, args.x.shape, (int64_t[]){17 * BLOCKS, 17});
    args.block_size = SIZE;
    CHECK_THAT(normkit_rms_norm(NULL, &args) == NORMKIT_OK, "%s", normkit_last_error());
    for (int i = 0; i < ROWS * BLOCKS; i++) {
        const int row = i / BLOCKS, block = i % BLOCKS;
        const float *own = y[row][block];
        float scale = 0;
        for (int j = 0; j < SIZE; j++)
            scale = fmaxf(scale, fabsf(own[j]) / 127);
        CHECK(decode(NORMKIT_F16, &blocks[row][block].scale) == round_to(NORMKIT_F16, scale));
        for (int j = 0; j < SIZE; j++)
            CHECK(blocks[row][block].codes[j] == rintf(own[j] * (1 / scale)));
    }
}

#endif
