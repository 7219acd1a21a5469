// oneDNN, with each primitive and its scratchpad made once. Its `rstd` holds the variance.
#include <dnnl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "native.h"

struct prepared {
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    dnnl_primitive_t primitive;
    int count;
    dnnl_exec_arg_t args[10];
};

static dnnl_memory_desc_t describe_data(const struct workload *w, bool is_codes) {
    dnnl_dims_t shape, strides;
    // oneDNN normalizes the last axis, wherever that lies in memory.
    for (int axis = 0; axis < w->rank; axis++) {
        const int64_t from = w->norm > RMS || axis < w->axis ? axis
                             : axis == w->rank - 1           ? w->axis
                                                             : axis + 1;
        shape[axis] = w->shape[from];
        strides[axis] = w->strides[from];
    }
    const dnnl_data_type_t type = is_codes                  ? dnnl_s8
                                  : w->dtype == NORMKIT_F32 ? dnnl_f32
                                  : w->dtype == NORMKIT_F16 ? dnnl_f16
                                                            : dnnl_bf16;
    dnnl_memory_desc_t data = NULL;
    dnnl_memory_desc_create_with_strides(&data, (int)w->rank, shape, type, strides);
    return data;
}

// Returns NULL if oneDNN has no kernel for the workload.
static dnnl_primitive_desc_t describe_primitive(const struct workload *w, dnnl_engine_t engine) {
    const unsigned flags = dnnl_use_scale | (w->norm == RMS ? dnnl_rms_norm : dnnl_use_shift) |
                           (w->inference ? dnnl_use_global_stats : 0);
    const dnnl_prop_kind_t kind = w->inference ? dnnl_forward_inference : dnnl_forward_training;
    const int64_t groups = w->norm == GROUP ? w->groups : w->shape[1];
    const float eps = (float)w->eps;
    dnnl_memory_desc_t data = describe_data(w, false), out = describe_data(w, w->codes);
    dnnl_primitive_attr_t attr = NULL;
    dnnl_primitive_attr_create(&attr);
    dnnl_primitive_attr_set_scratchpad_mode(attr, dnnl_scratchpad_mode_user);
    if (w->codes)
        dnnl_primitive_attr_set_scales_mask(attr, DNNL_ARG_DST, 0);

    dnnl_primitive_desc_t forward = NULL, backward = NULL;
    if (w->norm <= RMS)
        dnnl_layer_normalization_forward_primitive_desc_create(&forward, engine, kind, data, out,
                                                               NULL, eps, flags, attr);
    else if (w->norm == BATCH)
        dnnl_batch_normalization_forward_primitive_desc_create(&forward, engine, kind, data, data,
                                                               eps, flags, attr);
    else
        dnnl_group_normalization_forward_primitive_desc_create(&forward, engine, kind, data, data,
                                                               groups, eps, flags, attr);
    if (forward && w->backward) {
        if (w->norm <= RMS)
            dnnl_layer_normalization_backward_primitive_desc_create(
                &backward, engine, dnnl_backward, data, data, data, NULL, eps, flags, forward,
                attr);
        else if (w->norm == BATCH)
            dnnl_batch_normalization_backward_primitive_desc_create(
                &backward, engine, dnnl_backward, data, data, data, eps, flags, forward, attr);
        else
            dnnl_group_normalization_backward_primitive_desc_create(
                &backward, engine, dnnl_backward, data, data, data, groups, eps, flags, forward,
                attr);
        dnnl_primitive_desc_destroy(forward);
    }
    dnnl_primitive_attr_destroy(attr);
    dnnl_memory_desc_destroy(data);
    dnnl_memory_desc_destroy(out);
    return w->backward ? backward : forward;
}

static void add_argument(struct prepared *p, const_dnnl_primitive_desc_t primitive, int name,
                         void *data) {
    const_dnnl_memory_desc_t layout =
        dnnl_primitive_desc_query_md(primitive, dnnl_query_exec_arg_md, name);
    if (!data || dnnl_memory_desc_get_size(layout) == 0)
        return;
    p->args[p->count].arg = name;
    dnnl_memory_create(&p->args[p->count++].memory, layout, p->engine, data);
}

EXPORT void bench_onednn_release(struct prepared *p) {
    for (int i = 0; i < p->count; i++)
        dnnl_memory_destroy(p->args[i].memory);
    dnnl_primitive_destroy(p->primitive);
    dnnl_stream_destroy(p->stream);
    dnnl_engine_destroy(p->engine);
    free(p);
}

EXPORT struct prepared *bench_onednn_prepare(const struct workload *w) {
    struct prepared *p = calloc(1, sizeof *p);
    if (!p)
        return NULL;
    dnnl_engine_create(&p->engine, dnnl_cpu, 0);
    dnnl_stream_create(&p->stream, p->engine, dnnl_stream_default_flags);
    dnnl_primitive_desc_t primitive = describe_primitive(w, p->engine);
    if (!primitive) {
        bench_onednn_release(p);
        return NULL;
    }
    dnnl_primitive_create(&p->primitive, primitive);
    add_argument(p, primitive, DNNL_ARG_SRC, w->x);
    add_argument(p, primitive, DNNL_ARG_SCALE, w->weight);
    add_argument(p, primitive, DNNL_ARG_MEAN, w->inference ? w->running_mean : w->mean);
    add_argument(p, primitive, DNNL_ARG_VARIANCE, w->inference ? w->running_var : w->rstd);
    add_argument(p, primitive, DNNL_ARG_SCRATCHPAD, DNNL_MEMORY_ALLOCATE); // NOLINT: oneDNN's cast
    if (w->backward) {
        add_argument(p, primitive, DNNL_ARG_DIFF_DST, w->dy);
        add_argument(p, primitive, DNNL_ARG_DIFF_SRC, w->out);
        add_argument(p, primitive, DNNL_ARG_DIFF_SCALE, w->dweight);
        add_argument(p, primitive, DNNL_ARG_DIFF_SHIFT, w->dbias);
    } else {
        add_argument(p, primitive, DNNL_ARG_DST, w->out);
        add_argument(p, primitive, DNNL_ARG_SHIFT, w->bias);
    }
    if (w->codes) {
        dnnl_memory_desc_t one = NULL;
        dnnl_memory_desc_create_with_tag(&one, 1, (dnnl_dims_t){1}, dnnl_f32, dnnl_a);
        p->args[p->count].arg = DNNL_ARG_ATTR_SCALES | DNNL_ARG_DST;
        dnnl_memory_create(&p->args[p->count++].memory, one, p->engine, w->y_scales);
        dnnl_memory_desc_destroy(one);
    }
    dnnl_primitive_desc_destroy(primitive);
    return p;
}

// Returns the error's text, or NULL.
EXPORT const char *bench_onednn(const struct prepared *p, int64_t calls) {
    for (int64_t i = 0; i < calls; i++)
        if (dnnl_primitive_execute(p->primitive, p->stream, p->count, p->args) != dnnl_success)
            return "dnnl_primitive_execute failed";
    dnnl_stream_wait(p->stream);
    return NULL;
}

EXPORT const char *bench_onednn_version(void) {
    static char text[40];
    (void)snprintf(text, sizeof text, "%d.%d.%d", dnnl_version()->major, dnnl_version()->minor,
                   dnnl_version()->patch);
    return text;
}
