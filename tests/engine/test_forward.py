"""The one layer loop: when it calls Python, what it counts, and that a range of layers stands alone."""

from dataclasses import replace

import numpy as np
import pytest

from colibrid.engine import stepper
from colibrid.engine.engine import Engine
from colibrid.engine.forward import Forward
from colibrid.engine.misses import Misses
from colibrid.engine.request import Sampling
from colibrid.experts import prefetch
from colibrid.families.blueprint import Blueprint
from colibrid.options import Options
from colibrid.store.locate import open_model

from support.engines import answer, finish, load, logits_of, random_prompt, request
from support.tiny import EXPERTS, FAMILIES
from support.wire import eventually


def decode(engine):
    """Three answers at once: their tokens and scores, and how often each expert was chosen."""
    requests = [
        request(random_prompt(length), 12, sampling=Sampling(seed=1), reuse_prefix=False) for length in (1, 70, 9)
    ]
    answers = [finish(job) for job in [engine.submit(each) for each in requests]]
    return [tokens for tokens, _ in answers], engine.expert_map().routed.tolist(), answers[0][1].profile


@pytest.fixture
def python_calls(monkeypatch):
    calls = []
    for name in ("request", "guess", "waves"):
        real = getattr(Misses, name)
        monkeypatch.setattr(Misses, name, lambda *arguments, real=real: (calls.append(real), real(*arguments))[1])
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_and_counts_do_not_depend_on_misses(family, tiny_model, tmp_path, python_calls):
    with load(tiny_model(family), tmp_path, cap=1, save_history=False) as engine:
        *expected, _ = decode(engine)
    assert python_calls
    with load(tiny_model(family), tmp_path, save_history=False) as engine:
        eventually(lambda: np.all(engine.expert_map().tiers))
        python_calls.clear()
        *result, profile = decode(engine)
    assert result == expected and not python_calls
    assert profile.hits == profile.lookups > 0 and profile.attention_s > 0 and profile.matmul_s > 0


def test_hits_call_no_python_although_most_experts_are_on_disk(tiny_model, tmp_path, python_calls):
    with load(tiny_model(), tmp_path, cap=EXPERTS // 2, prefetch=False) as engine:
        answer(engine, [5], 1, reuse_prefix=False)
        python_calls.clear()
        _, done = answer(engine, [5], 1, reuse_prefix=False)
        assert engine.status().resident == done.profile.hits == done.profile.lookups == 3 * 4
    assert not python_calls


def test_an_eviction_in_mid_step_changes_no_answer_and_no_count(tiny_model, tmp_path, monkeypatch):
    with load(tiny_model(), tmp_path, cap=1, save_history=False) as engine:
        expected, done = answer(engine, [5], sampling=Sampling(seed=1))
    advance = Forward.advance

    def then_evict(self, *arguments, **keywords):
        advance(self, *arguments, **keywords)
        while self._cache.shrink():
            pass

    monkeypatch.setattr(Forward, "advance", then_evict)
    monkeypatch.setattr(stepper, "PAUSE_AFTER_S", 0)
    with load(tiny_model(), tmp_path, save_history=False, kv_store_gb=0) as engine:
        eventually(lambda: np.all(engine.expert_map().tiers))
        tokens, evicted = answer(engine, [5], sampling=Sampling(seed=1))
    assert tokens == expected and evicted.profile.hits < evicted.profile.lookups == done.profile.lookups


@pytest.mark.parametrize("pause_after_s", [0, 60])
def test_every_layers_last_arrivals_are_offered_to_the_cache(pause_after_s, tiny_model, tmp_path, monkeypatch):
    """That happens as the iterator of waves ends, which the loop puts off until other threads have jobs."""
    waves, log = Misses.waves, []

    def logged(*arguments):
        log.append("began")
        yield from waves(*arguments)
        log.append("ended")

    monkeypatch.setattr(Misses, "waves", logged)
    monkeypatch.setattr(stepper, "PAUSE_AFTER_S", pause_after_s)
    with load(tiny_model(), tmp_path, cap=1, threads=2, save_history=False) as engine:
        answer(engine, [5])
    assert log and log == ["began", "ended"] * (len(log) // 2)


def test_an_expert_that_a_guess_moves_is_not_read_afterwards(tiny_model, tmp_path, monkeypatch):
    """A pool that records runs its jobs as late as it may."""
    with load(tiny_model(), tmp_path, save_history=False) as engine:
        expected, _ = answer(engine, [5], sampling=Sampling(seed=1))
    moved = []

    def overwrite_and_restore(self, *_):
        table = self._cache.table
        taken = [(key[0], table.get(*key), table.pop(*key)) for key in np.argwhere(table.mask).tolist()]
        saved = [bytes(slot.memory) for *_, slot in taken]
        for *_, slot in taken:
            slot.memory[:] = bytes(len(slot.memory))
        cpu.int8_peak(1)  # which ends the jobs before it
        for (bank, expert, slot), memory in zip(taken, saved, strict=True):
            slot.memory[:] = memory
            table.put(bank, expert, slot)
        moved.extend(taken)

    monkeypatch.setattr(prefetch, "RETRY_EVERY", 1)
    monkeypatch.setattr(Misses, "guess", overwrite_and_restore)
    with load(tiny_model(), tmp_path, cap=EXPERTS // 2, threads=1, save_history=False, kv_store_gb=0) as engine:
        cpu = engine.parts.forward.cpu
        cpu.record(np.zeros(32, np.uint64).view(np.uint8), 3)
        tokens, _ = answer(engine, [5], sampling=Sampling(seed=1))
    assert moved and tokens == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranges_of_layers_share_the_state_and_give_the_same_bits(family, tiny_model, tmp_path):
    """The second range starts from the carried rows of the first."""
    prompt, options = random_prompt(100), Options(state_dir=tmp_path, save_history=False)
    with load(tiny_model(family), tmp_path) as whole:
        expected = logits_of(whole, prompt, 10)
    model, catalog = open_model(tiny_model(family), options)
    ranges = range(2), range(2, len(model.layers))
    first, second = (Blueprint(model.family, model.config, layers) for layers in ranges)
    handed_over, first_head = [], first.network.head

    def send(cpu):
        handed_over.append([buffer.array().copy() for buffer in first.carried_buffers])
        return first_head(cpu)

    def receive(span, tokens):
        for buffer, rows in zip(second.carried_buffers, handed_over.pop(0), strict=True):
            buffer.array()[:] = rows

    first.network, second.network = replace(first.network, head=send), replace(second.network, embed=receive)
    for half in (first, second):
        with Engine(half, catalog, options, lambda *_: None) as engine:
            logits = logits_of(engine, prompt, 10)
    assert np.array_equal(logits, expected)
    assert first.kv_values_per_token + second.kv_values_per_token == model.kv_values_per_token
    assert first.states.values + second.states.values == model.states.values
    assert first.windows.values + second.windows.values == model.windows.values
