// Any call as a prepared one.
#ifndef PREPARED_H
#define PREPARED_H

#include "call.h"

// As in try_call, these take `forward` if it is given, and otherwise `backward`.
normkit_addresses addresses_of(const normkit_forward_args *forward,
                               const normkit_backward_args *backward);

// Prepares with placeholder addresses in other memory, and copies the result.
normkit_status prepare_copy(normkit_prepared *copy, const normkit_context *context,
                            const struct problem *problem, const normkit_forward_args *forward,
                            const normkit_backward_args *backward);

// Prepares and runs. The steps across processes cannot be prepared, and are called as usual.
call_function try_prepared;

#endif
