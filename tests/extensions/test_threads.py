"""However a job is cut, it gives the same bits."""

import numpy as np
import pytest

from colibrid.extensions import kernels
from colibrid.extensions.formats import Format
from colibrid.extensions.kernels import Cpu, Expert, Mixer, Plane, Sampler, Span

from support import oracle
from support.operands import assert_close, blank, bound, buffer, multiply, normal, page_table, random_weights, vector

THREADS = 1, 3, 16, 64


@pytest.fixture(scope="module")
def cpus():
    return [Cpu(threads) for threads in THREADS]


def assert_all_equal(results):
    first, *others = results
    assert np.isfinite(first).all() and first.any()
    assert [np.array_equal(other, first) for other in others] == [True] * len(others)


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize(
    ("length", "heads", "width", "limit"),
    [(129, 7, 48, 0), (8500, 5, 16, 0), (900, 6, 32, 700), (1500, 40, 512, 0)],
    ids=["two segments", "segments that grow", "chosen keys", "more segments than the scratch holds"],
)
def test_threads_that_share_a_tokens_keys(length, heads, width, limit, cpus, rng):
    table, plane, sinks = page_table(width, length, True), Plane(0, 1, width, False), normal(rng, heads)
    latents = normal(rng, length, 1, width).astype(np.float16)
    kernels.store(Span(cpus[2], [table] * length, range(length)), buffer(latents[:, 0]), plane)
    last = [length - 3, length - 2, length - 1]
    queries = {position: normal(rng, heads, width) for position in (5, *last)}
    seen = {position: np.sort(rng.permutation(position + 1)[: limit or None]) for position in queries}

    def attend(cpu, positions):
        span, out = Span(cpu, [table] * len(positions), positions), blank(len(positions), heads * width)
        chosen = buffer(np.int32([np.resize(seen[p], limit) for p in positions]).view(np.float32)) if limit else None
        rows = buffer([queries[position].ravel() for position in positions])
        kernels.attend_heads(span, rows, out, plane, plane, 0.2, vector(sinks), chosen)
        return out.array()

    for positions in ([length - 1], last, [length - 1, 5]):
        alone = np.vstack([attend(cpus[0], [position]) for position in positions])
        assert_all_equal([alone, *(attend(cpu, positions) for cpu in cpus)])
    keys = latents[seen[length - 1]]
    assert_close(alone[0], oracle.attention(queries[length - 1], keys, keys, 0.2, sinks))


@pytest.mark.parametrize("format", [Format.BF16, Format.Q8, Format.Q5, Format.GROUPED4, Format.MXFP4])
@pytest.mark.parametrize("tokens", [1, 5, 131])
def test_products_cut_by_rows_and_tokens(format, tokens, cpus, rng):
    matrix, bias = bound(*random_weights(rng, format, 70, 1024)), vector(normal(rng, 70))
    x = normal(rng, tokens, 1024)
    assert_all_equal([multiply(cpu, matrix, x, bias=bias) for cpu in cpus])
    assert_all_equal([multiply(cpu, matrix, x, gate=matrix) for cpu in cpus])


@pytest.mark.parametrize("tokens", [1, 2, 40, 1400])
def test_experts_in_waves_of_any_size(tokens, cpus, rng):
    shapes = (45, 300), (45, 300), (300, 45)
    weights = [list(zip(*(random_weights(rng, Format.Q8, *each) for each in shapes), strict=True)) for _ in range(5)]
    x, logits = normal(rng, tokens, 300), normal(rng, tokens, 5)

    def mix(cpu):
        mixer, residual = Mixer(cpu, tokens, 300, 45, 5, 3, [Format.Q8]), buffer(x)
        kernels.route_softmax(cpu, buffer(logits), mixer.picks, True, 1)
        mixer.take(buffer(x))
        mixer.run([Expert(i, weights[i][0], b"".join(weights[i][1])) for i in mixer.group()], residual)
        mixer.finish(residual)
        return residual.array() - x

    assert_all_equal([mix(cpu) for cpu in cpus])


def test_gates_cut_by_columns(cpus, rng):
    x, gates = normal(rng, 2, 2, 2100)
    results = [buffer(x) for _ in cpus]
    for cpu, rows in zip(cpus, results, strict=True):
        kernels.gate(cpu, rows, buffer(gates))
    assert_all_equal([rows.array() for rows in results])
    assert_close(results[0].array(), x * oracle.sigmoid(gates))


@pytest.mark.parametrize(("temperature", "top_p", "min_p"), [(0, 1, 0), (1, 1, 0), (1, 1, 0.1), (1, 0.9, 0.01)])
def test_threads_that_share_a_vocabulary(temperature, top_p, min_p, cpus, rng):
    logits = normal(rng, 100_003)
    samplers = [Sampler(len(logits), cpu) for cpu in cpus]
    assert_all_equal(
        [np.array([each.draw(logits, temperature, 0, top_p, min_p, 7, at) for at in range(20)]) for each in samplers]
    )


def test_a_recording_has_the_ranges_that_many_threads_would_claim(rng):
    cpu, matrix, x = Cpu(1), bound(*random_weights(rng, Format.BF16, 6400, 512)), normal(rng, 1, 512)
    events = np.zeros(100, "i4, i4, i8, i8, i8")
    cpu.record(events.view(np.uint8), 16)
    product = multiply(cpu, matrix, x)
    assert cpu.threads == 16
    noted = events[: cpu.record(None)].tolist()
    ranges = [(units, ended - began) for kind, units, _, began, ended in reversed(noted) if kind >= 4]
    assert [units for units, _ in ranges] == [7] * 16 + [3] * 16 + [2] * 16 + [1] * 8  # 200 tiles
    assert all(took > 0 for _, took in ranges)
    assert cpu.threads == 1 and np.array_equal(product, multiply(cpu, matrix, x))
