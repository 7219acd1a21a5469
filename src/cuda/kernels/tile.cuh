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

template <bool BACKWARD, walk WALK, bool PARAMETERS_BY_POSITION, bool PACKED>
struct tile {
    static constexpr bool BY_POSITION = PARAMETERS_BY_POSITION, IN_ROWS = WALK == ROWS;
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
    int64_t line, position; // the thread's first
    int steps;              // how many of its packs lie within the lines' length

    DEVICE explicit tile(const gpu_job &job_) : job(job_) {
        // Neighbouring blocks take neighbouring memory.
        const auto chunks = static_cast<unsigned>(job.schedule.chunks), runs = gridDim.x / chunks;
        chunk = IN_ROWS ? blockIdx.x % chunks : blockIdx.x / runs;
        run = IN_ROWS ? blockIdx.x / chunks : blockIdx.x % runs;
        line = run * job.schedule.tiles_per_block * tile_lines() + team() * LINES;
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
    DEVICE bool has_lines() const { return line < job.plan.lines; }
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

    DEVICE void store(packs &from) const {
        if (job.routes[OUT].direct) {
            UNROLLED_FOR (int step = 0; step < STEPS; step++)
                if (has(step))
                    from[step].store(address(OUT, line, step));
        } else {
            ROLLED_FOR (int step = 0; has(step); step++)
                locate(OUT, step).scatter(take_first(from));
        }
    }

    DEVICE void prefetch_next_tile(operand_index index) const {
        if (job.routes[index].direct && line + tile_lines() < job.plan.lines)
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

    // ---- Weights and biases ----

    DEVICE real of_own_line(const vector &parameters, real if_absent) const {
        return BY_POSITION
                   ? if_absent
                   : read_parameters<1>(parameters, channel_of(job.plan, own_line()), if_absent)
                         .at[0];
    }

    // A row walk holds those of one step. A column walk, with only one for each step, holds all.
    class by_position {
        static constexpr int HELD = LINES > 1 ? STEPS : 1;
        const tile &t;
        const vector &source;
        real if_absent;
        array<real, SPOTS> values[HELD] = {};

        DEVICE array<real, SPOTS> read_step(int step) const {
            return read_parameters<SPOTS>(source, t.position_at(step), if_absent);
        }

      public:
        DEVICE by_position(const tile &t_, const vector &source_, real if_absent_)
            : t(t_), source(source_), if_absent(if_absent_) {
            UNROLLED_FOR (int step = 0; BY_POSITION && HELD > 1 && step < HELD; step++) {
                if (step < t.steps)
                    values[step] = read_step(step);
            }
        }
        DEVICE void enter(int step) {
            if constexpr (BY_POSITION && HELD == 1)
                values[0] = read_step(step);
        }
        DEVICE real at(int step, int lane) const { return values[step % HELD].at[lane % SPOTS]; }
    };
};

} // namespace
