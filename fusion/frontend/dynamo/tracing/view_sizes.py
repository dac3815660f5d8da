"""Keeps the dynamic sizes of a view from growing with each write through it.

Torch derives a view's sizes from its source's, so `[a, b]` viewed as `[4096, 2]` has `a * b // 4096` columns. Tracing
takes each write back to the source and on to a new view, which nests that expression twice more, and sympy's time
grows exponentially with the depth.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true, sym_eq

from fusion.frontend.dynamo.internals import fake_implementations, make_contiguous_strides_for
from fusion.frontend.dynamo.ops.table import aten


@contextmanager
def views_with_given_sizes() -> Iterator[None]:
    """Inside the block, a view of a contiguous tensor is traced with the very sizes that it was given."""
    views = aten.view.default, aten._unsafe_view.default
    theirs = {op: fake_implementations[op] for op in views if op in fake_implementations}
    fake_implementations.update({op: functools.partial(_view, each) for op, each in theirs.items()})
    try:
        yield
    finally:
        fake_implementations.update(theirs)


def _view(theirs: Callable[..., Any], mode: Any, op: Any, x: torch.Tensor, shape: Sequence[Any]) -> Any:
    """Torch's own view comes first, as it checks the sizes and adds the guards under which the two are equal."""
    view = theirs(mode, op, x, shape)
    given = [derived if statically_known_true(size == -1) else size for size, derived in zip(shape, view.shape)]
    is_spelled_alike = all(str(a) == str(b) for a, b in zip(view.shape, given))
    if is_spelled_alike or has_free_unbacked_symbols((x, given)):
        return view
    is_contiguous = statically_known_true(sym_eq(x.stride(), make_contiguous_strides_for(x.shape)))
    return view.as_strided(given, make_contiguous_strides_for(given)) if is_contiguous else view
