// Launches the kernels of a job. Nothing here allocates or waits.
#ifndef NORMKIT_LAUNCHES_H
#define NORMKIT_LAUNCHES_H

#include "devices.h"
#include "job.h"

// The job's workspace has been placed.
normkit_status normkit_launch_job(struct job_with_axes *given, struct queue queue);

// What a BatchNorm across processes does for each channel. It leaves what it finds in the job's
// factors and slopes, if there are any.
normkit_status normkit_launch_batch(struct job_with_axes *given, struct queue queue);

// For a call with no lines or no positions, which has no schedule.
normkit_status normkit_launch_empty(struct job_with_axes *given, struct queue queue);

#endif
