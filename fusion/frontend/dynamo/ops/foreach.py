"""The `_foreach` ops of optimisers. Each applies a row to every tensor, and the runtime batches the launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fusion.frontend.dynamo.ops.reductions import vector_norm
from fusion.frontend.dynamo.ops.table import TABLE, Result, Unsupported, aten, imports
from fusion.ir import Tensor


def _for_each(row: Callable[..., Tensor], outs: Sequence[Result], *arguments: Any, **options: Any) -> list[Tensor]:
    if any(isinstance(each, Tensor) and each.rank for each in arguments):
        raise Unsupported("it takes its scalars packed in one tensor")
    return [
        row(out, *(each[number] if isinstance(each, list) else each for each in arguments), **options)
        for number, out in enumerate(outs)
    ]


def _norm(out: Result, x: Tensor, order: float = 2, dtype: object = None) -> Tensor:
    return vector_norm(out, x, order)


for _op, _row in {**TABLE, aten.norm: _norm}.items():
    if hasattr(aten, _name := f"_foreach_{_op.__name__}"):
        imports(getattr(aten, _name))(functools.partial(_for_each, _row))
