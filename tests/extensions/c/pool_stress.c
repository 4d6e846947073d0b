/* Many short jobs on pools of several sizes. The data is not atomic, so ThreadSanitizer sees any missing order. */
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "colibrid.h"

enum { JOBS = 1500, MAX_UNITS = 97, THREADS = 8, LONGER_THAN_A_SPIN = 1000 };

typedef struct {
    int number, slow;
    int *units, *per_thread;
} Counting;

static void count_task(const void *argument, int begin, int end, int thread) {
    const Counting *job = argument;
    if (job->slow) usleep(thread ? 3 * LONGER_THAN_A_SPIN : LONGER_THAN_A_SPIN); /* the caller ends first, and sleeps */
    for (int unit = begin; unit < end; unit++) job->units[unit] += job->number;
    job->per_thread[thread] += end - begin;
}

static void stress(int threads, int cpus) {
    Pool *pool = pool_create(threads, cpus);
    for (int number = 1; number <= JOBS; number++) {
        int units[MAX_UNITS] = {0}, per_thread[THREADS] = {0}, count = number * 31 % MAX_UNITS, total = 0;
        if (number % 100 == 50) usleep(LONGER_THAN_A_SPIN); /* the workers go to sleep */
        pool_run(pool, count_task, &(Counting){number, number % 300 == 0, units, per_thread}, count, number % 5);
        for (int unit = 0; unit < MAX_UNITS; unit++) assert(units[unit] == (unit < count ? number : 0));
        for (int thread = 0; thread < threads; thread++) total += per_thread[thread];
        assert(total == count);
    }
    pool_destroy(pool);
}

typedef struct {
    const int *addend; /* it is copied with the job */
    int *from, *to, slow;
} Link;

/* Each unit reads what another unit of the job before it wrote. */
static void link_task(const void *argument, int begin, int end, int thread) {
    const Link *link = argument;
    if (link->slow && thread) usleep(LONGER_THAN_A_SPIN);
    for (int unit = begin; unit < end; unit++) link->to[unit] = link->from[(unit + 31) % MAX_UNITS] + *link->addend;
}

/* The caller runs ahead, past the queue's length, and reads a result whenever it has waited for it. */
static void stress_queue(int threads, int cpus) {
    static int rows[JOBS + 1][MAX_UNITS];
    Pool *pool = pool_create(threads, cpus);
    pool_set_queueing(pool, 1);
    for (int number = 1; number <= JOBS; number++) {
        const int addend = number * threads;
        const Link link = {&addend, rows[number - 1], rows[number], number % 150 == 0};
        const int grain = number % 3 ? number % 7 : MAX_UNITS;
        const Stretch firsts[MAX_THREADS] = {{0, 1 << 16}, {(uintptr_t)link.from, (uintptr_t)link.to}}; /* any address */
        pool_post(pool, JOB(link_task, link, MAX_UNITS, grain, sizeof addend, number % 2, number % 4 ? firsts : NULL));
        if (number % 200 && number < JOBS - 50) continue;
        pool_wait(pool, pool_posted(pool) - 3);
        assert(rows[number - 3][number % MAX_UNITS] == threads * (number - 3) * (number - 2) / 2);
    }
    pool_set_queueing(pool, 0);
    for (int unit = 0; unit < MAX_UNITS; unit++) assert(rows[JOBS][unit] == threads * JOBS * (JOBS + 1) / 2);
    pool_destroy(pool);
}

/* Each thread holds its unit until all have one, so this ends only if every sleeping worker was woken. */
static void meet_task(const void *arrived, int begin, int end, int thread) {
    volatile float row[MAX_COLS]; /* as the widest rotation needs */
    for (int col = MAX_COLS - 1; col >= 0; col -= 256) row[col] = 0;
    atomic_fetch_add((atomic_int *)arrived, 1 + (int)row[MAX_COLS - 1]);
    while (atomic_load((atomic_int *)arrived) < THREADS) usleep(100);
}

/* Ends only if no more sleeping workers are woken than there are CPUs for. */
static void keep_to(int cpus) {
    Pool *pool = pool_create(THREADS, cpus);
    for (int busy = 0; busy != cpus;) {
        int units[MAX_UNITS] = {0}, per_thread[THREADS] = {0};
        usleep(20 * LONGER_THAN_A_SPIN);
        pool_run(pool, count_task, &(Counting){1, 1, units, per_thread}, MAX_UNITS, 1);
        busy = 0;
        for (int thread = 0; thread < THREADS; thread++) busy += per_thread[thread] > 0;
    }
    pool_destroy(pool);
}

int main(void) {
    pthread_attr_t small; /* as with musl, or a low `ulimit -s` */
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 128 << 10);
    pthread_setattr_default_np(&small);
    Pool *pool = pool_create(THREADS, THREADS);
    usleep(20 * LONGER_THAN_A_SPIN);
    atomic_int arrived = 0;
    pool_run(pool, meet_task, (const void *)&arrived, THREADS, 1);
    pool_destroy(pool);

    for (int threads = 1; threads <= THREADS; threads *= 2) stress(threads, threads);
    stress(THREADS, 3);
    stress_queue(1, 1);
    stress_queue(2, 2);
    stress_queue(THREADS, 1);
    stress_queue(70, 3); /* more homes than one word has bits */
    keep_to(1);
    keep_to(3);
    for (int i = 0; i < 50; i++) pool_destroy(pool_create(4, 4)); /* closed while the workers start */
    puts("done");
}
