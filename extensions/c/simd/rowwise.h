/* Kernels on one row of floats, of any length. */

static void normalise(const float *row, const Norm *norm, int first_weight, float *out) {
    const float *weight = norm->weight ? norm->weight + first_weight : NULL;
    const float *bias = norm->bias ? norm->bias + first_weight : NULL, offset = norm->offset;
    const int count = norm->size;
    vf sum = {0}, squares = {0};
    for (int i = 0; bias && i < count; i += LANES) sum += v_load_some(row + i, count - i, 0);
    float mean = v_sum(sum) / count;
    for (int i = 0; i < count; i += LANES) {
        __builtin_prefetch((weight ? weight : out) + i); /* a decode step finds it in no cache */
        vf centred = v_load_some(row + i, count - i, mean) - mean;
        squares = v_fma(centred, centred, squares);
    }
    float scale = 1 / sqrtf(v_sum(squares) / count + norm->eps);
    for (int i = 0; i < count; i += LANES) {
        vf factor = weight ? v_load_some(weight + i, count - i, 0) + offset : v_splat(offset);
        vf value = (v_load_some(row + i, count - i, 0) - mean) * scale * factor;
        v_store_some(out + i, count - i, bias ? value + v_load_some(bias + i, count - i, 0) : value);
    }
}

/* `angles` holds dims / 2 cosines, then as many sines. */
static void rotate(float *restrict head, const float *restrict angles, int dims, int pairs) {
    const int half = dims / 2;
    if (pairs) {
        for (int i = 0; i < half; i++) {
            float a = head[2 * i], b = head[2 * i + 1];
            head[2 * i] = a * angles[i] + b * (0 - angles[half + i]);
            head[2 * i + 1] = b * angles[i] + a * angles[half + i];
        }
        return;
    }
    for (int i = 0; i < half; i += LANES) {
        vf a = v_load_some(head + i, half - i, 0), b = v_load_some(head + half + i, half - i, 0);
        vf cosine = v_load_some(angles + i, half - i, 0), sine = v_load_some(angles + half + i, half - i, 0);
        v_store_some(head + i, half - i, a * cosine - b * sine);
        v_store_some(head + half + i, half - i, b * cosine + a * sine);
    }
}

/* `count` is a multiple of 16. Values saturate, so a cached vector is always finite. */
static void to_half(const float *row, int count, uint16_t *out) {
    for (int i = 0; i < count; i += LANES)
        v_store_f16(out + i, v_min(v_max(v_load(row + i), v_splat(-65504)), v_splat(65504)));
}

/* Passes over any NaN. */
static float maximum(const float *row, int count) {
    vf largest = v_splat(-INFINITY);
    for (int i = 0; i < count; i += LANES) largest = v_max(v_load_some(row + i, count - i, -INFINITY), largest);
    return v_largest(largest);
}

/* out = exp((row - shift) * scale), for a positive scale. Returns their sum. */
static float exponentials(const float *row, int count, float shift, float scale, float *out) {
    vf sum = {0};
    for (int i = 0; i < count; i += LANES) {
        vf value = v_exp((v_load_some(row + i, count - i, -INFINITY) - shift) * scale);
        v_store_some(out + i, count - i, value);
        sum += value;
    }
    return v_sum(sum);
}
