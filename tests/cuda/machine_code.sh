#!/bin/sh
# Usage: machine_code.sh NVCC SOURCE_DIR STORAGE
# Compiles one type's kernels for sm_90. Fails if a packed one does not load and store its packs
# 16 bytes at a time.
set -eu
ptx=kernels_$3.ptx
"$1" -std=c++17 -fmad=false -arch=sm_90 -I"$2/include" -I"$2/src" -DSTORAGE="$3" \
    -DKERNEL_TABLE=table --ptx -o "$ptx" "$2/src/cuda/kernels/kernels.cu"

# A tile's last template argument says whether it is packed. Packs move as integers, and a thread
# has 8 of them in forward, and in backward at least 2 of each of its 3 inputs.
c++filt <"$ptx" | awk '
    /\.entry|\.func/ { kernel = /tile<[^>]*true>/ ? $0 : ""; if (kernel) packed[kernel] }
    /ld\.global(\.nc)?\.v4\.[ub]32/ { loads[kernel]++ }
    /st\.global\.v4\.[ub]32/ { stores[kernel]++ }
    END {
        for (kernel in packed) {
            print loads[kernel] + 0, "wide loads,", stores[kernel] + 0, "wide stores:", kernel
            forward = kernel ~ /forward</
            good += loads[kernel] >= (forward ? 8 : 6) && stores[kernel] >= (forward ? 8 : 2)
        }
        exit good != 16 # forward and backward, two walks, two kinds of parameters, fused or not
    }'
