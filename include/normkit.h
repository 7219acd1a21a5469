// normkit: the normalization layers of neural networks. This header is the whole contract.
//
// Every norm reduces some axes of x to statistics, then scales and shifts:
//
//     y = (x - mean) * rstd * weight + bias,    rstd = 1 / sqrt(biased variance + eps)
//
// RMSNorm takes the mean to be 0. A call looks like this:
//
//     normkit_forward_args args = normkit_make_forward_args(1e-5);
//     args.x = NORMKIT_TENSOR(NORMKIT_F32, x, rows, cols);
//     args.weight = NORMKIT_TENSOR(NORMKIT_F32, gamma, cols);
//     args.y = NORMKIT_TENSOR(NORMKIT_F32, y, rows, cols);
//     if (normkit_layer_norm(NULL, &args) != NORMKIT_OK)
//         puts(normkit_last_error());
//
// Calls are thread-safe and work after fork(). They never print or abort, and a refused call
// writes nothing. CPU results have the same bits for any thread count, alignment and instruction
// set.
#ifndef NORMKIT_H
#define NORMKIT_H

#include <stddef.h>
#include <stdint.h>

#define NORMKIT_VERSION "0.2.0"
#define NORMKIT_VERSION_MAJOR 0
#define NORMKIT_VERSION_MINOR 2
#define NORMKIT_VERSION_PATCH 0

// On Windows, a program that uses the DLL defines NORMKIT_DLL, as CMake's normkit::shared does.
#ifndef NORMKIT_API
#if !defined(_WIN32)
#define NORMKIT_API __attribute__((visibility("default")))
#elif defined(NORMKIT_DLL)
#define NORMKIT_API __declspec(dllimport)
#else
#define NORMKIT_API
#endif
#endif

#ifdef _MSC_VER
#define NORMKIT_INLINE __forceinline
#else
#define NORMKIT_INLINE __attribute__((always_inline)) inline
#endif

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors ----

typedef enum normkit_status {
    NORMKIT_OK = 0,
    NORMKIT_INVALID_ARGUMENT = 1,
    NORMKIT_OUT_OF_MEMORY = 2,
    NORMKIT_UNSUPPORTED = 3,  // a field or flag that only a newer library, or another build, knows
    NORMKIT_DEVICE_ERROR = 4, // from CUDA; earlier kernels of the call may have been launched
} normkit_status;

// Which argument of this thread's last refused call was wrong, and why. The text lasts until the
// thread's next refused call.
NORMKIT_API const char *normkit_last_error(void);

// ---- Tensors ----

// Each operand has its own type. Arithmetic is in f64 if an operand of x's shape is f64, and
// otherwise in f32; weight, bias, scale and shift are rounded to that type.
typedef enum normkit_dtype {
    NORMKIT_F32 = 1,
    NORMKIT_F16 = 2,
    NORMKIT_BF16 = 3,
    NORMKIT_F64 = 4,
    NORMKIT_I8 = 5,   // these three only for a quantized y
    NORMKIT_E4M3 = 6, // the "fn" kind, which has no infinity
    NORMKIT_E5M2 = 7,
    NORMKIT_BOOL = 8, // only for mask: a byte, which is true unless 0
    NORMKIT_I32 = 9,  // these two only for lengths and seed
    NORMKIT_I64 = 10,
} normkit_dtype;

#define NORMKIT_MAX_RANK 8

// A strided view of memory that the caller owns, at any alignment. An optional operand is absent
// when `data` is NULL.
//
// Views are embedded in the argument structs, so their size never changes. They grow through
// `extension`, which a later release may let point to a struct that starts with its size.
typedef struct normkit_tensor {
    const void *data; // const so that inputs need no cast; outputs are written through it
    int32_t dtype;    // a normkit_dtype
    int32_t rank;
    int64_t shape[NORMKIT_MAX_RANK];
    int64_t strides[NORMKIT_MAX_RANK]; // in elements; may be negative, and for inputs zero
    const void *extension;             // NULL
} normkit_tensor;

// A view with the given strides, or a row-major one if `strides` is NULL. Inlined, and set field by
// field, it is written straight to its place. gcc would otherwise also warn that an output is read.
static NORMKIT_INLINE normkit_tensor normkit_make_tensor(normkit_dtype dtype, const void *data,
                                                         int rank, const int64_t *shape,
                                                         const int64_t *strides) {
    normkit_tensor tensor;
    uint64_t packed = 1; // unsigned, so that an absurd shape lives to be refused by the call
    tensor.data = data;
    tensor.dtype = (int32_t)dtype;
    tensor.rank = rank;
    tensor.extension = NULL;
    tensor.shape[0] = tensor.shape[1] = tensor.shape[2] = tensor.shape[3] = 0;
    tensor.shape[4] = tensor.shape[5] = tensor.shape[6] = tensor.shape[7] = 0;
    tensor.strides[0] = tensor.strides[1] = tensor.strides[2] = tensor.strides[3] = 0;
    tensor.strides[4] = tensor.strides[5] = tensor.strides[6] = tensor.strides[7] = 0;
    for (int axis = rank <= NORMKIT_MAX_RANK ? rank : 0; axis-- > 0;) {
        tensor.shape[axis] = shape[axis];
        tensor.strides[axis] = strides ? strides[axis] : (int64_t)packed;
        packed *= (uint64_t)shape[axis];
    }
    return tensor;
}

// NORMKIT_TENSOR(dtype, data, extents...) is a row-major view, in C and in C++. The template only
// serves the macro.
#ifdef __cplusplus
extern "C++" template <typename... Extents>
NORMKIT_INLINE normkit_tensor normkit_make_row_major(normkit_dtype dtype, const void *data,
                                                     Extents... extents) {
    const int64_t shape[] = {static_cast<int64_t>(extents)...};
    return normkit_make_tensor(dtype, data, sizeof...(extents), shape, nullptr);
}
#define NORMKIT_TENSOR(dtype, data, ...) normkit_make_row_major(dtype, data, __VA_ARGS__)
#else
#define NORMKIT_TENSOR(dtype, data, ...)                                                           \
    normkit_make_tensor(dtype, data, (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)),    \
                        (const int64_t[]){__VA_ARGS__}, NULL)
#endif

#undef NORMKIT_INLINE

// ---- Where and how to run ----
//
// The context and argument structs start with their size and grow only at the end. Zero in a new
// field means "as before", so a program keeps working with a newer library.

typedef void (*normkit_task)(int64_t begin, int64_t end, void *arg);

// Calls `task` on ranges that cover [0, count) once, on any threads and in any order, and returns
// when all have finished. `count` is at most the context's `threads`.
typedef void (*normkit_parallel_for)(void *host, int64_t count, normkit_task task, void *arg);

// Returns when all threads that share a call have called it.
typedef void (*normkit_barrier)(void *host);

typedef enum normkit_backend {
    NORMKIT_CPU = 0,
    NORMKIT_CUDA = 1,
} normkit_backend;

// A NULL context runs on the calling thread and allocates any scratch memory that it needs.
//
// On a CPU, scratch memory is at most 4 MiB a thread plus a quarter of x's size, and usually far
// less: a forward LayerNorm of packed f32 rows and parameters takes under 128 KiB a thread.
// GroupNorm adds 320 bytes a thread for each channel of a group, and a modulated backward 16 for
// each element of scale, unless its samples are tokens or other short runs of rows without a
// group_size. group_size and a quantized y each add 128 a thread for each feature, and lengths 16
// for each channel of each sample.
// Calls use up to 50 KiB of stack, and so fit a thread that has 64.
typedef struct normkit_context {
    size_t size;                       // sizeof(normkit_context)
    normkit_parallel_for parallel_for; // NULL: the calling thread does all the work
    void *host;                        // passed to parallel_for
    int64_t threads;                   // how many ranges parallel_for runs at once
    void *workspace;                   // scratch memory, at any alignment; with it, a call
    size_t workspace_size;             //     allocates nothing. One call may use it at a time.
    size_t *workspace_query;           // if set, the call only checks its arguments and stores here
                                       //     the workspace_size that they need, which may be 0
    int64_t backend;                   // a normkit_backend
    void *stream;                      // CUDA: a cudaStream_t of the operands' GPU
    normkit_barrier barrier;           // if set, the call runs only one share of its work:
    int64_t share;                     //     this one, of `threads`
    const int32_t *device; // CUDA: if set, the operands' GPU, which the call then takes on trust
} normkit_context;

static inline normkit_context normkit_make_context(normkit_parallel_for parallel_for, void *host,
                                                   int64_t threads) {
    normkit_context context = {sizeof(normkit_context),
                               parallel_for,
                               host,
                               threads,
                               NULL,
                               0,
                               NULL,
                               NORMKIT_CPU,
                               NULL,
                               NULL,
                               0,
                               NULL};
    return context;
}

// For a host whose threads are already running. Each of them makes the same call, with its own
// `share`, from 0 to shares - 1. All use one workspace, at one address, unless a query answers
// 0. They call `barrier` equally often, and in a forward LayerNorm or RMSNorm of usual rows never.
// The results are whole when all have returned. A call that one share refuses, all do.
static inline normkit_context normkit_make_share_context(int64_t share, int64_t shares,
                                                         normkit_barrier barrier, void *host) {
    normkit_context context = normkit_make_context(NULL, host, shares);
    context.barrier = barrier;
    context.share = share;
    return context;
}

// With CUDA, the operands and the workspace lie on one GPU, or in managed memory. A call launches
// its kernels there and returns. It never allocates or waits, so a graph can capture it, and it is
// refused if it needs more workspace than it has. The workspace needs no clearing, and is in use
// until the stream has passed the call. A NULL stream is the legacy default stream, even in a host
// that was built with per-thread streams; that host passes cudaStreamPerThread.
//
// A forward LayerNorm of unmasked rows up to 8192 long needs no workspace. No call needs more than
// 40 MiB plus a quarter of x's size, plus 192 bytes for each statistic or, in GroupNorm, each
// channel of each sample. A modulated backward adds an eighth of x's size, and 16 for each element
// of scale. A quantized y adds 4 for each of its scales.
static inline normkit_context normkit_make_cuda_context(void *stream, void *workspace,
                                                        size_t workspace_size) {
    normkit_context context = normkit_make_context(NULL, NULL, 1);
    context.workspace = workspace;
    context.workspace_size = workspace_size;
    context.backend = NORMKIT_CUDA;
    context.stream = stream;
    return context;
}

// Threads for hosts that have none. A pool restarts its threads in a forked child. While it serves
// one caller, others do their work on their own threads.
typedef struct normkit_pool normkit_pool;

// `threads` counts the caller; 0 means OMP_NUM_THREADS, or else one for each CPU that the process
// may use, within its cgroup's quota. Returns NULL if `threads` is negative or memory is short,
// or if it is over 1 in a build without threads.
// Threads start when a call first needs them, and are not pinned as that caller may be.
NORMKIT_API normkit_pool *normkit_pool_create(int64_t threads);
NORMKIT_API void normkit_pool_destroy(normkit_pool *pool);          // ignores NULL
NORMKIT_API int64_t normkit_pool_threads(const normkit_pool *pool); // 1 for NULL
// A normkit_parallel_for, whose host is the pool.
NORMKIT_API void normkit_pool_run(void *pool, int64_t count, normkit_task task, void *arg);

static inline normkit_context normkit_make_pool_context(normkit_pool *pool) {
    return normkit_make_context(normkit_pool_run, pool, normkit_pool_threads(pool));
}

// ---- Arguments ----
//
// Shapes. y, residual, sum, gate, shortcut, their gradients, dx and dx_addend have x's shape. The
// others are as follows, give or take axes of extent 1, or are flat with as many elements.
//
//                      `axes` names               weight, bias, running_*    mean, rstd
//     layer, rms       the axes to normalize      those axes                 the other axes
//       with group_size                                                      those, then the groups
//     group            the channel axis           (channels)                 (samples, groups)
//     instance         the channel axis           (channels)                 (samples, channels)
//     batch            the channel axis           (channels)                 (channels)
//
// Samples lie along axis 0. The layout in memory is read from the strides, so a channels-last
// image may be given as (N, H, W, C) with NORMKIT_AXIS(3), or as (N, C, H, W) with its strides.
//
// Overlap. An output of x's shape may be the very same view as an input of that shape: y as x, sum
// as residual, dx as dy; but not sum as gate, nor dgate or dshortcut as dx_addend. Otherwise no
// output may share memory with itself or another operand, nor may the workspace, and the call
// checks that. Slices of one buffer may interleave, as two blocks of columns do.
//
// A statistic of no values has mean 0 and variance 0, and leaves running statistics as they were.

#define NORMKIT_AXIS(axis) (UINT32_C(1) << (axis))

typedef enum normkit_flags {
    // Backward: add to dweight, dbias, dscale and dshift instead of overwriting them.
    NORMKIT_ACCUMULATE = 1 << 0,
    // Batch and instance: normalize by running_mean and running_var, and leave them unchanged.
    NORMKIT_INFERENCE = 1 << 1,
    // Batch and instance, forward: track the biased variance (ONNX), not the unbiased (PyTorch).
    NORMKIT_BIASED_RUNNING_VAR = 1 << 2,
    // Layer and RMS: multiply by 1 + weight, as Gemma does.
    NORMKIT_ZERO_CENTERED = 1 << 3,
    // Backward: forward had no bias, or no shift. A backward that needs one of them is refused
    // unless it has that operand or its flag. Any call without the operand may set the flag.
    NORMKIT_NO_BIAS = 1 << 4,
    NORMKIT_NO_SHIFT = 1 << 5,
    // Layer and RMS: the gate multiplies the norm's input, as in Mamba-2, and not its output.
    NORMKIT_GATE_FIRST = 1 << 6,
    // RMS: divide by the length instead. rstd is 1 / max(sqrt(sum(x * x)), eps), as in PyTorch's
    // `normalize`; or with the second flag in place of the first, 1 / sqrt(sum(x * x) + eps).
    NORMKIT_L2 = 1 << 7,
    NORMKIT_L2_EPS_UNDER_ROOT = 1 << 8,
    // With a quantized y: y_scales is an input.
    NORMKIT_GIVEN_SCALES = 1 << 9,
} normkit_flags;

// Which norm takes which option. Each does a neighbour's work in the norm's own pass over memory,
// and any of a norm's may be combined. Backward must be given the same inputs and options as
// forward.
//
//                                                     layer, rms    group    instance, batch
//     x = x with dropout, before a residual               yes
//     s = x + residual, rounded to sum's type             yes
//     s = s * gate_activation(gate), if gate is first     yes
//     n = (s - mean) * rstd                               yes        yes           yes
//         of each group_size features                     yes
//         of the values that mask calls valid             yes        yes           yes
//         of the values within lengths                               yes           yes
//     n = n rounded to round_to                           yes
//     z = n * weight + bias                               yes        yes           yes
//     z = z * (1 + scale) + shift                         yes        yes
//     z = z + shortcut                                               yes           yes
//     y = activation(z)                                   yes        yes           yes
//     y = y * gate_activation(gate), unless it is first   yes
//     y = y / y_scales, if y has an 8-bit type            yes
//
// scale, shift and their gradients have an axis of samples, and then weight's shape. Gradients
// pass through the roundings unchanged.
//
// A shortcut, an activation and a gate that is not first are the epilogue. With one, backward finds
// z again, so mean and rstd must be f64. It does so to the bit if dy has y's type, and dx has x's.
// Without one, it may omit round_to.
//
// Padding. `mask` broadcasts to x as in NumPy, and is true for the valid values. Or `lengths` says
// how many of each sample's are valid along `length_axis`. A length that is negative or too long is
// refused, or on CUDA clamped. The rest is padding, which enters no statistic and no gradient,
// whatever it holds. There y and the gradients are 0, but a residual and dx_addend pass through.
// An instance with too few values for a running statistic is left out of its average.
//
// Quantizing is for forward only. y * y_scales is then near what an f32 y would be. Values round to
// nearest even and saturate. y_scales has an element for each block of each row: the block's
// largest magnitude over the type's largest value, which is 0 for zeros, and NaN if there is one.
// Given scales may also be a single element. A subnormal one counts as the least normal f32.
//
// Dropout makes each element of x 0 with that probability, and divides the rest by 1 - dropout.
// Which it keeps follows from the seed and the element's number alone, on any back end. The
// numbers go row by row, as if the normalized axes came last.

typedef enum normkit_activation {
    NORMKIT_NO_ACTIVATION = 0,
    NORMKIT_RELU = 1,
    NORMKIT_LEAKY_RELU = 2, // multiplies negative values by negative_slope
    NORMKIT_SILU = 3,       // z / (1 + exp(-z))
    NORMKIT_GELU = 4,       // z * (1 + erf(z / sqrt(2))) / 2
    NORMKIT_SIGMOID = 5,    // 1 / (1 + exp(-z))
} normkit_activation;

typedef struct normkit_forward_args {
    size_t size;    // sizeof(normkit_forward_args)
    double eps;     // added to the variance; 0 means 0
    uint32_t axes;  // NORMKIT_AXIS bits; 0 means the last axis (layer, rms) or axis 1 (the others)
    uint32_t flags; // normkit_flags
    int64_t groups; // group norm only; must divide the channels

    normkit_tensor x;
    normkit_tensor y;
    normkit_tensor weight; // optional: 1
    normkit_tensor bias;   // optional: 0
    normkit_tensor mean;   // optional output, for backward; RMSNorm has none
    normkit_tensor rstd;   // optional output, for backward

    // Batch and instance norm, each optional in training, where
    //     running = (1 - momentum) * running + momentum * (this batch's, averaged over instances).
    normkit_tensor running_mean;
    normkit_tensor running_var;
    double momentum; // 0 leaves them as they are, and 1 replaces them; PyTorch's default is 0.1

    // Fusions, each optional.
    normkit_tensor residual;
    normkit_tensor sum; // output; without it, s has the type that holds both x and residual
    normkit_tensor scale;
    normkit_tensor shift;
    int32_t round_to;   // a normkit_dtype, or 0
    int32_t activation; // a normkit_activation
    double negative_slope;

    normkit_tensor moments; // optional input or output; see "BatchNorm across processes"

    normkit_tensor gate;
    normkit_tensor shortcut;
    // Layer and RMS: if not 0, each run of so many features has a statistic of its own, as a head
    // does. It must divide the last normalized axis. weight still spans all features.
    int64_t group_size;
    int64_t gate_activation; // NORMKIT_SILU or NORMKIT_SIGMOID; 0 means the former

    normkit_tensor mask;
    normkit_tensor lengths;
    int64_t length_axis; // 0 means the last axis that is not the channels'
    double dropout;
    normkit_tensor seed;     // one i64; required with dropout
    normkit_tensor y_scales; // output, unless given; required with a quantized y
    int64_t block_size;      // must divide a row's features; 0 means all of them
} normkit_forward_args;

typedef struct normkit_backward_args {
    size_t size;    // sizeof(normkit_backward_args)
    double eps;     // as in forward
    uint32_t axes;  // as in forward
    uint32_t flags; // normkit_flags
    int64_t groups; // as in forward

    normkit_tensor x; // after a residual, the sum
    normkit_tensor dy;
    normkit_tensor weight;    // optional: 1
    normkit_tensor mean;      // optional: if mean or rstd is absent, both are computed again.
    normkit_tensor rstd;      //     f32 statistics are precise enough for all but f64 data.
    normkit_tensor dx;        // optional output
    normkit_tensor dx_addend; // optional: added to dx, as the sum's gradient is; may be dx itself
    normkit_tensor dweight;   // optional output
    normkit_tensor dbias;     // optional output

    // With NORMKIT_INFERENCE only, where they take the place of mean and rstd.
    normkit_tensor running_mean;
    normkit_tensor running_var;

    // Fusions, as in forward. bias is needed with an epilogue, dscale or y; and shift with y, or
    // with an epilogue after modulation. If forward had none, set NORMKIT_NO_BIAS or _NO_SHIFT.
    normkit_tensor bias;
    normkit_tensor scale;
    normkit_tensor shift;
    int32_t round_to;
    int32_t activation;
    double negative_slope;
    normkit_tensor dresidual; // optional output: dx again, for a residual of another type
    normkit_tensor dscale;    // optional output
    normkit_tensor dshift;    // optional output

    // Layer and RMS: forward's output, given in place of x, so that x need not be kept. It needs
    // rstd, and no mean. Gradients are as accurate as (y - bias) / weight, so keep x instead if a
    // weight may be 0, or tiny beside its bias. It cannot undo a gate or an activation.
    normkit_tensor y;

    // Optional; see "BatchNorm across processes".
    normkit_tensor moments;
    normkit_tensor gradient_sums; // the output of one step, and an input of the next

    // More fusions, as in forward.
    normkit_tensor gate;
    normkit_tensor shortcut;
    normkit_tensor dgate;     // optional output
    normkit_tensor dshortcut; // optional output
    int64_t group_size;
    int64_t gate_activation;
    normkit_tensor mask;
    normkit_tensor lengths;
    int64_t length_axis;
    double dropout; // acts on dx, and not on dresidual
    normkit_tensor seed;
} normkit_backward_args;

#ifdef __cplusplus
#define NORMKIT_ZEROED                                                                             \
    {}
#else
#define NORMKIT_ZEROED                                                                             \
    { 0 }
#endif

static inline normkit_forward_args normkit_make_forward_args(double eps) {
    normkit_forward_args args = NORMKIT_ZEROED;
    args.size = sizeof args;
    args.eps = eps;
    return args;
}

static inline normkit_backward_args normkit_make_backward_args(double eps) {
    normkit_backward_args args = NORMKIT_ZEROED;
    args.size = sizeof args;
    args.eps = eps;
    return args;
}

#undef NORMKIT_ZEROED

// A C compiler would copy the functions' results once more, which takes as long as a short row.
#ifndef __cplusplus
#define normkit_make_forward_args(value)                                                           \
    ((normkit_forward_args){.size = sizeof(normkit_forward_args), .eps = (value)})
#define normkit_make_backward_args(value)                                                          \
    ((normkit_backward_args){.size = sizeof(normkit_backward_args), .eps = (value)})
#endif

// ---- The norms ----

// One statistic for each position along the axes that are not normalized.
NORMKIT_API normkit_status normkit_layer_norm(const normkit_context *context,
                                              const normkit_forward_args *args);
NORMKIT_API normkit_status normkit_layer_norm_backward(const normkit_context *context,
                                                       const normkit_backward_args *args);

// As LayerNorm, without subtracting the mean.
NORMKIT_API normkit_status normkit_rms_norm(const normkit_context *context,
                                            const normkit_forward_args *args);
NORMKIT_API normkit_status normkit_rms_norm_backward(const normkit_context *context,
                                                     const normkit_backward_args *args);

// One statistic for each group of neighbouring channels in each sample.
NORMKIT_API normkit_status normkit_group_norm(const normkit_context *context,
                                              const normkit_forward_args *args);
NORMKIT_API normkit_status normkit_group_norm_backward(const normkit_context *context,
                                                       const normkit_backward_args *args);

// One statistic for each channel of each sample.
NORMKIT_API normkit_status normkit_instance_norm(const normkit_context *context,
                                                 const normkit_forward_args *args);
NORMKIT_API normkit_status normkit_instance_norm_backward(const normkit_context *context,
                                                          const normkit_backward_args *args);

// One statistic for each channel, over all samples.
NORMKIT_API normkit_status normkit_batch_norm(const normkit_context *context,
                                              const normkit_forward_args *args);
NORMKIT_API normkit_status normkit_batch_norm_backward(const normkit_context *context,
                                                       const normkit_backward_args *args);

// ---- Prepared calls ----
//
// Checking and planning a call takes longer than normalizing one token. An engine can do both once:
//
//     normkit_prepared prepared;
//     normkit_prepare(&prepared, NORMKIT_RMS_NORM, NULL, &args);
//     ...
//     normkit_run(&prepared, NULL, &(normkit_addresses){
//         .size = sizeof(normkit_addresses), .x = x, .weight = gamma, .y = y});

typedef enum normkit_norm {
    NORMKIT_LAYER_NORM = 1,
    NORMKIT_RMS_NORM = 2,
    NORMKIT_GROUP_NORM = 3,
    NORMKIT_INSTANCE_NORM = 4,
    NORMKIT_BATCH_NORM = 5,
} normkit_norm;

// It holds no address of the caller's, and needs no freeing. It may be copied within the process,
// and any number of threads may run it at once.
typedef struct normkit_prepared {
    uint64_t opaque[1024];
} normkit_prepared;

// The `data` of each operand of the same name.
typedef struct normkit_addresses {
    size_t size; // sizeof(normkit_addresses)
    const void *x, *y, *weight, *bias, *mean, *rstd, *running_mean, *running_var;
    const void *residual, *sum, *scale, *shift, *moments;
    const void *dy, *dx, *dx_addend, *dweight, *dbias, *dresidual, *dscale, *dshift, *gradient_sums;
    const void *gate, *shortcut, *dgate, *dshortcut, *mask, *lengths, *seed, *y_scales;
} normkit_addresses;

// These make all of a call's checks that need no address. Of an operand's `data` they note only
// whether it is NULL. Of the context they use `backend` and `threads`, and answer
// `workspace_query`.
NORMKIT_API normkit_status normkit_prepare(normkit_prepared *prepared, normkit_norm norm,
                                           const normkit_context *context,
                                           const normkit_forward_args *args);
NORMKIT_API normkit_status normkit_prepare_backward(normkit_prepared *prepared, normkit_norm norm,
                                                    const normkit_context *context,
                                                    const normkit_backward_args *args);

// Gives the bits of the unprepared call, and never allocates. It still checks the context, which
// must have the prepared back end and enough workspace; that just the prepared operands have
// addresses; and their overlap. It uses no more threads than it was prepared for.
NORMKIT_API normkit_status normkit_run(const normkit_prepared *prepared,
                                       const normkit_context *context,
                                       const normkit_addresses *addresses);

// ---- BatchNorm across processes ----
//
// Each process holds a part of the batch, which may be empty, and the host carries two small f64
// tensors between them:
//
//     forward     normkit_batch_norm_moments          x -> this part's moments
//                 the host gathers them from all parts
//                 normkit_batch_norm_merge_moments    -> the batch's moments
//                 normkit_batch_norm                  x, moments -> y, running statistics
//     backward    normkit_batch_norm_gradient_sums    x, dy, moments -> this part's gradient_sums
//                 the host adds them up over all parts
//                 normkit_batch_norm_backward         x, dy, moments, gradient_sums -> dx
//
// moments has the shape (4, channels): the count, the mean, what the mean lost in rounding, and the
// standard deviation. It takes the place of mean and rstd. gradient_sums has the shape
// (2, channels): dweight and dbias. The last step's dweight and dbias are the whole batch's.

// Writes args->moments. Of the other arguments it reads only x, axes, y's dtype and the padding.
NORMKIT_API normkit_status normkit_batch_norm_moments(const normkit_context *context,
                                                      const normkit_forward_args *args);

// `parts` has the shape (parts, 4, channels). The same parts in the same order give the same bits.
NORMKIT_API normkit_status normkit_batch_norm_merge_moments(const normkit_context *context,
                                                            const normkit_tensor *parts,
                                                            const normkit_tensor *moments);

// Writes args->gradient_sums, and ignores the other outputs and dx_addend.
NORMKIT_API normkit_status normkit_batch_norm_gradient_sums(const normkit_context *context,
                                                            const normkit_backward_args *args);

// ---- The library ----

// The version of the library that is running, as in NORMKIT_VERSION.
NORMKIT_API const char *normkit_version(void);

// The instruction set in use: "avx512", "avx2", "neon" or "portable". It is the best that the CPU
// has, capped by the environment variable NORMKIT_ISA if that holds one of these names.
NORMKIT_API const char *normkit_isa(void);

// NORMKIT_OK if this build has kernels for the thread's current GPU, and the driver can run them.
// Otherwise normkit_last_error() says what is missing.
NORMKIT_API normkit_status normkit_check_cuda(void);

#ifdef __cplusplus
}
#endif

#endif
