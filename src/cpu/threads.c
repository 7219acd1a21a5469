#include "threads.h"

#include "platform/float_mode.h"

// One pass, on so many threads.
struct turn {
    const struct job *job;
    struct pass pass;
    bool helps; // a thread that is done takes some of the others' units
};

static struct range units_of(const struct pass *pass, int64_t thread) {
    if (pass->workers == 1)
        return (struct range){0, pass->units};
    const int64_t first = thread * pass->units / pass->workers;
    return (struct range){first, (thread + 1) * pass->units / pass->workers - first};
}

static void run_units(const struct turn *turn, struct worker *w, struct results *r,
                      struct range units, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i++)
        turn->pass.run(turn->job, w, r,
                       units.first + (turn->pass.backwards ? units.count - 1 - i : i));
}

// A thread starts with the same units in every pass, so it finds in its cache what the last one
// left. Then it helps the others, since cores seldom run equally fast.
static void run_and_help(const struct turn *turn, struct worker *w, struct results *r,
                         int64_t thread) {
    enum { BITES = 32 }; // of a thread's units: each costs an atomic addition
    for (int64_t i = 0; i < turn->pass.workers; i++) {
        const int64_t owner = (thread + i) % turn->pass.workers;
        const struct range units = units_of(&turn->pass, owner);
        const int64_t bite = divide_up(units.count, BITES);
        _Atomic int64_t *taken = &turn->job->shared.progress[owner].taken;
        while (atomic_load_explicit(taken, memory_order_relaxed) < units.count) {
            const int64_t begin = atomic_fetch_add_explicit(taken, bite, memory_order_relaxed);
            run_units(turn, w, r, units, begin, least(begin + bite, units.count));
        }
    }
}

static void run_threads(int64_t begin, int64_t end, void *arg) {
    if (begin >= end) // a host may pass an empty range, which has no scratch memory of its own
        return;
    const struct turn *turn = arg;
    const struct job *job = turn->job;
    const struct plan *plan = job->plan;
    const uint64_t float_mode = enter_default_float_mode();
    struct worker w;
    struct results r;
    normkit_place_worker(plan, job->at, job->memory, begin, &w, &r);
    for (int64_t thread = begin; thread < end; thread++) {
        const struct range units = units_of(&turn->pass, thread);
        if (turn->helps)
            run_and_help(turn, &w, &r, thread);
        else
            run_units(turn, &w, &r, units, 0, units.count);
    }
    if (plan->schedule.streamed)
        w.loops[plan->schedule.tile_type].copy->fence();
    restore_float_mode(float_mode);
}

// A host's shares keep to their own units, since none could safely zero the counters first.
void normkit_run_passes(const normkit_context *context, const struct job *job) {
    struct pass passes[MOST_PASSES];
    const int count = normkit_list_passes(job->plan, passes);
    for (int i = 0; i < count; i++) {
        struct turn turn = {job, passes[i], false};
        turn.pass.workers = least(turn.pass.workers, context->threads);
        if (context->barrier) {
            if (i > 0 && (passes[i - 1].workers > 1 || passes[i].workers > 1))
                context->barrier(context->host);
            if (context->share < turn.pass.workers)
                run_threads(context->share, context->share + 1, &turn);
        } else if (turn.pass.workers == 1) {
            run_threads(0, 1, &turn);
        } else {
            turn.helps = true;
            for (int64_t thread = 0; thread < turn.pass.workers; thread++)
                atomic_init(&job->shared.progress[thread].taken, 0);
            context->parallel_for(context->host, turn.pass.workers, run_threads, &turn);
        }
    }
}
