# The library's CUDA sources, compiled for the CPU, with the emulator in place of the CUDA runtime.
# It is always built with ASan and UBSan, which are how it finds overruns and misaligned packs.
find_package(CUDAToolkit 12 REQUIRED) # for its headers
set(here ${CMAKE_CURRENT_LIST_DIR})
set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)

add_library(emulator STATIC ${here}/fiber.c ${here}/grid.c ${here}/runtime.c)
target_include_directories(emulator PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(emulator PUBLIC ${sanitize} -O1 -g1 -ffp-contract=off -fno-strict-aliasing)
# Switching between threads is much of the time, and needs no checks.
set_source_files_properties(${here}/fiber.c ${here}/grid.c PROPERTIES
    COMPILE_OPTIONS "-O2;-fno-sanitize=all")
target_link_options(emulator PUBLIC ${sanitize} $<$<C_COMPILER_ID:GNU>:-static-libasan>)

function(emulate target source)
    set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
    set_target_properties(${target} PROPERTIES CXX_STANDARD 17)
    target_compile_options(${target} PRIVATE -x c++ -include ${here}/device.hpp -Wno-unknown-pragmas)
    target_link_libraries(${target} PRIVATE emulator)
endfunction()

add_harness(normkit_emulated_tests ${cpu_objects} ${cuda_host_sources})
target_compile_definitions(normkit_emulated_tests PRIVATE EMULATED)
target_link_libraries(normkit_emulated_tests PRIVATE emulator Threads::Threads m)
foreach(type storage IN ZIP_LISTS cuda_types cuda_storage)
    add_library(emulated_${type} OBJECT ${PROJECT_SOURCE_DIR}/src/cuda/kernels/kernels.cu)
    emulate(emulated_${type} ${PROJECT_SOURCE_DIR}/src/cuda/kernels/kernels.cu)
    target_compile_definitions(emulated_${type} PRIVATE STORAGE=${storage} KERNEL_TABLE=normkit_gpu_${type})
    target_link_libraries(normkit_emulated_tests PRIVATE emulated_${type})
endforeach()
add_test(NAME emulated COMMAND normkit_emulated_tests --skip slow_)

add_executable(planted_fault ${here}/faults.cu)
emulate(planted_fault ${here}/faults.cu)
target_compile_definitions(planted_fault PRIVATE STORAGE=float)
target_compile_options(planted_fault PRIVATE -Wno-unused-function)
foreach(case "no_fault:right sums" "missing_barrier:wrong sums" "reused_slot:wrong sums"
        "divergent_barrier:different barriers" "early_return:misses a shuffle"
        "global_overrun:heap-buffer-overflow" "shared_overrun:heap-buffer-overflow"
        "misaligned_pack:misaligned address")
    string(REPLACE ":" ";" case ${case})
    list(POP_FRONT case fault report)
    add_test(NAME emulated_${fault} COMMAND planted_fault ${fault})
    set_tests_properties(emulated_${fault} PROPERTIES PASS_REGULAR_EXPRESSION ${report})
endforeach()
