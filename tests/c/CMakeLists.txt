# Making data and judging results is most of a test's time, so sanitizers leave that code alone.
add_library(harness OBJECT buffer.c problem.c random.c reference.c verify.c)
target_include_directories(harness PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_compile_options(harness PUBLIC -ffp-contract=off -Wno-missing-field-initializers
    PRIVATE -O3 -fno-sanitize=all)

file(GLOB tests CONFIGURE_DEPENDS test_*.c)
add_executable(normkit_tests call_cpu.c check.c parts.c plans.c prepared.c shares.c solve.c
    ${tests})
# The harness reaches into the library only to choose its instruction set, and to see and tune plans.
target_include_directories(normkit_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(normkit_tests PRIVATE harness normkit::static Threads::Threads m)
target_link_options(normkit_tests PRIVATE
    LINKER:--wrap=malloc,--wrap=aligned_alloc,--wrap=pthread_create) # for test_shortages.c
add_test(NAME harness COMMAND normkit_tests)

if(CMAKE_C_FLAGS_DEBUG MATCHES "fuzzer-no-link")
    add_subdirectory(../fuzz ../fuzz)
endif()

if(CMAKE_CROSSCOMPILING)
    return()
endif()
foreach(language c cpp)
    add_executable(${language}_caller callers/caller.${language})
    target_link_libraries(${language}_caller PRIVATE normkit::shared m)
    add_test(NAME ${language}_caller COMMAND ${language}_caller)
endforeach()
set_target_properties(cpp_caller PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
target_compile_options(cpp_caller PRIVATE -Wconversion -Wsign-conversion)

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
