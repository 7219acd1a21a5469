# Adds the CUDA back end's objects.

find_package(CUDAToolkit 12 REQUIRED)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # The last of each list comes with PTX, from which newer GPUs compile their own code.
    if(gpu_architectures)
        set(CMAKE_CUDA_ARCHITECTURES ${gpu_architectures})
    elseif(CUDAToolkit_VERSION VERSION_LESS 12.8)
        set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
    else()
        set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real 100-real 120)
    endif()
endif()
enable_language(CUDA)
message(STATUS "normkit: building CUDA for ${CMAKE_CUDA_ARCHITECTURES}")
# The static runtime looks for the driver only when it is called, so the library loads without one.
set(cuda_runtime CUDA::cudart_static)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

normkit_add_objects(normkit_cuda_host ${cuda_host_sources})
target_include_directories(normkit_cuda_host SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

foreach(type storage IN ZIP_LISTS cuda_types cuda_storage)
    set(target normkit_cuda_${type})
    add_library(${target} OBJECT src/cuda/kernels/kernels.cu)
    target_include_directories(${target} PRIVATE include src)
    target_compile_definitions(${target} PRIVATE STORAGE=${storage} KERNEL_TABLE=normkit_gpu_${type})
    set_target_properties(${target} PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
    # Every fma is explicit, as on the CPU, and a host project's --use_fast_math is undone. The host
    # compiler's flags keep the C++ library out.
    target_compile_options(${target} PRIVATE -fmad=false -ftz=false -prec-div=true -prec-sqrt=true
        -Xcompiler=-fno-exceptions,-fno-threadsafe-statics -Xfatbin=-compress-all
        $<$<BOOL:${NORMKIT_WERROR}>:-Werror=all-warnings>)
    list(APPEND objects $<TARGET_OBJECTS:${target}>)
endforeach()
