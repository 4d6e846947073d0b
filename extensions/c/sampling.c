/* Top-k selection and the drawing of a token. */
#include <stdlib.h>

#include "isa.h"

/* Orders as the floats do, with both zeros equal. A NaN comes last, whatever its sign. */
static uint32_t rank_key(float score) {
    const uint32_t bits = bits_from_float(score + 0.0f);
    return isnan(score) ? 0 : bits ^ (-(bits >> 31) | 0x80000000u);
}

/* The k-th largest key, and how many of the k largest equal it. */
typedef struct {
    uint32_t key;
    int ties;
} Cut;

/* The bucket that holds the cut, whose `ties` come down to those within it. */
static uint32_t find_bucket(const int *histogram, int buckets, Cut *cut) {
    int bucket = buckets - 1;
    for (; histogram[bucket] < cut->ties; bucket--) cut->ties -= histogram[bucket];
    return bucket;
}

/* It finds the key's first 12 bits, and the rest among the scores that share those. Nearly always they are few. */
static Cut find_cut(const float *scores, int count, int k) {
    enum { MOST_KEPT = 4096 };
    int histogram[1 << 12] = {0};
    Cut cut = {0, k};
    for (int i = 0; i < count; i++) histogram[rank_key(scores[i]) >> 20]++;
    cut.key = find_bucket(histogram, 1 << 12, &cut) << 20;
    float kept[MOST_KEPT + 1];
    if (histogram[cut.key >> 20] <= MOST_KEPT) {
        int held = 0;
        for (int i = 0; i < count; i++) kept[held] = scores[i], held += (rank_key(scores[i]) ^ cut.key) >> 20 == 0;
        scores = kept, count = held;
    }
    for (int shift = 10; shift >= 0; shift -= 10) {
        for (int bucket = 0; bucket < 1 << 10; bucket++) histogram[bucket] = 0;
        for (int i = 0; i < count; i++) {
            const uint32_t key = rank_key(scores[i]);
            histogram[key >> shift & 1023] += (key ^ cut.key) >> shift >> 10 == 0;
        }
        cut.key |= find_bucket(histogram, 1 << 10, &cut) << shift;
    }
    return cut;
}

static void select_among_all(const float *scores, int count, int k, int32_t *chosen) {
    Cut cut = find_cut(scores, count, k);
    for (int i = 0, held = 0; held < k; i++) {
        const uint32_t key = rank_key(scores[i]);
        chosen[held] = i;
        held += key == cut.key ? cut.ties-- > 0 : key > cut.key;
    }
}

/* A few best of very many lie in the blocks with the best maxima, which vectors find quickly. */
void select_top(const float *scores, int count, int k, int32_t *chosen) {
    enum { BLOCK = 128, MOST_BLOCKS = 4096, MOST_CHOSEN = 128 };
    const int blocks = ceil_div(count, BLOCK);
    if (k < 1 || k > MOST_CHOSEN || blocks < 4 * k || blocks > MOST_BLOCKS) {
        select_among_all(scores, count, k, chosen);
        return;
    }
    float maxima[blocks], gathered[k * BLOCK];
    int32_t best[k];
    for (int i = 0; i < blocks; i++) maxima[i] = isa->maximum(scores + i * BLOCK, least(BLOCK, count - i * BLOCK));
    select_among_all(maxima, blocks, k, best);
    int held = 0;
    for (int i = 0; i < k; i++) {
        if (maxima[best[i]] == -INFINITY) { /* it may stand for NaN, which ranks lower */
            select_among_all(scores, count, k, chosen);
            return;
        }
        const int size = least(BLOCK, count - best[i] * BLOCK);
        memcpy(gathered + held, scores + best[i] * BLOCK, size * sizeof(float));
        held += size;
    }
    select_among_all(gathered, held, k, chosen);
    for (int i = 0; i < k; i++) chosen[i] = best[chosen[i] / BLOCK] * BLOCK + chosen[i] % BLOCK;
}

static int ascending(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

void sort_best_first(const float *scores, int32_t *indices, int count, uint64_t *scratch) {
    for (int i = 0; i < count; i++) scratch[i] = (uint64_t)~rank_key(scores[indices[i]]) << 32 | indices[i];
    qsort(scratch, count, sizeof *scratch, ascending);
    for (int i = 0; i < count; i++) indices[i] = (uint32_t)scratch[i];
}

float log_sum_exp(const float *logits, int count, float *scratch) {
    float largest = isa->maximum(logits, count);
    return largest + logf(isa->exponentials(logits, count, largest, 1, scratch));
}

/* The SplitMix64 finaliser. */
static uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

static double uniform(uint64_t seed, uint64_t position) {
    return (scramble(scramble(seed) + (position + 1) * 0x9e3779b97f4a7c15) >> 11) * 0x1p-53;
}

static double mass_of(const float *weights, const int32_t *tokens, int count) {
    double mass = 0;
    for (int i = 0; i < count; i++) mass += weights[tokens[i]];
    return mass;
}

/* How many tokens it takes to pass `mass`. */
static int count_to_reach(const float *weights, const int32_t *tokens, int count, double mass) {
    int taken = 0;
    while (taken < count && mass >= 0) mass -= weights[tokens[taken++]];
    return taken;
}

static int keep_at_least(const float *weights, int32_t *tokens, int count, float floor) {
    int kept = 0;
    for (int i = 0; i < count; i++) {
        tokens[kept] = tokens[i];
        kept += weights[tokens[i]] >= floor;
    }
    return kept;
}

/* The two passes over the whole vocabulary go by blocks, which threads share. */
enum { SAMPLED_BLOCK = 256, SHARED_BLOCKS = 32 };

typedef struct {
    const float *logits;
    int count;
    const Sampler *sampler;
    float largest;
    float *maxima; /* these two are of each block */
    double *masses;
    float *weights; /* of each token, or NULL. The best has 1 */
} Survey;

static int block_count(const Survey *survey) { return ceil_div(survey->count, SAMPLED_BLOCK); }

static int block_size(const Survey *survey, int block) {
    return least(SAMPLED_BLOCK, survey->count - block * SAMPLED_BLOCK);
}

static void maxima_task(const void *argument, int begin, int end, int thread) {
    const Survey *survey = argument;
    for (int block = begin; block < end; block++)
        survey->maxima[block] = isa->maximum(survey->logits + block * SAMPLED_BLOCK, block_size(survey, block));
}

static int best_token(const Survey *survey) {
    int block = 0;
    while (block < block_count(survey) - 1 && survey->maxima[block] < survey->largest) block++;
    int token = block * SAMPLED_BLOCK;
    while (token < survey->count - 1 && survey->logits[token] != survey->largest) token++;
    return token;
}

/* The weights of a block of logits, and their sum. Without top-p, those under min-p become 0. */
static double weigh_block(const Survey *survey, int block, float *weights) {
    const Sampler *sampler = survey->sampler;
    const float *logits = survey->logits + block * SAMPLED_BLOCK;
    const int count = block_size(survey, block);
    double mass = isa->exponentials(logits, count, survey->largest, 1 / sampler->temperature, weights);
    if (!sampler->min_p || sampler->top_p < 1) return mass;
    if (isa->maximum(weights, count) < sampler->min_p) return 0;
    mass = 0;
    for (int i = 0; i < count; i++) mass += weights[i] = weights[i] >= sampler->min_p ? weights[i] : 0;
    return mass;
}

static void masses_task(const void *argument, int begin, int end, int thread) {
    const Survey *survey = argument;
    float unkept[SAMPLED_BLOCK];
    for (int block = begin; block < end; block++)
        survey->masses[block] =
            weigh_block(survey, block, survey->weights ? survey->weights + block * SAMPLED_BLOCK : unkept);
}

static double weigh_all(Pool *pool, const Survey *survey) {
    pool_run(pool, masses_task, survey, block_count(survey), SHARED_BLOCKS / 4);
    double mass = 0;
    for (int block = 0; block < block_count(survey); block++) mass += survey->masses[block];
    return mass;
}

/* With neither top-k nor top-p: first a block is drawn, and then one of its tokens. */
static int draw_from_all(Pool *pool, const Survey *survey) {
    double left = weigh_all(pool, survey) * uniform(survey->sampler->seed, survey->sampler->position), within = 0;
    int drawn = -1, token = 0;
    for (int block = 0; block < block_count(survey) && left >= 0; left -= survey->masses[block++])
        if (survey->masses[block]) drawn = block, within = left;
    if (drawn < 0) return best_token(survey);
    float weights[SAMPLED_BLOCK];
    weigh_block(survey, drawn, weights);
    for (int i = 0; i < block_size(survey, drawn) && within >= 0; within -= weights[i++])
        if (weights[i]) token = i;
    return drawn * SAMPLED_BLOCK + token;
}

static int list_at_least(const float *weights, int count, float floor, int32_t *tokens) {
    int kept = 0;
    for (int first = 0; first < count; first += SAMPLED_BLOCK) {
        const int stop = least(first + SAMPLED_BLOCK, count);
        if (isa->maximum(weights + first, stop - first) < floor) continue;
        for (int token = first; token < stop; token++) tokens[kept] = token, kept += weights[token] >= floor;
    }
    return kept;
}

/* Lists some of the heaviest tokens, enough to pass `mass`, so that the rest need no sorting. */
static int list_heaviest(const float *weights, int count, double mass, int32_t *tokens) {
    for (float floor = 0x1p-10f;; floor *= 0x1p-5f) {
        const int kept = list_at_least(weights, count, floor, tokens);
        if (mass_of(weights, tokens, kept) > mass || floor < 1e-30f) return kept;
    }
}

/* Temperature, then top-k, top-p and min-p: the order that transformers uses. */
int sample_token(Pool *pool, const float *logits, int count, const Sampler *sampler, uint64_t *scratch) {
    const int blocks = ceil_div(count, SAMPLED_BLOCK), has_top_k = sampler->top_k && sampler->top_k < count;
    Survey survey = {logits, count, sampler, 0, (float *)(scratch + 2 * count), (double *)scratch};
    pool_run(pool, maxima_task, &survey, blocks, SHARED_BLOCKS);
    survey.largest = isa->maximum(survey.maxima, blocks);
    if (sampler->temperature < 1e-6f) return best_token(&survey);
    if (!has_top_k && sampler->top_p >= 1) return draw_from_all(pool, &survey);

    float *weights = survey.weights = (float *)(scratch + count);
    int32_t *tokens = (int32_t *)(weights + count);
    int kept = sampler->top_k;
    double mass = 0;
    if (has_top_k) {
        const float scale = 1 / sampler->temperature;
        select_top(logits, count, kept, tokens);
        for (int i = 0; i < kept; i++)
            mass += isa->exponentials(logits + tokens[i], 1, survey.largest, scale, weights + tokens[i]);
    } else {
        mass = weigh_all(pool, &survey);
        kept = list_heaviest(weights, count, sampler->top_p * mass, tokens);
    }
    if (sampler->top_p < 1) {
        sort_best_first(logits, tokens, kept, scratch);
        kept = count_to_reach(weights, tokens, kept, sampler->top_p * mass);
    }
    kept = keep_at_least(weights, tokens, kept, fmaxf(sampler->min_p, 1e-30f));
    const double target = uniform(sampler->seed, sampler->position) * mass_of(weights, tokens, kept);
    return kept ? tokens[count_to_reach(weights, tokens, kept, target) - 1] : best_token(&survey);
}
