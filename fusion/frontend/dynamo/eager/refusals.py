"""Finds the calls that eager refuses whatever their tensors hold, by asking eager.

Tracing checks shapes, but lets through many types, arguments and numbers that eager's kernels do not take, and those
differ between devices and versions. So each op that a kernel of ours would replace gets one `Trial`.
"""

from __future__ import annotations

import functools
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from fusion.backends.torch_internals import named_arguments
from fusion.frontend.dynamo.eager.refused_writes import refused_write
from fusion.frontend.dynamo.eager.trials import Trial
from fusion.frontend.dynamo.internals import OpOverload, is_plain_example, outside_tracing, tree_leaves
from fusion.frontend.dynamo.nodes import SYMBOLIC
from fusion.frontend.dynamo.ops import TABLE
from fusion.frontend.dynamo.ops.complex_ops import COMPLEX
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.tracing.decompositions import Decomposition, decompositions
from fusion.frontend.dynamo.tracing.unused import CHECKING, DIVISIONS, KEEP, checks_data

MAX_RANGE = 1 << 20
"""A call of `arange` or a similar op is not tried in eager if its result has more elements than this."""

_RANGES = (aten.arange, aten.linspace, aten.logspace, aten.eye, aten.hann_window)
_NEVER_TRIED = re.compile(r"backward|empty|^_unsafe|^clone$|^copy$|(?<!index)_copy$|(slice|select|strided)_scatter")
"""The names of the ops that trust their arguments, or that tracing checks as well as eager does."""
_DECOMPOSED_EARLY = (
    *(F.interpolate, F.upsample, F.upsample_nearest, F.upsample_bilinear, F.max_pool1d, F.one_hot),
    *(F.multi_margin_loss, F.multilabel_margin_loss, F.hardshrink, F.softshrink, torch.max_pool1d, "hardshrink"),
)
"""The targets in Dynamo's graph whose own ops are gone before a table of decompositions is consulted."""


class Refused(Exception):
    """Eager refuses an op of the graph that is being traced."""


class Refusals:
    """Watches one trace. It sees the program's own ops, and not the pieces of their decompositions."""

    def __init__(self) -> None:
        self._first: Refused | None = None
        self._verdicts: dict[str, Exception | None] = {}
        self._is_nested = False

    def try_calls(self, module: fx.GraphModule) -> None:
        """Tries the calls of Dynamo's graph that tracing would hide, such as the in-place ops that it rewrites."""
        graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
        for node in (node for graph in graphs for node in graph.nodes):
            if self._first is None and (error := refused_write(node) or self._refused_function(node)) is not None:
                examples = [each.meta.get("example_value") for each in node.all_input_nodes]
                self._refuse(node.name, error, examples)

    def decompositions(self) -> dict[Any, Decomposition]:
        """The table of decompositions for tracing, in which each op is tried before it is decomposed."""
        return {op: functools.partial(self._trace, op) for op in (*_watched_ops(), *decompositions())}

    def raise_first(self) -> None:
        """Raises `Refused` for the first call that eager has refused, if there is one."""
        if self._first is not None:
            raise self._first

    def _refused_function(self, node: fx.Node) -> Exception | None:
        result: Any = node.meta.get("example_value")
        if node.target not in _DECOMPOSED_EARLY or not is_plain_example(result):
            return None
        given = fx.map_arg({**dict(enumerate(node.args)), **node.kwargs}, lambda each: each.meta.get("example_value"))
        function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
        if (trial := Trial.of(function, given, set(given))) is None:
            return None
        is_autocast = result.is_floating_point() and any(
            x.dtype.is_floating_point and x.dtype != result.dtype for x in trial.operands
        )
        return None if is_autocast else self._verdict(trial)

    def _trace(self, op: OpOverload, /, *arguments: Any, **options: Any) -> Any:
        decomposition = decompositions().get(op)
        if self._is_nested:
            return decomposition(*arguments, **options) if decomposition else NotImplemented
        if self._first is None and _is_tried(op):
            self._try_op(op, named_arguments(op, arguments, options))
        self._is_nested = True
        try:
            result = decomposition(*arguments, **options) if decomposition else NotImplemented
            if checks_data(op, arguments):
                result = op(*arguments, **options) if result is NotImplemented else result
                KEEP(tree_leaves(result)[0])
            return result
        finally:
            self._is_nested = False

    def _try_op(self, op: OpOverload, arguments: dict[str, Any]) -> None:
        if (trial := _trial_of(op, arguments)) is None:
            return
        if (error := self._verdict(trial)) is not None:
            self._refuse(str(op), error, arguments)
            return
        for name, number in arguments.items():
            is_value = "int" not in _types(op)[name] and op.overloadpacket not in _RANGES
            if is_value and isinstance(number, torch.SymInt | torch.SymFloat):
                self._bound(trial, name, number)

    def _refuse(self, name: str, error: Exception, arguments: Any) -> None:
        """Notes a refusal, and guards the graph against other sizes and numbers, which eager may accept."""
        self._first = Refused(f"eager refuses {name}: {error}")
        for each in tree_leaves(arguments):
            for number in each.shape if isinstance(each, torch.Tensor) else [each]:
                if isinstance(number, SYMBOLIC) and number.node.hint is not None:
                    guard_scalar(number)

    def _bound(self, trial: Trial, name: str, number: torch.SymInt | torch.SymFloat) -> None:
        """Keeps a number that varies out of the ranges that eager refuses: by a guard, or if it is data, a check."""
        dtypes = {*(x.dtype for x in trial.operands), trial.arguments.get("dtype") or torch.float32}
        for low, high in _doubtful_ranges(dtypes, is_integer=isinstance(number, torch.SymInt)):
            is_outside = torch.sym_not((number >= low) & (number <= high))  # type: ignore[no-untyped-call]
            if statically_known_true(is_outside):
                continue
            if (error := self._verdict(trial.given(name, low if low >= 0 else high))) is None:
                continue
            if number.node.hint is None:
                aten._assert_scalar(is_outside, f"{trial.function} refuses this `{name}`: {error}")
            else:
                guard_scalar(is_outside)

    def _verdict(self, trial: Trial) -> Exception | None:
        if (key := repr(trial)) not in self._verdicts:  # Unlike `==`, the text keeps 1, 1.0 and True apart.
            self._verdicts[key] = trial.refusal()
        return self._verdicts[key]


@functools.cache
def _watched_ops() -> list[OpOverload]:
    overloads = (getattr(packet, name) for packet in {*TABLE, *COMPLEX, *CHECKING} for name in packet.overloads())
    return [op for op in overloads if not op.is_view and not op._schema.is_mutable]


@functools.cache
def _is_tried(op: OpOverload) -> bool:
    has_row = op.overloadpacket in TABLE or op.overloadpacket in COMPLEX
    is_replaced = op.namespace == "aten" and (has_row or op in decompositions())
    return is_replaced and not (op.is_view or op._schema.is_mutable or _NEVER_TRIED.search(op.overloadpacket.__name__))


@functools.cache
def _types(op: OpOverload) -> dict[str, str]:
    return {each.name: str(each.type) for each in op._schema.arguments}


def _trial_of(op: OpOverload, arguments: dict[str, Any]) -> Trial | None:
    """The trial of one call, or None if stand-ins cannot tell what eager would do, or would be too large."""
    packet = op.overloadpacket
    indices = arguments["indices"] if packet in (aten.index, aten.index_put) else ()
    if any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in indices):
        return None
    if packet is aten.repeat_interleave:  # Only the real counts add up to that size.
        arguments = {**arguments, "output_size": None}
    if (trial := Trial.of(op, arguments, [name for name, kind in _types(op).items() if "List[int]" in kind])) is None:
        return None
    if packet is aten.native_group_norm:  # It trusts the sizes that it is told, so they must shrink in step.
        x = replace(trial.arguments["input"], shape=(1, trial.arguments["C"], 2))
        return replace(trial, arguments={**trial.arguments, "input": x, "N": 1, "HxW": 2}, sizes=None)
    if packet in _RANGES and not trial.operands:
        with outside_tracing():
            if op(**trial.given("device", "meta").arguments).numel() > MAX_RANGE:
                return None
    return replace(trial, fill=1) if packet in DIVISIONS else trial


def _doubtful_ranges(dtypes: set[torch.dtype], *, is_integer: bool) -> Iterator[tuple[Any, Any]]:
    """Closed ranges of numbers, of which an op refuses all or none: negatives, zero, and those that overflow a type."""
    most = sys.maxsize if is_integer else sys.float_info.max

    def beyond(limit: float) -> Any:
        return int(limit) + 1 if is_integer else math.nextafter(limit, math.inf)

    yield -most, -beyond(0)
    yield (0, 0) if is_integer else (0.0, 0.0)
    for dtype in dtypes:
        if dtype is not torch.bool and not dtype.is_complex:
            limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
            if limits.max < most:
                yield beyond(limits.max), most
                yield -most, -beyond(limits.max + (not dtype.is_floating_point))
