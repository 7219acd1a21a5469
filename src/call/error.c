#include "error.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

static _Thread_local char last_error[512];

const char *normkit_last_error(void) { return last_error; }

void normkit_set_error(const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(last_error, sizeof last_error, format, values);
    va_end(values);
}

struct shape_text normkit_shape_text(int rank, const int64_t *shape) {
    struct shape_text result = {"("};
    size_t length = 1;
    for (int axis = 0; axis < rank; axis++)
        length += (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64,
                                   axis ? ", " : "", shape[axis]);
    result.text[length] = ')';
    return result;
}
