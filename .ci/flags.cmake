# Given as CMAKE_PROJECT_INCLUDE, this adds EXTRA_FLAGS to FLAGGED_TARGETS alone. The other targets
# keep their usual command lines, and so find their objects in ccache.
function(add_extra_flags)
    foreach(target IN LISTS FLAGGED_TARGETS)
        target_compile_options(${target} PRIVATE ${EXTRA_FLAGS})
    endforeach()
endfunction()
cmake_language(DEFER CALL add_extra_flags) # until the targets exist
