"""The operands of the extern calls that the builder's attention ops record.

| Call | Tensor operands | Results |
|---|---|---|
| `sdpfa_fwd` | query, key, value | output, log-sum-exp, seed, offset |
| `sdpfa_fwd_with_bias` | query, key, value, and a bias, a mask or both | output |
| `sdpfa_part` | query, key, value, and any bias and mask | output, `row_max`, `log_sum` |
| `sdpfa_bwd` | output's gradient, query, key, value, output, log-sum-exp, seed, offset | three gradients |

`sdpfa_part` is attention over one shard of the keys. The scalar operands of every call are its `Options`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fusion.ir.arithmetic import symbols
from fusion.ir.scalar import Scalar, as_index
from fusion.ir.tensor import ExternCall, ResultOf, Shape, Tensor

FORWARD, BIASED, PART, BACKWARD = CALLS = "sdpfa_fwd", "sdpfa_fwd_with_bias", "sdpfa_part", "sdpfa_bwd"
STATE_SHAPES: tuple[Shape, Shape] = (as_index(2),), ()
"""The shapes of dropout's seed and offset, which are UInt64."""


class Options(NamedTuple):
    """Each is a `Scalar` in a graph, and a number when ATen runs the call."""

    dropout: Any
    has_dropout: Any
    """1 if `dropout` is not 0, and otherwise 0. It is an Index, so that specialisation makes it a constant."""
    is_causal: Any
    diagonal: Any
    """Under `is_causal`, query `i` sees the keys up to `i + diagonal`. It is 0 unless a length is sharded."""
    scale: Any
    """The factor on the scores. NaN stands for the default."""


def is_sdpfa(x: Tensor) -> bool:
    return isinstance(x, ExternCall) and x.op in CALLS


def is_backward(x: Tensor) -> bool:
    return isinstance(x, ExternCall) and x.op == BACKWARD


def key_position(x: Tensor) -> int:
    """The key's position among the operands. The query is before it, and the value after it."""
    return 2 if is_backward(x) else 1


def qkv(x: Tensor) -> tuple[Tensor, ...]:
    return x.tensors[key_position(x) - 1 :][:3]


def laid_out_like(x: Tensor) -> Tensor | None:
    """If `x` is a call's output or one of its gradients, the operand whose memory order it follows."""
    call, position = (x.source, x.position) if isinstance(x, ResultOf) else (x, 0)
    return qkv(call)[position] if is_sdpfa(call) and (position == 0 or is_backward(call)) else None


def masks(x: Tensor) -> tuple[Tensor, ...]:
    """The bias, which is a float, and the Bool mask, if the call has them. They broadcast to the scores."""
    return () if is_backward(x) else x.tensors[3:]


def options(x: Tensor) -> Options:
    return Options(*x.scalars)


def with_diagonal(x: Tensor, diagonal: Scalar) -> Tensor:
    return replace(x, operands=(*x.tensors, *options(x)._replace(diagonal=diagonal)))


def fixed_extents(nodes: Iterable[Tensor]) -> Iterator[Scalar]:
    """The extents that must be constants for kernels to run these calls: the head dims, if the type could have one.

    A width that a head dim is a fixed fraction of counts too, so that splitting it into heads remains a view.
    """
    for x in nodes:
        if is_sdpfa(x) and x.source.dtype.is_narrow:
            for head_dim in (matrix.shape[-1] for matrix in x.tensors[: 5 if is_backward(x) else 3]):
                yield head_dim
                yield from symbols(head_dim) if len(symbols(head_dim)) == 1 else ()
