"""Which of PyTorch's decompositions to trace with."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusion.frontend.dynamo.internals import (
    core_aten_decompositions,
    get_decompositions,
    out_dtype,
    suggest_memory_format,
)
from fusion.frontend.dynamo.ops import TABLE
from fusion.frontend.dynamo.ops.checks import require_probabilities
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes import draws
from fusion.frontend.dynamo.tracing import grid_sampling

Decomposition: TypeAlias = Callable[..., Any]

_BEYOND_CORE = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _fused_dropout _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _softmax
    batch_norm_backward cauchy dist elu exponential gelu geometric hardtanh leaky_relu log_normal narrow_copy
    native_batch_norm native_group_norm native_layer_norm permute_copy view_copy
"""
_KEPT_WHOLE = """
    _euclidean_dist _scaled_dot_product_flash_attention_for_cpu baddbmm col2im diagonal_backward diagonal_scatter dot
    isin mv unfold_backward vdot
"""
"""The ops that are not decomposed, as ATen runs them faster than their pieces would run."""


def _as_strided_scatter(
    x: torch.Tensor, part: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Any:
    """Makes a plain copy of a scatter that overwrites a whole flat tensor, as in channels-last pooling's gradient."""
    given = (x.shape, x.stride(), x.storage_offset(), offset or 0, tuple(strides))
    whole = ((part.numel(),), (1,), 0, 0, part.new_empty(shape).stride())
    return aten.copy(x, part.reshape(-1)) if statically_known_true(sym_eq(given, whole)) else NotImplemented


def _without_addend(addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """Keeps `baddbmm` whole. With a beta of 0, a view stands in for the addend, so that nothing is stored for it."""
    is_ignored = isinstance(beta, int | float) and beta == 0 and addend.dim() and addend.dtype == a.dtype
    if not (is_ignored and statically_known_true(a.numel() > 0)):
        return NotImplemented
    return aten.baddbmm.default(a[0, 0, 0], a, b, beta=0, alpha=alpha)


def _outer_product(a: torch.Tensor, b: torch.Tensor) -> Any:
    """Makes a matmul whose K is 1 a multiplication, which fuses. Like a matmul's sum, it starts from +0."""
    given, wanted = (a.shape[-1:], b.shape[-2:-1], a.shape[:-2]), ((1,), (1,), b.shape[:-2])
    if not (a.is_floating_point() and a.dtype == b.dtype and a.itemsize > 1 and a.dim() == b.dim()):
        return NotImplemented
    if not statically_known_true(sym_eq(given, wanted)):
        return NotImplemented
    return (_wide(a) * _wide(b) + 0.0).to(a.dtype).contiguous()


def _as_int_mm(op: Any, dtype: torch.dtype, *operands: Any) -> Any:
    """Finds `_int_mm` in the higher-order op `out_dtype`, which is how torchao writes it for a GPU."""
    is_int_mm = op is aten.mm.default and dtype == torch.int32 and all(x.dtype == torch.int8 for x in operands)
    return aten._int_mm.default(*operands) if is_int_mm else NotImplemented


HIGHER_ORDER_DECOMPOSITIONS: dict[Any, Decomposition] = {out_dtype: _as_int_mm}


def _spaced(theirs: Decomposition, *arguments: Any, **options: Any) -> Any:
    """Decomposes `linspace` and `logspace` only for floats. Another rounding could change an integer by one."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    return theirs(*arguments, **options) if dtype.is_floating_point or dtype.is_complex else NotImplemented


def _wide(x: Any) -> Any:
    """A narrow float tensor in FP32. Any other argument stays as it is."""
    return x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() and x.itemsize < 4 else x


def _logistic_loss(theirs: Decomposition, *arguments: Any, **options: Any) -> Any:
    """Computes the loss in FP32, as its two terms can cancel."""
    if not all(x.is_floating_point() for x in arguments[:2]):
        return NotImplemented  # Eager names the type that it refuses.
    return theirs(*map(_wide, arguments), **{name: _wide(x) for name, x in options.items()}).to(arguments[1].dtype)


def _likelihood_loss(theirs: Decomposition, x: torch.Tensor, *arguments: Any) -> Any:
    """Computes the loss in FP32. A mean can fit a narrow type when neither the sum nor the count does."""
    return tuple(each.to(x.dtype) for each in theirs(_wide(x), *map(_wide, arguments)))


def _probability_loss(theirs: Decomposition, x: torch.Tensor, target: torch.Tensor, *rest: Any, **options: Any) -> Any:
    """Adds eager's check that the input and the target are probabilities."""

    def checked(name: str, chances: torch.Tensor) -> Any:
        return require_probabilities(chances, f"all elements of {name} should be between 0 and 1")

    return theirs(checked("input", x), checked("target", target), *rest, **options)


def _smooth_l1_gradient(theirs: Decomposition, gradient: Any, x: Any, target: Any, *arguments: Any) -> Any:
    """Keeps a NaN in the gradient. Torch's decomposition gives 0, which would hide it from a loss scaler."""
    found = theirs(gradient, x, target, *arguments)
    return found.masked_fill((x - target).isnan(), math.nan)


def _batch_norm(theirs: Decomposition, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    """Updates narrow running statistics in FP32, as eager does on a GPU. Torch's decomposition rounds them twice."""
    return theirs(x, weight, bias, _wide(mean), _wide(variance), *rest)


def _weight_norm(theirs: Decomposition, v: torch.Tensor, g: torch.Tensor, *dim: int) -> Any:
    """Returns FP32 norms for narrow weights, as the backward pass requires."""
    weight, norms = theirs(_wide(v), _wide(g), *dim)
    return weight.to(v.dtype), norms


def _weight_norm_gradients(
    gradient: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norms: torch.Tensor, dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient of the length `g` is the part along `v`, and that of the direction `v` is the rest, scaled."""
    unit, others = _wide(v) / norms, [each for each in range(v.dim()) if each != dim]
    along = (_wide(gradient) * unit).sum(others, keepdim=True) if others else _wide(gradient) * unit
    return (_wide(g) / norms * (_wide(gradient) - unit * along)).to(v.dtype), along.view(g.shape).to(g.dtype)


def _check_factorisation(info: torch.Tensor, name: str, *, is_matrix: bool) -> None:
    """Makes the check an assertion. Some versions of torch would drop it, and return a failed factorisation."""
    aten._assert_async.msg((info == 0).all(), f"{name} failed: a matrix is singular or not positive-definite")


def _unpooled(x: torch.Tensor, indices: torch.Tensor, sizes: Sequence[int], *_window: Any) -> torch.Tensor:
    """As in eager, an index outside its plane is an error, and a CPU keeps channels last."""
    first, plane = x.dim() - len(sizes), math.prod(sizes)
    planes = x.new_zeros(*x.shape[:first], plane)
    if plane > 0:  # Eager does not look at the indices for an empty one.
        planes = planes.scatter(first, indices.flatten(first), x.flatten(first))
    y = torch.unflatten(planes, first, sizes)
    return y.contiguous(memory_format=suggest_memory_format(x)) if x.is_cpu and len(sizes) == 2 else y


_AMENDED: dict[Any, Decomposition] = {
    aten._native_batch_norm_legit_functional: _batch_norm,
    aten._batch_norm_with_update_functional: _batch_norm,
    aten.binary_cross_entropy_with_logits: _logistic_loss,
    aten.smooth_l1_loss_backward: _smooth_l1_gradient,
    aten._weight_norm_interface: _weight_norm,
    aten.binary_cross_entropy: _probability_loss,
    aten.nll_loss_forward: _likelihood_loss,
    aten.nll_loss2d_forward: _likelihood_loss,
    aten.linspace: _spaced,
    aten.logspace: _spaced,
}


@functools.cache
def decompositions() -> dict[Any, Decomposition]:
    """The decompositions of all ops that are neither imported as they are, nor left to a library."""
    beyond, whole = ([getattr(aten, name) for name in names.split()] for names in (_BEYOND_CORE, _KEPT_WHOLE))
    table = {**core_aten_decompositions(), **get_decompositions(beyond)}
    table[aten._linalg_check_errors.default] = _check_factorisation
    table[aten._weight_norm_interface_backward.default] = _weight_norm_gradients
    table[aten.as_strided_scatter.default] = _as_strided_scatter
    table[aten.max_unpool2d.default] = table[aten.max_unpool3d.default] = _unpooled
    for op in [op for op in table if op.overloadpacket in _AMENDED and not op._schema.is_mutable]:
        table[op] = functools.partial(_AMENDED[op.overloadpacket], table[op])
    table |= grid_sampling.DECOMPOSITIONS | draws.DECOMPOSITIONS
    kept = {*TABLE, *whole, *draws.PURE_FORMS}
    table = {op: function for op, function in table.items() if op.overloadpacket not in kept}
    return table | {
        aten.baddbmm.default: _without_addend,
        aten.mm.default: _outer_product,
        aten.bmm.default: _outer_product,
    }
