// One thread's share of a tile: where it lies, and how it is loaded, summed and stored.
#pragma once

#include "block.cuh"
#include "memory.cuh"

namespace {

DEVICE int64_t offset_at(const stepper &stepper, int64_t index) {
    const uint32_t jumps = __umulhi(static_cast<uint32_t>(index), stepper.magic) >> stepper.shift;
    return index * stepper.stride + jumps * stepper.jump;
}

struct nothing {
    DEVICE void operator()(int step) const {}
};

enum parameter { WEIGHT, BIAS };

template <bool BACKWARD, walk WALK, bool PARAMETERS_BY_POSITION, bool HAS_FUSIONS, bool PACKED>
struct tile {
    static constexpr bool BY_POSITION = PARAMETERS_BY_POSITION, IN_ROWS = WALK == ROWS;
    static constexpr bool LAYER_FUSIONS = HAS_FUSIONS && BY_POSITION;
    static constexpr bool ACTIVATES = HAS_FUSIONS && !BY_POSITION;
    static constexpr bool WIDENS = HAS_FUSIONS && std::is_same_v<stored, float>;
    static constexpr int LANES = PACKED ? PACK_BYTES / sizeof(stored) : 1;
    static constexpr int STEPS = PACKS_PER_THREAD(BACKWARD, IN_ROWS &&BY_POSITION, LANES);
    // Lane i of a pack has line i % LINES and position i % SPOTS, from the pack's first.
    static constexpr int LINES = IN_ROWS ? 1 : LANES, SPOTS = LANES / LINES;
    static constexpr int THREADS = IN_ROWS ? MOST_ROW_THREADS : MOST_THREADS;
    // How many must fit in an SM at once. That leaves a thread 128 registers.
    static constexpr int BLOCKS = 512 / THREADS;
    using packed = pack<LANES>;
    using packs = packed[STEPS];

    const gpu_job &job;
    unsigned chunk, run;    // the block's: it takes one chunk of a run of tiles
    unsigned sample = 0;    // whose scale and shift the run has
    int64_t line, position; // the thread's first
    int steps;              // how many of its packs lie within the lines' length

    DEVICE explicit tile(const gpu_job &job_) : job(job_) {
        // Neighbouring blocks take neighbouring memory.
        const auto chunks = static_cast<unsigned>(job.schedule.chunks), runs = gridDim.x / chunks;
        chunk = IN_ROWS ? blockIdx.x % chunks : blockIdx.x / runs;
        run = IN_ROWS ? blockIdx.x / chunks : blockIdx.x % runs;
        line = run * job.schedule.tiles_per_block * tile_lines() + team() * LINES;
        if constexpr (LAYER_FUSIONS) { // each sample starts a run
            const int64_t own_runs = job.schedule.runs_per_modulation;
            sample = run / static_cast<unsigned>(own_runs);
            line += sample * (job.plan.sample_lines -
                              own_runs * job.schedule.tiles_per_block * tile_lines());
        }
        position = int64_t{chunk} * chunk_positions() + member() * SPOTS;
        const auto left =
            static_cast<int>(clamp(job.plan.positions - position, 0, chunk_positions()));
        steps = (left + step_positions() - 1) / step_positions();
    }

    // A team is the threads that share their lines.
    static DEVICE int team() { return static_cast<int>(IN_ROWS ? threadIdx.y : threadIdx.x); }
    static DEVICE int teams() { return static_cast<int>(IN_ROWS ? blockDim.y : blockDim.x); }
    static DEVICE int member() { return static_cast<int>(IN_ROWS ? threadIdx.x : threadIdx.y); }
    static DEVICE int members() { return static_cast<int>(IN_ROWS ? blockDim.x : blockDim.y); }
    static DEVICE int tile_lines() { return teams() * LINES; }
    static DEVICE int step_positions() { return members() * SPOTS; }
    static DEVICE int chunk_positions() { return step_positions() * STEPS; }

    // Threads without a line or a position stay, to take part in the sums.
    DEVICE bool has_lines() const { return line < end_line(); }
    DEVICE int64_t end_line() const {
        return LAYER_FUSIONS ? (sample + 1) * job.plan.sample_lines : job.plan.lines;
    }
    DEVICE bool has(int step) const { return has_lines() && step < steps; }
    DEVICE int64_t position_at(int step) const { return position + step * step_positions(); }
    DEVICE int count() const {
        return static_cast<int>(
            least(job.plan.positions - int64_t{chunk} * chunk_positions(), chunk_positions()));
    }

    // ---- Each thread works out the numbers of one of its lines, and the team shares them ----

    DEVICE int64_t own_line() const { return has_lines() ? line + member() % LINES : 0; }
    DEVICE bool leads() const { return has_lines() && member() < LINES; }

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
        real *after_slots = shared_memory<real>() + layers() * tile_lines() * MOST_SUMS;
        return reinterpret_cast<Entry *>(after_slots) + team();
    }

    // The result lasts until the next call.
    template <typename Entry>
    static DEVICE by_lane<Entry> share(const Entry &own) {
        if constexpr (LINES > 1) {
            __syncthreads();
            if (member() < LINES)
                board<Entry>()[member() * teams()] = own;
            __syncthreads();
        }
        return {own};
    }

    // Whether any thread that shares a sum or a barrier with this one says so.
    static DEVICE bool any(bool says) { return any_thread(says, !IN_ROWS || members() > WARP); }

    // ---- Memory ----

    DEVICE char *address(operand_index index, int64_t of_line, int step) const {
        const route &route = job.routes[index];
        char *start = operand_at(&job.plan, index)->data + offset_at(route.lines, of_line);
        return start + offset_at(route.positions, position_at(step));
    }

    DEVICE scattered locate(operand_index index, int step) const {
        const operand &in = *operand_at(&job.plan, index);
        if (IN_ROWS)
            return {in.data + offset_along(in.lines, line), in.type, in.positions,
                    position_at(step)};
        return {in.data + offset_along(in.positions, position_at(step)), in.type, in.lines, line};
    }

    DEVICE void load(operand_index index, packs &to) const {
        UNROLLED_FOR (packed &values : to)
            values = {};
        if constexpr (WIDENS) {
            const normkit_dtype type = operand_at(&job.plan, index)->type;
            if (job.routes[index].direct && type != NORMKIT_F32) {
                UNROLLED_FOR (int step = 0; step < STEPS; step++)
                    if (has(step))
                        to[step] = load_halves<LANES>(type, address(index, line, step));
                return;
            }
        }
        if (job.routes[index].direct) {
            UNROLLED_FOR (int step = 0; step < STEPS; step++)
                if (has(step))
                    to[step] = packed::load(address(index, line, step));
        } else {
            fill_slowly(to, [&](int step) {
                return has(step) ? locate(index, step).template gather<LANES>() : packed{};
            });
        }
    }

    // May leave `from` in disorder.
    DEVICE void store(operand_index index, packs &from) const {
        if constexpr (WIDENS) {
            const normkit_dtype type = operand_at(&job.plan, index)->type;
            if (job.routes[index].direct && type != NORMKIT_F32) {
                UNROLLED_FOR (int step = 0; step < STEPS; step++)
                    if (has(step))
                        store_halves(type, address(index, line, step), from[step]);
                return;
            }
        }
        if (job.routes[index].direct) {
            UNROLLED_FOR (int step = 0; step < STEPS; step++)
                if (has(step))
                    from[step].store(address(index, line, step));
        } else {
            ROLLED_FOR (int step = 0; has(step); step++)
                locate(index, step).scatter(take_first(from));
        }
    }

    DEVICE void store_copy(operand_index index, const packs &from) const {
        packs copy;
        UNROLLED_FOR (int step = 0; step < STEPS; step++)
            copy[step] = from[step];
        store(index, copy);
    }

    DEVICE void prefetch_next_tile(operand_index index) const {
        if (job.routes[index].direct && line + tile_lines() < end_line())
            UNROLLED_FOR (int step = 0; step < STEPS; step++)
                if (step < steps)
                    prefetch(address(index, line + tile_lines(), step));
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
                if (!has(step))
                    continue;
                enter(step);
                array<real, N> of_pack = {}; // keeps the chains of additions short
                UNROLLED_FOR (int spot = 0; spot < SPOTS; spot++)
                    add(step, i + spot, (SPOTS > 1 ? of_pack : sums).at);
                UNROLLED_FOR (int term = 0; SPOTS > 1 && term < N; term++)
                    sums.at[term] += of_pack.at[term];
            }
            if constexpr (!IN_ROWS)
                post_down(sums.at, i, LINES);
        }
        if constexpr (IN_ROWS)
            sum_across(sums.at);
        else
            collect_down(sums.at, member() % LINES, LINES);
        return sums;
    }

    // Calls `visit(step, word)` for each word, after `enter(step)`.
    template <typename Enter, typename Visit>
    DEVICE void each_word(Enter enter, Visit visit) const {
        constexpr int ROUNDS = IN_ROWS ? 1 : packed::WORDS;
        UNROLLED_FOR (int round = 0; round < ROUNDS; round++)
            UNROLLED_FOR (int step = 0; step < STEPS; step++) {
                if (!has(step))
                    continue;
                enter(step);
                UNROLLED_FOR (int word = round; word < packed::WORDS; word += ROUNDS)
                    visit(step, word);
            }
    }

    template <typename Enter, typename Visit>
    DEVICE void each_element(Enter enter, Visit visit) const {
        each_word(enter, [&](int step, int word) {
            UNROLLED_FOR (int lane = 0; lane < packed::PER_WORD; lane++)
                visit(step, word * packed::PER_WORD + lane);
        });
    }

    static DEVICE void forget_uses(packs &of) {
        UNROLLED_FOR (packed &values : of)
            values.forget_uses();
    }

    // Keeps the compiler from holding the addresses of so many operands from pass to pass.
    DEVICE void forget_addresses() {
#ifdef __CUDA_ARCH__
        if constexpr (LAYER_FUSIONS)
            asm volatile("" : "+l"(position), "+r"(sample));
#endif
    }

    // ---- Weights and biases ----

    // Adding -0 changes nothing, not even the sign of a zero.
    static DEVICE real if_absent(parameter which) { return which == WEIGHT ? 1 : -real{0}; }
    DEVICE const vector &source(parameter which) const {
        return which == WEIGHT ? job.plan.weight : job.plan.bias;
    }

    DEVICE real of_own_line(parameter which) const {
        return BY_POSITION ? if_absent(which)
                           : read_parameters<1>(source(which), channel_of(job.plan, own_line()),
                                                if_absent(which))
                                 .at[0];
    }

    // A zero-centred weight and the sample's scale and shift go into the parameters.
    DEVICE array<real, SPOTS> of_step(parameter which, int step) const {
        const plan &plan = job.plan;
        const auto of_sample = [&](const sample_vectors &v) {
            return read_parameters<SPOTS>(v.first, position_at(step), 0, sample * v.stride);
        };
        auto values = read_parameters<SPOTS>(source(which), position_at(step), if_absent(which));
        if (LAYER_FUSIONS && which == WEIGHT && plan.zero_centred)
            UNROLLED_FOR (real &value : values.at)
                value += 1;
        if (LAYER_FUSIONS && plan.scale.first.data) {
            const auto scale = of_sample(plan.scale);
            UNROLLED_FOR (int i = 0; i < SPOTS; i++)
                values.at[i] = fma(values.at[i], scale.at[i], values.at[i]);
        }
        if (LAYER_FUSIONS && which == BIAS && plan.shift.first.data) {
            const auto shift = of_sample(plan.shift);
            UNROLLED_FOR (int i = 0; i < SPOTS; i++)
                values.at[i] += shift.at[i];
        }
        return values;
    }

    // A row walk holds those of one step. A column walk, with only one for each step, holds all.
    class by_position {
        static constexpr int HELD = LINES > 1 ? STEPS : 1;
        const tile &t;
        parameter which;
        array<real, SPOTS> values[HELD] = {};

      public:
        DEVICE by_position(const tile &t_, parameter which_) : t(t_), which(which_) {
            UNROLLED_FOR (int step = 0; BY_POSITION && HELD > 1 && step < HELD; step++) {
                if (step < t.steps)
                    values[step] = t.of_step(which, step);
            }
        }
        DEVICE void enter(int step) {
            if constexpr (BY_POSITION && HELD == 1)
                values[0] = t.of_step(which, step);
        }
        DEVICE real at(int step, int lane) const { return values[step % HELD].at[lane % SPOTS]; }
    };
};

} // namespace
