# The choice of instruction set, and the threads that run the kernels.

ISAS = ("avx512", "avxvnni", "avx512bw", "avx2", "neon", "portable")


def supported_isas():
    names = []
    while c.isa_supported(len(names)):
        names.append(c.isa_supported(len(names)).decode())
    return tuple(names)


def select_isa(limit=None):
    """Use the best instruction set that this CPU has and that is no better than `limit`, for the whole process."""
    if limit and limit not in ISAS:
        raise SettingError(f"COLIBRID_ISA must be one of {', '.join(ISAS)}, not {limit!r}")
    allowed = ISAS[ISAS.index(limit):] if limit else ISAS
    c.isa_select([name in allowed for name in supported_isas()].index(True))


def isa():
    return c.isa_name().decode()


def set_read_pattern(int bits, int lead, int strand_lead):
    """How products of a token or two read their weights, for the whole process. No result depends on it.

    The pattern for 4 bits serves every format that has to be unpacked.
    """
    require(bits == 8 or bits == 4, "there are patterns for 8 and 4 bits")
    require(lead > 0 and strand_lead >= 0, "a lead is positive")
    require(lead % 128 == 0 and strand_lead % 128 == 0, "a lead is a multiple of 128 bytes")
    c.isa_set_streaming(bits, lead, strand_lead)


select_isa(os.environ.get("COLIBRID_ISA"))


@cython.final
cdef class Cpu:
    """A pool of threads and its scratch. One thread at a time may run kernels on it."""

    cdef c.Pool *pool
    cdef uint8_t[::1] scratch
    cdef uint8_t[::1] events
    cdef bint queueing
    cdef readonly int threads

    def __cinit__(self, int threads):
        require(1 <= threads <= c.MAX_THREADS, "threads must be from 1 to 1024")
        self.threads = threads
        self.scratch = allocate(1)
        self.pool = c.pool_create(threads, len(os.sched_getaffinity(0)))
        if not self.pool:
            raise SettingError(f"the system refused to start {threads} threads; lower --threads")

    def __dealloc__(self):
        if self.pool:
            c.pool_destroy(self.pool)

    cdef uint8_t *borrow(self, Py_ssize_t size) except NULL:
        """Memory that is good until the next call."""
        if size > self.scratch.shape[0]:
            self.wait_for(c.pool_posted(self.pool))
            self.scratch = allocate(size)
        return &self.scratch[0]

    cdef void wait_for(self, unsigned posted) noexcept:
        with nogil:
            c.pool_wait(self.pool, posted)

    cdef bint set_queueing(self, bint queueing) noexcept:
        """See c/colibrid.h. Returns whether it was queueing before."""
        cdef bint before = self.queueing
        if queueing != before:
            self.queueing = queueing
            with nogil:
                c.pool_set_queueing(self.pool, queueing)
        return before

    def record(self, uint8_t[::1] events, int threads=1, int clock=CLOCK_MONOTONIC):
        """For benchmarks: `pool_record` in c/colibrid.h. None stops it. No kernel may be running."""
        require(1 <= threads <= c.MAX_THREADS, "threads must be from 1 to 1024")
        require(events is None or <uintptr_t>&events[0] % 8 == 0, "events must be aligned to 8 bytes")
        cdef int capacity = 0 if events is None else min(events.shape[0] // sizeof(c.Event), 2**30)
        cdef int noted = c.pool_record(self.pool, <c.Event *>&events[0] if capacity else NULL, capacity, threads, clock)
        self.events, self.threads = events, c.pool_threads(self.pool)
        return noted

    def int8_peak(self, int rounds=2000):
        """Operations per second, counting a multiply-add as two."""
        cdef double rate
        require(1 <= rounds <= 100_000, "rounds must be from 1 to 100,000")
        with nogil:
            rate = c.isa_peak(self.pool, rounds)
        return 2 * rate

    def read_bandwidth(self, const uint8_t[::1] memory not None, int streams=1, int lead=0):
        """Bytes per second, with each thread reading `streams` runs at once and prefetching `lead` bytes ahead."""
        cdef double rate
        require(1 <= streams <= 64 and lead >= 0, "there are 1 to 64 streams, and a lead is 0 or more")
        with nogil:
            rate = c.isa_bandwidth(self.pool, &memory[0], memory.shape[0], streams, lead)
        return rate
