// Where the operand of each name lies in the library's structs.
#ifndef NORMKIT_EXTENSION_FIELDS_H
#define NORMKIT_EXTENSION_FIELDS_H

#include "normkit.h"

enum { MOST_OPERANDS = 27 };

struct field {
    const char *name;
    size_t view;    // its offset in the arguments
    size_t address; // its offset in a normkit_addresses
};

// Each ends with a field that has no name.
extern const struct field forward_fields[], backward_fields[];

static inline const void **address_in(normkit_addresses *addresses, const struct field *field) {
    return (const void **)((char *)addresses + field->address);
}

#endif
