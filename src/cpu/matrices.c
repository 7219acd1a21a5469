#include "matrices.h"

void normkit_copy(const struct worker *w, enum operand operand, enum direction direction,
                  bool lines_down, struct area area, char *copy, int64_t pitch) {
    const struct layout *layout = &w->g->layouts[operand];
    const struct axes down = lines_down ? outer_axes(layout) : inner_axes(layout);
    const struct axes across = lines_down ? inner_axes(layout) : outer_axes(layout);
    const struct range rows = lines_down ? area.lines : area.positions;
    const struct range columns = lines_down ? area.positions : area.lines;
    const normkit_dtype arithmetic = w->g->arithmetic;
    struct block block = {.type = layout->type,
                          .row_stride = down.at[0].stride,
                          .column_stride = across.at[0].stride};
    for (int64_t row = 0; row < rows.count; row += block.rows) {
        block.rows = least(axes_run(down, rows.first + row), rows.count - row);
        for (int64_t column = 0; column < columns.count; column += block.columns) {
            block.columns = least(axes_run(across, columns.first + column), columns.count - column);
            block.data = w->at->of[operand] + axes_offset(down, rows.first + row) +
                         axes_offset(across, columns.first + column);
            char *packed = copy + row * pitch + column * dtype_size(arithmetic);
            if (direction == TO_STAGE)
                normkit_widen(w->loops, arithmetic, &block, packed, pitch);
            else
                normkit_narrow(w->loops, arithmetic, &block, packed, pitch);
        }
    }
}

void normkit_copy_tile(const struct worker *w, enum operand operand, enum direction direction,
                       struct area area, struct matrix copy) {
    const int64_t pixels = w->order->pixels;
    if (pixels == 1)
        normkit_copy(w, operand, direction, w->order->walk == ROWS, area, copy.data,
                     copy.stride / row_positions(w, area));
    for (int64_t row = 0; pixels > 1 && row < count_rows(w, area); row++)
        normkit_copy(w, operand, direction, true,
                     (struct area){area.lines, {area.positions.first + row * pixels, pixels}},
                     copy.data + row * copy.stride, pixels * dtype_size(w->g->arithmetic));
}

struct matrix normkit_read_staged(const struct worker *w, enum operand operand, struct area area,
                                  struct stage *stage) {
    const struct matrix copy = in_stage(w, stage->memory, area);
    if (!is_same_area(stage->held, area))
        normkit_copy_tile(w, operand, TO_STAGE, area, copy);
    stage->held = area;
    return copy;
}
