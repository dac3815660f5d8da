"""Donates to a region the tensors that die in it, so that its kernels may write their results over them.

A kernel that overwrites an input is another kernel to compile, and is no faster. So only the regions that would
otherwise set the graph's peak of memory are given anything.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import torch
from torch.fx import Node

from fusion.frontend.dynamo.nodes import base, example, first, has_memory, is_view
from fusion.frontend.dynamo.passes.ownership import has_own_memory, only_reads
from fusion.frontend.dynamo.regions.cutting import Region, in_order
from fusion.frontend.dynamo.regions.roots import Roots
from fusion.ir import Tensor
from fusion.ir.tensor import Input

Memory: TypeAlias = Node | Tensor
"""An allocation, named by the argument or the call that brings it, or by the root that a region stores in it."""

LEAST_BYTES = 64 << 10
LEAST_SHARE = 1 / 200
"""A tensor is donated only if it has `LEAST_BYTES`, and this share of the graph's peak."""
MARGIN = 1 / 32
"""A region within this share of the peak counts as setting it, as its temporaries are not known yet."""


def donate(roots: Roots, regions: Sequence[Region]) -> list[Region]:
    """The regions, with the inputs that they may overwrite marked."""
    memory = _Lifetimes(roots, regions)
    live = memory.live_bytes()
    least = max(LEAST_BYTES, LEAST_SHARE * max(live))
    offered = {region: memory.reusable(region, least) for region in regions}
    saved = {memory.time[region]: sum(each.values()) for region, each in offered.items()}
    peak = max(held - saved.get(time, 0) for time, held in enumerate(live))
    return [
        _donating(region, offered[region]) if live[memory.time[region]] > (1 - MARGIN) * peak else region
        for region in regions
    ]


def _donating(region: Region, positions: dict[int, int]) -> Region:
    if not positions:
        return region
    chosen = {region.graph.inputs[position] for position in positions}
    graph = region.graph.rewritten(lambda x: replace(x, donated=True) if isinstance(x, Input) and x in chosen else x)
    return replace(region, graph=graph)


def _returns_operand(call: Node) -> bool:
    """Whether a call returns the memory of its first argument, as a fence or a write in place does."""
    if not (call.args and isinstance(call.args[0], Node) and has_memory(call) and has_memory(first(call))):
        return False
    return example(call).untyped_storage() is example(first(call)).untyped_storage()


class _Lifetimes:
    """When each allocation of a graph is made and last read. The regions and the calls are the steps of its time."""

    def __init__(self, roots: Roots, regions: Sequence[Region]) -> None:
        self._roots, self._imported = roots, roots.imported
        graph = self._imported.graph
        self.steps: list[Region | Node] = [*in_order(self._imported, regions), graph.output_node()]
        self.time = {step: number for number, step in enumerate(self.steps)}
        self._made: dict[Memory, int] = dict.fromkeys(graph.find_nodes(op="placeholder"), 0)
        self._last_read: dict[Memory, int] = {}
        self._owned: set[Memory] = {node for node in self._made if isinstance(node, Node) and "donated" in node.meta}
        """The allocations that nothing outside the graph can see, and that no call may have given another name."""
        for step in self.steps:
            if isinstance(step, Region):
                self._note_region(step)
            else:
                self._note_call(step)
        lent = (node for node in graph.find_nodes(op="placeholder") if node not in self._owned)
        self._last_read |= dict.fromkeys(lent, len(self.steps) - 1)

    def _note_region(self, region: Region) -> None:
        self._last_read |= {self._memory(x): self.time[region] for x in region.arguments if isinstance(x, Tensor)}
        made = [self._memory(x) for x, order in region.results.items() if order is not None]
        self._made |= dict.fromkeys(made, self.time[region])
        self._owned.update(made)

    def _note_call(self, node: Node) -> None:
        read = [self._memory(each) for each in node.all_input_nodes]
        self._last_read |= dict.fromkeys(read, self.time[node])
        if not only_reads(node):
            self._owned.difference_update(read)
        if not (is_view(node) or _returns_operand(node)):
            made = list(node.users) if isinstance(example(node), list | tuple) else [node]
            self._made |= dict.fromkeys(made, self.time[node])
            self._owned.update(each for each in made if has_own_memory(each))

    def _memory(self, x: Node | Tensor) -> Memory:
        node = self._imported.inputs[x] if isinstance(x, Input) else x
        if not isinstance(node, Node):
            return node
        node = base(node)
        if node in self._imported.calls and _returns_operand(node):
            return self._memory(first(node))
        return self._imported.stored.get(node, node)

    def _nbytes(self, memory: Memory) -> int:
        if isinstance(memory, Tensor):
            return int(self._roots.nbytes(memory))
        x = example(memory)
        is_strided = isinstance(x, torch.Tensor) and x.layout is torch.strided
        return math.prod(map(self._imported.sizes.hint, x.shape)) * x.itemsize if is_strided else 0

    def live_bytes(self) -> list[int]:
        """The memory that is held during each step, at the traced sizes and with nothing overwritten."""
        changes = [0] * (len(self.steps) + 1)
        for memory, start in self._made.items():
            changes[start] += (nbytes := self._nbytes(memory))
            changes[max(start, self._last_read.get(memory, start)) + 1] -= nbytes
        return list(itertools.accumulate(changes[:-1]))

    def reusable(self, region: Region, least: float) -> dict[int, int]:
        """The arguments that die in the region and could hold a result: the position of each, and the bytes saved."""
        tensors = {position: x for position, x in enumerate(region.arguments) if isinstance(x, Tensor)}
        names = Counter(map(self._memory, tensors.values()))
        written = {output.target for output in region.graph.outputs}
        results = Counter((x.dtype, x.numel) for x, order in region.results.items() if order is not None)
        found = {}
        for position, x in tensors.items():
            memory, nbytes = self._memory(x), self._roots.nbytes(x)
            dies = memory in self._owned and self._last_read[memory] == self.time[region]
            is_whole = names[memory] == 1 and position not in written and nbytes == self._nbytes(memory)
            if dies and is_whole and nbytes >= least and (kind := (x.dtype, x.numel)) in results:
                found[position] = nbytes * (results[kind] > 0)
                results[kind] -= 1
        return found
