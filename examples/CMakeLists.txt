add_executable(layer_norm_example layer_norm.c)
target_link_libraries(layer_norm_example PRIVATE normkit::static m)
