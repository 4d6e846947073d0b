"""Which experts a workload will read from disk."""

import numpy as np
from numpy.typing import NDArray

# A cache follows bursts of use, so its edge is soft: an expert this many times as popular as the one
# at the edge is e times as likely to be resident.
EDGE_WIDTH = 0.3


def expected_reads(counts: NDArray[np.int64], cap: float) -> NDArray[np.float64]:
    """Each expert's selections, times the chance that it is not in memory. The most used ones are rarely read."""
    used = counts > 0
    slots = cap * len(counts)
    if used.sum() <= slots:
        return used.astype(np.float64)  # each is read once, after a start
    popularity = np.log(np.maximum(counts, 1e-9))

    def absent(edge: float) -> NDArray[np.float64]:
        return np.asarray(1 / (1 + np.exp((popularity - edge) / EDGE_WIDTH)))

    low, high = -10.0, float(popularity.max()) + 10
    for _ in range(40):
        edge = (low + high) / 2
        low, high = (edge, high) if (1 - absent(edge)).sum() > slots else (low, edge)
    return counts * absent(high)
