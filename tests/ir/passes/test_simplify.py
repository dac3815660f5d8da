"""The simplifier removes what it should, and changes no value, not even the sign of a zero."""

import math

import pytest
import torch

import fusion
from fusion import DataType
from fusion.backends.aten import evaluate_graph
from fusion.ir.binding import bind
from fusion.ir.passes.simplify import simplify
from fusion.ir.passes.specialize import Specialization, Specializer
from fusion.ir.passes.verify import verify
from fusion.ir.printer import op_name
from fusion.runtime.whole_graph import graph_launcher

SPECIAL = torch.tensor([[0.0, -0.0, 1.0, -2.5], [math.inf, -math.inf, math.nan, 1e-40], [3e38, 0.1, 257.0, -7.0]])


def through(*dtypes):
    def function(ops, x):
        for dtype in dtypes:
            x = ops.cast(x, dtype)
        return x

    return function


def nothing_of(ops, x):
    return ops.slice(x, [0, 0], [3, 0])


# Each program, and the ops that are left of it.
CASES = {
    "times one": (lambda ops, x: ops.div(ops.mul(1.0, x), 1.0), []),
    "minus zero": (lambda ops, x: ops.add(ops.sub(x, 0.0), -0.0), []),
    "plus zero": (lambda ops, x: ops.add(x, 0.0), ["add"]),
    "minus negative zero": (lambda ops, x: ops.sub(x, -0.0), ["sub"]),
    "times zero": (lambda ops, x: ops.mul(x, 0.0), ["mul"]),
    "minus itself": (lambda ops, x: ops.sub(x, x), ["sub"]),
    "over a power of two": (lambda ops, x: ops.div(x, -8.0), ["mul"]),
    "over three": (lambda ops, x: ops.div(x, 3.0), ["div"]),
    "over a subnormal": (lambda ops, x: ops.div(x, 2.0**-140), ["div"]),
    "square": (lambda ops, x: ops.pow(x, 2.0), ["mul"]),
    "exact casts": (through(DataType.Double, DataType.Float), []),
    "rounding casts": (through(DataType.BFloat16, DataType.Float), ["cast", "cast"]),
    "common subexpression": (lambda ops, x: ops.add(ops.abs(x), ops.abs(x)), ["abs", "add"]),
    "the two zeros": (lambda ops, x: ops.add(ops.mul(x, 0.0), ops.mul(x, -0.0)), ["mul", "mul", "add"]),
    "permuted back": (lambda ops, x: ops.permute(ops.permute(x, [1, 0]), [1, 0]), []),
    "reshaped twice": (lambda ops, x: ops.reshape(ops.reshape(x, [12]), [2, 6]), ["reshape"]),
    "whole slice": (lambda ops, x: ops.slice(x, [0, 0], [3, 4]), []),
    "shift by padding": (lambda ops, x: ops.pad(x, [1, -1]), ["pad"]),
    "uniform operand": (lambda ops, x: ops.mul(x, ops.neg(ops.full([3, 4], 2.0, DataType.Float))), ["mul"]),
    "sum of nothing": (lambda ops, x: ops.sum(nothing_of(ops, x), [1]), ["full"]),
    "padded nothing": (lambda ops, x: ops.pad(nothing_of(ops, x), [1, 1], 5.0), ["full"]),
    "joined with nothing": (lambda ops, x: ops.cat([nothing_of(ops, x), x], 1), []),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_left_gives_the_same_bits(name):
    function, left = CASES[name]
    with fusion.FusionDefinition(backend="aten") as fd:
        fd.add_output(function(fd.ops, fd.from_pytorch(SPECIAL, static_sizes=True)))
    graph = fd._recorded().graph()
    sizes = bind(graph, [SPECIAL])
    simple = verify(simplify(Specialization(Specializer(graph), [SPECIAL], sizes, on_host=True).graph()))
    assert [op_name(x) for x in simple.nodes[1:]] == left

    run = graph_launcher(lambda *given: evaluate_graph(simple, *given), simple, sizes, SPECIAL.device)
    (actual,), (expected,) = run([SPECIAL]), fd.execute([SPECIAL])
    assert str(actual.tolist()) == str(expected.tolist())
