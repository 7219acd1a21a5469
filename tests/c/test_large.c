// Sizes and offsets past 32 bits, and sums long enough to expose a growing error.
#include <stdlib.h>

#include "verify.h"

#if WITH_64_BIT_POINTERS // each test needs more than 4 GiB of addresses
TEST(rows_that_lie_two_to_the_31_elements_apart) {
    const int64_t apart = INT64_C(1) << 31;
    const size_t bytes = (size_t)apart * sizeof(float) + PAGE_MULTIPLE;
    float *data = map_pages(bytes);
    open_pages(data, PAGE_MULTIPLE, READ_AND_WRITE);
    open_pages(data + apart, PAGE_MULTIPLE, READ_AND_WRITE);
    data[0] = data[apart] = 1;
    data[1] = data[apart + 1] = 3;
    normkit_forward_args args = normkit_make_forward_args(0);
    args.x = args.y =
        normkit_make_tensor(NORMKIT_F32, data, 2, (int64_t[]){2, 2}, (int64_t[]){apart, 1});
    CHECK(normkit_layer_norm(NULL, &args) == NORMKIT_OK);
    CHECK(data[0] == -1 && data[1] == 1 && data[apart] == -1 && data[apart + 1] == 1);
    unmap_pages(data, bytes);
}

// Every norm of alternating 1 and -1 is itself, so one 4 GiB buffer serves all the calls.
TEST(slow_tensor_past_two_to_the_31_elements) {
    enum { WIDTH = 256, ONE = 0x3f80, MINUS_ONE = 0xbf80, THREE = 0x4040 };
    const int64_t rows = (1 << 23) + 2, count = rows * WIDTH;
    uint16_t *data = map_pages((size_t)count * 2);
    open_pages(data, (size_t)count * 2, READ_AND_WRITE);
    for (int64_t i = 0; i < count; i++)
        data[i] = (i + i / WIDTH) % 2 ? THREE : ONE;
    normkit_pool *pool = normkit_pool_create(0);
    const normkit_context context = normkit_make_pool_context(pool);

    for (int round = 0; round < 3; round++) {
        normkit_forward_args args = normkit_make_forward_args(0);
        args.x = args.y = round == 1 ? NORMKIT_TENSOR(NORMKIT_BF16, data, count)
                                     : NORMKIT_TENSOR(NORMKIT_BF16, data, rows, WIDTH);
        CHECK((round == 2 ? normkit_batch_norm : normkit_layer_norm)(&context, &args) ==
              NORMKIT_OK);
        int64_t wrong = 0;
        for (int64_t i = 0; i < count; i++) {
            const bool high = (i + i / WIDTH) % 2;
            wrong += data[i] != (high ? ONE : MINUS_ONE);
            data[i] = round == 2 ? data[i] : high ? THREE : ONE;
        }
        CHECK_THAT(wrong == 0, "round %d has wrong elements", round);
    }

    // With dy = x, each row adds 1 to dweight.
    float dweight[WIDTH];
    normkit_backward_args args = normkit_make_backward_args(0);
    args.x = args.dy = args.dx = NORMKIT_TENSOR(NORMKIT_BF16, data, rows, WIDTH);
    args.dweight = NORMKIT_TENSOR(NORMKIT_F32, dweight, WIDTH);
    CHECK(normkit_layer_norm_backward(&context, &args) == NORMKIT_OK);
    CHECK(dweight[0] == (float)rows && dweight[WIDTH - 1] == (float)rows);
    CHECK((data[0] & 0x7fff) == 0 && (data[count - 1] & 0x7fff) == 0);
    normkit_pool_destroy(pool);
    unmap_pages(data, (size_t)count * 2);
}

TEST(slow_batch_of_off_centre_channels) {
    const struct problem problem =
        complete((struct problem){BATCH, SHAPE(1 << 21, 4), .options = RUNNING});
    struct inputs in = make_inputs(&problem);
    for (int64_t i = 0; i < in.elements; i++)
        in.x[i] = (float)(in.x[i] + 10);
    struct solution solution = verify_inputs(&problem, &in);
    print_worst_errors();
    free_solution(&solution);
    free_inputs(&in);
}

// The sanitizers see an overflow on the way.
TEST(a_query_may_ask_of_more_than_any_memory_holds) {
    static float data;
    for (int64_t threads = 1; threads <= INT64_C(1) << 30; threads <<= 15) {
        size_t needed = 0;
        normkit_context context = normkit_make_context(NULL, NULL, threads);
        context.workspace_query = &needed;
        normkit_forward_args args = normkit_make_forward_args(1e-5);
        args.x = args.y = NORMKIT_TENSOR(NORMKIT_F32, &data, (INT64_C(1) << 41) + 1);
        args.group_size = 1;
        normkit_prepared prepared;
        CHECK(normkit_prepare(&prepared, NORMKIT_RMS_NORM, &context, &args) == NORMKIT_OK);
        CHECK(needed > 0);
    }
}
#endif
