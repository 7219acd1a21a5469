// Runs a grid of CUDA threads on the calling thread, each as a fiber.
//
// Blocks go one at a time, and a warp goes all the way to its next barrier before another starts:
// lockstep would hide races. A misuse of barriers or shuffles ends the process.
#ifndef GRID_H
#define GRID_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <vector_types.h>

#ifdef __cplusplus
extern "C" {
#endif

// Reverses the order of blocks, warps and lanes, which must not change a result.
extern bool grids_run_in_reverse;

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, void (*thread)(void *), void *arg);

// For the running thread. `line` tells barriers and shuffles apart.
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
extern void *dynamic_shared_memory;       // of its exact size, and NaN at the start of a block
bool wait_for_block(bool vote, int line); // returns whether any thread voted true
const uint64_t *wait_for_warp(uint64_t value, int line); // returns each lane's value

#ifdef __cplusplus
}
#endif

#endif
