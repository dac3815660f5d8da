"""The indices and buffers that all of a matmul's passes speak of."""

from __future__ import annotations

from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide, minimum
from fusion.ir.scalar import ONE, Scalar, as_index, node, variable
from fusion.lowering.kernel import Block, Effect, If, Kernel, Statement, loops
from fusion.scheduler.device import WARP
from fusion.scheduler.matmul.tiling import GROUP_WARPS, MatmulSchedule
from fusion.scheduler.nest import ParallelType
from fusion.scheduler.schedule import LOCAL, SHARED, Buffer

SWIZZLE_BYTES = 1024
"""The period of the widest swizzle, at a multiple of which a box must start."""


class Frame:
    def __init__(self, schedule: MatmulSchedule) -> None:
        self.work, self.tiling = work, tiling = schedule.work, schedule.tiling
        down, across = tiling.cluster
        batch = work.contraction.batch
        self.tile_batch = variable("tile_batch", batch.extent)
        self.tile_row = variable("tile_row", ceil_divide(work.rows.extent, tiling.height * down))
        self.tile_column = variable("tile_column", ceil_divide(work.columns.extent, tiling.width * across))
        self.tiles = batch.extent * extent_of(self.tile_row) * extent_of(self.tile_column)
        """Those of a cluster count as one."""

        self.has_producer_group = tiling.warps > GROUP_WARPS
        """Whether a whole warpgroup stands by the one thread that fetches, to give its registers to the others."""
        self.tx = variable("tx", WARP * (tiling.warps + (GROUP_WARPS if self.has_producer_group else 1)))
        resident = self.tiles if tiling.clusters is None else minimum(self.tiles, as_index(tiling.clusters))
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
        self.step = variable("step", ceil_divide(ceil_divide(work.contraction.depth.extent, work.step), tiling.splits))
        self.stage = variable("stage", tiling.stages)

        self.rank_down, self.rank_across = self.rank % down, self.rank // down % across
        self.origin = {
            batch: self.tile_batch,
            work.rows: (self.tile_row * down + self.rank_down) * tiling.height,
            work.columns: (self.tile_column * across + self.rank_across) * tiling.width,
        }
        elements = tiling.stages * work.stage_bytes(tiling) // work.dtype.itemsize
        self.operands = Buffer("operands", work.dtype, SHARED, as_index(elements), alignment=SWIZZLE_BYTES)
        self.sums = Buffer("sums", DataType.Float, LOCAL, as_index(work.sums(tiling)))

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

    def first_sum(self, slab: Scalar, product: int) -> Scalar:
        return (slab * len(self.work.contraction.sums) + product) * (self.tiling.width // 2)

    def first_slab(self) -> Scalar:
        """That of this warpgroup, among the tile's."""
        return self.warp // GROUP_WARPS % self.tiling.groups * self.tiling.slabs


def extent_of(index: Scalar) -> Scalar:
    return index.args[0] if index.variables else ONE


def call(function: str, *arguments: object) -> Effect:
    return Effect(function, tuple(as_index(x) if isinstance(x, int) else x for x in arguments))  # type: ignore[misc]


def by_one_lane(*body: Statement) -> If:
    return If(node("intrinsic", (), DataType.Bool, "elected"), body)


def barriers(name: str, count: int) -> Buffer:
    return Buffer(name, DataType.UInt64, SHARED, as_index(count))


def initialized(buffer: Buffer, arrivals: int) -> Block:
    at = variable("at", buffer.size)
    return loops([at], (call("init_barrier", buffer, at, arrivals),))
