#ifndef NORMKIT_THREADS_H
#define NORMKIT_THREADS_H

#include "driver.h"

// Runs a job's passes on the context's threads, or this thread's share of them.
void normkit_run_passes(const normkit_context *context, const struct job *job);

#endif
