// A C++17 program: const data and size_t extents need no casts, even under -Wconversion.
#include <cmath>
#include <cstdio>
#include <vector>

#include <normkit.h>

int main() {
    const std::vector<float> x{3, 4}, dy{1, 1}, gamma{0, 1};
    std::vector<float> y(2), dx(2);
    const std::size_t cols = x.size();
    normkit_pool *pool = normkit_pool_create(2);
    const auto context = normkit_make_pool_context(pool);

    auto forward = normkit_make_forward_args(0);
    forward.x = NORMKIT_TENSOR(NORMKIT_F32, x.data(), 1, cols);
    forward.weight = NORMKIT_TENSOR(NORMKIT_F32, gamma.data(), cols);
    forward.y = NORMKIT_TENSOR(NORMKIT_F32, y.data(), 1, cols);

    auto backward = normkit_make_backward_args(0);
    backward.x = forward.x;
    backward.weight = forward.weight;
    backward.dy = NORMKIT_TENSOR(NORMKIT_F32, dy.data(), 1, cols);
    backward.dx = NORMKIT_TENSOR(NORMKIT_F32, dx.data(), 1, cols);

    const bool ran = normkit_rms_norm(&context, &forward) == NORMKIT_OK &&
                     normkit_rms_norm_backward(&context, &backward) == NORMKIT_OK;
    normkit_pool_destroy(pool);
    std::printf("%g %g %s\n", y[1], dx[0], normkit_last_error());
    return ran && std::abs(y[1] - 1.131371) < 1e-5 && std::abs(dx[0] + 0.135765) < 1e-5 ? 0 : 1;
}
