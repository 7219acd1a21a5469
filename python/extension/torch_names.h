// What differs between systems in the names that we look up. tests/python/test_torch_wheels.py
// holds them against PyTorch's wheels.
#ifndef NORMKIT_TORCH_NAMES_H
#define NORMKIT_TORCH_NAMES_H

#ifdef _WIN32

#define CPU_LIBRARY "torch_cpu.dll"
#define CUDA_LIBRARY "torch_cuda.dll"
// No DLL exports operator delete, which only calls free. Our own free may be another runtime's.
#define DELETE_LIBRARY "ucrtbase.dll"
#define DELETE_SYMBOL "free"
#ifdef __x86_64__
#define NEGATE_SYMBOL "?call@neg@_ops@at@@SA?AVTensor@3@AEBV43@@Z"
#else
#define NEGATE_SYMBOL "" // Windows on Arm returns a C++ class and a C struct in different ways
#endif

#else

#ifdef __APPLE__
// dyld knows a loaded library by its install name, wherever the file lies.
#define CPU_LIBRARY "@rpath/libtorch_cpu.dylib"
#define CUDA_LIBRARY "@rpath/libtorch_cuda.dylib"
#else
#define CPU_LIBRARY "libtorch_cpu.so"
#define CUDA_LIBRARY "libtorch_cuda.so"
#endif
#define DELETE_LIBRARY CPU_LIBRARY // dlsym also searches the C++ library that this one links
#define DELETE_SYMBOL "_ZdlPv"
#define NEGATE_SYMBOL "_ZN2at4_ops3neg4callERKNS_6TensorE"

#endif

#endif
