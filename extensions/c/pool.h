/* What pool.c, which shares one job among threads, and queue.c, which orders the jobs, both know. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "colibrid.h"

/* Powers of two. A reading job is one that was queued with its `firsts`, and no more than about half are. */
enum { QUEUE_JOBS = 128, READING_JOBS = 64 };

typedef struct {
    _Alignas(64) Pool *pool;
    pthread_t handle;
    int index;
    unsigned ahead_job; /* the reading job that it is prefetching for */
    uintptr_t ahead_bytes;
} Worker;

typedef struct {
    int count, grain, singly;
} Split;

typedef struct {
    _Alignas(64) Task task;
    const void *data;
    Split split;
    int is_reading;
    void *copy; /* of the data, in memory that the entry keeps for its later jobs */
    size_t room;
} Entry;

struct Pool {
    _Alignas(64) Task task; /* these three are read only while holding a range, so never while they are replaced */
    const void *data;
    Split split;
    _Atomic uint64_t tickets;                 /* for the ranges after the homes: all ranges << 32 | the next */
    _Atomic uint64_t homes[MAX_THREADS / 64]; /* a bit for each that is unclaimed */
    _Alignas(64) _Atomic int unfinished;      /* ranges */
    /* Jobs. Whoever raises it from 0, or lowers it but not to 0, starts the one at the head. */
    _Alignas(64) _Atomic int pending, caller_asleep;
    unsigned head;
    _Alignas(64) _Atomic unsigned reading_posted, reading_started;
    _Atomic uintptr_t (*firsts)[MAX_THREADS][2]; /* of the latest reading jobs */
    _Alignas(64) _Atomic int epoch, sleepers, closing;
    int threads, cpus, started;
    _Alignas(64) unsigned posted; /* the rest of this line is the caller's, but for the marks of a recording */
    int queueing, left_out;
    Event *events;
    int capacity, noted, clock;
    Entry queue[QUEUE_JOBS];
    Worker workers[];
};

int64_t nanoseconds(int clock);
int count_ranges(Split split, int threads);
Range range_at(Split split, int threads, int index);
/* Runs the jobs at the head that are too small to share, and offers the next to the threads. */
void start_jobs(Pool *pool, int thread);
/* The caller works until so few jobs are pending. */
void work_until(Pool *pool, int pending);
