"""Finds the calls that eager refuses whatever their tensors hold, by asking eager.

Tracing checks shapes, but lets through many types, arguments and numbers that eager's kernels do not take, and those
differ between devices and versions. So each op that a kernel of ours would replace is tried once on small stand-ins.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true
from torch.fx.node import map_aggregate

from fusion.frontend.dynamo.decompositions import Decomposition, decompositions
from fusion.frontend.dynamo.internals import OpOverload, outside_tracing, tree_leaves
from fusion.frontend.dynamo.nodes import SYMBOLIC, op_name
from fusion.frontend.dynamo.ops import TABLE
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.refused_writes import refused_write
from fusion.frontend.dynamo.unused import CHECKING, DIVISIONS, KEEP, checks_data

SMALL = 8
"""Sizes up to this are kept in a stand-in. Larger ones shrink, but keep their order and their parity."""
MAX_RANGE = 1 << 20
"""The longest result of `arange` and the like to make just to see if eager would."""

_CPU = torch.device("cpu")
_PLAIN = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NEVER_TRIED = re.compile(r"backward|empty|^_unsafe|^clone$|^copy$|(?<!index)_copy$|(slice|select|strided)_scatter")
"""The names of the ops that trust their arguments, or that tracing checks as well as eager does."""


class Refused(Exception):
    """Eager refuses an op of the graph that is being traced."""


class Refusals:
    """Watches one trace. It sees the program's own ops, and not the pieces of their decompositions."""

    def __init__(self) -> None:
        self._first: Refused | None = None
        self._verdicts: dict[str, Exception | None] = {}
        self._is_nested = False

    def decompositions(self) -> dict[Any, Decomposition]:
        return {op: functools.partial(self._trace, op) for op in (*_watched_ops(), *decompositions())}

    def try_writes(self, module: fx.GraphModule) -> None:
        """Tracing makes in-place ops and those with `out` functional, so they are tried as Dynamo's graph has them."""
        for node in module.graph.nodes:
            if self._first is None and (error := refused_write(node)) is not None:
                self._first = Refused(f"eager refuses {op_name(node)}: {error}")

    def raise_first(self) -> None:
        if self._first is not None:
            raise self._first

    def _trace(self, op: OpOverload, /, *arguments: Any, **options: Any) -> Any:
        decomposition = decompositions().get(op)
        if self._is_nested:
            return decomposition(*arguments, **options) if decomposition else NotImplemented
        if self._first is None and _is_tried(op):
            self._ask_eager(op, {**dict(zip((each.name for each in op._schema.arguments), arguments)), **options})
        self._is_nested = True
        try:
            result = decomposition(*arguments, **options) if decomposition else NotImplemented
            if checks_data(op, arguments):
                result = op(*arguments, **options) if result is NotImplemented else result
                KEEP(tree_leaves(result)[0])
            return result
        finally:
            self._is_nested = False

    def _ask_eager(self, op: OpOverload, arguments: dict[str, Any]) -> None:
        if (call := _Call.of(op, arguments)) is None:
            return
        if (error := self._verdict(call)) is not None:
            self._first = Refused(f"eager refuses {op}: {error}")
            for each in tree_leaves(arguments):  # The graph must not serve other sizes, which eager may take.
                for number in each.shape if isinstance(each, torch.Tensor) else [each]:
                    if isinstance(number, SYMBOLIC) and number.node.hint is not None:
                        guard_scalar(number)
            return
        for name, number in arguments.items():
            if isinstance(number, torch.SymInt | torch.SymFloat) and name not in _size_arguments(op):
                self._bound(call, name, number)

    def _bound(self, call: _Call, name: str, number: torch.SymInt | torch.SymFloat) -> None:
        """Keeps a number that varies out of the ranges that eager refuses: by a guard, or if it is data, a check."""
        for low, high in _doubtful_ranges(call.dtypes, is_integer=isinstance(number, torch.SymInt)):
            is_inside = (number >= low) & (number <= high)
            if statically_known_true(torch.sym_not(is_inside)):
                continue
            if (error := self._verdict(call.given(name, low if low >= 0 else high))) is None:
                continue
            if number.node.hint is None:
                aten._assert_scalar(torch.sym_not(is_inside), f"{call.op} refuses this `{name}`: {error}")
            else:
                guard_scalar(is_inside)

    def _verdict(self, call: _Call) -> Exception | None:
        """Eager's error. A CPU is asked first, as a GPU would load a kernel, and the last word has the true sizes."""
        if (key := repr(call)) not in self._verdicts:
            small, error = call.shrunk(), None
            for attempt in (small.on(_CPU), small, call) if call.cpu_speaks_for_gpu else (small, call):
                if (error := attempt.error()) is None:
                    break
            self._verdicts[key] = error
        return self._verdicts[key]


@dataclass(frozen=True)
class _Operand:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class _Call:
    """An op and its arguments by name, with plain numbers, and an `_Operand` for each tensor."""

    op: OpOverload
    arguments: dict[str, Any]

    @staticmethod
    def of(op: OpOverload, arguments: dict[str, Any]) -> _Call | None:
        """None if stand-ins cannot tell what eager would do."""
        masks = (x for x in arguments.get("indices") or () if x is not None) if _takes_masks(op) else ()
        if any(x.dtype in (torch.bool, torch.uint8) for x in masks) or not all(map(_is_plain, tree_leaves(arguments))):
            return None
        call = _Call(op, dict(map_aggregate(arguments, _described)))
        return call if call.device.type == "cpu" or (call.device.type == "cuda" and torch.cuda.is_available()) else None

    @property
    def operands(self) -> list[_Operand]:
        return [x for x in tree_leaves(self.arguments) if isinstance(x, _Operand)]

    @property
    def device(self) -> torch.device:
        devices = (*(x.device for x in self.operands), self.arguments.get("device") or _CPU)
        return next((device for device in devices if device.type != "cpu"), _CPU)

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {*(x.dtype for x in self.operands), self.arguments.get("dtype") or torch.float32}

    @property
    def cpu_speaks_for_gpu(self) -> bool:
        """Whether the call is on a GPU, which takes it if a CPU does. Some of its kernels take only floats."""
        is_usual = torch.Tag.pointwise in self.op.tags or all(x.dtype in _FLOATS for x in self.operands[:1])
        return self.device.type == "cuda" and is_usual

    def given(self, name: str, value: Any) -> _Call:
        return _Call(self.op, {**self.arguments, name: value})

    def map(self, function: Callable[[Any], Any]) -> _Call:
        return _Call(self.op, dict(map_aggregate(self.arguments, function)))

    def on(self, device: torch.device) -> _Call:
        moved = self.map(lambda x: dataclasses.replace(x, device=device) if isinstance(x, _Operand) else x)
        return moved.given("device", device) if "device" in self.arguments else moved

    def shrunk(self) -> _Call:
        if self.op.overloadpacket is aten.native_group_norm:  # It trusts the sizes that it is told.
            return self
        lists = {name: x for name, x in self.arguments.items() if name in _size_arguments(self.op) and _is_list(x)}
        sizes = {size for each in (*lists.values(), *(x.shape for x in self.operands)) for size in each}
        large = enumerate(sorted(size for size in sizes if size > SMALL), 1)
        small = {size: min(size, SMALL + 2 * rank + size % 2) for rank, size in large}

        def shrink(each: Any) -> tuple[int, ...]:
            return tuple(small.get(size, size) for size in each)

        call = self.map(lambda x: dataclasses.replace(x, shape=shrink(x.shape)) if isinstance(x, _Operand) else x)
        return _Call(self.op, {**call.arguments, **{name: shrink(each) for name, each in lists.items()}})

    def error(self) -> Exception | None:
        """Zeros are valid as indices, probabilities and masks, and ones as divisors."""
        fill = int(self.op.overloadpacket in DIVISIONS)

        def stand_in(x: Any) -> Any:
            return torch.full(x.shape, fill, dtype=x.dtype, device=x.device) if isinstance(x, _Operand) else x

        gpus = [self.device] * (self.device.type == "cuda")
        draws = torch.Tag.nondeterministic_seeded in self.op.tags
        with outside_tracing(), torch.random.fork_rng(gpus, enabled=draws), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                if not self._is_long_range():
                    self.op(**self.map(stand_in).arguments)
            except (RuntimeError, IndexError, TypeError, ValueError, OverflowError) as error:
                # Our kernels may be deterministic where eager's are not, and need less memory.
                is_excused = "deterministic" in str(error) or is_out_of_memory(error)
                return None if is_excused else error.with_traceback(None)
        return None

    def _is_long_range(self) -> bool:
        is_range = self.op.overloadpacket in (aten.arange, aten.linspace, aten.logspace, aten.eye, aten.hann_window)
        return is_range and not self.operands and self.op(**{**self.arguments, "device": "meta"}).numel() > MAX_RANGE


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


@functools.cache
def _watched_ops() -> list[OpOverload]:
    overloads = (getattr(packet, name) for packet in {*TABLE, *CHECKING} for name in packet.overloads())
    return [op for op in overloads if not op.is_view and not op._schema.is_mutable]


@functools.cache
def _is_tried(op: OpOverload) -> bool:
    is_replaced = op.namespace == "aten" and (op.overloadpacket in TABLE or op in decompositions())
    return is_replaced and not (op.is_view or op._schema.is_mutable or _NEVER_TRIED.search(op.overloadpacket.__name__))


@functools.cache
def _size_arguments(op: OpOverload) -> set[str]:
    """The arguments that are sizes or dims, and no element's value."""
    return {each.name for each in op._schema.arguments if "int" in str(each.type)}


def _takes_masks(op: OpOverload) -> bool:
    return op.overloadpacket in (aten.index, aten.index_put)


def _is_list(x: object) -> bool:
    return isinstance(x, list | tuple)


def _is_plain(x: object) -> bool:
    """Whether it can be made anew, unlike a generator, a sparse tensor, or one whose size depends on data."""
    if isinstance(x, torch.Tensor):
        return x.layout is torch.strided and all(isinstance(n, int) or n.node.hint is not None for n in x.shape)
    return isinstance(x, (*_PLAIN, *SYMBOLIC))


def _described(x: Any) -> Any:
    """A number that depends on data is taken to be 1, which any op accepts."""
    if isinstance(x, torch.Tensor):
        return _Operand(tuple(map(_described, x.shape)), x.dtype, x.device)
    return x.node.pytype(1 if x.node.hint is None else x.node.hint) if isinstance(x, SYMBOLIC) else x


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
