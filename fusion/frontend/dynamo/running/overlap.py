"""Finds the calls of a graph in which a write to one argument changes another.

AOTAutograd turns each write into a new value, which is right only while the written memory has one name. It can merge
arguments that overlap, but then fixes their offsets, and does not notice when a later call has others. So graphs are
traced as if all arguments were apart, and each call checks that they are.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.nodes import has_memory, traced_value, written_by_caller, written_inputs
from fusion.frontend.dynamo.running.wrapper import Boxed
from fusion.runtime.footprints import writes_meet


class Overlap(Exception):
    """A graph was about to write memory that it also knows under another name. Nothing has been written yet."""


def refusing_overlap(run: Boxed, graph: fx.Graph) -> Boxed:
    """Wraps the function of a forward graph, so that it raises `Overlap` if a written argument overlaps another."""
    given = graph.find_nodes(op="placeholder")
    written = {*written_by_caller(graph).values(), *(given[position] for position in written_inputs(graph))}
    positions = [position for position, node in enumerate(given) if has_memory(node)]
    if not written or len(positions) < 2:
        return run
    tensors_among, is_written = operator.itemgetter(*positions), [given[each] in written for each in positions]

    def run_if_apart(arguments: list[Any]) -> Any:
        if _writes_overlap(tensors_among(arguments), is_written):
            raise Overlap("it writes to an argument that overlaps another")
        return run(arguments)

    return run_if_apart


def overlaps_itself(x: torch.Tensor) -> bool:
    """Whether two elements may have one address, as after `expand`. Symbolic sizes count as traced."""
    dims = [(traced_value(stride), traced_value(size)) for stride, size in zip(x.stride(), x.shape)]
    reach = 0
    for stride, size in sorted(dim for dim in dims if None not in dim):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _writes_overlap(tensors: Sequence[torch.Tensor], is_written: Sequence[bool]) -> bool:
    """Whether a written tensor has a byte in common with another."""
    storages = set(map(torch.Tensor.untyped_storage, tensors))
    is_one_memory = _any_nested(storages)
    if len(storages) == len(tensors) and not is_one_memory:
        return False
    sharing = defaultdict(list)
    for x, writes in zip(tensors, is_written):
        sharing[None if is_one_memory else x.untyped_storage()].append((x, writes))
    return any(writes_meet(views) for views in sharing.values() if len(views) > 1)


def _any_nested(storages: Collection[torch.UntypedStorage]) -> bool:
    """Whether two storages have a byte in common, as those that `from_numpy` makes of one array have."""
    if all(map(torch.UntypedStorage.resizable, storages)):  # Torch owns them all.
        return False
    spans = sorted((each.data_ptr(), each.nbytes()) for each in storages)
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))
