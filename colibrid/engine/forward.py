"""The forward pass, for every family. It advances by whole layers, so it can pause between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from colibrid.engine.request import Profile
from colibrid.engine.sizes import Sizes
from colibrid.engine.weights import float_rows
from colibrid.experts.cache import ExpertCache
from colibrid.experts.pilot import LAYERS_AHEAD, Pilot
from colibrid.extensions.kernels import Buffer, Cpu, Mixer, PageTable, Picks, Span, Sweep, Tally
from colibrid.families.blueprint import SPAN_TOKENS, Blueprint
from colibrid.families.family import Layer
from colibrid.options import MAX_KV_SLOTS

SWEEP_S = 0.05  # so that STOP, CANCEL and the watchdog's heartbeat wait little longer

Rows = Sequence[NDArray[np.float32]]  # some tokens' rows in each carried buffer; the residual comes first


class Workspace:
    """The memory that a pass keeps from layer to layer."""

    def __init__(self, cpu: Cpu, sizes: Sizes, tokens: int) -> None:
        bank = sizes.model.banks[0]
        self.carried = float_rows([(tokens, buffer.width) for buffer in sizes.model.carried_buffers])
        self.mixer = Mixer(cpu, tokens, bank.hidden, bank.width, bank.count, bank.top_k, sizes.formats)

    def rows(self, start: int, end: int) -> Rows:
        return [array[start:end] for array in self.carried]


@dataclass(eq=False, slots=True)
class Pass:
    """A chunk of one prompt, or one token each from several requests."""

    workspace: Workspace
    size: int
    spans: list[tuple[Span, Rows]]
    profile: Profile
    layer: int = 0  # the next to run
    spoilt: bool = False  # it stopped inside a layer


class Forward:
    """For the compute thread only."""

    def __init__(
        self, model: Blueprint, cpu: Cpu, cache: ExpertCache, routed: NDArray[np.float64], prefetch: bool
    ) -> None:
        self.cpu = cpu
        self.depth = len(model.network.layers)
        self.heartbeat = perf_counter()
        self.while_waiting: Callable[[float], None] = lambda seconds: None  # may raise, to give the pass up
        self._model = model
        self._cache = cache
        self._routed = Tally(routed)
        self._pilot = Pilot(model.banks[0].top_k) if prefetch else None
        self._bank_of = {bank.layer: number for number, bank in enumerate(model.banks)}
        self._moe_layers = [model.network.layers[bank.layer] for bank in model.banks]
        self._early_picks = Picks(SPAN_TOKENS, model.banks[0].count, model.banks[0].top_k)
        self._mixed = Buffer(model.residual.width)  # the residual of all the rows that the experts add to
        self._bound: Rows = ()
        self._swept_counts = np.zeros((len(model.banks), model.banks[0].count), np.int32)
        layers = [
            (x.attention, x.norm, x.router, x.mlp, self._bank_of.get(n)) for n, x in enumerate(model.network.layers)
        ]
        self._sweep = Sweep(layers, cache.resident, model.normed, model.residual, self._swept_counts)

    def begin(
        self, workspace: Workspace, tokens: Sequence[int], tables: Sequence[PageTable], positions: Sequence[int]
    ) -> Pass:
        spans = []
        for start in range(0, len(tokens), SPAN_TOKENS):
            end = min(start + SPAN_TOKENS, len(tokens))
            span, rows = Span(self.cpu, tables[start:end], positions[start:end]), workspace.rows(start, end)
            self._bind(rows)
            self._model.network.embed(span, np.array(tokens[start:end], np.int32))
            spans.append((span, rows))
        return Pass(workspace, len(tokens), spans, Profile(forwards=1))

    def advance(self, work: Pass, first_wanted: int, *, predict: bool) -> None:
        """Run the next layer, or several quick ones. Logits will be asked for from row `first_wanted` on.

        Raises StorageError if an expert cannot be read, and the pass is then of no further use.
        """
        if self._cache.is_complete and work.size <= MAX_KV_SLOTS and not first_wanted:
            self._sweep_layers(work)
            return
        layer, profile, began = self._model.network.layers[work.layer], work.profile, perf_counter()
        for span, rows in work.spans:
            self._bind(rows)
            layer.attention(span)
            self.heartbeat = perf_counter()
        attended, waited = self.heartbeat, self._cache.wait_s

        if work.layer < self.depth - 1 or not first_wanted:
            self._feed_forward(work, layer, 0, [rows for _, rows in work.spans], predict)
        elif first_wanted < work.size:  # after the last attention, only rows whose logits are wanted matter
            starts = range(first_wanted, work.size, SPAN_TOKENS)
            parts = [work.workspace.rows(start, min(start + SPAN_TOKENS, work.size)) for start in starts]
            self._feed_forward(work, layer, first_wanted, parts, predict)

        self.heartbeat, waited = perf_counter(), self._cache.wait_s - waited
        profile.attention_s += attended - began
        profile.wait_s += waited
        profile.matmul_s += self.heartbeat - attended - waited
        work.layer += 1

    def logits(self, work: Pass, start: int, end: int) -> NDArray[np.float32]:
        """Of at most HEAD_TOKENS rows of a finished pass. They are good until the next call."""
        began = perf_counter()
        self._bind(work.workspace.rows(start, end))
        logits = self._model.network.head(self.cpu).array()
        self.heartbeat = perf_counter()
        work.profile.head_s += self.heartbeat - began
        return logits

    def settle(self) -> None:
        """Drop what was read ahead for a pass that will not be the next to advance, and let go of its memory."""
        self._cache.settle()
        if self._pilot:
            self._pilot.forget()
        if self._bound:
            for buffer in (*self._model.carried_buffers, self._mixed):
                buffer.unbind()
            self._bound = ()

    def _bind(self, rows: Rows) -> None:
        if rows is not self._bound:
            self._bound = rows
            for buffer, memory in zip(self._model.carried_buffers, rows, strict=True):
                buffer.bind(memory)

    def _sweep_layers(self, work: Pass) -> None:
        [(span, rows)], sweep, first, profile = work.spans, self._sweep, work.layer, work.profile
        self._bind(rows)
        work.layer = sweep.run(span, work.workspace.mixer, first, SWEEP_S)
        for layer in range(first, work.layer):
            if (bank := self._bank_of.get(layer)) is not None:
                self._observe(bank, self._swept_counts[bank], work.size)
        profile.attention_s += sweep.attention_s
        profile.matmul_s += sweep.feed_forward_s
        profile.lookups += sweep.lookups
        profile.hits += sweep.lookups
        self.heartbeat = perf_counter()

    def _observe(self, bank: int, counts: NDArray[np.int32], tokens: int) -> None:
        self._routed.add(bank, counts)
        self._cache.policy.observe(bank, counts, tokens)

    def _feed_forward(self, work: Pass, layer: Layer, first: int, parts: list[Rows], predict: bool) -> None:
        if not layer.router:
            self._run_mlp(layer, parts, normed=False)
            return
        cpu, cache, mixer, bank = self.cpu, self._cache, work.workspace.mixer, self._bank_of[work.layer]
        mixer.begin()
        for rows in parts:
            self._bind(rows)
            layer.norm(cpu)
            layer.router(cpu, mixer.picks)
            mixer.take(self._model.normed)
        needed = mixer.group()
        self._observe(bank, mixer.counts, work.size - first)
        missing = cache.request(bank, needed)
        work.profile.lookups += len(needed)
        work.profile.hits += len(needed) - missing

        if layer.mlp:  # shared experts run while the routed ones load
            self._run_mlp(layer, parts, normed=len(parts) == 1)
        if self._pilot and not cache.is_complete:
            self._pilot.score(bank, needed, cache.read_s)
            if predict:
                self._predict(self._pilot, bank, few_tokens=mixer.any_order)

        residual = self._model.residual
        if len(parts) > 1:
            (residual := self._mixed).bind(work.workspace.carried[0][first : work.size])
        if missing:
            self._run_waves(mixer, bank, needed, residual)
        else:
            mixer.run([*map(cache.resident[bank].__getitem__, needed)], residual)
        mixer.finish(residual)

    def _run_waves(self, mixer: Mixer, bank: int, needed: list[int], residual: Buffer) -> None:
        cache, waited = self._cache, self._cache.wait_s
        for wave in cache.waves(bank, needed, any_order=mixer.any_order):
            if wave:
                mixer.run(wave, residual)
                waited = cache.wait_s
            else:
                self.while_waiting(cache.wait_s - waited)
            self.heartbeat = perf_counter()

    def _run_mlp(self, layer: Layer, parts: list[Rows], *, normed: bool) -> None:
        for rows in parts:
            self._bind(rows)
            if not normed:
                layer.norm(self.cpu)
            if layer.mlp:
                layer.mlp(self.cpu)
            self.heartbeat = perf_counter()

    def _predict(self, pilot: Pilot, bank: int, *, few_tokens: bool) -> None:
        """Run the next layers' routers on the rows that are bound now, and start reading what they choose."""
        if few_tokens and not pilot.is_worthwhile():
            return
        last = min(bank + (LAYERS_AHEAD if few_tokens else 1), len(self._moe_layers) - 1)
        for target in range(bank + 1, last + 1):
            layer, resident, began = self._moe_layers[target], self._cache.resident[target], perf_counter()
            if layer.router and len(resident) < self._early_picks.experts:
                self._early_picks.clear()
                layer.norm(self.cpu)
                layer.router(self.cpu, self._early_picks)
                ranks = self._early_picks.best_ranks()
                if few_tokens:
                    guesses = pilot.choose(target, target - bank, ranks, resident, perf_counter() - began)
                else:  # a long chunk needs nearly all of them, and takes them in order
                    guesses = [(expert, 1) for expert in sorted(ranks)]
                self._cache.guess(target, guesses)
