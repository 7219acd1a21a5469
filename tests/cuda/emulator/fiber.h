// Fibers for x86-64. ucontext would be portable, but makes a system call at each switch.
#ifndef FIBER_H
#define FIBER_H

struct fiber {
    char *stack;
    void *stopped_at;
};

// `run` starts at the first resume, and must not return.
void create_fiber(struct fiber *fiber, void (*run)(void));
void resume_fiber(struct fiber *fiber);
// Goes back to where the fiber was resumed.
void yield_fiber(struct fiber *fiber);

#endif
