"""Runs the variant of a backward graph that suits the gradients which have arrived, and fills none with zeros."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from fusion.frontend.dynamo.internals import (
    autograd_function_of,
    gradient_shape,
    is_leaf_without_hooks,
    materialize_for_compiled_autograd,
)
from fusion.frontend.dynamo.nodes import example, memory_order, method_name, returned
from fusion.frontend.dynamo.passes.zeros import evaluate_size, size_text, symbol_arguments, tangents
from fusion.frontend.dynamo.running.wrapper import Boxed

Absent: TypeAlias = tuple[int, ...]
"""The positions of the arguments of a backward graph that are gradients which have not arrived."""

MAX_VARIANTS = 8
"""The number of variants of one backward graph that are compiled. Any further pattern of gradients is given zeros."""

_COMPILING = threading.RLock()


@dataclass(frozen=True)
class _Unreached:
    """Stands for the gradient of an input that only absent gradients reach."""

    dtype: torch.dtype
    device: torch.device
    is_none_in_eager: bool


class Variant(NamedTuple):
    """The function of a specialised backward graph, and the results that it no longer computes, by position."""

    run: Boxed
    unreached: dict[int, _Unreached]


def has_custom_functions(module: fx.GraphModule) -> bool:
    """Whether Dynamo's graph calls an `autograd.Function`, to which eager gives zeros for absent gradients."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return any(method_name(node) == "autograd_function_apply" for graph in graphs for node in graph.nodes)


def unreached_results(general: fx.Graph, specialised: fx.Graph, *, are_none_in_eager: bool) -> dict[int, _Unreached]:
    """The gradients that a backward graph computes, and that its specialised copy does not."""
    pairs = enumerate(zip(returned(general), returned(specialised), strict=True))
    dropped = {position: example(node) for position, (node, kept) in pairs if node is not None and kept is None}
    return {position: _Unreached(x.dtype, x.device, are_none_in_eager) for position, x in dropped.items()}


class _Zeros:
    """Makes zeros for one tangent, whose sizes may be symbolic."""

    def __init__(self, like: torch.Tensor) -> None:
        self._sizes, self._order = [size_text(size) for size in like.shape], memory_order(like)
        self._dtype, self._device = like.dtype, like.device

    def __call__(self, symbols: dict[str, int]) -> torch.Tensor:
        shape = [evaluate_size(size, **symbols) for size in self._sizes]
        return torch.empty_permuted(shape, self._order, dtype=self._dtype, device=self._device).zero_()


class BackwardPass:
    """The variants of one backward graph. It is called with None for each gradient that has not arrived."""

    def __init__(self, graph: fx.Graph, provide: Callable[[Absent], Variant | None]) -> None:
        self.provide = provide
        """Compiles or loads a variant, if it can. A pickle holds a function that has none."""
        self.variants: dict[Absent, Variant] = {}
        given = graph.find_nodes(op="placeholder")
        self._zeros = {position: _Zeros(example(given[position])) for position in tangents(graph)}
        self._symbols = {name: given.index(node) for name, node in symbol_arguments(graph).items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "provide": _no_variant}

    def __call__(self, arguments: list[Any]) -> Any:
        absent = tuple([position for position in self._zeros if arguments[position] is None])
        if (variant := self.variants.get(absent) or self._new_variant(absent)) is None:
            symbols = {name: arguments[position] for name, position in self._symbols.items()}
            for position in absent:
                arguments[position] = self._zeros[position](symbols)
            return self(arguments)
        for position in reversed(absent):
            del arguments[position]
        results = variant.run(arguments)
        return [variant.unreached.get(*each) for each in enumerate(results)] if variant.unreached else results

    def _new_variant(self, absent: Absent) -> Variant | None:
        with _COMPILING:
            is_wanted = absent not in self.variants and (not absent or len(self.variants) < MAX_VARIANTS)
            if is_wanted and (variant := self.provide(absent)) is not None:
                self.variants[absent] = variant
            return self.variants.get(absent)

    def stop_materializing(self) -> None:
        """Has the autograd function that AOTAutograd has made around this pass leave absent gradients as None."""
        if (function := autograd_function_of(self)) is None:
            return
        forward, backward = function.forward, function.backward

        def forward_without_zeros(ctx: Any, *arguments: Any) -> Any:
            ctx.set_materialize_grads(False)
            return forward(ctx, *arguments)

        def backward_without_zeros(ctx: Any, *gradients: Any) -> Any:
            results = backward(ctx, *gradients)
            return _settled(ctx, results) if _Unreached in map(type, results) else results

        function.forward = staticmethod(forward_without_zeros)
        untraced = torch.compiler.disable(backward_without_zeros)  # type: ignore[no-untyped-call]
        function.backward = staticmethod(untraced)
        materialize_for_compiled_autograd(function)


def _no_variant(_: Absent) -> None:
    return None


def _settled(ctx: Any, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gives an unreached parameter None, as eager does, and any other unreached input zeros.

    Autograd would pass None on to the hooks of a tensor and of those behind it, which eager does not call at all.
    """
    edges = (edge for edge in ctx.next_functions if edge[0] is not None)

    def settle(gradient: Any, edge: tuple[Any, int] | None) -> Any:
        if not isinstance(gradient, _Unreached):
            return gradient
        if edge is None or (gradient.is_none_in_eager and is_leaf_without_hooks(edge[0])):
            return None
        return torch.zeros(gradient_shape(*edge), dtype=gradient.dtype, device=gradient.device)

    needs = zip(gradients, ctx.needs_input_grad, strict=True)
    return tuple(settle(gradient, next(edges) if is_needed else None) for gradient, is_needed in needs)
