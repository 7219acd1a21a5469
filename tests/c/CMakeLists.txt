# Making data and judging results is most of a test's time, so sanitizers leave that code alone.
add_library(harness OBJECT buffer.c os.c problem.c random.c reference.c verify.c)
target_include_directories(harness PUBLIC . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_options(harness PUBLIC ${gnu}-ffp-contract=off -Wno-missing-field-initializers
    $<$<PLATFORM_ID:WASI,Emscripten>:-msimd128> # so that test_fma.c runs the shipped code
    PRIVATE ${gnu}-O3 -fno-sanitize=all)

file(GLOB tests CONFIGURE_DEPENDS test_*.c)
# Some linkers cannot send the library's calls of malloc to a test.
set(can_wrap ON)
if(APPLE OR MSVC OR CMAKE_SYSTEM_NAME MATCHES "WASI|Emscripten")
    set(can_wrap OFF)
    list(FILTER tests EXCLUDE REGEX test_shortages.c)
endif()
# The harness reaches into the library only for its threads, to choose its instruction set, and to
# see and tune plans.
add_executable(normkit_tests call_cpu.c check.c parts.c plans.c prepared.c shares.c solve.c
    ${tests})
target_link_libraries(normkit_tests PRIVATE harness normkit::static ${threads} ${libm})
if(can_wrap)
    target_link_options(normkit_tests PRIVATE
        LINKER:--wrap=malloc,--wrap=aligned_alloc,--wrap=pthread_create)
endif()
if(MINGW) # or it would need the compiler's DLLs beside it
    target_link_options(normkit_tests PRIVATE -static)
endif()
add_test(NAME harness COMMAND normkit_tests)

if(CMAKE_C_FLAGS_DEBUG MATCHES "fuzzer-no-link")
    add_subdirectory(../fuzz ../fuzz)
endif()

if(NOT TARGET normkit_shared)
    return()
endif()
set(languages c)
if(CMAKE_CXX_COMPILER_LOADED)
    list(APPEND languages cpp)
endif()
foreach(language IN LISTS languages)
    add_executable(${language}_caller callers/caller.${language})
    target_link_libraries(${language}_caller PRIVATE normkit::shared ${libm})
    add_test(NAME ${language}_caller COMMAND ${language}_caller)
    if(WIN32) # a program finds a DLL that lies beside it
        set_target_properties(${language}_caller PROPERTIES
            RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
    endif()
endforeach()
if(TARGET cpp_caller)
    set_target_properties(cpp_caller PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
    target_compile_options(cpp_caller PRIVATE -Wconversion -Wsign-conversion)
endif()

# The rest needs OpenMP, CPU sets or GNU's nm.
if(CMAKE_CROSSCOMPILING OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
    return()
endif()
add_executable(fast_math_host callers/fast_math_host.c)
target_compile_options(fast_math_host PRIVATE -Ofast -fopenmp)
target_link_libraries(fast_math_host PRIVATE normkit::shared -Ofast -fopenmp)
add_test(NAME fast_math_host COMMAND fast_math_host)

add_executable(bound_host callers/bound_host.c)
target_compile_options(bound_host PRIVATE -fopenmp)
target_link_libraries(bound_host PRIVATE normkit::static -fopenmp)
add_test(NAME bound_host COMMAND bound_host)
set_tests_properties(bound_host PROPERTIES ENVIRONMENT OMP_PROC_BIND=true)

add_test(NAME exports COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/exports.sh
    ${PROJECT_SOURCE_DIR}/include/normkit.h $<TARGET_FILE:normkit_static> $<TARGET_FILE:normkit_shared>)
