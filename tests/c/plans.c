#include "plans.h"

#include <stdio.h>
#include <string.h>

#include "call/request.h"
#include "cpu/cpu.h"

struct plan_facts facts_of_plan(normkit_norm norm, const normkit_forward_args *forward,
                                const normkit_backward_args *backward, int64_t threads) {
    static const char *const groupings[] = {"by band", "whole rows", "by step"};
    struct addresses at;
    struct plan plan;
    struct plan_facts facts = {0};
    const struct request request = forward ? normkit_forward_request(norm, forward, &at)
                                           : normkit_backward_request(norm, backward, &at);
    if (normkit_find_geometry(&request, &plan.geometry) != NORMKIT_OK)
        return facts;
    normkit_cpu_plan(&plan, threads);
    const struct order *o = &plan.order;
    const struct schedule *s = &plan.schedule;
    facts.workers = s->workers;
    (void)snprintf(facts.path, sizeof facts.path, "%s%s%s%s%s%s%s%s%s, %s",
                   o->walk == ROWS ? "rows" : "columns", s->formula.form & PLAIN ? ", plain" : "",
                   o->copies > 1 ? ", copies" : "", o->pixels > 1 ? ", small planes" : "",
                   o->joins_members             ? ", joined members"
                   : has_groups(&plan.geometry) ? ", joined groups"
                                                : "",
                   o->short_sample ? ", short samples" : "", s->staged ? ", staged" : "",
                   s->streamed ? ", streamed" : "", s->pipelines ? ", pipelined" : "",
                   plan.few_rows ? "few rows" : groupings[s->grouping]);
    return facts;
}

void retune(uint64_t seed) {
    static int64_t shipped[sizeof normkit_tuning / sizeof(int64_t)];
    int64_t numbers[sizeof shipped / sizeof *shipped];
    if (!shipped[0])
        memcpy(shipped, &normkit_tuning, sizeof shipped);
    for (size_t i = 0; i < sizeof shipped / sizeof *shipped; i++) {
        static const int64_t divisors[] = {3, 16, 500};
        const uint64_t choice = (seed * (2 * i + 1) * UINT64_C(0x9e3779b97f4a7c15)) >> 62;
        numbers[i] = !seed         ? shipped[i]
                     : choice == 3 ? shipped[i] * 3
                                   : shipped[i] / divisors[choice] + 1;
    }
    memcpy(&normkit_tuning, numbers, sizeof numbers);
}
