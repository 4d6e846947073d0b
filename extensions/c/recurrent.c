/* Layers with a state. Threads share out its channels or heads, and each takes the rows in order. */
#include "isa.h"

/* A block's taps and history fit in L1. */
enum { CHANNEL_UNIT = 128, CHANNEL_BLOCK = 512, ROWS_AHEAD = 4 };

/* A range of a prompt has a few lines of each row, too few for the CPU to foresee. */
static void prefetch_channels(Rows rows, int row, int begin, int end) {
    if (row >= rows.count) return;
    for (int i = begin; i < end; i += 64 / sizeof(float)) __builtin_prefetch(rows.data + row * rows.stride + i, 1);
}

static void convolve_task(const void *argument, int begin, int end, int thread) {
    const Convolution *job = argument;
    const int stop = least(end * CHANNEL_UNIT, job->rows.width);
    for (int first = begin * CHANNEL_UNIT; first < stop; first += CHANNEL_BLOCK) {
        const int last = least(first + CHANNEL_BLOCK, stop);
        for (int row = 0; row < job->rows.count; row++) {
            prefetch_channels(job->rows, row + ROWS_AHEAD, first, last);
            isa->convolve_row(job, row, first, last);
        }
    }
}

void run_convolution(Pool *pool, const Convolution *job) {
    pool_post(pool, JOB(convolve_task, *job, ceil_div(job->rows.width, CHANNEL_UNIT), 4 / job->rows.count));
}

/* The columns of a head's state are independent, but each part of a head prepares its tokens anew. */
typedef struct {
    DeltaRule rule;
    int strips, parts; /* of a head */
} DeltaJob;

static void delta_task(const void *argument, int begin, int end, int thread) {
    const DeltaJob *job = argument;
    for (int head = begin / job->parts; head * job->parts < end; head++) {
        const int first = most(begin - head * job->parts, 0), last = least(end - head * job->parts, job->parts);
        isa->delta_head(&job->rule, head, first * job->strips / job->parts * STRIP,
                        last * job->strips / job->parts * STRIP);
    }
}

void run_delta_rule(Pool *pool, const DeltaRule *rule) {
    const int strips = rule->values.width / rule->heads / STRIP;
    const DeltaJob job = {*rule, strips, least(ceil_div(4 * pool_threads(pool), rule->heads), strips)};
    pool_post(pool, JOB(delta_task, job, rule->heads * job.parts));
}
