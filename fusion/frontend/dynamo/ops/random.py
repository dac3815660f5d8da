"""Random numbers, as pure ops on a key and the number of a draw. `draws.py` puts these in the place of ATen's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion.backends.aten import evaluate_graph
from fusion.frontend.dynamo.ops.table import Result, imports
from fusion.ir import DataType, Graph, Output, Tensor, primitives
from fusion.ir.evaluate import Evaluator
from fusion.ir.functions import minimum
from fusion.ir.scalar import as_index, constant
from fusion.ir.tensor import Input, Random

_LIBRARY = torch.library.Library("fusion", "FRAGMENT")  # type: ignore[no-untyped-call]


def _draw(out: Result, key: Tensor, draw: int, *, normal: bool = False) -> Tensor:
    """The key and the draw's number make Philox's offset. The seed is constant, so round keys take no registers."""
    dtype = DataType.Double if out.dtype is DataType.Double else DataType.Float
    return Random((constant(0, DataType.Int), constant(draw, DataType.Int), key), out.shape, dtype, normal)


def _uniform(out: Result, key: Tensor, draw: int, *_: object) -> Tensor:
    drawn = _draw(out, key, draw)
    if out.dtype.is_narrow:  # Rounding must not reach 1.
        drawn = minimum(drawn, 1 - torch.finfo(out.dtype.torch_dtype).eps / 2)
    return primitives.cast(drawn, out.dtype)


def _normal(out: Result, key: Tensor, draw: int, *_: object) -> Tensor:
    return primitives.cast(_draw(out, key, draw, normal=True), out.dtype)


def _define(name: str, row: Callable[..., Tensor]) -> Any:
    """Defines a custom op whose form in the IR is `row`. It gives the same numbers when ATen runs the graph."""

    def evaluate(key: torch.Tensor, draw: int, size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        given = Input((), (), DataType.Int, ())
        drawn = row(Result(tuple(map(as_index, size)), DataType.from_torch(dtype)), given, draw)
        return evaluate_graph(Graph((given,), (Output(drawn),)), [key], Evaluator(), key.device)[0]

    _LIBRARY.define(f"{name}(Tensor key, int draw, SymInt[] size, ScalarType dtype) -> Tensor")  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, evaluate, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    packet = getattr(torch.ops.fusion, name)
    imports(packet)(row)
    return packet.default


UNIFORM, NORMAL = _define("uniform", _uniform), _define("normal", _normal)
