// A program in both C and C++, for MSVC's rules. It needs no header of the Windows SDK.
#include <normkit.h>

int main(void) {
    const size_t cols = 2;
    const float x[] = {1, 3}, gamma[] = {2, 4};
    float y[2] = {0, 0};
    normkit_pool *pool = normkit_pool_create(2);
    const normkit_context context = normkit_make_pool_context(pool);
    normkit_forward_args args = normkit_make_forward_args(0);
    args.x = NORMKIT_TENSOR(NORMKIT_F32, x, 1, cols);
    args.weight = NORMKIT_TENSOR(NORMKIT_F32, gamma, cols);
    args.y = NORMKIT_TENSOR(NORMKIT_F32, y, 1, cols);
    const normkit_status status = normkit_layer_norm(&context, &args);
    normkit_pool_destroy(pool);
    return status != NORMKIT_OK || y[0] != -2 || y[1] != 4;
}
