"""How well the work would spread over many cores, from a recording on one. docs/threads.md has the method.

python -m bench.scaling [SHAPE...] [--tokens 512 16000] [--threads 16] [--check] [--profile]
"""

import argparse
import itertools
import mmap
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import structlog

from bench import random_models
from bench.harness import TEMPERATURE, spread
from bench.scaling_profile import Change, ideals, print_profile
from bench.scaling_replay import EVENT, OUTSIDE, Action, Cost, Machine, actions_of, replay
from colibrid.engine.engine import Engine
from colibrid.engine.request import Done, Request, Sampling
from colibrid.engine.state.pages import PagedKv, PagePool
from colibrid.extensions import kernels
from colibrid.extensions.memory import allocate
from colibrid.families.blueprint import SPAN_TOKENS
from colibrid.options import Options

DECODED = 25
SAMPLED_SPANS = 4  # of a long prompt
MOST_EVENTS = 2_000_000
SLOW_CORE = 0.6
TOLERANCE = 0.1
CHECKED_PAIRS = 21  # of short recordings, since a shared machine's speed moves by a third within seconds


@dataclass(frozen=True)
class Shape:
    """Two layers stand for a whole model."""

    kinds: dict[str, list[str]]
    layers: list[int]  # for each of the model's, which of the two is like it


SHAPES = {
    "Qwen3.6-35B-A3B": Shape({"layer_types": ["linear_attention", "full_attention"]}, [0, 0, 0, 1] * 10),
    "GLM-4.7-Flash": Shape({"mlp_layer_types": ["sparse", "sparse"]}, [1, 0] * 23 + [1]),
}


@dataclass(frozen=True)
class Recording:
    shape: Shape
    prefill: list[Action]
    decode: list[list[Action]]  # each step runs from its first layer, through head and sampling, to the next step's
    spans_per_sample: float

    def changed(self, change: Change) -> "Recording":
        decode = [list(map(change, step)) for step in self.decode]
        return replace(self, prefill=list(map(change, self.prefill)), decode=decode)

    def prefill_cost(self, machine: Machine) -> Cost:
        """The last layer's feed-forward takes only the prompt's last token, here as in the whole model."""
        first, last = (self.shape.layers.count(layer) * self.spans_per_sample for layer in (0, 1))
        weights = {OUTSIDE: 1, 0: first, 1: len(self.shape.layers) - 1, 2: last, 3: 1}
        return replay(self.prefill, machine).weighted(weights)

    def decode_cost(self, machine: Machine, order: Sequence[int] = ()) -> Cost:
        """Of a typical step, with its layers in this order, or else repeated to the model's depth."""
        order, costs = order or [*self.shape.layers, OUTSIDE], []
        for step in self.decode:
            costs.append(replay((each for layer in order for each in step if each.label // 2 == layer), machine))
        return Cost.typical(costs)


def sample_spans(engine: Engine, spans: int, count: int) -> None:
    """Until the next logits, attention runs on only `count` evenly placed spans. Its cost is linear in the position."""
    forward, chosen = engine.parts.forward, {(2 * i + 1) * spans // (2 * count) for i in range(count)}
    attentions = [(layer.attention, kernels.Steps()) for layer in engine.sizes.model.network.layers]

    def run_if_chosen(whole: kernels.Steps, numbers: Iterator[int], span: kernels.Span) -> None:
        if next(numbers) in chosen:
            whole(span)

    def restore(*arguments: Any) -> Any:
        for attention, whole in attentions:
            attention.calls[:] = whole.calls
        del forward.logits
        return forward.logits(*arguments)

    for attention, whole in attentions:
        whole.add(attention)
        attention.calls.clear()
        attention.add(run_if_chosen, whole, itertools.count(), kernels.Span)
    forward.logits = restore


def fill_new_pages(pages: PagePool) -> None:
    """The spans that are left out store no keys, and memory that was never written would read from the CPU's cache."""
    grow, noise = pages.grow, np.random.default_rng(0).standard_normal(1 << 20).astype(np.float16)

    def grow_and_fill(kv: PagedKv, length: int) -> None:
        before = len(kv.pages)
        grow(kv, length)
        for page in kv.pages[before:]:
            values = np.frombuffer(page.slot.memory, np.float16)
            values[:] = noise[: len(values)]

    pages.grow = grow_and_fill


def allocate_touched(size: int) -> mmap.mmap:
    """A chunk's scratch gets its pages once. In the first layer, that time would count once for every layer."""
    memory = allocate(size)
    np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 0
    return memory


class Subject:
    """A loaded model whose experts are all resident."""

    def __init__(self, name: str, bits: int, threads: int, state: Path) -> None:
        self.shape, self._prompts = SHAPES[name], 0
        options = Options(threads=threads, state_dir=state, save_history=False, kv_store_gb=0, draft=False, ram_gb=8)
        self.engine = Engine.load(random_models.packed(name, bits, 2, **self.shape.kinds), options)
        fill_new_pages(self.engine.parts.prefixes.pages)
        while self.engine.status().resident < 2 * self.engine.sizes.model.bank.count:
            time.sleep(0.1)
        self.record(SPAN_TOKENS, 16, time.CLOCK_MONOTONIC)  # so that the scratch has its pages

    def record(self, tokens: int, threads: int, clock: int, *, cached: bool = False) -> Recording:
        """If the prompt is `cached` from the recording before, only the decoding means anything."""
        engine, events = self.engine, np.ones(MOST_EVENTS, EVENT)
        chunks = -(-tokens // engine.parts.plan.chunk)
        spans = chunks * -(-tokens // (chunks * SPAN_TOKENS))
        if spans > SAMPLED_SPANS and not cached:
            sample_spans(engine, spans, SAMPLED_SPANS)
        self._prompts += not cached
        prompt = np.random.default_rng(self._prompts).integers(40_000, size=tokens).tolist()
        sampling = Sampling(temperature=TEMPERATURE, seed=0)
        request = Request(prompt=prompt, max_tokens=DECODED + 2, sampling=sampling, ignore_eos=True)
        engine.parts.forward.cpu.record(events.view(np.uint8), threads, clock)
        *_, ending = engine.submit(request)
        noted = engine.parts.forward.cpu.record(None)
        if not isinstance(ending, Done) or noted > len(events) or (ending.cached_tokens > tokens / 2) != cached:
            sys.exit(f"the recording failed, after {noted} events: {ending}")
        actions = actions_of(events[:noted])
        starts = [i for i in range(1, len(actions)) if (actions[i - 1].label, actions[i].label) == (OUTSIDE, 0)]
        starts = starts[-DECODED - 1 :]
        per_sample = tokens / (SAMPLED_SPANS * SPAN_TOKENS) if spans > SAMPLED_SPANS else 1
        steps = [actions[start:end] for start, end in itertools.pairwise(starts)]
        return Recording(self.shape, actions[: starts[0]], steps, per_sample)


@contextmanager
def loaded(name: str, bits: int, threads: int) -> Iterator[Subject]:
    with tempfile.TemporaryDirectory() as state, (subject := Subject(name, bits, threads, Path(state))).engine:
        yield subject


PHASES = {"prefill": Recording.prefill_cost, "decode": Recording.decode_cost}
# Real threads are woken in a step's first layer. Repeating that layer would count their waking many times.
CHECKED_STEPS = {
    "a decode step of two layers": partial(Recording.decode_cost, order=[0, 1, OUTSIDE]),
    "its layers alone": partial(Recording.decode_cost, order=[0, 1]),
}


def simulate(subject: Subject, tokens: int, arguments: argparse.Namespace) -> None:
    counts = [1, *arguments.threads]
    runs = [{n: subject.record(tokens, n, arguments.clock) for n in counts} for _ in range(arguments.runs)]
    for (phase, cost_of), threads in itertools.product(PHASES.items(), arguments.threads):
        alone = statistics.median(cost_of(run[1], Machine([1])).total for run in runs)
        equal = Machine([1] * threads, 1000 * arguments.barrier)
        machines = {
            "equal cores": equal,
            "barriers and claims at 2.5 times the cost": Machine(equal.speeds, 2.5 * equal.barrier, 2.5 * equal.claim),
            f"every other core at {SLOW_CORE}": replace(equal, speeds=[(1, SLOW_CORE)[i % 2] for i in range(threads)]),
        }
        print(f"  {phase} takes {alone / 1e6:.1f} ms on one thread. Its efficiency on {threads} simulated threads:")
        for name, machine in machines.items():
            times = [cost_of(run[threads], machine).total * sum(machine.speeds) for run in runs]
            print(f"    {spread(100 * alone / each for each in times)}% with {name}")
        if arguments.profile:
            for name, (change, machine) in ideals(equal).items():
                times = [cost_of(run[threads].changed(change), machine).total * threads for run in runs]
                print(f"    {spread(100 * alone / each for each in times)}% if {name}")
            print_profile(cost_of(runs[-1][threads], equal), threads)


@contextmanager
def another_core_reading() -> Iterator[None]:
    """Two real threads share RAM's bandwidth as they decode, so a recording that predicts them must share it too."""
    cpu, memory, stop = kernels.Cpu(1), allocate_touched(1 << 29), threading.Event()

    def read() -> None:
        while not stop.is_set():
            cpu.read_bandwidth(memory)

    (reader := threading.Thread(target=read)).start()
    try:
        yield
    finally:
        stop.set()
        reader.join()


def check(subject: Subject, real: Subject, tokens: int, arguments: argparse.Namespace) -> bool:
    """Whether the replay on two threads agrees with two real ones."""
    machine, errors = Machine([1, 1], 1000 * arguments.barrier), []

    def record_pair(*, cached: bool) -> tuple[Recording, Recording]:
        with another_core_reading():
            recording = subject.record(tokens, 2, time.CLOCK_MONOTONIC, cached=cached)
        return recording, real.record(tokens, 2, time.CLOCK_MONOTONIC, cached=cached)

    is_long = tokens > SAMPLED_SPANS * SPAN_TOKENS
    prefills = [record_pair(cached=False) for _ in range(arguments.runs if is_long else CHECKED_PAIRS)]
    steps = [record_pair(cached=True) for _ in range(CHECKED_PAIRS)]
    for phase, cost_of in {"prefill": Recording.prefill_cost, **CHECKED_STEPS}.items():
        pairs = steps if phase in CHECKED_STEPS else prefills
        ratios = [cost_of(simulated, machine).total / cost_of(measured, machine).total for simulated, measured in pairs]
        errors.append(statistics.median(ratios) - 1)
        print(f"  {phase}: {errors[-1]:+.1%}; the replay takes {spread(ratios)} of the real time")
    return max(map(abs, errors)) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), metavar="SHAPE", help=" or ".join(SHAPES))
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 16_000])
    parser.add_argument("--threads", type=int, nargs="+", default=[16])
    parser.add_argument("--bits", type=int, default=4, help="of the experts")
    parser.add_argument("--barrier", type=float, default=2, help="in microseconds")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--check", action="store_true", help="compare with two real threads instead")
    parser.add_argument("--profile", action="store_true", help="say where the time is lost")
    parser.add_argument(
        "--busy",
        dest="clock",
        action="store_const",
        const=time.CLOCK_THREAD_CPUTIME_ID,
        default=time.CLOCK_MONOTONIC,
        help="on a machine that has other work: use the thread's own clock, which is slower to read",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(SHAPES)}")
    sys.stdout.reconfigure(line_buffering=True)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    kernels.allocate = allocate_touched
    agreed = True
    for name in arguments.shapes:
        with loaded(name, arguments.bits, 1) as subject:
            for tokens in arguments.tokens:
                print(f"== {name}, random weights, {tokens} tokens")
                if arguments.check:
                    with loaded(name, arguments.bits, 2) as real:
                        agreed &= check(subject, real, tokens, arguments)
                else:
                    simulate(subject, tokens, arguments)
    sys.exit(0 if agreed else f"the replay is off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
