#ifndef NORMKIT_PASSES_H
#define NORMKIT_PASSES_H

#include "worker.h"

// Does all the work of a job whose scratch memory is in place.
void normkit_run_passes(const normkit_context *context, const struct job *job);

#endif
