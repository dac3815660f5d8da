"""Cutting part of a graph out as a graph of its own."""

import torch

from fusion.backends.aten import evaluate_graph
from fusion.ir import DataType, Output
from fusion.ir.binding import bind
from fusion.ir.functions import exp, reduce_sum
from fusion.ir.generator import GENERATOR
from fusion.ir.graph import count_draws
from fusion.ir.passes.verify import verify
from fusion.ir.primitives import placeholder
from fusion.ir.scalar import as_index, symbol
from fusion.ir.subgraph import cut_out
from fusion.ir.tensor import Random

Float = DataType.Float
rows, scale = symbol("rows"), symbol("scale", Float)
x, unused, weight = (placeholder((rows, as_index(4)), Float) for _ in range(3))


def test_a_subgraph_reads_its_boundary_and_the_inputs_that_it_reaches():
    saved = exp(x + unused)
    total = reduce_sum(weight * saved * scale, 1)
    subgraph = cut_out([total], {saved, unused})
    assert subgraph.reads == (weight, saved)
    assert subgraph.symbols == (rows, scale)
    graph = verify(subgraph.graph([Output(subgraph[total])], [scale]))
    arguments = [torch.randn(3, 4), torch.randn(3, 4), 0.5]
    (result,) = evaluate_graph(graph, arguments, bind(graph, arguments), torch.device("cpu"))
    torch.testing.assert_close(result, (arguments[0] * arguments[1] * 0.5).sum(1))


def test_a_subgraph_numbers_its_own_draws():
    early, late = (Random(GENERATOR, x.shape, Float, False, draw) for draw in (0, 5))
    result = (stored := x * early) * late
    subgraph = cut_out([result], {stored})
    graph = verify(subgraph.graph([Output(subgraph[result])]))
    assert count_draws(graph) == 1
    assert graph.inputs == (subgraph[stored], *GENERATOR)
