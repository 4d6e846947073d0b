/* Top-k selection and the drawing of a token. */
#include <stdlib.h>

#include "isa.h"

/* Orders as the floats do, with both zeros equal. A NaN comes last, whatever its sign. */
static uint32_t rank_key(float score) {
    if (isnan(score)) return 0;
    uint32_t bits = bits_from_float(score + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

/* Finds the k-th key a byte at a time, so it needs no scratch. */
void select_top(const float *scores, int count, int k, int32_t *chosen) {
    uint32_t threshold = 0, known = 0;
    int ties = k;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int histogram[256] = {0}, byte = 255;
        for (int i = 0; i < count; i++) {
            uint32_t key = rank_key(scores[i]);
            if ((key & known) == threshold) histogram[key >> shift & 255]++;
        }
        for (; histogram[byte] < ties; byte--) ties -= histogram[byte];
        threshold |= (uint32_t)byte << shift;
        known |= 255u << shift;
    }
    for (int i = 0; i < count; i++) {
        uint32_t key = rank_key(scores[i]);
        if (key > threshold || (key == threshold && ties-- > 0)) *chosen++ = i;
    }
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

/* Temperature, then top-k, top-p and min-p: the order that transformers uses. */
int sample_token(const float *logits, int count, const Sampler *sampler, uint64_t *scratch) {
    float largest = isa->maximum(logits, count);
    int best = 0;
    while (best < count - 1 && logits[best] != largest) best++;
    if (sampler->temperature < 1e-6f) return best;

    float *weights = (float *)(scratch + count); /* the best token has 1 */
    int32_t *tokens = (int32_t *)(weights + count);
    isa->exponentials(logits, count, largest, 1 / sampler->temperature, weights);
    int kept = sampler->top_k && sampler->top_k < count ? sampler->top_k : count;
    if (kept < count) select_top(logits, count, kept, tokens);
    else for (int i = 0; i < count; i++) tokens[i] = i;

    if (sampler->top_p < 1) {
        double mass = mass_of(weights, tokens, kept);
        /* Tokens under this floor cannot add up to the part that is cut, so they need no sorting. */
        kept = keep_at_least(weights, tokens, kept, (1 - sampler->top_p) * mass / kept / 2);
        sort_best_first(logits, tokens, kept, scratch);
        kept = count_to_reach(weights, tokens, kept, sampler->top_p * mass);
    }
    kept = keep_at_least(weights, tokens, kept, fmaxf(sampler->min_p, 1e-30f));
    double target = uniform(sampler->seed, sampler->position) * mass_of(weights, tokens, kept);
    return kept ? tokens[count_to_reach(weights, tokens, kept, target) - 1] : best;
}
