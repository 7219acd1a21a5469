#ifndef NORMKIT_ERROR_H
#define NORMKIT_ERROR_H

#include "normkit.h"
#include "platform/compiler.h"

// Sets this thread's error text.
COLD PRINTF_LIKE void normkit_set_error(const char *format, ...);

#define FAIL(status, ...) (normkit_set_error(__VA_ARGS__), status)
#define REFUSE(...) FAIL(NORMKIT_INVALID_ARGUMENT, __VA_ARGS__)

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const normkit_status tried = (call);                                                       \
        if (tried != NORMKIT_OK)                                                                   \
            return tried;                                                                          \
    } while (0)

// A shape as "(2, 3)", for an error text.
struct shape_text {
    char text[NORMKIT_MAX_RANK * 22 + 3];
};
COLD struct shape_text normkit_shape_text(int rank, const int64_t *shape);

#endif
