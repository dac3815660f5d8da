"""Traces a fusion group into a joint graph of its forward and backward pass, and cuts that into a graph for each pass.

Passes exchange tensors by name. Besides the arguments' names there are `output`, `saved.3`, `0.weight.grad` and the
like. The arrays of a quantised `x` are `x#0`, `x#1` and so on.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from fusion.ir import DataType, Graph, Output, Tensor
from fusion.ir.passes.verify import verify
from fusion.ir.primitives import cast, copy, placeholder, reshape
from fusion.ir.scalar import ONE, as_index, symbol
from fusion.ir.subgraph import cut_out
from fusion.ir.tensor import Copy, Input, Permute, Shape
from fusion.nn.op_defs import Quantize
from fusion.nn.op_defs.common import fp32
from fusion.nn.schemes import Encoded, Encoder, Encoding
from fusion.nn.signatures import DYNAMIC_ROWS, Argument, Signature
from fusion.nn.tape import ADD_TO_MAIN_GRAD, GRADIENT, OVERWRITE_MAIN_GRAD, Backward, OpContext, Tape, Value

ROWS = symbol("rows", low=0)
FORWARD, BACKWARD = "forward", "backward"


@dataclass(frozen=True, eq=False)
class PassGraph:
    """The graph of one pass, with the names of the tensors that it reads, overwrites and returns."""

    graph: Graph
    """Its inputs are the `reads`, then the `writes`, and then the number of rows."""
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    results: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class FusionGroup:
    """Consecutive ops that run as one autograd function, with one graph for each pass."""

    passes: dict[str, PassGraph]
    """`FORWARD`, any `BACKWARD`, and a pass for each delayed weight gradient, under the name of its weight."""
    output: Tensor
    encoding: Encoding | None
    """The result's encoding, if it is returned quantised."""
    gradient_encoding: Encoding | None
    """The encoding of the input's gradient, if that is returned quantised."""
    checks: dict[str, str]
    """The names of the forward results that must be true, each with its error message."""
    listed: dict[str, int]
    """The names that stand for a list with a tensor for each group, and the length of each list."""


@functools.lru_cache(maxsize=512)
def trace(signature: Signature) -> FusionGroup:
    """Builds the graphs of a fusion group. Raises `ValueError` if an op does not fit its input."""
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
    passes, gradient_encoding = {}, None
    if wanted:
        gradient = _trace_backward(cutter, wanted, y.dense, backwards)
        tape.gradients["input"] = gradient.dense
        encoded = _encoded_gradient(gradient, signature)
        gradient_encoding = Encoding(encoded.scheme) if encoded else None
        passes = _backward_passes(cutter, tape, wanted, encoded)
    passes = {FORWARD: cutter.cut(results | cutter.needed(tape.saved), writes, ()), **passes}
    rules = {name: rule for name, (_, rule) in checks.items()}
    return FusionGroup(passes, y.dense, encoding, gradient_encoding, rules, cutter.listed)


def _trace_backward(cutter: _Cutter, wanted: list[Argument], output: Tensor, backwards: list[Backward]) -> Value:
    """Takes the output's gradient back to the input of the first op that has a `wanted` argument."""
    gradient = Value(cutter.input("output.grad", output.shape, output.dtype))
    earliest = min(0 if x.name == "input" else int(x.name.partition(".")[0]) for x in wanted)
    for backward in reversed(backwards[earliest:]):
        gradient = backward(gradient)
    return gradient


def _encoded_gradient(gradient: Value, signature: Signature) -> Encoded | None:
    """The input's gradient as the arrays of a quantised tensor, if the caller is to get one."""
    first = signature.op_defs[0]
    is_quantized = isinstance(first, Quantize) and first.gradients and signature.arguments[0].wants_gradient
    return gradient.rowwise if is_quantized and signature.returns_encoded_gradient else None


def _backward_passes(
    cutter: _Cutter, tape: Tape, wanted: list[Argument], encoded_gradient: Encoded | None
) -> dict[str, PassGraph]:
    passes: dict[str, PassGraph] = {}
    results: dict[str, Tensor] = {}
    kept = [x for operands in tape.delayed_operands.values() for x in operands if x not in tape.saved]
    # The input's gradient comes last. By then the saved input, which is as large, has been freed.
    for argument in sorted(wanted, key=lambda x: x.name == "input"):
        returned, written = _route_gradient(tape, argument)
        if argument.name == "input" and encoded_gradient:
            returned = {f"input.grad#{number}": x for number, x in enumerate(encoded_gradient.arrays)}
        if argument.name in tape.delayed_operands:
            passes[argument.name] = cutter.cut(returned, written, [*tape.saved, *kept])
        else:
            results |= returned
            tape.writes |= written
    # The host finds the scaling state that it must update by its scale, which calibration would not read.
    scales = [x.dense for name, x in tape.tensors.items() if name.endswith(f".{GRADIENT}.scale")]
    return {BACKWARD: cutter.cut(results | cutter.needed(kept), tape.writes, tape.saved, scales), **passes}


def _route_gradient(tape: Tape, argument: Argument) -> tuple[dict[str, Tensor], dict[Tensor, Tensor]]:
    """The results and the writes that deliver an argument's gradient: to autograd, or into its `main_grad`."""
    gradient = tape.gradients[argument.name]
    if main_grad := tape.tensors.get(f"{argument.name}.{ADD_TO_MAIN_GRAD}"):
        return {}, {main_grad.dense: cast(fp32(main_grad.dense) + fp32(gradient), main_grad.dense.dtype)}
    if main_grad := tape.tensors.get(f"{argument.name}.{OVERWRITE_MAIN_GRAD}"):
        return {}, {main_grad.dense: cast(gradient, main_grad.dense.dtype)}
    return {f"{argument.name}.grad": cast(gradient, DataType[argument.dtype])}, {}


def _results(y: Value, signature: Signature) -> tuple[dict[str, Tensor], Encoding | None]:
    """The forward pass's outputs by name, and their encoding if they are the arrays of a quantised tensor."""
    last = signature.op_defs[-1]
    if not (signature.returns_encoded and isinstance(last, Quantize) and y.rowwise):
        return {"output": y.dense}, None
    arrays = y.rowwise.arrays + (y.columnwise.arrays if y.columnwise and last.with_columnwise else [])
    return {f"output#{number}": x for number, x in enumerate(arrays)}, Encoding(y.rowwise.scheme, last.with_columnwise)


class _Cutter:
    """Names the joint graph's inputs, and cuts passes out of it.

    Later passes are cut first, because what they read decides what the earlier ones must return.
    """

    def __init__(self) -> None:
        self.listed: dict[str, int] = {}
        self._names: dict[Tensor, str] = {}

    def input(self, name: str, shape: Shape, dtype: DataType) -> Tensor:
        x = placeholder(shape, dtype)
        self._names[x] = name
        return x

    def declare(self, argument: Argument) -> Value:
        """The input of the joint graph for an argument. A quantised argument has an input for each of its arrays."""
        shape, dtype = (
            tuple(ROWS * (size // DYNAMIC_ROWS) if size < 0 else as_index(size) for size in argument.shape),
            argument.dtype,
        )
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
        """The values that a later pass reads and that are not arguments, by name. An earlier pass must return them."""
        return {self._names[x]: x for x in values if x in self._names and not isinstance(x, Input)}

    def cut(
        self,
        results: Mapping[str, Tensor],
        writes: Mapping[Tensor, Tensor],
        saved: Iterable[Tensor],
        also_read: Iterable[Tensor] = (),
    ) -> PassGraph:
        """The pass that computes `results` and `writes` from the arguments and the `saved` values."""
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
    """True if a result is the transpose of a stored matrix. All other results are contiguous."""
    return isinstance(x, Permute) and x.dims == (1, 0) and isinstance(x.source, Copy) and x.source.boundary


def _laid_out(x: Tensor) -> Tensor:
    is_contiguous = isinstance(x, Copy) and x.order == tuple(range(x.rank))
    return x if is_contiguous or is_transposed(x) else copy(x, range(x.rank))
