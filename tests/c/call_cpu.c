#include "call.h"
#include "plans.h"
#include "platform/features.h"
#include "prepared.h"
#include "shares.h"

const struct setting settings[] = {
    {.isa = 1, .threads = 3, .offset = AT_END, .tiny_cache = true},
    {.isa = 2, .threads = 2, .offset = AT_END, .tiny_cache = true, .prepared = 2},
    {.isa = 3, .offset = AT_END},
    {.threads = 64, .offset = 8, .tiny_cache = true, .workspace = true},
    {.threads = 3, .offset = AT_END, .shares = true, .tuning = 1},
    {.isa = 2, .offset = 1, .tiny_cache = true, .tuning = 2},
};
const int setting_count = COUNT(settings);

static void run_in_reverse(void *host, int64_t count, normkit_task task, void *arg) {
    CHECK(count <= *(const int *)host);
    for (int64_t end = count; end > 0; end -= 1 + end % 2) {
        task(end, end, arg); // as a host with more threads than work may
        task(end - 1 - (end > 1 && end % 2), end, arg);
    }
}

// One call, which any number of shares may make.
struct errand {
    call_function *caller;
    const struct problem *problem;
    const normkit_forward_args *forward;
    const normkit_backward_args *backward;
    const normkit_prepared *prepared; // if set, in place of `caller`
};

static normkit_status run_errand(const normkit_context *context, const void *arg) {
    const struct errand *e = arg;
    if (!e->prepared)
        return e->caller(context, e->problem, e->forward, e->backward);
    const normkit_addresses addresses = addresses_of(e->forward, e->backward);
    return normkit_run(e->prepared, context, &addresses);
}

// It draws no random number, which would change the problems that follow.
static uint64_t tuning_seed(const struct problem *p, int tuning) {
    uint64_t seed = (uint64_t)tuning;
    for (const char *letter = describe(p); *letter; letter++)
        seed = seed * 131 + (uint64_t)*letter;
    return mix(seed) | 1;
}

static normkit_context context_for(struct setting setting, int *most_tasks) {
    static normkit_pool *pool;
    pool = pool ? pool : normkit_pool_create(WITH_THREADS ? 2 : 1);
    if (setting.shares) // as it is, only for the query
        return normkit_make_share_context(0, setting.threads, forbidden_barrier, NULL);
    if (setting.threads == 2)
        return normkit_make_pool_context(pool);
    return normkit_make_context(setting.threads ? run_in_reverse : NULL, most_tasks,
                                setting.threads);
}

void call(const struct problem *p, struct setting setting, const normkit_forward_args *forward,
          const normkit_backward_args *backward) {
    if (setting.shares && !WITH_THREADS) // only threads can meet at a barrier
        setting.threads = 1;
    const bool prepares = setting.prepared && p->step == WHOLE_NORM;
    const bool has_workspace = setting.workspace || setting.prepared || setting.shares;
    int most_tasks =
        prepares && setting.prepared < setting.threads ? setting.prepared : setting.threads;
    normkit_context context = context_for(setting, &most_tasks);
    const struct features detected = normkit_features();
    struct features features = detected;
    features.isa = (uint8_t)(features.best - setting.isa % (features.best + 1));
    features.cache_bytes = setting.tiny_cache ? 0 : features.cache_bytes;
    normkit_set_features(features);
    if (setting.tuning)
        retune(tuning_seed(p, setting.tuning));

    normkit_prepared prepared;
    if (prepares) {
        normkit_context future = normkit_make_context(NULL, NULL, setting.prepared);
        future.workspace_query = &context.workspace_size;
        CHECK_THAT(prepare_copy(&prepared, &future, p, forward, backward) == NORMKIT_OK, "%s: %s",
                   describe(p), normkit_last_error());
    } else if (has_workspace) {
        context.workspace_query = &context.workspace_size;
        call_in(&context, p, forward, backward);
        context.workspace_query = NULL;
    }
    struct buffer workspace = {0};
    if (has_workspace && (setting.workspace || context.workspace_size > 0)) {
        workspace = make_buffer(NORMKIT_F16, 1, &(int64_t){(int64_t)context.workspace_size / 2},
                                PACKED, setting.offset, NULL);
        context.workspace = (void *)workspace.tensor.data;
    }

    const struct errand errand = {setting.caller ? setting.caller : try_call, p, forward, backward,
                                  prepares ? &prepared : NULL};
    const bool repays_threads = element_count(forward ? &forward->x : &backward->dy) >= 1 << 15;
    const normkit_status status =
        setting.shares
            ? run_shares(&context, run_errand, &errand, repays_threads)
            : run_errand(setting.threads || context.workspace ? &context : NULL, &errand);
    CHECK_THAT(status == NORMKIT_OK, "%s: %s", describe(p), normkit_last_error());
    free_buffer(&workspace);
    normkit_set_features(detected);
    if (setting.tuning)
        retune(0);
}
