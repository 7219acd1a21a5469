// What only a GPU call has: its tiles, devices, streams, graphs and workspace.
#include <stdlib.h>

#include "cuda/tuning.h"
#include "gpu.h"
#include "sweeps.h"

// Every packed kernel, with whole statistics in a tile and with chunks.
static const struct problem packed[] = {
    {LAYER, SHAPE(37, 96)},
    {RMS, SHAPE(5, 1544)},
    {LAYER, SHAPE(2, 32776)},
    {LAYER, SHAPE(2, 40, 4, 6), .axes = NORMKIT_AXIS(1)},
    {LAYER, SHAPE(1, 1100, 16), .axes = NORMKIT_AXIS(1)},
    {INSTANCE, SHAPE(2, 3, 8, 9)},
    {GROUP, SHAPE(2, 6, 8, 9), .groups = 2},
    {BATCH, SHAPE(7, 2, 48, 50)},
    {INSTANCE, SHAPE(2, 24, 6, 7), .layout = CHANNELS_LAST},
    {GROUP, SHAPE(1, 40, 25, 25), .groups = 4, .layout = CHANNELS_LAST},
    {BATCH, SHAPE(2100, 16)},
};

// These problems have so few rows that each would be spread over many threads.
static void verify_as_few_or_many(struct problem problem) {
    const struct gpu_tuning usual = normkit_gpu_tuning;
    normkit_gpu_tuning.spread_threads *= random_below(2);
    verify(problem);
    normkit_gpu_tuning = usual;
}

TEST(hard_distributions_in_packs) {
    for (enum distribution d = 0; d < DISTRIBUTIONS; d++)
        for (int i = 0; i < COUNT(packed); i++) {
            struct problem problem = packed[i];
            problem.distribution = d;
            problem.type = types[(d + i) % 2];
            problem.eps = d >= TINY_VALUES && i % 3 != 0 ? ZERO_EPS : 0;
            problem.options = (d + i) % 3 == 0 ? NO_SAVED_STATISTICS : 0;
            if (d == SUBNORMAL && problem.eps == 0) // then the normalized values are subnormal too
                problem.options |= NO_DWEIGHT;
            verify_as_few_or_many(problem);
        }
    print_worst_errors();
}

TEST(each_option_in_packs) {
    for (unsigned option = NO_WEIGHT; option <= HUGE_DY; option *= 2)
        for (int i = 0; i < COUNT(packed); i++) {
            struct problem problem = packed[i];
            problem.type = option == HUGE_DY ? NORMKIT_F32 : types[random_below(3)];
            problem.parameter_type = random_below(2) ? NORMKIT_F32 : 0;
            problem.options = option | (option == ACCUMULATE ? WITH_ADDEND : 0) |
                              (option == BIASED_RUNNING ? RUNNING : 0);
            if (option < RUNNING || option == HUGE_DY || problem.norm >= INSTANCE)
                verify_as_few_or_many(problem);
        }
    print_worst_errors();
}

TEST(each_fusion_in_packs) {
    for (int i = 0; i < COUNT(packed); i++)
        for (int f = 0; f < fusion_count(&packed[i]); f++) {
            struct problem problem = with_fusion(packed[i], f);
            problem.type = problem.residual_type ? types[1 + i % 2] : types[(i + f) % 3];
            problem.distribution = (i + f / 2) % 2 ? OFFSET : NORMAL;
            verify_as_few_or_many(problem);
        }
    print_worst_errors();
}

TEST(each_formula_in_packs) {
    for (int i = 0; i < COUNT(packed); i++)
        for (int f = 0; f < formula_count(&packed[i]); f++) {
            struct problem problem = with_formula(packed[i], f);
            problem.type = types[(i + f) % 3];
            if (!quick || (i + f) % 2 == 0)
                verify_as_few_or_many(problem);
        }
    print_worst_errors();
}

TEST(padding_codes_and_dropout_in_packs) {
    for (int i = 0; i < COUNT(packed); i++)
        for (int kind = 0; kind < 2 * PADDINGS; kind++) {
            struct problem problem = packed[i];
            problem.type = types[(i + kind) % 3];
            problem.options |= problem.norm >= INSTANCE ? RUNNING : 0;
            problem.fusions |= problem.norm <= RMS && kind % 3 == 2 ? DROPOUT : 0;
            if (kind < PADDINGS && (!quick || (i + kind) % 2 == 0))
                verify_as_few_or_many(with_padding(problem, kind));
            else if (kind >= PADDINGS && problem.norm <= RMS)
                verify_as_few_or_many(with_codes(problem, (i + 3 * kind) % 12));
        }
    print_worst_errors();
}

TEST(blocks_that_take_several_tiles) {
    verify((struct problem){RMS, SHAPE(180, 2048), .group_size = 64, .fusions = GATE});
    verify((struct problem){LAYER, SHAPE(3, 16384), .type = NORMKIT_F16});
    verify((struct problem){LAYER, SHAPE(1100, 1032), .type = NORMKIT_BF16, .options = IN_PLACE});
    verify((struct problem){RMS, SHAPE(101, 8200), .options = NO_BIAS});
    verify((struct problem){LAYER, SHAPE(3, 30, 60, 60), .axes = NORMKIT_AXIS(1)});
    print_worst_errors();
}

// Alone, a sample has few enough rows to be spread. In these batches it has not.
TEST(dscale_and_dshift_do_not_depend_on_the_batch) {
    const struct gpu_tuning usual = normkit_gpu_tuning;
    normkit_gpu_tuning.spread_threads = 2048;
    verify((struct problem){LAYER, SHAPE(8, 27, 18), .fusions = MODULATION});
    verify((struct problem){RMS, SHAPE(8, 20, 128), .type = NORMKIT_BF16,
                            .parameter_type = NORMKIT_F32, .fusions = MODULATION});
    normkit_gpu_tuning = usual;
}

// How far a row is spread depends on its batch.
TEST(a_row_has_the_same_bits_however_far_it_is_spread) {
    static const int64_t widths[] = {8, 24, 100, 257, 768, 1152, 4096, 5120, 40000};
    const struct gpu_tuning usual = normkit_gpu_tuning;
    normkit_gpu_tuning.spread_threads = 0;
    for (int i = 0; i < 2 * COUNT(widths); i++) {
        const struct problem p = complete((struct problem){
            i % 3 ? LAYER : RMS, SHAPE(3, widths[i / 2]), .type = i % 2 ? NORMKIT_BF16 : 0});
        struct inputs in = make_inputs(&p);
        struct solution by_spread[4];
        for (int spread = 0; spread < COUNT(by_spread); spread++) {
            normkit_gpu_tuning.least_spread = spread;
            by_spread[spread] = solve(&p, &in, (struct setting){0});
            for (enum result r = Y; r <= RSTD_OUT; r++)
                CHECK_THAT(!by_spread[0].results[r] ||
                               memcmp(by_spread[0].results[r], by_spread[spread].results[r],
                                      (size_t)result_count(&in, r) * sizeof(double)) == 0,
                           "%s: result %d, spread %d", describe(&p), r, spread);
        }
        for (int spread = 0; spread < COUNT(by_spread); spread++)
            free_solution(&by_spread[spread]);
        free_inputs(&in);
    }
    normkit_gpu_tuning = usual;
}

// ---- Devices, streams and graphs ----

static const float row[] = {1, 3}, normalized_row[] = {-1, 1};

static normkit_status normalize_row(cudaStream_t stream, const float *x, float *y) {
    const normkit_context context = normkit_make_cuda_context(stream, NULL, 0);
    normkit_forward_args args = normkit_make_forward_args(0);
    args.x = NORMKIT_TENSOR(NORMKIT_F32, x, 2);
    args.y = NORMKIT_TENSOR(NORMKIT_F32, y, 2);
    return normkit_layer_norm(&context, &args);
}

static bool holds(const float *on_gpu, const float expected[2]) {
    float actual[2];
    CUDA(cudaMemcpy(actual, on_gpu, sizeof actual, cudaMemcpyDefault));
    return actual[0] == expected[0] && actual[1] == expected[1];
}

static bool says(const char *text) { return strstr(normkit_last_error(), text); }

TEST(a_graph_reads_its_input_at_each_replay) {
    float *x = copy_to_gpu(row, sizeof row), *y = copy_to_gpu(row, sizeof row);
    cudaStream_t stream = NULL;
    CUDA(cudaStreamCreate(&stream));
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(normalize_row(stream, x, y) == NORMKIT_OK);
    cudaGraphExec_t graph = end_capture(stream);
    CHECK(holds(y, row));
    CUDA(cudaGraphLaunch(graph, stream));
    CHECK(holds(y, normalized_row));
    CUDA(cudaMemcpy(x, (float[]){9, 5}, sizeof row, cudaMemcpyDefault));
    CUDA(cudaGraphLaunch(graph, stream));
    CHECK(holds(y, (float[]){1, -1}));
    CUDA(cudaGraphExecDestroy(graph));
    CUDA(cudaStreamDestroy(stream));
    CUDA(cudaFree(x));
    CUDA(cudaFree(y));
}

TEST(a_graph_may_allocate_an_operand) {
    float *x = copy_to_gpu(row, sizeof row), *y = copy_to_gpu(row, sizeof row), *between = NULL;
    cudaStream_t stream = NULL;
    CUDA(cudaStreamCreate(&stream));
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CUDA(cudaMallocAsync((void **)&between, sizeof row, stream));
    CHECK(normalize_row(stream, x, between) == NORMKIT_OK);
    CHECK(normalize_row(stream, between, y) == NORMKIT_OK);
    cudaGraphExec_t graph = end_capture(stream);
    CUDA(cudaGraphLaunch(graph, stream));
    CHECK(holds(y, normalized_row));
    CUDA(cudaFree(between));
    CUDA(cudaGraphExecDestroy(graph));
    CUDA(cudaStreamDestroy(stream));
    CUDA(cudaFree(x));
    CUDA(cudaFree(y));
}

TEST(host_memory_is_refused_and_managed_memory_is_not) {
    float *y = copy_to_gpu(row, sizeof row), *managed = NULL;
    CHECK(normkit_check_cuda() == NORMKIT_OK);
    CHECK(normalize_row(NULL, row, y) == NORMKIT_INVALID_ARGUMENT && says("x is in host memory"));
    CHECK(holds(y, row));
    CUDA(cudaMallocManaged((void **)&managed, sizeof row, cudaMemAttachGlobal));
    memcpy(managed, row, sizeof row);
    CHECK(normalize_row(NULL, managed, y) == NORMKIT_OK && holds(y, normalized_row));
    CUDA(cudaFree(managed));
    CUDA(cudaFree(y));
}

TEST(a_call_runs_on_its_tensors_device) {
    int devices = 0, current = -1;
    cudaStream_t streams[2];
    float *data[2];
    CUDA(cudaGetDeviceCount(&devices));
    for (int i = 1; i >= 0; i--) {
        CUDA(cudaSetDevice(i % devices));
        CUDA(cudaStreamCreate(&streams[i]));
        data[i] = copy_to_gpu(row, sizeof row);
    }
    if (devices > 1) {
        CHECK(normalize_row(streams[0], data[0], data[1]) == NORMKIT_INVALID_ARGUMENT &&
              says("y is on GPU 1, but x is on GPU 0"));
        CHECK(normalize_row(streams[0], data[1], data[1]) == NORMKIT_DEVICE_ERROR &&
              says("could not launch a kernel: invalid"));
        CHECK(holds(data[1], row) && cudaGetLastError() == cudaSuccess);
    }
    CHECK(normalize_row(streams[1], data[1], data[1]) == NORMKIT_OK);
    CUDA(cudaStreamSynchronize(streams[1]));
    CHECK(holds(data[1], normalized_row) && cudaGetDevice(&current) == cudaSuccess && current == 0);
    for (int i = 0; i < 2; i++) {
        CUDA(cudaStreamDestroy(streams[i]));
        CUDA(cudaFree(data[i]));
    }
}

TEST(a_given_device_is_taken_on_trust) {
    int devices = 0, current = -1;
    CUDA(cudaGetDeviceCount(&devices));
    const int32_t device = 1 % devices;
    cudaStream_t stream = NULL;
    CUDA(cudaSetDevice(device));
    CUDA(cudaStreamCreate(&stream));
    CUDA(cudaSetDevice(0));
    float *data = NULL; // which does not tell its GPU
    CUDA(cudaMallocManaged((void **)&data, sizeof row, cudaMemAttachGlobal));
    memcpy(data, row, sizeof row);
    normkit_context context = normkit_make_cuda_context(stream, NULL, 0);
    normkit_forward_args args = normkit_make_forward_args(0);
    args.x = args.y = NORMKIT_TENSOR(NORMKIT_F32, data, 2);
    context.device = &(int32_t){-1};
    CHECK(normkit_layer_norm(&context, &args) == NORMKIT_DEVICE_ERROR && says("select"));
    context.device = &device;
    CHECK(normkit_layer_norm(&context, &args) == NORMKIT_OK);
    CUDA(cudaStreamSynchronize(stream));
    CHECK(holds(data, normalized_row) && cudaGetDevice(&current) == cudaSuccess && current == 0);
    CUDA(cudaStreamDestroy(stream));
    CUDA(cudaFree(data));
}

#ifdef EMULATED
TEST(the_check_names_an_old_gpu_and_an_old_driver) {
    CUDA(cudaSetDevice(2));
    CHECK(normkit_check_cuda() == NORMKIT_DEVICE_ERROR && says("GPU 2 is sm_70, for which"));
    CUDA(cudaSetDevice(0));
    emulated_driver = 11040;
    CHECK(normkit_check_cuda() == NORMKIT_DEVICE_ERROR && says("the driver is for CUDA 11.4"));
    emulated_driver = 0;
    CHECK(normkit_check_cuda() == NORMKIT_DEVICE_ERROR && says("there is no NVIDIA driver"));
    emulated_driver = CUDART_VERSION;
    CHECK(normkit_check_cuda() == NORMKIT_OK && cudaGetLastError() == cudaSuccess);
}
#endif

// ---- The workspace ----

static size_t workspace_for(const struct problem *p, const normkit_forward_args *forward,
                            const normkit_backward_args *backward) {
    size_t bytes = SIZE_MAX;
    normkit_context context = normkit_make_cuda_context(NULL, NULL, 0);
    context.workspace_query = &bytes;
    call_in(&context, p, forward, backward);
    return bytes;
}

TEST(a_missing_or_short_workspace_is_refused) {
    float *x = copy_to_gpu(row, sizeof row), *workspace = copy_to_gpu(NULL, 1024);
    normkit_forward_args args = normkit_make_forward_args(0);
    args.x = args.y = NORMKIT_TENSOR(NORMKIT_F32, x, 1, 2);
    args.groups = 1;
    const size_t bytes = workspace_for(&(struct problem){GROUP}, &args, NULL);
    float on_host[256];
    const struct {
        normkit_context context;
        const char *error;
    } cases[] = {{normkit_make_cuda_context(NULL, NULL, 0), "workspace is NULL"},
                 {normkit_make_cuda_context(NULL, workspace, bytes - 1), "workspace_size is"},
                 {normkit_make_cuda_context(NULL, on_host, bytes), "workspace is in host memory"}};
    for (int i = 0; i < COUNT(cases); i++)
        CHECK(normkit_group_norm(&cases[i].context, &args) == NORMKIT_INVALID_ARGUMENT &&
              says(cases[i].error) && holds(x, row));
    CUDA(cudaFree(x));
    CUDA(cudaFree(workspace));
}

// Its workspace is measured without addresses, and misaligned ones then choose other kernels.
TEST(a_prepared_call_runs_at_any_address) {
    normkit_forward_args args = normkit_make_forward_args(0);
    args.x = args.y = NORMKIT_TENSOR(NORMKIT_F32, row, 1, 2);
    args.groups = 1;
    normkit_prepared prepared;
    normkit_context context = normkit_make_cuda_context(NULL, NULL, 0);
    context.workspace_query = &context.workspace_size;
    CHECK(normkit_prepare(&prepared, NORMKIT_GROUP_NORM, &context, &args) == NORMKIT_OK);
    context.workspace_query = NULL;
    context.workspace = copy_to_gpu(NULL, context.workspace_size);
    for (size_t offset = 0; offset < 2; offset++) {
        char *memory = copy_to_gpu(NULL, offset + sizeof row);
        float result[2];
        const normkit_addresses addresses = {
            .size = sizeof addresses, .x = memory + offset, .y = memory + offset};
        CUDA(cudaMemcpy(memory + offset, row, sizeof row, cudaMemcpyDefault));
        CHECK(normkit_run(&prepared, &context, &addresses) == NORMKIT_OK);
        CUDA(cudaMemcpy(result, memory + offset, sizeof result, cudaMemcpyDefault));
        CHECK(result[0] == normalized_row[0] && result[1] == normalized_row[1]);
        CUDA(cudaFree(memory));
    }
    CUDA(cudaFree(context.workspace));
}

// A query touches no data, so the tensors need only addresses.
static normkit_tensor imagine(int place, normkit_dtype type, int rank, const int64_t *shape) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return normkit_make_tensor(type, (void *)((uintptr_t)place << 44), rank, shape, NULL);
}

TEST(the_workspace_stays_within_the_stated_bound) {
    static const int64_t extents[] = {1, 2, 3, 8, 49, 320, 1025, 4097, 8192, 70000, 1 << 22};
    for (int i = 0; i < 20000; i++) {
        const struct problem p = {(enum norm_kind)random_below(NORM_KINDS)};
        const normkit_dtype type = (normkit_dtype)(NORMKIT_F32 + random_below(4));
        int64_t shape[3];
        for (int axis = 0; axis < 3; axis++)
            shape[axis] = extents[random_below(COUNT(extents))];
        if ((double)shape[0] * (double)shape[1] * (double)shape[2] > 2e9)
            continue;
        const int axis = 1 + (int)random_below(2);
        const int64_t elements = shape[0] * shape[1] * shape[2];
        const int64_t lines = p.norm <= RMS     ? elements / shape[axis]
                              : p.norm == BATCH ? shape[axis]
                                                : shape[0] * shape[axis];
        const size_t bound =
            (size_t)((40 << 20) + elements * format_of(type).bytes / 4 + 192 * lines);
        const normkit_forward_args forward = {.size = sizeof forward,
                                              .axes = NORMKIT_AXIS(axis),
                                              .groups = p.norm == GROUP,
                                              .x = imagine(1, type, 3, shape),
                                              .y = imagine(2, type, 3, shape)};
        const normkit_backward_args backward = {.size = sizeof backward,
                                                .axes = forward.axes,
                                                .groups = forward.groups,
                                                .x = forward.x,
                                                .dy = forward.y,
                                                .dx = forward.y,
                                                .dweight = imagine(3, type, 1, &shape[axis])};
        normkit_backward_args modulated = backward;
        modulated.flags = NORMKIT_NO_BIAS;
        modulated.dscale = imagine(4, type, 2, (int64_t[]){shape[0], shape[axis]});
        CHECK(p.norm > RMS || workspace_for(&p, NULL, &modulated) <=
                                  bound + (size_t)(elements * format_of(type).bytes / 8 +
                                                   16 * shape[0] * shape[axis]));
        const size_t bytes = workspace_for(&p, &forward, NULL);
        CHECK(bytes <= (p.norm <= RMS && axis == 2 && shape[2] <= 8192 ? 0 : bound));
        CHECK_THAT(workspace_for(&p, NULL, &backward) <= bound,
                   "norm %d of %lld x %lld x %lld, axis %d", p.norm, (long long)shape[0],
                   (long long)shape[1], (long long)shape[2], axis);
    }
}

// ---- Past 32 bits ----

TEST(rows_that_lie_two_to_the_31_elements_apart) {
    const int64_t apart = INT64_C(1) << 31;
    float *data = copy_to_gpu(NULL, (size_t)(apart + 2) * sizeof(float));
    for (int64_t i = 0; i < 2; i++)
        CUDA(cudaMemcpy(data + i * apart, row, sizeof row, cudaMemcpyDefault));
    const normkit_context context = normkit_make_cuda_context(NULL, NULL, 0);
    normkit_forward_args args = normkit_make_forward_args(0);
    args.x = args.y =
        normkit_make_tensor(NORMKIT_F32, data, 2, (int64_t[]){2, 2}, (int64_t[]){apart, 1});
    CHECK(normkit_layer_norm(&context, &args) == NORMKIT_OK);
    CHECK(holds(data, normalized_row) && holds(data + apart, normalized_row));
    CUDA(cudaFree(data));
}

// Every norm of alternating 1 and 3 is alternating -1 and 1.
TEST(slow_tensor_past_two_to_the_31_elements) {
    enum { WIDTH = 256, ONE = 0x3f80, MINUS_ONE = 0xbf80, THREE = 0x4040, WORKSPACE = 1 << 29 };
    const int64_t rows = (1 << 23) + 2, count = rows * WIDTH;
    uint16_t *host = allocate(count, 2), *data = copy_to_gpu(NULL, (size_t)count * 2);
    const normkit_context context =
        normkit_make_cuda_context(NULL, copy_to_gpu(NULL, WORKSPACE), WORKSPACE);
    for (int round = 0; round < 3; round++) {
        for (int64_t i = 0; i < count; i++)
            host[i] = (i + i / WIDTH) % 2 ? THREE : ONE;
        CUDA(cudaMemcpy(data, host, (size_t)count * 2, cudaMemcpyDefault));
        normkit_forward_args args = normkit_make_forward_args(0);
        args.x = args.y = round == 1 ? NORMKIT_TENSOR(NORMKIT_BF16, data, count)
                                     : NORMKIT_TENSOR(NORMKIT_BF16, data, rows, WIDTH);
        CHECK((round == 2 ? normkit_batch_norm : normkit_layer_norm)(&context, &args) ==
              NORMKIT_OK);
        CUDA(cudaMemcpy(host, data, (size_t)count * 2, cudaMemcpyDefault));
        int64_t wrong = 0;
        for (int64_t i = 0; i < count; i++)
            wrong += host[i] != ((i + i / WIDTH) % 2 ? ONE : MINUS_ONE);
        CHECK_THAT(wrong == 0, "round %d has wrong elements", round);
    }
    CUDA(cudaFree(context.workspace));
    CUDA(cudaFree(data));
    free(host);
}
