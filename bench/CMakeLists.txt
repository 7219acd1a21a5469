find_package(OpenMP REQUIRED COMPONENTS C)
# Each module calls its own copy of the library, whatever else the process has loaded.
add_link_options($<$<PLATFORM_ID:Linux>:LINKER:-Bsymbolic>)

set(callers normkit_contestant.c small_contestant.c)
add_library(normkit_bench MODULE ${callers} plain_contestant.c stream_contestant.c)
target_link_libraries(normkit_bench PRIVATE normkit::static OpenMP::OpenMP_C)
# The streaming pass should be as fast as this machine can go. The library is built as always.
set_source_files_properties(stream_contestant.c PROPERTIES COMPILE_OPTIONS -march=native)
set_source_files_properties(plain_contestant.c PROPERTIES COMPILE_OPTIONS "-Ofast;-march=native")

if(NORMKIT_CUDA)
    target_sources(normkit_bench PRIVATE gpu_tuning.c)
    target_include_directories(normkit_bench PRIVATE ${PROJECT_SOURCE_DIR}/src)
endif()

add_library(normkit_cores MODULE cores_counter.c normkit_contestant.c)
target_include_directories(normkit_cores PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(normkit_cores PRIVATE normkit::static OpenMP::OpenMP_C)
target_link_options(normkit_cores PRIVATE LINKER:--wrap=normkit_loops)
add_dependencies(normkit_bench normkit_cores)

# BASELINE is the folder where `make bench` has unpacked and built another commit.
if(BASELINE)
    add_library(normkit_baseline MODULE ${callers})
    target_include_directories(normkit_baseline PRIVATE ${BASELINE}/source/include)
    target_link_libraries(normkit_baseline PRIVATE
        ${BASELINE}/build/libnormkit.a Threads::Threads m OpenMP::OpenMP_C)
    target_compile_definitions(normkit_baseline PRIVATE BASELINE)
    file(STRINGS ${BASELINE}/source/include/normkit.h has_no_bias REGEX NORMKIT_NO_BIAS)
    if(NOT has_no_bias) # before this flag, leaving the bias out was enough
        target_compile_definitions(normkit_baseline PRIVATE NORMKIT_NO_BIAS=0)
    endif()
    add_dependencies(normkit_bench normkit_baseline)
endif()

find_path(ONEDNN_INCLUDE dnnl.h HINTS ${ONEDNN}/include)
find_library(ONEDNN_LIBRARY NAMES libdnnl.so.3 HINTS ${ONEDNN}/lib)
if(ONEDNN_INCLUDE AND ONEDNN_LIBRARY)
    set_target_properties(normkit_bench PROPERTIES SKIP_BUILD_RPATH ON)
    target_sources(normkit_bench PRIVATE onednn_contestant.c)
    target_include_directories(normkit_bench SYSTEM PRIVATE ${ONEDNN_INCLUDE})
    target_link_libraries(normkit_bench PRIVATE ${ONEDNN_LIBRARY})
endif()
