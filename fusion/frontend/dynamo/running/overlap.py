"""Finds the calls of a graph in which a write to one argument changes another.

AOTAutograd turns each write into a new value, which is right only while the written memory has one name. It can merge
arguments that overlap, but then fixes their offsets, and does not notice when a later call has others. So graphs are
traced as if all arguments were apart, and each call checks that they are.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusion.frontend.dynamo.nodes import has_memory, traced_value, written_by_caller, written_inputs
from fusion.frontend.dynamo.running.wrapper import Boxed

_MAX_CANDIDATES = 16
"""Views of one tensor leave two or three indices to try in each dim. Layouts that leave more count as overlapping."""


class Overlap(Exception):
    """A graph was about to write memory that it also knows under another name. Nothing has been written yet."""


class _Footprint(NamedTuple):
    """The bytes that a tensor occupies."""

    start: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int
    is_written: bool

    @property
    def dims(self) -> Iterator[tuple[int, int]]:
        """The stride in bytes and the last index of each dim, with the bytes of an element as one more."""
        yield 1, self.itemsize - 1
        yield from ((stride * self.itemsize, size - 1) for size, stride in zip(self.shape, self.strides) if stride)

    @property
    def end(self) -> int:
        return self.start + 1 + sum(stride * last for stride, last in self.dims)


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
    return any(
        _any_meet(tuple((x.data_ptr(), x.shape, x.stride(), x.itemsize, writes) for x, writes in views))
        for views in sharing.values()
        if len(views) > 1
    )


def _any_nested(storages: Collection[torch.UntypedStorage]) -> bool:
    """Whether two storages have a byte in common, as those that `from_numpy` makes of one array have."""
    if all(map(torch.UntypedStorage.resizable, storages)):  # Torch owns them all.
        return False
    spans = sorted((each.data_ptr(), each.nbytes()) for each in storages)
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))


@functools.lru_cache(maxsize=256)
def _any_meet(views: tuple[tuple[Any, ...], ...]) -> bool:
    """Whether a written view has a byte of another. It is cached, as views of a flat buffer repeat in each call."""
    unfinished: list[_Footprint] = []
    for view in sorted(each for each in map(_Footprint._make, views) if all(each.shape)):
        unfinished = [each for each in unfinished if each.end > view.start]
        if any((each.is_written or view.is_written) and _meet(each, view) for each in unfinished):
            return True
        unfinished.append(view)
    return False


def _meet(a: _Footprint, b: _Footprint) -> bool:
    """Solves `a.start + sum(i * stride) == b.start + sum(j * stride)` for the indices, largest stride first."""
    ranges: dict[int, list[int]] = defaultdict(lambda: [0, 0])
    for stride, last in a.dims:
        ranges[stride][1] += last
    for stride, last in b.dims:
        ranges[stride][0] -= last
    return _is_reachable(b.start - a.start, sorted(((stride, *each) for stride, each in ranges.items()), reverse=True))


def _is_reachable(distance: int, dims: Sequence[tuple[int, ...]]) -> bool:
    """Whether the distance is a sum of steps. Each dim is a stride, and the fewest and the most steps that it takes."""
    if not dims:
        return distance == 0
    (stride, fewest, most), *inner = dims
    back, ahead = (sum(dim[0] * dim[side] for dim in inner) for side in (1, 2))
    steps = range(max(fewest, -((ahead - distance) // stride)), min(most, (distance - back) // stride) + 1)
    return len(steps) > _MAX_CANDIDATES or any(_is_reachable(distance - each * stride, inner) for each in steps)
