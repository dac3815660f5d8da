"""Estimates, in cycles, how long a tiling takes, and how long cuBLAS and a separate kernel would.

The constants are fitted to timings of several hundred tilings, on an H200 and an H100.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fusion.ir.dtypes import DataType
from fusion.ir.ops import OPS
from fusion.ir.scalar import Scalar, walk
from fusion.ir.tensor import GroupedBy
from fusion.scheduler.access import ceil_div, next_power_of_two, round_up
from fusion.scheduler.device import WARP, Device
from fusion.scheduler.gemm.config import SLAB, WARP_ROWS, Tiling
from fusion.scheduler.gemm.problem import Oriented
from fusion.scheduler.schedule.buffers import read
from fusion.scheduler.schedule.computes import expressions
from fusion.scheduler.tma import ROW_BYTES, View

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
NARROW_ROW = 1.5
"""For each row of a box, however short."""
PART_OF_LINE = 4
"""For each row of a fetched piece that is shorter than a line of the cache."""
EXCHANGE = 2500
PROMOTION_LATENCY = 110
PROMOTING_STEP = 60
SLAB_STALL = 20
L2_POWER = 0.15
"""Long FP8 products run at the power limit, so fetches slow them even where L2 keeps up."""
COPY_STALL = 15
"""What the tensor cores lose each time that a warp copies words."""
FOUR_GROUPS_SHARE = 0.8
"""Of an epilogue's time, when four warps of each scheduler hide each other's waits."""
RAGGED_STACK = 4
"""Where sizes only bound the rows, as they do for pages."""
CREW_GROUPS = 128
"""With so many groups each, crews get about equal work."""
STACK_START = 1 / 8
"""What a stack costs beside its tiles, in tiles."""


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
    stored = sum(each.buffer.dtype.itemsize for each in work.stores)
    return Epilogue(_instructions(walk(expressions(work.computes))), sum(x.dtype.itemsize for x in work.loads), stored)


@functools.lru_cache(maxsize=1024)
def instructions_after_runs(work: Oriented) -> float:
    """Those of a point that are left when its piece is stored. What only depends on a run's totals counts for none."""
    assert work.blocks is not None
    totals = {read(each.buffers[0]) for each in work.blocks.reductions}
    varying: set[Scalar] = set()
    for x in walk(expressions(work.stores)):
        if (x.op in ("read", "variable") and x not in totals) or not varying.isdisjoint(x.args):
            varying.add(x)
    return _instructions(varying)


def _instructions(values: Iterable[Scalar]) -> int:
    data = [x for x in values if x.dtype is not DataType.Index]
    calls = (x for x in data if x.op == "intrinsic" or (x.op in OPS and OPS[x.op].code[0].isalpha()))
    weights = (40 if str(x.attr).startswith(("uniform", "normal")) else 5 for x in calls if x.attr != "multiply_add")
    return sum(x.op not in ("const", "symbol", "read") for x in data) + sum(weights)


def cycles(work: Oriented, tiling: Tiling, sizes: Sizes, device: Device) -> float:
    """`sizes` are as the tile sees them."""
    resident = device.usable_sms(tiling.blocks) // tiling.blocks
    tiles, waves = _tiles_and_waves(work, tiling, sizes, resident)
    busy = min(tiles, resident) * tiling.blocks
    step = _step_cycles(work, tiling, sizes, busy, waves)
    loop, ending = step * ceil_div(ceil_div(sizes.depth, work.step), tiling.splits), _ending_cycles(work, tiling)
    if waves > 1:  # Idle multiprocessors leave their power and their share of L2 to the others.
        waves -= 0.19 * (waves - tiles / resident)
    if tiling.teams == 1:
        busy_time = waves * (loop + ending)
    else:  # An epilogue competes with the other team's products for shared memory and for issue slots.
        busy_time = waves * max(loop + 0.45 * ending, (loop + ending) / 2) + 0.55 * ending
    # While blocks join their sums, memory stands idle.
    joining = 0.5 * ending * (tiling.splits > 1)
    memory = _memory_cycles(work, tiling, sizes) * (device.sm_count / busy) ** 0.02
    overlapped = _soft_maximum(4, busy_time - joining, memory)
    return LAUNCH + CLUSTER_LAUNCH * (tiling.blocks > 1) + overlapped + joining


def best_stack(work: Oriented, tiling: Tiling, sizes: Sizes) -> int:
    """A longer one starts less often, and leaves blocks idle for longer at the end."""
    if not (work.only_reduces and work.fetched_edges(tiling) and tiling.clusters):
        return 1
    waves = _tiles_and_waves(work, tiling, sizes, tiling.clusters)[1]
    longest = RAGGED_STACK if work.is_paged else next_power_of_two(ceil_div(sizes.rows, tiling.height))
    return min(1 << round(math.log2(max(waves * STACK_START, 1)) / 2), longest)


def best_crews(work: Oriented, tiling: Tiling, sizes: Sizes) -> int:
    groups, clusters = work.contraction.groups, tiling.clusters or 1
    most = sizes.batch // CREW_GROUPS if groups and groups.cover else 1
    return max(crews for crews in range(1, max(most, 1) + 1) if clusters % crews == 0)


def _tiles_and_waves(work: Oriented, tiling: Tiling, sizes: Sizes, resident: int) -> tuple[float, float]:
    """Where groups cut the rows, the sizes are only means, so these are too."""
    height, groups = tiling.height * tiling.cluster[0], work.contraction.groups
    across = sizes.batch * ceil_div(sizes.columns, tiling.width * tiling.cluster[1])
    if groups is None or groups.grouping.by is GroupedBy.K:
        tiles = ceil_div(sizes.rows, height) * across
        return tiles, ceil_div(tiles, resident)
    padding = (height - math.gcd(groups.grouping.run, height)) / 2
    mean = max(sizes.rows + padding, height, groups.grouping.run) / height * across
    return mean, max(mean / resident + 0.5, 1) if sizes.rows > height else math.ceil(mean / resident)


def _memory_cycles(work: Oriented, tiling: Tiling, sizes: Sizes) -> float:
    """Multicast pays on the larger operand. On one that all blocks read anyway, it slows the other's stream."""
    epilogue = epilogue_of(work)
    left, right = sizes.rows * len(work.left), sizes.columns * len(work.right)
    operands = sizes.batch * sizes.depth * (left + right) * work.dtype.itemsize
    multicast = {(2, 1): right, (1, 2): left}.get(tiling.cluster, left + right)
    hindrance = 1 + 0.35 * max(1 - 4 * multicast / (left + right), 0)
    return (operands * hindrance + sizes.points * (epilogue.loaded_bytes + epilogue.stored_bytes)) / DRAM


@dataclass(frozen=True)
class _Fetch:
    """What one step takes of the operands on one side of a tile."""

    lines: float
    rows: float
    zero_rows: float


def _step_cycles(work: Oriented, tiling: Tiling, sizes: Sizes, busy: float, waves: float) -> float:
    """One step along K, while `busy` blocks run."""
    down, across = tiling.cluster
    height, width = tiling.height * len(work.left), tiling.width * len(work.right)
    # Beyond a group's rows come those of the next.
    rows = tiling.height if work.contraction.grouped_by in (GroupedBy.ROW_IDS, GroupedBy.M) else sizes.rows
    left = _fetch(work, work.left, rows, sizes.depth, tiling.height, across, SLAB, waves)
    right = _fetch(work, work.right, sizes.columns, sizes.depth, tiling.width, down, tiling.strip, waves)
    from_l2 = (left.lines / across + right.lines / down) * work.row_bytes * busy / L2
    products = height * width / 34 + 29 * (tiling.groups > 1)
    return _soft_maximum(
        8,
        products + (_promoting_stalls(work, tiling) + L2_POWER * from_l2 * (waves > 1) if tiling.unit else 0),
        height * (SLAB * width // (tiling.unit or width) + width) / SHARED,
        _promotion_cycles(work, tiling),
        (left.lines + right.lines) * work.row_bytes / INTAKE + ZERO_FILL * (left.zero_rows + right.zero_rows),
        (left.rows + right.rows) * NARROW_ROW * (tiling.strip < SLAB),
        from_l2,
        FETCH_LATENCY / (tiling.stages - 1),
        SHORTEST_STEP,
    )


def _promoting_stalls(work: Oriented, tiling: Tiling) -> float:
    copied = (each for each in work.fetched_scales(tiling) if not work.boxes(each, tiling))
    copies = sum(ceil_div(work.count(each, tiling), WARP) for each in copied)
    return PROMOTING_STEP + SLAB_STALL * (tiling.slabs > 1 and not work.has_own_scales(tiling)) + COPY_STALL * copies


def _promotion_cycles(work: Oriented, tiling: Tiling) -> float:
    """What one warpgroup takes for a step, as it waits for each unit's products before it adds them up."""
    if work.contraction.block is None:
        return 0
    blocks, units = work.step // work.contraction.block, 2 * work.sums(tiling) // tiling.unit
    products = max(2 * tiling.unit, SLAB * tiling.groups + tiling.unit)
    promoting = 0.2 + 1 / tiling.slabs if work.has_own_scales(tiling) else 0.5  # One read of them serves all slabs.
    return units * (products + blocks * (PROMOTION_LATENCY + tiling.unit * promoting))


def _fetch(
    work: Oriented, views: Sequence[View], extent: int, depth: int, side: int, sharers: int, strip: int, waves: float
) -> _Fetch:
    """A row of a box that does not start at a line of the cache may ask for two."""
    if work.is_transposed(views[0]):
        box, straddles = strip, bool(extent % strip or side % strip) * strip / SLAB
        rows = ceil_div(side, strip) * work.step
    else:
        box, straddles, rows = side // sharers, bool(depth % work.step), side
    zero_rows = -(extent % side) % box / (1 if waves == 1 else ceil_div(extent, side))
    return _Fetch(len(views) * round_up(side, box) * (1 + straddles), len(views) * rows, zero_rows)


def _ending_cycles(work: Oriented, tiling: Tiling) -> float:
    epilogue = epilogue_of(work)
    moved = epilogue.loaded_bytes + epilogue.stored_bytes
    point = (epilogue.instructions / 210 + moved / (38 if tiling.buffers else 9)) * (1.25 if tiling.teams > 1 else 1)
    point *= FOUR_GROUPS_SHARE if tiling.groups == 4 else 1
    point += _row_penalty(work, tiling)
    piece = 120 + 420 * bool(epilogue.loaded_bytes) / tiling.buffers if tiling.buffers else 0
    sums = tiling.height * tiling.width * len(work.contraction.sums)
    exchange = EXCHANGE + sums * round_up(tiling.warps, tiling.splits) / tiling.warps / 6
    return 80 + tiling.height * tiling.width * point + tiling.pieces * piece + exchange * (tiling.splits > 1)


def _row_penalty(work: Oriented, tiling: Tiling) -> float:
    """A point's share of what the epilogue pays to fetch its inputs in rows shorter than a line of the cache.

    Warps side by side finish the lines of a turned box together. One warp takes those of another in several visits.
    """
    inputs = [(view.inner, view.buffer.dtype.itemsize) for x, view in work.views if x in work.loads]
    turned = sum(inner == work.rows and itemsize < 4 for inner, itemsize in inputs)
    short = sum(inner is work.columns and itemsize * tiling.chunk < ROW_BYTES for inner, itemsize in inputs)
    return turned * NARROW_ROW / WARP_ROWS + short * bool(tiling.buffers) * PART_OF_LINE / tiling.chunk


def _soft_maximum(power: int, *times: float) -> float:
    """Limits that are near each other cost more than the tightest alone."""
    return float(sum(time**power for time in times) ** (1 / power))


def separate_cycles(work: Oriented, sizes: Sizes, epilogue_bytes: float, *, needs_launch: bool) -> float:
    """The epilogue in a memory-bound kernel, which moves cuBLAS's results and `epilogue_bytes` more for each point."""
    moved = len(work.contraction.sums) * work.dtype.itemsize + epilogue_bytes
    return LAUNCH * needs_launch + sizes.points * moved / DRAM
