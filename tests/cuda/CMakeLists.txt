# The CPU's sweeps and hard cases, and the GPU's own tests: once for a GPU, and once for the emulator.
set(shared_tests check.c parts.c solve.c test_formulas.c test_fusions.c test_hard_cases.c
    test_padding.c test_quantizing.c test_sweeps.c)
list(TRANSFORM shared_tests PREPEND ${PROJECT_SOURCE_DIR}/tests/c/)

function(add_harness name)
    add_executable(${name} ${shared_tests} call_gpu.c test_gpu.c ${ARGN})
    target_include_directories(${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
    target_compile_definitions(${name} PRIVATE ON_GPU)
    target_link_libraries(${name} PRIVATE harness)
endfunction()

if(NORMKIT_CUDA)
    add_harness(normkit_gpu_tests)
    target_link_libraries(normkit_gpu_tests PRIVATE normkit::static CUDA::cudart_static ${libm})
endif()
if(NORMKIT_EMULATOR)
    include(emulator/emulator.cmake)
    foreach(storage float __half __nv_bfloat16)
        add_test(NAME machine_code_${storage} COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.sh
            ${CUDAToolkit_NVCC_EXECUTABLE} ${PROJECT_SOURCE_DIR} ${storage})
    endforeach()
endif()
