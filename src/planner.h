// What the files that make a plan share. A call's inputs must be planned before its outputs.
#ifndef NORMKIT_PLANNER_H
#define NORMKIT_PLANNER_H

#include "error.h"
#include "plan.h"
#include "views.h"

struct shape {
    int rank;
    int64_t extents[NORMKIT_MAX_RANK];
};

// What planning knows of x, for the other operands to be checked against.
struct planner {
    struct plan *plan;
    enum norm norm;
    const normkit_tensor *x;
    const char *x_name;
    uint32_t line_axes; // the rest are positions
    struct shape parameters, statistics;
    struct views *views;
};

// The arguments that forward and backward share.
struct common_args {
    double eps;
    uint32_t axes, flags;
    int64_t groups;
    int32_t round_to, activation;
    double negative_slope;
    const char *x_name;
    const normkit_tensor *x, *weight, *bias, *mean, *rstd, *running_mean, *running_var;
    const normkit_tensor *scale, *shift, *moments;
};

#define COMMON_ARGS(args)                                                                          \
    {                                                                                              \
        (args)->eps, (args)->axes, (args)->flags, (args)->groups, (args)->round_to,                \
            (args)->activation, (args)->negative_slope, "x", &(args)->x, &(args)->weight,          \
            &(args)->bias, &(args)->mean, &(args)->rstd, &(args)->running_mean,                    \
            &(args)->running_var, &(args)->scale, &(args)->shift, &(args)->moments                 \
    }

static inline bool has_fusions(const struct common_args *args) {
    return args->flags & NORMKIT_ZERO_CENTERED || args->round_to || args->activation ||
           args->negative_slope != 0 || args->scale->data || args->shift->data;
}

// ---- plan.c ----

// Starts the planner, whose `views` must be set, and plans all inputs of `args` but the statistics
// and fusions.
normkit_status normkit_plan_common(struct planner *planner, struct plan *plan, enum norm norm,
                                   bool backward, const struct common_args *args);
// The same for all of backward's inputs but dx_addend and gradient_sums.
normkit_status normkit_plan_backward_inputs(struct planner *planner, struct plan *plan,
                                            enum norm norm, const normkit_backward_args *args);

normkit_status normkit_plan_operand(struct planner *planner, const char *name,
                                    const normkit_tensor *tensor, enum access access,
                                    struct operand *operand);
normkit_status normkit_plan_vector(struct planner *planner, const char *name,
                                   const normkit_tensor *tensor, enum access access,
                                   const struct shape *shape, struct vector *vector);
normkit_status normkit_plan_sample_vectors(struct planner *planner, const char *name,
                                           const normkit_tensor *tensor, enum access access,
                                           struct sample_vectors *vectors);

// For a vector that may be absent.
static inline normkit_status plan_vector(struct planner *planner, const char *name,
                                         const normkit_tensor *tensor, enum access access,
                                         const struct shape *shape, struct vector *vector) {
    return tensor->data ? normkit_plan_vector(planner, name, tensor, access, shape, vector)
                        : NORMKIT_OK;
}

// ---- plan_fusions.c ----

// Comes between forward's inputs and its outputs.
normkit_status normkit_plan_forward_fusions(struct planner *planner,
                                            const struct common_args *common,
                                            const normkit_forward_args *args);
normkit_status normkit_plan_backward_fusions(struct planner *planner,
                                             const struct common_args *common,
                                             const normkit_backward_args *args);
normkit_status normkit_plan_fused_gradients(struct planner *planner,
                                            const normkit_backward_args *args);

// ---- plan_sync.c ----

normkit_status normkit_plan_given_moments(struct planner *planner, const struct common_args *args);
normkit_status normkit_plan_given_sums(struct planner *planner, const normkit_tensor *sums);

#endif
