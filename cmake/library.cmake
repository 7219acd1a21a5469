# Defines normkit::static and normkit::shared, from one set of objects.

find_package(Threads REQUIRED)

function(normkit_add_objects name)
    add_library(${name} OBJECT ${ARGN})
    target_include_directories(${name} PRIVATE include src)
    # These come after a host project's flags, and so undo its -Ofast. The last two change no
    # result; they let loops with square roots and comparisons vectorize.
    target_compile_options(${name} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>
        -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math)
    set(objects ${objects} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

# Only these objects get an instruction set's flags, so one binary runs on any CPU of its family.
macro(normkit_add_kernels name header real)
    normkit_add_objects(normkit_${name}_${real} src/cpu/kernels/kernels.c)
    # Left to reorder a loop's expressions, gcc runs out of registers.
    target_compile_options(normkit_${name}_${real} PRIVATE ${ARGN} $<$<C_COMPILER_ID:GNU>:-fno-tree-ter>)
    target_compile_definitions(normkit_${name}_${real} PRIVATE SIMD_HEADER="${header}"
        SIMD_F64=$<STREQUAL:${real},f64> KERNEL_TABLE=normkit_${name}_${real})
endmacro()

macro(normkit_add_isa name)
    normkit_add_kernels(${name} ${name}.h f32 ${ARGN})
    normkit_add_kernels(${name} ${name}.h f64 ${ARGN})
endmacro()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    set(avx2 -mavx2 -mfma -mf16c)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
    normkit_add_kernels(avx512_bf16 avx512.h f32 ${avx512} -mavx512bf16 -mavx512vbmi)
    normkit_add_isa(avx512 ${avx512})
    normkit_add_isa(avx2 ${avx2})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    normkit_add_isa(neon)
endif()
normkit_add_isa(portable -DSIMD_UNSPECIALIZED)

normkit_add_objects(normkit_core
    src/api.c src/error.c src/plan.c src/plan_fusions.c src/plan_sync.c src/views.c
    src/cpu/apply.c src/cpu/cpu.c src/cpu/cpus.c src/cpu/gradients.c src/cpu/machine.c
    src/cpu/parameters.c src/cpu/passes.c src/cpu/pool.c src/cpu/reduce.c src/cpu/schedule.c
    src/cpu/scratch.c src/cpu/staging.c src/cpu/statistics.c src/cpu/sync.c src/cpu/totals.c)
set(cpu_objects ${objects})

set(cuda_host_sources devices.c gpu.c schedule.c)
list(TRANSFORM cuda_host_sources PREPEND ${PROJECT_SOURCE_DIR}/src/cuda/)
set(cuda_types f32 f16 bf16 f64)
set(cuda_storage float __half __nv_bfloat16 double)
if(NORMKIT_CUDA)
    include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
else()
    normkit_add_objects(normkit_no_cuda src/cuda/absent.c)
endif()

foreach(kind static shared)
    string(TOUPPER ${kind} upper_kind)
    add_library(normkit_${kind} ${upper_kind} ${objects})
    add_library(normkit::${kind} ALIAS normkit_${kind})
    set_target_properties(normkit_${kind} PROPERTIES
        OUTPUT_NAME normkit EXPORT_NAME ${kind} LINKER_LANGUAGE C)
    target_include_directories(normkit_${kind} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
    target_link_libraries(normkit_${kind} PRIVATE Threads::Threads m ${cuda_runtime})
endforeach()
target_link_options(normkit_shared PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL,--as-needed>)
set_target_properties(normkit_shared PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
