# Which experts are in memory, and which of those should leave first.

from libc.math cimport INFINITY


@cython.final
cdef class ExpertTable:
    """Which experts are in memory. `mask` is the same as a [banks, experts] array, for reading only."""

    cdef list entries  # (expert, slot) or None
    cdef uint8_t[:, ::1] present
    cdef int32_t[::1] absent  # in each bank
    cdef int experts, count
    cdef Cpu user  # None, or one whose queued jobs read experts
    cdef readonly object mask

    def __cinit__(self, int banks, int experts):
        require(banks > 0 and experts > 0, "a table of experts cannot be empty")
        self.entries, self.experts = [None] * banks * experts, experts
        self.absent = np.full(banks, experts, np.int32)
        self.present = present = np.zeros((banks, experts), np.uint8)
        self.mask = present.view(bool)
        self.mask.flags.writeable = False

    def __len__(self):
        return self.count

    def put(self, int bank, Expert expert not None, slot):
        require(self.get(bank, expert.index) is None, "the expert is in memory already")
        self.entries[bank * self.experts + expert.index] = expert, slot
        self.mark(bank, expert.index, True)

    def pop(self, int bank, int index):
        """Returns the slot that it was put with, once no job reads it."""
        require(self.get(bank, index) is not None, "the expert is not in memory")
        if self.user is not None:
            self.user.wait_for(c.pool_posted(self.user.pool))
        slot = self.entries[bank * self.experts + index][1]
        self.entries[bank * self.experts + index] = None
        self.mark(bank, index, False)
        return slot

    cpdef Expert get(self, int bank, int index):
        require(0 <= bank < self.present.shape[0] and 0 <= index < self.experts, "there is no such expert")
        entry = self.entries[bank * self.experts + index]
        return None if entry is None else (<tuple>entry)[0]

    cpdef list missing(self, int bank, indices):
        return [index for index in indices if self.get(bank, index) is None]

    cdef void mark(self, int bank, int index, bint present) noexcept:
        self.present[bank, index] = present
        self.count += 1 if present else -1
        self.absent[bank] -= 1 if present else -1


def coldest(
    const double[:, ::1] heat not None, const uint8_t[:, ::1] resident not None, const uint8_t[:, ::1] pinned not None,
    const uint8_t[:, ::1] held not None,
):
    """The (bank, index) of least heat that is resident, and neither pinned nor held; or None. Every miss asks this."""
    cdef int axis, bank, index, is_kept, best_bank = -1, best_index = 0
    cdef double score, least = INFINITY
    cdef double[2] barred = [0, INFINITY]  # a branch on these flags would often be mispredicted
    for axis in range(2):
        require(heat.shape[axis] == resident.shape[axis] == pinned.shape[axis] == held.shape[axis], "the shapes differ")
    for bank in range(heat.shape[0]):
        for index in range(heat.shape[1]):
            is_kept = pinned[bank, index] | held[bank, index]
            score = heat[bank, index] + barred[(is_kept | (resident[bank, index] == 0)) != 0]
            if score < least:
                best_bank, best_index, least = bank, index, score
    return None if best_bank < 0 else (best_bank, best_index)
