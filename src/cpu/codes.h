// Brings a quantized y's codes and scales from the loop to their places.
#ifndef NORMKIT_CODES_H
#define NORMKIT_CODES_H

#include "vectors.h"

struct worker;

// Sets what the formula says of codes.
void normkit_describe_codes(const struct geometry *g, struct formula *formula);

// For lines that are whole blocks. The first gives the tile its `out` and `scales`.
void normkit_open_codes(const struct worker *w, struct range lines, struct tile *tile);
void normkit_close_codes(const struct worker *w, struct range lines);

// Quantizes the copy of y that `apply` has left.
void normkit_quantize_band(const struct worker *w, struct range band);

#endif
