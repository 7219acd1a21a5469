#include "addresses.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "platform/integers.h"

normkit_status normkit_read_addresses(const struct geometry *g, const normkit_addresses *given,
                                      struct addresses *at) {
    operand_set set = 0;
    UNROLLED_FOR (int operand = 0; operand < OPERANDS; operand++) {
        if (operand == OP_PARTS)
            continue;
        memcpy(&at->of[operand], (const char *)given + operand_rules[operand].address,
               sizeof(char *));
        set |= at->of[operand] ? BIT(operand) : 0;
    }
    if (set & ~g->operands)
        return REFUSE("%s has an address, but the call was prepared without it",
                      operand_rules[lowest_bit(set & ~g->operands)].name);
    return NORMKIT_OK;
}

// An operand in its place.
struct placed {
    const struct layout *layout;
    uintptr_t begin, end;
};

static struct placed place(const struct layout *layout, const void *address) {
    return (struct placed){layout, (uintptr_t)address + (uintptr_t)layout->begin,
                           (uintptr_t)address + (uintptr_t)layout->end};
}

static int rank_of(const struct layout *layout) { return layout->inner_rank + layout->outer_rank; }

static bool is_same_view(struct placed a, struct placed b) {
    return a.begin == b.begin && dtype_size(a.layout->type) == dtype_size(b.layout->type) &&
           a.layout->inner_rank == b.layout->inner_rank &&
           a.layout->outer_rank == b.layout->outer_rank &&
           memcmp(a.layout->at, b.layout->at, (size_t)rank_of(a.layout) * sizeof(struct axis)) == 0;
}

// The layout's width in bytes if addresses are taken modulo `period`.
static uintptr_t width_modulo(const struct layout *layout, int64_t period) {
    int64_t width = dtype_size(layout->type);
    for (int axis = 0; axis < rank_of(layout); axis++)
        if (layout->at[axis].stride % period != 0)
            width += (layout->at[axis].extent - 1) * llabs(layout->at[axis].stride);
    return (uintptr_t)width;
}

// Slices of one buffer keep to different parts of some stride's period.
static bool interleaves(struct placed a, struct placed b) {
    for (int axis = 0; axis < rank_of(a.layout); axis++) {
        const int64_t stride = llabs(a.layout->at[axis].stride);
        if (stride == 0)
            continue;
        const uintptr_t period = (uintptr_t)stride;
        const uintptr_t gap = (b.begin % period + period - a.begin % period) % period;
        if (width_modulo(a.layout, stride) <= gap && gap + width_modulo(b.layout, stride) <= period)
            return true;
    }
    return false;
}

static bool bounds_meet(struct placed a, struct placed b) {
    return a.begin < b.end && b.begin < a.end && a.begin != a.end && b.begin != b.end;
}

static bool overlaps(struct placed a, struct placed b) {
    return !interleaves(a, b) && !interleaves(b, a);
}

// These outputs may be written before that input has been read.
static bool comes_too_soon(enum operand output, enum operand input) {
    return output == OP_SUM
               ? input == OP_GATE
               : input == OP_DX_ADDEND && (output == OP_DGATE || output == OP_DSHORTCUT);
}

// For two operands whose bounds meet.
static NOINLINE normkit_status check_pair(const struct geometry *g, const struct addresses *at,
                                          enum operand output, enum operand other) {
    const struct placed a = place(&g->layouts[output], at->of[output]);
    const struct placed b = place(&g->layouts[other], at->of[other]);
    const bool may_replace = operand_rules[output].shape == LIKE_X &&
                             operand_rules[other].shape == LIKE_X && !writes(g, other) &&
                             !comes_too_soon(output, other);
    if ((may_replace && is_same_view(a, b)) || !overlaps(a, b))
        return NORMKIT_OK;
    return REFUSE(may_replace ? "%s overlaps %s without being the same view" : "%s overlaps %s",
                  operand_rules[output].name, operand_rules[other].name);
}

normkit_status normkit_check_addresses(const struct geometry *g, const struct addresses *at) {
    FOR_EACH_OPERAND (operand, g->operands) {
        const struct placed placed = place(&g->layouts[operand], at->of[operand]);
        if (!at->of[operand] && placed.begin != placed.end)
            return REFUSE("%s has elements, but its data is NULL", operand_rules[operand].name);
        // With 32-bit pointers, a view may be so long that its end wraps round past its beginning.
        if (placed.end < placed.begin || placed.layout->end - placed.layout->begin > PTRDIFF_MAX)
            return REFUSE("%s runs off the end of the address space", operand_rules[operand].name);
    }
    FOR_EACH_OPERAND (output, g->written) {
        const struct placed placed = place(&g->layouts[output], at->of[output]);
        const operand_set later_outputs = g->written & ~(BIT(output) - 1);
        FOR_EACH_OPERAND (other, g->operands & ~later_outputs)
            if (UNLIKELY(bounds_meet(placed, place(&g->layouts[other], at->of[other]))))
                TRY(check_pair(g, at, output, other));
    }
    return NORMKIT_OK;
}

normkit_status normkit_check_lengths(const struct geometry *g, const struct addresses *at) {
    const struct layout *layout = &g->layouts[OP_LENGTHS];
    const int64_t samples = layout->begin == layout->end ? 0 : layout->at[0].extent;
    for (int64_t sample = 0; sample < samples; sample++) {
        const int64_t length = integer_at(g, at, OP_LENGTHS, sample);
        if (length < 0 || length > g->longest)
            return REFUSE("lengths[%" PRId64 "] is %" PRId64
                          ", but must lie between 0 and %" PRId64,
                          sample, length, g->longest);
    }
    return NORMKIT_OK;
}

normkit_status normkit_check_workspace(const struct geometry *g, const struct addresses *at,
                                       const void *workspace, size_t size) {
    if (size > (size_t)least(INT64_MAX >> 7, PTRDIFF_MAX))
        return REFUSE("context->workspace_size is %zu, which is more than any memory holds", size);
    // Treat it as an f16 vector, so that it may lie in an operand's gaps. An odd byte is unused.
    const int64_t halves = (int64_t)size / 2;
    const struct layout layout = {NORMKIT_F16, 1, 0, 0, 2 * halves, {{halves, 2}}};
    const struct placed own = place(&layout, workspace);
    FOR_EACH_OPERAND (operand, g->operands) {
        const struct placed other = place(&g->layouts[operand], at->of[operand]);
        if (bounds_meet(own, other) && overlaps(own, other))
            return REFUSE("context->workspace overlaps %s", operand_rules[operand].name);
    }
    return NORMKIT_OK;
}
