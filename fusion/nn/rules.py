"""Which neighbouring ops form one fusion group, that is, one autograd function with one graph for each pass.

The rules decide what is saved for the backward pass and what is recomputed. They say nothing about kernels: the
segmenter decides what in a fusion group shares one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import UnionType

from fusion.nn.op_defs import (
    Activation,
    Add,
    Bias,
    Dropout,
    Glu,
    L2Norm,
    Linear,
    Norm,
    OpDef,
    Quantize,
    Reshape,
    Scale,
    SwiGlu,
)


@dataclass(frozen=True)
class Rule:
    """A pattern of consecutive ops that belong in one fusion group."""

    name: str
    pattern: tuple[type | UnionType, ...]
    refusal: Callable[..., str | None] = lambda *_: None
    """Takes the ops that match, and returns why they must stay apart, or None if they may join."""


def _group_counts_differ(first: Linear, _: Glu | SwiGlu, second: Linear) -> str | None:
    if first.groups != second.groups:
        return f"the first layer has {first.groups} groups, and the second {second.groups}"
    return None


def is_multi_dim_norm(op_def: OpDef) -> bool:
    """True for a norm over several dims, which flattens its input into other rows than its neighbours do."""
    return isinstance(op_def, Norm) and len(op_def.shape) > 1


def _has_multi_dim_norm(*op_defs: OpDef) -> str | None:
    return (
        "a norm over several dims has other rows than its neighbour" if any(map(is_multi_dim_norm, op_defs)) else None
    )


_LAYER, _ACTIVATION = Linear | Bias, Activation | Glu | SwiGlu
RULES = (
    Rule("gated MLP", (Linear, Glu | SwiGlu, Linear), _group_counts_differ),
    Rule("bias", (Linear, Bias)),
    Rule("activation", (_LAYER, _ACTIVATION)),
    Rule("L2 normalisation", (_LAYER, L2Norm)),
    Rule("dropout", (_LAYER | _ACTIVATION | Norm | L2Norm | Scale | Add, Dropout), _has_multi_dim_norm),
    Rule("scale or addend", (_LAYER | Scale | Dropout | L2Norm, Scale | Add)),
    Rule("norm into linear", (Norm | L2Norm, Linear), _has_multi_dim_norm),
    Rule("activation into linear", (_ACTIVATION | Dropout, Linear)),
    Rule(
        "quantised result",
        (_LAYER | _ACTIVATION | Norm | L2Norm | Dropout | Add | Scale | Quantize, Quantize),
        _has_multi_dim_norm,
    ),
    Rule("quantised input", (Quantize, Linear)),
)


@dataclass(frozen=True)
class Fusion:
    """How a sequence of ops is cut into fusion groups. Boundary `i` lies between op `i` and op `i + 1`."""

    fusion_groups: tuple[range, ...]
    """The positions of the ops in each fusion group."""
    rules: dict[int, str]
    """For each boundary inside a fusion group, the name of the rule that joined its two ops."""
    refusals: dict[int, str]
    """For each boundary between fusion groups, why its two ops stay apart."""


def fuse(op_defs: Sequence[OpDef], rules: Sequence[Rule] = RULES) -> Fusion:
    """Slides each rule over the ops. A refusal keeps the last op of a match apart, whatever later rules say.

    A reshape joins the op before it, and the rules look through it.
    """
    places = [place for place, op_def in enumerate(op_defs) if not isinstance(op_def, Reshape)]
    joined = {place - 1: "reshape" for place in range(1, len(op_defs)) if place not in places}
    refusals: dict[int, str] = {}
    for rule in rules:
        for start in range(len(places) - len(rule.pattern) + 1):
            found = places[start : start + len(rule.pattern)]
            matched, boundaries = [op_defs[place] for place in found], [place - 1 for place in found[1:]]
            if not all(map(isinstance, matched, rule.pattern)) or refusals.keys() & boundaries:
                continue
            if (refusal := rule.refusal(*matched)) is None:
                joined = dict.fromkeys(boundaries, rule.name) | joined
            elif boundaries[-1] not in joined:
                refusals[boundaries[-1]] = refusal
    cuts = [boundary for boundary in range(len(op_defs) - 1) if boundary not in joined]
    fusion_groups = tuple(
        itertools.starmap(range, itertools.pairwise([0, *(boundary + 1 for boundary in cuts), len(op_defs)]))
    )
    return Fusion(fusion_groups, joined, {boundary: refusals.get(boundary, "no rule joins them") for boundary in cuts})
