#include "error.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "platform/thread_text.h"

const char *normkit_last_error(void) { return normkit_thread_text(); }

void normkit_set_error(const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(normkit_thread_text(), THREAD_TEXT_SIZE, format, values);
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
