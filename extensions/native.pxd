# The declarations of c/colibrid.h. Its structs get a C prefix where a Python class has their name.
from libc.stdint cimport int32_t, uint8_t, uint64_t


cdef extern from "colibrid.h" nogil:
    enum:
        TILE_ROWS
        C_PAGE_TOKENS "PAGE_TOKENS"
        MAX_COLS
        MAX_EXPERTS
        MAX_THREADS
        F32
        FORMATS
        WHOLE_ROW
        ANY_GROUP
        ROTATED
        PLAIN
        CODINGS

    ctypedef struct Pool:
        pass

    ctypedef void (*Task)(const void *data, int begin, int end, int thread) noexcept nogil

    ctypedef struct Stretch

    ctypedef struct Job:
        Task task
        const void *data
        size_t size
        int count, grain
        size_t list_size
        int singly
        const Stretch *firsts

    ctypedef struct Event:
        pass

    Pool *pool_create(int threads, int cpus)
    void pool_destroy(Pool *pool)
    int pool_threads(const Pool *pool)
    void pool_post(Pool *pool, Job job)
    void pool_set_queueing(Pool *pool, bint queueing)
    unsigned pool_posted(const Pool *pool)
    void pool_wait(Pool *pool, unsigned posted)
    int pool_record(Pool *pool, Event *events, int capacity, int threads, int clock)
    void pool_mark(Pool *pool, int label)

    const char *isa_supported(int index)
    void isa_select(int index)
    void isa_set_streaming(int bits, int lead, int strand_lead)
    const char *isa_name()
    double isa_peak(Pool *pool, int rounds)
    double isa_bandwidth(Pool *pool, const uint8_t *memory, ptrdiff_t size, int streams, int lead)

    ctypedef struct CMatrix "Matrix":
        const uint8_t *data
        int format, rows, cols, group

    ctypedef struct FormatTraits:
        const char *name
        int bits, coding, scale_size, group, block_bytes

    const FormatTraits *TRAITS
    bint is_float(int format)
    int group_of(const CMatrix *matrix)
    ptrdiff_t matrix_bytes(const CMatrix *matrix)
    void matrix_encode(const CMatrix *shape, const float *values, uint8_t *out)
    void matrix_from_codes(const CMatrix *shape, const uint8_t *codes, const float *scales, uint8_t *out)
    int level_of(int format, int code)
    float levels_per_deviation(int format)
    int padded(int cols)
    void rotate_row(const float *row, int cols, float *out)
    void matrix_retile(const CMatrix *shape, const uint8_t *values, const uint8_t *scales, uint8_t *out)
    void matrix_row(const CMatrix *matrix, int row, float scale, float *out)

    ctypedef struct Rows:
        float *data
        ptrdiff_t stride
        int count, width

    ctypedef struct Coded:
        uint8_t *data
        ptrdiff_t stride

    ctypedef struct Conversion:
        Rows source
        int coding
        Coded target

    ctypedef struct Activation:
        int gating
        float limit

    ctypedef struct CProduct "Product":
        CMatrix matrix, gate
        Coded input[CODINGS]
        const int32_t *in_rows
        const int32_t *out_rows
        const float *weights
        const float *bias
        const float *gate_bias
        const float *up_bias
        Activation activation
        float *out
        ptrdiff_t out_stride
        float scale
        int count, accumulate

    int coding_of(int format)
    ptrdiff_t coded_stride(int coding, int cols)
    CMatrix matrix_slice(CMatrix matrix, int first_row, int rows)
    void convert_rows(Pool *pool, const Conversion *conversions, int count)
    void run_products(Pool *pool, const CProduct *products, int count)
    void run_products_in_order(Pool *pool, const CProduct *products, int count)

    ctypedef struct Rotation:
        int heads, first, dims, pairs

    ctypedef struct Norm:
        const float *weight
        const float *bias
        int size, period
        float eps, offset

    enum:
        CURVE_IDENTITY
        CURVE_SIGMOID
        CURVE_SILU
        CURVE_TANH

    ctypedef struct Curve:
        int kind
        float inner, outer

    void normalise_rows(Pool *pool, Rows rows, Rows out, Norm norm)
    void curve_rows(Pool *pool, Rows rows, Curve curve)
    void gate_rows(Pool *pool, Rows rows, Rows gates, Curve curve)
    void add_rows(Pool *pool, Rows sums, Rows rows)

    ctypedef struct RopeTable:
        const float *frequencies
        float magnitude
        int offset

    void plain_frequencies(float theta, int count, float *out)
    void fill_angles(Pool *pool, Rows angles, const int32_t *positions, RopeTable table)
    void rotate_rows(Pool *pool, Rows rows, Rows angles, Rotation rotation)

    void copy_rows(Pool *pool, Rows source, Rows out, int heads, int source_first)
    void clamp_rows(Rows rows, float limit)
    void clear_rows(Pool *pool, Rows rows)
    void add_rows_to(Pool *pool, Rows sums, Rows rows, const int32_t *targets)

    ctypedef struct CPlane "Plane":
        ptrdiff_t offset
        int heads, width, transposed, half, ratio, window, ring

    ctypedef struct Tokens:
        const int32_t *positions
        void *pages
        int consecutive
        void *states
        void *windows

    ctypedef struct Chosen:
        int32_t *keys
        ptrdiff_t stride
        int count

    ctypedef struct KeySet:
        CPlane keys, values
        Chosen chosen

    ctypedef struct Attention:
        Tokens tokens
        Rows queries, out
        KeySet sets[2]
        int set_count, heads
        float scale
        const float *sinks
        uint8_t *scratch
        ptrdiff_t scratch_bytes

    ctypedef struct Indexing:
        Tokens tokens
        Rows queries, head_weights
        CPlane keys
        Rows scores
        Chosen chosen
        int expand

    ctypedef struct Pooling:
        Tokens tokens
        Rows source "in"
        Rows gates, out
        const float *bias
        ptrdiff_t state
        int ratio, overlap

    void store_rows(Pool *pool, Tokens tokens, Rows rows, CPlane plane)
    void run_attention(Pool *pool, const Attention *attention)
    void run_indexer(Pool *pool, const Indexing *indexing)
    void run_pooling(Pool *pool, const Pooling *pooling)

    enum:
        SOFTMAX
        SIGMOID
        ROOT_SOFTPLUS

    enum:
        MAX_TAPS
        MAX_DELTA_KEY
        STRIP
        MAX_STREAMS

    ctypedef struct Convolution:
        Tokens tokens
        ptrdiff_t state
        Rows rows
        const float *weights
        int taps, dilation

    ctypedef struct DeltaRule:
        Tokens tokens
        ptrdiff_t state
        Rows queries, keys, values, strengths, forget, out
        const float *log_rates
        const float *forget_bias
        int heads, key_size
        float bound
        int alternate

    void run_convolution(Pool *pool, const Convolution *convolution)
    void run_delta_rule(Pool *pool, const DeltaRule *rule)

    ctypedef struct Balancing:
        const float *base
        const float *scales
        int streams, rounds
        float eps

    void balance_rows(Pool *pool, Rows weights, Balancing balancing)
    void read_stream_rows(Pool *pool, Rows streams, Rows weights, Rows out)
    void write_stream_rows(Pool *pool, Rows streams, Rows x, Rows weights, Rows matrices)
    void match_stream_rows(Pool *pool, Rows a, Rows b, Rows out)

    ctypedef struct Routing:
        const float *bias
        int top_k, groups, top_groups, renormalise
        float scale
        int scoring
        const float *expert_scales
        int given

    void route_rows(Pool *pool, Rows logits, const Routing *routing, int32_t *experts, float *weights)

    ctypedef struct CSampler "Sampler":
        float temperature, top_p, min_p
        int top_k
        uint64_t seed, position

    void select_top(const float *scores, int count, int k, int32_t *chosen)
    void sort_best_first(const float *scores, int32_t *indices, int count, uint64_t *scratch)
    float log_sum_exp(const float *logits, int count, float *scratch)
    int sample_token(Pool *pool, const float *logits, int count, const CSampler *sampler, uint64_t *scratch)
