// Cuts lines and positions into tiles, and brings their operands into the form that the loops take:
// where they lie if they fit, or else as a small copy.
#ifndef NORMKIT_TILES_H
#define NORMKIT_TILES_H

#include "vectors.h"

struct worker;

// Which lines and positions a tile has.
struct area {
    struct range lines, positions;
};

static inline bool is_same_area(struct area a, struct area b) {
    return a.lines.first == b.lines.first && a.lines.count == b.lines.count &&
           a.positions.first == b.positions.first && a.positions.count == b.positions.count;
}

// Memory for one operand's copy, and which tile it holds. A second pass over a band that is one
// tile need not copy it again.
struct stage {
    char *memory;
    struct area held;
};

struct staging {
    struct stage input, other, addend, output; // `other` is dy or the residual
    // For an epilogue or prologue. `side` is the gate or shortcut, `gated` the norm's input, and
    // `z` its output or in backward that one's gradient.
    struct stage side, gated, z;
    char *dside; // the gradient of the gate or shortcut
    struct stage mask;
    struct mask opened;  // what that holds
    char *mask_line;     // room for one line of it
    char *kept;          // dropout's mask
    float *block_scales; // of a quantized band
    char *codes;
    char *x_to_add; // for an x that is staged and then added to

    // Converted parameters by position, for a window of them.
    struct range window;
    char *weight, *bias;
    char *paired;               // room for the same two in the order of bf16 pairs
    char *unrepeated;           // room for either, before each is repeated
    int64_t *parameter_offsets; // for a tile's rows, from any group on; see `struct tile`
    // Tables with a row for each of a tile's samples, and which samples and positions they hold.
    char *scales, *sample_weight, *sample_bias, *sample_totals[TOTALS];
    struct area modulated; // its `lines` count samples
};

// Moves `tile` to the next area of `whole`, or to the first if it has no lines yet.
bool normkit_next_tile(const struct worker *w, struct area whole, struct area *tile);
#define FOR_EACH_TILE(w, whole, area)                                                              \
    for (struct area area = {{0, 0}, {0, 0}}; normkit_next_tile(w, whole, &area);)

// Sets the tile's shape, x and mask. The caller sets its factors.
void normkit_open_tile(struct worker *w, struct area area, struct tile *tile);
// These add, in this order: the parameters by position; the shortcut, or in backward that and dy,
// which needs the factors; and the outputs, with dx_addend.
void normkit_open_parameters(struct worker *w, struct area area, struct tile *tile);
void normkit_open_shortcut(struct worker *w, struct area area, struct tile *tile);
void normkit_open_gradient(struct worker *w, struct area area, struct tile *tile);
void normkit_open_output(struct worker *w, struct area area, struct tile *tile);
// Takes the output through what remains to be done, and to its place.
void normkit_close_output(struct worker *w, struct area area, const struct tile *tile);

// Copies an operand's part, to or from rows of the arithmetic type. Unless `lines_down`, the
// positions are the rows.
enum direction { TO_STAGE, FROM_STAGE };
void normkit_copy(const struct worker *w, enum operand operand, enum direction direction,
                  bool lines_down, struct area area, char *copy, int64_t pitch);

// Adds x and the residual, and writes the sum if the call has one.
struct matrix normkit_add_residual(struct worker *w, struct area area);

// Gives each of a tile's rows or columns the factors of its line. That is a copy in the worker's
// entry_factors if a line has several columns, and otherwise the factors themselves.
struct factors normkit_spread_factors(const struct worker *w, struct factors factors,
                                      int64_t lines);

#endif
