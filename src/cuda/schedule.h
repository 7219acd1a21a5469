#ifndef NORMKIT_GPU_SCHEDULE_H
#define NORMKIT_GPU_SCHEDULE_H

#include "job.h"

// Sets the schedule from the job's call, which must not be empty.
void normkit_gpu_schedule(struct gpu_job *job);

// Sets anew the part of it that depends on the operands' alignment: the routes and the form.
void normkit_choose_form(struct gpu_job *job);

#endif
