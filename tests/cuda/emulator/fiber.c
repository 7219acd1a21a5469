// ASan is not told of the switches, which would take a fifth of the time. It needs to know only for
// exceptions and longjmp, and the kernels use neither.
#include "fiber.h"

#include <stdint.h>
#include <stdlib.h>

// Not a power of two, or the tops of all stacks would share a few cache sets.
enum { STACK_BYTES = (64 << 10) + 448, SAVED_REGISTERS = 6 };

static void *home;

// Returns by a jump, since a `ret` to another fiber's caller is always mispredicted.
void switch_stacks(void **stopped_at, void *to);
__asm__(".pushsection .text\n"
        "switch_stacks:\n"
        "    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
        "    mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx\n"
        "    pop %rax; jmp *%rax\n"
        ".popsection");

void create_fiber(struct fiber *fiber, void (*run)(void)) {
    fiber->stack = calloc(1, STACK_BYTES);
    if (!fiber->stack)
        abort();
    uintptr_t *return_address = (uintptr_t *)(fiber->stack + STACK_BYTES) - 2;
    *return_address = (uintptr_t)run;
    fiber->stopped_at = return_address - SAVED_REGISTERS;
}

void resume_fiber(struct fiber *fiber) { switch_stacks(&home, fiber->stopped_at); }
void yield_fiber(struct fiber *fiber) { switch_stacks(&fiber->stopped_at, home); }
