// Gives the kernels a window of weight and bias in the arithmetic type. A zero-centred weight and
// a sample's scale and shift go into the window, and so cost the kernels nothing.
#include "worker.h"

static const void *read_modulation(const struct worker *worker,
                                   const struct sample_vectors *vectors, void *buffer) {
    if (!vectors->first.data)
        return NULL;
    const struct vector vector = of_sample(vectors, worker->parameters.sample);
    normkit_read_vector(worker->job->kernels, &vector, worker->parameters.window, buffer);
    return buffer;
}

static void adjust_window(const struct worker *worker) {
    const struct plan *plan = worker->job->plan;
    const struct kernels *kernels = worker->job->kernels;
    const int64_t count = worker->parameters.window.count;
    const void *scale = read_modulation(worker, &plan->scale, worker->parameters.scale);
    kernels->modulate(worker->parameters.weight, scale, NULL, plan->zero_centred, count);
    if (plan->modulated && reads_bias(plan))
        kernels->modulate(worker->parameters.bias, scale,
                          read_modulation(worker, &plan->shift, worker->parameters.shift), false,
                          count);
}

static const void *load_parameter(struct worker *worker, const struct vector *parameter,
                                  float if_absent, char *buffer, int64_t first, bool refill) {
    const struct job *job = worker->job;
    const struct range window = worker->parameters.window;
    const int64_t real = dtype_size(job->plan->arithmetic);
    if (!converts(job, parameter))
        return parameter->data + first * real;
    if (refill) {
        if (parameter->data)
            normkit_read_vector(job->kernels, parameter, window, buffer);
        else
            job->kernels->widen(
                buffer, 0, &(struct block){(char *)&if_absent, NORMKIT_F32, 1, window.count, 0, 0});
        replicate(buffer, window.count * real, job->schedule.replicas);
    }
    return buffer + (first - window.first) * real;
}

void normkit_load_parameters(struct worker *worker, struct range positions) {
    const struct plan *plan = worker->job->plan;
    const struct range needed = plan->parameters_by_position ? positions : band_channels(worker);
    const int64_t sample = plan->modulated ? worker->band.first / plan->sample_lines : 0;
    struct range *window = &worker->parameters.window;
    const bool refill = needed.first < window->first ||
                        needed.first + needed.count > window->first + window->count ||
                        sample != worker->parameters.sample;
    if (refill) {
        window->count = worker->job->schedule.parameter_window;
        window->first = least(needed.first, plan->parameters - window->count);
        worker->parameters.sample = sample;
    }
    worker->factors.weight =
        load_parameter(worker, &plan->weight, 1, worker->parameters.weight, needed.first, refill);
    // Adding -0 changes nothing, not even the sign of a zero.
    if (reads_bias(plan))
        worker->factors.bias = load_parameter(worker, &plan->bias, -0.0F, worker->parameters.bias,
                                              needed.first, refill);
    if (refill && (plan->modulated || plan->zero_centred))
        adjust_window(worker);
}
