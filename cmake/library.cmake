# Defines normkit::static and normkit::shared, from one set of objects.

set(threads "")
if(NOT (WIN32 OR NORMKIT_NO_THREADS OR CMAKE_SYSTEM_NAME MATCHES "WASI|Emscripten"))
    find_package(Threads REQUIRED)
    set(threads Threads::Threads)
endif()

# The compiler knows its target, where CMAKE_SYSTEM_PROCESSOR may name the machine's.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_QUIET ON)
check_symbol_exists(__x86_64__ "" NORMKIT_FOR_X86_64)
if(NOT NORMKIT_FOR_X86_64)
    check_symbol_exists(__aarch64__ "" NORMKIT_FOR_AARCH64)
endif()
if(CMAKE_OSX_ARCHITECTURES MATCHES ";")
    message(FATAL_ERROR "For a universal binary, use normkit's vendored sources, or build each "
        "architecture and join them with lipo.")
endif()

# src/platform/build.h reads these as macros.
if(NORMKIT_MINIMAL)
    foreach(part F16 BF16 F64 8_BIT BACKWARD FUSIONS AVX512)
        set(NORMKIT_NO_${part} ON)
    endforeach()
endif()
foreach(option MINIMAL NO_F16 NO_BF16 NO_F64 NO_8_BIT NO_BACKWARD NO_FUSIONS NO_AVX2 NO_AVX512
        NO_NEON NO_THREADS)
    if(NORMKIT_${option})
        add_compile_definitions(NORMKIT_${option})
    endif()
endforeach()

function(normkit_add_objects name)
    add_library(${name} OBJECT ${ARGN})
    target_include_directories(${name} PRIVATE include src)
    # These come after a host project's flags, and so undo its -Ofast. The others change no result:
    # they let loops vectorize, without the copies of each that -O3 would make. But gcc 12, where it
    # vectorizes straight code, drops the rounding from (double)(float)x.
    target_compile_options(${name} PRIVATE ${gnu}-fno-fast-math ${gnu}-ffp-contract=off
        $<$<NOT:$<CONFIG:Debug>>:${gnu}-O2> ${gnu}-fno-math-errno ${gnu}-fno-trapping-math
        $<$<PLATFORM_ID:WASI,Emscripten>:-msimd128> $<$<BOOL:${MINGW}>:-fno-lto>
        $<$<C_COMPILER_ID:GNU>:-ftree-loop-vectorize -fno-tree-slp-vectorize -fvect-cost-model=dynamic>)
    set(objects ${objects} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

# Reading <immintrin.h> for each file would be a quarter of gcc's work. A compiler cache does not
# take precompiled headers, and saves more. The target's one object is not used.
function(normkit_precompile_intrinsics isa)
    if(isa MATCHES "^avx" AND CMAKE_C_COMPILER_ID STREQUAL "GNU" AND NOT CMAKE_C_COMPILER_LAUNCHER)
        normkit_add_objects(normkit_${isa}_intrinsics src/cpu/tuning.c)
        target_compile_options(normkit_${isa}_intrinsics PRIVATE ${ARGN})
        target_precompile_headers(normkit_${isa}_intrinsics PRIVATE <immintrin.h>)
    endif()
endfunction()

# Sets `jobs` to the files of src/cpu/loops that a type has.
function(normkit_list_jobs storage)
    set(jobs "")
    if(storage STREQUAL "F32" OR NOT NORMKIT_NO_${storage})
        if(NOT NORMKIT_NO_BACKWARD)
            list(APPEND jobs project.c differentiate.c)
        endif()
        list(APPEND jobs measure.c normalize.c usual_rows.c copy.c)
        if(storage MATCHES "F32|F64")
            list(APPEND jobs lines.c)
            if(NOT NORMKIT_NO_FUSIONS)
                list(APPEND jobs epilogue.c)
            endif()
        endif()
        if(NOT (storage STREQUAL "F64" OR NORMKIT_NO_8_BIT))
            list(APPEND jobs quantize.c)
        endif()
    endif()
    if(storage MATCHES "F32|F64")
        list(APPEND jobs elements.c)
    endif()
    set(jobs ${jobs} PARENT_SCOPE)
endfunction()

# Only these objects get an instruction set's flags, so one binary runs on any CPU of its family.
# src/cpu/dispatch.c lists the same variants.
macro(normkit_add_loops isa header types)
    # Left to reorder a loop's expressions, gcc runs out of registers. It need align only loops.
    set(flags ${ARGN} $<$<C_COMPILER_ID:GNU>:-fno-tree-ter -fno-align-jumps>)
    if(NORMKIT_FOR_X86_64) # whose cores order instructions themselves; it saves 5% of the build
        list(APPEND flags $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns2>)
    endif()
    normkit_precompile_intrinsics(${isa} ${flags})
    foreach(type ${types})
        string(TOUPPER ${type} storage)
        normkit_list_jobs(${storage})
        if(NOT jobs)
            continue()
        endif()
        list(TRANSFORM jobs PREPEND src/cpu/loops/)
        set(target normkit_${isa}_${type})
        normkit_add_objects(${target} ${jobs})
        target_compile_options(${target} PRIVATE ${flags})
        target_compile_definitions(${target} PRIVATE SIMD_HEADER="${header}" VARIANT=${isa}_${type}
            STORAGE=NORMKIT_${storage} SIMD_F64=$<STREQUAL:${type},f64>
            STORES_F32=$<STREQUAL:${type},f32>)
        if(TARGET normkit_${isa}_intrinsics)
            target_precompile_headers(${target} REUSE_FROM normkit_${isa}_intrinsics)
        endif()
    endforeach()
endmacro()

if(NORMKIT_FOR_X86_64 AND NOT NORMKIT_NO_AVX2)
    set(avx2 -mavx2 -mfma -mf16c)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
        ${gnu}-mprefer-vector-width=512)
    normkit_add_loops(avx2 avx2.h "f64;f32;f16;bf16" ${avx2})
    if(NOT NORMKIT_NO_AVX512)
        normkit_add_loops(avx512 avx512.h "f32;f16;bf16" ${avx512})
        normkit_add_loops(avx512bf16 avx512.h bf16 ${avx512} -mavx512bf16 -mavx512vbmi -DSIMD_BF16)
    endif()
elseif(NORMKIT_FOR_AARCH64 AND NOT NORMKIT_NO_NEON)
    normkit_add_loops(neon neon.h "f64;f32;f16;bf16")
endif()
normkit_add_loops(portable portable.h "f64;f32;f16;bf16")

file(GLOB core CONFIGURE_DEPENDS src/*.c src/platform/*.c src/call/*.c src/cpu/*.c)
normkit_add_objects(normkit_core ${core})
target_compile_options(normkit_core PRIVATE $<$<NOT:$<CONFIG:Debug>>:${gnu}-O$<IF:$<BOOL:${NORMKIT_MINIMAL}>,s,3>>)
set(cpu_objects ${objects})

set(cuda_host_sources devices.c gpu.c gpu_call.c launches.c schedule.c)
list(TRANSFORM cuda_host_sources PREPEND ${PROJECT_SOURCE_DIR}/src/cuda/)
set(cuda_types f32 f16 bf16 f64)
set(cuda_storage float __half __nv_bfloat16 double)
if(NORMKIT_CUDA)
    include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
else()
    normkit_add_objects(normkit_no_cuda src/cuda/absent.c)
endif()

set(kinds static shared)
if(CMAKE_SYSTEM_NAME MATCHES "WASI|Emscripten")
    set(kinds static)
endif()
foreach(kind IN LISTS kinds)
    string(TOUPPER ${kind} upper_kind)
    add_library(normkit_${kind} ${upper_kind} ${objects})
    add_library(normkit::${kind} ALIAS normkit_${kind})
    set_target_properties(normkit_${kind} PROPERTIES
        OUTPUT_NAME normkit EXPORT_NAME ${kind} LINKER_LANGUAGE C)
    target_include_directories(normkit_${kind} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
    target_link_libraries(normkit_${kind} PRIVATE ${threads} ${libm} ${cuda_runtime})
endforeach()
if(NOT TARGET normkit_shared)
    return()
endif()
target_link_options(normkit_shared PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--as-needed>)
if(NORMKIT_CUDA) # its static runtime stays hidden; zig's linker does not know this option
    target_link_options(normkit_shared PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
endif()
set_target_properties(normkit_shared PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

if(WIN32)
    # A list of exports lets the static library share the objects, and export nothing.
    file(READ include/normkit.h header)
    string(REGEX MATCHALL "\nNORMKIT_API [^(]+" functions "${header}")
    list(TRANSFORM functions REPLACE "^.*[ *]" "")
    list(JOIN functions "\n" functions)
    file(CONFIGURE OUTPUT normkit.def CONTENT "EXPORTS\n${functions}\n")
    target_sources(normkit_shared PRIVATE ${PROJECT_BINARY_DIR}/normkit.def)
    target_compile_definitions(normkit_shared INTERFACE NORMKIT_DLL)
    if(MINGW) # the DLL then needs none of the compiler's
        target_link_options(normkit_shared PRIVATE -static)
    else() # normkit.lib is the DLL's import library
        set_target_properties(normkit_static PROPERTIES OUTPUT_NAME normkit_static)
    endif()
endif()
