/* A pool whose threads claim ranges of a job from one atomic word.
 *
 * A job ends when its ranges are done, not when every thread has reported, so a thread that the
 * scheduler has set aside delays nobody unless it holds a range.
 */
#define _GNU_SOURCE
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "colibrid.h"

/* Long enough to span the Python between two kernels, and short beside a disk read. */
enum { SPIN_NANOSECONDS = 150000, PAUSES_PER_YIELD = 64 };
enum { READ_AHEAD_STEP = 4096, READ_AHEAD_BYTES = 4 << 20 };

/* A kernel may keep a row of MAX_COLS floats on the stack. The default size follows `ulimit -s`, and the C library. */
enum { STACK_BYTES = 2 << 20 }; /* thread-local storage comes out of it too */

typedef struct {
    Pool *pool;
    pthread_t handle;
    int index;
} Worker;

struct Pool {
    _Alignas(64) _Atomic uint64_t unclaimed; /* count << 32 | next */
    Task task; /* read only while holding a range, so never while it is replaced */
    const void *job;
    _Atomic int grain;
    _Alignas(64) _Atomic int unfinished;
    _Atomic int caller_asleep;
    _Alignas(64) _Atomic uintptr_t ahead, ahead_end;
    _Alignas(64) _Atomic int epoch, sleepers, closing;
    int threads, cpus, started;
    Worker workers[];
};

static void futex_wait(_Atomic int *word, int value) { syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL); }
static void futex_wake(_Atomic int *word, int count) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, count); }

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int has_work(Pool *pool) {
    uint64_t state = atomic_load(&pool->unclaimed);
    return (uint32_t)state < state >> 32;
}

/* Decoding is bound by RAM, which would stand idle while one thread runs Python or a small kernel. */
static void read_ahead(Pool *pool) {
    const uintptr_t end = atomic_load_explicit(&pool->ahead_end, memory_order_relaxed);
    if (atomic_load_explicit(&pool->ahead, memory_order_relaxed) < end) {
        uintptr_t start = atomic_fetch_add_explicit(&pool->ahead, READ_AHEAD_STEP, memory_order_relaxed);
        for (int i = 0; i < READ_AHEAD_STEP; i += 64) __builtin_prefetch((const void *)(start + i), 0, 2);
    }
}

static int wait_for_work(Pool *pool) {
    if (has_work(pool)) return 1;
    read_ahead(pool);
    return 0;
}

void pool_read_ahead(Pool *pool, const void *memory) {
    atomic_store_explicit(&pool->ahead, (uintptr_t)memory, memory_order_relaxed);
    atomic_store_explicit(&pool->ahead_end, (uintptr_t)memory + READ_AHEAD_BYTES, memory_order_relaxed);
}

/* A thread with no CPU of its own would only take turns with one that is working, so it sleeps. */
static int free_cpus(Pool *pool) { return pool->cpus - (pool->threads - atomic_load(&pool->sleepers)); }

static int is_finished(Pool *pool) { return !atomic_load(&pool->unfinished); }

/* Yielding lets drive readers, or the holder of the last range, have this core. */
static int spin_until(int (*ready)(Pool *), Pool *pool) {
    for (int64_t deadline = 0;; sched_yield()) {
        for (int i = 0; i < PAUSES_PER_YIELD; i++) {
            if (ready(pool)) return 1;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            __asm__ volatile("isb");
#endif
        }
        if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
        else if (nanoseconds() > deadline) return 0;
    }
}

/* Ranges shrink as the job runs out: long ones stream well, and short ones end together. */
static void work(Pool *pool, int thread) {
    uint64_t state = atomic_load(&pool->unclaimed);
    while ((uint32_t)state < state >> 32) {
        int begin = (uint32_t)state, left = (state >> 32) - begin, size = left / (2 * pool->threads);
        int grain = atomic_load_explicit(&pool->grain, memory_order_relaxed);
        if (size < grain) size = grain < left ? grain : left;
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &state, state + size)) continue;
        pool->task(pool->job, begin, begin + size, thread);
        if (atomic_fetch_sub(&pool->unfinished, size) == size && atomic_load(&pool->caller_asleep))
            futex_wake(&pool->unfinished, 1);
        state = atomic_load(&pool->unclaimed);
    }
}

static void *run_worker(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    pthread_setname_np(pthread_self(), "kernels");
    while (!atomic_load(&pool->closing)) {
        if (free_cpus(pool) < 0 ? has_work(pool) : spin_until(wait_for_work, pool)) {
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

static void wake_workers(Pool *pool, int count) {
    atomic_fetch_add(&pool->epoch, 1);
    futex_wake(&pool->epoch, count);
}

void pool_run(Pool *pool, Task task, const void *job, int count, int grain) {
    if (grain < 1) grain = 1;
    if (count <= grain || pool->threads == 1) {
        if (count > 0) task(job, 0, count, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    atomic_store_explicit(&pool->grain, grain, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    atomic_store(&pool->unclaimed, (uint64_t)count << 32);
    const int room = free_cpus(pool), helpers = (count - 1) / grain;
    if (room > 0) wake_workers(pool, helpers < room ? helpers : room);
    work(pool, 0);
    if (spin_until(is_finished, pool)) return;
    atomic_store(&pool->caller_asleep, 1);
    for (int left; (left = atomic_load(&pool->unfinished));) futex_wait(&pool->unfinished, left);
    atomic_store(&pool->caller_asleep, 0);
}

Pool *pool_create(int threads, int cpus) {
    size_t size = (sizeof(Pool) + threads * sizeof(Worker) + 63) / 64 * 64;
    Pool *pool = aligned_alloc(64, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pool->threads = threads;
    pool->cpus = cpus < threads ? cpus : threads;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t all, before; /* workers inherit the mask, so signals reach the interpreter's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; pool->started < threads - 1; pool->started++) {
        Worker *worker = &pool->workers[pool->started];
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
    for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i].handle, NULL);
    free(pool);
}

int pool_threads(const Pool *pool) { return pool->threads; }
