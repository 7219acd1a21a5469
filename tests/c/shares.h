// A host whose threads each run one share of a call.
#ifndef SHARES_H
#define SHARES_H

#include <stdbool.h>

#include "normkit.h"

typedef normkit_status share_function(const normkit_context *context, const void *arg);

// Calls `run` for each of context->threads shares, with the context's workspace. Checks that all
// return the same status, and call the barrier equally often.
//
// Unless `at_once`, the last share starts alone, and the others get threads only if it reaches a
// barrier. Otherwise none may wait for another, so they run in turn.
normkit_status run_shares(const normkit_context *context, share_function *run, const void *arg,
                          bool at_once);

// How often one share has called the barrier, over all calls.
extern int64_t barriers_passed;

// The barrier of a share that must not call one.
void forbidden_barrier(void *host);

#endif
