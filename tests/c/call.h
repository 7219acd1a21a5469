// One call of the library. Each back end's test program has its own `call` and `settings`.
#ifndef CALL_H
#define CALL_H

#include "problem.h"

// Calls the problem's norm forward if `forward` is given, and otherwise backward.
typedef normkit_status call_function(const normkit_context *context, const struct problem *problem,
                                     const normkit_forward_args *forward,
                                     const normkit_backward_args *backward);
call_function try_call;

// As a setting's `isa`, the last of one, two, three or four.
enum { PORTABLE = 11 };

// What must never change a result.
struct setting {
    int offset; // of every buffer

    int isa;     // counted down from the best that the CPU has
    int threads; // 0: no context; 2: the bundled pool; otherwise a host that runs tasks in reverse
    bool tiny_cache; // so that outputs are streamed
    bool workspace;  // of exactly the queried size
    bool shares;     // `threads` is a number of shares instead; implies `workspace`
    int prepared;    // if not 0, the call is prepared for so many threads; implies `workspace`
    int tuning;      // if not 0, this and the problem choose other tuning numbers

    bool reverse;  // the order of an emulated GPU's threads
    bool captured; // in a CUDA graph

    call_function *caller; // in place of try_call
};

// Those that every problem goes through, beside the one of all zeros.
extern const struct setting settings[];
extern const int setting_count;

// These also check that the call succeeds.
void call(const struct problem *problem, struct setting setting,
          const normkit_forward_args *forward, const normkit_backward_args *backward);
void call_in(const normkit_context *context, const struct problem *problem,
             const normkit_forward_args *forward, const normkit_backward_args *backward);

#endif
