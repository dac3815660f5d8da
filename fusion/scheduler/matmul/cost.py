"""Estimates, in cycles, how long a tiling takes, and how long cuBLAS and a separate kernel would.

The constants are fitted to timings of several hundred tilings, on an H200 and an H100.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from fusion.ir.dtypes import DataType
from fusion.ir.ops import OPS
from fusion.ir.scalar import walk
from fusion.scheduler.access import ceil_div
from fusion.scheduler.device import Device
from fusion.scheduler.matmul.boxes import ROW_BYTES, View
from fusion.scheduler.matmul.tiling import SLAB, Oriented, Tiling
from fusion.scheduler.schedule import expressions

# Bytes a cycle: for the whole device, and then for one multiprocessor.
DRAM = 2300
L2 = 6350
INTAKE = 157
SHARED = 122

LAUNCH = 3100
CLUSTER_LAUNCH = 275
FETCH_LATENCY = 1300
SHORTEST_STEP = 90
ZERO_FILL = 4.8
"""For each row of a box that lies outside its tensor."""
EXCHANGE = 2500


@dataclass(frozen=True)
class Sizes:
    batch: int
    rows: int
    columns: int
    depth: int

    @property
    def swapped(self) -> Sizes:
        return Sizes(self.batch, self.columns, self.rows, self.depth)

    @property
    def points(self) -> int:
        return self.batch * self.rows * self.columns


@dataclass(frozen=True)
class Epilogue:
    """What one point of the result costs."""

    instructions: float
    loaded_bytes: int
    stored_bytes: int


@functools.lru_cache(maxsize=1024)
def epilogue_of(work: Oriented) -> Epilogue:
    data = [x for x in walk(expressions(work.stores)) if x.dtype is not DataType.Index]
    calls = (x for x in data if x.op == "intrinsic" or (x.op in OPS and OPS[x.op].code[0].isalpha()))
    weights = (40 if str(x.attr).startswith(("uniform", "normal")) else 5 for x in calls)
    instructions = sum(x.op not in ("const", "symbol", "read") for x in data) + sum(weights)
    stored = sum(each.buffer.dtype.itemsize for each in work.stores)
    return Epilogue(instructions, sum(x.dtype.itemsize for x in work.loads), stored)


def cycles(work: Oriented, tiling: Tiling, sizes: Sizes, device: Device) -> float:
    """`sizes` are as the tile sees them."""
    down, across = tiling.cluster
    tiles = sizes.batch * ceil_div(sizes.rows, tiling.height * down) * ceil_div(sizes.columns, tiling.width * across)
    resident = device.usable_sms(tiling.blocks) // tiling.blocks
    waves: float = ceil_div(tiles, resident)
    step = _step_cycles(work, tiling, sizes, min(tiles, resident) * tiling.blocks, waves)
    loop, ending = step * ceil_div(ceil_div(sizes.depth, work.step), tiling.splits), _ending_cycles(work, tiling)
    if waves > 1:  # Idle multiprocessors leave their power and their share of L2 to the others.
        waves -= 0.19 * (waves - tiles / resident)
    if tiling.teams == 1:
        busy_time = waves * (loop + ending)
    else:  # An epilogue competes with the other team's products for shared memory and for issue slots.
        busy_time = waves * max(loop + 0.45 * ending, (loop + ending) / 2) + 0.55 * ending
    # While blocks join their sums, memory stands idle.
    joining = 0.5 * ending * (tiling.splits > 1)
    overlapped = _soft_maximum(4, busy_time - joining, _memory_cycles(work, tiling, sizes))
    return LAUNCH + CLUSTER_LAUNCH * (tiling.blocks > 1) + overlapped + joining


def _memory_cycles(work: Oriented, tiling: Tiling, sizes: Sizes) -> float:
    """Multicast pays on the larger operand. On one that all blocks read anyway, it slows the other's stream."""
    epilogue = epilogue_of(work)
    left, right = sizes.rows * len(work.left), sizes.columns * len(work.right)
    operands = sizes.batch * sizes.depth * (left + right) * work.dtype.itemsize
    multicast = {(2, 1): right, (1, 2): left}.get(tiling.cluster, left + right)
    hindrance = 1 + 0.2 * max(1 - 4 * multicast / (left + right), 0)
    return (operands * hindrance + sizes.points * (epilogue.loaded_bytes + epilogue.stored_bytes)) / DRAM


def _step_cycles(work: Oriented, tiling: Tiling, sizes: Sizes, busy: int, waves: float) -> float:
    """One step along K, while `busy` blocks run."""
    down, across = tiling.cluster
    left, right = tiling.height * len(work.left), tiling.width * len(work.right)
    left_lines = left * _lines_a_row(work, work.left[0], sizes.rows, tiling.height, sizes.depth, SLAB)
    right_lines = _lines_a_row(work, work.right[0], sizes.columns, tiling.width, sizes.depth, tiling.strip)
    right_lines *= len(work.right) * work.fetched_width(tiling)
    outside = 0.0
    for extent, side, blocks in (sizes.rows, tiling.height, down), (sizes.columns, tiling.width, across):
        spare = -extent % (side * blocks)
        outside += min(spare, side) if waves == 1 else spare / ceil_div(extent, side)
    return _soft_maximum(
        8,
        left * right / 34 + 29 * (tiling.groups > 1),
        left * (SLAB + right) / SHARED,
        (left_lines + right_lines) * ROW_BYTES / INTAKE + ZERO_FILL * outside,
        (left_lines / across + right_lines / down) * ROW_BYTES * busy / L2,
        FETCH_LATENCY / (tiling.stages - 1),
        SHORTEST_STEP,
    )


def _lines_a_row(work: Oriented, operand: View, extent: int, side: int, depth: int, strip: int) -> float:
    """For each 128 bytes. A row of a box that does not start at a line of the cache may ask for two."""
    if not work.is_transposed(operand):
        return 1 + bool(depth % work.step)
    return (1 + bool(extent % strip or side % strip) * strip / SLAB) * math.sqrt(SLAB / strip)


def _ending_cycles(work: Oriented, tiling: Tiling) -> float:
    epilogue = epilogue_of(work)
    moved = epilogue.loaded_bytes + epilogue.stored_bytes
    point = (epilogue.instructions / 210 + moved / (38 if tiling.buffers else 9)) * (1.25 if tiling.teams > 1 else 1)
    piece = 120 + 420 * bool(epilogue.loaded_bytes) / tiling.buffers if tiling.buffers else 0
    sums = tiling.height * tiling.width * len(work.contraction.sums)
    exchange = EXCHANGE + sums * ceil_div(tiling.warps, tiling.splits) * tiling.splits / tiling.warps / 6
    return 80 + tiling.height * tiling.width * point + tiling.pieces * piece + exchange * (tiling.splits > 1)


def _soft_maximum(power: int, *times: float) -> float:
    """Limits that are near each other cost more than the tightest alone."""
    return float(sum(time**power for time in times) ** (1 / power))


def separate_cycles(work: Oriented, sizes: Sizes, spared_bytes: int) -> float:
    """A pointwise kernel for the epilogue. Each point moves `spared_bytes` fewer if it joins a kernel that runs anyway."""
    epilogue = epilogue_of(work)
    moved = len(work.contraction.sums) * work.dtype.itemsize + epilogue.loaded_bytes + epilogue.stored_bytes
    return LAUNCH * (not spared_bytes) + sizes.points * (moved - spared_bytes) / DRAM
