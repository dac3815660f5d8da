"""Composes a window's steps into one graph of both passes, and cuts that into stages at what the steps saved.

Stages exchange tensors by name. To those of the arguments come `output`, `saved.3`, `0.weight.grad` and the like. The
arrays of a quantised `x` are `x#0`, `x#1` and so on.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from fusion.ir import DataType, Graph, Output, Tensor
from fusion.ir.formats.bitwise import op
from fusion.ir.passes.verify import verify
from fusion.ir.primitives import cast, copy, placeholder, reshape
from fusion.ir.scalar import ONE, as_index, symbol
from fusion.ir.subgraph import cut_out
from fusion.ir.tensor import Copy, Input, Permute, Shape
from fusion.nn.forms import Encoding
from fusion.nn.op_defs import Quantize
from fusion.nn.op_defs.common import wide
from fusion.nn.schemes import Encoded, Encoder
from fusion.nn.signatures import ANY, Argument, Signature
from fusion.nn.tape import ADD_TO_MAIN_GRAD, GRADIENT, OVERWRITE_MAIN_GRAD, Backward, OpContext, Tape, Value

ROWS = symbol("rows", low=0)
FORWARD, BACKWARD = "forward", "backward"


@dataclass(frozen=True, eq=False)
class PassGraph:
    graph: Graph
    """It takes what is read, what is written, and then the number of rows."""
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    results: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class FusionGroup:
    passes: dict[str, PassGraph]
    """The forward pass, any backward pass, and each gradient that is put off, under the name of its parameter."""
    output: Tensor
    encoding: Encoding | None
    checks: dict[str, str]
    """The results that must be true, each with its rule."""
    listed: dict[str, int]
    """The names that stand for a tensor for each group, and how many groups there are."""


@functools.lru_cache(maxsize=512)
def trace(signature: Signature) -> FusionGroup:
    """Raises `ValueError` if a step does not fit its input."""
    cutter = _Cutter()
    tape = Tape(signature.settings, {})
    for argument in signature.arguments:
        tape.tensors[argument.name] = tape.tensors.get(argument.same_as or "") or cutter.declare(argument)
    y, backwards = tape.tensors["input"], []
    for number, op_def in enumerate(signature.op_defs):
        y, backward = op_def.forward(y, OpContext(tape, f"{number}."))
        backwards.append(backward)
    results, encoding = _results(y, signature)
    checks = {f"check.{number}": check for number, check in enumerate(tape.checks.values())}
    results |= {name: verdict for name, (verdict, _) in checks.items()}
    writes, tape.writes = tape.writes, {}
    wanted = [argument for argument in signature.arguments if argument.wants_gradient]
    passes = _backward_passes(cutter, tape, wanted, y.dense, backwards) if wanted else {}
    passes = {FORWARD: cutter.cut(results | cutter.needed(tape.saved), writes, ()), **passes}
    return FusionGroup(passes, y.dense, encoding, {name: rule for name, (_, rule) in checks.items()}, cutter.listed)


def _backward_passes(
    cutter: _Cutter, tape: Tape, wanted: list[Argument], output: Tensor, backwards: list[Backward]
) -> dict[str, PassGraph]:
    gradient = Value(cutter.input("output.grad", output.shape, output.dtype))
    earliest = min(0 if x.name == "input" else int(x.name.partition(".")[0]) for x in wanted)
    for backward in reversed(backwards[earliest:]):
        gradient = backward(gradient)
    tape.gradients["input"] = gradient.dense
    passes: dict[str, PassGraph] = {}
    results: dict[str, Tensor] = {}
    kept = [x for delayed_operands in tape.delayed_operands.values() for x in delayed_operands if x not in tape.saved]
    for argument in wanted:
        returned, written = _route_gradient(tape, argument)
        if argument.name in tape.delayed_operands:
            passes[argument.name] = cutter.cut(returned, written, [*tape.saved, *kept])
        else:
            results |= returned
            tape.writes |= written
    # The host finds the scaling state that it must update by its scale, which calibration would not read.
    scales = [x.dense for name, x in tape.tensors.items() if name.endswith(f".{GRADIENT}.scale")]
    return {BACKWARD: cutter.cut(results | cutter.needed(kept), tape.writes, tape.saved, scales), **passes}


def _route_gradient(tape: Tape, argument: Argument) -> tuple[dict[str, Tensor], dict[Tensor, Tensor]]:
    """A gradient as a result, or as a write."""
    gradient = tape.gradients[argument.name]
    if main_grad := tape.tensors.get(f"{argument.name}.{ADD_TO_MAIN_GRAD}"):
        return {}, {main_grad.dense: cast(op("add", wide(main_grad.dense), wide(gradient)), main_grad.dense.dtype)}
    if main_grad := tape.tensors.get(f"{argument.name}.{OVERWRITE_MAIN_GRAD}"):
        return {}, {main_grad.dense: cast(gradient, main_grad.dense.dtype)}
    return {f"{argument.name}.grad": cast(gradient, DataType[argument.dtype])}, {}


def _results(y: Value, signature: Signature) -> tuple[dict[str, Tensor], Encoding | None]:
    last = signature.op_defs[-1]
    if not (signature.returns_encoded and isinstance(last, Quantize) and y.rowwise):
        return {"output": y.dense}, None
    arrays = y.rowwise.arrays + (y.columnwise.arrays if y.columnwise and last.with_columnwise else [])
    return {f"output#{number}": x for number, x in enumerate(arrays)}, Encoding(y.rowwise.scheme, last.with_columnwise)


class _Cutter:
    """Later stages are cut first, as they decide what the earlier ones must keep."""

    def __init__(self) -> None:
        self.listed: dict[str, int] = {}
        self._names: dict[Tensor, str] = {}

    def input(self, name: str, shape: Shape, dtype: DataType) -> Tensor:
        x = placeholder(shape, dtype)
        self._names[x] = name
        return x

    def declare(self, argument: Argument) -> Value:
        shape, dtype = tuple(ROWS if size == ANY else as_index(size) for size in argument.shape), argument.dtype
        if argument.encoding is None:
            return Value(self._array(argument, argument.name, shape, DataType[dtype]))
        names = (f"{argument.name}#{number}" for number in itertools.count())

        def like(x: Tensor | None) -> Tensor | None:
            if x is None or not (argument.is_listed and x.rank == 1):
                return None if x is None else self._array(argument, next(names), x.shape, x.dtype)
            return reshape(self._array(argument, next(names), (*x.shape, ONE), x.dtype), x.shape)

        def given(x: Encoded) -> Encoded:
            values = like(x.values)
            assert values is not None
            return Encoded(x.scheme, values, like(x.scales), like(x.factor))

        encoder = Encoder(argument.encoding.scheme, placeholder(shape, DataType[dtype]))
        rowwise = given(encoder.rowwise())
        columnwise = given(encoder.columnwise()) if argument.encoding.has_columnwise else None
        return Value(cast(decoded := rowwise.decoded(shape), DataType[dtype]), rowwise, columnwise, decoded)

    def _array(self, argument: Argument, name: str, shape: Shape, dtype: DataType) -> Tensor:
        if argument.is_listed:
            self.listed[name] = argument.shape[0]
        return self.input(name, shape, dtype)

    def needed(self, values: Iterable[Tensor]) -> dict[str, Tensor]:
        """Those that a later stage reads, and that the caller does not have already."""
        return {self._names[x]: x for x in values if x in self._names and not isinstance(x, Input)}

    def cut(
        self,
        results: Mapping[str, Tensor],
        writes: Mapping[Tensor, Tensor],
        saved: Iterable[Tensor],
        also_read: Iterable[Tensor] = (),
    ) -> PassGraph:
        new = cut_out([*writes, *results.values(), *writes.values(), *also_read], set(saved))
        for x in new.reads:
            self._names.setdefault(x, f"saved.{len(self._names)}")
        reads = [x for x in new.reads if x not in writes]
        outputs = [Output(_laid_out(new[x])) for x in results.values()]
        outputs += (Output(new[x], target, returned=False) for target, x in enumerate(writes.values(), len(reads)))
        graph = replace(new, reads=(*reads, *writes)).graph(outputs, [ROWS])
        names = (tuple(self._names[x] for x in each) for each in (reads, writes))
        return PassGraph(verify(graph), next(names), next(names), tuple(results))


def is_transposed(x: Tensor) -> bool:
    """Whether a result is the transpose of a stored matrix. All others are contiguous."""
    return isinstance(x, Permute) and x.dims == (1, 0) and isinstance(x.source, Copy) and x.source.boundary


def _laid_out(x: Tensor) -> Tensor:
    is_contiguous = isinstance(x, Copy) and x.order == tuple(range(x.rank))
    return x if is_contiguous or is_transposed(x) else copy(x, range(x.rank))
