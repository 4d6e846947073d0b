/* What the Cython layer calls. It has checked every shape, so nothing here can fail.
 *
 * One rule holds throughout: the operations that make an output value, and their order, depend only on
 * that token's inputs. They never depend on the thread, the batch or the neighbouring tokens.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "formats.h"

enum { PAGE_TOKENS = 64, MAX_COLS = 65536, MAX_EXPERTS = 4096, MAX_THREADS = 1024 };

/* pool.c and queue.c */

typedef struct Pool Pool;
typedef void (*Task)(const void *job, int begin, int end, int thread);

Pool *pool_create(int threads, int cpus); /* sleeping threads are woken only until `cpus` are awake */
void pool_destroy(Pool *pool);
int pool_threads(const Pool *pool);

typedef struct {
    uintptr_t start, end;
} Stretch;

/* `task` over [0, count), in ranges of `grain` or more. */
typedef struct {
    Task task;
    const void *data;
    size_t size; /* of the data, which is copied if the job has to wait. With 0 the caller waits instead */
    int count, grain;
    size_t list_size;      /* 0, or the data begins with a pointer to so many bytes, which are copied too */
    int singly;            /* every range is one grain, for long units of unequal cost */
    const Stretch *firsts; /* NULL, or what each thread reads first. Idle threads prefetch it while the job is queued */
} Job;

#define JOB(task, data, ...) ((Job){task, &(data), sizeof(data), __VA_ARGS__})

/* Jobs run one after another, in the order of their posting. The caller helps, until its job is done. */
void pool_post(Pool *pool, Job job);
void pool_run(Pool *pool, Task task, const void *data, int count, int grain); /* a job whose data is not copied */
/* While the pool is queueing, pool_post returns at once, so that the caller prepares jobs while others run them. It
 * must then wait before it touches any memory that they use. To stop queueing is to wait for all. */
void pool_set_queueing(Pool *pool, int queueing);
int pool_is_queueing(const Pool *pool);
unsigned pool_posted(const Pool *pool);
void pool_wait(Pool *pool, unsigned posted); /* for the jobs up to that value of pool_posted */

/* In a job of `count` units and a grain of 1, thread i starts with the i-th run of so many. */
int pool_home_size(const Pool *pool, int count);

typedef struct {
    int begin, end;
} Range;

/* A MARK, a WAIT or a POST; or the run of a job that is too small to share, or of a range of one that is shared. */
typedef struct {
    enum { MARK, WAIT, POST, UNSHARED, FIRST_RANGE, LATER_RANGE } kind;
    int units;            /* or a mark's label, or how many of the latest jobs a wait leaves out */
    int64_t task;         /* its address, from that of pool_run */
    int64_t began, ended; /* in nanoseconds */
} Event;

/* Notes marks from now on. A pool of one thread also poses as one of `threads`: it runs each range that those would
 * claim, by itself, and notes its time. With no `events` it stops. Returns how many events there were since the
 * last call, which may be more than there was room for. */
int pool_record(Pool *pool, Event *events, int capacity, int threads, int clock);
void pool_mark(Pool *pool, int label);

/* dispatch.c */

/* The instruction sets that this CPU runs, best first; NULL past the last. */
const char *isa_supported(int index);
void isa_select(int index);
void isa_set_streaming(int bits, int lead, int strand_lead);
const char *isa_name(void);
/* Integer multiply-adds per second, with every thread running the inner loop from registers. */
double isa_peak(Pool *pool, int rounds);
/* Bytes per second, with every thread reading its part of `memory`. */
double isa_bandwidth(Pool *pool, const uint8_t *memory, ptrdiff_t size, int streams, int lead);

/* matrix.c */

void matrix_encode(const Matrix *shape, const float *values, uint8_t *out);
void matrix_from_codes(const Matrix *shape, const uint8_t *codes, const float *scales, uint8_t *out);
void flipped_encode(const Matrix *shape, const float *values, uint8_t *out);
int flipped_level(int format, const uint8_t *values, int row, int col);
int level_of(int format, int code);
float levels_per_deviation(int format); /* the scale at which the levels fit a normal distribution best */
void rotate_row(const float *row, int cols, float *out);
void matrix_retile(const Matrix *shape, const uint8_t *values, const uint8_t *scales, uint8_t *out);
void matrix_row(const Matrix *matrix, int row, float scale, float *out);

/* products.c */

typedef struct {
    float *data;
    ptrdiff_t stride; /* in floats */
    int count, width;
} Rows;

typedef struct {
    uint8_t *data;
    ptrdiff_t stride; /* in bytes */
} Coded;

typedef struct {
    Rows source;
    int coding;
    Coded target;
} Conversion;

/* extensions/activations.py gives the maths. */
enum Gating { SILU, GELU_TANH, OFFSET_SWISH };

typedef struct {
    int gating;
    float limit; /* 0 for none */
} Activation;

/* For each i < count: out[out_rows[i]] (+)= (matrix x[in_rows[i]] + bias) * scale * weights[i].
 * With a gate, "matrix x" is activation(gate x + gate_bias, matrix x + up_bias).
 * NULL rows mean i, NULL weights 1, and NULL biases 0. */
typedef struct {
    Matrix matrix, gate;
    Coded input[CODINGS];
    const int32_t *in_rows, *out_rows;
    const float *weights, *bias, *gate_bias, *up_bias;
    Activation activation;
    float *out;
    ptrdiff_t out_stride;
    float scale;
    int count, accumulate;
} Product;

ptrdiff_t coded_stride(int coding, int cols);
Matrix matrix_slice(Matrix matrix, int first_row, int rows);
/* All sources have the same number of rows. */
void convert_rows(Pool *pool, const Conversion *conversions, int count);
void run_products(Pool *pool, const Product *products, int count);
/* For products of equal height that add into the same rows, which ascend: each output receives them in order. */
void run_products_in_order(Pool *pool, const Product *products, int count);

/* rope.c */

typedef struct {
    const float *frequencies; /* radians a position, one for each pair of values */
    float magnitude;          /* of the cosines and sines */
    int offset;               /* added to every position */
} RopeTable;

typedef struct {
    int heads, first, dims; /* which values of each head turn */
    int pairs;              /* (2i, 2i + 1) rather than (i, i + dims / 2) */
} Rotation;

void plain_frequencies(float theta, int count, float *out);
void fill_angles(Pool *pool, Rows angles, const int32_t *positions, RopeTable table);
void rotate_rows(Pool *pool, Rows rows, Rows angles, Rotation rotation);

/* rows.c */

/* Each run of `size` values is normalised apart, and multiplied by offset + weight. A bias makes it a LayerNorm. */
typedef struct {
    const float *weight, *bias; /* NULL for zeros */
    int size, period;           /* they repeat after `period` values */
    float eps, offset;
} Norm;

/* outer * f(inner * x) */
typedef struct {
    enum { CURVE_IDENTITY, CURVE_SIGMOID, CURVE_SILU, CURVE_TANH } kind;
    float inner, outer;
} Curve;

void normalise_rows(Pool *pool, Rows in, Rows out, Norm norm);
void curve_rows(Pool *pool, Rows rows, Curve curve);
/* rows *= curve(gates), where each gate covers an equal run of columns. */
void gate_rows(Pool *pool, Rows rows, Rows gates, Curve curve);
void add_rows(Pool *pool, Rows sums, Rows rows);
/* Copies the end of each head of `in`, from `in_first`, to the end of that head of `out`. The pool may be NULL. */
void copy_rows(Pool *pool, Rows in, Rows out, int heads, int in_first);
void clamp_rows(Rows rows, float limit);
void clear_rows(Pool *pool, Rows rows);
/* sums[targets[i]] += rows[i], in the order of i. */
void add_rows_to(Pool *pool, Rows sums, Rows rows, const int32_t *targets);

/* attention.c */

/* One kind of cached vector in one layer. Each block of PAGE_TOKENS positions is [heads][rows][width], or
 * [heads][width][rows] when transposed, and lies in its page. */
typedef struct {
    ptrdiff_t offset;
    int heads, width, transposed, half;
    int ratio;        /* tokens per row. A group's row lies in the page of its last token */
    int window, ring; /* 0, or a token sees only `window` keys, which lie in a ring of `ring` blocks, not in pages */
} Plane;

typedef struct {
    const int32_t *positions;
    uint8_t *const *const *pages; /* each row's page table */
    int consecutive;              /* the rows are successive tokens of one sequence */
    uint8_t *const *states;       /* each row's sequence's recurrent state; a sequence's rows are adjacent, in order */
    uint8_t *const *windows;      /* and the keys and values of its window layers */
} Tokens;

/* For each token, `count` rows of a plane, or fewer and then -1. A token that has no more to choose from sees all. */
typedef struct {
    int32_t *keys;
    ptrdiff_t stride;
    int count;
} Chosen;

typedef struct {
    Plane keys, values;
    Chosen chosen; /* optional */
} KeySet;

typedef struct {
    Tokens tokens;
    Rows queries, out;
    KeySet sets[2]; /* they share one softmax */
    int set_count, heads;
    float scale;
    const float *sinks; /* NULL, or for each head a score that joins the softmax with no value */
    uint8_t *scratch;   /* aligned. Threads can share a token's keys only as far as it has room */
    ptrdiff_t scratch_bytes;
} Attention;

void store_rows(Pool *pool, Tokens tokens, Rows rows, Plane plane);
void run_attention(Pool *pool, const Attention *attention);

/* indexing.c */

typedef struct {
    Tokens tokens;
    Rows queries, head_weights; /* without weights, each is 1 */
    Plane keys;
    Rows scores; /* scratch, a row per thread */
    Chosen chosen;
    int expand; /* list the tokens of the best groups and of the unfinished one, rather than the groups */
} Indexing;

/* out = the mean of `in` over the token's group so far, weighted in each column by softmax(gates + bias).
 * With `overlap`, those three are twice as wide as `out`, and their first halves count towards the next group. */
typedef struct {
    Tokens tokens;
    Rows in, gates, out; /* without gates, the plain mean */
    const float *bias;   /* a row for each place in a group */
    ptrdiff_t state;     /* in bytes, to 3 * in.width floats */
    int ratio, overlap;
} Pooling;

void run_indexer(Pool *pool, const Indexing *indexing);
void run_pooling(Pool *pool, const Pooling *pooling);

/* recurrent.c */

enum { MAX_TAPS = 16, MAX_DELTA_KEY = 256, STRIP = 16 /* it divides the channels, and the size of every head */ };

typedef struct {
    Tokens tokens;
    ptrdiff_t state; /* in bytes, from each of `tokens.states` */
    Rows rows;
    const float *weights; /* [taps][width] */
    int taps, dilation;
} Convolution;

typedef struct {
    Tokens tokens;
    ptrdiff_t state;
    Rows queries, keys, values, strengths, forget, out;
    const float *log_rates, *forget_bias;
    int heads, key_size;
    float bound; /* 0: a head decays as a whole; else each channel does, by at most this logarithm */
    int alternate; /* heads take the key heads in turn; else neighbours share one */
} DeltaRule;

void run_convolution(Pool *pool, const Convolution *convolution);
void run_delta_rule(Pool *pool, const DeltaRule *rule);

/* streams.c */

enum { MAX_STREAMS = 8 };

typedef struct {
    const float *base, *scales;
    int streams, rounds;
    float eps;
} Balancing;

void balance_rows(Pool *pool, Rows weights, Balancing balancing);
/* The weights and the matrices may have no data. */
void read_stream_rows(Pool *pool, Rows streams, Rows weights, Rows out);
void write_stream_rows(Pool *pool, Rows streams, Rows x, Rows weights, Rows matrices);
void match_stream_rows(Pool *pool, Rows a, Rows b, Rows out);

/* routing.c */

enum Scoring { SOFTMAX, SIGMOID, ROOT_SOFTPLUS };

typedef struct {
    const float *bias; /* NULL, or added to the scores for the choice alone */
    int top_k, groups, top_groups, renormalise;
    float scale;
    int scoring;
    const float *expert_scales; /* NULL, or a last factor for each expert's weight */
    int given;                  /* the experts are chosen already, and need only weights */
} Routing;

/* Writes top_k experts and weights a row, best first. */
void route_rows(Pool *pool, Rows logits, const Routing *routing, int32_t *experts, float *weights);

/* sampling.c */

typedef struct {
    float temperature, top_p, min_p;
    int top_k;
    uint64_t seed, position;
} Sampler;

/* The k best of `count` scores, ties to the lowest index, in index order. */
void select_top(const float *scores, int count, int k, int32_t *chosen);
void sort_best_first(const float *scores, int32_t *indices, int count, uint64_t *scratch);
float log_sum_exp(const float *logits, int count, float *scratch);
/* `scratch` holds 2 * count + count / 512 + 1 values. */
int sample_token(Pool *pool, const float *logits, int count, const Sampler *sampler, uint64_t *scratch);
