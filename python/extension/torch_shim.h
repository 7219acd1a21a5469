// The part of PyTorch's stable C interface that we use. Its headers are C++ and its symbols are not
// global, so it is declared here and looked up at run time; one binary then serves every release.
#ifndef NORMKIT_TORCH_SHIM_H
#define NORMKIT_TORCH_SHIM_H

#include <stdbool.h>

#include "normkit.h"

#define TORCH_2_10 UINT64_C(0x020A000000000000)

typedef struct torch_tensor *tensor;
typedef struct torch_list *list;
typedef struct torch_library *library;

// One argument or result on an operator's stack. An optional one is boxed, or NULL.
typedef union value {
    tensor tensor;
    list list;
    union value *box;
    int64_t integer;
    double real;
    bool flag;
} value;

// Too large for registers, so it is returned as C++ returns a tensor.
struct in_memory {
    void *words[4];
};

typedef void operator_function(value *stack, uint64_t arguments, uint64_t results);

// Functions that return int32_t return 0 on success.
extern struct shim {
    int32_t (*library_init_impl)(const char *space, const char *key, const char *file,
                                 uint32_t line, library *);
    int32_t (*library_impl)(library, const char *name, operator_function *, uint64_t version);
    int32_t (*delete_library)(library);
    int32_t (*call_dispatcher)(const char *name, const char *overload, value *stack,
                               uint64_t version);
    bool (*is_grad_enabled)(void);

    int32_t (*is_defined)(tensor, bool *);
    int32_t (*get_dim)(tensor, int64_t *);
    int32_t (*get_sizes)(tensor, int64_t **);
    int32_t (*get_strides)(tensor, int64_t **);
    int32_t (*get_dtype)(tensor, int32_t *);
    int32_t (*get_device_type)(tensor, int32_t *);
    int32_t (*get_device_index)(tensor, int32_t *);
    int32_t (*get_storage_bytes)(tensor, int64_t *);
    int32_t (*get_storage_offset)(tensor, int64_t *);
    int32_t (*get_const_data)(tensor, const void **);
    int32_t (*get_mutable_data)(tensor, const void **);
    int32_t (*empty_strided)(int64_t rank, const int64_t *sizes, const int64_t *strides,
                             int32_t dtype, int32_t device_type, int32_t device_index, tensor *);
    int32_t (*new_view)(tensor, int64_t rank, const int64_t *sizes, const int64_t *strides,
                        int64_t offset, tensor *);
    int32_t (*new_undefined)(tensor *);
    int32_t (*copy)(tensor to, tensor from, int32_t non_blocking);
    int32_t (*delete_tensor)(tensor);

    int32_t (*list_size)(list, size_t *);
    int32_t (*list_get)(list, size_t index, value *);
    int32_t (*delete_list)(list);
    void (*delete_box)(value *);

    int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, normkit_task, void *arg);
    int32_t (*get_num_threads)(uint32_t *);
    int32_t (*get_cuda_stream)(int32_t device_index, void **);
    // Throws a RuntimeError unless `condition`.
    void (*check)(bool condition, const char *function, const char *file, uint32_t line,
                  const char *message);
    // at::neg, in C++, and so no part of the stable interface. It may be NULL.
    struct in_memory (*negate)(void *const *tensor);

    int32_t cpu, cuda, byte, dtypes[NORMKIT_F64 + 1]; // PyTorch's codes
} shim;

// PyTorch must have been imported. Each returns NULL, or the name of what is missing.
const char *load_shim(void);
const char *load_cuda_shim(void);

normkit_context torch_threads(void);

// The C interface catches every exception, and can throw only a RuntimeError. But programs retry
// after an OutOfMemoryError. So this negates a tensor that raises it in Python, through C++, where
// nothing catches it. It returns if it cannot.
void throw_through(void *raiser);

#endif
