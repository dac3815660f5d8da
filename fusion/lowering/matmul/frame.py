"""The indices and buffers that all of a matmul's passes speak of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fusion.ir.arithmetic import apply, substitute
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide, less, minimum
from fusion.ir.scalar import ONE, TRUE, ZERO, Scalar, as_index, node, variable
from fusion.ir.tensor import GroupedBy
from fusion.lowering.simt.kernel import Block, Effect, If, Kernel, Statement, loops
from fusion.scheduler.contraction import span_along
from fusion.scheduler.device import WARP
from fusion.scheduler.gemm.config import GROUP_WARPS
from fusion.scheduler.gemm.problem import MatmulSchedule
from fusion.scheduler.schedule.buffers import LOCAL, SHARED, Buffer, load
from fusion.scheduler.schedule.nest import Axis, ParallelType

SWIZZLE_BYTES = 1024
"""The period of the widest swizzle, at a multiple of which a box must start."""


class Frame:
    def __init__(self, schedule: MatmulSchedule) -> None:
        self.work, self.tiling = work, tiling = schedule.work, schedule.tiling
        down, across = tiling.cluster
        batch, self.groups = work.contraction.batch, work.contraction.groups
        rows = ceil_divide(work.rows.extent, tiling.height * down)
        self.tile_batch = variable("tile_batch", batch.extent)
        self.tile_row = variable("tile_row", rows)
        self.tile_column = variable("tile_column", ceil_divide(work.columns.extent, tiling.width * across))
        self.level = variable("level", variable("levels", tiling.stack + 1) if tiling.stack > 1 else ONE)
        """The tile's place in its stack."""
        self.tiles = (ONE if work.contraction.grouped_by is GroupedBy.ROW_IDS else batch.extent) * self.stacks_in(rows)
        """Those of a cluster, or a stack, count as one. Where groups have spans of rows, this is only a bound."""

        self.tile = variable("tile", self.tiles)

        is_split = self.groups and self.groups.owner and self.groups.grouping.run % (tiling.height * down)
        self.other_batch = variable("other_batch", batch.extent if is_split else ONE)
        """The group of the other tile down the cluster, if that can be another."""
        self.in_one_group = apply("eq", self.tile_batch, self.other_batch) if self.other_batch.variables else TRUE

        self.low, self.high = ZERO, work.rows.extent
        """The rows that the tiles of this member of the batch store."""
        if self.groups and self.groups.cover not in ((), (self.low, self.high)):
            own = variable("low", self.high + 1), variable("high", self.high + 1)
            self.low, self.high = span_along(work.rows) if self.groups.cover == self.groups.span else own

        self.has_producer_group = tiling.warps > GROUP_WARPS
        """Whether a whole warpgroup stands by the warps that fetch, to give its registers to the others."""
        self.edges = work.fetched_edges(tiling)
        self.has_copier = work.has_copier(tiling)
        producers = GROUP_WARPS if self.has_producer_group else 1 + self.has_copier
        self.tx = variable("tx", WARP * (tiling.warps + producers))
        resident = self.tiles if tiling.clusters is None else minimum(self.tiles, as_index(tiling.clusters))
        resident = as_index(tiling.clusters or 0) if tiling.crews > 1 else resident
        self.bx = variable("bx", resident)
        self.rank = variable("rank", tiling.blocks)
        self.warp = variable("warp", tiling.warps)
        self.lane = self.tx % WARP

        self.stride = resident if resident.is_constant or tiling.clusters is None else as_index(tiling.clusters)
        """From one of a cluster's tiles to its next."""
        self.turn = variable(
            "turn", ONE if resident is self.tiles else ceil_divide(self.tiles, self.stride * tiling.teams)
        )
        self.team = variable("team", tiling.teams)
        self.most_steps = ceil_divide(ceil_divide(work.contraction.depth.extent, work.step), tiling.splits)
        varies = self.groups is not None and self.groups.span != self.groups.cover and not work.blanks
        varies &= not (self.edges and self.most_steps is ONE)
        self.steps = variable("steps", self.most_steps + 1) if varies else self.most_steps
        self.step = variable("step", self.steps)
        depth = work.contraction.depth.extent
        self.terms = min(depth.value, work.step) if depth.is_constant else work.step
        """Those of a step that can lie within K."""
        self.lead = Buffer("lead", DataType.Index)
        """Which of the next group's tiles is this cluster's first."""
        self.slot, self.edge_slot = Buffer("slot", DataType.Index), Buffer("edge_slot", DataType.Index)
        """The stage that the next step takes, and the room that this tile's edges have."""
        self.stage = variable("stage", tiling.stages)

        self.rank_down, self.rank_across = self.rank % down, self.rank // down % across
        self.origin = {
            batch: self.tile_batch,
            work.rows: self.low + (self.tile_row * down + self.rank_down) * tiling.height,
            work.columns: (self.tile_column * across + self.rank_across) * tiling.width,
            work.contraction.depth: (self._first_step() + self.step) * work.step,
        }
        elements = tiling.stages * work.stage_bytes(tiling) // work.dtype.itemsize
        self.operands = Buffer("operands", work.dtype, SHARED, as_index(elements), alignment=SWIZZLE_BYTES)
        other = work.right[0].buffer.dtype
        renamed = replace(self.operands, name="right_operands", dtype=other, overlays=self.operands)
        self.right_operands = self.operands if other is work.dtype else renamed
        self.sums = Buffer("sums", DataType.Float, LOCAL, as_index(work.sums(tiling)))

    def stacks_in(self, rows: Scalar) -> Scalar:
        """The stacks in so many rows of tiles."""
        return ceil_divide(rows, self.tiling.stack) * extent_of(self.tile_column)

    def _first_step(self) -> Scalar:
        if self.work.contraction.grouped_by is GroupedBy.K:
            return span_along(self.work.contraction.depth)[0] // self.work.step
        return self.rank % self.tiling.splits * self.most_steps

    @staticmethod
    def of(kernel: Kernel) -> Frame:
        assert isinstance(kernel.schedule, MatmulSchedule)
        return Frame(kernel.schedule)

    @property
    def launch(self) -> dict[ParallelType, Scalar]:
        indices = {ParallelType.block_x: self.tx, ParallelType.cluster: self.rank, ParallelType.grid_x: self.bx}
        return {dimension: index for dimension, index in indices.items() if index.variables}

    @property
    def ordinal(self) -> Scalar:
        """How many tiles the block has had before this one."""
        return self.turn * self.tiling.teams + self.team

    @property
    def top(self) -> Scalar:
        """The first row of the cluster's tiles."""
        return self.low + self.tile_row * self.tiling.height * self.tiling.cluster[0]

    @property
    def has_new_columns(self) -> Scalar:
        """Whether no earlier tile of the stack has been multiplied."""
        if self.tiling.stack == 1 or not self.work.blanks:
            return less(self.level, 1)
        return apply("logical_or", less(self.level, 1), less(self.top - 1, span_along(self.work.rows)[0]))

    def first_sum(self, slab: Scalar, product: Scalar | int) -> Scalar:
        return (slab * len(self.work.contraction.sums) + product) * (self.tiling.width // 2)

    def at_origin(self, x: Scalar, moved: Mapping[Axis, Scalar] | None = None) -> Scalar:
        """Restates a formula at the tile's first point, or at another."""
        return substitute(
            x, {axis.index: at for axis, at in {**self.origin, **(moved or {})}.items() if axis.index.variables}
        )

    def first_slab(self) -> Scalar:
        """That of this warpgroup, among the tile's."""
        return self.warp // GROUP_WARPS % self.tiling.groups * self.tiling.slabs


def extent_of(index: Scalar) -> Scalar:
    return index.args[0] if index.variables else ONE


def value_of(counter: Buffer) -> Scalar:
    return load(counter, ZERO)


def call(function: str, *arguments: object) -> Effect:
    return Effect(function, tuple(as_index(x) if isinstance(x, int) else x for x in arguments))  # type: ignore[misc]


def by_one_lane(*body: Statement) -> If:
    return If(node("intrinsic", (), DataType.Bool, "elect_one"), body)


def barriers(name: str, count: int) -> Buffer:
    return Buffer(name, DataType.UInt64, SHARED, as_index(count))


def initialized(buffer: Buffer, arrivals: int) -> Block:
    at = variable("at", buffer.size)
    return loops([at], (call("mbarrier_init", buffer, at, arrivals),))
