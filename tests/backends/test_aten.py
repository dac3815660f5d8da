"""The reference back end, against Python's own arithmetic where torch has none."""

import math
import operator
import weakref
from dataclasses import replace

import pytest
import torch

from fusion.backends.aten import evaluate_graph
from fusion.ir import DataType, Graph, Output, primitives
from fusion.ir.evaluate import Evaluator
from fusion.ir.ops import OPS
from fusion.ir.scalar import as_index, constant
from fusion.ir.tensor import Input


def run(build, *arguments):
    inputs = [
        Input((), tuple(map(as_index, x.shape)), DataType.from_torch(x.dtype), tuple(range(x.dim()))) for x in arguments
    ]
    graph = Graph(tuple(inputs), tuple(map(Output, build(*inputs))))
    return evaluate_graph(graph, arguments, Evaluator(), torch.device("cpu"))


UNSIGNED = [1, 2, 6, 63, 2**32 + 4, 2**63 - 1, 2**63, 3 * 2**62 + 6, 2**64 - 1]
ON_INTEGERS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "remainder": operator.mod,
    "pow": lambda a, b: pow(a, b, 2**64),
    "gcd": math.gcd,
    "maximum": max,
    "lt": operator.lt,
}


@pytest.mark.parametrize("op", ON_INTEGERS)
def test_unsigned_arithmetic(op):
    pairs = [(a, b) for a in (0, *UNSIGNED) for b in UNSIGNED]
    operands = (torch.tensor(column, dtype=torch.uint64) for column in zip(*pairs))
    (result,) = run(lambda a, b: [primitives.pointwise(op, a, b)], *operands)
    assert result.tolist() == [ON_INTEGERS[op](a, b) % 2**64 for a, b in pairs]


def test_unsigned_reductions_shifts_and_constants():
    def build(x):
        shifted = primitives.pointwise("bitwise_right_shift", x, constant(3, x.dtype))
        capped = primitives.pointwise("minimum", x, constant(2**63 + 1, x.dtype))
        return [shifted, capped, *(primitives.reduce(op, x, [0]) for op in ("min", "max", "sum"))]

    shifted, capped, *reduced = (each.tolist() for each in run(build, torch.tensor(UNSIGNED, dtype=torch.uint64)))
    assert shifted == [value >> 3 for value in UNSIGNED]
    assert capped == [min(value, 2**63 + 1) for value in UNSIGNED]
    assert reduced == [1, 2**64 - 1, sum(UNSIGNED) % 2**64]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.uint64])
def test_types_that_torch_barely_supports_are_moved(dtype):
    def build(x, positions):
        gathered = primitives.gather(x, positions, 0)
        padded = primitives.pad(x, [as_index(-1)], [as_index(1)], constant(8, x.dtype))
        return [gathered, primitives.scatter(padded, positions, gathered, 0), primitives.cat([x, padded], 0)]

    results = run(build, torch.tensor([1.0, 2.0, 4.0]).to(dtype), torch.tensor([2, 0], dtype=torch.int32))
    assert [result.float().tolist() for result in results] == [[4, 1], [1, 4, 4], [1, 2, 4, 2, 4, 8]]
    assert {result.dtype for result in results} == {dtype}


@pytest.mark.parametrize("position", [-1, 3])
def test_an_index_out_of_range_is_reported(position):
    arguments = torch.ones(3), torch.tensor([0, position, 1])
    with pytest.raises(RuntimeError, match=f"gather index {position} is out of range for dim 0, whose size is 3"):
        run(lambda x, positions: [primitives.gather(x, positions, 0)], *arguments)
    with pytest.raises(RuntimeError, match=f"scatter index {position} is out of range"):
        run(lambda x, positions: [primitives.scatter(x, positions, x, 0)], *arguments)


def test_only_views_of_inputs_share_memory():
    def build(x):
        negated = primitives.pointwise("neg", x)
        unchanged = [primitives.cast(x, DataType.Index), primitives.reduce("sum", x, []), primitives.copy(x, [1, 0])]
        return [primitives.permute(x, [1, 0]), negated, negated, primitives.permute(negated, [1, 0]), *unchanged]

    x = torch.ones(2, 3, dtype=torch.int64)
    view, *others = run(build, x)
    assert view.data_ptr() == x.data_ptr()
    assert len({each.untyped_storage().data_ptr() for each in (x, *others)}) == 7
    assert others[-1].stride() == (1, 2)


def test_intermediates_are_freed_at_their_last_use(monkeypatch):
    made, alive = [], []

    def negate(x):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref(result := -x))
        return result

    def build(x):
        for _ in range(5):
            x = primitives.pointwise("neg", x)
        return [x]

    monkeypatch.setitem(OPS, "neg", replace(OPS["neg"], reference=negate))
    run(build, torch.ones(3))
    assert alive == [0, 1, 1, 1, 1]
