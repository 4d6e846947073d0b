"""Memory for weights and scratch."""

import mmap
from contextlib import suppress

HUGE_PAGE = 2 << 20
_MAP_NORESERVE = 0x4000


def allocate(size: int) -> mmap.mmap:
    """Zeroed and page-aligned. It costs nothing until it is touched and, unlike the heap's, all of it goes back."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    advise_huge_pages(memory, 0, len(memory), wanted=True)
    return memory


def advise_huge_pages(memory: mmap.mmap, start: int, size: int, *, wanted: bool) -> None:
    with suppress(OSError):  # a kernel built without them refuses the advice
        memory.madvise(mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE, start, size)
