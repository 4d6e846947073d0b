"""Every expert of a model in one picture: where it is, how much it is used, and whether it was just routed to."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from rich.console import Console, ConsoleOptions, RenderResult
from rich.style import Style
from rich.text import Text

from colibrid.engine.status import ON_DISK, ExpertMap

# xterm's 256 colours, from least to most used.
DISK_SHADES = (234, 17, 18, 19, 27, 33)
RAM_SHADES = (58, 94, 130, 166, 208, 220)
JUST_ROUTED = 231
PLAIN_SHADES = "·░▒▓▓█"  # for a terminal without colour
MAX_CELL_WIDTH = 3
LABEL_WIDTH = 4


def pooled(values: NDArray[np.float64], rows: int, columns: int) -> NDArray[np.float64]:
    """The mean of each block of `rows` by `columns`. Blocks at the far edges may be smaller."""
    for axis, step in enumerate((rows, columns)):
        starts = np.arange(0, values.shape[axis], step)
        sizes = np.diff(starts, append=values.shape[axis])
        values = np.add.reduceat(values, starts, axis=axis) / np.expand_dims(sizes, 1 - axis)
    return values


@dataclass(frozen=True)
class HeatMap:
    """Fills the space that it is given: a character shows two layers, and cells merge when that is too little."""

    experts: ExpertMap
    recent: NDArray[np.int64]  # selections since the last frame

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        layers, experts = self.experts.usage.shape
        lines, width = (options.height or options.size.height) - 1, options.max_width - LABEL_WIDTH
        if lines < 1 or width < 1:
            return
        coloured = console.color_system in ("256", "truecolor") and not console.no_color
        rows_per_line = 2 if coloured else 1
        block = math.ceil(layers / (lines * rows_per_line)), math.ceil(experts / width)
        shade = _shades(pooled(self.experts.usage.astype(np.float64), *block))
        cell_width = min(MAX_CELL_WIDTH, width // shade.shape[1])
        resident = pooled((self.experts.tiers != ON_DISK).astype(np.float64), *block) >= 0.5
        colours = np.where(resident, np.take(RAM_SHADES, shade), np.take(DISK_SHADES, shade))
        # Over a whole frame a fast model routes to nearly every expert, so only each layer's busiest light up.
        recent = pooled(self.recent.astype(np.float64), *block)
        colours[(recent > 0) & (recent == recent.max(axis=1, keepdims=True))] = JUST_ROUTED

        yield _legend(coloured, block)
        for row in range(0, len(shade), rows_per_line):
            line = Text(no_wrap=True).append(f"{row * block[0]:>{LABEL_WIDTH - 1}} ", "dim")
            for column in range(shade.shape[1]):
                if coloured:
                    line.append("▀" * cell_width, _stacked(*colours[row : row + 2, column]))
                else:
                    line.append(PLAIN_SHADES[shade[row, column]] * cell_width)
            yield line


def _shades(usage: NDArray[np.float64]) -> NDArray[np.intp]:
    """Unused is 0. The rest go by rank, since a few experts take most of the selections."""
    used = usage[usage > 0]
    if not used.size:
        return np.zeros(usage.shape, np.intp)
    bounds = np.quantile(used, np.linspace(0, 1, len(RAM_SHADES))[1:-1])
    return np.where(usage > 0, 1 + np.searchsorted(bounds, usage), 0)


def _stacked(upper: int, lower: int | None = None) -> Style:
    return Style.parse(f"color({upper})" if lower is None else f"color({upper}) on color({lower})")


def _legend(coloured: bool, block: tuple[int, int]) -> Text:
    legend = Text(no_wrap=True, overflow="ellipsis").append("Experts", "bold")
    if coloured:
        for name, colours in (("disk", DISK_SHADES), ("RAM", RAM_SHADES), ("busiest now", (JUST_ROUTED,))):
            legend.append(f"  {name} ")
            for colour in colours:
                legend.append("█", f"color({colour})")
    else:
        legend.append(f"  use {PLAIN_SHADES}")
    return legend if block == (1, 1) else legend.append("  cell: {} x {} (layers x experts)".format(*block), "dim")
