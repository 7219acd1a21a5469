#include "fiber.h"

#include <sanitizer/common_interface_defs.h>
#include <stdint.h>
#include <stdlib.h>

// Not a power of two, or the tops of all stacks would share a few cache sets.
enum { STACK_BYTES = (64 << 10) + 448, SAVED_REGISTERS = 6 };

static struct {
    void *stopped_at;
    const void *stack;
    size_t stack_bytes;
} home;
static struct fiber *resumed;

// Returns by a jump, since a `ret` to another fiber's caller is always mispredicted.
void switch_stacks(void **stopped_at, void *to);
__asm__(".pushsection .text\n"
        "switch_stacks:\n"
        "    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
        "    mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx\n"
        "    pop %rax; jmp *%rax\n"
        ".popsection");

static void start(void) {
    __sanitizer_finish_switch_fiber(NULL, &home.stack, &home.stack_bytes);
    resumed->run();
}

void create_fiber(struct fiber *fiber, void (*run)(void)) {
    fiber->stack = calloc(1, STACK_BYTES);
    if (!fiber->stack)
        abort();
    uintptr_t *return_address = (uintptr_t *)(fiber->stack + STACK_BYTES) - 2;
    *return_address = (uintptr_t)start;
    fiber->stopped_at = return_address - SAVED_REGISTERS;
    fiber->run = run;
}

void resume_fiber(struct fiber *fiber) {
    void *locals;
    __sanitizer_start_switch_fiber(&locals, fiber->stack, STACK_BYTES);
    resumed = fiber;
    switch_stacks(&home.stopped_at, fiber->stopped_at);
    __sanitizer_finish_switch_fiber(locals, NULL, NULL);
}

void yield_fiber(struct fiber *fiber) {
    void *locals;
    __sanitizer_start_switch_fiber(&locals, home.stack, home.stack_bytes);
    switch_stacks(&fiber->stopped_at, home.stopped_at);
    __sanitizer_finish_switch_fiber(locals, &home.stack, &home.stack_bytes);
}
