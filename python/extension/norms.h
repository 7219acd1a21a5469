// The library's calls, by the number that the Python package gives each norm.
#ifndef NORMKIT_EXTENSION_NORMS_H
#define NORMKIT_EXTENSION_NORMS_H

#include "normkit.h"

enum norm { LAYER, RMS, GROUP, INSTANCE, BATCH, NORMS };

static const struct {
    normkit_status (*forward)(const normkit_context *, const normkit_forward_args *);
    normkit_status (*backward)(const normkit_context *, const normkit_backward_args *);
} norms[NORMS] = {{normkit_layer_norm, normkit_layer_norm_backward},
                  {normkit_rms_norm, normkit_rms_norm_backward},
                  {normkit_group_norm, normkit_group_norm_backward},
                  {normkit_instance_norm, normkit_instance_norm_backward},
                  {normkit_batch_norm, normkit_batch_norm_backward}};

#endif
