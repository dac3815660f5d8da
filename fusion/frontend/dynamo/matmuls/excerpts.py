"""Plans a few consecutive nodes of an ATen graph by themselves, so that a rewrite can be weighed before it is made."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch.fx import Graph, Node, map_arg

from fusion.frontend.dynamo.compiled import CompiledGraph
from fusion.frontend.dynamo.failures import Failures
from fusion.frontend.dynamo.nodes import example, is_plain_matmul
from fusion.frontend.dynamo.options import Options


class Excerpt:
    """A copy of some nodes as a graph. It takes what they read, and returns what other nodes read of them."""

    def __init__(self, nodes: Sequence[Node], options: Options) -> None:
        self.graph, self.options, inside = Graph(), options, set(nodes)
        outside = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
        self.copies = {x: self.graph.placeholder(x.name) for x in outside}
        for x, given in self.copies.items():
            given.meta["val"] = example(x)
        for node in nodes:
            self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
        self.graph.output([self.copies[node] for node in nodes if not inside.issuperset(node.users)])

    @property
    def key(self) -> Hashable:
        """Equal for the same excerpt of equal layers."""
        numbers = {node: number for number, node in enumerate(self.graph.nodes)}
        return tuple(
            _layout(node) if node.op == "placeholder" else (node.target, repr(_numbered(node, numbers)))
            for node in numbers
        )

    @functools.cached_property
    def in_aten(self) -> list[Node]:
        """The calls that no generated kernel takes over."""
        return [node for node, reason in self._planned.imported.calls.items() if reason is not None]

    def shared_launches(self) -> int:
        """The number of launches that run sibling matmuls side by side. `cycles` counts each sibling by itself."""
        return sum(self._planned.shares_a_launch(region) for region in self._planned.regions if region.matmuls[1:])

    def cycles(self) -> float:
        """cuBLAS is taken to be as fast as our own bare GEMM. The time of any other call is unknown, and gives NaN."""
        if not all(self.options.matmul == "auto" and is_plain_matmul(node) for node in self.in_aten):
            return math.nan
        bare = replace(self.options, matmul="fusion")
        return self._planned.cycles() + sum(Excerpt([node], bare).cycles() for node in self.in_aten)

    @functools.cached_property
    def _planned(self) -> CompiledGraph:
        """The graph in regions and segments. No kernel is compiled, and so none is timed."""
        return CompiledGraph(self.graph, replace(self.options, autotune=False), Failures(self.options), {})


def _numbered(node: Node, numbers: dict[Node, int]) -> object:
    return map_arg((node.args, node.kwargs), lambda x: f"%{numbers[x]}")


def _layout(node: Node) -> str:
    x = example(node)
    return repr((x.dtype, x.shape, x.stride(), x.storage_offset()) if isinstance(x, torch.Tensor) else x)
