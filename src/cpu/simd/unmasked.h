// Partial loads and stores for instruction sets without masks.

// Copies an even size under 32 in pieces of fixed size, which need no call.
INLINE void copy_few(char *to, const char *from, int64_t size) {
#pragma GCC unroll 4
    for (int64_t piece = 16; piece >= 2; piece /= 2)
        if (size & piece) {
            memcpy(to, from, (size_t)piece);
            to += piece;
            from += piece;
        }
}

INLINE vec vec_load_first(normkit_dtype type, const void *from, int n) {
    char buffer[VEC_LANES * sizeof(double)] = {0};
    copy_few(buffer, from, n * dtype_size(type));
    return vec_load_all(type, buffer);
}

INLINE void vec_store_first(normkit_dtype type, void *to, vec a, int n) {
    char buffer[VEC_LANES * sizeof(double)] = {0};
    vec_store_all(type, buffer, a, false);
    copy_few(to, buffer, n * dtype_size(type));
}
