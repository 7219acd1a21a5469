// Prints how an H100 would run RMSNorm and LayerNorm on a large bf16 batch. It needs no device.
// Usage: gpu_plan [WIDTH...] <report   the report is nvcc's --resource-usage, demangled
#include <cuda_occupancy.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/schedule.h"
#include "math/dtype.h"

enum { BATCH_VALUES = 1 << 28, EVERY = 64, WIDEST = 16384 };

static const cudaOccDeviceProp h100 = {.computeMajor = 9,
                                       .maxThreadsPerBlock = 1024,
                                       .maxThreadsPerMultiprocessor = 2048,
                                       .regsPerBlock = 65536,
                                       .regsPerMultiprocessor = 65536,
                                       .warpSize = WARP,
                                       .sharedMemPerBlock = 48 << 10,
                                       .sharedMemPerMultiprocessor = 228 << 10,
                                       .numSms = 132,
                                       .sharedMemPerBlockOptin = 227 << 10,
                                       .reservedSharedMemPerBlock = 1 << 10};

static _Noreturn void stop(const char *reason, const char *subject) {
    (void)fprintf(stderr, "gpu_plan: %s %s\n", reason, subject);
    _Exit(1);
}

static char report[1 << 20];

static int registers_of(const struct gpu_job *job) {
    char name[64];
    (void)snprintf(name, sizeof name, "tile<%s, true, true, (form)%d, %s>",
                   job->call.backward ? "true" : "false", job->schedule.form,
                   job->schedule.lanes > 1 ? "true" : "false");
    const char *entry = strstr(report, name), *used = entry ? strstr(entry, "Used ") : NULL;
    if (!used)
        stop("nvcc's report lacks the kernel for", name);
    return (int)strtol(used + strlen("Used "), NULL, 10);
}

// An SM holds the same number of blocks of each launch.
static int resident_blocks(const struct gpu_schedule *s, int registers) {
    const cudaOccFuncAttributes kernel = {
        .maxThreadsPerBlock = MOST_ROW_THREADS, .numRegs = registers, .numBlockBarriers = 1};
    const cudaOccDeviceState state = {.carveoutConfig = SHAREDMEM_CARVEOUT_DEFAULT};
    cudaOccResult result = {0};
    (void)cudaOccMaxActiveBlocksPerMultiprocessor(&result, &h100, &kernel, &state,
                                                  s->width * s->height, (size_t)s->shared_bytes);
    if (result.activeBlocksPerMultiprocessor == 0)
        stop("a block fits in no", "SM");
    return result.activeBlocksPerMultiprocessor;
}

static void schedule_rows(struct job_with_axes *given, int64_t width, bool backward, bool centred) {
    static _Alignas(PACK_BYTES) char somewhere[1];
    const int64_t rows = divide_up(BATCH_VALUES, width);
    struct gpu_call *call = &given->job.call;
    *call = (struct gpu_call){.backward = backward,
                              .centred = centred,
                              .by_position = true,
                              .in_rows = true,
                              .arithmetic = NORMKIT_F32,
                              .lines = rows,
                              .positions = width,
                              .members = 1,
                              .parameters = width,
                              .position_run = width,
                              .samples = 1,
                              .groups = 1,
                              .sample_lines = rows,
                              .x.type = NORMKIT_BF16};
    given->lists[0] = (struct axis){width, dtype_size(NORMKIT_BF16)};
    for (int total = 0; backward && total < 1 + centred; total++) {
        struct gpu_vector *v = &call->totals[total];
        const ptrdiff_t distance = (char *)given->lists - (char *)&v->axes;
        *v = (struct gpu_vector){somewhere, NORMKIT_BF16, {1, (int16_t)distance}};
    }
    normkit_gpu_schedule(&given->job);
}

// Returns the share of its waves that the grid fills.
static double print_plan(int64_t width, bool backward, bool centred) {
    struct job_with_axes given;
    schedule_rows(&given, width, backward, centred);
    const struct gpu_schedule *s = &given.job.schedule;
    const int registers = registers_of(&given.job), resident = resident_blocks(s, registers);
    const int64_t wave = (int64_t)resident * h100.numSms;
    const int64_t tile_bytes = least(width, s->chunk_positions) * s->height * dtype_size(s->type);
    const double use = 100 * (double)s->blocks / (double)round_up(s->blocks, wave);
    printf("%7lld  %-9s %-8s %-6s %9d %5dx%-4d %6lld %8d %5d %8d %13.0f %8.1f\n", (long long)width,
           centred ? "LayerNorm" : "RMSNorm", backward ? "backward" : "forward",
           s->lanes > 1 ? "packs" : "single", registers, s->width, s->height,
           (long long)s->shared_bytes, (s->whole ? 1 : 3) + (s->partial_rows > 1), s->whole ? 1 : 2,
           resident, (double)(tile_bytes * (1 + backward) * resident) / 1024, use);
    return use;
}

int main(int argc, char **argv) {
    if (fread(report, 1, sizeof report - 1, stdin) == 0)
        stop("nvcc's report is missing from", "the input");
    printf("An H100, and 2^28 bf16 values. Resident blocks and bytes in flight are of one SM.\n");
    printf("  width  kernel                    registers    block   shared launches reads resident "
           "KiB in flight wave use\n");
    double least_use = 100;
    for (int i = 1; argc > 1 ? i < argc : i * EVERY <= WIDEST; i++) {
        char *rest = "";
        const int64_t width = argc > 1 ? strtoll(argv[i], &rest, 10) : (int64_t)i * EVERY;
        if (*rest || width < 1 || width > BATCH_VALUES)
            stop("a width is a number from 1 to 2^28, not", argv[i]);
        for (int kernel = 0; kernel < 4; kernel++) {
            const double use = print_plan(width, kernel / 2, kernel % 2);
            least_use = use < least_use ? use : least_use;
        }
    }
    printf("least use of a wave: %.1f%%\n", least_use);
    return 0;
}
