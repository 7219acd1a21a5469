#include "torch_shim.h"

#include <string.h>

#include "torch_names.h"

#ifdef _WIN32
#include <windows.h>

typedef FARPROC symbol;
static void *loaded_library(const char *name) { return GetModuleHandleA(name); }
static symbol symbol_in(void *handle, const char *name) { return GetProcAddress(handle, name); }
#else
#include <dlfcn.h>

typedef void *symbol;
static void *loaded_library(const char *name) { return dlopen(name, RTLD_NOW | RTLD_NOLOAD); }
static symbol symbol_in(void *handle, const char *name) { return dlsym(handle, name); }
#endif

struct shim shim;

struct loader {
    void *library;
    const char *missing;
};

// Through memcpy, since C has no cast from a data pointer to a function pointer.
static void find(struct loader *loader, void *function, const char *name) {
    symbol found = symbol_in(loader->library, name);
    memcpy(function, &found, sizeof found);
    loader->missing = found ? loader->missing : name;
}

static int32_t find_code(struct loader *loader, const char *name) {
    int32_t (*get)(void);
    find(loader, &get, name);
    return get ? get() : 0;
}

const char *load_shim(void) {
    static bool loaded;
    if (loaded)
        return NULL;
    struct loader loader = {loaded_library(CPU_LIBRARY), NULL}, *l = &loader;
    if (!loader.library)
        return CPU_LIBRARY;
    find(l, &shim.library_init_impl, "aoti_torch_library_init_impl");
    find(l, &shim.library_impl, "torch_library_impl");
    find(l, &shim.delete_library, "aoti_torch_delete_library_object");
    find(l, &shim.call_dispatcher, "torch_call_dispatcher");
    find(l, &shim.is_grad_enabled, "aoti_torch_grad_mode_is_enabled");
    find(l, &shim.is_defined, "aoti_torch_is_defined");
    find(l, &shim.get_dim, "aoti_torch_get_dim");
    find(l, &shim.get_sizes, "aoti_torch_get_sizes");
    find(l, &shim.get_strides, "aoti_torch_get_strides");
    find(l, &shim.get_dtype, "aoti_torch_get_dtype");
    find(l, &shim.get_device_type, "aoti_torch_get_device_type");
    find(l, &shim.get_device_index, "aoti_torch_get_device_index");
    find(l, &shim.get_storage_bytes, "aoti_torch_get_storage_size");
    find(l, &shim.get_storage_offset, "aoti_torch_get_storage_offset");
    find(l, &shim.get_const_data, "torch_get_const_data_ptr");
    find(l, &shim.get_mutable_data, "torch_get_mutable_data_ptr");
    find(l, &shim.empty_strided, "aoti_torch_empty_strided");
    find(l, &shim.new_view, "aoti_torch__reinterpret_tensor");
    find(l, &shim.new_undefined, "aoti_torch_new_uninitialized_tensor");
    find(l, &shim.copy, "aoti_torch_copy_");
    find(l, &shim.delete_tensor, "aoti_torch_delete_tensor_object");
    find(l, &shim.list_size, "torch_list_size");
    find(l, &shim.list_get, "torch_list_get_item");
    find(l, &shim.delete_list, "torch_delete_list");
    find(l, &shim.parallel_for, "torch_parallel_for");
    find(l, &shim.get_num_threads, "torch_get_num_threads");
    find(l, &shim.check, "aoti_torch_check");
    struct loader optional = {loader.library, NULL};
    find(&optional, &shim.negate, NEGATE_SYMBOL);
    find(&optional, &shim.delete_box, "torch_delete_stable_ivalue");

    shim.cpu = find_code(l, "aoti_torch_device_type_cpu");
    shim.cuda = find_code(l, "aoti_torch_device_type_cuda");
    shim.byte = find_code(l, "aoti_torch_dtype_uint8");
    shim.dtypes[NORMKIT_F32] = find_code(l, "aoti_torch_dtype_float32");
    shim.dtypes[NORMKIT_F16] = find_code(l, "aoti_torch_dtype_float16");
    shim.dtypes[NORMKIT_BF16] = find_code(l, "aoti_torch_dtype_bfloat16");
    shim.dtypes[NORMKIT_F64] = find_code(l, "aoti_torch_dtype_float64");
    // Before 2.13, boxes are freed with C++'s operator delete.
    if (!shim.delete_box) {
        loader.library = loaded_library(DELETE_LIBRARY);
        find(l, &shim.delete_box, DELETE_SYMBOL);
    }
    loaded = !loader.missing;
    return loader.missing;
}

const char *load_cuda_shim(void) {
    if (shim.get_cuda_stream)
        return NULL;
    struct loader loader = {loaded_library(CUDA_LIBRARY), NULL};
    if (!loader.library)
        return CUDA_LIBRARY;
    find(&loader, &shim.get_cuda_stream, "aoti_torch_get_current_cuda_stream");
    return loader.missing;
}

void throw_through(void *raiser) {
    if (shim.negate)
        (void)shim.negate(&raiser);
}

static void run_on_torch_threads(void *host, int64_t count, normkit_task task, void *arg) {
    shim.parallel_for(0, count, 1, task, arg);
}

normkit_context torch_threads(void) {
    uint32_t threads = 1;
    shim.get_num_threads(&threads);
    return normkit_make_context(run_on_torch_threads, NULL, threads);
}
