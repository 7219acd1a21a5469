// What this CPU can run.
#ifndef NORMKIT_MACHINE_H
#define NORMKIT_MACHINE_H

#include "kernels/kernels.h"

struct isa {
    const char *name;
    const struct kernels *f32, *f64;
};

struct machine {
    const struct isa *isas; // those that the CPU has, slowest first
    int isa_count;
    const struct isa *isa; // the one in use
    int64_t cache_bytes;   // the last-level cache that a core shares
};

// Detected once. Tests change it, to reach every table and the streaming stores.
struct machine *normkit_machine(void);

#endif
