// Plans the steps of a BatchNorm across processes.
#include <inttypes.h>

#include "planner.h"
#include "sync.h"

// `parts` says whether an axis of parts comes first.
static normkit_status plan_table(struct views *views, const char *name,
                                 const normkit_tensor *tensor, enum access access, bool parts,
                                 int rows, int64_t channels, struct table *table) {
    TRY(normkit_admit_view(views, name, tensor, access));
    if (tensor->dtype != NORMKIT_F64)
        return REFUSE("%s must be f64", name);
    if (tensor->rank != 2 + parts || tensor->shape[parts] != rows ||
        tensor->shape[parts + 1] != channels)
        return REFUSE("%s has shape %s, but needs (%s%d, %" PRId64 ")", name,
                      normkit_shape_text(tensor->rank, tensor->shape).text, parts ? "parts, " : "",
                      rows, channels);
    int64_t strides[3] = {0};
    for (int axis = 0; axis < tensor->rank; axis++)
        strides[axis + !parts] =
            tensor->shape[axis] > 1 ? tensor->strides[axis] * dtype_size(NORMKIT_F64) : 0;
    *table = (struct table){(char *)tensor->data, parts ? tensor->shape[0] : 1, strides[0],
                            strides[1], strides[2]};
    return NORMKIT_OK;
}

static normkit_status plan_own_table(struct planner *planner, const char *name,
                                     const normkit_tensor *tensor, enum access access, int rows,
                                     struct table *table) {
    if (planner->norm != BATCH_NORM)
        return REFUSE("%s is given, but only batch norm has it", name);
    return plan_table(planner->views, name, tensor, access, false, rows, planner->plan->parameters,
                      table);
}

normkit_status normkit_plan_given_moments(struct planner *planner, const struct common_args *args) {
    if (planner->plan->inference)
        return REFUSE("moments is given, but inference has only running statistics");
    if (args->mean->data || args->rstd->data)
        return REFUSE("%s is given, but moments takes its place",
                      args->mean->data ? "mean" : "rstd");
    return plan_own_table(planner, "moments", args->moments, READ, MOMENT_ROWS,
                          &planner->plan->moments);
}

static normkit_status plan_sums(struct planner *planner, const normkit_tensor *sums,
                                enum access access, struct table *table) {
    TRY(plan_own_table(planner, "gradient_sums", sums, access, TOTALS, table));
    if (!planner->plan->moments.data && planner->plan->parameters > 0)
        return REFUSE("moments is required with gradient_sums");
    return NORMKIT_OK;
}

normkit_status normkit_plan_given_sums(struct planner *planner, const normkit_tensor *sums) {
    return plan_sums(planner, sums, READ, &planner->plan->gradient_sums);
}

normkit_status normkit_plan_moments(const normkit_forward_args *args, struct plan *plan,
                                    struct views *views) {
    const normkit_forward_args used = {.axes = args->axes, .x = args->x};
    const struct common_args common = COMMON_ARGS(&used);
    struct planner planner;
    planner.views = views;
    TRY(normkit_plan_common(&planner, plan, BATCH_NORM, false, &common));
    if (args->y.dtype == NORMKIT_F64)
        plan->arithmetic = NORMKIT_F64;
    return plan_own_table(&planner, "moments", &args->moments, WRITE, MOMENT_ROWS,
                          &plan->moments_out);
}

normkit_status normkit_plan_merge(const normkit_tensor *parts, const normkit_tensor *moments,
                                  struct plan *plan, struct views *views) {
    views->count = 0;
    const bool has_axes = parts->rank > 0 && parts->rank <= NORMKIT_MAX_RANK;
    *plan = (struct plan){.parameters = has_axes ? parts->shape[parts->rank - 1] : 0};
    TRY(plan_table(views, "parts", parts, READ, true, MOMENT_ROWS, plan->parameters,
                   &plan->moments));
    return plan_table(views, "moments", moments, WRITE, false, MOMENT_ROWS, plan->parameters,
                      &plan->moments_out);
}

// The sums are dweight and dbias, with statistics that do not depend on x.
normkit_status normkit_plan_gradient_sums(const normkit_backward_args *args, struct plan *plan,
                                          struct views *views) {
    struct planner planner;
    planner.views = views;
    struct table sums;
    TRY(normkit_plan_backward_inputs(&planner, plan, BATCH_NORM, args));
    TRY(plan_sums(&planner, &args->gradient_sums, WRITE, &sums));
    for (int total = 0; total < TOTALS && plan->parameters > 0; total++)
        plan->totals[total] = (struct vector){table_at(&sums, 0, total, 0),
                                              NORMKIT_F64,
                                              {1, {{plan->parameters, sums.channel_stride}}}};
    return NORMKIT_OK;
}
