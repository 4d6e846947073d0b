"""Which experts deserve to stay in memory. These objects hold scores and flags, never bytes."""

import numpy as np
from numpy.typing import NDArray

from colibrid.extensions.kernels import Tally

Key = tuple[int, int]  # MoE layer, expert

HALF_LIFE_TOKENS = 32
_FADE = 0.5 ** (1 / HALF_LIFE_TOKENS)
PIN_SHARE = 0.5  # of the cache at most; the rest is the adaptive reserve
PIN_CONFIDENT_TOKENS = 1000  # a shorter history pins less
PIN_REVIEW_TOKENS = 16


class AdaptivePolicy:
    """Ranks experts by counts that fade with every token. Layers share the slots, and a miss may bypass them."""

    def __init__(self, layers: int, experts: int) -> None:
        self.resident = np.zeros((layers, experts), bool)
        self.pinned = np.zeros((layers, experts), bool)
        self._heat = np.zeros((layers, experts))
        self._warmth = Tally(self._heat)
        self._shield = np.full((layers, experts), np.inf)  # 0 for those that may be evicted
        self._held = np.zeros((layers, experts), bool)
        self._since_review = 0

    def observe(self, layer: int, counts: NDArray[np.int32], tokens: int) -> None:
        """A chunk counts as if its picks were spread evenly over its tokens."""
        keep = _FADE**tokens
        self._warmth.add(layer, counts, keep, (1 - keep) / (1 - _FADE) / tokens)
        if layer == 0:
            self._since_review += tokens
            if self._since_review >= PIN_REVIEW_TOKENS:
                self._since_review = 0
                self._review_pins()

    def displaced_by(self, key: Key, capacity: int, *, full: bool) -> Key | None:
        """Who must leave so that `key` can stay: nobody, another expert, or `key` itself."""
        if not full:
            return None
        coldest = self.coldest()
        return coldest if coldest and (self.pinned[key] or self._heat[coldest] < self._heat[key]) else key

    def coldest(self) -> Key | None:
        layer, expert = divmod(int((self._heat + self._shield).argmin()), self._heat.shape[1])
        return None if self._shield[layer, expert] else (layer, expert)

    def add(self, key: Key) -> None:
        self.resident[key] = True
        self._shield[key] = np.inf if self.pinned[key] else 0

    def remove(self, key: Key) -> None:
        self.resident[key] = self.pinned[key] = False
        self._shield[key] = np.inf

    def hold(self, layer: int, experts: list[int]) -> None:
        """Keep these from eviction until the layer is let go."""
        self._shield[layer, experts] = np.inf
        self._held[layer, experts] = True

    def let_go(self, layer: int) -> None:
        self._held[layer] = False
        self._shield[layer] = np.where(self.resident[layer] & ~self.pinned[layer], 0, np.inf)

    def seed(self, usage: NDArray[np.float64], top_k: int, capacity: int) -> None:
        """Start from a history, as if its workload had just been running, and pin its favourites."""
        tokens = usage.sum(axis=1, keepdims=True) / top_k
        self._heat[:] = usage / np.maximum(tokens, 1) * (1 - _FADE**tokens) / (1 - _FADE)
        pins = int(capacity * PIN_SHARE * min(1, tokens.mean() / PIN_CONFIDENT_TOKENS))
        for key in self.hottest()[:pins]:
            self.pinned[key] = True

    def hottest(self, *, unused_too: bool = False) -> list[Key]:
        order = np.argsort(-self._heat, axis=None, kind="stable")[
            : None if unused_too else np.count_nonzero(self._heat)
        ]
        return [divmod(index, self._heat.shape[1]) for index in order.tolist()]

    def keep_reserve(self) -> None:
        """After the cache has shrunk, release the coldest pins until they are back within their share."""
        pins = np.flatnonzero(self.pinned & self.resident)
        if (excess := len(pins) - int(self.resident.sum() * PIN_SHARE)) > 0:
            self._release(pins[np.argsort(self._heat.flat[pins])[:excess]])

    def _review_pins(self) -> None:
        """A pin has stopped earning its place once an expert on disk is hotter."""
        if self.pinned.any():
            rival = self._heat.max(where=~self.resident & ~self.pinned, initial=0)
            self._release(np.flatnonzero(self.pinned & (self._heat < rival)))

    def _release(self, pins: NDArray[np.intp]) -> None:
        self.pinned.flat[pins] = False
        self._shield.flat[pins[self.resident.flat[pins] & ~self._held.flat[pins]]] = 0


class LruPolicy(AdaptivePolicy):
    """Each layer keeps its own most recently used experts. Here heat is the time of last use."""

    _clock = 0

    def observe(self, layer: int, counts: NDArray[np.int32], tokens: int) -> None:
        self._clock += 1
        self._heat[layer, counts > 0] = self._clock

    def displaced_by(self, key: Key, capacity: int, *, full: bool) -> Key | None:
        layer = key[0]
        self._heat[key] += 0.5  # a miss is served after the hits
        if not full and self.resident[layer].sum() < max(1, capacity // len(self.resident)):
            return None
        oldest = int((self._heat[layer] + self._shield[layer]).argmin())
        return key if self._shield[layer, oldest] else (layer, oldest)

    def seed(self, usage: NDArray[np.float64], top_k: int, capacity: int) -> None:
        """Plain LRU learns nothing from a history."""
