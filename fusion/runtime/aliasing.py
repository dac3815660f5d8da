"""Keeps in-place outputs right when tensors share memory, and copies those that kernels cannot read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fusion.backends.torch_internals import is_zero_tensor
from fusion.ir.values import span_bytes
from fusion.runtime.footprints import writes_meet
from fusion.runtime.launcher import Launcher


def guard_writes(launcher: Launcher, targets: Sequence[int], arguments: Sequence[Any], on_copies: Launcher) -> Launcher:
    """Wraps a launcher, so that a call runs `on_copies` instead if a tensor that it writes may overlap another."""
    spans = {slot: span_bytes(x) for slot, x in enumerate(arguments) if isinstance(x, torch.Tensor) and x.numel()}
    slots, sizes, are_apart = list(spans), tuple(spans.values()), overlap_test([*map(set(targets).__contains__, spans)])

    def run(given: Sequence[Any]) -> list[torch.Tensor]:
        if not are_apart([given[slot] for slot in slots], sizes):
            return on_copies(given)
        results = launcher(given)
        torch.autograd.graph.increment_version([given[slot] for slot in targets])
        return results

    return run


def overlap_test(is_written: Sequence[bool]) -> Callable[[Sequence[torch.Tensor], tuple[int, ...]], bool]:
    """Makes a test that no written tensor has a byte of another. It takes the tensors, and their spans in bytes."""
    data_ptr = torch.Tensor.data_ptr
    known_apart: object = None

    def are_apart(tensors: Sequence[torch.Tensor], spans: tuple[int, ...]) -> bool:
        nonlocal known_apart
        starts = [*map(data_ptr, tensors)]
        if (starts, spans) == known_apart:  # What is updated in place tends to stay where it is, call after call.
            return True
        if _overlap(zip(starts, spans, is_written, strict=True)):
            return not writes_meet(zip(tensors, is_written, strict=True))
        known_apart = starts, spans
        return True

    return are_apart


def _overlap(spans: Iterable[tuple[int, int, bool]]) -> bool:
    """True if a written span overlaps any other. Each span is a start, a size, and whether it is written."""
    end = written_end = 0
    for start, size, written in sorted(spans):
        if start < (end if written else written_end):
            return True
        end = max(end, start + size)
        written_end = start + size if written else written_end
    return False


def through_copies(run: Launcher, targets: Sequence[int]) -> Launcher:
    """Wraps a launcher to run on copies of the tensors that it writes, and to copy those back at the end."""

    def on_copies(given: Sequence[Any]) -> list[torch.Tensor]:
        copies = resolved(given)
        for slot in targets:
            copies[slot] = private_copy(given[slot])
        originals = {id(copies[slot]): given[slot] for slot in targets}
        # A returned view of an input must not change with a target that shares that input's memory.
        results = [originals.get(id(x)) if id(x) in originals else x.clone() if targets else x for x in run(copies)]
        for slot in targets:
            given[slot].detach().copy_(copies[slot])
        return results  # type: ignore[return-value]

    return on_copies


def resolved(arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with a copy in the place of each that a kernel cannot read."""
    readable = [private_copy(x) if needs_copy(x) else x for x in arguments]
    if on_gpu := [x for x, given in zip(readable, arguments) if x is not given and x.is_cuda]:
        # An ordinary launch waits for the copies to end, so that the next kernel may load one early as a steady input.
        on_gpu[0].new_ones(1)
    return readable


def needs_copy(x: object) -> bool:
    """True for a lazy negation, lazy zeros, or a view that starts inside an element, as one of a mapped file can."""
    return isinstance(x, torch.Tensor) and (x.is_neg() or is_zero_tensor(x) or x.data_ptr() % x.element_size() != 0)


def private_copy(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, so that it still matches the input's declaration."""
    span = x.detach().as_strided((span_bytes(x) // x.element_size(),), (1,))
    return torch.empty_like(span).copy_(span).as_strided(x.shape, x.stride())
