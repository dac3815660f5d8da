"""Says whether strided tensors have a byte in common. Those that interleave, like the halves of a KV cache, do not."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

_MAX_CANDIDATES = 16
"""Views of one tensor leave two or three indices to try in each dim. Layouts that leave more count as overlapping."""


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


def writes_meet(tensors: Iterable[tuple[torch.Tensor, bool]]) -> bool:
    """Whether a written tensor has a byte of another. Each tensor comes with whether it is written."""
    return _any_meet(tuple((x.data_ptr(), x.shape, x.stride(), x.itemsize, writes) for x, writes in tensors))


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
