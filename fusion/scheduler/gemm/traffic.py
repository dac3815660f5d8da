"""What TMA's boxes ask of L2 and of TMA itself, which depends on the length and the alignment of their rows."""

from __future__ import annotations

import math
from typing import NamedTuple

from fusion.scheduler.access import ceil_div
from fusion.scheduler.atoms import ACCUMULATOR
from fusion.scheduler.cost_model import CostModel
from fusion.scheduler.device import LINE_BYTES, SECTOR_BYTES
from fusion.scheduler.gemm.config import WIDEST_SWIZZLE, GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.tma import TmaView


class Side(NamedTuple):
    """A with the rows of the result, or B with its columns."""

    operands: int
    is_k_major: bool
    extent: int
    tile: int
    row_bytes: int
    """The bytes of one row in a k-tile."""
    alignment: int
    multicast: int
    swizzle_width: int = WIDEST_SWIZZLE


class Loads(NamedTuple):
    """What one CTA's loads of a side take, for one k-tile."""

    received_bytes: int
    l2_bytes: float
    issue_cycles: float


def operand_loads(side: Side, tile_k: int, tiles_per_edge: int, costs: CostModel) -> Loads:
    """A CTA meets the edge of the tensor, where TMA must fill in zeros, in one of `tiles_per_edge` tiles."""
    if side.is_k_major:
        boxes, box = 1, side.tile // side.multicast
        rows, row_bytes, alignment = side.tile, side.row_bytes, side.alignment
    else:
        boxes, box, itemsize = ceil_div(side.tile, side.swizzle_width), side.swizzle_width, side.row_bytes // tile_k
        rows, row_bytes, alignment = boxes * tile_k, box * itemsize, math.gcd(side.alignment, side.tile * itemsize)
    own_rows = side.operands * rows / side.multicast * max(row_bytes / LINE_BYTES, 1)
    past_edge = -(side.extent % side.tile) % max(box, 1) / tiles_per_edge
    zero_fill = past_edge * (costs.zero_filled_row if side.is_k_major else costs.zero_filled_column)
    return Loads(
        side.operands * rows * row_bytes,
        own_rows * _row_l2_bytes(min(row_bytes, LINE_BYTES), alignment, costs),
        side.operands * boxes * costs.box + own_rows * costs.box_row + zero_fill,
    )


def epilogue_l2_bytes(problem: GemmProblem, config: GemmConfig, alignment: int, costs: CostModel) -> float:
    """What the inputs and the results of one tile take from L2."""
    rows = (_subtile_row(problem, config, view) for _, view in problem.tma_accesses)
    each = sum(_row_l2_bytes(length * itemsize, alignment, costs) / length for length, itemsize in rows)
    return config.tile_m * config.tile_n * each / config.split_k


def partial_input_lines(problem: GemmProblem, config: GemmConfig) -> float:
    """The cache lines' worth of bytes that the subtiles of one tile's inputs touch, but leave to other subtiles."""
    rows = (_subtile_row(problem, config, view) for x, view in problem.tma_accesses if not isinstance(x, Store))
    each = sum(max(1 - length * itemsize / LINE_BYTES, 0) / length for length, itemsize in rows)
    return config.tile_m * config.tile_n * each / config.split_k


def _subtile_row(problem: GemmProblem, config: GemmConfig, view: TmaView) -> tuple[int, int]:
    """The elements in one row of a tensor's subtile, and the bytes of each. A transposed one's rows are 16 long."""
    return ACCUMULATOR.rows if view.inner == problem.m else config.subtile_n, view.buffer.dtype.itemsize


def _row_l2_bytes(length: int, alignment: int, costs: CostModel) -> float:
    """The aligned bytes that take L2 as long as a row does, on average, if rows start at multiples of `alignment`."""
    in_lines = LINE_BYTES + max(length - alignment, 0)
    inside_sector = max(1 - alignment / SECTOR_BYTES, 0)
    return length + costs.partial_line * (in_lines - length) + costs.partial_sector * inside_sector
