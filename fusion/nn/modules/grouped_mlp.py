"""Transformer Engine's helpers for its fused grouped MLP. A `Sequential` fuses one without them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusion.nn.modules.activations import Gated, ScaledClampedQGeGLU, ScaledSwiGLU
from fusion.nn.modules.base import FusedOperation, FusibleOperation
from fusion.nn.modules.grouped import GroupedLinear
from fusion.nn.recipes import Recipe

_MULTIPLE, _INTERLEAVE, _ALPHA = 64, 32, 1.702


class GroupedMLP(FusedOperation):
    """Two grouped linear layers with a gated activation between them, as one module."""

    def __init__(self, *, fc1: GroupedLinear, swiglu: Gated, fc2: GroupedLinear) -> None:
        super().__init__([fc1, swiglu, fc2])

    @classmethod
    def is_supported(cls) -> bool:
        return True


def validate_grouped_mlp_dims(fc1: GroupedLinear, glu_op: Gated, fc2: GroupedLinear) -> None:
    """Raises `ValueError` unless Transformer Engine could fuse the three operations.

    fusion itself needs only that the layers' group counts and feature sizes match.
    """
    if (mismatch := _mismatch(fc1, fc2) or _transformer_engine_refusal(fc1, glu_op, fc2)) is not None:
        raise ValueError(f"in a grouped MLP, {mismatch}")


def fuse_grouped_mlp_ops(
    ops: Sequence[FusibleOperation], *, recipe: Recipe | None, fused_op_cls: Any = GroupedMLP
) -> list[FusibleOperation]:
    """Replaces each grouped MLP in `ops` with a `fused_op_cls`.

    A class other than `GroupedMLP` is given only the MLPs that Transformer Engine's own kernel accepts.
    """
    rest, fused = list(ops), []
    while rest:
        match rest:
            case [
                GroupedLinear() as fc1,
                ScaledSwiGLU() | ScaledClampedQGeGLU() as glu,
                GroupedLinear() as fc2,
                *_,
            ] if _can_fuse(fc1, glu, fc2, recipe, fused_op_cls):
                fused.append(fused_op_cls(fc1=fc1, swiglu=glu, fc2=fc2))
                del rest[:3]
            case _:
                fused.append(rest.pop(0))
    return fused


def _can_fuse(fc1: GroupedLinear, glu: Gated, fc2: GroupedLinear, recipe: Recipe | None, kind: Any) -> bool:
    if not kind.is_supported() or _mismatch(fc1, fc2):
        return False
    for name, layer in (("fc1", fc1), ("fc2", fc2)):
        if layer.has_bias and not getattr(kind, f"is_{name}_bias_supported", lambda: True)():
            return False
    if issubclass(kind, GroupedMLP):
        return True
    has_usual_slope = glu.limit is None or abs(glu.alpha - _ALPHA) <= 0.001
    return recipe is not None and recipe.mxfp8() and has_usual_slope and not _transformer_engine_refusal(fc1, glu, fc2)


def _mismatch(fc1: GroupedLinear, fc2: GroupedLinear) -> str | None:
    """Why the two layers cannot form a gated MLP, or None if they can."""
    if fc1.num_groups != fc2.num_groups:
        return f"both layers must have as many groups, but they have {fc1.num_groups} and {fc2.num_groups}"
    if fc1.out_features != 2 * fc2.in_features:
        return f"fc1 must give twice the {fc2.in_features} features that fc2 takes, but gives {fc1.out_features}"
    return None


def _transformer_engine_refusal(fc1: GroupedLinear, glu: Gated, fc2: GroupedLinear) -> str | None:
    """Why Transformer Engine's fixed kernels could not run this MLP, or None if they could."""
    sizes = [fc1.in_features, fc1.out_features, fc2.in_features, fc2.out_features]
    if any(size % _MULTIPLE for size in sizes):
        return f"all feature sizes must be multiples of {_MULTIPLE}, but they are {sizes}"
    if glu.glu_interleave_size != _INTERLEAVE:
        return f"glu_interleave_size must be {_INTERLEAVE}, but is {glu.glu_interleave_size}"
    return None
