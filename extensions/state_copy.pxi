# Copies of a sequence's fixed state, as jobs of the pool.

from posix.mman cimport madvise

cdef enum:
    COPY_UNIT = 1 << 14
    POPULATE_UNIT = 1 << 21  # a huge page
    POPULATE_FOR_WRITING = 23  # Linux 5.14. An older kernel refuses it, and the copy then meets the faults


ctypedef struct CopyJob:
    const uint8_t *source
    uint8_t *target
    Py_ssize_t size


cdef void copy_task(const void *argument, int begin, int end, int thread) noexcept nogil:
    cdef const CopyJob *job = <const CopyJob *>argument
    cdef Py_ssize_t first = <Py_ssize_t>begin * COPY_UNIT, last = min(<Py_ssize_t>end * COPY_UNIT, job.size)
    memcpy(job.target + first, job.source + first, last - first)


cdef void populate_task(const void *argument, int begin, int end, int thread) noexcept nogil:
    cdef const CopyJob *job = <const CopyJob *>argument
    cdef Py_ssize_t first = <Py_ssize_t>begin * POPULATE_UNIT, last = min(<Py_ssize_t>end * POPULATE_UNIT, job.size)
    madvise(job.target + first, last - first, POPULATE_FOR_WRITING)


@cython.final
cdef class StateCopy:
    """A copy of a sequence's state that is made a layer at a time. `regions` has each layer's ranges of bytes."""

    cdef const uint8_t[::1] source
    cdef uint8_t[::1] target
    cdef dict regions

    def __cinit__(self, const uint8_t[::1] source not None, uint8_t[::1] target not None, dict regions not None):
        require(source.shape[0] == target.shape[0], "the states differ in size")
        self.source, self.target, self.regions = source, target, regions

    cdef int run(self, Cpu cpu, int layer) except -1:
        """Neighbouring regions make one job."""
        cdef Py_ssize_t start, end, first = 0, last = 0
        for start, end in self.regions.get(layer, ()):
            require(0 <= start < end <= self.source.shape[0], "a region lies outside the state")
            if start != last:
                self.post(cpu, first, last)
                first = start
            last = end
        self.post(cpu, first, last)

    cdef void post(self, Cpu cpu, Py_ssize_t start, Py_ssize_t end) noexcept:
        cdef CopyJob job = CopyJob(&self.source[start], &self.target[start], end - start)
        cdef int units = (job.size + COPY_UNIT - 1) // COPY_UNIT
        with nogil:
            c.pool_post(cpu.pool, c.Job(copy_task, &job, sizeof(job), units, 2, 0, 0, NULL))

    cdef void populate(self, Cpu cpu) noexcept:
        """A layer's part of a new target is about one huge page, and all threads would wait while one zeroed it."""
        cdef CopyJob job = CopyJob(NULL, &self.target[0], self.target.shape[0])
        cdef int units = (job.size + POPULATE_UNIT - 1) // POPULATE_UNIT
        with nogil:
            c.pool_post(cpu.pool, c.Job(populate_task, &job, sizeof(job), units, 1, 0, 0, NULL))
