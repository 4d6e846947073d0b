/* Fills the paged KV cache, and shares attention over it among threads. */
#include "isa.h"

typedef struct {
    Tokens tokens;
    Rows rows;
    Plane plane;
} StoreJob;

/* Threads take whole heads, since neighbouring tokens of a transposed head share cache lines. */
static void store_task(const void *argument, int begin, int end, int thread) {
    const StoreJob *job = argument;
    const Plane *plane = &job->plane;
    const int width = plane->width, step = plane->transposed ? PAGE_TOKENS : 1;
    uint16_t halves[width];
    for (int head = begin; head < end; head++) {
        for (int row = 0; row < job->rows.count; row++) {
            const float *values = job->rows.data + row * job->rows.stride + head * width;
            int position = job->tokens.positions[row];
            uint8_t *block = job->tokens.pages[row][position / PAGE_TOKENS] + plane_head_offset(plane, head);
            int first = position % PAGE_TOKENS * (plane->transposed ? 1 : width);
            if (plane->half) {
                isa->to_half(values, width, plane->transposed ? halves : (uint16_t *)block + first);
                for (int i = 0; plane->transposed && i < width; i++) ((uint16_t *)block)[first + i * step] = halves[i];
            } else {
                for (int i = 0; i < width; i++) ((float *)block)[first + i * step] = values[i];
            }
        }
    }
}

void store_rows(Pool *pool, Tokens tokens, Rows rows, Plane plane) {
    /* Even one transposed token touches a cache line per value, all of them cold. */
    int grain = (plane.transposed ? 128 : 4096) / plane.width / most(rows.count, 1);
    pool_run(pool, store_task, &(StoreJob){tokens, rows, plane}, plane.heads, grain);
}

/* A unit of work is `tokens` successive tokens by `heads` query heads of one KV head. */
typedef struct {
    const Attention *attention;
    int tokens, heads, token_blocks, head_blocks;
} AttentionJob;

static void attention_task(const void *argument, int begin, int end, int thread) {
    const AttentionJob *job = argument;
    const Attention *a = job->attention;
    const int group = a->heads / a->keys.heads, value_width = a->out.width / a->heads;
    for (int unit = begin; unit < end; unit++) {
        /* Late tokens see the most keys, so they go first. */
        int first_token = (job->token_blocks - 1 - unit % job->token_blocks) * job->tokens;
        int first_head = unit / job->token_blocks % job->head_blocks * job->heads;
        QueryBlock block = {.attention = a, .pages = a->tokens.pages[first_token]};
        block.kv_head = unit / job->token_blocks / job->head_blocks;
        for (int token = first_token; token < least(first_token + job->tokens, a->queries.count); token++) {
            int key_count = (block.last_position = a->tokens.positions[token]) + 1;
            if (a->chosen && key_count > a->chosen_count) {
                block.chosen = a->chosen + token * a->chosen_stride;
                key_count = a->chosen_count;
            }
            for (int i = first_head; i < least(first_head + job->heads, group); i++, block.count++) {
                int head = block.kv_head * group + i;
                block.queries[block.count] = a->queries.data + token * a->queries.stride + head * a->keys.width;
                block.out[block.count] = a->out.data + token * a->out.stride + head * value_width;
                block.key_counts[block.count] = key_count;
            }
        }
        isa->attend(&block);
    }
}

void run_attention(Pool *pool, const Attention *a) {
    const int count = a->queries.count, group = a->heads / a->keys.heads;
    if (!count) return;
    AttentionJob job = {.attention = a, .heads = ceil_div(group, ceil_div(group, QUERY_BLOCK))};
    job.tokens = a->tokens.consecutive && !a->chosen ? QUERY_BLOCK / job.heads : 1;
    job.token_blocks = ceil_div(count, job.tokens);
    int parts_wanted = ceil_div(pool_threads(pool), job.token_blocks * a->keys.heads);
    job.heads = least(job.heads, ceil_div(group, parts_wanted));
    job.head_blocks = ceil_div(group, job.heads);
    pool_run(pool, attention_task, &job, a->keys.heads * job.head_blocks * job.token_blocks, 1);
}

/* A token that sees no more than `chosen_count` keys attends to all of them, and needs no list. */
static int keys_to_rank(const Indexing *job, int token) {
    int key_count = job->tokens.positions[token] + 1;
    return key_count > job->chosen_count ? key_count : 0;
}

static void choose_best(const Indexing *job, int token, const float *scores) {
    select_top(scores, keys_to_rank(job, token), job->chosen_count, job->chosen + token * job->chosen_stride);
}

static void index_task(const void *argument, int begin, int end, int thread) {
    const Indexing *job = argument;
    float *scores = job->scores.data + thread * job->scores.stride;
    for (int token = begin; token < end; token++) {
        if (!keys_to_rank(job, token)) continue;
        isa->index_scores(job, token, 0, ceil_div(keys_to_rank(job, token), PAGE_TOKENS), scores);
        choose_best(job, token, scores);
    }
}

typedef struct {
    const Indexing *indexing;
    int pages; /* of the longest token */
} PagesJob;

static void score_pages_task(const void *argument, int begin, int end, int thread) {
    const PagesJob *job = argument;
    const Rows scores = job->indexing->scores;
    for (int token = begin / job->pages; token * job->pages < end; token++) {
        const int first = most(begin - token * job->pages, 0), last = end - token * job->pages;
        if (keys_to_rank(job->indexing, token))
            isa->index_scores(job->indexing, token, first, last, scores.data + token * scores.stride);
    }
}

static void choose_task(const void *argument, int begin, int end, int thread) {
    const Indexing *job = argument;
    for (int token = begin; token < end; token++)
        if (keys_to_rank(job, token)) choose_best(job, token, job->scores.data + token * job->scores.stride);
}

/* With fewer tokens than threads, as when decoding, each token has a row of scores, and threads share its pages. */
void run_indexer(Pool *pool, const Indexing *indexing) {
    const int count = indexing->queries.count;
    if (count >= pool_threads(pool)) {
        pool_run(pool, index_task, indexing, count, 1);
        return;
    }
    PagesJob job = {indexing};
    for (int token = 0; token < count; token++)
        job.pages = most(job.pages, ceil_div(keys_to_rank(indexing, token), PAGE_TOKENS));
    pool_run(pool, score_pages_task, &job, count * job.pages, 1);
    pool_run(pool, choose_task, indexing, count, 1);
}
