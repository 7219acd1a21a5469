#!/bin/sh
# Usage: machine_code.sh NVCC SOURCE_DIR STORAGE
# Compiles one type's plain kernels for sm_90. Fails if one does not load and store its packs
# 16 bytes at a time.
set -eu
ptx=kernels_$3.ptx
"$1" -std=c++17 -fmad=false -arch=sm_90 -I"$2/include" -I"$2/src" -DSTORAGE="$3" \
    --ptx -o "$ptx" "$2/tests/cuda/plain_kernels.cu"

# A thread has 8 packs in forward, and in backward at least 2 of each of its 2 inputs.
c++filt <"$ptx" | awk '
    /\.entry|\.func/ { kernel = /tile<[^>]*true>/ ? $0 : ""; if (kernel) packed[kernel] }
    /ld\.global(\.nc)?\.v4\.[ubf]32/ { loads[kernel]++ }
    /st\.global\.v4\.[ubf]32/ { stores[kernel]++ }
    END {
        for (kernel in packed) {
            print loads[kernel] + 0, "wide loads,", stores[kernel] + 0, "wide stores:", kernel
            forward = kernel ~ /forward</
            good += loads[kernel] >= (forward ? 8 : 4) && stores[kernel] >= (forward ? 8 : 2)
        }
        exit good != 8 # forward and backward, two walks, two kinds of parameters
    }'
