/* One tile of a matrix product: TILE_ROWS rows of weights by any number of tokens. */

enum {
    HALF_VECTORS = TILE_ROWS / 2 / LANES, /* vectors across half of a tile's rows */
    GROUP_TOKENS = 12,
    STRANDS = 4,
};

/* Up to GROUP_TOKENS tokens on their way through a tile. */
typedef struct {
    const Matrix *matrix;
    const uint8_t *tile;
    const uint8_t *inputs[GROUP_TOKENS];
    const uint8_t *ahead; /* weights to prefetch, `ahead_step` bytes for every 4 columns */
    ptrdiff_t ahead_step;
    const uint8_t *ahead_end, *then; /* at the first, prefetching goes on from the second */
} Group;

typedef float Sums[TILE_ROWS];

INLINE const Block *blocks_of(const uint8_t *row, int cols) { return (const Block *)(row + cols * INPUT_BYTES); }

INLINE vi level_table(const int8_t *levels) {
    uint8_t table[4 * LANES];
    UNROLL for (int i = 0; i < 4 * LANES; i++) table[i] = levels[i % 16] + WEIGHT_BIAS;
    return (vi)v_load(table);
}

/* For 16 columns, `step` bytes of the next tile for every four. The more tokens share a tile, the less that is.
 * A kernel of twelve tokens has slots to spare for prefetches that repeat, and no register for a loop. */
INLINE void prefetch_share(const uint8_t *weights, ptrdiff_t step, const int four_bit) {
    if (DOT_TOKENS == GROUP_TOKENS) {
        UNROLL for (int i = 0; i < 4; i++) {
            __builtin_prefetch(weights + i * step, 0, 2);
            if (!four_bit) __builtin_prefetch(weights + i * step + 64, 0, 2);
        }
        return;
    }
    __builtin_prefetch(weights, 0, 2);
    if (__builtin_expect(4 * step <= 64, 1)) return;
    PRAGMA(GCC unroll 1)
    for (ptrdiff_t byte = 64; byte < 4 * step; byte += 64) __builtin_prefetch(weights + byte, 0, 2);
}

/* Four columns of `width` vectors of rows, from each half of a tile in turn. */
INLINE void load_weights(const uint8_t *weights, vi table, const int width, const int four_bit, vi *w) {
    const int32_t unbias = WEIGHT_BIAS ? 0 : (int32_t)0x80808080;
    UNROLL for (int v = 0; v < width; v++) {
        vi bytes = (vi)v_load(weights + v * 4 * LANES);
        if (four_bit) {
            w[2 * v] = v_lookup(table, bytes & 0x0f0f0f0f);
            w[2 * v + 1] = v_lookup(table, (vi)((vu)bytes >> 4) & 0x0f0f0f0f);
        } else {
            w[2 * v] = bytes ^ unbias;
            w[2 * v + 1] = (vi)v_load(weights + 64 + v * 4 * LANES) ^ unbias;
        }
    }
}

INLINE void add_spills(const uint8_t *weights, const uint8_t *row, int cols, vi table, const int width,
                       const int four_bit, vi *sums) {
#ifdef SPILLS
    const Spill *spill = (const Spill *)(row + cols), *end = spill + blocks_of(row, cols)->spills;
    for (; spill < end; spill++) {
        vi w[2 * HALF_VECTORS], four = v_splat_int(spill->excess << 8);
        load_weights(weights + spill->four * (four_bit ? 64 : 128), table, width, four_bit, w);
        UNROLL for (int v = 0; v < 2 * width; v++) sums[v] = v_dot4(sums[v], w[v], four);
    }
#endif
}

/* Covers `width` vectors of rows in each half of the tile, from vector `first`. Integer sums are exact,
 * so the number of tokens changes no result. */
INLINE void dot_rows(const Group *group, const uint8_t *const *inputs, Sums *out, int first, const int width,
                     const int tokens, const int format) {
    const int four_bit = is_four_bit(format), grouped = format >= GROUPED8;
    const vi table = level_table(format == Q4 ? Q4_LEVELS : GROUPED4_LEVELS);
    const int cols = padded(group->matrix->cols), per_scale = group->matrix->group;
    const int run = !grouped ? cols : per_scale % 32 ? 16 : 32;
    const float *scales = (const float *)group->tile + first * LANES;
    const uint8_t *first_weights = group->tile + tile_scale_bytes(group->matrix) + first * 4 * LANES;
    const uint8_t *weights = first_weights;
    const uint8_t *ahead = group->ahead, *ahead_end = group->ahead_end, *then = group->then;
    const ptrdiff_t ahead_step = group->ahead_step;
    const uint8_t *values[DOT_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) values[t] = inputs[t];

    for (int start = 0, scale_end = per_scale; start < cols; start += run) {
        vi sums[DOT_TOKENS][2 * HALF_VECTORS];
        UNROLL for (int t = 0; t < tokens; t++) {
            const Block *block = blocks_of(values[t], cols) + start / 32;
            const int32_t *offset = grouped && run == 16 ? &block->half_offsets[start / 16 % 2] : &block->offset;
            UNROLL for (int v = 0; v < 2 * width; v++) sums[t][v] = v_splat_int(WEIGHT_BIAS ? *offset : 0);
        }
        /* Twelve tokens need more pointers than there are registers, so the loop's own work is shared by 16 columns. */
        const int steps = tokens > STREAMING_TOKENS ? 4 : 1;
        ptrdiff_t col = start;
        do {
            if (tokens > STREAMING_TOKENS) {
                prefetch_share(ahead, ahead_step, four_bit);
                ahead += steps * ahead_step;
            }
            UNROLL for (int step = 0; step < steps; step++, col += 4) {
                vi w[2 * HALF_VECTORS];
                load_weights(weights, table, width, four_bit, w);
                if (tokens <= STREAMING_TOKENS) {
                    __builtin_prefetch(ahead, 0, 3);
                    if (!four_bit) __builtin_prefetch(ahead + 64, 0, 3);
                    ahead += ahead_step;
                    if (ahead == ahead_end) ahead = then;
                }
                UNROLL for (int t = 0; t < tokens; t++) {
                    UNROLL for (int v = 0; v < 2 * width; v++)
                        sums[t][v] = grouped ? v_block_dot4(sums[t][v], w[v], values[t], col)
                                             : v_dot4(sums[t][v], w[v], v_splat_bytes(values[t] + col));
                }
                weights += four_bit ? 64 : 128;
            }
        } while (col < start + run);

        UNROLL for (int t = 0; t < tokens; t++) {
            if (!grouped) add_spills(first_weights, values[t], cols, table, width, four_bit, sums[t]);
            float input_scale = blocks_of(values[t], cols)[start / 32].scale;
            UNROLL for (int v = 0; v < 2 * width; v++) {
                const int row = v / 2 * LANES + v % 2 * TILE_ROWS / 2;
                float *to = out[t] + first * LANES + row;
                vf scale = v_load(scales + row) * input_scale, sum = v_from_int(sums[t][v]);
                v_store(to, grouped ? v_fma(sum, scale, v_load(to)) : sum * scale);
            }
        }
        if (!grouped) break;
        if (start + run == scale_end) scales += TILE_ROWS, scale_end += per_scale;
    }
}

/* One token's rotated row, with the tile read as STRANDS runs of columns side by side. */
INLINE void dot_strands(const Group *group, Sums *out, const int format) {
    const int four_bit = is_four_bit(format), step = four_bit ? 64 : 128, cols = padded(group->matrix->cols);
    const vi table = level_table(Q4_LEVELS);
    const uint8_t *values = group->inputs[0], *weights = group->tile + sizeof(Sums);
    const Block *block = blocks_of(values, cols);
    const ptrdiff_t strand_cols = cols / STRANDS, strand = strand_cols / 4 * step;
    const uint8_t *ahead = weights + least(streaming.strand_lead, strand - step);
    vi sums[2 * HALF_VECTORS];
    UNROLL for (int v = 0; v < 2 * HALF_VECTORS; v++) sums[v] = v_splat_int(WEIGHT_BIAS ? block->offset : 0);
    for (ptrdiff_t col = 0, at = 0; col < strand_cols; col += 4, at += step) {
        UNROLL for (int i = 0; i < STRANDS; i++) {
            vi w[2 * HALF_VECTORS], four = v_splat_bytes(values + i * strand_cols + col);
            load_weights(weights + i * strand + at, table, HALF_VECTORS, four_bit, w);
            __builtin_prefetch(ahead + i * strand, 0, 3);
            if (!four_bit) __builtin_prefetch(ahead + i * strand + 64, 0, 3);
            UNROLL for (int v = 0; v < 2 * HALF_VECTORS; v++) sums[v] = v_dot4(sums[v], w[v], four);
        }
        ahead += step;
        if (ahead == weights + strand) ahead = group->then;
    }
    add_spills(weights, values, cols, table, HALF_VECTORS, four_bit, sums);
    UNROLL for (int v = 0; v < 2 * HALF_VECTORS; v++) {
        const int row = v / 2 * LANES + v % 2 * TILE_ROWS / 2;
        v_store(*out + row, v_from_int(sums[v]) * (v_load((const float *)group->tile + row) * block->scale));
    }
}

/* Each format and token count is a function of its own, so that its accumulators stay in registers. */
typedef void (*DotKernel)(const Group *group, const uint8_t *const *inputs, Sums *out);

#define DOT_KERNEL(format, tokens)                                                                              \
    static void dot_##format##_##tokens(const Group *group, const uint8_t *const *inputs, Sums *out) {          \
        const int count = least(tokens, DOT_TOKENS), width = count * HALF_VECTORS <= 2 ? HALF_VECTORS : 1;      \
        for (int first = 0; first < HALF_VECTORS; first += width)                                               \
            dot_rows(group, inputs, out, first, width, count, format);                                          \
    }
#define DOT_ENTRY(format, tokens) dot_##format##_##tokens,
#if DOT_TOKENS > 6
#define EACH_COUNT(F, format) \
    F(format, 1) F(format, 2) F(format, 3) F(format, 4) F(format, 5) F(format, 6) \
    F(format, 7) F(format, 8) F(format, 9) F(format, 10) F(format, 11) F(format, 12)
#elif DOT_TOKENS > 4
#define EACH_COUNT(F, format) F(format, 1) F(format, 2) F(format, 3) F(format, 4) F(format, 5) F(format, 6)
#else
#define EACH_COUNT(F, format) F(format, 1) F(format, 2) F(format, 3) F(format, 4)
#endif

EACH_COUNT(DOT_KERNEL, Q8)
EACH_COUNT(DOT_KERNEL, Q4)
EACH_COUNT(DOT_KERNEL, GROUPED8)
EACH_COUNT(DOT_KERNEL, GROUPED4)

static const DotKernel dot_kernels[][GROUP_TOKENS] = {
    [Q8] = {EACH_COUNT(DOT_ENTRY, Q8)},
    [Q4] = {EACH_COUNT(DOT_ENTRY, Q4)},
    [GROUPED8] = {EACH_COUNT(DOT_ENTRY, GROUPED8)},
    [GROUPED4] = {EACH_COUNT(DOT_ENTRY, GROUPED4)},
};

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
    for (; t < tokens; t++) float_dots_of(rows, x + t, cols, out + t * out_stride, out_stride, 1, format);
}

/* out[t * out_stride + r] = rows[r] . x[t], for four rows of floats. */
static void float_dots(const uint8_t *const *rows, int format, const float *const *x, int tokens, int cols,
                       float *out, int out_stride) {
    if (format == F32) float_dots_in(rows, x, tokens, cols, out, out_stride, F32);
    else if (format == F16) float_dots_in(rows, x, tokens, cols, out, out_stride, F16);
    else float_dots_in(rows, x, tokens, cols, out, out_stride, BF16);
}

INLINE const uint8_t *tile_at(const Matrix *matrix, int tile) { return matrix->data + tile * tile_bytes(matrix); }

/* `next` is the tile to prefetch. */
static void multiply_group(const Product *product, const Matrix *matrix, int tile, const uint8_t *next, int first,
                           int count, Sums *out) {
    const ptrdiff_t size = tile_bytes(matrix);
    const Coded input = product->input[coding_of(matrix->format)];
    Group group;
    group.matrix = matrix;
    group.tile = tile_at(matrix, tile);
    for (int t = 0; t < count; t++)
        group.inputs[t] = input.data + (product->in_rows ? product->in_rows[first + t] : first + t) * input.stride;

    if (matrix->format <= BF16) {
        const float *x[GROUP_TOKENS];
        for (int t = 0; t < count; t++) x[t] = (const float *)group.inputs[t];
        int last = least(TILE_ROWS, matrix->rows - tile * TILE_ROWS) - 1;
        for (int row = 0; row < TILE_ROWS; row += 4) {
            const uint8_t *rows[4];
            for (int r = 0; r < 4; r++) rows[r] = group.tile + least(row + r, last) * (size / TILE_ROWS);
            float_dots(rows, matrix->format, x, count, matrix->cols, out[0] + row, TILE_ROWS);
        }
        return;
    }

    /* A few tokens stream through the weights, so prefetch just ahead. Many fetch a share of the next tile each. */
    const int step = is_four_bit(matrix->format) ? 64 : 128, scale_bytes = tile_scale_bytes(matrix);
    const int few = product->count <= STREAMING_TOKENS;
    const int lead = least(streaming.lead, size - scale_bytes - step);
    const ptrdiff_t share = ceil_div(size, product->count);
    group.ahead_end = few ? group.tile + size : NULL;
    group.then = next + scale_bytes;
    for (int byte = 0; few && byte < scale_bytes; byte += 64) __builtin_prefetch(next + byte, 0, 2);
    if (streaming.strand_lead && product->count == 1 && matrix->format <= Q4) {
        if (matrix->format == Q8) dot_strands(&group, out, Q8);
        else dot_strands(&group, out, Q4);
        return;
    }
    if (matrix->format >= GROUPED8) memset(out, 0, count * sizeof(Sums));
    for (int t = 0, tokens; t < count; t += tokens) {
        const int left = count - t;
        tokens = left <= DOT_TOKENS ? left : least(DOT_TOKENS, (left + 1) / 2);
        group.ahead = few ? group.tile + scale_bytes + lead : next + (first + t) * share;
        group.ahead_step = ceil_div(step * tokens, product->count);
        dot_kernels[matrix->format][tokens - 1](&group, group.inputs + t, out + t);
    }
}

INLINE void finish_group(const Product *product, int row, const int rows, int first, int count, const Sums *sums,
                         const Sums *gates, float *const *out, const int general) {
    const int gated = product->gate.data != NULL, accumulate = product->accumulate;
    for (int t = 0; t < count; t++) {
        float scale = product->weights ? product->scale * product->weights[first + t] : product->scale;
        for (int r = 0; r < rows; r += LANES) {
            vf value = v_load(sums[t] + r);
            if (gated) {
                vf gate = v_load(gates[t] + r);
                value *= gate / (1 + v_exp(-gate));
            }
            if (general && product->bias) value += v_load_some(product->bias + row + r, rows - r, 0);
            value *= scale;
            if (accumulate) value += v_load_some(out[t] + r, rows - r, 0);
            v_store_some(out[t] + r, rows - r, value);
        }
    }
}

static void multiply(Tile current, Tile next) {
    const Product *product = current.product;
    const int tile = current.index, row = tile * TILE_ROWS, rows = least(TILE_ROWS, product->matrix.rows - row);
    const Product *coming = next.product;
    const uint8_t *next_matrix = tile_at(next.part == GATE ? &coming->gate : &coming->matrix, next.index);
    const uint8_t *next_gate = coming->gate.data ? tile_at(&coming->gate, next.index) : next_matrix;
    _Alignas(64) Sums sums[GROUP_TOKENS], gates[GROUP_TOKENS];
    for (int first = 0, count; first < product->count; first += count) {
        int left = product->count - first;
        count = ceil_div(left, ceil_div(left, GROUP_TOKENS)); /* even groups: a small last one would idle the units */
        float *out[GROUP_TOKENS];
        for (int t = 0; t < count; t++) {
            int out_row = product->out_rows ? product->out_rows[first + t] : first + t;
            out[t] = product->out + out_row * product->out_stride + row;
            __builtin_prefetch(out[t], 1);
            __builtin_prefetch(out[t] + TILE_ROWS / 2, 1);
        }
        if (current.part == GATE) {
            multiply_group(product, &product->gate, tile, next_matrix, first, count, gates);
            for (int t = 0; t < count; t++) memcpy(out[t], gates[t], rows * sizeof(float));
            continue;
        }
        if (current.part == AFTER_GATE) {
            memset(gates, 0, count * sizeof(Sums));
            for (int t = 0; t < count; t++) memcpy(gates[t], out[t], rows * sizeof(float));
        } else if (product->gate.data) {
            multiply_group(product, &product->gate, tile, next_gate, first, count, gates);
        }
        multiply_group(product, &product->matrix, tile, next_matrix, first, count, sums);
        if (rows < TILE_ROWS || product->bias) finish_group(product, row, rows, first, count, sums, gates, out, 1);
        else finish_group(product, row, TILE_ROWS, first, count, sums, gates, out, 0);
    }
}
