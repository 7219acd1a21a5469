# A user's project. It takes normkit from SOURCES if that is set, or else as installed.
cmake_minimum_required(VERSION 3.20)
project(consumer LANGUAGES ${LANGUAGES})

if(SOURCES)
    add_subdirectory(${SOURCES} normkit)
else()
    find_package(normkit 0.1 REQUIRED)
endif()

enable_testing()
foreach(caller ${CALLERS})
    foreach(kind static shared)
        add_executable(${caller}.${kind} ${caller})
        target_link_libraries(${caller}.${kind} PRIVATE normkit::${kind})
        add_test(NAME ${caller}.${kind} COMMAND ${caller}.${kind})
    endforeach()
endforeach()
