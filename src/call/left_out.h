// Refuses what platform/build.h says that this build lacks.
#ifndef NORMKIT_LEFT_OUT_H
#define NORMKIT_LEFT_OUT_H

#include "request.h"

normkit_status normkit_refuse_backward(void);
normkit_status normkit_check_types_built(const struct request *request);

#endif
