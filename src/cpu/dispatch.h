// The loops of the instruction set in use.
#ifndef NORMKIT_DISPATCH_H
#define NORMKIT_DISPATCH_H

#include "loops/loops.h"

// By normkit_dtype.
const struct loops *normkit_loops(void);

// Copy between any block and rows of `arithmetic`, `pitch` bytes apart.
void normkit_widen(const struct loops *loops, normkit_dtype arithmetic, const struct block *from,
                   char *to, int64_t pitch);
void normkit_narrow(const struct loops *loops, normkit_dtype arithmetic, const struct block *to,
                    const char *from, int64_t pitch);

#endif
