"""No bad shape, offset or token id reaches C."""

import numpy as np
import pytest

from colibrid.extensions import kernels
from colibrid.extensions.formats import Encoding, Format
from colibrid.extensions.kernels import (
    Buffer,
    Cpu,
    Expert,
    Matrix,
    Mixer,
    PageTable,
    Picks,
    Plane,
    Product,
    Products,
    Sampler,
    Span,
)

from support.operands import blank, bound, page_table, vector

CPU = Cpu(1)
Q8, GROUPED = Encoding(Format.Q8, 40, 16), Encoding(Format.GROUPED8, 2, 32, 16)
SQUARE = Encoding(Format.F32, 4, 4)
MEMORY = bytearray(4096)
MATRIX, ONES = bound(Q8, MEMORY), vector([1] * 16)
TABLE = page_table(8192, 64)
SPAN = Span(CPU, [TABLE], [0])
KEYS, VALUES = Plane(0, 1, 16, True), Plane(16, 1, 16, False)
GROUPS = Plane(0, 1, 16, False, 4)
LOGITS = np.zeros(5, np.float32)


def product(matrix=MATRIX, x=(2, 16), out=(2, 40), **options):
    Products(Product(matrix, blank(*x), blank(*out), **options))(CPU)


def embed(tokens, out=(2, 16)):
    kernels.embed(MATRIX, np.array(tokens, np.int32), blank(*out))


def attend(queries=(1, 16), out=(1, 16), keys=KEYS, values=VALUES):
    kernels.attend_heads(SPAN, blank(*queries), blank(*out), keys, values, 1)


def pool(width, pooled, *gates):
    table = page_table(16, 1)
    table.bind(MEMORY, bytearray())
    kernels.pool_groups(Span(CPU, [table], [0]), blank(1, width), blank(1, pooled), kernels.State(0, 48), 4, *gates)


def choose(queries=(1, 32), weights=(1, 2), keys=KEYS):
    kernels.choose_keys(SPAN, blank(*queries), blank(*weights), keys, blank(1, 4))


def route(logits=(1, 16), bias=ONES, groups=1, top_groups=1):
    kernels.route_sigmoid(CPU, blank(*logits), Picks(1, 16, 2), True, 1, bias, groups, top_groups)


# The words that the error must have, then calls that must raise it.
REFUSALS = {
    "threads must be": [lambda: Cpu(0), lambda: Cpu(1025)],
    "rounds must be": [lambda: CPU.int8_peak(0), lambda: CPU.int8_peak(2**31 - 1)],
    "unknown format": [lambda: kernels.decode(Encoding(len(Format), 1, 1), MEMORY)],
    "65,536 columns": [
        lambda: Matrix(0, 1),
        lambda: Matrix(1, 65_537),
        lambda: kernels.decode(Encoding(Format.Q8, -1, 16), MEMORY),
        lambda: kernels.decode(Encoding(Format.Q8, 2**31 - 1, 16), MEMORY),
        lambda: kernels.decode(Encoding(Format.Q8, 1, 0), MEMORY),
        lambda: kernels.decode(Encoding(Format.F16, 1, 65_537), bytes(2**18)),
    ],
    "a group is": [
        lambda: kernels.decode(Encoding(Format.GROUPED8, 1, 32, 8), MEMORY),
        lambda: kernels.decode(Encoding(Format.GROUPED8, 1, 32, -16), MEMORY),
        lambda: kernels.decode(Encoding(Format.GROUPED8, 1, 32, 2**31 - 16), MEMORY),
    ],
    "has no groups": [lambda: kernels.decode(Encoding(Format.Q8, 1, 32, 16), MEMORY)],
    "smaller than the matrix": [
        lambda: bound(Q8, bytes(Q8.nbytes - 1)),
        lambda: bound(Encoding(Format.F32, 2**16, 2**16), MEMORY),
        lambda: kernels.encode(Q8, np.zeros((40, 16), np.float32), bytearray(Q8.nbytes - 1)),
        lambda: Expert(0, [SQUARE] * 3, bytes(3 * SQUARE.nbytes - 1)),
    ],
    "aligned to 4": [
        lambda: bound(Q8, memoryview(MEMORY)[1:]),
        lambda: PageTable(1, True, 1).append(memoryview(MEMORY)[2:]),
    ],
    "another shape": [
        lambda: Matrix(41, 16).bind(Q8, MEMORY),
        lambda: kernels.encode(Q8, np.zeros((39, 16), np.float32), MEMORY),
        lambda: product(gate=Matrix(39, 16)),
    ],
    "only rotated formats": [lambda: kernels.encode(SQUARE, np.zeros((4, 4), np.float32), MEMORY)],
    "only grouped": [lambda: kernels.retile(Q8, bytes(640), bytes(160), MEMORY)],
    "values have another size": [lambda: kernels.retile(GROUPED, bytes(63), bytes(16), MEMORY)],
    "scales have another size": [lambda: kernels.retile(GROUPED, bytes(64), bytes(12), MEMORY)],
    "matrices do not fit": [lambda: Expert(0, [Q8] * 3, bytes(2**14))],
    "67,108,864 columns": [
        lambda: Buffer(0),
        lambda: Buffer(2**29),
        lambda: kernels.row_stride(-1),
        lambda: kernels.row_stride(2**29),
    ],
    "narrower than the buffer": [lambda: Buffer(3).bind(np.zeros((1, 2), np.float32))],
    "outside the buffer": [
        lambda: Buffer(4).columns(-1, 2),
        lambda: Buffer(4).columns(3, 2),
        lambda: Buffer(4).columns(0, -(2**31)),
        lambda: Buffer(4).columns(2**31 - 1, 2),
    ],
    "has no memory": [lambda: kernels.clamp(Buffer(4), 1), lambda: blank(0, 4).array()],
    "buffer is too small": [lambda: product(out=(1, 40)), lambda: embed([0, 0, 0])],
    "another number of rows": [
        lambda: product(out=(3, 40), accumulate=True),
        lambda: kernels.rotate(CPU, blank(2, 4), blank(1, 4), 1),
        lambda: kernels.store(SPAN, blank(2, 16), KEYS),
        lambda: attend(queries=(2, 16)),
        lambda: choose(weights=(2, 2)),
        lambda: kernels.attend_latent(SPAN, blank(1, 16), blank(1, 16), VALUES, 1, blank(2, 4)),
    ],
    "not as wide": [lambda: product(x=(2, 15)), lambda: embed([0], (1, 15))],
    "wider than the matrix is tall": [
        lambda: product(out=(2, 41)),
        lambda: product(first_row=32),
        lambda: product(first_row=-32),
    ],
    "starts on a tile": [lambda: product(out=(2, 8), first_row=16)],
    "not loaded": [lambda: product(Matrix(40, 16)), lambda: product(gate=Matrix(40, 16))],
    "vector does not fit": [
        lambda: product(bias=ONES),
        lambda: kernels.normalise(CPU, blank(1, 16), blank(1, 16), MATRIX, 1),
        lambda: kernels.normalise(CPU, blank(1, 16), blank(1, 16), ONES, 1, vector([1])),
        lambda: route(bias=vector([1])),
    ],
    "products are needed": [Products, lambda: Products(None)],
    "token id lies outside": [lambda: embed([0, 40]), lambda: embed([-1])],
    "norm does not fit": [
        lambda: kernels.normalise(CPU, blank(1, 17), blank(1, 17), ONES, 1),
        lambda: kernels.normalise(CPU, blank(1, 32), blank(1, 16), ONES, 1),
    ],
    "heads do not divide": [
        lambda: kernels.rotate(CPU, blank(1, 8), blank(1, 2), 0),
        lambda: kernels.rotate(CPU, blank(1, 8), blank(1, 2), 3),
        lambda: kernels.copy(blank(1, 8), blank(1, 8), 0),
        lambda: kernels.copy(blank(1, 8), blank(1, 9), 2),
    ],
    "angles do not fit": [
        lambda: kernels.rotate(CPU, blank(1, 8), blank(1, 3), 2),
        lambda: kernels.rotate(CPU, blank(1, 8), blank(1, 4), 2, 1),
        lambda: kernels.rotate(CPU, blank(1, 8), blank(1, 2), 2, -1),
    ],
    "outside a head": [
        lambda: kernels.copy(blank(1, 8), blank(1, 8), 1, -1, -1),
        lambda: kernels.copy(blank(1, 8), blank(1, 8), 1, 9, 9),
    ],
    "differ in width": [lambda: kernels.copy(blank(1, 8), blank(1, 7))],
    "1,024 heads": [lambda: Plane(-1, 1, 16, False), lambda: Plane(0, 0, 16, False), lambda: Plane(0, 1025, 16, False)],
    "multiple of 16": [lambda: Plane(0, 1, 24, False), lambda: Plane(0, 1, 4112, False), lambda: attend(out=(1, 8))],
    "cannot be empty": [lambda: PageTable(0, True, 1), lambda: PageTable(1, True, 0)],
    "1,073,741,824 positions": [lambda: PageTable(1, True, 2**25)],
    "table is full": [lambda: page_table(1, 64).append(MEMORY)],
    "page is short": [lambda: PageTable(17, False, 1).append(MEMORY), lambda: PageTable(2**26, True, 1).append(MEMORY)],
    "each token needs": [lambda: Span(CPU, [], []), lambda: Span(CPU, [TABLE], [0, 1])],
    "table is missing": [lambda: Span(CPU, [None], [0])],
    "has no page": [lambda: Span(CPU, [TABLE], [64]), lambda: Span(CPU, [TABLE], [-1])],
    "differ in size": [lambda: Span(CPU, [TABLE, page_table(16, 1)], [0, 0])],
    "differ in type": [lambda: Span(CPU, [TABLE, page_table(8192, 1, True)], [0, 0])],
    "exceeds the page": [
        lambda: kernels.store(SPAN, blank(1, 16), Plane(8177, 1, 16, False)),
        lambda: attend(values=Plane(2**31 - 1, 1, 16, False)),
    ],
    "do not fit the plane": [lambda: kernels.store(SPAN, blank(1, 15), KEYS)],
    "queries do not fit": [
        lambda: attend(queries=(1, 8)),
        lambda: attend(queries=(1, 24)),
        lambda: choose(queries=(1, 16)),
        lambda: choose((1, 4096), (1, 2**20 + 1), Plane(0, 1, 4096, True)),  # equal, in 32 bits
    ],
    "values do not fit": [lambda: attend(values=KEYS), lambda: attend(values=Plane(0, 2, 16, False))],
    "power of 2": [lambda: Plane(0, 1, 16, False, 0), lambda: Plane(0, 1, 16, False, 6)],
    "stored as rows, in pages": [lambda: Plane(0, 1, 16, True, 4), lambda: Plane(0, 1, 16, False, 4, 8, 1)],
    "not hold the window": [lambda: Plane(0, 1, 16, False, 1, 8), lambda: Plane(0, 1, 16, False, 1, 65, 1)],
    "ring exceeds its memory": [lambda: attend(keys=Plane(0, 1, 16, True, 1, 8, 1))],
    "see its own key": [lambda: attend(keys=GROUPS, values=GROUPS)],
    "groups do not fit": [
        lambda: kernels.attend_compressed(SPAN, blank(1, 16), blank(1, 16), VALUES, 1, None, Plane(0, 1, 32, False, 4))
    ],
    "whole groups": [
        lambda: kernels.choose_groups(SPAN, blank(1, 16), None, GROUPS, blank(1, 3)),
        lambda: kernels.choose_groups(SPAN, blank(1, 16), None, GROUPS, blank(1, 8)),
    ],
    "fit the pooled ones": [lambda: pool(48, 16), lambda: pool(8, 8)],
    "three values a column": [lambda: pool(32, 16)],
    "a gate and a bias": [lambda: pool(16, 16, blank(1, 16)), lambda: pool(16, 16, blank(1, 32), ONES)],
    "wider than the values": [lambda: attend(out=(1, 32))],
    "one head, in pages": [
        lambda: choose(keys=Plane(0, 1, 16, True, 1, 8, 1)),
        lambda: choose(keys=Plane(0, 2, 16, True)),
    ],
    "top_k": [
        lambda: Picks(1, 4, 0),
        lambda: Picks(1, 4, 5),
        lambda: Picks(1, 4097, 1),
        lambda: Mixer.bytes_per_token(16, 2**30, []),
        lambda: Sampler(5).draw(LOGITS, 1, -1, 1, 0, 0, 0),
    ],
    "too many picks": [lambda: Picks(0, 4, 2), lambda: Picks(2**30, 4, 2)],
    "another number of experts": [lambda: route((1, 15))],
    "picks are full": [lambda: route((2, 16))],
    "groups do not divide": [lambda: route(groups=0), lambda: route(groups=3), lambda: route(groups=2, top_groups=3)],
    "needs two experts": [lambda: route(groups=16)],
    "65,536 wide": [
        lambda: Mixer(CPU, 1, 65_537, 1, 1, 1, [Format.Q8]),
        lambda: Mixer(CPU, 1, 1, 0, 1, 1, [Format.Q8]),
        lambda: Mixer.bytes_per_token(2**30, 1, [Format.F32]),
        lambda: Mixer.fixed_bytes(1, 2**30, 1),
    ],
    "vocabulary is empty": [lambda: Sampler(0), lambda: Sampler(2**30)],
    "the logits or": [
        lambda: Sampler(6).draw(LOGITS, 1, 0, 1, 0, 0, 0),
        lambda: Sampler(6).logprobs(LOGITS, 0, 0),
        lambda: Sampler(5).logprobs(LOGITS, 5, 0),
        lambda: Sampler(5).logprobs(LOGITS, -1, 0),
    ],
}


@pytest.mark.parametrize(("message", "calls"), REFUSALS.items(), ids=REFUSALS)
def test_refused(message, calls):
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    "call", [lambda: kernels.decode(Encoding(Format.F32, 2**32 + 1, 1), MEMORY), lambda: Span(CPU, [TABLE], [2**32])]
)
def test_a_number_past_32_bits_does_not_wrap(call):
    with pytest.raises(OverflowError):
        call()
