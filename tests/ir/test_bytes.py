"""Byte types and bit casts."""

import pytest
import torch
from graphs import Compiled

from fusion.ir import DataType, Kind, primitives
from fusion.ir.dtypes import BYTES
from fusion.ir.ops import BITCASTS, OPS, REDUCTIONS
from fusion.ir.passes.verify import MalformedGraph
from fusion.ir.primitives import bitcast, cast, pointwise
from fusion.ir.scalar import constant

everywhere = pytest.mark.parametrize("backend", ["aten", "cpu", "emulator", "cuda"], indirect=True)


def random_bits(dtype, *shape):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


@everywhere
@pytest.mark.parametrize("dtype", BYTES, ids=lambda dtype: dtype.name)
def test_bytes_compute_as_in_torch(backend, dtype):
    """Each result is widened, so that one that had not wrapped would show."""
    rows = [op for op in OPS.values() if Kind.INTEGER in op.kinds and op.arity < 3 and op.result is None]
    rows.remove(OPS["gcd"])  # Torch gives -128 a negative divisor.
    a, b = random_bits(dtype.torch_dtype, 2, 3, 40)
    b[0] %= 9
    b[b == 0] = 3

    reductions = [name for name, row in REDUCTIONS.items() if Kind.INTEGER in OPS[row.combine].kinds]

    def build(a, b):
        results = [cast(pointwise(op.name, *(a, b)[: op.arity]), DataType.Int32) for op in rows]
        return [*results, *(primitives.reduce(op, a, [1]) for op in reductions), cast(cast(a, DataType.Half), dtype)]

    compiled = Compiled(backend, build, a, b)
    expected = [op.reference(*(a, b)[: op.arity]).int() for op in rows]
    expected += [a.sum(1).to(a.dtype), a.prod(1).to(a.dtype), a.amax(1), a.amin(1), a]
    expected[rows.index(OPS["logical_right_shift"])] = (a.view(torch.uint8) >> b.view(torch.uint8)).view(a.dtype).int()
    for name, got, wanted in zip(
        [*(op.name for op in rows), *reductions, "cast"], compiled(a, b), expected, strict=True
    ):
        assert got.dtype == wanted.dtype and got.equal(wanted), name
    if backend.name == "emulator":
        assert compiled.kernels(a, b)


@everywhere
def test_a_bit_cast_keeps_every_bit(backend):
    """Random bits include NaNs of all payloads, which a conversion on the way would change."""
    widths = {size: [dtype for dtype in BITCASTS if dtype.itemsize == size] for size in (1, 2, 4, 8)}
    inputs = [random_bits(dtypes[-1].torch_dtype, 1024) for dtypes in widths.values()]

    def build(*values):
        for x, dtypes in zip(values, widths.values()):
            for dtype in dtypes:
                x = bitcast(x, dtype)
            yield bitcast(x, dtypes[0])

    for got, x, dtypes in zip(Compiled(backend, build, *inputs)(*inputs), inputs, widths.values()):
        assert got.dtype == dtypes[0].torch_dtype and got.view(torch.uint8).equal(x.view(torch.uint8))


@everywhere
def test_a_bit_cast_of_a_constant_folds(backend):
    def build(x):
        one = bitcast(primitives.full(x.shape, constant(0x38, DataType.Byte)), DataType.Float8_e4m3fn)
        return [pointwise("add", x, cast(one, DataType.Float))]

    x = torch.randn(5)
    assert Compiled(backend, build, x)(x)[0].equal(x + 1)


@pytest.mark.parametrize("backend", ["replay"], indirect=True)
def test_what_is_refused(backend):
    x = torch.randn(4)
    with pytest.raises(MalformedGraph, match="a bit cast changes the width"):
        Compiled(backend, lambda x: [bitcast(x, DataType.Int)], x)
    for build in (lambda x: [bitcast(x, DataType.Int32)], lambda x: [cast(x, DataType.Char)]):
        with pytest.raises(RuntimeError, match="the nvfuser back end has neither small integers nor bit casts"):
            Compiled(backend, build, x)(x)
