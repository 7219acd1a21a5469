// Refuses what platform/build.h says that this build lacks.
#ifndef NORMKIT_LEFT_OUT_H
#define NORMKIT_LEFT_OUT_H

#include "request.h"

enum { WITH_EVERY_OPTION = WITH_F16 && WITH_BF16 && WITH_F64 && WITH_8_BIT && WITH_FUSIONS };

normkit_status normkit_refuse_backward(void);
normkit_status normkit_check_built(const struct request *request);

#endif
