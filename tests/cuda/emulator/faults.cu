// Usage: planted_fault NAME
// Sums a block's ranks with one fault planted, to show that the emulator finds it.
#include <cstdio>
#include <string_view>
#include <vector>

#include "cuda/kernels/block.cuh"

constexpr unsigned THREADS = 2 * WARP;
static std::string_view fault;

static void add_ranks(void *arg) {
    float *out = static_cast<float *>(arg), *slots = shared_memory<float>();
    const unsigned warp = threadIdx.x / WARP;
    if (fault == "early_return" && threadIdx.x == 5)
        return;
    float sum[] = {static_cast<float>(threadIdx.x)};
    sum_lanes(sum, 1, WARP);
    slots[warp + (fault == "shared_overrun")] = sum[0];
    if (fault == "divergent_barrier" && warp == 0)
        __syncthreads(); // NOLINT(bugprone-branch-clone)
    else if (fault != "missing_barrier")
        __syncthreads();
    out[threadIdx.x + (fault == "global_overrun")] = slots[0] + slots[1];
    if (fault == "reused_slot")
        slots[warp] = 0;
    if (fault == "misaligned_pack")
        pack<4>::load(out + 5).store(out + 1);
}

int main(int argc, char **argv) {
    fault = argc > 1 ? argv[1] : "";
    for (const bool reverse : {false, true}) {
        std::vector<float> out(THREADS);
        grids_run_in_reverse = reverse;
        run_grid(1, THREADS, 2 * sizeof(float), add_ranks, out.data());
        if (out != std::vector<float>(THREADS, THREADS * (THREADS - 1) / 2.0F))
            return puts("wrong sums");
    }
    puts("right sums");
}
