// A few dense rows in forward, such as one token's, need neither a plan nor the driver.
#ifndef NORMKIT_FEW_ROWS_H
#define NORMKIT_FEW_ROWS_H

#include "call/geometry.h"

bool normkit_is_few_rows(const struct geometry *g);

// Returns false if a row needs the driver after all, and has then written nothing.
bool normkit_run_few_rows(const struct geometry *g, const struct addresses *at);

#endif
