/* Posts jobs, waits for them, and records them. */
#include <stdlib.h>
#include <string.h>

#include "pool.h"

static void note(Pool *pool, Event event) {
    if (pool->noted < pool->capacity) pool->events[pool->noted] = event;
    pool->noted += pool->noted < INT32_MAX;
}

static int64_t note_now(Pool *pool, int kind, int units) {
    const int64_t now = nanoseconds(pool->clock);
    note(pool, (Event){kind, units, 0, now, now});
    return now;
}

static int is_rehearsing(const Pool *pool) { return pool->events && !pool->started; }

/* The last range runs first, so that none gains from the CPU's prefetching past the end of its neighbour. */
static int64_t rehearse(Pool *pool, const Entry *entry, int64_t now) {
    const int ranges = count_ranges(entry->split, pool->threads);
    const int64_t address = (intptr_t)entry->task - (intptr_t)pool_run;
    for (int index = ranges - 1; index >= 0; index--) {
        const Range range = range_at(entry->split, pool->threads, index);
        const int64_t began = now;
        entry->task(entry->data, range.begin, range.end, index % pool->threads);
        now = nanoseconds(pool->clock);
        const int kind = index ? LATER_RANGE : ranges > 1 ? FIRST_RANGE : UNSHARED;
        note(pool, (Event){kind, range.end - range.begin, address, began, now});
    }
    if (entry->is_reading) pool->reading_started++;
    return now;
}

/* A rehearsal runs jobs only here, so that the caller posts one after another, as it does beside real threads. */
static void wait_until(Pool *pool, int pending) {
    if (!is_rehearsing(pool)) {
        work_until(pool, pending);
        return;
    }
    for (int64_t now = note_now(pool, WAIT, pending); (int)(pool->posted - pool->head) > pending; pool->head++)
        now = rehearse(pool, &pool->queue[pool->head % QUEUE_JOBS], now);
}

static int is_full(Pool *pool) {
    return (is_rehearsing(pool) ? (int)(pool->posted - pool->head) : atomic_load(&pool->pending)) >= QUEUE_JOBS;
}

/* Returns whether there was the memory for it. */
static int copy_data(Entry *entry, Job job) {
    const size_t list_at = (job.size + 15) / 16 * 16, size = list_at + job.list_size;
    if (size > entry->room) {
        free(entry->copy);
        entry->room = (entry->copy = malloc(size)) ? size : 0;
        if (!entry->copy) return 0;
    }
    entry->data = memcpy(entry->copy, job.data, job.size);
    if (job.list_size) {
        const void *list;
        memcpy(&list, job.data, sizeof list);
        list = memcpy((char *)entry->copy + list_at, list, job.list_size);
        memcpy(entry->copy, &list, sizeof list);
    }
    return 1;
}

static void announce_reads(Pool *pool, const Stretch *firsts) {
    const unsigned number = atomic_load_explicit(&pool->reading_posted, memory_order_relaxed);
    for (int thread = 0; thread < pool->threads; thread++) {
        _Atomic uintptr_t *stretch = pool->firsts[number % READING_JOBS][thread];
        atomic_store_explicit(&stretch[0], firsts[thread].start, memory_order_relaxed);
        atomic_store_explicit(&stretch[1], firsts[thread].end, memory_order_relaxed);
    }
    atomic_store_explicit(&pool->reading_posted, number + 1, memory_order_release);
}

void pool_post(Pool *pool, Job job) {
    if (job.count <= 0) return;
    const Split split = {job.count, pool->threads == 1 ? job.count : job.grain < 1 ? 1 : job.grain, job.singly};
    if (!pool->queueing && !pool->events && split.count <= split.grain) {
        job.task(job.data, 0, job.count, 0);
        return;
    }
    if (pool->queueing && is_full(pool)) wait_until(pool, QUEUE_JOBS - 1);
    Entry *entry = &pool->queue[pool->posted++ % QUEUE_JOBS];
    entry->task = job.task, entry->data = job.data, entry->split = split;
    const int can_leave = pool->queueing && job.size && copy_data(entry, job);
    if ((entry->is_reading = job.firsts != NULL)) announce_reads(pool, job.firsts);
    if (is_rehearsing(pool)) note_now(pool, POST, 0);
    else if (!atomic_fetch_add(&pool->pending, 1)) start_jobs(pool, 0);
    if (!can_leave) pool_wait(pool, pool->posted);
}

void pool_run(Pool *pool, Task task, const void *data, int count, int grain) {
    pool_post(pool, (Job){task, data, 0, count, grain});
}

int pool_is_queueing(const Pool *pool) { return pool->queueing; }
unsigned pool_posted(const Pool *pool) { return pool->posted; }

void pool_wait(Pool *pool, unsigned posted) { wait_until(pool, pool->posted - posted); }

void pool_set_queueing(Pool *pool, int queueing) {
    if (pool->queueing && !queueing) pool_wait(pool, pool->posted);
    pool->queueing = queueing && pool->threads > 1;
}

typedef struct {
    Pool *pool;
    int label;
} Mark;

static void mark_task(const void *mark, int begin, int end, int thread) {
    note_now(((const Mark *)mark)->pool, MARK, ((const Mark *)mark)->label);
}

void pool_mark(Pool *pool, int label) {
    const Mark mark = {pool, label};
    if (is_rehearsing(pool)) note_now(pool, MARK, label);
    else if (pool->events) pool_post(pool, JOB(mark_task, mark, 1));
}

int pool_record(Pool *pool, Event *events, int capacity, int threads, int clock) {
    const int noted = pool->noted;
    pool->events = events, pool->capacity = capacity, pool->noted = 0, pool->clock = clock;
    if (!pool->started) pool->threads = events ? threads : 1;
    return noted;
}
