"""Fixed, aligned slots of one size, on huge pages."""

import mmap
from bisect import insort
from typing import NamedTuple

import numpy as np

from colibrid.extensions.formats import round_up
from colibrid.extensions.memory import HUGE_PAGE, advise_huge_pages, allocate
from colibrid.memory.huge_pages import is_on_huge_pages
from colibrid.store.catalog import SECTOR

_REGION_BYTES = 1 << 30


def slot_bytes(size: int) -> int:
    return round_up(size, max(SECTOR, mmap.PAGESIZE))


class Slot(NamedTuple):
    number: int
    memory: memoryview


class Arena:
    """A slot that is put back stays in memory, which spares the next user its page faults, until `shed`.

    Shedding the last slot keeps every huge page whole. Shedding another leaves a hole, which splits one or two.
    """

    def __init__(self, size: int) -> None:
        self.size = slot_bytes(size)
        self.spare: list[Slot] = []
        self._per_region = max(1, _REGION_BYTES // self.size)
        self._regions: list[mmap.mmap] = []
        self._holes: list[int] = []  # in ascending order
        self._on_huge_pages: set[int] = set()  # as far as is known, since asking the kernel is slow
        self._end = 0  # the number after the last slot's

    @property
    def bytes_held(self) -> int:
        return (self._end - len(self._holes)) * self.size

    def take(self) -> Slot:
        """A slot that was not spare holds zeros."""
        if self.spare:
            return self.spare.pop()
        if self._holes:
            number = self._holes.pop(0)
            advise_huge_pages(*self._locate(number), self.size, wanted=True)
        else:
            number, self._end = self._end, self._end + 1
            if number == len(self._regions) * self._per_region:
                self._regions.append(allocate(round_up(self._per_region * self.size, HUGE_PAGE)))
        region, start = self._locate(number)
        return Slot(number, memoryview(region)[start : start + self.size])

    def put(self, slot: Slot) -> None:
        self.spare.append(slot)

    def vacate_huge_pages(self, slot: Slot) -> Slot:
        """Moves its bytes to the last spare slot, if only that one lacks huge pages. Returns where they are."""
        if not self.spare or self._has_huge_pages(self.spare[-1]) or not self._has_huge_pages(slot):
            return slot
        home, self.spare[-1] = self.spare[-1], slot
        np.copyto(np.asarray(home.memory), np.asarray(slot.memory))  # which lets go of the GIL
        return home

    def shed(self, slot: Slot) -> None:
        """Give its memory back to the system."""
        self._on_huge_pages -= {slot.number - 1, slot.number, slot.number + 1}
        if slot.number < self._end - 1:
            region, start = self._locate(slot.number)
            advise_huge_pages(region, start, self.size, wanted=False)  # or the kernel may fill the hole again
            region.madvise(mmap.MADV_DONTNEED, start, self.size)
            insort(self._holes, slot.number)
            return
        kept = self._drop_last()
        slot.memory[:kept] = bytes(kept)
        while self._holes and self._holes[-1] == self._end - 1:
            advise_huge_pages(*self._locate(self._holes.pop()), self.size, wanted=True)
            self._drop_last()

    def _has_huge_pages(self, slot: Slot) -> bool:
        if slot.number not in self._on_huge_pages and is_on_huge_pages(slot.memory):
            self._on_huge_pages.add(slot.number)
        return slot.number in self._on_huge_pages

    def _drop_last(self) -> int:
        """Returns how many of its bytes stay in memory, since they share a huge page with the slot before."""
        self._end -= 1
        region, start = self._locate(self._end)
        address = np.frombuffer(region, np.uint8).ctypes.data
        first, last = (round_up(address + at, HUGE_PAGE) - address if at else 0 for at in (start, start + self.size))
        if first < len(region):
            region.madvise(mmap.MADV_DONTNEED, first, last - first)
        return min(first - start, self.size)

    def _locate(self, number: int) -> tuple[mmap.mmap, int]:
        region, index = divmod(number, self._per_region)
        return self._regions[region], index * self.size
