// A refused call names the argument and the cause, and writes nothing.
#include <stdio.h>
#include <stdlib.h>

#include "check.h"
#include "formats.h"
#include "prepared.h"
#include "shares.h"

enum { SAMPLES = 2, CHANNELS = 6, PLANE = 4, ELEMENTS = SAMPLES * CHANNELS * PLANE };

static struct memory {
    float x[ELEMENTS], y[ELEMENTS], dy[ELEMENTS], a[ELEMENTS], b[ELEMENTS];
} memory, before;

#define F32(data, ...) NORMKIT_TENSOR(NORMKIT_F32, data, __VA_ARGS__)
#define IMAGE(data) F32(data, SAMPLES, CHANNELS, PLANE)

static normkit_forward_args forward_args(void) {
    for (int i = 0; i < ELEMENTS; i++)
        memory.x[i] = memory.y[i] = memory.dy[i] = memory.a[i] = memory.b[i] =
            (float)(1 + i * i % 7);
    before = memory;
    return (normkit_forward_args){.size = sizeof(normkit_forward_args),
                                  .eps = 1e-5,
                                  .x = IMAGE(memory.x),
                                  .y = IMAGE(memory.y)};
}

static normkit_backward_args backward_args(void) {
    const normkit_forward_args forward = forward_args();
    return (normkit_backward_args){.size = sizeof(normkit_backward_args),
                                   .eps = 1e-5,
                                   .x = forward.x,
                                   .dy = IMAGE(memory.dy),
                                   .dx = forward.y};
}

static bool nothing_written(void) {
    return memcmp((const char *)&memory, (const char *)&before, sizeof memory) == 0;
}

static void check_refused(int line, normkit_status status, const char *text) {
    if (status == NORMKIT_OK || !strstr(normkit_last_error(), text) || !nothing_written())
        report_failure(__FILE__, line, "status %d and \"%s\", instead of a clean \"%s\"", status,
                       normkit_last_error(), text);
}

// Changes good arguments, and expects an error that contains `text`.
#define REFUSES(direction, function, text, ...)                                                    \
    do {                                                                                           \
        normkit_##direction##_args a = direction##_args();                                         \
        __VA_ARGS__;                                                                               \
        check_refused(__LINE__, normkit_##function(NULL, &a), text);                               \
    } while (0)

TEST(malformed_views_are_refused) {
    REFUSES(forward, layer_norm, "x is required", a.x = (normkit_tensor){0});
    REFUSES(forward, layer_norm, "y is required", a.y = (normkit_tensor){0});
    REFUSES(forward, layer_norm, "x has elements, but its data is NULL", a.x.data = NULL);
    REFUSES(forward, layer_norm, "y has dtype 11", a.y.dtype = 11);
    REFUSES(forward, layer_norm, "x has rank 9", a.x = F32(memory.x, 1, 1, 1, 1, 1, 1, 1, 1, 1));
    REFUSES(forward, layer_norm, "x has rank -1", a.x.rank = -1);
    REFUSES(forward, layer_norm, "x has a negative extent", a.x.shape[0] = -2);
    REFUSES(forward, layer_norm, "x is too large", a.x = F32(memory.x, INT64_MAX, INT64_MAX));
    REFUSES(forward, layer_norm, "x is too large", a.x.strides[0] = INT64_MIN);
    REFUSES(forward, layer_norm, "x is too large", a.x = F32(memory.x, 1LL << 32, 1LL << 32));
    REFUSES(forward, layer_norm, "x is too large", a.x = F32(memory.x, 0, 1LL << 32, 1LL << 32));
    REFUSES(forward, layer_norm, "x runs off the end", a.x.strides[0] = -(1LL << 56));
    REFUSES(forward, layer_norm, "x has an extension", a.x.extension = &a);
    REFUSES(backward, layer_norm_backward, "dy is required", a.dy = (normkit_tensor){0});
}

TEST(mismatched_shapes_are_refused) {
    REFUSES(forward, layer_norm, "y has shape (2, 24), but x has shape (2, 6, 4)",
            a.y = F32(memory.y, 2, 24));
    REFUSES(forward, layer_norm, "weight has shape (5), but x of shape (2, 6, 4) needs (4)",
            a.weight = F32(memory.a, 5));
    REFUSES(forward, layer_norm, "bias has shape (4, 6)", a.axes = 6, a.bias = F32(memory.a, 4, 6));
    REFUSES(forward, rms_norm, "rstd has shape (6, 2)", a.rstd = F32(memory.a, 6, 2));
    REFUSES(forward, layer_norm, "axes names axis 3, but x has rank 3", a.axes = NORMKIT_AXIS(3));
    REFUSES(forward, layer_norm, "x has no axis", a.x.rank = a.y.rank = 0);
    REFUSES(forward, batch_norm, "x needs a sample axis and a channel axis",
            a.x = a.y = F32(memory.x, 4));
    REFUSES(forward, batch_norm, "axes must name one channel axis", a.axes = 6);
    REFUSES(forward, instance_norm, "channel axis cannot be axis 0", a.axes = NORMKIT_AXIS(0));
    REFUSES(forward, group_norm, "groups is 4, but must be a positive divisor of x's 6 channels",
            a.groups = 4);
    REFUSES(forward, group_norm, "groups is 0", a.groups = 0);
    REFUSES(backward, group_norm_backward, "mean has shape (6)", a.groups = 2,
            a.mean = F32(memory.a, 6));
    REFUSES(backward, layer_norm_backward, "dbias has shape (6)", a.dweight = F32(memory.a, 4),
            a.dbias = F32(memory.b, 6));
}

TEST(misplaced_options_are_refused) {
    REFUSES(forward, layer_norm, "eps is -1", a.eps = -1);
    REFUSES(forward, layer_norm, "eps is nan", a.eps = NAN);
    REFUSES(forward, layer_norm, "flags is 0x400", a.flags = 0x400);
    REFUSES(forward, layer_norm, "for backward only", a.flags = NORMKIT_ACCUMULATE);
    REFUSES(forward, layer_norm, "only group norm has groups", a.groups = 2);
    REFUSES(forward, rms_norm, "RMS norm has no mean", a.mean = F32(memory.a, 12));
    REFUSES(forward, layer_norm, "only batch and instance norm", a.flags = NORMKIT_INFERENCE);
    REFUSES(forward, layer_norm, "running_var is given", a.running_var = F32(memory.a, 4));
    REFUSES(backward, batch_norm_backward, "only in inference", a.running_mean = F32(memory.a, 6));
    REFUSES(backward, layer_norm_backward, "dx_addend is given, but dx is not", a.dx_addend = a.dx,
            a.dx.data = NULL);
}

TEST(wrong_running_statistics_are_refused) {
    REFUSES(forward, batch_norm, "running_mean is required in inference",
            a.flags = NORMKIT_INFERENCE);
    REFUSES(forward, batch_norm, "running_var is required in inference",
            a.flags = NORMKIT_INFERENCE, a.running_mean = F32(memory.a, 6));
    REFUSES(forward, batch_norm, "running_var has shape (5)", a.running_mean = F32(memory.a, 6),
            a.running_var = F32(memory.b, 5));
    REFUSES(forward, batch_norm, "momentum is inf", a.running_mean = F32(memory.a, 6),
            a.momentum = INFINITY);
    REFUSES(forward, batch_norm, "running_var needs more than one value",
            a.x = a.y = F32(memory.x, 1, 6), a.running_var = F32(memory.a, 6));
    REFUSES(forward, instance_norm, "running_var needs more than one value",
            a.x = a.y = F32(memory.x, 2, 6, 1), a.running_var = F32(memory.a, 6));
}

TEST(wrong_padding_is_refused) {
    static const char bytes[ELEMENTS];
    static const int64_t lengths[] = {1, PLANE, -1, PLANE + 1};
    const normkit_tensor mask = NORMKIT_TENSOR(NORMKIT_BOOL, bytes, PLANE),
                         good = NORMKIT_TENSOR(NORMKIT_I64, lengths, 2);
    REFUSES(forward, batch_norm, "x has the wrong dtype", a.x.dtype = NORMKIT_I32);
    REFUSES(forward, batch_norm, "weight has the wrong dtype",
            a.weight = NORMKIT_TENSOR(NORMKIT_BOOL, bytes, 6));
    REFUSES(forward, batch_norm, "mask has the wrong dtype", a.mask = F32(memory.a, PLANE));
    REFUSES(forward, batch_norm, "mask has shape (2, 4), which does not broadcast",
            a.mask = NORMKIT_TENSOR(NORMKIT_BOOL, bytes, 2, 4));
    REFUSES(forward, batch_norm, "y overlaps mask", a.mask = mask, a.mask.data = memory.y);
    REFUSES(forward, batch_norm, "exclude each other", a.mask = mask, a.lengths = good);
    REFUSES(forward, layer_norm, "lengths is given, but only group", a.lengths = good);
    REFUSES(forward, batch_norm, "lengths has shape (3)", a.lengths = good, a.lengths.shape[0] = 3);
    REFUSES(forward, batch_norm, "length_axis is 1", a.lengths = good, a.length_axis = 1);
    REFUSES(forward, batch_norm, "lengths needs axes", a.lengths = good,
            a.x = a.y = F32(memory.x, 2, 6));
    REFUSES(forward, instance_norm, "lengths[1] is -1", a.lengths = good,
            a.lengths.data = lengths + 1);
    REFUSES(backward, batch_norm_backward, "lengths[1] is 5, but must lie between 0 and 4",
            a.lengths = good, a.lengths.strides[0] = 3);
}

TEST(wrong_quantizing_and_dropout_are_refused) {
    static const int64_t one;
    const normkit_tensor seed = NORMKIT_TENSOR(NORMKIT_I64, &one, 1), scales = F32(memory.a, 12);
    REFUSES(forward, rms_norm, "y_scales is required", a.y.dtype = NORMKIT_I8);
    REFUSES(forward, rms_norm, "y_scales is given, but only", a.y_scales = scales);
    REFUSES(forward, batch_norm, "a quantized y is given, but only layer",
            a.y.dtype = NORMKIT_E4M3);
    REFUSES(forward, rms_norm, "block_size is 3", a.y.dtype = NORMKIT_I8, a.y_scales = scales,
            a.block_size = 3);
    REFUSES(forward, rms_norm, "y_scales has shape (12)", a.y.dtype = NORMKIT_I8,
            a.y_scales = scales, a.block_size = 2);
    REFUSES(forward, rms_norm, "y overlaps x", a.y = a.x, a.y.dtype = NORMKIT_I8,
            a.y_scales = scales);
    REFUSES(forward, rms_norm, "dropout is nan", a.dropout = NAN);
    REFUSES(forward, rms_norm, "residual is not given", a.dropout = 0.5, a.seed = seed);
    REFUSES(backward, rms_norm_backward, "seed is required", a.dropout = 0.5);
    REFUSES(backward, rms_norm_backward, "seed has the wrong dtype", a.seed = F32(memory.a, 1));
}

TEST(misplaced_fusions_are_refused) {
    REFUSES(forward, batch_norm, "residual is given, but only layer", a.residual = IMAGE(memory.a));
    REFUSES(forward, rms_norm, "sum is given, but residual is not", a.sum = IMAGE(memory.a));
    REFUSES(forward, rms_norm, "sum has shape (2, 6, 4)", a.x = a.y = F32(memory.x, 0, 4),
            a.sum = IMAGE(memory.a));
    REFUSES(forward, rms_norm, "residual has shape (4)", a.residual = F32(memory.a, 4));
    REFUSES(forward, rms_norm, "y overlaps sum", a.residual = IMAGE(memory.a), a.sum = a.y);
    REFUSES(forward, layer_norm,
            "scale has shape (4), but x of shape (2, 6, 4) needs 2 samples of (4)",
            a.scale = F32(memory.a, 4));
    REFUSES(forward, layer_norm, "shift has shape (2, 6, 4)", a.shift = IMAGE(memory.a));
    REFUSES(forward, layer_norm, "must hold the samples", a.axes = 1,
            a.scale = F32(memory.a, 2, 2));
    REFUSES(forward, batch_norm, "NORMKIT_ZERO_CENTERED", a.flags = NORMKIT_ZERO_CENTERED);
    REFUSES(forward, batch_norm, "round_to is given", a.round_to = NORMKIT_BF16);
    REFUSES(forward, rms_norm, "round_to is 5", a.round_to = 5);
    REFUSES(forward, batch_norm, "gate is given, but only layer", a.gate = a.x);
    REFUSES(forward, rms_norm, "shortcut is given, but only group", a.shortcut = a.x);
    REFUSES(forward, rms_norm, "gate_activation is 1", a.gate_activation = NORMKIT_RELU);
    REFUSES(forward, rms_norm, "group_size is 1000, but must be a positive divisor",
            a.group_size = 1000);
    REFUSES(forward, rms_norm, "group_size is -1", a.group_size = -1);
    REFUSES(forward, batch_norm, "group_size is given, but only layer", a.group_size = 1);
    REFUSES(forward, layer_norm, "only RMS norm has it", a.flags = NORMKIT_L2);
    REFUSES(forward, rms_norm, "exclude each other",
            a.flags = NORMKIT_L2 | NORMKIT_L2_EPS_UNDER_ROOT);
    REFUSES(backward, rms_norm_backward, "dgate is given, but gate is not", a.dgate = a.dx);
    REFUSES(backward, layer_norm_backward, "bias is required with gate", a.gate = a.x);
    REFUSES(forward, batch_norm, "activation is 6", a.activation = 6);
    REFUSES(forward, batch_norm, "only a leaky ReLU", a.negative_slope = 0.1);
    REFUSES(forward, batch_norm, "negative_slope is nan", a.activation = NORMKIT_LEAKY_RELU,
            a.negative_slope = NAN);
    REFUSES(backward, batch_norm_backward, "rstd must be f64", a.activation = NORMKIT_SILU,
            a.rstd = F32(memory.a, 6));
    REFUSES(backward, rms_norm_backward, "y is given, but so is x", a.y = a.x);
    REFUSES(backward, rms_norm_backward, "rstd is required", a.y = a.x, a.x.data = NULL,
            a.flags = NORMKIT_NO_BIAS | NORMKIT_NO_SHIFT);
    REFUSES(backward, rms_norm_backward, "dresidual is given, but dx is not", a.dresidual = a.dx,
            a.dx.data = NULL);
    REFUSES(backward, rms_norm_backward, "dscale overlaps scale", a.flags = NORMKIT_NO_BIAS,
            a.scale = a.dscale = F32(memory.a, 2, 4));
}

TEST(a_forgotten_bias_or_shift_is_refused) {
    const normkit_tensor rstd = F32(memory.b, 12), samples = F32(memory.a, 2, 4);
    REFUSES(backward, group_norm_backward, "bias is required with an activation", a.groups = 2,
            a.activation = NORMKIT_SILU);
    REFUSES(backward, instance_norm_backward, "NORMKIT_NO_BIAS", a.activation = NORMKIT_RELU);
    REFUSES(backward, batch_norm_backward, "NORMKIT_NO_BIAS", a.activation = NORMKIT_RELU);
    REFUSES(backward, batch_norm_gradient_sums, "NORMKIT_NO_BIAS", a.activation = NORMKIT_RELU);
    REFUSES(backward, layer_norm_backward, "bias is required with dscale", a.dscale = samples);
    REFUSES(backward, rms_norm_backward, "bias is required with y", a.y = a.x, a.x.data = NULL,
            a.rstd = rstd, a.flags = NORMKIT_NO_SHIFT);
    REFUSES(backward, layer_norm_backward, "shift is required with y", a.y = a.x, a.x.data = NULL,
            a.rstd = rstd, a.flags = NORMKIT_NO_BIAS);
    REFUSES(backward, layer_norm_backward, "bias is given, but flags has NORMKIT_NO_BIAS",
            a.bias = F32(memory.a, 4), a.flags = NORMKIT_NO_BIAS);
    REFUSES(backward, layer_norm_backward, "shift is given, but flags has NORMKIT_NO_SHIFT",
            a.shift = samples, a.flags = NORMKIT_NO_SHIFT);
}

#define F64(data, ...) NORMKIT_TENSOR(NORMKIT_F64, data, __VA_ARGS__)

TEST(wrong_steps_across_processes_are_refused) {
    const normkit_tensor moments = F64(memory.a, 4, 6), sums = F64(memory.b, 2, 6);
    const normkit_tensor parts = F64(memory.a, 1, 4, 6);
    REFUSES(forward, batch_norm_moments, "moments is required", (void)0);
    REFUSES(forward, batch_norm_moments, "moments must be f64", a.moments = F32(memory.a, 4, 6));
    REFUSES(forward, batch_norm, "moments has shape (2, 6), but needs (4, 6)", a.moments = sums);
    REFUSES(forward, instance_norm, "only batch norm", a.moments = moments);
    REFUSES(forward, batch_norm, "moments takes its place", a.moments = moments,
            a.mean = F32(memory.b, 6));
    REFUSES(forward, batch_norm, "inference has only", a.moments = moments,
            a.flags = NORMKIT_INFERENCE);
    REFUSES(backward, batch_norm_backward, "gradient_sums is required", a.moments = moments);
    REFUSES(backward, batch_norm_backward, "moments is required", a.gradient_sums = sums);
    REFUSES(backward, batch_norm_gradient_sums, "moments is required", a.gradient_sums = sums);
    check_refused(__LINE__, normkit_batch_norm_merge_moments(NULL, &moments, &moments),
                  "parts has shape (4, 6), but needs (parts, 4, 6)");
    check_refused(__LINE__, normkit_batch_norm_merge_moments(NULL, &parts, &moments),
                  "moments overlaps parts");
    check_refused(__LINE__, normkit_batch_norm_merge_moments(NULL, NULL, &moments),
                  "parts is NULL");
}

TEST(overlaps_are_refused) {
    REFUSES(forward, layer_norm, "y overlaps x without being the same view",
            a.y = IMAGE(memory.x + 1));
    REFUSES(forward, layer_norm, "y overlaps x", a.y = a.x, a.y.dtype = NORMKIT_BF16);
    REFUSES(forward, layer_norm, "y overlaps weight", a.weight = F32(memory.y + 44, 4));
    REFUSES(forward, layer_norm, "rstd overlaps mean", a.mean = a.rstd = F32(memory.a, 12));
    REFUSES(forward, layer_norm, "y is an output, but its elements overlap", a.y.strides[0] = 0);
    REFUSES(forward, layer_norm, "y is an output, but its elements overlap", a.y.strides[1] = 3);
    REFUSES(backward, layer_norm_backward, "dweight overlaps weight",
            a.weight = a.dweight = F32(memory.a, 4));
}

TEST(blocks_of_columns_may_interleave) {
    normkit_forward_args a = forward_args();
    a.x = a.y =
        normkit_make_tensor(NORMKIT_F32, memory.x, 2, (int64_t[]){12, 2}, (int64_t[]){4, 1});
    a.y.data = memory.x + 1;
    check_refused(__LINE__, normkit_rms_norm(NULL, &a), "y overlaps x");
    a.y.data = memory.x + 2;
    CHECK(normkit_rms_norm(NULL, &a) == NORMKIT_OK);
    CHECK(memory.x[1] == 2 && fabs(memory.x[3] - 2 / sqrt(2.5)) < 1e-5);
}

TEST(structs_from_older_and_newer_headers) {
    struct {
        normkit_forward_args known;
        int64_t unknown;
    } newer = {forward_args(), 1};
    newer.known.size = sizeof newer;
    CHECK(normkit_layer_norm(NULL, &newer.known) == NORMKIT_UNSUPPORTED && nothing_written());
    newer.unknown = 0;
    CHECK(normkit_layer_norm(NULL, &newer.known) == NORMKIT_OK && !nothing_written());
    const float expected = memory.y[5];

    normkit_forward_args older = forward_args();
    older.size = offsetof(normkit_forward_args, weight);
    older.weight = F32(memory.a, 1000); // past the end, so never read
    CHECK(normkit_layer_norm(NULL, &older) == NORMKIT_OK && memory.y[5] == expected);

    REFUSES(forward, layer_norm, "args->size is 0", a.size = 0);
    check_refused(__LINE__, normkit_layer_norm(NULL, NULL), "args is NULL");
    check_refused(__LINE__, normkit_layer_norm(&(normkit_context){0}, &older),
                  "context->size is 0");
    const normkit_context no_threads = normkit_make_context(normkit_pool_run, NULL, 0);
    check_refused(__LINE__, normkit_layer_norm(&no_threads, &older), "context->threads is 0");
}

TEST(a_back_end_that_is_not_there_is_refused) {
    const normkit_forward_args args = forward_args();
    normkit_context context = normkit_make_cuda_context(NULL, NULL, 0);
    const normkit_status status = normkit_check_cuda();
    const char *cause = status == NORMKIT_OK            ? "x is in host memory"
                        : status == NORMKIT_UNSUPPORTED ? "built without CUDA"
                                                        : "could not find a GPU";
    check_refused(__LINE__, normkit_layer_norm(&context, &args), cause);
    context.backend = 7;
    check_refused(__LINE__, normkit_layer_norm(&context, &args), "context->backend is 7");
}

TEST(a_short_workspace_is_refused) {
    enum { WIDTH = 16384 };
    float *data = allocate(WIDTH, sizeof(float));
    data[0] = 1;
    normkit_forward_args a = normkit_make_forward_args(0);
    a.x = a.y = F32(data, WIDTH);
    size_t needed = 0;
    normkit_context context = {.size = sizeof context, .workspace_query = &needed};
    CHECK(normkit_layer_norm(&context, &a) == NORMKIT_OK && needed > 0);
    context = (normkit_context){.size = sizeof context,
                                .workspace = allocate((int64_t)needed, 1),
                                .workspace_size = needed - 1};
    CHECK(normkit_layer_norm(&context, &a) == NORMKIT_INVALID_ARGUMENT);
    CHECK(strstr(normkit_last_error(), "workspace_size") && data[0] == 1);
    free(context.workspace);
    free(data);
}

TEST(a_workspace_that_overlaps_an_operand_is_refused) {
    normkit_backward_args backward = backward_args();
    normkit_forward_args forward = forward_args();
    backward.axes = NORMKIT_AXIS(1) | NORMKIT_AXIS(2); // such rows need no workspace
    backward.dweight = F32(memory.a + 4, CHANNELS, PLANE);
    normkit_context context = {.size = sizeof context, .workspace = memory.x, .workspace_size = 64};
    check_refused(__LINE__, normkit_rms_norm(&context, &forward), "workspace overlaps x");
    context.backend = NORMKIT_CUDA;
    check_refused(__LINE__, normkit_batch_norm(&context, &forward), "workspace overlaps x");
    context =
        (normkit_context){.size = sizeof context, .workspace = memory.a, .workspace_size = 20};
    check_refused(__LINE__, normkit_layer_norm_backward(&context, &backward),
                  "workspace overlaps dweight");
    context.workspace_size = SIZE_MAX;
    check_refused(__LINE__, normkit_layer_norm_backward(&context, &backward), "workspace_size is");
    context.workspace_size = 16;
    CHECK(normkit_layer_norm_backward(&context, &backward) == NORMKIT_OK);
}

TEST(a_large_workspace_is_taken) {
    enum { BYTES = 64 << 20 };
    const normkit_forward_args args = forward_args();
    const normkit_context context = {
        .size = sizeof context, .workspace = allocate(BYTES, 1), .workspace_size = BYTES};
    CHECK(normkit_layer_norm(&context, &args) == NORMKIT_OK);
    free(context.workspace);
}

TEST(the_version_agrees_with_its_numbers) {
    char text[32];
    (void)snprintf(text, sizeof text, "%d.%d.%d", NORMKIT_VERSION_MAJOR, NORMKIT_VERSION_MINOR,
                   NORMKIT_VERSION_PATCH);
    CHECK_THAT(strcmp(text, normkit_version()) == 0, "the version is %s, not %s", normkit_version(),
               text);
}

// ---- Prepared calls and shares ----

#define REFUSED(text, status) check_refused(__LINE__, status, text)

TEST(a_refused_preparation_leaves_the_prepared_call_as_it_was) {
    normkit_forward_args a = forward_args();
    normkit_backward_args b = backward_args();
    normkit_prepared prepared = {0};
    CHECK(normkit_prepare(&prepared, NORMKIT_LAYER_NORM, NULL, &a) == NORMKIT_OK);
    const normkit_prepared good = prepared;
    const normkit_context context = normkit_make_share_context(2, 2, forbidden_barrier, NULL);

    REFUSED("prepared is NULL", normkit_prepare(NULL, NORMKIT_RMS_NORM, NULL, &a));
    REFUSED("args is NULL", normkit_prepare(&prepared, NORMKIT_RMS_NORM, NULL, NULL));
    REFUSED("args is NULL", normkit_prepare_backward(&prepared, NORMKIT_RMS_NORM, NULL, NULL));
    REFUSED("norm is 0", normkit_prepare(&prepared, 0, NULL, &a));
    REFUSED("norm is 6", normkit_prepare_backward(&prepared, 6, NULL, &b));
    REFUSED("context->share is 2", normkit_prepare(&prepared, NORMKIT_RMS_NORM, &context, &a));
    a.weight = F32(memory.a, PLANE + 1);
    REFUSED("weight has shape (5)", normkit_prepare(&prepared, NORMKIT_RMS_NORM, NULL, &a));
    b.size = 8;
    REFUSED("args->size is 8", normkit_prepare_backward(&prepared, NORMKIT_RMS_NORM, NULL, &b));
    CHECK(memcmp(&prepared, &good, sizeof good) == 0);
}

// Changes a good run's addresses `at` or context `c`.
#define RUN_REFUSES(text, ...)                                                                     \
    do {                                                                                           \
        normkit_addresses at = addresses;                                                          \
        normkit_context c = context;                                                               \
        __VA_ARGS__;                                                                               \
        REFUSED(text, normkit_run(&prepared, &c, &at));                                            \
    } while (0)

TEST(a_run_checks_its_addresses_and_context) {
    normkit_forward_args a = forward_args();
    a.weight = F32(memory.a, PLANE);
    const normkit_addresses addresses = addresses_of(&a, NULL);
    const normkit_context context = normkit_make_context(NULL, NULL, 1);
    normkit_prepared prepared = {0};
    REFUSED("prepared is NULL", normkit_run(NULL, NULL, &addresses));
    REFUSED("not a prepared call", normkit_run(&prepared, NULL, &addresses));
    CHECK(normkit_prepare(&prepared, NORMKIT_RMS_NORM, NULL, &a) == NORMKIT_OK);

    REFUSED("addresses is NULL", normkit_run(&prepared, NULL, NULL));
    RUN_REFUSES("addresses->size is 0", at.size = 0);
    RUN_REFUSES("x has elements, but its data is NULL", at.x = NULL);
    RUN_REFUSES("y has elements, but its data is NULL", at.y = NULL);
    RUN_REFUSES("weight has elements, but its data is NULL", at.weight = NULL);
    RUN_REFUSES("bias has an address, but the call was prepared without", at.bias = memory.b);
    RUN_REFUSES("dx has an address, but the call was prepared without", at.dx = memory.b);
    RUN_REFUSES("y overlaps x without being the same view", at.y = memory.x + 1);
    RUN_REFUSES("y overlaps weight", at.weight = memory.y);
    RUN_REFUSES("context->workspace overlaps y", c.workspace = memory.y, c.workspace_size = 8);
    RUN_REFUSES("context->backend is not the one", c.backend = NORMKIT_CUDA);
    RUN_REFUSES("context->share is 1", c.barrier = forbidden_barrier, c.share = 1);
    const struct {
        normkit_addresses known;
        const void *newer;
    } newer = {{sizeof newer, memory.x, memory.y, memory.a}, memory.b};
    REFUSED("addresses sets a field", normkit_run(&prepared, NULL, &newer.known));

    size_t needed = 1;
    normkit_context query = context;
    query.workspace_query = &needed;
    CHECK(normkit_run(&prepared, &query, &addresses) == NORMKIT_OK && nothing_written());
    CHECK(needed == 0);
    CHECK(normkit_run(&prepared, NULL, &addresses) == NORMKIT_OK && !nothing_written());
}

TEST(bad_shares_are_refused) {
    const normkit_forward_args a = forward_args();
    normkit_context c = normkit_make_share_context(-1, 3, forbidden_barrier, NULL);
    REFUSED("context->share is -1, but there are 3", normkit_layer_norm(&c, &a));
    c.share = 3;
    REFUSED("context->share is 3, but there are 3", normkit_layer_norm(&c, &a));
    c.share = c.threads = 0;
    REFUSED("context->share is 0, but there are 0", normkit_layer_norm(&c, &a));
    c.threads = 3;
    c.parallel_for = normkit_pool_run;
    REFUSED("context->barrier is set", normkit_layer_norm(&c, &a));
    c.parallel_for = NULL;
    c.backend = NORMKIT_CUDA;
    REFUSED("context->barrier is set", normkit_layer_norm(&c, &a));
    c = normkit_make_share_context(1, 3, NULL, NULL);
    REFUSED("context->barrier is NULL", normkit_layer_norm(&c, &a));
}

// Even one that would have no work, and before any barrier.
TEST(every_share_refuses_a_short_workspace_or_an_overlap) {
    enum { SHARES = 16 };
    normkit_backward_args a = backward_args();
    const int64_t shape[] = {2048, ELEMENTS}, repeated[] = {0, 1};
    a.x = normkit_make_tensor(NORMKIT_F32, memory.x, 2, shape, repeated);
    a.dy = normkit_make_tensor(NORMKIT_F32, memory.dy, 2, shape, repeated);
    a.dx = (normkit_tensor){0};
    a.dweight = F32(memory.a, ELEMENTS);
    normkit_backward_args overlapping = a;
    overlapping.dweight.data = memory.x;
    const normkit_addresses addresses = addresses_of(NULL, &a);

    size_t needed = 0;
    normkit_prepared prepared;
    normkit_context query = normkit_make_context(NULL, NULL, SHARES);
    query.workspace_query = &needed;
    CHECK(normkit_prepare_backward(&prepared, NORMKIT_LAYER_NORM, &query, &a) == NORMKIT_OK);
    CHECK(needed > 0);
    void *workspace = allocate((int64_t)needed, 1);
    for (int share = 0; share < SHARES; share++) {
        normkit_context context =
            normkit_make_share_context(share, SHARES, forbidden_barrier, NULL);
        REFUSED("context->workspace is NULL", normkit_layer_norm_backward(&context, &a));
        REFUSED("context->workspace is NULL", normkit_run(&prepared, &context, &addresses));
        context.workspace = workspace;
        context.workspace_size = needed - 1;
        REFUSED("context->workspace_size is", normkit_layer_norm_backward(&context, &a));
        REFUSED("context->workspace_size is", normkit_run(&prepared, &context, &addresses));
        context.workspace_size = needed;
        REFUSED("dweight overlaps x", normkit_layer_norm_backward(&context, &overlapping));
        RUN_REFUSES("dweight overlaps x", at.dweight = memory.x);
    }
    free(workspace);
}
