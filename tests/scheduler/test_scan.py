"""Scans: each way that threads and blocks share a row, what fuses with one, and the corners of the arithmetic."""

import math

import pytest
import torch
from graphs import Compiled
from support import Backend, close

from fusion.ir import DataType, primitives
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Output
from fusion.ir.passes import specialize
from fusion.ir.passes.verify import MalformedGraph
from fusion.ir.primitives import pointwise, scan
from fusion.ir.scalar import ONE, ZERO, constant
from fusion.scheduler.gpu import scan as scheduler

REFERENCES = {
    "sum": torch.cumsum,
    "prod": torch.cumprod,
    "max": lambda x, dim: x.cummax(dim).values,
    "min": lambda x, dim: x.cummin(dim).values,
}


def scanning(op, dim):
    return lambda x: [scan(op, x, dim)]


def schedulers(compiled, *inputs):
    return [kernel.scheduler for kernel in compiled.kernels(*inputs)]


# A shape, the dim, and the number of kernels.
LAYOUTS = {
    "shorter than a vector": ((300, 3), 1, 1),
    "part of a warp": ((70, 24), 1, 1),
    "several warps": ((3, 2048), 1, 1),
    "several chunks, ragged": ((3, 9001), 1, 1),
    "split": ((70001,), 0, 3),
    "split, ragged": ((2, 40003), 1, 3),
    "outer": ((300, 72), 0, 1),
    "outer, odd": ((3, 77, 33), 1, 1),
    "outer, short": ((2, 700), 0, 1),
    "outer, split": ((4100, 32), 0, 3),
    "outer, narrow and split": ((20001, 2), 0, 3),
}


@pytest.mark.parametrize(("shape", "dim", "count"), LAYOUTS.values(), ids=LAYOUTS)
def test_cumsum(backend, shape, dim, count):
    x = torch.rand(shape) + 0.5
    compiled = Compiled(backend, scanning("sum", dim), x)
    (result,) = compiled(x)
    if backend.generates_kernels:
        close(result, x.double().cumsum(dim), scale=0)
        assert schedulers(compiled, x) == ["scan"] * count
        assert compiled(x)[0].equal(result)
    else:  # Torch may add one element after another, which is less exact.
        torch.testing.assert_close(result.double(), x.double().cumsum(dim), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [("prod", torch.int32), ("max", torch.int64), ("min", torch.float64), ("sum", torch.bool), ("prod", torch.bool)],
    ids=str,
)
def test_ops_and_types(backend, op, dtype):
    x = torch.randint(-(2**20), 2**20, (3, 1301)) | 1
    x = (x > 2**20 - 5000) ^ (op == "prod") if dtype is torch.bool else x.to(dtype)
    (result,) = Compiled(backend, scanning(op, 1), x)(x)
    assert result.dtype is dtype
    assert result.equal(REFERENCES[op](x, 1).to(dtype))


def test_unsigned_order(backend):
    x = torch.tensor([3, 2**63 + 1, 7, 2**64 - 1, 0], dtype=torch.uint64)
    assert Compiled(backend, scanning("max", 0), x)(x)[0].tolist() == [3, *[2**63 + 1] * 2, *[2**64 - 1] * 2]


def test_a_narrow_float_is_rounded_once(backend):
    x = torch.rand(4, 4096).bfloat16()
    compiled = Compiled(backend, scanning("sum", 1), x)
    close(*compiled(x), x.double().cumsum(1), scale=0)
    if backend.generates_kernels:
        (kernel,) = compiled.kernels(x)
        assert "load_vector<8>" in kernel.source
        assert "store_vector<8>" in kernel.source


@pytest.mark.parametrize("op", ["sum", "max"])
def test_inf_and_nan_reach_only_later_elements(backend, op):
    x = torch.randint(-9, 9, (2, 40003)).float()
    x[0, 4099], x[0, 30000], x[1, 0], x[1, 12345] = math.inf, -math.inf, -math.inf, math.nan
    close(*Compiled(backend, scanning(op, 1), x)(x), REFERENCES[op](x.double(), 1), scale=0)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (5, 1), (1, 5)], ids=str)
def test_empty_tensors_and_single_elements(backend, shape):
    x = torch.randn(shape)
    (result,) = Compiled(backend, scanning("min", 1), x, symbolic=[0, 1])(x)
    assert result.equal(x.cummin(1).values)
    assert not x.numel() or result.data_ptr() != x.data_ptr()


def test_positions_from_an_attention_mask_take_one_kernel(backend):
    def build(mask):
        counts = scan("sum", primitives.cast(mask, DataType.Int), 1)
        one = constant(1, DataType.Int)
        return [pointwise("where", mask, pointwise("sub", counts, one), one)]

    mask = torch.rand(5, 333) > 0.3
    compiled = Compiled(backend, build, mask)
    close(*compiled(mask), torch.where(mask, mask.cumsum(1) - 1, 1))
    if backend.generates_kernels:
        assert schedulers(compiled, mask) == ["scan"]


def test_movement_and_siblings_fuse(backend):
    def build(x, weight):
        joined = primitives.cat([primitives.permute(x, [1, 0])] * 2, 0)
        weighted = pointwise("mul", joined, primitives.broadcast(weight, joined.shape, [1]))
        return [pointwise("sub", scan("sum", weighted, 0), scan("max", weighted, 0)), weighted]

    x, weight = torch.randint(9, (12, 70)), torch.randint(9, (12,))
    weighted = torch.cat([x.T, x.T]) * weight
    compiled = Compiled(backend, build, x, weight)
    difference, product = compiled(x, weight)
    close(difference, weighted.cumsum(0) - weighted.cummax(0).values)
    close(product, weighted)
    if backend.generates_kernels:
        assert schedulers(compiled, x, weight) == ["scan"]


def last_column(x):
    return primitives.narrow(x, [ZERO, x.shape[1] - 1], [x.shape[0], ONE])


UNFUSED = {
    "scan of a scan": (lambda x: scan("sum", scan("sum", x, 1), 1), lambda x: x.cumsum(1).cumsum(1)),
    "both dims": (
        lambda x: pointwise("add", scan("sum", x, 0), scan("sum", x, 1)),
        lambda x: x.cumsum(0) + x.cumsum(1),
    ),
    "reduced": (lambda x: primitives.reduce("sum", scan("sum", x, 1), [1]), lambda x: x.cumsum(1).sum(1)),
    "last element": (lambda x: last_column(scan("sum", x, 1)), lambda x: x.cumsum(1)[:, -1:]),
    "with its transpose": (
        lambda x: pointwise("add", sums := scan("sum", x, 1), primitives.permute(sums, [1, 0])),
        lambda x: x.cumsum(1) + x.cumsum(1).T,
    ),
    "of a broadcast": (
        lambda x: scan("sum", primitives.broadcast(last_column(x), x.shape, [0, 1]), 1),
        lambda x: x[:, -1:].expand_as(x).cumsum(1),
    ),
}


@pytest.mark.parametrize(("build", "reference"), UNFUSED.values(), ids=UNFUSED)
def test_values_that_are_needed_elsewhere(backend, build, reference):
    x = torch.randint(9, (20, 20))
    close(*Compiled(backend, lambda x: [build(x)], x)(x), reference(x))


def test_in_place(backend):
    x = backend.move(torch.randint(9, (70001,)))
    expected = x.cumsum(0)
    Compiled(backend, lambda x: [Output(scan("sum", x, 0), target=0)], x).run(x)
    assert x.equal(expected)


@pytest.mark.parametrize(("dim", "lengths"), [(1, (1101, 1499)), (1, (50001, 60003)), (0, (20001, 30003))], ids=str)
def test_alike_sizes_share_kernels(backend, monkeypatch, dim, lengths):
    monkeypatch.setattr(specialize, "CONSTANT_LENGTHS", 0)

    def sample(length):
        return torch.randint(9, (3, length) if dim else (length, 3), dtype=torch.int32)

    compiled = Compiled(backend, scanning("sum", dim), sample(2), symbolic=[dim])
    if backend.generates_kernels:
        assert len({tuple(kernel.source for kernel in compiled.kernels(sample(n))) for n in lengths}) == 1
    for x in map(sample, lengths):
        close(*compiled(x), x.cumsum(dim))


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize("trailing", [(), (8,)], ids=["along", "outer"])
def test_kernels_for_a_huge_tensor_are_right_for_small_ones(backend, monkeypatch, trailing):
    def as_if_huge(formulas, sizes, target, choose=scheduler.choose):
        return choose(formulas, Evaluator((x, 10**8) for x in sizes.symbols()), target)

    monkeypatch.setattr(scheduler, "choose", as_if_huge)
    monkeypatch.setattr(specialize, "CONSTANT_LENGTHS", 0)
    compiled = Compiled(backend, scanning("sum", 0), torch.zeros(2, *trailing, dtype=torch.int32), symbolic=[0])
    for length in (3, 70001):
        x = torch.randint(9, (length, *trailing), dtype=torch.int32)
        close(*compiled(x), x.cumsum(0))
        assert schedulers(compiled, x) == ["scan"] * 3


def test_the_dim_must_exist():
    with pytest.raises(MalformedGraph, match="do not fit together"):
        Compiled(Backend("aten"), scanning("sum", 1), torch.zeros(3))
