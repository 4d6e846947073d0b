/* A pool whose threads claim the ranges of a job.
 *
 * The ranges come in rounds of one for each thread, and each round takes half of what is left. Long ones stream well,
 * and short ones end together, even if some cores have half the speed of others. In the first round each thread has a
 * range of its own, its home, so it can prefetch for it.
 *
 * A job ends when its ranges are done, not when every thread has reported, so a thread that the
 * scheduler has set aside delays nobody unless it holds a range.
 */
#define _GNU_SOURCE
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "pool.h"

/* Long enough to span the Python between two kernels, and short beside a disk read. */
enum { SPIN_NANOSECONDS = 150000, PAUSES_PER_YIELD = 64 };
enum { READ_AHEAD_STEP = 4096, READ_AHEAD_BYTES = 1 << 20 };

/* A kernel may keep a row of MAX_COLS floats on the stack. The default size follows `ulimit -s`, and the C library. */
enum { STACK_BYTES = 2 << 20 }; /* thread-local storage comes out of it too */

static void futex_wait(_Atomic int *word, int value) { syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL); }
static void futex_wake(_Atomic int *word, int count) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, count); }

int64_t nanoseconds(int clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int round_size(Split split, int left, int threads) {
    const int share = ceil_div(left, 2 * threads);
    return split.singly || share < split.grain ? split.grain : share;
}

int count_ranges(Split split, int threads) {
    int ranges = 0, left = split.count;
    for (int size; (size = round_size(split, left, threads)) > split.grain; left -= threads * size) ranges += threads;
    return ranges + ceil_div(left, split.grain);
}

Range range_at(Split split, int threads, int index) {
    int begin = 0, size;
    for (; (size = round_size(split, split.count - begin, threads)) > split.grain && index >= threads; index -= threads)
        begin += threads * size;
    begin += index * size;
    return (Range){begin, begin + size < split.count ? begin + size : split.count};
}

int pool_home_size(const Pool *pool, int count) { return round_size((Split){count, 1}, count, pool->threads); }

static int is_left(uint64_t tickets) { return (uint32_t)tickets < tickets >> 32; }

static int has_work(Pool *pool) {
    for (int word = 0; word * 64 < pool->threads; word++)
        if (atomic_load(&pool->homes[word])) return 1;
    return is_left(atomic_load(&pool->tickets));
}

static int claim_home(Pool *pool, int home) {
    _Atomic uint64_t *word = &pool->homes[home / 64];
    const uint64_t bit = UINT64_C(1) << home % 64;
    return atomic_load(word) & bit && atomic_fetch_and(word, ~bit) & bit;
}

/* A range's index, or -1. A home that is still there belongs to a thread that is late, and is too long to wait. */
static int claim(Pool *pool, int thread) {
    if (claim_home(pool, thread)) return thread;
    for (int word = 0; word * 64 < pool->threads; word++)
        for (uint64_t homes; (homes = atomic_load(&pool->homes[word]));)
            if (claim_home(pool, word * 64 + __builtin_ctzll(homes))) return word * 64 + __builtin_ctzll(homes);
    if (!is_left(atomic_load(&pool->tickets))) return -1;
    const uint64_t tickets = atomic_fetch_add(&pool->tickets, 1);
    return is_left(tickets) ? (int)(uint32_t)tickets : -1;
}

/* Decoding is bound by RAM, which would stand idle during small kernels and barriers. */
static void read_ahead(Worker *worker) {
    Pool *pool = worker->pool;
    const unsigned next = atomic_load_explicit(&pool->reading_started, memory_order_relaxed);
    if (next == atomic_load_explicit(&pool->reading_posted, memory_order_acquire)) return;
    if (next != worker->ahead_job) worker->ahead_job = next, worker->ahead_bytes = 0;
    _Atomic uintptr_t *stretch = pool->firsts[next % READING_JOBS][worker->index];
    const uintptr_t at = atomic_load_explicit(&stretch[0], memory_order_relaxed) + worker->ahead_bytes;
    if (at >= atomic_load_explicit(&stretch[1], memory_order_relaxed) || worker->ahead_bytes >= READ_AHEAD_BYTES)
        return;
    for (int i = 0; i < READ_AHEAD_STEP; i += 64) __builtin_prefetch((const void *)(at + i), 0, 2);
    worker->ahead_bytes += READ_AHEAD_STEP;
}

static int wait_for_work(Worker *worker) {
    if (has_work(worker->pool)) return 1;
    read_ahead(worker);
    return 0;
}

/* A thread with no CPU of its own would only take turns with one that is working, so it sleeps. */
static int free_cpus(Pool *pool) { return pool->cpus - (pool->threads - atomic_load(&pool->sleepers)); }

/* Yielding lets drive readers, or the holder of the last range, have this core. */
static int spin_until(int (*ready)(Worker *), Worker *worker) {
    for (int64_t deadline = 0;; sched_yield()) {
        for (int i = 0; i < PAUSES_PER_YIELD; i++) {
            if (ready(worker)) return 1;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            __asm__ volatile("isb");
#endif
        }
        if (!deadline) deadline = nanoseconds(CLOCK_MONOTONIC) + SPIN_NANOSECONDS;
        else if (nanoseconds(CLOCK_MONOTONIC) > deadline) return 0;
    }
}

static void wake_workers(Pool *pool, int count) {
    atomic_fetch_add(&pool->epoch, 1);
    futex_wake(&pool->epoch, count);
}

static void offer(Pool *pool, const Entry *entry) {
    const int ranges = count_ranges(entry->split, pool->threads);
    const int homes = ranges < pool->threads ? ranges : pool->threads;
    atomic_store_explicit(&pool->unfinished, ranges, memory_order_relaxed);
    pool->task = entry->task, pool->data = entry->data, pool->split = entry->split;
    /* Nothing is written after the last range is on offer, as the next job may be by then. */
    if (ranges > homes) atomic_store_explicit(&pool->tickets, (uint64_t)ranges << 32 | homes, memory_order_release);
    for (int first = 0; first < homes; first += 64)
        atomic_store(&pool->homes[first / 64], homes - first < 64 ? (UINT64_C(1) << (homes - first)) - 1 : UINT64_MAX);
    const int room = free_cpus(pool);
    if (room > 0) wake_workers(pool, ranges - 1 < room ? ranges - 1 : room);
}

/* Ends the job at the head, and says whether another waits. */
static int retire(Pool *pool) {
    pool->head++;
    const int more = atomic_fetch_sub(&pool->pending, 1) > 1;
    if (atomic_load(&pool->caller_asleep)) futex_wake(&pool->pending, 1);
    return more;
}

void start_jobs(Pool *pool, int thread) {
    do {
        const Entry *entry = &pool->queue[pool->head % QUEUE_JOBS];
        if (entry->is_reading) atomic_fetch_add_explicit(&pool->reading_started, 1, memory_order_relaxed);
        if (entry->split.count > entry->split.grain) {
            offer(pool, entry);
            return;
        }
        entry->task(entry->data, 0, entry->split.count, thread);
    } while (retire(pool));
}

static void work(Pool *pool, int thread) {
    int done = 0;
    for (int index; (index = claim(pool, thread)) >= 0; done++) {
        const Range range = range_at(pool->split, pool->threads, index);
        pool->task(pool->data, range.begin, range.end, thread);
    }
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done && retire(pool)) start_jobs(pool, thread);
}

static int needs_caller(Worker *caller) {
    return atomic_load(&caller->pool->pending) <= caller->pool->left_out || wait_for_work(caller);
}

void work_until(Pool *pool, int pending) {
    pool->left_out = pending;
    for (int now; (now = atomic_load(&pool->pending)) > pending;) {
        if (spin_until(needs_caller, &pool->workers[0])) {
            if (atomic_load(&pool->pending) > pending) work(pool, 0);
        } else {
            atomic_store(&pool->caller_asleep, 1);
            futex_wait(&pool->pending, now);
            atomic_store(&pool->caller_asleep, 0);
        }
    }
}

static void *run_worker(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    pthread_setname_np(pthread_self(), "kernels");
    while (!atomic_load(&pool->closing)) {
        if (free_cpus(pool) < 0 ? has_work(pool) : spin_until(wait_for_work, worker)) {
            work(pool, worker->index);
            continue;
        }
        int epoch = atomic_load(&pool->epoch);
        atomic_fetch_add(&pool->sleepers, 1);
        if (!has_work(pool) && !atomic_load(&pool->closing)) futex_wait(&pool->epoch, epoch);
        atomic_fetch_sub(&pool->sleepers, 1);
    }
    return NULL;
}

Pool *pool_create(int threads, int cpus) {
    size_t size = (sizeof(Pool) + threads * sizeof(Worker) + 63) / 64 * 64;
    Pool *pool = aligned_alloc(64, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    if (!(pool->firsts = calloc(READING_JOBS, sizeof *pool->firsts))) {
        free(pool);
        return NULL;
    }
    pool->threads = threads;
    pool->workers[0].pool = pool; /* the caller */
    pool->cpus = cpus < threads ? cpus : threads;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t all, before; /* workers inherit the mask, so signals reach the interpreter's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; pool->started < threads - 1; pool->started++) {
        Worker *worker = &pool->workers[pool->started + 1];
        worker->pool = pool;
        worker->index = pool->started + 1;
        if (pthread_create(&worker->handle, &attributes, run_worker, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (pool->started == threads - 1) return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(Pool *pool) {
    atomic_store(&pool->closing, 1);
    wake_workers(pool, pool->threads);
    for (int i = 1; i <= pool->started; i++) pthread_join(pool->workers[i].handle, NULL);
    for (int i = 0; i < QUEUE_JOBS; i++) free(pool->queue[i].copy);
    free(pool->firsts);
    free(pool);
}

int pool_threads(const Pool *pool) { return pool->threads; }
