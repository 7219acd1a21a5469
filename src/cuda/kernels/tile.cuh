// One thread's share of a tile: where it lies, and how it is loaded and stored.
#pragma once

#include "block.cuh"
#include "integers.h"

static DEVICE int64_t offset_at(const stepper &stepper, int64_t index) {
    const uint32_t jumps = __umulhi(static_cast<uint32_t>(index), stepper.magic) >> stepper.shift;
    return index * stepper.stride + jumps * stepper.jump;
}

// A pack's elements run along `across` from `first`.
template <int LANES>
static RARE pack<stored, LANES> gather(const operand &from, const axes &down, int64_t row,
                                       const axes &across, int64_t first) {
    const char *base = from.data + axes_offset(&down, row);
    pack<stored, LANES> values;
    UNROLL for (int i = 0; i < LANES; i++)
        values.at[i] = static_cast<real>(read_any(base, from.type, across, first + i));
    return values;
}

template <int LANES>
static RARE void scatter(const operand &to, const axes &down, int64_t row, const axes &across,
                         int64_t first, pack<stored, LANES> values) {
    char *base = to.data + axes_offset(&down, row);
    UNROLL for (int i = 0; i < LANES; i++)
        write_any(base, to.type, across, first + i, static_cast<real>(values.at[i]));
}

template <bool BACKWARD, walk WALK, bool PARAMETERS_BY_POSITION, bool PACKED> struct tile {
    static constexpr bool BY_POSITION = PARAMETERS_BY_POSITION, IN_ROWS = WALK == ROWS;
    static constexpr int LANES = PACKED && !IS_F64 ? PACK_BYTES / sizeof(stored) : 1;
    static constexpr int STEPS = PACKS_PER_THREAD(WALK, BACKWARD, LANES);
    // Lane i of a pack has line i % LINES and position i % SPOTS, from the pack's first.
    static constexpr int LINES = IN_ROWS ? 1 : LANES, SPOTS = LANES / LINES;
    static constexpr int THREADS = IN_ROWS ? MOST_ROW_THREADS : MOST_THREADS;
    using packed = pack<stored, LANES>;
    using by_line = pack<real, LINES>;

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
        const auto left = static_cast<int>(clamp(job.plan.positions - position, 0, chunk_positions()));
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

    template <int N> static DEVICE void sum_over_team(real (&values)[N]) {
        if constexpr (IN_ROWS)
            sum_across(values);
        else
            sum_down(values);
    }

    template <int N> static DEVICE void sum_over_teams(real (&values)[N]) {
        if constexpr (IN_ROWS)
            sum_down(values);
        else
            sum_across(values);
    }

    // Threads without a line or a position stay, to take part in the sums.
    DEVICE bool has_lines() const { return line < job.plan.lines; }
    DEVICE bool has(int step) const { return has_lines() && step < steps; }
    DEVICE bool leads() const { return has_lines() && member() == 0; }
    DEVICE int64_t readable_line() const { return has_lines() ? line : 0; }
    DEVICE int64_t position_at(int step) const { return position + step * step_positions(); }
    DEVICE int count() const {
        return static_cast<int>(
            least(job.plan.positions - int64_t{chunk} * chunk_positions(), chunk_positions()));
    }

    DEVICE char *address(operand_index index, int64_t of_line, int step) const {
        const route &route = job.routes[index];
        char *start = operand_at(&job.plan, index)->data + offset_at(route.lines, of_line);
        return start + offset_at(route.positions, position_at(step));
    }

    DEVICE packed load_step(operand_index index, int step, bool direct) const {
        const operand &from = *operand_at(&job.plan, index);
        return direct    ? load<packed>(address(index, line, step))
               : IN_ROWS ? gather<LANES>(from, from.lines, line, from.positions, position_at(step))
                         : gather<LANES>(from, from.positions, position_at(step), from.lines, line);
    }

    // The route is chosen outside the loop, so that all the loads are in flight at once.
    DEVICE void load_all(operand_index index, packed (&packs)[STEPS]) const {
        if (job.routes[index].direct) {
            UNROLL for (int step = 0; step < STEPS; step++)
                packs[step] = has(step) ? load_step(index, step, true) : packed{};
        } else {
            UNROLL for (int step = 0; step < STEPS; step++)
                packs[step] = has(step) ? load_step(index, step, false) : packed{};
        }
    }

    DEVICE void prefetch_next_tile(operand_index index) const {
        if (job.routes[index].direct && line + tile_lines() < job.plan.lines)
            UNROLL for (int step = 0; step < STEPS; step++)
                if (step < steps)
                    prefetch(address(index, line + tile_lines(), step));
    }

    DEVICE void store_step(int step, const packed &values) const {
        const operand &to = job.plan.out;
        if (job.routes[OUT].direct)
            store(address(OUT, line, step), values);
        else if (IN_ROWS)
            scatter(to, to.lines, line, to.positions, position_at(step), values);
        else
            scatter(to, to.positions, position_at(step), to.lines, line, values);
    }

    // A weight or a bias, from wherever it varies.
    class parameter {
        const vector &source;
        real if_absent;
        pack<real, BY_POSITION ? SPOTS : LINES> values;

      public:
        DEVICE parameter(const tile &t, const vector &source_, real if_absent_)
            : source(source_), if_absent(if_absent_), values() {
            if constexpr (!BY_POSITION)
                values = read_parameters<LINES>(source, t.readable_line() % t.job.plan.parameters,
                                                if_absent);
        }
        DEVICE void move_to(const tile &t, int step) {
            if constexpr (BY_POSITION)
                values = read_parameters<SPOTS>(source, t.position_at(step), if_absent);
        }
        DEVICE real operator[](int lane) const {
            return values.at[lane % (BY_POSITION ? SPOTS : LINES)];
        }
    };
};
