"""Scaled dot-product attention, as extern calls that the dispatcher may turn into attention nodes."""

from __future__ import annotations

import math

from fusion.frontend.builder.arguments import ValLike, as_scalar, as_tensor
from fusion.frontend.builder.handles import TensorView
from fusion.frontend.builder.ops.broadcasting import require_equal, require_stretchable
from fusion.frontend.builder.ops.factories import full
from fusion.frontend.builder.recording import recorded, require
from fusion.ir import DataType, Tensor
from fusion.ir.arithmetic import all_of, apply, cast
from fusion.ir.extern import sdpfa
from fusion.ir.primitives import extern_results
from fusion.ir.scalar import ONE, ZERO, constant
from fusion.ir.tensor import ExternCall, Operand

_TYPES = (DataType.Half, DataType.BFloat16, DataType.Float, DataType.Double)
_NO_DROPOUT = constant(0, DataType.Double)


def _operands(**handles: TensorView) -> list[Tensor]:
    """Checks attention's tensors, with the query and the key first.

    The value has the key's shape, and others the query's.
    """
    values = [as_tensor(handle, name)._value for name, handle in handles.items()]
    query, key = values[:2]
    if query.dtype not in _TYPES or query.rank < 4:
        raise RuntimeError(
            f"query must be a float of 16 bits or more, and of rank 4 or more, but is {handles['query']}"
        )
    lengths = {"key": key.shape[-2:-1], "value": key.shape[-2:-1]}
    for name, x in zip(handles, values):
        if (x.dtype, x.rank) != (query.dtype, query.rank):
            raise RuntimeError(
                f"dtypes and ranks must agree, but query is {handles['query']} and {name} {handles[name]}"
            )
        for dim, extent in enumerate((*query.shape[:-2], *lengths.get(name, query.shape[-2:-1]), query.shape[-1])):
            require_equal(extent, x.shape[dim], f"dim {dim} of {name} and of the other operands")
    return values


def _options(
    query: Tensor, key: Tensor, dropout_p: ValLike | None, is_causal: ValLike | None, scale: ValLike | None
) -> sdpfa.Options:
    dropout = cast(as_scalar(0.0 if dropout_p is None else dropout_p, "dropout_p"), DataType.Double)
    inside = all_of((apply("ge", dropout, _NO_DROPOUT), apply("lt", dropout, constant(1, DataType.Double))))
    require(inside, "dropout_p must be at least 0 and below 1, but is {0}", dropout)
    drops = apply("gt", dropout, _NO_DROPOUT)
    causal = cast(as_scalar(False if is_causal is None else is_causal, "is_causal"), DataType.Bool)
    # ATen would need two calls for such a mask, and there is only one seed.
    lengths = query.shape[-2], key.shape[-2]
    is_ragged = all_of((drops, causal, apply("gt", *lengths)))
    message = "dropout with is_causal needs no more queries than keys, but there are {0} and {1}"
    require(apply("logical_not", is_ragged), message, *lengths)
    factor = cast(as_scalar(math.nan if scale is None else scale, "scale"), DataType.Double)
    return sdpfa.Options(dropout, apply("where", drops, ONE, ZERO), causal, constant(0, DataType.Int), factor)


@recorded
def sdpfa_fwd(
    query: TensorView,
    key: TensorView,
    value: TensorView,
    bias: TensorView | None = None,
    mask: TensorView | None = None,
    dropout_p: ValLike | None = None,
    is_causal: ValLike | None = None,
    scale: ValLike | None = None,
) -> tuple[TensorView, ...]:
    """`(output, logsumexp, philox_seed, philox_offset)`. With `bias` or `mask`, the last three mean nothing."""
    q, k, v = _operands(query=query, key=key, value=value)
    options = _options(q, k, dropout_p, is_causal, scale)
    if bias is None and mask is None:
        state = ((shape, DataType.UInt64) for shape in sdpfa.STATE_SHAPES)
        types = (q.shape, q.dtype), (q.shape[:-1], DataType.Float), *state
        return tuple(map(TensorView, extern_results(sdpfa.FORWARD, (q, k, v, *options), *types)))
    dropout = options.dropout
    require(apply("eq", dropout, _NO_DROPOUT), "a bias or a mask allows no dropout, but dropout_p is {0}", dropout)
    output = ExternCall((q, k, v, *_masks(query, key, bias, mask), *options), q.shape, q.dtype, sdpfa.BIASED)
    sums = full(query.shape()[:-1], math.nan, DataType.Float)
    return TensorView(output), sums, full([2], 0, DataType.UInt64), full([], 0, DataType.UInt64)


def _masks(query: TensorView, key: TensorView, bias: TensorView | None, mask: TensorView | None) -> list[Tensor]:
    """Checks the bias and the mask, and returns those that are given."""
    scores, given = (*query._value.shape[:-1], key._value.shape[-2]), []
    for name, x, dtype in (("bias", bias, query._dtype), ("mask", mask, DataType.Bool)):
        if x is not None:
            if (as_tensor(x, name)._dtype, x.ndim) != (dtype, query.ndim):
                raise RuntimeError(f"{name} must be {dtype.name} and have rank {query.ndim}, but is {x}")
            for dim, extents in enumerate(zip(x._value.shape, scores)):
                require_stretchable(*extents, f"dim {dim} of {name} and of the scores")
            given.append(x._value)
    return given


@recorded
def sdpfa_bwd(
    grad_output: TensorView,
    query: TensorView,
    key: TensorView,
    value: TensorView,
    output: TensorView,
    logsumexp: TensorView,
    dropout_p: ValLike | None,
    is_causal: ValLike | None,
    philox_seed: TensorView,
    philox_offset: TensorView,
    scale: ValLike | None,
) -> tuple[TensorView, ...]:
    """The gradients of the query, the key and the value."""
    q, k, v, gradient, out = _operands(query=query, key=key, value=value, grad_output=grad_output, output=output)
    sums = as_tensor(logsumexp, "logsumexp")._value
    if (sums.dtype, sums.rank) != (DataType.Float, q.rank - 1):
        raise RuntimeError(f"logsumexp must be Float and have rank {q.rank - 1}, but is {logsumexp}")
    for dim, extents in enumerate(zip(q.shape, sums.shape)):
        require_equal(*extents, f"dim {dim} of query and of logsumexp")
    state = as_tensor(philox_seed, "philox_seed")._value, as_tensor(philox_offset, "philox_offset")._value
    operands: list[Operand] = [gradient, q, k, v, out, sums, *state, *_options(q, k, dropout_p, is_causal, scale)]
    return tuple(map(TensorView, extern_results(sdpfa.BACKWARD, operands, *((x.shape, x.dtype) for x in (q, k, v)))))
