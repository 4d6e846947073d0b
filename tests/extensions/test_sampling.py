"""From logits to a token."""

import numpy as np
import pytest

from colibrid.extensions.kernels import Sampler

from support import oracle
from support.operands import normal

pytestmark = pytest.mark.usefixtures("each_isa")


def draws(logits, count, temperature=1, top_k=0, top_p=1, min_p=0, seed=7):
    sampler, logits = Sampler(len(logits)), np.array(logits, np.float32)
    return [sampler.draw(logits, temperature, top_k, top_p, min_p, seed, position) for position in range(count)]


def distribution(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    order = oracle.best(logits, top_k or None)
    shares = oracle.softmax(logits[order] / temperature)
    shares *= (np.cumsum(shares) - shares <= top_p) & (shares >= min_p * shares[0])
    return np.bincount(order, shares / shares.sum(), len(logits))


def assert_follows(tokens, shares):
    counts, expected = np.bincount(tokens, minlength=len(shares)), shares * len(tokens)
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected * (1 - shares))).all()
    assert np.array_equal(counts > 0, shares > 0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 3},
        {"temperature": 0.4, "top_k": 5},
        {"top_k": 1000},
        {"top_p": 0.7},
        {"min_p": 0.3},
        {"temperature": 2, "top_k": 11, "top_p": 0.9, "min_p": 0.55},
    ],
    ids=str,
)
def test_the_distribution(settings, rng):
    logits = normal(rng, 19)
    assert_follows(draws(logits, 10_000, **settings), distribution(logits, **settings))


def test_successive_seeds_are_independent(rng):
    logits, sampler = normal(rng, 19), Sampler(19)
    assert_follows([sampler.draw(logits, 1, 0, 1, 0, seed, 0) for seed in range(10_000)], distribution(logits))


def test_a_draw_depends_only_on_the_seed_and_the_position(rng):
    logits, sampler = normal(rng, 1001), Sampler(1001)
    expected = draws(logits, 50, top_p=0.9, seed=2**64 - 1)
    for position in rng.permutation(50):
        sampler.draw(normal(rng, 1001), 2, 40, 0.5, 0.1, 3, 4)
        assert sampler.draw(logits, 1, 0, 0.9, 0, 2**64 - 1, position) == expected[position]
    assert draws(logits, 50, top_p=0.9, seed=2**32 - 1) != expected


def test_ties_go_to_the_lowest_index():
    logits = [-1, -0.0, -1, 0.0, 0.0, -0.0, 0.0]
    assert draws(logits, 1, temperature=0) == [1]
    assert {*draws(logits, 200, top_k=3)} == {1, 3, 4}
    assert {*draws(logits, 200, top_p=0.3)} == {1, 3}


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-5}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}], ids=str
)
def test_the_strictest_settings_give_the_best_token(settings, rng):
    for size in (1, 17, 151_937):
        logits = normal(rng, size)
        assert {*draws(logits, 3, **settings)} == {logits.argmax()}


@pytest.mark.parametrize("banned", [-np.inf, np.nan, -np.nan], ids=["-inf", "nan", "-nan"])
def test_masked_and_nan_tokens_are_never_drawn(banned):
    logits = np.full(100, banned)
    logits[[3, 40, 41]] = 2, 1, 0
    assert draws(logits, 1, temperature=0) == [3]
    assert {*draws(logits, 200, top_k=2)} == {*draws(logits, 200, top_p=0.8)} == {3, 40}
    assert {*draws(logits, 200)} == {*draws(logits, 200, temperature=np.inf)} == {3, 40, 41}


def test_any_input_gives_a_token_of_the_vocabulary(rng):
    odd = np.array([np.nan, -np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 0, -1, 0.5, 1, 2], np.float32)
    for size in rng.integers(1, 40, 500).tolist():
        logits, (temperature, top_p, min_p) = rng.choice(rng.choice(odd, 3), size), rng.choice(odd, 3)
        assert 0 <= draws(logits, 1, temperature, rng.choice([0, 2, 2**31 - 1]), top_p, min_p)[0] < size
        assert len({token for token, _ in Sampler(size).logprobs(logits, 0, 99)[1]} & {*range(size)}) == size


@pytest.mark.parametrize(("size", "alternatives"), [(1, 5), (37, 0), (37, 37), (151_937, 20)])
def test_logprobs(size, alternatives, rng):
    logits = np.round(normal(rng, size) * 3) + 100
    expected, order = np.log(oracle.softmax(logits)), oracle.best(logits, alternatives)
    own, others = Sampler(size).logprobs(logits, size - 1, alternatives)
    assert [token for token, _ in others] == order.tolist()
    np.testing.assert_allclose([own, *(score for _, score in others)], expected[[-1, *order]], rtol=0, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"min_p": 0.2}, {"top_p": 0.9}, {"top_k": 4}])
def test_a_large_vocabulary_is_drawn_from_by_blocks(settings):
    logits = np.full(3001, -100, np.float32)
    logits[[0, 255, 256, 1700, 2999, 3000]] = [1, 0.5, -1, 2, 0, 1.5]
    expected = distribution(logits, **settings) * (logits > -100)
    assert_follows(draws(logits, 4000, **settings), expected)
    assert draws(logits, 1, temperature=0) == [1700]


def test_top_p_reaches_into_a_long_tail():
    logits = np.float32([0, *[-8] * 2999])  # the tail has half of the mass
    tokens = draws(logits, 300, top_p=0.75)
    assert 1300 < max(tokens) <= np.count_nonzero(distribution(logits, top_p=0.75)) - 1


@pytest.mark.parametrize("count", [3, 20, 300])
@pytest.mark.parametrize("kind", ["distinct", "tied", "masked"])
def test_the_best_of_a_large_vocabulary(count, kind, rng):
    logits = rng.integers(-1, 2, 20_001).astype(np.float32) if kind == "tied" else normal(rng, 20_001)
    logits[-1] = 9
    if kind == "masked":
        logits[7:-2] = -np.inf
    best = Sampler(len(logits)).logprobs(logits, 0, count)[1]
    assert [token for token, _ in best] == list(oracle.best(logits, count))
