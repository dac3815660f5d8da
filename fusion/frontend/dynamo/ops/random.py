"""Random numbers, as pure ops on a key and the number of a draw. `draws.py` puts these in the place of ATen's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion.backends.aten import evaluate_graph
from fusion.frontend.dynamo.ops.table import Result, Size, as_scalar, filled, imports
from fusion.ir import DataType, Graph, Output, Tensor, arithmetic, primitives
from fusion.ir.evaluate import Evaluator
from fusion.ir.functions import minimum
from fusion.ir.scalar import as_index, constant
from fusion.ir.tensor import Input, Random, elementwise

_LIBRARY = torch.library.Library("fusion", "FRAGMENT")  # type: ignore[no-untyped-call]
_WORD = 2**32 - 1


def _philox(out: Result, key: Tensor, draw: int, dtype: DataType, *, seed: int = 0, normal: bool = False) -> Tensor:
    """The key and the draw's number make Philox's offset. The seed is constant, so round keys take no registers."""
    return Random((constant(seed, DataType.Int), constant(draw, DataType.Int), key), out.shape, dtype, normal)


def _draw(out: Result, key: Tensor, draw: int, *, normal: bool = False) -> Tensor:
    return _philox(out, key, draw, DataType.Double if out.dtype is DataType.Double else DataType.Float, normal=normal)


def _uniform(out: Result, key: Tensor, draw: int, *_: object) -> Tensor:
    drawn = _draw(out, key, draw)
    if out.dtype.is_narrow:  # Rounding must not reach 1.
        drawn = minimum(drawn, 1 - torch.finfo(out.dtype.torch_dtype).eps / 2)
    return primitives.cast(drawn, out.dtype)


def _normal(out: Result, key: Tensor, draw: int, *_: object) -> Tensor:
    return primitives.cast(_draw(out, key, draw, normal=True), out.dtype)


def _integer(out: Result, key: Tensor, draw: int, _size: object, _dtype: object, low: Size, high: Size) -> Tensor:
    """`low + floor(fraction * (high - low))`, for a random fraction with at least 32 bits more than that range has.

    So the chances of two values differ by at most one part in 2³². The product is taken in 32-bit words.
    """
    least, end = (as_scalar(each, DataType.Int) for each in (low, high))
    count = arithmetic.apply("sub", end, least)
    is_short = count.is_constant and 0 < count.value <= _WORD
    draws = [_philox(out, key, draw, DataType.Int, seed=seed) for seed in ((0,) if is_short else (1, 0))]
    count_low, count_high = _words(filled(out.shape, count, DataType.Int))
    scaled = filled(out.shape, 0, DataType.Int)
    for word in (word for bits in draws for word in _words(bits)):
        carried_low, carried_high = _words(scaled)
        scaled = _words(word * count_low + carried_low)[1]
        scaled = scaled if is_short else scaled + carried_high + word * count_high
    return primitives.cast(scaled + least, out.dtype)


def _words(x: Tensor) -> tuple[Tensor, Tensor]:
    """The low and the high 32 bits of an Int, both unsigned."""
    return x & _WORD, elementwise("logical_right_shift", x, 32)


def _define(name: str, row: Callable[..., Tensor], bounds: str = "") -> Any:
    """Defines a custom op whose form in the IR is `row`. It gives the same numbers when ATen runs the graph."""

    def evaluate(key: torch.Tensor, draw: int, size: Sequence[int], dtype: torch.dtype, *given: int) -> torch.Tensor:
        keyed = Input((), (), DataType.Int, ())
        drawn = row(Result(tuple(map(as_index, size)), DataType.from_torch(dtype)), keyed, draw, size, dtype, *given)
        return evaluate_graph(Graph((keyed,), (Output(drawn),)), [key], Evaluator(), key.device)[0]

    _LIBRARY.define(f"{name}(Tensor key, int draw, SymInt[] size, ScalarType dtype{bounds}) -> Tensor")  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, evaluate, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    packet = getattr(torch.ops.fusion, name)
    imports(packet)(row)
    return packet.default


UNIFORM, NORMAL = _define("uniform", _uniform), _define("normal", _normal)
INTEGER = _define("integer", _integer, ", SymInt low, SymInt high")
