/* Shares matrix products, and the conversion of their inputs, among threads. */
#include "isa.h"

/* Sharing a conversion pays if it spares the first thread more values than this. */
enum { SHARED_CONVERSION = 3500 };
/* A job in which each thread reads so little is over before a second round of claims would pay. */
enum { ONE_ROUND_BYTES = 192 << 10 };

ptrdiff_t coded_stride(int coding, int cols) {
    int blocks = coding == ROTATED ? 1 : padded(cols) / 32;
    int value_size = coding == BYTE_BLOCKS ? 1 : 2;
    int size = coding == PLAIN ? 4 * cols : value_size * padded(cols) + blocks * (int)sizeof(Block);
    if (coding == RUNS || coding == SUPER_RUNS) size = blocks * sizeof(Run);
    return (ceil_div(size, 64) | 1) * 64; /* an odd number of lines, so that rows fall in different cache sets */
}

Matrix matrix_slice(Matrix matrix, int first_row, int rows) {
    matrix.data += first_row / TILE_ROWS * tile_bytes(&matrix);
    matrix.rows = rows;
    return matrix;
}

static void convert_task(const void *job, int begin, int end, int thread) {
    const Conversion *conversions = job;
    const int rows = conversions->source.count;
    for (int unit = begin; unit < end; unit++) {
        const Conversion *conversion = &conversions[unit / rows];
        const float *row = conversion->source.data + unit % rows * conversion->source.stride;
        uint8_t *out = conversion->target.data + unit % rows * conversion->target.stride;
        const int coding = conversion->coding, cols = conversion->source.width;
        if (coding == PLAIN) memcpy(out, row, cols * sizeof(float));
        else if (coding == ROTATED) isa->code_rotated(row, cols, out);
        else if (coding == BLOCKS) isa->code_blocks(row, cols, out);
        else if (coding == RUNS) isa->code_runs(row, cols, BLOCK_COLS, (Run *)out);
        else if (coding == SUPER_RUNS) isa->code_runs(row, cols, SUPER_COLS, (Run *)out);
        else isa->code_byte_blocks(row, cols, out);
    }
}

void convert_rows(Pool *pool, const Conversion *conversions, int count) {
    if (!count) return;
    Rows first = conversions->source;
    const int rows = count * first.count, share = ceil_div(rows, pool_threads(pool));
    const int is_shared = (int64_t)(rows - share) * first.width > SHARED_CONVERSION;
    const int grain = rows <= 64 ? share : SHARED_CONVERSION / first.width;
    pool_post(pool, (Job){convert_task, conversions, count * sizeof(Conversion), rows, is_shared ? grain : rows});
}

typedef struct {
    const Product *products;
    int count;
    int part_tokens; /* a unit is one tile by about so many tokens */
    int units, grain;
} Products;

static int tile_count(const Product *product) { return ceil_div(product->matrix.rows, TILE_ROWS); }

static int part_count(const Products *job, const Product *product) {
    return most((product->count + job->part_tokens / 2) / job->part_tokens, 1);
}

/* `work` is the bytes of the weights times their tokens. */
static int grain_for(const Pool *pool, int units, int64_t work) {
    const int threads = pool_threads(pool), is_even = units % threads == 0 || units > 4 * threads;
    return is_even && work <= (int64_t)ONE_ROUND_BYTES * threads ? most(ceil_div(units, threads), 1) : 1;
}

/* A range multiplies all of its parts of a tile at once, so small parts cost only at the end of a job. */
static Products cut_products(const Pool *pool, const Product *products, int count) {
    enum { UNITS_PER_THREAD = 16 };
    int64_t pairs = 0, work = 0;
    for (const Product *product = products; product < products + count; product++) {
        pairs += (int64_t)tile_count(product) * product->count;
        work += matrix_bytes(&product->matrix) * product->count * (product->gate.data ? 2 : 1);
    }
    const int64_t groups = pairs / (UNITS_PER_THREAD * GROUP_TOKENS * pool_threads(pool));
    Products job = {products, count, GROUP_TOKENS * (groups < 1 ? 1 : groups > 1024 ? 1024 : groups)};
    for (int i = 0; i < count; i++) job.units += tile_count(&products[i]) * part_count(&job, &products[i]);
    job.grain = grain_for(pool, job.units, work);
    return job;
}

/* Runs the tile that was queued before. The last of a range is followed by itself, which prefetches nothing new. */
static void queue_tile(Tile *queued, Tile next) {
    if (queued->product) isa->multiply(*queued, next);
    *queued = next;
}

/* RAM gives one long stream faster than two that take turns. */
static int gates_go_first(const Product *product) {
    return product->gate.data && product->count <= STREAMING_TOKENS && !product->accumulate;
}

static void products_task(const void *argument, int begin, int end, int thread) {
    const Products *job = argument;
    Tile queued = {0};
    for (const Product *product = job->products; end > 0; product++) {
        const int parts = part_count(job, product), units = tile_count(product) * parts;
        const int first = most(begin, 0), last = least(end, units), split = gates_go_first(product);
        for (int tile = first; split && tile < last; tile++)
            queue_tile(&queued, (Tile){product, tile, 0, product->count, GATE});
        for (int unit = first, next; unit < last; unit = next) {
            const int tile = unit / parts;
            next = least((tile + 1) * parts, last);
            const int start = unit % parts * job->part_tokens;
            const int stop = next % parts ? next % parts * job->part_tokens : product->count;
            queue_tile(&queued, (Tile){product, tile, start, stop, split ? AFTER_GATE : WHOLE});
        }
        begin -= units;
        end -= units;
    }
    queue_tile(&queued, queued);
}

enum { FLOAT_ROWS = 4 };

/* A router has only a few tiles. Its rows are floats that lie one after another, so threads can share a tile. */
static int shares_tiles(const Pool *pool, const Product *product) {
    const int is_plain = is_float(product->matrix.format) && !product->gate.data;
    return is_plain && product->count <= GROUP_TOKENS && tile_count(product) < 2 * pool_threads(pool);
}

static int float_grain(const Pool *pool, const Product *product) {
    const int units = ceil_div(product->matrix.rows, FLOAT_ROWS), fewest = 8192 / FLOAT_ROWS / product->matrix.cols;
    return most(grain_for(pool, units, matrix_bytes(&product->matrix) * product->count), fewest);
}

static void float_rows_task(const void *job, int begin, int end, int thread) {
    Product part = *(const Product *)job;
    const int first = begin * FLOAT_ROWS;
    part.matrix.data += first * (tile_bytes(&part.matrix) / TILE_ROWS);
    part.matrix.rows = least(end * FLOAT_ROWS, part.matrix.rows) - first;
    part.out += first;
    if (part.bias) part.bias += first;
    for (Tile tile = {&part, 0, 0, part.count}; tile.index < tile_count(&part); tile.index++) isa->multiply(tile, tile);
}

static void post_float_rows(Pool *pool, const Product *product) {
    const int rows = product->matrix.rows, units = ceil_div(rows, FLOAT_ROWS), grain = float_grain(pool, product);
    const int size = FLOAT_ROWS * most(pool_home_size(pool, units), grain);
    const uintptr_t data = (uintptr_t)product->matrix.data, bytes = tile_bytes(&product->matrix) / TILE_ROWS;
    Stretch firsts[pool_threads(pool)];
    for (int i = 0; i < pool_threads(pool); i++)
        firsts[i] = (Stretch){data + i * size * bytes, data + least((i + 1) * size, rows) * bytes};
    pool_post(pool, JOB(float_rows_task, *product, units, grain, .firsts = pool_is_queueing(pool) ? firsts : NULL));
}

static void find_first_weights(const Pool *pool, const Products *job, Stretch *out) {
    const int size = most(pool_home_size(pool, job->units), job->grain);
    int thread = 0, passed = 0;
    for (const Product *product = job->products; product < job->products + job->count; product++) {
        const Matrix *matrix = product->gate.data ? &product->gate : &product->matrix;
        const int parts = part_count(job, product), own = tile_count(product) * parts;
        const uintptr_t data = (uintptr_t)matrix->data, bytes = tile_bytes(matrix);
        for (int unit; thread < pool_threads(pool) && (unit = thread * size - passed) < own; thread++) {
            const int end = ceil_div(least(unit + size, own), parts);
            out[thread] = (Stretch){data + unit / parts * bytes, data + end * bytes};
        }
        passed += own;
    }
    for (; thread < pool_threads(pool); thread++) out[thread] = (Stretch){0};
}

void run_products(Pool *pool, const Product *products, int count) {
    if (count == 1 && shares_tiles(pool, products)) {
        post_float_rows(pool, products);
        return;
    }
    const Products job = cut_products(pool, products, count);
    Stretch memory[pool_threads(pool)], *firsts = pool_is_queueing(pool) ? memory : NULL;
    if (firsts) find_first_weights(pool, &job, firsts);
    pool_post(pool, JOB(products_task, job, job.units, job.grain, count * sizeof(Product), .firsts = firsts));
}

/* A unit is one tile of every product, for one band of the output's rows. */
typedef struct {
    const Product *products;
    int count, bands;
    Range rows;
} OrderedJob;

static int out_row(const Product *product, int token) { return product->out_rows ? product->out_rows[token] : token; }

/* The first of the product's tokens that lies in this band or a later one. */
static int first_in_band(const OrderedJob *job, const Product *product, int band) {
    if (!band || band == job->bands) return band ? product->count : 0;
    const int row = job->rows.begin + (int64_t)(job->rows.end - job->rows.begin) * band / job->bands;
    int token = 0;
    while (token < product->count && out_row(product, token) < row) token++;
    return token;
}

static void in_order_task(const void *argument, int begin, int end, int thread) {
    const OrderedJob *job = argument;
    const int bands = job->bands;
    Tile queued = {0};
    for (const Product *product = job->products; product < job->products + job->count; product++) {
        for (int tile = begin / bands; tile * bands < end; tile++) {
            const int first = first_in_band(job, product, most(begin - tile * bands, 0));
            const int stop = first_in_band(job, product, least(end - tile * bands, bands));
            if (first < stop) queue_tile(&queued, (Tile){product, tile, first, stop});
        }
    }
    queue_tile(&queued, queued);
}

void run_products_in_order(Pool *pool, const Product *products, int count) {
    if (!count) return;
    const int tiles = tile_count(products), threads = pool_threads(pool);
    OrderedJob job = {products, count, .rows = {INT32_MAX, 0}};
    int tokens = 0;
    for (const Product *product = products; product < products + count; product++) {
        job.rows.begin = least(job.rows.begin, out_row(product, 0));
        job.rows.end = most(job.rows.end, out_row(product, product->count - 1) + 1);
        tokens += product->count;
    }
    job.bands = most(least(ceil_div(16 * threads, tiles), tokens / count / GROUP_TOKENS), 1);
    /* Each range breaks off every product's stream of weights, which costs most when RAM is the limit. Two threads
     * do best with half each. More may well have unequal cores. */
    const int grain = tokens > count ? 1 : tiles / (threads == 2 ? 2 : 4 * threads);
    pool_post(pool, JOB(in_order_task, job, tiles * job.bands, grain, count * sizeof(Product)));
}
