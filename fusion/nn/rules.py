"""Which neighbouring steps are composed into one window. The compiler then decides what shares a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import UnionType

from fusion.nn.op_defs import Add, Bias, Gelu, Glu, Norm, Product, Quantize, Scale, Step


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: tuple[type | UnionType, ...]
    objection: Callable[..., str | None] = lambda *_: None
    """Takes the steps that match, and says why they must stay apart."""


def _unlike_groups(first: Product, _: Glu, second: Product) -> str | None:
    if first.groups != second.groups:
        return f"the first layer has {first.groups} groups, and the second {second.groups}"
    return None


def spans_dims(step: Step) -> bool:
    return isinstance(step, Norm) and len(step.shape) > 1


def _several_dims(*steps: Step) -> str | None:
    return "a norm over several dims has other rows than its neighbour" if any(map(spans_dims, steps)) else None


RULES = (
    Rule("gated MLP", (Product, Glu, Product), _unlike_groups),
    Rule("bias", (Product, Bias)),
    Rule("activation", (Product | Bias, Gelu | Glu)),
    Rule("scale or addend", (Product | Bias | Scale, Scale | Add)),
    Rule("norm into linear", (Norm, Product), _several_dims),
    Rule("activation into linear", (Gelu | Glu, Product)),
    Rule("quantised result", (Product | Bias | Norm | Gelu | Glu | Add | Scale | Quantize, Quantize), _several_dims),
    Rule("quantised input", (Quantize, Product)),
)


@dataclass(frozen=True)
class Fusion:
    windows: tuple[range, ...]
    rules: dict[int, str]
    """For each step that shares a window with the next, the rule that joined them."""
    refusals: dict[int, str]
    """For each that does not, why."""


def fuse(steps: Sequence[Step], rules: Sequence[Rule] = RULES) -> Fusion:
    """Each rule slides over the steps. An objection keeps a match's last step apart, whatever later rules say."""
    joined: dict[int, str] = {}
    refusals: dict[int, str] = {}
    for rule in rules:
        for start in range(len(steps) - len(rule.pattern) + 1):
            window, seams = steps[start : start + len(rule.pattern)], range(start, start + len(rule.pattern) - 1)
            if not all(map(isinstance, window, rule.pattern)) or refusals.keys() & seams:
                continue
            if (objection := rule.objection(*window)) is None:
                joined = dict.fromkeys(seams, rule.name) | joined
            elif seams[-1] not in joined:
                refusals[seams[-1]] = objection
    apart = [seam for seam in range(len(steps) - 1) if seam not in joined]
    windows = tuple(itertools.starmap(range, itertools.pairwise([0, *(seam + 1 for seam in apart), len(steps)])))
    return Fusion(windows, joined, {seam: refusals.get(seam, "no rule joins them") for seam in apart})
