/* Each kernel at sizes that leave a remainder in every loop. */
#include "cases.h"

#include "isa.h"

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

static Rows random_rows(int count, int width) { return (Rows){random_floats(count * width), width, count, width}; }
static void record_rows(Rows rows) { record(rows.data, rows.count * rows.width); }

static void record_ints(const int32_t *values, int count) {
    float *floats = random_floats(count);
    for (int i = 0; i < count; i++) floats[i] = values[i];
    record(floats, count);
}

static ptrdiff_t bytes_of(const Matrix *m) {
    if (is_float(m->format)) return (ptrdiff_t)m->rows * m->cols * float_size(m->format); /* with no padding */
    return matrix_bytes(m);
}

static uint8_t *random_scales(int format, ptrdiff_t count) {
    if (TRAITS[format].scale_size == 4) return (uint8_t *)random_floats(count);
    uint8_t *exponents = random_bytes(count);
    for (int i = 0; i < count; i++) exponents[i] = 124 + exponents[i] % 6;
    return exponents;
}

/* Quantised values cover the full range of a byte. */
static Matrix random_matrix(int format, int rows, int cols, int group) {
    Matrix m = {NULL, format, rows, cols, TRAITS[format].group == ANY_GROUP ? group : 0};
    uint8_t *data = format == F32 ? (void *)random_floats(rows * cols) : random_bytes(bytes_of(&m));
    if (format == F16 || format == BF16)
        for (int i = 0; i < rows * cols; i++) ((uint16_t *)data)[i] &= 0xbfff; /* below 2 */
    const ptrdiff_t scale_bytes = tile_scale_bytes(&m);
    for (int tile = 0; !is_float(format) && tile < ceil_div(rows, TILE_ROWS); tile++)
        memcpy(data + tile * tile_bytes(&m), random_scales(format, scales_per_row(&m) * TILE_ROWS), scale_bytes);
    m.data = data;
    return m;
}

static Product product_of(Pool *pool, Matrix matrix, Rows x, Rows out) {
    Product product = {.matrix = matrix, .out = out.data, .out_stride = out.stride, .scale = 1, .count = x.count};
    const int coding = coding_of(matrix.format);
    const ptrdiff_t stride = coded_stride(coding, x.width);
    product.input[coding] = (Coded){random_bytes(x.count * stride), stride};
    convert_rows(pool, &(Conversion){x, coding, product.input[coding]}, 1);
    return product;
}

static void multiply_and_record(Pool *pool, Matrix matrix, Rows x) {
    Rows out = random_rows(x.count, matrix.rows);
    Product product = product_of(pool, matrix, x, out);
    run_products(pool, &product, 1);
    record_rows(out);
}

static void products(Pool *pool, int format) {
    static const int rows[] = {1, 33, 70, 15, 129}, cols[] = {1, 31, 97, 160, 225, 50, 16}, groups[] = {0, 16, 48, 64};
    for (int tokens = 1; tokens <= 26; tokens += tokens < 14 ? 1 : 12) {
        Matrix matrix = random_matrix(format, rows[tokens % 5], cols[tokens % 7], groups[tokens % 4]);
        multiply_and_record(pool, matrix, random_rows(tokens, matrix.cols));
    }
    Matrix wide = random_matrix(format, 5, 10944, 128);
    multiply_and_record(pool, wide, random_rows(2, wide.cols));
    for (int strand_lead = 0; strand_lead <= 512; strand_lead += 512) {
        streaming[0].strand_lead = streaming[1].strand_lead = strand_lead;
        for (int i = 0; i < COUNT(cols); i++) {
            Matrix matrix = random_matrix(format, 70, 5 * cols[i], 32);
            multiply_and_record(pool, matrix, random_rows(1, matrix.cols));
        }
    }
    streaming[0].strand_lead = streaming[1].strand_lead = 0;
}

/* Every weight and input at an end of its range, in the widest row: the largest sums that can arise. */
static void saturated_products(Pool *pool, int format) {
    Matrix matrix = random_matrix(format, 2, MAX_COLS, 0);
    Rows x = random_rows(2, MAX_COLS);
    for (int i = 0; i < 2 * MAX_COLS; i++) /* an impulse is constant once it is rotated */
        x.data[i] = coding_of(format) == ROTATED && i % 128 ? 0 : i < MAX_COLS ? 1 : -1;
    static const uint8_t ends[] = {0, 0x77 /* MXFP4's highest */, 255};
    for (int i = 0; i < COUNT(ends); i++) {
        const ptrdiff_t scale_bytes = tile_scale_bytes(&matrix);
        memset((uint8_t *)matrix.data + scale_bytes, ends[i], bytes_of(&matrix) - scale_bytes);
        multiply_and_record(pool, matrix, x);
    }
}

/* Any bytes, but for scales below 2. The memory ends with the last block. */
static Matrix random_blocks(int format, int rows, int cols) {
    const int size = TRAITS[format].block_bytes, count = rows * cols / TRAITS[format].group;
    uint8_t *data = random_bytes(count * size);
    for (uint8_t *block = data; block < data + count * size; block += size) {
        if (format == GGUF_MXFP4) block[0] = 124 + block[0] % 6;
        block[1] &= 0xbf, block[3] &= 0xbf, block[size - 3] &= 0xbf, block[size - 1] &= 0xbf;
    }
    return (Matrix){data, format, rows, cols};
}

static void gguf_types(Pool *pool, int unused) {
    static const int tokens[] = {1, 2, 3, 9, 131}, rows[] = {64, 37, 3, 50, 32};
    for (int format = 0; format < FORMATS; format++) {
        for (int i = 0; is_gguf(format) && i < COUNT(tokens); i++) {
            Matrix matrix = random_blocks(format, rows[i], TRAITS[format].group == SUPER_COLS ? 512 : 288);
            multiply_and_record(pool, matrix, random_rows(tokens[i], matrix.cols));
            Rows last = random_rows(1, matrix.cols);
            matrix_row(&matrix, matrix.rows - 1, 2, last.data);
            record_rows(last);
        }
    }
}

static void expert_products(Pool *pool, int format) {
    static const int32_t in_rows[] = {4, 0, 2}, out_rows[] = {1, 3, 0};
    Rows x = random_rows(5, 75), out = random_rows(4, 45);
    Product both[2];
    for (int i = 0; i < 2; i++) {
        both[i] = product_of(pool, random_matrix(format, 45, 75, 32), x, out);
        both[i].gate = random_matrix(format, 45, 75, 32);
        both[i].in_rows = in_rows, both[i].out_rows = out_rows, both[i].count = 3, both[i].accumulate = 1;
        both[i].weights = random_floats(3);
        both[i].bias = random_floats(45);
    }
    run_products_in_order(pool, both, 2);
    record_rows(out);
}

static void activations(Pool *pool, int gating) {
    Rows x = random_rows(3, 75), out = random_rows(3, 45);
    Product product = product_of(pool, random_matrix(MXFP4, 45, 75, 0), x, out);
    product.gate = random_matrix(MXFP4, 45, 75, 0);
    product.gate_bias = random_floats(45), product.up_bias = random_floats(45);
    for (int limit = 0; limit <= 7; limit += 7) {
        product.activation = (Activation){gating, limit};
        run_products(pool, &product, 1);
        record_rows(out);
    }
}

static void encoding(Pool *pool, int format) {
    static const int widths[] = {1, 33, 100, 225};
    for (int i = 0; i < COUNT(widths); i++) {
        const int rows = 35, cols = widths[i];
        Matrix matrix = random_matrix(format, rows, cols, 16);
        if (coding_of(format) != ROTATED) {
            uint8_t *values = random_bytes(rows * ceil_div(cols * TRAITS[format].bits, 8));
            uint8_t *scales = random_scales(format, rows * ceil_div(cols, group_of(&matrix)));
            matrix_retile(&matrix, values, scales, (uint8_t *)matrix.data);
        } else {
            matrix_encode(&matrix, random_floats(rows * cols), (uint8_t *)matrix.data);
        }
        Rows out = random_rows(rows, cols);
        for (int row = 0; row < rows; row++) matrix_row(&matrix, row, 2, out.data + row * cols);
        record_rows(out);
    }
}

/* v_max and v_min are a different instruction everywhere, and each has its own idea of NaN. */
static void not_finite(Pool *pool, int format) {
    static const float odd[] = {NAN, -NAN, INFINITY, -INFINITY};
    Matrix matrix = random_matrix(format, 3, 200, 32);
    Rows x = random_rows(COUNT(odd), 200), out = random_rows(COUNT(odd), 3);
    for (int i = 0; i < COUNT(odd); i++) x.data[i * 200 + 5 * i] = odd[i];
    Product product = product_of(pool, matrix, x, out);
    run_products(pool, &product, 1);
    for (int i = 0; i < out.count * out.width; i++) out.data[i] = isfinite(out.data[i]) ? NAN : 1;
    record_rows(out);
}

static void norms(Pool *pool, int biased) {
    for (int span = 1; span < 80; span += 7) {
        Rows x = random_rows(3, 2 * span);
        float *weight = random_floats(span), *bias = biased ? random_floats(span) : NULL;
        normalise_rows(pool, x, x, (Norm){weight, bias, span, span, 1e-5f, biased});
        record_rows(x);
    }
}

static void rotations(Pool *pool, int pairs) {
    for (int dims = 2; dims < 80; dims += 14) {
        Rows x = random_rows(3, 2 * (dims + 3)), angles = random_rows(3, dims);
        float *frequencies = random_floats(dims / 2);
        plain_frequencies(10000, dims / 2, frequencies);
        fill_angles(pool, angles, (int32_t[]){0, 77, 1000000}, (RopeTable){frequencies, 1.25f, -3});
        rotate_rows(pool, x, angles, (Rotation){2, 3, dims, pairs});
        clamp_rows(x, 0.9f);
        record_rows(x);
    }
}

enum { CACHED = 200, QUERIES = 29, CHOSEN = 70, HALF = 1, LATENT = 2, SPARSE = 4 };

static Tokens new_sequence(int values_per_token, int half) {
    uint8_t **pages = random_bytes(ceil_div(CACHED, PAGE_TOKENS) * sizeof *pages);
    for (int i = 0; i < ceil_div(CACHED, PAGE_TOKENS); i++)
        pages[i] = random_bytes(values_per_token * PAGE_TOKENS * (half ? 2 : 4));
    uint8_t *const **tables = random_bytes(CACHED * sizeof *tables);
    int32_t *positions = random_bytes(CACHED * sizeof *positions);
    for (int i = 0; i < CACHED; i++) tables[i] = pages, positions[i] = i;
    return (Tokens){positions, tables, 1};
}

static Tokens last_tokens(Tokens all) { return (Tokens){all.positions + CACHED - QUERIES, all.pages, 1}; }

static void attention(Pool *pool, int kind) {
    const int half = kind & HALF, latent = kind & LATENT, kv_heads = latent ? 1 : 2, heads = latent ? 7 : 6, width = 80;
    Tokens all = new_sequence(2 * kv_heads * width, half);
    Plane keys = {0, kv_heads, width, !latent, half, 1}, values = keys;
    if (!latent) values = (Plane){kv_heads * plane_head_bytes(&keys), kv_heads, width, 0, half, 1};
    store_rows(pool, all, random_rows(CACHED, kv_heads * width), keys);
    store_rows(pool, all, random_rows(CACHED, kv_heads * width), values);
    Attention job = {.tokens = last_tokens(all), .sets = {{keys, values}}, .set_count = 1, .heads = heads, .scale = 0.5f};
    job.queries = random_rows(QUERIES, heads * width);
    job.out = random_rows(QUERIES, heads * (latent ? 48 : width));
    if (kind & SPARSE) {
        int32_t *chosen = random_bytes(QUERIES * CHOSEN * sizeof *chosen); /* the first row stays out of range */
        for (int i = CHOSEN; i < QUERIES * CHOSEN; i++) chosen[i] = random_bits() % (CACHED - QUERIES);
        job.sets[0].chosen = (Chosen){chosen, CHOSEN, CHOSEN};
    }
    run_attention(pool, &job);
    record_rows(job.out);
    static _Alignas(64) uint8_t scratch[8192]; /* and one token, whose keys the threads share */
    job.scratch = scratch, job.scratch_bytes = sizeof scratch;
    job.tokens.positions += QUERIES - 1, job.queries.count = job.out.count = 1;
    run_attention(pool, &job);
    record_rows(job.out);
}

/* The same memory for each of a sequence's tokens, all zeros. */
static uint8_t **zeroed(ptrdiff_t size) {
    uint8_t **rows = random_bytes(CACHED * sizeof *rows), *memory = memset(random_bytes(size), 0, size);
    for (int i = 0; i < CACHED; i++) rows[i] = memory;
    return rows;
}

/* A window in a ring that has wrapped, groups of four beside it, and sinks. */
static void compressed_attention(Pool *pool, int half) {
    const int heads = 7, width = 48;
    const Plane recent = {0, 1, width, 0, half, 1, 70, 2}, pooled = {0, 1, width, 0, half, 4};
    Tokens all = new_sequence(width / 4, half);
    all.windows = zeroed(recent.ring * plane_head_bytes(&recent));
    for (Tokens span = all; span.positions < all.positions + CACHED; span.positions += CACHED / 4)
        store_rows(pool, span, random_rows(CACHED / 4, width), recent); /* one span must not overrun the ring */
    store_rows(pool, all, random_rows(CACHED, width), pooled);
    Attention job = {.tokens = last_tokens(all), .sets = {{recent, recent}, {pooled, pooled}}, .set_count = 2};
    job.tokens.windows = all.windows, job.heads = heads, job.scale = 0.5f, job.sinks = random_floats(heads);
    job.queries = random_rows(QUERIES, heads * width);
    job.out = random_rows(QUERIES, heads * width);
    run_attention(pool, &job);
    record_rows(job.out);
}

static void pooling(Pool *pool, int overlap) {
    const int width = 48 << overlap;
    Pooling job = {.tokens = new_sequence(1, 0), .ratio = 4, .overlap = overlap};
    job.tokens.states = zeroed(3 * width * sizeof(float));
    job.in = random_rows(CACHED, width);
    job.out = random_rows(CACHED, 48);
    if (overlap) job.gates = random_rows(CACHED, width), job.bias = random_floats(4 * width);
    run_pooling(pool, &job);
    record_rows(job.out);
}

static void halves(Pool *pool, int unused) {
    static const float odd[] = {NAN, INFINITY, -INFINITY, 65520, 1e-8f, 3e-8f, 6e-5f, 1.00048828125f, 1.00146484375f};
    Rows row = random_rows(1, 32);
    memcpy(row.data, odd, sizeof odd);
    Tokens all = new_sequence(32, 1);
    store_rows(pool, all, row, (Plane){0, 1, 32, 0, 1, 1});
    for (int i = 0; i < 32; i++) row.data[i] = ((uint16_t *)all.pages[0][0])[i];
    record_rows(row);
}

/* Small integers, so that the scores are exact and every instruction set has the same ties. */
static Rows whole_rows(int count, int width) {
    Rows rows = random_rows(count, width);
    for (int i = 0; i < count * width; i++) rows.data[i] = (int)(3 * rows.data[i]);
    return rows;
}

static void indexer(Pool *pool, int half) {
    Tokens all = new_sequence(32, half);
    Indexing job = {.tokens = last_tokens(all), .keys = {0, 1, 32, 1, half, 1}};
    store_rows(pool, all, whole_rows(CACHED, 32), job.keys);
    job.queries = whole_rows(QUERIES, 7 * 32);
    job.head_weights = whole_rows(QUERIES, 7);
    job.scores = random_rows(pool_threads(pool), ceil_div(CACHED, PAGE_TOKENS) * PAGE_TOKENS);
    job.chosen = (Chosen){random_bytes(QUERIES * CHOSEN * sizeof(int32_t)), CHOSEN, CHOSEN};
    run_indexer(pool, &job);
    record_ints(job.chosen.keys, QUERIES * CHOSEN);
}

static void group_indexer(Pool *pool, int half) {
    enum { LISTED = 4 * 20 + 3 };
    Tokens all = new_sequence(32 / 4, half);
    Indexing job = {.tokens = last_tokens(all), .keys = {0, 1, 32, 0, half, 4}, .expand = 1};
    store_rows(pool, all, whole_rows(CACHED, 32), job.keys);
    job.queries = whole_rows(QUERIES, 7 * 32);
    job.scores = random_rows(pool_threads(pool), PAGE_TOKENS);
    job.chosen = (Chosen){random_bytes(QUERIES * LISTED * sizeof(int32_t)), LISTED, LISTED};
    run_indexer(pool, &job);
    record_ints(job.chosen.keys, QUERIES * LISTED);
}

static void gates(Pool *pool, int kind) {
    const Curve curve = {kind, 3, 0.5f};
    Rows x = random_rows(3, 39);
    curve_rows(pool, x, curve);
    for (int count = 3; count <= 39; count += 36) gate_rows(pool, x, random_rows(3, count), curve);
    add_rows(pool, x, random_rows(3, 39));
    record_rows(x);
}

static Tokens with_state(int values) {
    Tokens all = new_sequence(1, 0);
    uint8_t **states = random_bytes(CACHED * sizeof *states), *state = (uint8_t *)random_floats(values);
    for (int i = 0; i < CACHED; i++) states[i] = state;
    all.states = states;
    return all;
}

static void convolution(Pool *pool, int dilation) {
    enum { CHANNELS = 528, TAPS = 4 };
    Convolution job = {.tokens = with_state((TAPS - 1) * dilation * CHANNELS), .taps = TAPS, .dilation = dilation};
    job.rows = random_rows(QUERIES, CHANNELS);
    job.weights = random_floats(TAPS * CHANNELS);
    run_convolution(pool, &job);
    record_rows(job.rows);
}

static void delta_rule(Pool *pool, int by_channel) {
    enum { HEADS = 4, KEY = 48, VALUE = 32 };
    DeltaRule job = {.tokens = with_state(HEADS * KEY * VALUE), .heads = HEADS, .key_size = KEY, .bound = -by_channel};
    job.queries = random_rows(QUERIES, 2 * KEY), job.keys = random_rows(QUERIES, 2 * KEY);
    job.values = random_rows(QUERIES, HEADS * VALUE), job.out = random_rows(QUERIES, HEADS * VALUE);
    job.strengths = random_rows(QUERIES, HEADS), job.forget = random_rows(QUERIES, by_channel ? HEADS * KEY : HEADS);
    job.log_rates = random_floats(HEADS), job.forget_bias = random_floats(job.forget.width);
    run_delta_rule(pool, &job);
    record_rows(job.out);
    record((float *)job.tokens.states[0], HEADS * KEY * VALUE);
}

static void hyper_connection(Pool *pool, int count) {
    Rows streams = random_rows(9, count * 37), x = random_rows(9, 37), all = random_rows(9, count * (2 + count));
    Rows read = {all.data, all.stride, 9, count}, write = read, matrices = {all.data + 2 * count, all.stride};
    write.data += count;
    balance_rows(pool, all, (Balancing){random_floats(all.width), random_floats(3), count, 20, 1e-6f});
    read_stream_rows(pool, streams, read, x);
    write_stream_rows(pool, streams, x, write, matrices);
    match_stream_rows(pool, streams, streams, read);
    record_rows(streams);
    record_rows(all);
}

static void routers(Pool *pool, int scoring) {
    Routing routing = {scoring == SOFTMAX ? NULL : random_floats(35), 6, 5, 2, scoring != SOFTMAX, 2.5f, scoring};
    routing.expert_scales = random_floats(35);
    Rows weights = random_rows(40, 6);
    int32_t *experts = random_bytes(40 * 6 * sizeof *experts);
    route_rows(pool, whole_rows(40, 35), &routing, experts, weights.data);
    record_ints(experts, 40 * 6);
    record_rows(weights);
}

static void sampling(Pool *pool, int with_nan) {
    enum { VOCABULARY = 8403 /* enough for threads to share */, DRAWS = 24 };
    float *logits = random_floats(VOCABULARY);
    uint64_t *scratch = random_bytes((2 * VOCABULARY + VOCABULARY / 512 + 1) * sizeof *scratch);
    for (int i = 0; with_nan && i < VOCABULARY; i += 3) logits[i] = i % 2 ? NAN : -INFINITY;
    int32_t tokens[DRAWS];
    for (int i = 0; i < DRAWS; i++) {
        Sampler sampler = {i % 4 * 0.4f, i % 3 ? 1 : 0.8f, i % 5 * 0.1f, i % 2 * 17, 99, i};
        tokens[i] = sample_token(pool, logits, VOCABULARY, &sampler, scratch);
    }
    record_ints(tokens, DRAWS);
    record((float[]){log_sum_exp(logits, VOCABULARY, (float *)scratch)}, 1);
}

#define CASE(function, variant, tolerance, uses_libm) {#function " " #variant, function, variant, tolerance, uses_libm}
#define ROUNDING 1e-5f /* sums in another order, or a fused multiply-add */

const Case CASES[] = {
    CASE(products, F32, ROUNDING, 0),
    CASE(products, F16, ROUNDING, 0),
    CASE(products, BF16, ROUNDING, 0),
    CASE(products, Q8, 0, 0),
    CASE(products, Q4, 0, 0),
    CASE(products, Q5, 0, 0),
    CASE(products, Q6, 0, 0),
    CASE(products, GROUPED8, ROUNDING, 0),
    CASE(products, GROUPED4, ROUNDING, 0),
    CASE(products, MXFP4, ROUNDING, 0),
    CASE(products, MXFP4_F32, ROUNDING, 0),
    CASE(gguf_types, 0, ROUNDING, 0),
    CASE(saturated_products, MXFP4, ROUNDING, 0),
    CASE(saturated_products, Q8, 0, 0),
    CASE(saturated_products, Q4, 0, 0),
    CASE(saturated_products, Q5, 0, 0),
    CASE(saturated_products, Q6, 0, 0),
    CASE(saturated_products, GROUPED8, ROUNDING, 0),
    CASE(expert_products, BF16, ROUNDING, 0),
    CASE(expert_products, Q8, ROUNDING, 0),
    CASE(expert_products, Q5, ROUNDING, 0),
    CASE(expert_products, GROUPED4, ROUNDING, 0),
    CASE(expert_products, MXFP4, ROUNDING, 0),
    CASE(activations, SILU, ROUNDING, 0),
    CASE(activations, GELU_TANH, ROUNDING, 0),
    CASE(activations, OFFSET_SWISH, ROUNDING, 0),
    CASE(encoding, MXFP4, 0, 0),
    CASE(encoding, Q8, 0, 0),
    CASE(encoding, Q4, ROUNDING, 0),
    CASE(encoding, GROUPED8, 0, 0),
    CASE(encoding, GROUPED4, 0, 0),
    CASE(not_finite, MXFP4, 0, 0),
    CASE(not_finite, Q8, 0, 0),
    CASE(not_finite, GROUPED8, 0, 0),
    CASE(norms, 0, ROUNDING, 0),
    CASE(norms, 1, ROUNDING, 0),
    CASE(rotations, 0, 0, 1),
    CASE(rotations, 1, 0, 1),
    CASE(attention, 0, ROUNDING, 0),
    CASE(attention, HALF, ROUNDING, 0),
    CASE(attention, LATENT, ROUNDING, 0),
    CASE(attention, LATENT | HALF | SPARSE, ROUNDING, 0),
    CASE(compressed_attention, 0, ROUNDING, 0),
    CASE(compressed_attention, HALF, ROUNDING, 0),
    CASE(pooling, 0, ROUNDING, 0),
    CASE(pooling, 1, ROUNDING, 0),
    CASE(group_indexer, HALF, 0, 0),
    CASE(halves, 0, 0, 0),
    CASE(indexer, 0, 0, 0),
    CASE(indexer, HALF, 0, 0),
    CASE(gates, CURVE_SIGMOID, ROUNDING, 0),
    CASE(gates, CURVE_SILU, ROUNDING, 0),
    CASE(gates, CURVE_TANH, ROUNDING, 0),
    CASE(convolution, 1, ROUNDING, 0),
    CASE(convolution, 3, ROUNDING, 0),
    CASE(delta_rule, 0, ROUNDING, 1),
    CASE(delta_rule, 1, ROUNDING, 1),
    CASE(hyper_connection, 4, ROUNDING, 0),
    CASE(hyper_connection, 7, ROUNDING, 0),
    CASE(routers, SOFTMAX, ROUNDING, 0),
    CASE(routers, SIGMOID, 0, 1),
    CASE(routers, ROOT_SOFTPLUS, 0, 1),
    CASE(sampling, 0, ROUNDING, 1),
    CASE(sampling, 1, ROUNDING, 1),
    {NULL},
};
