// Sums over the lines for each of a thread's positions, which become dweight and dbias. They stay
// with the thread while its block goes through a run of tiles.
#pragma once

#include "tile.cuh"
#include "totals.cuh"

namespace {

template <typename Tile>
class position_totals {
    static constexpr int SPOTS = Tile::SPOTS, STEPS = Tile::STEPS, POSITIONS = STEPS * SPOTS;
    // Sums of dy that registers have no room for lie in shared memory, in groups of 16 bytes.
    static constexpr int GROUP = std::min(SPOTS, 4),
                         HELD = std::min<int>(POSITIONS, MOST_HELD_DY_SUMS);
    using group = array<real, GROUP>;

    real products[POSITIONS] = {};
    group held[HELD / GROUP] = {};

    DEVICE group &dy_sums(int first) {
        if (first < HELD)
            return held[first / GROUP];
        group *after_slots = shared_memory<group>() + block_size() * (SPOTS / GROUP);
        return after_slots[(first - HELD) / GROUP * block_size() + thread_rank()];
    }

  public:
    DEVICE explicit position_totals(const gpu_call &call) {
        if (sums_dy(&call))
            UNROLLED_FOR (int first = HELD; first < POSITIONS; first += GROUP)
                dy_sums(first) = {};
    }

    DEVICE void add_product(int step, int lane, real dy, real normal) {
        real &sum = products[step * SPOTS + lane % SPOTS];
        sum = fma(dy, normal, sum);
    }

    // The packs that a thread lacks are zeros.
    DEVICE void add_dy(const typename Tile::packs &dy) {
        UNROLLED_FOR (int first = 0; first < POSITIONS; first += GROUP) {
            group sums = dy_sums(first);
            UNROLLED_FOR (int i = 0; i < GROUP * Tile::LINES; i++)
                sums.at[i % GROUP] += dy[first / SPOTS][first % SPOTS + i];
            dy_sums(first) = sums;
        }
    }

    // Adds up the teams' sums, and passes them on one step at a time.
    DEVICE void put(const Tile &t) {
        const gpu_job &job = t.job;
        const int totals = sums_dy(&job.call) ? 2 : 1;
        array<real, SPOTS> waiting[TOTALS * STEPS] = {};
        UNROLLED_FOR (int i = 0; i < POSITIONS; i++) {
            waiting[i / SPOTS].at[i % SPOTS] = products[i];
            if (totals == 2)
                waiting[STEPS + i / SPOTS].at[i % SPOTS] = dy_sums(i - i % GROUP).at[i % GROUP];
        }
        ROLLED_FOR (int i = 0; i < totals * STEPS; i++) {
            const int total = i / STEPS, step = i % STEPS;
            auto sums = take_first(waiting);
            if constexpr (Tile::IN_ROWS)
                sum_down(sums.at);
            else
                sum_across(sums.at);
            if (!t.has_position(step) || t.team() > 0)
                continue;
            if (job.partials)
                reinterpret_cast<array<real, SPOTS> &>(
                    partial<real>(job, t.run, total, t.parameter_at(step))) = sums;
            else
                ROLLED_FOR (int spot = 0; spot < SPOTS; spot++)
                    write_total(Tile::DENSE, job.call, job.call.totals[total],
                                t.parameter_at(step) + spot, take_first(sums.at));
        }
    }
};

} // namespace
