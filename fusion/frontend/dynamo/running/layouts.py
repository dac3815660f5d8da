"""Works out the layout of each variable of a graph's function, and where each view lies in its base."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from fusion.frontend.dynamo.importing.sizes import Sizes
from fusion.frontend.dynamo.internals import outside_tracing
from fusion.frontend.dynamo.nodes import example, first
from fusion.frontend.dynamo.ops import Unsupported
from fusion.frontend.dynamo.running.script import Layout, Place
from fusion.ir import Scalar
from fusion.ir.arithmetic import symbols
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ONE, ZERO, as_index


class Layouts:
    """The layouts of the variables whose sizes follow from the graph's arguments."""

    def __init__(self, sizes: Sizes, given: Container[str], *, are_stable: bool) -> None:
        """`given` has the names of the arguments' sizes. If an op may change a tensor's layout, none is known."""
        self._sizes, self._given, self._are_stable = sizes, given, are_stable
        self.known: dict[str, Layout] = {}
        self.places: dict[str, Place] = {}
        self.extents: dict[Scalar, str] = {}
        self._shared: dict[Layout, Layout] = {}
        self._is_true_view: Callable[..., bool] = functools.cache(self._try_view)

    def are_given(self, sizes: Iterable[Scalar]) -> bool:
        """Whether the arguments decide these sizes."""
        for x in (x for size in sizes for x in symbols(size) if x not in self.extents):
            text = self._sizes.arguments[x]
            if not isinstance(text, str) or any(name not in self._given for name in re.findall(r"sym\d+", text)):
                return False
            self.extents[x] = text
        return True

    def expect(self, name: str, layout: Layout | None) -> None:
        if layout is not None and self._are_stable and self.are_given([*layout.shape, *layout.strides]):
            self.known[name] = self._shared.setdefault(layout, layout)

    def traced(self, fake: Any) -> Layout | None:
        """The layout that tracing gave a value, unless it is no plain tensor."""
        if not isinstance(fake, torch.Tensor) or fake.layout is not torch.strided or fake.is_nested or fake.is_neg():
            return None
        try:
            shape, strides = (tuple(map(self._sizes.extent, each)) for each in (fake.shape, fake.stride()))
        except Unsupported:
            return None
        misalignment = self._sizes.hint(fake.storage_offset()) * fake.itemsize % VECTOR_BYTES
        return Layout(shape, strides, fake.dtype, fake.device, misalignment)

    def as_pairs(self, fake: torch.Tensor) -> Layout | None:
        """The layout of `view_as_real` of a complex tensor."""
        if (whole := self.traced(fake)) is None:
            return None
        shape, strides = (*whole.shape, as_index(2)), (*(2 * each for each in whole.strides), ONE)
        return whole._replace(shape=shape, strides=strides, dtype=fake.dtype.to_real())

    def place(self, name: str, source: str, layout: Layout, offset: Scalar = ZERO) -> None:
        """Notes that `name` has this layout, and starts `offset` elements after `source`."""
        base, start = self.places.get(source) or (source, ZERO)
        bytes_on = self._sizes.typical(offset) * layout.dtype.itemsize
        self.expect(name, layout._replace(misalignment=(self.known[source].misalignment + bytes_on) % VECTOR_BYTES))
        if name in self.known:
            self.places[name] = Place(base, start + offset)

    def place_view(self, name: str, node: Node, source: str, op: Callable[..., Any]) -> None:
        """Notes where a view lies, if `op` really gives the layout that was traced.

        A pass may have given the view another source since, so the op is tried on a tensor that has no memory.
        """
        viewing, index = (first(node), node.args[1]) if node.target is operator.getitem else (node, None)
        fake, whole = example(node), self.known[source]
        if (layout := self.traced(fake)) is None or layout.dtype != whole.dtype or fake.is_complex():
            return
        try:
            offset = self._sizes.extent(fake.storage_offset() - example(first(viewing)).storage_offset())
            arguments = map_arg((viewing.args[1:], tuple(viewing.kwargs.items())), self._hint)
        except Unsupported:
            return
        if self.are_given([offset]) and self._is_true_view(op, arguments, index, whole, layout, offset):
            self.place(name, source, layout, offset)

    def _hint(self, node: Node) -> int:
        if not isinstance(value := example(node), torch.SymInt | int):
            raise Unsupported("a view takes more than sizes")
        return self._sizes.hint(value)

    def _try_view(
        self, op: Callable[..., Any], arguments: Any, index: Any, whole: Layout, layout: Layout, offset: Scalar
    ) -> bool:
        numbers = self._sizes.typical.all
        with outside_tracing():
            source = without_memory(numbers(whole.shape), numbers(whole.strides), whole.dtype)
            try:
                view = op(source, *arguments[0], **dict(arguments[1]))
            except (RuntimeError, IndexError):
                return False
        view = view if index is None else view[index]
        strides = zip(layout.shape, view.stride(), numbers(layout.strides))
        return (
            view.untyped_storage() is source.untyped_storage()
            and view.numel() > 0
            and (view.shape, view.storage_offset()) == (numbers(layout.shape), self._sizes.typical(offset))
            and all(found == traced or extent is ONE for extent, found, traced in strides)
        )


def without_memory(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int = 0) -> torch.Tensor:
    """A meta tensor with this layout."""
    return torch.empty(0, dtype=dtype, device="meta").as_strided(shape, strides, offset)
