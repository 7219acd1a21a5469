# A toolchain file for `zig cc`. The environment's ZIG names the program, and ZIG_TARGET the target.
set(zig $ENV{ZIG})
set(target $ENV{ZIG_TARGET})
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR ${target})

# zig compiles its C library and run-time library anew for each mode that it links in. These flags
# keep it to the quickest one, with no sanitizer. A build type's own -O comes later, and so holds
# for our code.
set(CMAKE_C_COMPILER ${zig} cc -target ${target} -Os -s -fno-sanitize=undefined)
if(target MATCHES "wasi")
    set(CMAKE_SYSTEM_NAME WASI)
    list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
elseif(target MATCHES "macos")
    set(CMAKE_SYSTEM_NAME Darwin)
    list(APPEND CMAKE_C_COMPILER -rtlib=none) # libSystem has all that is needed
else()
    set(CMAKE_SYSTEM_NAME Linux)
endif()
set(CMAKE_EXE_LINKER_FLAGS_INIT -Os)
set(CMAKE_SHARED_LINKER_FLAGS_INIT -Os)
set(CMAKE_C_ARCHIVE_CREATE "${zig} ar qcs <TARGET> <OBJECTS>")
set(CMAKE_C_ARCHIVE_FINISH "")
