/* Rows of floats times float32 activations. */

INLINE void float_dots_of(const uint8_t *const *rows, const float *const *x, int cols, float *out, int out_stride,
                          const int tokens, const int format) {
    vf sums[FLOAT_TOKENS][4];
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int r = 0; r < 4; r++) sums[t][r] = (vf){0};
    int col = 0;
    for (; col + LANES <= cols; col += LANES) {
        UNROLL for (int r = 0; r < 4; r++) {
            vf w = v_load_as(rows[r], col, format);
            UNROLL for (int t = 0; t < tokens; t++) sums[t][r] = v_fma(w, v_load(x[t] + col), sums[t][r]);
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        quad total = v_sum4(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
        memcpy(out + t * out_stride, &total, sizeof total);
    }
    for (; col < cols; col++)
        for (int t = 0; t < tokens; t++)
            for (int r = 0; r < 4; r++) out[t * out_stride + r] += load_float(rows[r], col, format) * x[t][col];
}

INLINE void float_dots_in(const uint8_t *const *rows, const float *const *x, int tokens, int cols, float *out,
                          int out_stride, const int format) {
    int t = 0;
    for (; t + FLOAT_TOKENS <= tokens; t += FLOAT_TOKENS)
        float_dots_of(rows, x + t, cols, out + t * out_stride, out_stride, FLOAT_TOKENS, format);
    for (; FLOAT_TOKENS > 2 && t + 2 <= tokens; t += 2)
        float_dots_of(rows, x + t, cols, out + t * out_stride, out_stride, 2, format);
    for (; t < tokens; t++) float_dots_of(rows, x + t, cols, out + t * out_stride, out_stride, 1, format);
}

/* out[t * out_stride + r] = rows[r] . x[t], for four rows of floats. */
static void float_dots(const uint8_t *const *rows, int format, const float *const *x, int tokens, int cols,
                       float *out, int out_stride) {
    if (format == F32) float_dots_in(rows, x, tokens, cols, out, out_stride, F32);
    else if (format == F16) float_dots_in(rows, x, tokens, cols, out, out_stride, F16);
    else float_dots_in(rows, x, tokens, cols, out, out_stride, BF16);
}

static void dot_floats(const TokenGroup *group, Sums *out) {
    const Matrix *matrix = group->matrix;
    const ptrdiff_t row_bytes = group->size / TILE_ROWS;
    const float *x[GROUP_TOKENS];
    for (int t = 0; t < group->count; t++) x[t] = (const float *)group->inputs[t];
    if (group->rows < TILE_ROWS) memset(out, 0, group->count * sizeof(Sums));
    for (int row = 0; row < group->rows; row += 4) {
        const uint8_t *rows[4];
        for (int r = 0; r < 4; r++) rows[r] = group->tile + least(row + r, group->rows - 1) * row_bytes;
        float_dots(rows, matrix->format, x, group->count, matrix->cols, out[0] + row, TILE_ROWS);
    }
}
