// The fusions that are passes of their own over a tile in cache, before or after a step's loop.
#ifndef NORMKIT_PASSES_H
#define NORMKIT_PASSES_H

#include "matrices.h"

// Sets x. After a residual it is the sum, and from the output it is the normalized value.
void normkit_open_fused_input(struct worker *w, struct area area, struct tile *tile);

INLINE void open_input(struct worker *w, struct area area, struct tile *tile) {
    if (from_output(w->g) || has(w->g, OP_RESIDUAL))
        normkit_open_fused_input(w, area, tile);
    else
        tile->x = read_matrix(w, OP_X, area, &w->staging.input);
}

// Sets x to its product with the activated gate.
void normkit_run_prologue(struct worker *w, struct area area, struct tile *tile);
// Finds z as forward did, and turns it into its gradient, which the loops then take for dy.
void normkit_undo_epilogue(struct worker *w, struct area area, struct tile *tile);
// Runs forward's epilogue or undoes the prologue. Returns where the result lies.
struct matrix normkit_finish_output(struct worker *w, struct area area, struct tile tile);
// Takes the sum's gradient through dropout. Returns where dx lies.
struct matrix normkit_drop(const struct worker *w, struct area area, struct matrix ds);

#endif
