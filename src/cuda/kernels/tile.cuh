// One thread's share of a tile: where it lies, and how it is loaded, summed and stored.
#pragma once

#include "block.cuh"
#include "vectors.cuh"

namespace {

DEVICE int64_t jumps_at(const stepper &stepper, int64_t index) {
    return divide(static_cast<uint32_t>(index), stepper.by_extent) * stepper.jump;
}

struct nothing {
    DEVICE void operator()(int step) const {}
};

enum parameter { WEIGHT, BIAS };

template <bool BACKWARD, bool ROW_WALK, bool PARAMETERS_BY_POSITION, form FORM, bool PACKED>
struct tile {
    static constexpr bool HAS_FUSIONS = FORM != PLAIN, DENSE = FORM != GATHERING;
    static constexpr bool BY_POSITION = PARAMETERS_BY_POSITION, IN_ROWS = ROW_WALK;
    static constexpr bool LAYER_FUSIONS = HAS_FUSIONS && BY_POSITION;
    static constexpr bool ACTIVATES = HAS_FUSIONS && !BY_POSITION;
    static constexpr bool WIDENS = HAS_FUSIONS && std::is_same_v<stored, float>;
    static constexpr int LANES = PACKED ? PACK_BYTES / sizeof(stored) : 1;
    static constexpr int STEPS = PACKS_PER_THREAD(BACKWARD, IN_ROWS &&BY_POSITION, LANES);
    // Lane i of a pack has line i % LINES and position i % SPOTS, from the pack's first.
    static constexpr int LINES = IN_ROWS ? 1 : LANES, SPOTS = LANES / LINES;
    static constexpr int THREADS = IN_ROWS ? MOST_ROW_THREADS : MOST_THREADS;
    // How many must fit in an SM at once. That leaves a thread 128 registers; at 80, some spill.
    static constexpr int BLOCKS = 512 / THREADS;
    using packed = pack<LANES>;
    using packs = packed[STEPS];
    using index = std::conditional_t<DENSE, int, int64_t>;

    const gpu_job &job;
    unsigned chunk, run;  // the block's: it takes one chunk of a run of tiles
    unsigned sample = 0;  // whose scale and shift the run has
    index line, position; // the thread's first
    int room;             // how many of the chunk's positions lie at or past the thread's first

    DEVICE explicit tile(const gpu_job &job_) : job(job_) {
        const gpu_schedule &schedule = job.schedule;
        // Neighbouring blocks take neighbouring memory. A second pass over it goes backwards, and
        // so begins with what is still in the cache.
        const unsigned block =
            job.stage == APPLY && job.records ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
        const unsigned far = divide(block, schedule.by_neighbours),
                       near = block - far * static_cast<unsigned>(schedule.neighbours);
        chunk = IN_ROWS ? near : far;
        run = IN_ROWS ? far : near;
        line = static_cast<index>(run) * run_tiles() * tile_lines() + team() * LINES;
        if constexpr (LAYER_FUSIONS) { // each sample starts a run
            const auto own_runs = static_cast<unsigned>(schedule.runs_per_sample);
            sample = job.call.modulated ? run / own_runs : 0;
            line = static_cast<index>(sample * job.call.sample_lines) +
                   static_cast<index>(run - sample * own_runs) * run_tiles() * tile_lines() +
                   team() * LINES;
        }
        position = chunk_start() + rank_in_team() * SPOTS;
        room = count() - rank_in_team() * SPOTS;
    }

    DEVICE int run_tiles() const {
        return BACKWARD && BY_POSITION ? static_cast<int>(job.schedule.tiles_per_block) : 1;
    }

    // A team is the threads that share their lines.
    static DEVICE int team() { return static_cast<int>(IN_ROWS ? threadIdx.y : threadIdx.x); }
    static DEVICE int teams() { return static_cast<int>(IN_ROWS ? blockDim.y : blockDim.x); }
    static DEVICE int rank_in_team() {
        return static_cast<int>(IN_ROWS ? threadIdx.x : threadIdx.y);
    }
    static DEVICE int team_size() { return static_cast<int>(IN_ROWS ? blockDim.x : blockDim.y); }
    static DEVICE int tile_lines() { return teams() * LINES; }
    static DEVICE int step_positions() { return team_size() * SPOTS; }
    static DEVICE int chunk_positions() { return step_positions() * STEPS; }

    // Threads without a line or a position stay, to take part in the sums.
    DEVICE bool has_lines() const { return line < end_line(); }
    DEVICE index end_line() const {
        return static_cast<index>(LAYER_FUSIONS ? (sample + 1) * job.call.sample_lines
                                                : job.call.lines);
    }
    DEVICE bool has_position(int step) const { return step * step_positions() < room; }
    DEVICE bool has(int step) const { return step * step_positions() < (has_lines() ? room : 0); }
    DEVICE index position_at(int step) const { return position + step * step_positions(); }
    DEVICE index chunk_start() const { return static_cast<index>(chunk) * chunk_positions(); }
    DEVICE int count() const {
        const index rest = static_cast<index>(job.call.positions) - chunk_start();
        return rest < chunk_positions() ? static_cast<int>(rest) : chunk_positions();
    }

    // ---- Each thread works out the numbers of one of its lines, and the team shares them ----

    DEVICE index own_line() const {
        return has_lines() ? line + (rank_in_team() & (LINES - 1)) : 0;
    }
    DEVICE bool leads() const { return has_lines() && rank_in_team() < LINES; }

    template <typename Entry>
    struct by_lane {
        Entry own;
        DEVICE const Entry &operator[](int lane) const {
            return LINES == 1 ? own : board<Entry>()[lane * teams()];
        }
    };

    // Lies after the slots for sums.
    template <typename Entry>
    static DEVICE Entry *board() {
        static_assert(sizeof(Entry) <= MOST_SHARED_REALS * sizeof(real));
        real *after_slots = shared_memory<real>() + COLUMN_SUM_REALS(BACKWARD, LINES);
        return reinterpret_cast<Entry *>(after_slots) + team();
    }

    // The result lasts until the next call.
    template <typename Entry>
    static DEVICE by_lane<Entry> share(const Entry &own) {
        if constexpr (LINES > 1) {
            __syncthreads();
            if (rank_in_team() < LINES)
                board<Entry>()[rank_in_team() * teams()] = own;
            __syncthreads();
        }
        return {own};
    }

    // Whether any line that shares a sum or a barrier with this one says so.
    static DEVICE bool any(bool says) {
        return any_thread(says, !IN_ROWS || (team_size() > WARP && teams() > 1));
    }

    // ---- Memory ----

    DEVICE bool is_direct(role which) const { return DENSE || job.schedule.routes[which].direct; }

    // Calls `visit(step, address)` for each pack of a direct operand whose elements have this size.
    template <typename Visit>
    DEVICE void each_address(role which, index of_line, int size, Visit visit) const {
        constexpr bool POSITIONS_JUMP = !DENSE || (IN_ROWS && !BY_POSITION);
        const route &route = job.schedule.routes[which];
        const int64_t stride = DENSE && IN_ROWS ? size : route.positions.stride;
        char *at = pinned(tensor_in(&job.call, which)->data + of_line * route.lines.stride +
                          jumps_at(route.lines, of_line) + position * stride);
        const int reach = of_line < end_line() ? room : 0;
        UNROLLED_FOR (int step = 0; step < STEPS; step++, at += step_positions() * stride)
            if (step * step_positions() < reach)
                visit(step,
                      at + (POSITIONS_JUMP ? jumps_at(route.positions, position_at(step)) : 0));
    }

    DEVICE scattered locate(role which, int step) const {
        const gpu_tensor &in = *tensor_in(&job.call, which);
        if (IN_ROWS)
            return {in.data + offset_along(in.lines, line), in.type, in.positions,
                    position_at(step)};
        return {in.data + offset_along(in.positions, position_at(step)), in.type, in.lines, line};
    }

    DEVICE normkit_dtype type_of(role which) const { return tensor_in(&job.call, which)->type; }
    DEVICE bool is_widened(role which) const { return WIDENS && type_of(which) != NORMKIT_F32; }

    DEVICE void load(role which, packs &to) const {
        UNROLLED_FOR (packed &values : to)
            values = {};
        if (!is_direct(which)) {
            fill_slowly(to, [&](int step) {
                return has(step) ? locate(which, step).template gather<LANES>() : packed{};
            });
        } else if (!is_widened(which)) {
            each_address(which, line, sizeof(stored),
                         [&](int step, const char *at) { to[step] = packed::load(at); });
        } else if constexpr (WIDENS) {
            each_address(which, line, 2,
                         [&](int step, const char *at) { fetch_halves(at, to[step]); });
            UNROLLED_FOR (packed &values : to)
                widen_halves(type_of(which), values);
        }
    }

    // May leave `from` in disorder.
    DEVICE void store(role which, packs &from) const {
        if (!is_direct(which)) {
            ROLLED_FOR (int step = 0; has(step); step++)
                locate(which, step).scatter(take_first(from));
        } else if (!is_widened(which)) {
            each_address(which, line, sizeof(stored),
                         [&](int step, char *at) { from[step].store(at); });
        } else if constexpr (WIDENS) {
            each_address(which, line, 2,
                         [&](int step, char *at) { store_halves(type_of(which), at, from[step]); });
        }
    }

    DEVICE void store_copy(role which, const packs &from) const {
        packs copy;
        UNROLLED_FOR (int step = 0; step < STEPS; step++)
            copy[step] = from[step];
        store(which, copy);
    }

    DEVICE void prefetch_tile(role which, index of_line) const {
        if (is_direct(which))
            each_address(which, of_line, is_widened(which) ? 2 : sizeof(stored),
                         [&](int, const char *at) { prefetch(at); });
    }

    // ---- Passes over the elements, line by line, to hold one line's numbers at a time ----

    // Calls `add(step, lane, sums)` for each element, after `enter(step)`, and returns the sums of
    // the thread's own line.
    template <int N, typename Enter, typename Add>
    DEVICE array<real, N> sum(Enter enter, Add add) const {
        array<real, N> sums;
        UNROLLED_FOR (int i = 0; i < LINES; i++) {
            sums = {};
            UNROLLED_FOR (int step = 0; step < STEPS; step++) {
                if (LINES == 1 && !has(step))
                    break;
                if (LINES > 1 && !has(step)) // which takes no branch
                    continue;
                enter(step);
                array<real, N> of_pack = {}; // keeps the chains of additions short
                UNROLLED_FOR (int spot = 0; spot < SPOTS; spot++)
                    add(step, i + spot, (SPOTS > 1 ? of_pack : sums).at);
                UNROLLED_FOR (int term = 0; SPOTS > 1 && term < N; term++)
                    sums.at[term] += of_pack.at[term];
            }
            if constexpr (LINES > 1)
                post_lane<LINES>(sums.at, i);
        }
        if constexpr (IN_ROWS)
            sum_across(sums.at);
        else if constexpr (LINES > 1)
            collect_lane<LINES>(sums.at);
        else
            sum_down(sums.at);
        return sums;
    }

    // Calls `visit(step, word)` for each word, after `enter(step)`.
    template <typename Enter, typename Visit>
    DEVICE void each_word(Enter enter, Visit visit) const {
        // A column walk would test for each word. Idle ones do harm only to totals by position.
        constexpr bool SKIPS = LINES == 1 || (BACKWARD && BY_POSITION);
        constexpr int ROUNDS = IN_ROWS ? 1 : packed::WORDS;
        UNROLLED_FOR (int round = 0; round < ROUNDS; round++)
            UNROLLED_FOR (int step = 0; step < STEPS; step++) {
                if (SKIPS && !has(step))
                    break;
                enter(step);
                UNROLLED_FOR (int word = round; word < packed::WORDS; word += ROUNDS)
                    visit(step, word);
            }
    }

    static DEVICE void forget_uses(packs &of) {
        UNROLLED_FOR (packed &values : of)
            values.forget_uses();
    }

    // Keeps the compiler from holding the addresses of so many operands from pass to pass.
    DEVICE void forget_addresses() {
#ifdef __CUDA_ARCH__
        if constexpr (LAYER_FUSIONS && DENSE)
            asm volatile("" : "+r"(position), "+r"(sample));
        else if constexpr (LAYER_FUSIONS)
            asm volatile("" : "+l"(position), "+r"(sample));
#endif
    }

    // ---- Weights and biases ----

    // Adding -0 changes nothing, not even the sign of a zero.
    static DEVICE real if_absent(parameter which) { return which == WEIGHT ? 1 : -real{0}; }
    DEVICE const gpu_vector &source(parameter which) const {
        return which == WEIGHT ? job.call.weight : job.call.bias;
    }

    DEVICE real of_own_line(parameter which) const {
        if (BY_POSITION || !source(which).data)
            return if_absent(which);
        return read<real>(DENSE, source(which), channel_of(DENSE, job, own_line()));
    }

    // In the plain form weights and biases share a type, and `use` is compiled for each.
    template <typename Use>
    DEVICE void with_parameter_type(Use use) const {
        const gpu_vector &either = job.call.weight.data ? job.call.weight : job.call.bias;
        if (!HAS_FUSIONS && BY_POSITION && IS_HALF && (!either.data || either.type != NORMKIT_F32))
            use(DTYPE<stored>);
        else
            use(DTYPE<real>);
    }

    // They are first needed when all else is ready, and are asked for one step at a time.
    DEVICE void prefetch_parameters() const {
        constexpr int LINE_ELEMENTS = 32;
        if constexpr (DENSE && BY_POSITION)
            ROLLED_FOR (int at = rank_in_team() * LINE_ELEMENTS; at < count() && team() == 0;
                        at += team_size() * LINE_ELEMENTS) {
                prefetch_element(job.call.weight, chunk_start() + at);
                prefetch_element(job.call.bias, chunk_start() + at);
            }
    }

    // A zero-centred weight and the sample's scale and shift go into the parameters.
    DEVICE array<real, SPOTS> of_step(parameter which, int step, normkit_dtype plain_type) const {
        const gpu_call &call = job.call;
        const auto of = [&](const gpu_vector &v, int64_t offset, real absent = 0) {
            if constexpr (DENSE)
                return read_dense<SPOTS>(v.data, offset,
                                         HAS_FUSIONS && v.data ? v.type : plain_type,
                                         position_at(step), absent);
            else
                return read_strided<SPOTS>(v, offset, position_at(step), absent);
        };
        auto values = of(source(which), 0, if_absent(which));
        if (LAYER_FUSIONS && which == WEIGHT && call.zero_centred)
            UNROLLED_FOR (real &value : values.at)
                value += 1;
        if (LAYER_FUSIONS && call.scale.first.data) {
            const auto scale = of(call.scale.first, sample * call.scale.stride);
            UNROLLED_FOR (int i = 0; i < SPOTS; i++)
                values.at[i] = fma(values.at[i], scale.at[i], values.at[i]);
        }
        if (LAYER_FUSIONS && which == BIAS && call.shift.first.data) {
            const auto shift = of(call.shift.first, sample * call.shift.stride);
            UNROLLED_FOR (int i = 0; i < SPOTS; i++)
                values.at[i] += shift.at[i];
        }
        return values;
    }

    // Holds those of all steps where there is room and each is used again, or else of one step.
    class by_position {
        static constexpr int HELD = LINES > 1 || (BACKWARD && !HAS_FUSIONS) ? STEPS : 1;
        const tile &t;
        parameter which;
        normkit_dtype plain_type = DTYPE<real>;
        array<real, SPOTS> values[HELD] = {};

      public:
        DEVICE by_position(const tile &t_, parameter which_) : t(t_), which(which_) {}
        DEVICE void load(normkit_dtype type = DTYPE<real>) {
            plain_type = type;
            UNROLLED_FOR (int step = 0; BY_POSITION && HELD > 1 && step < HELD; step++) {
                if (t.has_position(step))
                    values[step] = t.of_step(which, step, type);
            }
        }
        DEVICE void enter(int step) {
            if constexpr (BY_POSITION && HELD == 1)
                values[0] = t.of_step(which, step, plain_type);
        }
        DEVICE real at(int step, int lane) const { return values[step % HELD].at[lane % SPOTS]; }
    };
};

} // namespace
