# Only Windows links to Python, and there the stable ABI has a DLL of its own. That needs CMake 3.26
# or scikit-build-core, which brings a newer FindPython.
if(WIN32)
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
    Python_add_library(_core MODULE USE_SABI 3.11)
else()
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
    Python_add_library(_core MODULE)
    set_target_properties(_core PROPERTIES SUFFIX .abi3.so)
    target_compile_definitions(_core PRIVATE Py_LIMITED_API=0x030B0000)
    # PyTorch reports our errors by throwing through these frames. Windows can unwind any frame.
    target_compile_options(_core PRIVATE -fexceptions)
endif()
target_sources(_core PRIVATE module.c arrays.c fields.c request.c
    torch_call.c torch_operators.c torch_overrides.c torch_passes.c torch_plans.c torch_shim.c
    torch_stack.c torch_tensors.c)
target_link_libraries(_core PRIVATE normkit::static ${CMAKE_DL_LIBS})
# Keeps our copy of the library apart from any other in the process.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
# Python does not search the PATH for DLLs, so it would not find MinGW's.
target_link_options(_core PRIVATE $<$<BOOL:${MINGW}>:-static>)
install(TARGETS _core DESTINATION normkit)
