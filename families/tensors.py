"""Which tensors a model has. Packing, planning and loading all work from these descriptions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Role = Literal[
    "vector",  # norms and biases: one row, always float32
    "exact",  # routers: never quantised, so kept in the source's float type
    "table",  # embedding and head: 8 bits at least
    "dense",  # follows --dense-bits
]


@dataclass(frozen=True)
class Source:
    """Rows of a checkpoint tensor, counted with all axes but the last flattened."""

    name: str
    shape: tuple[int, ...]  # what the whole tensor must have
    first_row: int = 0


@dataclass(frozen=True)
class TensorSpec:
    """A [rows, cols] matrix that stays in memory."""

    name: str
    role: Role
    rows: int
    cols: int
    source: Source
    # Makes the matrix from the whole source tensor. It only moves values and adds zeros, so it is exact.
    rearrange: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None


@dataclass(frozen=True)
class ExpertBank:
    """The routed experts of one layer. Each is gate [width, hidden], up [width, hidden], down [hidden, width]."""

    layer: int  # among all layers, dense ones too
    count: int
    top_k: int
    hidden: int
    width: int
    sources: Callable[[int], tuple[Source, Source, Source]]

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        return (self.width, self.hidden), (self.width, self.hidden), (self.hidden, self.width)
