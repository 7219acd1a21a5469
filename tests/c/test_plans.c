// Which path each kind of shape takes, and that no tuning number changes a result.
#include <stdio.h>

#include "plans.h"
#include "platform/features.h"
#include "sweeps.h"

// ---- Paths ----

enum direction { FORWARD, BACKWARD };

// For 4 threads and 32 MiB of cache.
static const struct {
    const char *kind;
    struct problem problem;
    enum direction direction;
    const char *path;
} paths[] = {
    // clang-format off
    {"one token", {LAYER, SHAPE(1, 768)}, FORWARD, "rows, few rows"},
    {"one token", {RMS, SHAPE(1, 4096)}, FORWARD, "rows, plain, few rows"},
    {"a few tokens", {LAYER, SHAPE(4, 768)}, FORWARD, "rows, few rows"},
    {"usual rows", {LAYER, SHAPE(512, 768)}, FORWARD, "rows, pipelined, whole rows"},
    {"usual rows", {LAYER, SHAPE(512, 768)}, BACKWARD, "rows, whole rows"},
    {"usual rows", {RMS, SHAPE(512, 4096), .type = NORMKIT_BF16}, FORWARD,
     "rows, plain, pipelined, whole rows"},
    {"very long rows", {LAYER, SHAPE(16, 100000)}, FORWARD, "rows, by band"},
    {"one very long row", {LAYER, SHAPE(1, 1000000)}, FORWARD, "rows, by step"},
    {"few long rows", {LAYER, SHAPE(32, 8192)}, BACKWARD, "rows, by step"},
    {"tiny rows", {LAYER, SHAPE(50000, 3)}, FORWARD, "columns, staged, by band"},
    {"channels-first", {LAYER, SHAPE(8, 96, 28, 28), .axes = NORMKIT_AXIS(1)}, FORWARD,
     "columns, by band"},
    {"channels-first", {GROUP, SHAPE(8, 64, 28, 28), .groups = 32}, FORWARD, "rows, by band"},
    {"channels-first", {BATCH, SHAPE(8, 64, 28, 28)}, BACKWARD, "rows, by band"},
    {"channels-last", {GROUP, SHAPE(16, 64, 28, 28), .groups = 32, .layout = CHANNELS_LAST},
     FORWARD, "columns, by band"},
    {"channels-last", {BATCH, SHAPE(8, 64, 28, 28), .layout = CHANNELS_LAST}, FORWARD,
     "columns, by step"},
    {"few channels", {BATCH, SHAPE(8, 3, 224, 224), .layout = CHANNELS_LAST}, FORWARD,
     "columns, copies, by step"},
    {"few channels", {BATCH, SHAPE(256, 3, 32, 32)}, FORWARD, "rows, by step"},
    {"small planes", {BATCH, SHAPE(64, 512, 2, 2)}, FORWARD, "columns, small planes, by band"},
    {"small groups", {GROUP, SHAPE(8, 512, 7, 7), .groups = 32}, FORWARD,
     "rows, joined members, by band"},
    {"tiny planes", {GROUP, SHAPE(64, 256, 2, 2), .groups = 32}, BACKWARD,
     "rows, joined groups, whole rows"},
    {"a short inner axis", {LAYER, SHAPE(1024, 256, 4), .axes = NORMKIT_AXIS(1)}, FORWARD,
     "columns, staged, by band"},
    {"rows of a wider matrix", {LAYER, SHAPE(512, 768), .layout = PADDED}, FORWARD,
     "rows, pipelined, whole rows"},
    {"strided", {LAYER, SHAPE(512, 768), .layout = STEPPED}, FORWARD,
     "rows, staged, pipelined, whole rows"},
    {"mixed types", {LAYER, SHAPE(512, 768), .out_type = NORMKIT_BF16}, FORWARD,
     "rows, staged, pipelined, whole rows"},
    {"a scale for each token", {LAYER, SHAPE(512, 768), .fusions = SCALE}, FORWARD,
     "rows, short samples, whole rows"},
    {"larger than the cache", {LAYER, SHAPE(8192, 4096)}, FORWARD,
     "rows, streamed, pipelined, whole rows"},
    // clang-format on
};

// A plan touches no data, so the tensors need not exist.
static normkit_tensor view_of(const struct problem *p, normkit_dtype type) {
    normkit_tensor view = normkit_make_tensor(type, p, p->rank, p->shape, NULL);
    lay_out(&view, p->layout);
    return view;
}

static struct plan_facts facts_of(struct problem p, enum direction direction) {
    p = complete(p);
    const normkit_tensor absent = {0};
    const normkit_tensor vector = NORMKIT_TENSOR(NORMKIT_F32, &p, p.shape[__builtin_ctz(p.axes)]);
    const normkit_forward_args forward = {.size = sizeof forward,
                                          .axes = p.axes,
                                          .groups = p.groups,
                                          .x = view_of(&p, p.type),
                                          .y = view_of(&p, p.out_type),
                                          .weight = vector,
                                          .bias = p.norm == RMS ? absent : vector,
                                          .scale =
                                              p.fusions & SCALE ? view_of(&p, p.type) : absent};
    const normkit_backward_args backward = {.size = sizeof backward,
                                            .axes = p.axes,
                                            .groups = p.groups,
                                            .x = forward.x,
                                            .dy = forward.y,
                                            .weight = vector,
                                            .dx = forward.x,
                                            .dweight = vector,
                                            .dbias = forward.bias};
    return facts_of_plan(NORMKIT_LAYER_NORM + p.norm, direction == FORWARD ? &forward : NULL,
                         &backward, 4);
}

TEST(each_kind_of_shape_takes_its_path) {
    const struct features detected = normkit_features();
    normkit_set_features((struct features){32 << 20, detected.best, detected.isa, true});
    for (int i = 0; i < COUNT(paths); i++) {
        const struct plan_facts facts = facts_of(paths[i].problem, paths[i].direction);
        CHECK_THAT(strcmp(facts.path, paths[i].path) == 0, "%s (%d) takes \"%s\", not \"%s\"",
                   paths[i].kind, i, facts.path, paths[i].path);
    }
    normkit_set_features(detected);
}

// ---- Tuning ----

static const char *const routes[][2] = {{"rows", "whole rows"},
                                        {"rows", "by band"},
                                        {"rows", "by step"},
                                        {"columns", "by band"},
                                        {"columns", "by step"}};
static bool taken[COUNT(routes)][2];

static normkit_status note_route(const normkit_context *context, const struct problem *p,
                                 const normkit_forward_args *forward,
                                 const normkit_backward_args *backward) {
    const struct plan_facts facts = facts_of_plan(NORMKIT_LAYER_NORM + p->norm, forward, backward,
                                                  context ? context->threads : 1);
    for (int i = 0; i < COUNT(routes); i++)
        taken[i][!forward] |=
            strstr(facts.path, routes[i][0]) == facts.path && strstr(facts.path, routes[i][1]);
    return try_call(context, p, forward, backward);
}

TEST(slow_tuning_numbers_change_no_bit) {
    static const int threads[] = {0, 3, 8, 64};
    for (int i = 0; i < 2 * COUNT(walks); i++) {
        struct problem p = large_walk(i, 70000);
        p.type = types[i % 7 % COUNT(types)];
        p.out_layout = i % 11 == 4 ? STEPPED : i % 11 == 9 ? TRANSPOSED : SAME_AS_X;
        p = complete(p);
        struct inputs in = make_inputs(&p);
        struct solution usual = solve(&p, &in, (struct setting){0});
        for (int tuning = 1; tuning <= 12; tuning++) {
            struct solution other = solve(&p, &in,
                                          (struct setting){.threads = threads[tuning % 4],
                                                           .tiny_cache = tuning % 3 == 0,
                                                           .tuning = tuning,
                                                           .caller = note_route});
            char difference[32];
            (void)snprintf(difference, sizeof difference, "with tuning %d", tuning);
            check_same(&p, &in, &other, &usual, difference);
            free_solution(&other);
        }
        free_solution(&usual);
        free_inputs(&in);
    }
    for (int i = 0; i < COUNT(routes); i++)
        CHECK_THAT(taken[i][FORWARD] && taken[i][BACKWARD], "no problem takes \"%s, %s\"",
                   routes[i][0], routes[i][1]);
}
