"""Estimates, in cycles, how long a GEMM takes under a configuration. The constants are a target's `CostModel`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusion.ir.arithmetic import substitute
from fusion.ir.dtypes import DataType
from fusion.ir.ops import OPS
from fusion.ir.scalar import ZERO, Scalar, find, walk
from fusion.ir.tensor import GroupedBy
from fusion.scheduler.access import ceil_div, round_up
from fusion.scheduler.atoms import ACCUMULATOR
from fusion.scheduler.cost_model import CostModel
from fusion.scheduler.device import WARP, WARPGROUP, Device
from fusion.scheduler.gemm.column_sums import SUM_INSTRUCTIONS
from fusion.scheduler.gemm.config import MMA_M, WIDEST_SWIZZLE, GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.gemm.sizes import Sizes
from fusion.scheduler.schedule.buffers import read
from fusion.scheduler.schedule.computes import expressions
from fusion.scheduler.tma import SWIZZLE_BYTES, TmaView

CALL_INSTRUCTIONS = 5
"""The instructions that a function such as `exp` takes beyond the first."""
DRAW_INSTRUCTIONS = 40
CODE_INSTRUCTIONS = 2
"""One weight's share of the instructions that load codes, round pairs of values, and issue the MMAs."""
FIELD_INSTRUCTIONS = 2
"""The instructions that make a float of some bits of a code."""


class ElementCost(NamedTuple):
    """What the epilogue spends on one element of the accumulator."""

    instructions: float
    loaded_bytes: int
    stored_bytes: int

    @property
    def moved_bytes(self) -> int:
        return self.loaded_bytes + self.stored_bytes


class _Traffic(NamedTuple):
    """What TMA loads of A, or of B, for one k-tile."""

    lines: float
    """The number of cache lines that it asks for."""
    box_rows: float
    zero_filled_rows: float


class Pace(NamedTuple):
    """The time of the tiles of one cluster, without the launch and without waiting for DRAM."""

    each_tile: float
    tail: float
    """The part of the last epilogue that no mainloop hides."""

    def after(self, waves: float) -> float:
        return waves * self.each_tile + self.tail


@dataclass(frozen=True)
class Estimate:
    """The time of one kernel, part by part. The sizes are the kernel's own, after any swap of A and B."""

    problem: GemmProblem
    config: GemmConfig
    sizes: Sizes
    device: Device
    costs: CostModel
    counts_unstaged_stores: bool = False
    """True to charge a staged epilogue for the stores that threads make themselves. The constants were fitted without
    that charge, but a sibling needs it, as its share of a launch must match its time."""

    def total(self) -> float:
        return self._total(self._epilogue())

    def lower_bound(self) -> float:
        """The total with an epilogue that is staged at no cost. It needs only the tile shape and the stages."""
        return self._total(self._free_epilogue())

    def pace(self, busy_sms: float, *, lower_bound: bool = False) -> Pace:
        """The pace of each cluster while this many SMs share L2, whatever kernel they run."""
        return self._pace(self._free_epilogue() if lower_bound else self._epilogue(), busy_sms, self.waves)

    @property
    def waves(self) -> float:
        return self._tiles_and_waves(self._resident)[1]

    @property
    def _resident(self) -> int:
        return self.device.usable_sms(self.config.cluster_size) // self.config.cluster_size

    def _total(self, epilogue: float) -> float:
        resident = self._resident
        tiles, waves = self._tiles_and_waves(resident)
        busy_sms = min(tiles, resident) * self.config.cluster_size
        pace = self._pace(epilogue, busy_sms, waves)
        if waves > 1:
            waves -= self.costs.idle_wave * (waves - tiles / resident)
        return self._launch(pace.after(waves), self._dram(), epilogue, busy_sms)

    def _pace(self, epilogue: float, busy_sms: float, waves: float) -> Pace:
        k_tiles = ceil_div(ceil_div(self.sizes.k, self.problem.tile_k), self.config.split_k)
        mainloop, contention = self._k_tile(busy_sms, waves) * k_tiles, self.costs.pingpong_contention
        if self.config.pingpong:
            return Pace(max(mainloop + contention * epilogue, (mainloop + epilogue) / 2), (1 - contention) * epilogue)
        return Pace(mainloop + epilogue, 0)

    def _launch(self, compute: float, dram: float, epilogue: float, busy_sms: float) -> float:
        """The time of a launch whose slowest cluster needs `compute`, and whose bytes need `dram` at the full rate."""
        config, costs = self.config, self.costs
        not_overlapped = costs.split_k_idle * epilogue * (config.split_k > 1)
        dram *= (self.device.sm_count / busy_sms) ** costs.idle_dram
        launch = costs.launch + costs.cluster_launch * (config.cluster_size > 1)
        return launch + _soft_maximum(4, compute - not_overlapped, dram) + not_overlapped

    @staticmethod
    def side_by_side(siblings: Sequence[Estimate]) -> float:
        """The time of one launch in which each GEMM has clusters of its own. All share L2 and DRAM."""
        tiles = [each.sizes.tiles(each.config) for each in siblings]
        clusters = [min(own, x.config.persistent_clusters or own) for own, x in zip(tiles, siblings, strict=True)]
        busy_sms, dram = sum(clusters) * siblings[0].config.cluster_size, sum(each._dram() for each in siblings)
        # Clusters that are not persistent may be more than the device holds at a time.
        rounds = ceil_div(sum(clusters), siblings[0]._resident)
        busy_sms = min(busy_sms, siblings[0].device.sm_count)
        return max(
            x._launch(x.pace(busy_sms).after(rounds * waves), dram, x._epilogue(), busy_sms)
            for x, waves in zip(siblings, map(ceil_div, tiles, clusters), strict=True)
        )

    def _tiles_and_waves(self, resident: int) -> tuple[float, float]:
        """The numbers of cluster tiles and of waves. With groups along M, both are expected values."""
        config, sizes, groups = self.config, self.sizes, self.problem.contraction.groups
        rows = config.tile_m * config.cluster_m
        if groups is None or groups.grouping.by is GroupedBy.K:
            tiles = sizes.tiles(config)
            return tiles, ceil_div(tiles, resident)
        across = sizes.batch * ceil_div(sizes.n, config.tile_n * config.cluster_n)
        padding = (rows - math.gcd(groups.grouping.alignment, rows)) / 2
        mean = max(sizes.m + padding, rows, groups.grouping.alignment) / rows * across
        return mean, max(mean / resident + 0.5, 1) if sizes.m > rows else math.ceil(mean / resident)

    def _dram(self) -> float:
        """Multicast pays on the larger operand. On one that all CTAs read anyway, it slows the other's stream."""
        problem, config, sizes = self.problem, self.config, self.sizes
        a, b = sizes.m * len(problem.a) * problem.a_row_bytes // problem.tile_k_bytes, sizes.n * len(problem.b)
        operand_bytes = sizes.batch * sizes.k * (a + b) * problem.dtype.itemsize
        multicast = b if config.cluster_m > 1 else a if config.cluster_n > 1 else a + b
        hindrance = 1 + self.costs.multicast_hindrance * max(1 - 4 * multicast / (a + b), 0)
        return (operand_bytes * hindrance + sizes.elements * element_cost(problem).moved_bytes) / self.costs.dram_bytes

    def _k_tile(self, busy_sms: float, waves: float) -> float:
        """One iteration of the mainloop, which takes as long as its slowest resource."""
        problem, config, costs = self.problem, self.config, self.costs
        rows, columns = config.tile_m * len(problem.a), config.tile_n * len(problem.b)
        if problem.quantized:
            return self._dequantizing_k_tile(rows, columns, busy_sms)
        # Past the end of a group, TMA finds the next group's rows, so it fills in no zeros.
        m = config.tile_m if problem.contraction.grouped_by in (GroupedBy.ROW_IDS, GroupedBy.M) else self.sizes.m
        a = self._traffic(problem.a, m, config.tile_m, config.cluster_n, WIDEST_SWIZZLE, waves)
        b = self._traffic(problem.b, self.sizes.n, config.tile_n, config.cluster_m, config.b_swizzle_width, waves)
        l2 = (
            (a.lines / config.cluster_n + b.lines / config.cluster_m) * problem.tile_k_bytes * busy_sms / costs.l2_bytes
        )
        tensor_cores = rows * columns / costs.mma_elements + costs.cooperative_k_tile * (config.warpgroups > 1)
        if config.promotion_n:
            tensor_cores += self._promotion_stalls() + costs.l2_power * l2 * (waves > 1)
        elif problem.contraction.grouped_by is GroupedBy.M and problem.dtype.itemsize == 2:
            tensor_cores *= 1 + costs.span_tile * max(rows * columns / (2 * MMA_M) ** 2 - 1, 0)
        gathered = sum(side for views, side in ((problem.a, rows), (problem.b, columns)) if views[0].gathered)
        # Each MMA reads its own rows of A and all its columns of B.
        operand_rows = rows // MMA_M * (MMA_M * columns // (config.promotion_n or columns) + columns)
        zero_fill = costs.zero_filled_row * (a.zero_filled_rows + b.zero_filled_rows)
        return _soft_maximum(
            8,
            tensor_cores,
            operand_rows * SWIZZLE_BYTES / costs.shared_bytes,
            self._promotion(),
            (a.lines + b.lines) * problem.tile_k_bytes / costs.tma_bytes + zero_fill,
            (a.box_rows + b.box_rows) * costs.box_row * (config.b_swizzle_width < WIDEST_SWIZZLE),
            gathered * costs.gathered_line,
            l2,
            costs.tma_latency / (config.stages - 1),
            costs.shortest_k_tile,
        )

    def _dequantizing_k_tile(self, rows: int, columns: int, busy_sms: float) -> float:
        """Like `_k_tile`, for a mainloop whose threads compute A.

        Each of an SM's schedulers issues an instruction a cycle if it has two warps, and half as many with one.
        """
        problem, config, costs = self.problem, self.config, self.costs
        a_bytes, b_bytes = rows * problem.a_row_bytes, columns * problem.tile_k_bytes
        lanes = WARPGROUP * min(config.warpgroups / 2, 1)
        return _soft_maximum(
            8,
            config.tile_m * problem.tile_k * _dequantizing_instructions(problem) / lanes,
            rows * columns / costs.mma_elements * problem.tile_k_bytes / SWIZZLE_BYTES,
            (2 * a_bytes + rows // MMA_M * b_bytes) / costs.shared_bytes,
            (a_bytes + b_bytes) / costs.tma_bytes,
            (a_bytes / config.cluster_n + b_bytes / config.cluster_m) * busy_sms / costs.l2_bytes,
            costs.tma_latency / (config.stages - 1),
        )

    def _traffic(
        self, views: Sequence[TmaView], extent: int, tile: int, multicast: int, atom: int, waves: float
    ) -> _Traffic:
        """`extent` and `tile` are M and tile_m, or N and tile_n. A box's row that straddles two lines asks for both."""
        straddling: float
        if self.problem.is_k_major(views[0]):
            box, straddling, rows = tile // multicast, bool(self.sizes.k % self.problem.tile_k), tile
        else:
            box, straddling = atom, bool(extent % atom or tile % atom) * atom / WIDEST_SWIZZLE
            rows = ceil_div(tile, atom) * self.problem.tile_k
        zero_filled = -(extent % tile) % box / (1 if waves == 1 else ceil_div(extent, tile))
        return _Traffic(len(views) * round_up(tile, box) * (1 + straddling), len(views) * rows, zero_filled)

    def _promotion_stalls(self) -> float:
        """The time for each k-tile in which promotion leaves the tensor cores idle."""
        problem, config, costs = self.problem, self.config, self.costs
        copies = sum(ceil_div(each.count, WARP) for each in problem.staged_scales(config) if not each.boxes)
        is_tall = config.mma_tiles > 1 and not problem.has_column_scales(config)
        return costs.promotion_k_tile + costs.promotion_mma_tiles * is_tall + costs.cp_async_stall * copies

    def _promotion(self) -> float:
        """One warpgroup's time for a k-tile, given that it waits for each slice's MMAs before it promotes them."""
        problem, config, costs = self.problem, self.config, self.costs
        if (promotion_k := problem.contraction.promotion_k) is None or not (n := config.promotion_n):
            return 0
        slices = problem.accumulator_registers(config) // ACCUMULATOR.registers(n)
        mmas = max(2 * n, MMA_M * config.warpgroups + n)
        # A column's own scale is read once for all the warpgroup's MMA tiles.
        has_own = problem.has_column_scales(config)
        column = costs.scaled_column + 1 / config.mma_tiles if has_own else costs.promotion_column
        return slices * (mmas + problem.tile_k // promotion_k * (costs.promotion_latency + n * column))

    def _epilogue(self) -> float:
        config, costs, stages = self.config, self.costs, self.config.epilogue_stages
        has_inputs = bool(element_cost(self.problem).loaded_bytes)
        subtile = costs.subtile + costs.subtile_input * has_inputs / stages if stages else 0
        least = self._least_epilogue(costs.staged_bytes if stages else costs.direct_bytes)
        return (
            least + config.tile_m * config.tile_n * (self._short_rows() + self._unstaged()) + config.subtiles * subtile
        )

    def _unstaged(self) -> float:
        """One element's further time for the stores of a staged epilogue that TMA cannot address."""
        if not (self.counts_unstaged_stores and self.config.epilogue_stages):
            return 0
        staged = self.problem.staged_accesses(self.config)
        unstaged = sum(x.buffer.dtype.itemsize for x in self.problem.stores if x not in staged)
        return unstaged / self.costs.direct_bytes - unstaged / self.costs.staged_bytes

    def _free_epilogue(self) -> float:
        return self._least_epilogue(max(self.costs.staged_bytes, self.costs.direct_bytes))

    def _least_epilogue(self, bandwidth: float) -> float:
        """The part of the epilogue's time that does not depend on how a tile is cut into subtiles."""
        config, costs, each = self.config, self.costs, element_cost(self.problem)
        reused = sum(itemsize * max(1 - period / config.tile_n, 0) for itemsize, period in _tables(self.problem))
        element = each.instructions / costs.epilogue_instructions + (each.moved_bytes - reused) / bandwidth
        if config.pingpong:
            element *= costs.pingpong_epilogue if config.warpgroups == 1 else costs.wide_pingpong_epilogue
        element *= costs.four_warpgroups_epilogue if config.warpgroups == 4 else 1
        return costs.epilogue_start + config.tile_m * config.tile_n * element + self._split_k()

    def _split_k(self) -> float:
        config, warps = self.config, self.config.consumer_warps
        if config.split_k == 1:
            return 0
        sent = config.tile_m * config.tile_n * len(self.problem.contraction.results)
        return (
            self.costs.split_k_barriers + sent * round_up(warps, config.split_k) / warps / self.costs.split_k_elements
        )

    def _short_rows(self) -> float:
        """One element's share of the time lost to epilogue inputs whose boxes have rows shorter than a cache line.

        Neighbouring warps use up the lines of a transposed box together. One warp visits those of any other repeatedly.
        """
        problem, config, costs = self.problem, self.config, self.costs
        inputs = [(view.inner, view.buffer.dtype.itemsize) for x, view in problem.tma_accesses if x in problem.inputs]
        transposed = sum(inner == problem.m and itemsize < 4 for inner, itemsize in inputs)
        short = sum(inner is problem.n and itemsize * config.subtile_n < SWIZZLE_BYTES for inner, itemsize in inputs)
        short *= bool(config.epilogue_stages)
        return transposed * costs.transposed_row / ACCUMULATOR.rows + short * costs.partial_line / config.subtile_n


def separate_epilogue(
    problem: GemmProblem, sizes: Sizes, costs: CostModel, epilogue_bytes: float, *, needs_launch: bool
) -> float:
    """The time of the epilogue in a memory-bound kernel, which moves cuBLAS's results and `epilogue_bytes` for each."""
    result = DataType.Int32 if problem.dtype is DataType.Char else problem.dtype
    moved = len(problem.contraction.results) * result.itemsize + epilogue_bytes
    return costs.launch * needs_launch + sizes.elements * moved / costs.dram_bytes


@functools.lru_cache(maxsize=1024)
def element_cost(problem: GemmProblem) -> ElementCost:
    loaded = sum(x.dtype.itemsize for x in problem.inputs)
    stored = sum(x.buffer.dtype.itemsize for x in problem.stores)
    summing = SUM_INSTRUCTIONS * len(problem.column_sums.sums) if problem.column_sums else 0
    return ElementCost(_instructions(walk(expressions(problem.epilogue))) + summing, loaded, stored)


@functools.lru_cache(maxsize=1024)
def _dequantizing_instructions(problem: GemmProblem) -> int:
    """The instructions for one element of each quantised weight, without those that a group's elements share."""
    total = 0
    for weight in problem.quantized:
        fields = dict(weight.fields)
        own = (x for x in walk([weight.value], fields) if x not in fields and weight.codes in walk([x]))
        total += CODE_INSTRUCTIONS + FIELD_INSTRUCTIONS * len(fields) + _instructions(own)
    return total


@functools.lru_cache(maxsize=1024)
def _tables(problem: GemmProblem) -> list[tuple[int, int]]:
    """The item size and the period of each input that repeats along N, as RoPE's do. A thread loads one period."""
    column = problem.n.index
    wraps = ((x, wrap) for x in problem.inputs for wrap in find("%", x.args) if wrap.args[0] is column)
    repeating = ((x, wrap.args[1]) for x, wrap in wraps if column not in substitute(x, {wrap: ZERO}).variables)
    return [(x.dtype.itemsize, period.value) for x, period in repeating if period.is_constant]


@functools.lru_cache(maxsize=1024)
def instructions_after_reductions(problem: GemmProblem) -> float:
    """The instructions for each element that follow the blockwise reductions, without those done once a block."""
    assert problem.blockwise is not None
    totals = {read(each.buffers[0]) for each in problem.blockwise.reductions}
    varying: set[Scalar] = set()
    for x in walk(expressions(problem.stores)):
        if (x.op in ("read", "variable") and x not in totals) or not varying.isdisjoint(x.args):
            varying.add(x)
    return _instructions(varying)


def _instructions(values: Iterable[Scalar]) -> int:
    data = [x for x in values if x.dtype is not DataType.Index]
    calls = [x for x in data if x.op == "intrinsic" or (x.op in OPS and OPS[x.op].code[0].isalpha())]
    draws = sum(str(x.attr).startswith(("uniform", "normal")) for x in calls)
    others = sum(x.attr != "multiply_add" for x in calls) - draws
    ops = sum(x.op not in ("const", "symbol", "read") for x in data)
    return ops + draws * DRAW_INSTRUCTIONS + others * CALL_INSTRUCTIONS


def _soft_maximum(power: int, *times: float) -> float:
    """A norm of the times. It exceeds their maximum where several are close, as limits that are close interfere."""
    return float(sum(time**power for time in times) ** (1 / power))
