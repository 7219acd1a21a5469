#include "shares.h"

#include "check.h"

enum { MOST_SHARES = 16 };

int64_t barriers_passed;

void forbidden_barrier(void *host) { CHECK_THAT(false, "a share called the barrier"); }

struct team {
    const normkit_context *context;
    share_function *run;
    const void *arg;
    int count;
    bool has_threads;
    struct barrier *barrier;
    _Atomic int returned;
    struct member {
        struct team *team;
        struct thread *thread;
        normkit_status status;
        int barriers;
    } members[MOST_SHARES];
};

// Returns whether all shares have returned. That cannot change between the two waits.
static bool meet(struct team *team) {
    wait_at_barrier(team->barrier);
    const bool all_returned = team->returned == team->count;
    wait_at_barrier(team->barrier);
    return all_returned;
}

static void run_member(void *arg);

static void start_threads(struct team *team) {
    team->has_threads = true;
    team->barrier = make_barrier(team->count);
    for (struct member *m = team->members; m < team->members + team->count - 1; m++)
        m->thread = start_thread(run_member, m);
}

static void wait_for_all(void *host) {
    struct member *member = host;
    struct team *team = member->team;
    member->barriers++;
    if (!team->has_threads && team->returned == 0)
        start_threads(team);
    if (team->has_threads)
        meet(team);
}

static void run_member(void *arg) {
    struct member *member = arg;
    struct team *team = member->team;
    normkit_context context =
        normkit_make_share_context(member - team->members, team->count, wait_for_all, member);
    context.workspace = team->context->workspace;
    context.workspace_size = team->context->workspace_size;
    member->status = team->run(&context, team->arg);
    team->returned++;
    while (team->has_threads && !meet(team)) // so that a surplus barrier fails instead of hanging
        continue;
}

normkit_status run_shares(const normkit_context *context, share_function *run, const void *arg,
                          bool at_once) {
    struct team team = {context, run, arg, (int)context->threads};
    if (team.count < 1 || team.count > MOST_SHARES)
        abort();
    for (int i = 0; i < team.count; i++)
        team.members[i].team = &team;
    if (at_once)
        start_threads(&team);
    struct member *last = &team.members[team.count - 1];
    run_member(last);
    for (int i = team.count - 2; i >= 0; i--) {
        struct member *m = &team.members[i];
        if (team.has_threads)
            join_thread(m->thread);
        else
            run_member(m);
        CHECK_THAT(m->status == last->status && m->barriers == last->barriers,
                   "share %d has status %d after %d barriers, but the last %d after %d", i,
                   m->status, m->barriers, last->status, last->barriers);
    }
    if (team.has_threads)
        free_barrier(team.barrier);
    barriers_passed += last->barriers;
    return last->status;
}
