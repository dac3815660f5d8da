"""Which neighbouring steps are composed into one window. The compiler then decides what shares a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import UnionType

from fusion.nn.op_defs import Add, Bias, Gelu, Glu, Linear, Norm, OpDef, Quantize, Scale


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: tuple[type | UnionType, ...]
    refusal: Callable[..., str | None] = lambda *_: None
    """Takes the steps that match, and says why they must stay apart."""


def _group_counts_differ(first: Linear, _: Glu, second: Linear) -> str | None:
    if first.groups != second.groups:
        return f"the first layer has {first.groups} groups, and the second {second.groups}"
    return None


def is_multi_dim_norm(op_def: OpDef) -> bool:
    return isinstance(op_def, Norm) and len(op_def.shape) > 1


def _has_multi_dim_norm(*op_defs: OpDef) -> str | None:
    return (
        "a norm over several dims has other rows than its neighbour" if any(map(is_multi_dim_norm, op_defs)) else None
    )


RULES = (
    Rule("gated MLP", (Linear, Glu, Linear), _group_counts_differ),
    Rule("bias", (Linear, Bias)),
    Rule("activation", (Linear | Bias, Gelu | Glu)),
    Rule("scale or addend", (Linear | Bias | Scale, Scale | Add)),
    Rule("norm into linear", (Norm, Linear), _has_multi_dim_norm),
    Rule("activation into linear", (Gelu | Glu, Linear)),
    Rule(
        "quantised result", (Linear | Bias | Norm | Gelu | Glu | Add | Scale | Quantize, Quantize), _has_multi_dim_norm
    ),
    Rule("quantised input", (Quantize, Linear)),
)


@dataclass(frozen=True)
class Fusion:
    fusion_groups: tuple[range, ...]
    rules: dict[int, str]
    """For each step that shares a window with the next, the rule that joined them."""
    refusals: dict[int, str]
    """For each that does not, why."""


def fuse(op_defs: Sequence[OpDef], rules: Sequence[Rule] = RULES) -> Fusion:
    """Each rule slides over the steps. An objection keeps a match's last step apart, whatever later rules say."""
    joined: dict[int, str] = {}
    refusals: dict[int, str] = {}
    for rule in rules:
        for start in range(len(op_defs) - len(rule.pattern) + 1):
            matched, boundaries = (
                op_defs[start : start + len(rule.pattern)],
                range(start, start + len(rule.pattern) - 1),
            )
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
