// These enums travel in integer fields, so only this function brings their values into the record.
#include <normkit.h>

void normkit_enums(normkit_dtype dtype, normkit_backend backend, enum normkit_flags flags,
                   normkit_activation activation) {}
