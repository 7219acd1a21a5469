// The checks that depend on where the operands lie, which a prepared call makes at each run.
#ifndef NORMKIT_ADDRESSES_H
#define NORMKIT_ADDRESSES_H

#include "geometry.h"

// Takes them from the caller's struct, and refuses one for an operand that the call does not have.
normkit_status normkit_read_addresses(const struct geometry *g, const normkit_addresses *given,
                                      struct addresses *at);

// Checks that each operand with elements has an address, and that no output overlaps another
// operand, except in place.
normkit_status normkit_check_addresses(const struct geometry *g, const struct addresses *at);

normkit_status normkit_check_workspace(const struct geometry *g, const struct addresses *at,
                                       const void *workspace, size_t size);

// It reads them, so they must be on the CPU.
normkit_status normkit_check_lengths(const struct geometry *g, const struct addresses *at);

#endif
