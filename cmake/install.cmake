# Installs the header, both libraries, a CMake package and a pkg-config file. The prefix may move.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/normkit)
install(FILES include/normkit.h TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/normkit)
list(TRANSFORM kinds PREPEND normkit_ OUTPUT_VARIABLE libraries)
install(TARGETS ${libraries} EXPORT normkit-targets
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT normkit-targets NAMESPACE normkit:: DESTINATION ${package_folder})

configure_file(cmake/normkit-config.cmake.in normkit-config.cmake @ONLY)
write_basic_package_version_file(normkit-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/normkit-config.cmake
    ${PROJECT_BINARY_DIR}/normkit-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH headers_from_libraries ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
if(NORMKIT_CUDA)
    cmake_path(GET CUDA_cudart_static_LIBRARY PARENT_PATH cuda_libraries)
    set(cuda_link_flags "-L${cuda_libraries} -lcudart_static -ldl -lrt ")
endif()
configure_file(cmake/normkit.pc.in normkit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/normkit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
