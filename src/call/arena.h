// Divides a call's scratch memory. The same code measures it, with no memory, and then places it.
#ifndef NORMKIT_ARENA_H
#define NORMKIT_ARENA_H

#include <stddef.h>

#include "platform/integers.h"

// Memory at any address must be this much larger than what is taken from it.
enum { ARENA_ALIGNMENT = 64 };

struct arena {
    char *memory;
    int64_t used;
};

static inline struct arena make_arena(void *memory) {
    return (struct arena){(char *)memory + -(uintptr_t)memory % ARENA_ALIGNMENT, 0};
}

static inline void *take(struct arena *arena, int64_t bytes) {
    char *taken = arena->memory ? arena->memory + arena->used : NULL;
    arena->used += (bytes + ARENA_ALIGNMENT - 1) & -ARENA_ALIGNMENT;
    return taken;
}

#endif
