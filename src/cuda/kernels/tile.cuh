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

template <bool BACKWARD, bool ROW_WALK, bool PARAMETERS_BY_POSITION, form FORM, bool PACKED>
struct tile {
    static constexpr bool HAS_FUSIONS = FORM != PLAIN, DENSE = FORM != GATHERING;
    static constexpr bool BY_POSITION = PARAMETERS_BY_POSITION, IN_ROWS = ROW_WALK;
    static constexpr bool LAYER_FUSIONS = HAS_FUSIONS && BY_POSITION;
    // Packs of reals can hold what lies between two stages. So the full form has passes for an
    // epilogue, where the others have a channel's activation within their loops.
    static constexpr bool IS_FULL = FORM >= FULL && !IS_HALF;
    static constexpr bool ACTIVATES = HAS_FUSIONS && !BY_POSITION && !IS_FULL;
    static constexpr bool HAS_GROUPS = IS_FULL && BY_POSITION && IN_ROWS;
    static constexpr bool WIDENS = HAS_FUSIONS && std::is_same_v<stored, float>;
    static constexpr int LANES = PACKED ? PACK_BYTES / sizeof(stored) : 1;
    static constexpr int STEPS = PACKS_PER_THREAD(BACKWARD, LANES);
    // Lane i of a pack has line i % LINES and position i % SPOTS, from the pack's first.
    static constexpr int LINES = IN_ROWS ? 1 : LANES, SPOTS = LANES / LINES;
    static constexpr int THREADS = IN_ROWS ? MOST_ROW_THREADS : MOST_THREADS;
    // How many must fit in an SM at once. That leaves a thread 128 registers; at 80, some spill.
    static constexpr int BLOCKS = 512 / THREADS;
    using packed = pack<LANES>;
    using packs = packed[STEPS];
    using index = std::conditional_t<DENSE, int, int64_t>;

    const gpu_job &job;
    unsigned chunk, run;         // the block's: it takes one chunk of a run of tiles
    unsigned sample = 0;         // whose scale and shift the run has
    unsigned group = 0;          // and whose parameters: it takes the same group of each row
    index line, position;        // the thread's first
    int room;                    // its steps lie within so many positions from there
    uint32_t valid = UINT32_MAX; // a bit for each of its elements, which is 0 for padding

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
        if constexpr (HAS_GROUPS) {
            group = run % static_cast<unsigned>(groups());
            run /= static_cast<unsigned>(groups());
        }
        line = static_cast<index>(run) * run_tiles() * tile_lines() + team() * LINES;
        if constexpr (LAYER_FUSIONS) { // each sample starts a run
            const auto own_runs = static_cast<unsigned>(schedule.runs_per_sample);
            sample = job.call.modulated ? run / own_runs : 0;
            line = static_cast<index>(sample * job.call.sample_lines) +
                   (static_cast<index>(run - sample * own_runs) * run_tiles() * tile_lines() +
                    team() * LINES) *
                       groups() +
                   static_cast<index>(group);
        }
        // Neighbours in a spread row share out the steps that one thread would have had.
        const int spread = IN_ROWS ? schedule.spread : 0,
                  reach = (STEPS >> spread) * step_positions(),
                  first = (rank_in_team() >> spread) * SPOTS +
                          (rank_in_team() & ((1 << spread) - 1)) * reach;
        position = chunk_start() + first;
        room = count() - first < reach ? count() - first : reach;
    }

    DEVICE index groups() const { return HAS_GROUPS ? static_cast<index>(job.call.groups) : 1; }
    DEVICE index next_line() const { return line + tile_lines() * groups(); }
    DEVICE index first_parameter() const {
        return HAS_GROUPS ? static_cast<index>(group * job.call.positions) : 0;
    }
    DEVICE index parameter_at(int step) const { return first_parameter() + position_at(step); }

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
    DEVICE int step_positions() const { return job.schedule.step_positions; }
    DEVICE int chunk_positions() const { return step_positions() * STEPS; }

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

    static_assert(!IS_FULL || STEPS * LANES <= 32);
    DEVICE real if_valid(int step, int lane, real value) const {
        if constexpr (IS_FULL)
            return valid >> (step * LANES + lane) & 1 ? value : 0;
        return value;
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
            with_half_type(type_of(which), [&](normkit_dtype type) {
                UNROLLED_FOR (packed &values : to)
                    widen_halves(type, values);
            });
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
            with_half_type(type_of(which), [&](normkit_dtype type) {
                each_address(which, line, 2,
                             [&](int step, char *at) { store_halves(type, at, from[step]); });
            });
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

    // A row's packs are added in one binary tree: first a thread's steps, and then the threads. So
    // the sums are the same however far the row is spread.
    template <int N, int FIRST = 0, int COUNT = STEPS, typename Enter, typename Add>
    DEVICE array<real, N> sum_steps(Enter enter, Add add) const {
        array<real, N> sums = {};
        if constexpr (COUNT == 1) {
            enter(FIRST);
            UNROLLED_FOR (int spot = 0; spot < SPOTS; spot++)
                add(FIRST, spot, sums.at);
        } else {
            sums = sum_steps<N, FIRST, COUNT / 2>(enter, add);
            if (has(FIRST + COUNT / 2)) {
                const auto more = sum_steps<N, FIRST + COUNT / 2, COUNT / 2>(enter, add);
                UNROLLED_FOR (int term = 0; term < N; term++)
                    sums.at[term] += more.at[term];
            }
        }
        return sums;
    }

    // Calls `add(step, lane, sums)` for each element, after `enter(step)`. `sum_team` comes next.
    template <int N, typename Enter, typename Add>
    DEVICE array<real, N> sum_own(Enter enter, Add add) const {
        array<real, N> sums = {};
        if (IN_ROWS && has(0))
            sums = sum_steps<N>(enter, add);
        UNROLLED_FOR (int lane = 0; !IN_ROWS && lane < LINES; lane++) {
            sums = {};
            UNROLLED_FOR (int step = 0; step < STEPS; step++)
                if (has(step)) {
                    enter(step);
                    add(step, lane, sums.at);
                }
            if constexpr (LINES > 1)
                post_lane<LINES>(sums.at, lane);
        }
        return sums;
    }

    // Returns the sums of the thread's own line.
    template <int N>
    static DEVICE array<real, N> sum_team(array<real, N> sums) {
        if constexpr (IN_ROWS)
            sum_across(sums.at);
        else if constexpr (LINES > 1)
            collect_lane<LINES>(sums.at);
        else
            sum_down(sums.at);
        return sums;
    }

    template <int N, typename Add>
    DEVICE array<real, N> sum(Add add) const {
        return sum_team(sum_own<N>(nothing{}, add));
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
        if constexpr (LAYER_FUSIONS)
            asm volatile("" : "+r"(sample));
        if constexpr (BY_POSITION && DENSE)
            asm volatile("" : "+r"(position));
        else if constexpr (BY_POSITION)
            asm volatile("" : "+l"(position));
#endif
    }
};

} // namespace
