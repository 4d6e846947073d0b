/* Attention with a running softmax over fixed blocks of PAGE_TOKENS keys.
 *
 * A key that a row may not see gets a weight of exactly 0, and a block of such keys a rescale of exactly 1.
 * So a row's result is the same alone, when decoding, as beside later tokens of a prompt.
 */

enum { PANEL_ROWS = 6 };

/* out[r] = out[r] * keep[r] + sum over k of left[r][k] * right row k. Without `keep`, out is overwritten. */
typedef struct {
    const float *const *left;
    float *const *out;
    const float *keep;
    const uint8_t *const *right; /* a pointer per row, or NULL for the rows of a transposed key block */
    const uint8_t *key_block;
    ptrdiff_t ahead; /* from here to the same place in the next page */
    int depth;
} Panel;

INLINE void panel_part(const Panel *panel, int first, int col, const int rows, const int width, const int keys,
                       const int format) {
    vf sums[PANEL_ROWS][PANEL_VECTORS];
    const float *left[PANEL_ROWS];
    UNROLL for (int r = 0; r < rows; r++) {
        left[r] = panel->left[first + r];
        UNROLL for (int v = 0; v < width; v++)
            sums[r][v] = keys ? (vf){0} : v_load(panel->out[first + r] + col + v * LANES) * panel->keep[first + r];
    }
    const ptrdiff_t ahead = panel->ahead, depth = panel->depth;
    const uint8_t *const *right_rows = panel->right, *key_block = panel->key_block;
    ptrdiff_t k = 0;
    do {
        const uint8_t *right = keys ? key_block + k * PAGE_TOKENS * float_size(format) : right_rows[k];
        right += col * float_size(format);
        vf b[PANEL_VECTORS];
        UNROLL for (int v = 0; v < width; v++) b[v] = v_load_as(right, v * LANES, format);
        UNROLL for (int byte = 0; byte < width * LANES * float_size(format); byte += 64)
            __builtin_prefetch((const void *)((uintptr_t)right + ahead + byte), 0, 2);
        UNROLL for (int r = 0; r < rows; r++) {
            vf a = v_splat(left[r][k]);
            UNROLL for (int v = 0; v < width; v++) sums[r][v] = v_fma(a, b[v], sums[r][v]);
        }
    } while (++k < depth);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < width; v++) v_store(panel->out[first + r] + col + v * LANES, sums[r][v]);
}

INLINE void panel_rows(const Panel *panel, int first, int cols, const int rows, const int keys, const int format) {
    int col = 0;
    for (; col + PANEL_VECTORS * LANES <= cols; col += PANEL_VECTORS * LANES)
        panel_part(panel, first, col, rows, PANEL_VECTORS, keys, format);
    for (; !keys && col < cols; col += LANES) panel_part(panel, first, col, rows, 1, keys, format);
}

INLINE void panel_all(const Panel *panel, int rows, int cols, const int keys, const int format) {
    int first = 0;
    for (; first + PANEL_ROWS <= rows; first += PANEL_ROWS) panel_rows(panel, first, cols, PANEL_ROWS, keys, format);
    if (rows - first >= 4) panel_rows(panel, first, cols, 4, keys, format), first += 4;
    if (rows - first >= 2) panel_rows(panel, first, cols, 2, keys, format), first += 2;
    if (rows - first >= 1) panel_rows(panel, first, cols, 1, keys, format);
}

static __attribute__((noinline)) void score_panel(const Panel *panel, int rows, int half) {
    if (half) panel_all(panel, rows, PAGE_TOKENS, 1, F16);
    else panel_all(panel, rows, PAGE_TOKENS, 1, F32);
}

static __attribute__((noinline)) void value_panel(const Panel *panel, int rows, int cols, int half) {
    if (half) panel_all(panel, rows, cols, 0, F16);
    else panel_all(panel, rows, cols, 0, F32);
}

INLINE ptrdiff_t distance_to_next_page(uint8_t *const *pages, int start, int key_count) {
    int page = start / PAGE_TOKENS;
    return start + PAGE_TOKENS < key_count ? (ptrdiff_t)((uintptr_t)pages[page + 1] - (uintptr_t)pages[page]) : 0;
}

/* Points at `count` keys' rows in a plane that is not transposed. The last is repeated up to a multiple of 4. */
static void find_rows(const QueryBlock *block, const Plane *plane, int start, int count, const uint8_t **rows) {
    const ptrdiff_t head = plane_head_offset(plane, block->kv_head), row_bytes = plane->width * (plane->half ? 2 : 4);
    if (block->chosen) {
        for (int i = 0; i < count; i++) {
            int position = least(most(block->chosen[start + i], 0), block->last_position);
            rows[i] = block->pages[position / PAGE_TOKENS] + head + position % PAGE_TOKENS * row_bytes;
        }
    } else {
        const uint8_t *first = block->pages[start / PAGE_TOKENS] + head;
        for (int i = 0; i < count; i++) rows[i] = first + i * row_bytes;
    }
    for (int i = count; i % 4; i++) rows[i] = rows[count - 1];
}

/* Turns a row's scores into weights, and returns the factor by which its earlier sums shrink. */
INLINE float weigh_keys(float *scores, int visible, float scale, float *largest, vf *total) {
    vf score[PAGE_TOKENS / LANES], peak = v_splat(*largest), sum = {0};
    UNROLL for (int v = 0; v < PAGE_TOKENS / LANES; v++) {
        score[v] = v_load(scores + v * LANES) * scale;
        if (visible < PAGE_TOKENS)
            score[v] = v_select(v_lane_numbers() + v * LANES < visible, score[v], v_splat(-INFINITY));
        peak = v_max(peak, score[v]);
    }
    float top = v_largest(peak), keep = v_exp(v_splat(*largest - top))[0];
    UNROLL for (int v = 0; v < PAGE_TOKENS / LANES; v++) {
        vf weight = v_exp(score[v] - top);
        v_store(scores + v * LANES, weight);
        sum += weight;
    }
    *largest = top;
    *total = *total * keep + sum;
    return keep;
}

static void attend(const QueryBlock *block) {
    const Attention *attention = block->attention;
    const Plane *keys = &attention->keys, *values = &attention->values;
    const int key_count = block->key_counts[block->count - 1], width = attention->out.width / attention->heads;
    _Alignas(64) float scores[QUERY_BLOCK][PAGE_TOKENS];
    float *score_rows[QUERY_BLOCK], largest[QUERY_BLOCK], keep[QUERY_BLOCK];
    vf totals[QUERY_BLOCK];
    for (int r = 0; r < block->count; r++) {
        score_rows[r] = scores[r], largest[r] = -INFINITY, totals[r] = (vf){0};
        memset(block->out[r], 0, width * sizeof(float));
    }
    for (int start = 0, first = 0; start < key_count; start += PAGE_TOKENS) {
        while (block->key_counts[first] <= start) first++;
        const int count = least(PAGE_TOKENS, key_count - start), rows = block->count - first;
        const ptrdiff_t ahead = block->chosen ? 0 : distance_to_next_page(block->pages, start, key_count);
        const uint8_t *found[PAGE_TOKENS];
        if (keys->transposed) {
            const uint8_t *key_block = block->pages[start / PAGE_TOKENS] + plane_head_offset(keys, block->kv_head);
            Panel panel = {block->queries + first, score_rows + first, NULL, NULL, key_block, ahead, keys->width};
            score_panel(&panel, rows, keys->half);
        } else {
            find_rows(block, keys, start, count, found);
            for (int r = first; r < block->count; r += 2 * FLOAT_TOKENS)
                for (int key = 0; key < count; key += 4)
                    float_dots(found + key, keys->half ? F16 : F32, block->queries + r,
                               least(2 * FLOAT_TOKENS, block->count - r), keys->width, scores[r] + key, PAGE_TOKENS);
        }
        for (int r = first; r < block->count; r++)
            keep[r] = weigh_keys(scores[r], block->key_counts[r] - start, attention->scale, &largest[r], &totals[r]);
        find_rows(block, values, start, count, found);
        const float *const *weights = (const float *const *)score_rows + first;
        Panel panel = {weights, block->out + first, keep + first, found, NULL, ahead, count};
        value_panel(&panel, rows, width, values->half);
    }
    for (int r = 0; r < block->count; r++) {
        float inverse = 1 / v_sum(totals[r]);
        for (int i = 0; i < width; i += LANES) v_store(block->out[r] + i, v_load(block->out[r] + i) * inverse);
    }
}

/* scores[key] = sum over heads of weight * relu(query . key), for those of the pages that the token can see. */
static void index_scores(const Indexing *indexing, int token, int first_page, int end_page, float *scores) {
    const Plane *keys = &indexing->keys;
    const int heads = indexing->head_weights.width, key_count = indexing->tokens.positions[token] + 1;
    const float *head_weights = indexing->head_weights.data + token * indexing->head_weights.stride;
    uint8_t *const *pages = indexing->tokens.pages[token];
    _Alignas(64) float dots[PANEL_ROWS][PAGE_TOKENS];
    for (int start = first_page * PAGE_TOKENS; start < least(end_page * PAGE_TOKENS, key_count); start += PAGE_TOKENS) {
        memset(scores + start, 0, PAGE_TOKENS * sizeof(float));
        for (int first = 0; first < heads; first += PANEL_ROWS) {
            const int rows = least(PANEL_ROWS, heads - first);
            const float *queries[PANEL_ROWS];
            float *out[PANEL_ROWS];
            for (int r = 0; r < rows; r++) {
                queries[r] = indexing->queries.data + token * indexing->queries.stride + (first + r) * keys->width;
                out[r] = dots[r];
            }
            Panel panel = {queries, out, NULL, NULL, pages[start / PAGE_TOKENS] + keys->offset,
                           distance_to_next_page(pages, start, key_count), keys->width};
            score_panel(&panel, rows, keys->half);
            for (int key = 0; key < PAGE_TOKENS; key += LANES) {
                vf sum = v_load(scores + start + key);
                for (int r = 0; r < rows; r++)
                    sum = v_fma(v_max(v_load(dots[r] + key), (vf){0}), v_splat(head_weights[first + r]), sum);
                v_store(scores + start + key, sum);
            }
        }
    }
}
