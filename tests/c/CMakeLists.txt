file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(normkit_tests ${sources})
# The harness reaches into the library only to choose among its dispatch tables.
target_include_directories(normkit_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(normkit_tests PRIVATE -ffp-contract=off -Wno-missing-field-initializers)
target_link_libraries(normkit_tests PRIVATE normkit::static Threads::Threads m)
add_test(NAME harness COMMAND normkit_tests)
