#include "torch_plans.h"

#include <stdatomic.h>
#include <string.h>

#include "fields.h"

// All that a prepared call depends on: the arguments, with a stand-in for each address.
struct key {
    int64_t function, backward;
    union {
        normkit_forward_args forward;
        normkit_backward_args backward;
    } args;
};

struct plan {
    atomic_bool in_use;
    struct key key;
    size_t workspace_size;
    normkit_prepared prepared;
};

// A key may lie in any of a few neighbouring places. Pages that are never used cost no memory.
enum { PLANS = 512, NEIGHBOURS = 4 };
static struct plan plans[PLANS];

static void split(const normkit_forward_args *forward, const normkit_backward_args *backward,
                  struct key *key, normkit_addresses *addresses) {
    if (forward)
        memcpy(&key->args, forward, sizeof *forward);
    else
        memcpy(&key->args, backward, sizeof *backward);
    for (const struct field *f = forward ? forward_fields : backward_fields; f->name; f++) {
        normkit_tensor *view = (normkit_tensor *)((char *)&key->args + f->view);
        *address_in(addresses, f) = view->data;
        view->data = view->data ? plans : NULL;
    }
}

static size_t place_of(const struct key *key) {
    const normkit_tensor *x = key->backward ? &key->args.backward.x : &key->args.forward.x;
    uint64_t hash = (uint64_t)(key->function * 2 + key->backward) * 8 + (uint64_t)x->dtype;
    for (int axis = 0; axis < x->rank && axis < NORMKIT_MAX_RANK; axis++)
        hash = (hash + (uint64_t)x->shape[axis]) * UINT64_C(0x9e3779b97f4a7c15);
    return (size_t)(hash >> 32) % PLANS;
}

static bool has_key(const struct plan *plan, const struct key *key) {
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison, cert-exp42-c, cert-flp37-c)
    return memcmp(&plan->key, key, sizeof *key) == 0; // other padding would only cost a new plan
}

// Reserves the key's plan, or an empty one, or else the last neighbour. NULL if that is in use.
static struct plan *reserve(const struct key *key) {
    for (size_t i = 0, first = place_of(key); i < NEIGHBOURS; i++) {
        struct plan *plan = &plans[(first + i) % PLANS];
        if (atomic_exchange_explicit(&plan->in_use, true, memory_order_acquire))
            continue;
        if (i == NEIGHBOURS - 1 || plan->key.args.forward.size == 0 || has_key(plan, key))
            return plan;
        atomic_store_explicit(&plan->in_use, false, memory_order_release);
    }
    return NULL;
}

void run_planned_call(struct call *call, enum function function,
                      const normkit_forward_args *forward, const normkit_backward_args *backward) {
    struct key key;
    normkit_addresses addresses = {.size = sizeof addresses};
    memset(&key, 0, sizeof key);
    key.function = function;
    key.backward = !forward;
    split(forward, backward, &key, &addresses);
    struct plan *plan = has_stopped(call) ? NULL : reserve(&key);
    if (!plan) {
        run_call(call, function, forward, backward);
        return;
    }
    normkit_context context = torch_context(call);
    if (!has_key(plan, &key)) {
        normkit_context query = context;
        query.workspace_query = &plan->workspace_size;
        check_status(call, prepare_function(&plan->prepared, function, &query, forward, backward));
        memcpy(&plan->key, &key, sizeof key);
        if (has_stopped(call))
            plan->key.args.forward.size = 0;
    }
    run_prepared_call(call, &context, &plan->prepared, plan->workspace_size, &addresses);
    atomic_store_explicit(&plan->in_use, false, memory_order_release);
    count_call(call, function, !forward);
}
