// A libFuzzer target. Its input picks a problem, which must match the reference, and then says how
// to tamper with each of the problem's calls.
#include <stdarg.h>
#include <stdio.h>

#include "reference.h"
#include "sweeps.h"
#include "tamper.h"

// The harness's runner is left out, and a failed check is a crash.
bool digest_only;
void add_to_digest(const double *values, int64_t count) {}

void report_failure(const char *file, int line, const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)fprintf(stderr, "%s:%d: ", file, line);
    (void)vfprintf(stderr, format, values);
    (void)fprintf(stderr, "\n");
    va_end(values);
    abort();
}

// Most are small, to be quick. The others are large enough to be cut up among threads.
static void choose_shape(struct problem *p) {
    const int least_rank = p->norm <= RMS ? 1 : 2;
    p->rank =
        least_rank + (int)random_below(random_below(2) ? 3 : NORMKIT_MAX_RANK + 1 - least_rank);
    int64_t room = INT64_C(1) << (random_below(16) == 15 ? 13 + random_below(5) : random_below(12));
    const int first = (int)random_below(p->rank);
    for (int place = 0; place < p->rank; place++) {
        const int64_t cap = INT64_C(2) << random_below(p->rank > 4 ? 3 : 10);
        const int64_t limit = place < p->rank - 1 && cap < room ? cap : room;
        room /= p->shape[(first + place) % p->rank] = limit - random_below(limit);
    }
    if (random_below(32) == 31)
        p->shape[random_below(p->rank)] = 0;
}

static struct problem choose_problem(void) {
    struct problem p = {.norm = (enum norm_kind)random_below(NORM_KINDS)};
    choose_shape(&p);
    p = with_random_options(p);
    enum layout *layouts[] = {&p.layout, &p.out_layout, &p.dy_layout, &p.vector_layout};
    for (int i = 0; i < COUNT(layouts); i++)
        *layouts[i] = random_below(8) == 7 ? SHUFFLED : *layouts[i];
    if (random_below(4) == 3)
        p.distribution = (enum distribution)random_below(DISTRIBUTIONS);
    p = random_below(2) ? with_random_fusions(p, random_below(2)) : p;

    // The rest meets the conditions in docs/numerics.md.
    const bool is_unbounded = p.distribution == LARGEST && p.options & INFERENCE;
    if (is_unbounded && p.activation && p.activation != NORMKIT_SIGMOID)
        p.activation = NORMKIT_RELU;
    if (p.distribution == SUBNORMAL ||
        (is_unbounded && p.type == NORMKIT_F64 && p.norm == INSTANCE)) {
        p.options |= NO_DWEIGHT;
        p.fusions &= ~(unsigned)SCALE;
    }
    return complete(p);
}

// A sum may overflow its type.
static bool is_finite(const struct inputs *inputs) {
    for (int64_t i = 0; i < inputs->elements; i++)
        if (!isfinite(inputs->x[i]))
            return false;
    return true;
}

// The reference sees from y which side of a ReLU's corner forward took. A y of a narrower type may
// be rounded to 0 on either side, so such a value gets no gradient.
static void avoid_hidden_corners(const struct problem *p, struct inputs *inputs) {
    if (!p->activation || p->activation > NORMKIT_LEAKY_RELU || p->out_type == arithmetic_of(p))
        return;
    struct reference reference = compute_reference(p, inputs, NULL);
    for (int64_t i = 0; i < inputs->elements; i++)
        inputs->dy[i] = reference.on_corner[i] ? 0 : inputs->dy[i];
    free_reference(&reference);
}

static struct setting choose_setting(void) {
    struct setting setting = {.caller = tamper_and_call};
    setting.offset = AT_END + (int)random_below(10);
    setting.isa = (int)random_below(4);
    setting.threads = (int)random_below(random_below(2) ? 4 : 70);
    setting.tiny_cache = random_below(2);
    setting.workspace = random_below(2);
    return setting;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    script = (struct script){bytes, size};
    seed_random((uint64_t)random_below(1 << 16));
    const struct problem problem = choose_problem();
    const struct setting setting = choose_setting();

    const struct script rest = script;
    script.size = 0; // the data would use it up
    struct inputs inputs = make_inputs(&problem);
    avoid_hidden_corners(&problem, &inputs);
    script = rest;

    struct solution solution = solve(&problem, &inputs, setting);
    if (is_finite(&inputs))
        check_accuracy(&problem, &inputs, &solution);
    free_solution(&solution);
    free_inputs(&inputs);
    return 0;
}
