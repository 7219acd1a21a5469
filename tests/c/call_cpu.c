#include "call.h"
#include "cpu/machine.h"

const struct setting settings[] = {
    {.isa = 1, .threads = 3, .offset = AT_END, .tiny_cache = true},
    {.isa = 2, .threads = 2, .offset = AT_END, .tiny_cache = true, .workspace = true},
    {.isa = 3, .offset = AT_END},
    {.threads = 64, .offset = 8, .tiny_cache = true, .workspace = true},
    {.threads = 2, .offset = AT_END},
    {.isa = 2, .offset = 1, .tiny_cache = true},
};
const int setting_count = COUNT(settings);

static void run_in_reverse(void *host, int64_t count, normkit_task task, void *arg) {
    CHECK(count <= *(const int *)host);
    for (int64_t end = count; end > 0; end -= 1 + end % 2)
        task(end - 1 - (end > 1 && end % 2), end, arg);
}

void call(const struct problem *p, struct setting setting, const normkit_forward_args *forward,
          const normkit_backward_args *backward) {
    static normkit_pool *pool;
    pool = pool ? pool : normkit_pool_create(2);
    normkit_context context = setting.threads == 2
                                  ? normkit_make_pool_context(pool)
                                  : normkit_make_context(setting.threads ? run_in_reverse : NULL,
                                                         &setting.threads, setting.threads);
    struct machine *machine = normkit_machine();
    const struct machine detected = *machine;
    machine->isa = &machine->isas[machine->isa_count - 1 - setting.isa % machine->isa_count];
    machine->cache_bytes = setting.tiny_cache ? 0 : machine->cache_bytes;

    struct buffer workspace = {0};
    if (setting.workspace) {
        context.workspace_query = &context.workspace_size;
        call_in(&context, p, forward, backward);
        context.workspace_query = NULL;
        workspace = make_buffer(NORMKIT_F16, 1, &(int64_t){(int64_t)context.workspace_size / 2},
                                PACKED, setting.offset, NULL);
        context.workspace = (void *)workspace.tensor.data;
    }
    const bool has_context = setting.threads || setting.workspace;
    const normkit_status status = (setting.caller ? setting.caller : try_call)(
        has_context ? &context : NULL, p, forward, backward);
    CHECK_THAT(status == NORMKIT_OK, "%s: %s", describe(p), normkit_last_error());
    free_buffer(&workspace);
    *machine = detected;
}
