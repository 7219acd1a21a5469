#include "grid.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fiber.h"

enum { WARP = 32, MOST_THREADS = 1024 };

bool grids_run_in_reverse;
uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
void *dynamic_shared_memory;

// Where a thread has stopped.
struct stop {
    enum { FINISHED, AT_BARRIER, AT_SHUFFLE } kind;
    int line;
};

static struct thread {
    struct fiber fiber;
    uint3 index;
    unsigned lane;
    struct stop stop;
} threads[MOST_THREADS], *running;

static void (*kernel)(void *), *kernel_arg;
static uint64_t offered[WARP], exchanged[WARP];
static bool votes, last_votes;

static void stop_at(struct stop stop) {
    running->stop = stop;
    yield_fiber(&running->fiber);
}

bool wait_for_block(bool vote, int line) {
    votes |= vote;
    stop_at((struct stop){AT_BARRIER, line});
    return last_votes;
}

const uint64_t *wait_for_warp(uint64_t value, int line) {
    offered[running->lane] = value;
    stop_at((struct stop){AT_SHUFFLE, line});
    return exchanged;
}

static void run_kernels(void) {
    for (;;) {
        kernel(kernel_arg);
        stop_at((struct stop){FINISHED, 0});
    }
}

static void insist_on_agreement(struct stop a, struct stop b) {
    if (a.kind == b.kind && a.line == b.line)
        return;
    (void)fprintf(stderr, "emulator: %s, at lines %d and %d (0 is the kernel's end)\n",
                  a.kind == AT_SHUFFLE || b.kind == AT_SHUFFLE
                      ? "a lane misses a shuffle"
                      : "threads are at different barriers",
                  a.line, b.line);
    _Exit(1);
}

static unsigned in_order(unsigned i, unsigned count) {
    return grids_run_in_reverse ? count - 1 - i : i;
}

static void run_warp(struct thread *lanes) {
    do {
        for (unsigned i = 0; i < WARP; i++) {
            running = &lanes[in_order(i, WARP)];
            threadIdx = running->index;
            resume_fiber(&running->fiber);
        }
        for (unsigned i = 1; i < WARP; i++)
            insist_on_agreement(lanes[0].stop, lanes[i].stop);
        memcpy(exchanged, offered, sizeof exchanged);
    } while (lanes[0].stop.kind == AT_SHUFFLE);
}

static void run_block(unsigned warps) {
    do {
        votes = false;
        for (unsigned i = 0; i < warps; i++)
            run_warp(threads + in_order(i, warps) * WARP);
        for (unsigned i = 1; i < warps; i++)
            insist_on_agreement(threads[0].stop, threads[i * WARP].stop);
        last_votes = votes;
    } while (threads[0].stop.kind == AT_BARRIER);
}

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, void (*thread)(void *), void *arg) {
    const unsigned count = block.x * block.y;
    if (count % WARP != 0 || count > MOST_THREADS || block.z != 1 || grid.y * grid.z != 1) {
        (void)fprintf(stderr, "emulator: it runs only a row of flat blocks of whole warps\n");
        _Exit(1);
    }
    gridDim = grid;
    blockDim = block;
    kernel = thread;
    kernel_arg = arg;
    for (unsigned i = 0; i < count; i++) {
        if (!threads[i].fiber.stack)
            create_fiber(&threads[i].fiber, run_kernels);
        threads[i].index = (uint3){i % block.x, i / block.x, 0};
        threads[i].lane = i % WARP;
    }
    dynamic_shared_memory = malloc(shared_bytes + !shared_bytes);
    for (unsigned i = 0; i < grid.x; i++) {
        blockIdx = (uint3){in_order(i, grid.x), 0, 0};
        memset(dynamic_shared_memory, 0xff, shared_bytes);
        run_block(count / WARP);
    }
    free(dynamic_shared_memory);
}
