// Included by lines.c: turns blocks of y into codes, while they are in cache.

static void find_scales(struct quantizing job) {
    const real *values = job.values;
    for (int64_t block = 0; block < job.blocks; block++, values += job.size) {
        int32_t largest = 0;
        FOR_EACH_LINE (i, job.size) {
            const int32_t magnitude = magnitude_of((float)values[i]);
            largest = magnitude > largest ? magnitude : largest;
        }
        job.scales[block] = scale_for(largest, job.type);
    }
}

INLINE void write_codes(struct quantizing job, bool integers) {
    const real *values = job.values;
    for (int64_t block = 0; block < job.blocks; block++, values += job.size) {
        const float multiplier = multiplier_for(job.scales[block]);
        char *codes = job.codes + block * job.stride;
        FOR_EACH_LINE (i, job.size) {
            const float value = (float)values[i] * multiplier;
            codes[i] = (char)(integers ? integer_code(value) : float_code(value, job.type));
        }
    }
}

static void quantize(const struct quantizing *job) {
    if (job->finds_scales)
        find_scales(*job);
    if (job->type == NORMKIT_I8)
        write_codes(*job, true);
    else
        write_codes(*job, false);
}
