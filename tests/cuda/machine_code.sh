#!/bin/sh
# Usage: machine_code.sh NVCC SOURCE_DIR STORAGE
# Compiles one type's usual kernels for sm_90, and checks in their code what their speed rests on.
set -eu
name=kernels_$3
"$1" -std=c++17 -fmad=false -arch=sm_90 -I"$2/include" -I"$2/src" -DSTORAGE="$3" \
    --ptx -o "$name.ptx" "$2/tests/cuda/usual_kernels.cu"
"$1" -arch=sm_90 --cubin --resource-usage -o "$name.cubin" "$name.ptx" 2>"$name.txt"
[ "$3" = float ] && lanes=4 || lanes=8

echo "Packs move 16 bytes at a time: 8 in forward, and in backward 4 of each input."
c++filt <"$name.ptx" | awk '
    /\.entry|\.func/ { kernel = /tile</ ? $0 : ""; if (kernel) kernels[kernel] }
    /ld\.global(\.[A-Za-z0-9:_]+)*\.v4\.[ubf]32/ { loads[kernel]++ }
    /st\.global(\.[A-Za-z0-9:_]+)*\.v4\.[ubf]32/ { stores[kernel]++ }
    END {
        for (kernel in kernels) {
            print loads[kernel] + 0, "wide loads,", stores[kernel] + 0, "wide stores:", kernel
            good += loads[kernel] >= 8 && stores[kernel] >= (kernel ~ /forward</ ? 8 : 4)
        }
        exit good != 16 # forward and backward, two walks, two kinds of parameters, two forms
    }'

# An output takes 3 fmas in forward and 5 in backward. A branch on an option would cut a pack's
# into several basic blocks. The loop is there at least twice: for the usual parameters, and for any.
echo "Fused rows, which have a rounding or a residual, work out each pack without a branch."
c++filt <"$name.ptx" | awk -v lanes=$lanes '
    /^\$L|[ \t]bra|\.entry/ {
        if (fused && fmas >= lanes * (forward ? 3 : 5) && (!forward || selects < lanes))
            straight[forward]++
        fmas = selects = 0
    }
    /\.entry/ { fused = /true, true, \(form\)1, true>/; forward = /forward</ }
    /fma\.rn\.f32/ { fmas++ }
    /selp\.f32/ { selects++ }
    END {
        print straight[1] + 0, "such packs in forward,", straight[0] + 0, "in backward"
        exit straight[1] < 2 * 8 || straight[0] < 2 * 4
    }'

# That one holds three tensors and the sums for dweight and dbias.
echo "Nothing spills from registers, but for 16 of them in the fused backward of rows."
c++filt <"$name.txt" | awk '
    /Function properties/ { kernel = $0; allowed = /tile<true, true, true, \(form\)1/ ? 64 : 0 }
    /bytes stack frame/ && kernel ~ /tile</ { if ($1 > allowed) print $1, "bytes:", kernel; else good++ }
    END { exit good != 16 }'
