"""An automatic scheduler that the user names, with some of its parameters changed.

Edits are applied anew to what the scheduler chooses at each size, and whatever depends on them is derived again. So an
edit that was made for one size is right for any other, or is refused.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.scalar import ZERO
from fusion.ir.tensor import Cat, Pad, Slice
from fusion.scheduler import gemm
from fusion.scheduler.access import ceil_div, size_class, vector_width
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gemm.candidates import LEAST_STAGES
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gpu import inner, inner_outer, outer, pointwise, rows, transpose
from fusion.scheduler.schedule.nest import Axis, ScheduleError
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduler, Target

Knobs: TypeAlias = Mapping[str, int]
"""A scheduler's parameters, by their names in nvFuser."""

MAX_UNROLL = 64
STAGES = "circular_buffer_options.smem_circular_buffer_stage"


class SchedulerType(enum.Enum):
    """nvFuser's kinds of scheduler. After `none`, they are in order of priority."""

    none = enum.auto()
    expr_eval = enum.auto()
    no_op = enum.auto()
    matmul = enum.auto()
    reduction = enum.auto()
    resize = enum.auto()
    transpose = enum.auto()
    pointwise = enum.auto()
    inner_persistent = enum.auto()
    outer_persistent = enum.auto()
    inner_outer_persistent = enum.auto()


# Programs list the members of nvFuser's enum through this attribute of pybind11's: each value and its docstring.
setattr(SchedulerType, "__entries", {each.name: (each, None) for each in SchedulerType})

_SCHEDULERS: dict[SchedulerType, tuple[Scheduler[Any], ...]] = {
    SchedulerType.matmul: (gemm,),
    SchedulerType.reduction: (outer, inner),
    SchedulerType.resize: (pointwise,),
    SchedulerType.transpose: (transpose,),
    SchedulerType.pointwise: (pointwise,),
    SchedulerType.inner_persistent: (inner,),
    SchedulerType.outer_persistent: (outer,),
    SchedulerType.inner_outer_persistent: (inner_outer,),
}


@dataclass(frozen=True)
class Tuning:
    """The automatic scheduler that the user named, and the parameters that the user changed."""

    kind: SchedulerType
    edits: tuple[tuple[str, int], ...] = ()

    @property
    def matmul(self) -> str:
        """The `matmul` setting that the named scheduler implies."""
        return "aten" if self.kind is SchedulerType.expr_eval else "fusion"

    def expect_whole(self, graph: Graph, segments: int, library_calls: int) -> None:
        """Raises `ScheduleError` unless the program is all of the named scheduler's kind of work."""
        wanted = {SchedulerType.no_op: (0, 0), SchedulerType.expr_eval: (0, max(library_calls, 1))}
        is_idle = not segments + library_calls and any(ZERO in x.shape for x in graph.nodes)
        if (segments, library_calls) != wanted.get(self.kind, (1, 0)) and not is_idle:
            raise self.declines(f"it is {segments} fused segments and {library_calls} calls of ATen")
        if self.kind is SchedulerType.resize and not any(isinstance(x, Slice | Pad | Cat) for x in graph.nodes):
            raise self.declines("it has no slice, pad or cat")

    def scheduler(self, formulas: Formulas, target: Target[Any]) -> Scheduler[Any]:
        """The scheduler of ours that stands for the named one. Raises `ScheduleError` if it refuses the formulas."""
        usual, wanted = target.scheduler_for(replace(formulas, allows_strides=True)), _SCHEDULERS.get(self.kind, ())
        assert not isinstance(usual, Rejection)
        if usual is transpose and pointwise in wanted:
            return pointwise
        if usual not in wanted:
            raise self.declines(f"it is work for the {usual.NAME} scheduler")
        if usual in (inner, outer) and bool(RowPasses(formulas).last_pass) == (self.kind is SchedulerType.reduction):
            is_reused = self.kind is SchedulerType.reduction
            raise self.declines(f"{'a' if is_reused else 'no'} reduction's result is applied to its own operand")
        return usual

    def declines(self, reason: str) -> ScheduleError:
        return ScheduleError(f"SchedulerType.{self.kind.name} cannot schedule the program, as {reason}")

    def params(self, formulas: Formulas, sizes: Evaluator, target: Target[Any]) -> Hashable:
        """The parameters that the scheduler chooses for these sizes, with the user's edits applied."""
        chosen: Hashable = self.scheduler(formulas, target).choose(formulas, sizes, target)
        if not self.edits:
            return chosen
        edits, usual = dict(self.edits), knobs(chosen)
        if fixed := edits.keys() - usual.keys():
            choices = ", ".join(usual) or "nothing"
            raise ScheduleError(f"{min(fixed)} cannot be changed: for this program, {self.kind.name} takes {choices}")
        if isinstance(chosen, GemmConfig):
            return _gemm(formulas, gemm.alternatives(formulas, sizes, target), edits)
        if formulas.blockwise:
            raise ScheduleError("the parameters of a program with blockwise reductions cannot be changed")
        for name, value in edits.items():
            most = MAX_UNROLL if name.startswith(("unroll", "batches")) else 1024
            if not isinstance(usual[name], bool) and not 1 <= value <= most:
                raise ScheduleError(f"{name} must be from 1 to {most}, but is {value}")
        match chosen:
            case pointwise.Params():
                return _pointwise(formulas, {**usual, **edits})
            case outer.Params():
                return _outer(formulas, sizes, chosen, {**usual, **edits})
        assert isinstance(chosen, rows.Params)
        return _inner(formulas, sizes, chosen, edits)


def knobs(params: Hashable) -> Knobs:
    """The parameters that the user can change, with their values in `params`."""
    match params:
        case pointwise.Params(width, unroll, threads):
            factors = {"vectorization_factor": width, "unroll_factor_inner": unroll, "unroll_factor_outer": 1}
            return {**factors, "bdimx": threads}
        case rows.Params():
            return {
                "persistent_kernel": params.cached,
                "vectorize_inner_reduction": params.width > 1,
                "unroll_factor_inner_reduction": params.width,
                "batches_per_block_inner_reduction": params.vectors,
                "bdimx": params.threads,
                "bdimy": params.rows,
            }
        case outer.Params():
            return {
                "vectorize_iter_dom": params.width > 1,
                "unroll_factor_iter_dom": params.width,
                "unroll_factor_inner_reduction": params.unroll,
                "bdimx": params.iter_threads,
                "bdimy": params.reduction_threads,
            }
        case GemmConfig():
            way = -1 if params.swap_ab else 1
            (m, n), (x, y) = (params.tile_m, params.tile_n)[::way], (params.cluster_m, params.cluster_n)[::way]
            tile = {"tile_sizes.cta_tile.m": m, "tile_sizes.cta_tile.n": n}
            blocks = {"cluster_dims.x": x, "cluster_dims.y": y, "splitk_factor": params.split_k}
            return {**tile, **blocks, STAGES: params.stages}
    return {}


def _gemm(formulas: Formulas, configs: list[GemmConfig], edits: Knobs) -> GemmConfig:
    """The best configuration with these values. Stages can be dropped, unless split-K reuses their memory."""

    def takes(config: GemmConfig, name: str, value: int) -> bool:
        is_shorter = name == STAGES and config.split_k == 1 and LEAST_STAGES <= value < config.stages
        return is_shorter or knobs(config)[name] == value

    for name, value in edits.items():
        if not (left := [each for each in configs if takes(each, name, value)]):
            possible = sorted({knobs(each)[name] for each in configs})
            raise ScheduleError(f"no tiling that fits has {value} for {name}; those that do fit have {possible}")
        configs = left
    return gemm.with_fewer_stages(formulas, configs[0], edits[STAGES]) if STAGES in edits else configs[0]


def _width(formulas: Formulas, axis: Axis, name: str, width: int) -> int:
    """Checks that `width`, the value of the parameter `name`, is a vector width that the formulas allow."""
    widest = vector_width(formulas, axis)
    if width & (width - 1) or width > widest:
        raise ScheduleError(f"{name} must be a power of two of at most {widest}, but is {width}")
    return width


def _pointwise(formulas: Formulas, given: Knobs) -> pointwise.Params:
    width = _width(formulas, formulas.rows, "vectorization_factor", given["vectorization_factor"])
    return pointwise.Params(width, given["unroll_factor_inner"] * given["unroll_factor_outer"], given["bdimx"])


def _inner(formulas: Formulas, sizes: Evaluator, chosen: rows.Params, edits: Knobs) -> rows.Params:
    given, name = {**knobs(chosen), **edits}, "unroll_factor_inner_reduction"
    width = _width(formulas, formulas.columns, name, given[name] if edits.get("vectorize_inner_reduction", True) else 1)
    threads, each = given["bdimx"], given["batches_per_block_inner_reduction"]
    if not given["persistent_kernel"]:
        return rows.Params(width, threads, each, given["bdimy"], cached=False, splits=chosen.splits)
    length = size_class(formulas.columns, sizes) + (width - 1) * rows.is_ragged(formulas, width)
    needed = ceil_div(length, width * threads * chosen.cluster)
    each = edits.get("batches_per_block_inner_reduction", min(needed, MAX_UNROLL))
    if each < needed:
        holders = f"{threads * chosen.cluster} threads with {each} x {width} elements each"
        raise ScheduleError(f"{holders} cannot cache a row of up to {length}")
    return rows.Params(width, threads, each, given["bdimy"], chosen.cluster)


def _outer(formulas: Formulas, sizes: Evaluator, chosen: outer.Params, given: Knobs) -> outer.Params:
    width = given["unroll_factor_iter_dom"] if given["vectorize_iter_dom"] or chosen.width == 1 else 1
    width = _width(formulas, formulas.rows, "unroll_factor_iter_dom", width)
    unroll, reduction_threads = given["unroll_factor_inner_reduction"], given["bdimy"]
    cached = chosen.cached and sizes(formulas.columns.extent) <= reduction_threads * unroll
    return replace(
        chosen,
        width=width,
        iter_threads=given["bdimx"],
        reduction_threads=reduction_threads,
        unroll=unroll,
        cached=cached,
    )
