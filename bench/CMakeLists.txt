find_package(OpenMP REQUIRED COMPONENTS C)
add_library(normkit_bench MODULE normkit_contestant.c stream_contestant.c)
target_link_libraries(normkit_bench PRIVATE normkit::static OpenMP::OpenMP_C)
# The streaming pass should be as fast as this machine can go. The library is built as always.
set_source_files_properties(stream_contestant.c PROPERTIES COMPILE_OPTIONS -march=native)

find_path(ONEDNN_INCLUDE dnnl.h HINTS ${ONEDNN}/include)
find_library(ONEDNN_LIBRARY NAMES libdnnl.so.3 HINTS ${ONEDNN}/lib)
if(ONEDNN_INCLUDE AND ONEDNN_LIBRARY)
    set_target_properties(normkit_bench PROPERTIES SKIP_BUILD_RPATH ON)
    target_sources(normkit_bench PRIVATE onednn_contestant.c)
    target_include_directories(normkit_bench SYSTEM PRIVATE ${ONEDNN_INCLUDE})
    target_link_libraries(normkit_bench PRIVATE ${ONEDNN_LIBRARY})
endif()
