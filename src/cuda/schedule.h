#ifndef NORMKIT_GPU_SCHEDULE_H
#define NORMKIT_GPU_SCHEDULE_H

#include "job.h"

// Sets the schedule and the routes from the job's call, which must not be empty.
void normkit_gpu_schedule(struct gpu_job *job);

#endif
