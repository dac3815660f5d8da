"""The scheduler of attention kernels. It runs any attention node, and keeps the contract of `Scheduler`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.evaluate import Evaluator
from fusion.scheduler.access import size_class
from fusion.scheduler.attention import heuristics, multistage_heuristics, workspaces
from fusion.scheduler.attention.config import (
    AttentionConfig,
    AttentionSchedule,
    BackwardConfig,
    ForwardConfig,
)
from fusion.scheduler.attention.division import Sizes
from fusion.scheduler.attention.formulas import D_QUERY, INSIDE, SCORE, AttentionFormulas
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.computes import Define
from fusion.scheduler.schedule.nest import Axis, Nest
from fusion.scheduler.schedule.stages import Stage
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "attention"


def accept(formulas: AttentionFormulas) -> None:
    return None


def choose(formulas: AttentionFormulas, sizes: Evaluator, target: Target[Device]) -> AttentionConfig:
    assert target.atoms is not None
    if target.atoms.has_tma:
        return heuristics.best_config(formulas, _sizes(formulas, sizes), target.device)
    return multistage_heuristics.best_config(formulas, _sizes(formulas, sizes), target.device, target.atoms)


def candidates(formulas: AttentionFormulas, sizes: Evaluator, target: Target[Device]) -> Iterator[AttentionConfig]:
    yield (chosen := choose(formulas, sizes, target))
    neighbours = heuristics.neighbours if chosen.atoms.has_tma else multistage_heuristics.neighbours
    yield from neighbours(formulas, chosen, _sizes(formulas, sizes), target.device)


shrink = cannot_shrink


def schedule(formulas: AttentionFormulas, params: AttentionConfig) -> Scheduled:
    if isinstance(params, ForwardConfig):
        return _forward(formulas, params)
    if isinstance(params, BackwardConfig):
        return _backward(formulas, params)
    return Scheduled(_kernel("query_gradient", formulas, params))


def _sizes(f: AttentionFormulas, sizes: Evaluator) -> Sizes:
    return Sizes(*(size_class(axis, sizes) for axis in (f.batch, f.head, f.key_head, f.query, f.key)))


def _forward(f: AttentionFormulas, config: ForwardConfig) -> Scheduled:
    f, joins = workspaces.with_split_keys(f, config.splits) if config.splits > 1 else (f, [])
    return Scheduled(_kernel("forward", _with_packed_heads(f) if config.packs_heads else f, config), tuple(joins))


def _backward(f: AttentionFormulas, config: BackwardConfig) -> Scheduled:
    """The kernel for dK and dV. It adds to dQ as well, or else leaves that to a kernel that is scheduled after it."""
    assert f.gradients is not None
    zeroed, uncaptured = [each.buffer for each in f.gradients.captured], replace(f.gradients, captured=())
    rest: list[Formulas | AttentionFormulas] = []
    if config.adds_dq:
        f, sums, rounding = workspaces.with_summed_query_gradient(f, config)
        zeroed, rest = [*zeroed, sums], [*rounding]
    elif d_query := f.store_of(D_QUERY):
        rest.append(replace(f, stores=(d_query,), gradients=uncaptured))
        f = replace(f, stores=tuple(each for each in f.stores if each is not d_query))
    f, additions = workspaces.with_split_heads(f, config.head_splits) if config.head_splits > 1 else (f, [])
    return Scheduled(_kernel("backward", f, config), (*rest, *additions), tuple(map(workspaces.zeroing, zeroed)))


def _with_packed_heads(f: AttentionFormulas) -> AttentionFormulas:
    """The same attention with one head for each key head, whose queries are those of all the heads that share it."""
    if f.head == f.key_head:
        return f
    row = Axis("packed_query", f.group * f.query.extent)
    positions = {f.head: f.key_head.index * f.group + row.index // f.query.extent, f.query: row.index % f.query.extent}
    packed = f.map(Rewriter({axis.index: at for axis, at in positions.items() if axis.index.variables}))
    return replace(packed, head=f.key_head, query=row)


def _kernel(title: str, f: AttentionFormulas, config: AttentionConfig) -> AttentionSchedule:
    captured = f.gradients.captured if f.gradients else ()
    # The stage is not lowered. It shows reports what the kernel reads and writes.
    modifiers = (Define(x.attr, each) for x, each in ((SCORE, f.score), (INSIDE, f.mask)))
    stage = Stage(Nest.over(f.batch, f.head, f.query, f.key), (*modifiers, *f.stores, *captured))
    operands = f.q, f.k, f.v, *([f.gradients.d_output] if f.gradients else [])
    return AttentionSchedule(
        [stage], str(config), config.ctas_per_sm, operands=operands, title=title, formulas=f, config=config
    )
