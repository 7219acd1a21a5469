#include "vectors.h"

// The first evenly spaced elements of a range.
static struct block first_block(struct vector vector, struct range range) {
    const struct axes axes = inner_axes(vector.layout);
    return (struct block){.data = vector.data + axes_offset(axes, range.first),
                          .type = vector.layout->type,
                          .rows = 1,
                          .columns = least(axes_run(axes, range.first), range.count),
                          .column_stride = axes.at[0].stride};
}

void normkit_read_vector(const struct loops *loops, struct vector vector, struct range range,
                         double if_absent, normkit_dtype as, void *to) {
    if (!vector.data) {
        float narrow = (float)if_absent;
        char *value = as == NORMKIT_F64 ? (char *)&if_absent : (char *)&narrow;
        normkit_widen(loops, as, &(struct block){value, as, 1, range.count, 0, 0}, to, 0);
        return;
    }
    for (int64_t done = 0; done < range.count;) {
        const struct block block =
            first_block(vector, (struct range){range.first + done, range.count - done});
        normkit_widen(loops, as, &block, (char *)to + done * dtype_size(as), 0);
        done += block.columns;
    }
}

void normkit_write_vector(const struct loops *loops, struct vector vector, struct range range,
                          normkit_dtype as, const void *from) {
    for (int64_t done = 0; vector.data && done < range.count;) {
        const struct block block =
            first_block(vector, (struct range){range.first + done, range.count - done});
        normkit_narrow(loops, as, &block, (const char *)from + done * dtype_size(as), 0);
        done += block.columns;
    }
}
