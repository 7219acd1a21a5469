find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(_core MODULE module.c arrays.c fields.c request.c
    torch_call.c torch_operators.c torch_overrides.c torch_passes.c torch_plans.c torch_shim.c
    torch_stack.c torch_tensors.c)
set_target_properties(_core PROPERTIES SUFFIX .abi3.so)
target_compile_definitions(_core PRIVATE Py_LIMITED_API=0x030B0000)
# PyTorch reports our errors by throwing through these frames.
target_compile_options(_core PRIVATE -fexceptions)
target_link_libraries(_core PRIVATE normkit::static ${CMAKE_DL_LIBS})
# Keeps our copy of the library apart from any other in the process.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
install(TARGETS _core DESTINATION normkit)
