"""Estimates, in cycles, how long a GEMM takes under a configuration. The constants are a target's `CostModel`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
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
from fusion.scheduler.device import WARP, Device
from fusion.scheduler.gemm.column_sums import SUM_INSTRUCTIONS
from fusion.scheduler.gemm.config import MMA_M, GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.gemm.sizes import Sizes
from fusion.scheduler.gemm.traffic import Loads, Side, epilogue_l2_bytes, operand_loads, partial_input_lines
from fusion.scheduler.schedule.buffers import read
from fusion.scheduler.schedule.computes import expressions
from fusion.scheduler.tma import SWIZZLE_BYTES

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


class _KTile(NamedTuple):
    """One iteration of the mainloop."""

    cycles: float
    energy: float
    """The time that one SM's share of the device's power needs to move its data."""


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
        return self._total(self._epilogue)

    def lower_bound(self) -> float:
        """The total with an epilogue that is staged at no cost. It needs only the tile shape and the stages."""
        return self._total(self._free_epilogue)

    def pace(self, busy_sms: float, *, lower_bound: bool = False) -> Pace:
        """The pace of each cluster while this many SMs share L2, whatever kernel they run."""
        epilogue = self._free_epilogue if lower_bound else self._epilogue
        return self._pace(self._k_tile(busy_sms, self.waves), epilogue(busy_sms))

    @property
    def waves(self) -> float:
        return self._tiles_and_waves(self._resident)[1]

    @property
    def _resident(self) -> int:
        return self.device.usable_sms(self.config.cluster_size) // self.config.cluster_size

    @property
    def _k_tiles(self) -> int:
        return ceil_div(ceil_div(self.sizes.k, self.problem.tile_k), self.config.split_k)

    def _total(self, epilogue_among: Callable[[float], float]) -> float:
        tiles, waves = self._tiles_and_waves(resident := self._resident)
        busy_sms = min(tiles, resident) * self.config.cluster_size
        k_tile, epilogue = self._k_tile(busy_sms, waves), epilogue_among(busy_sms)
        if waves > 1:
            waves -= self.costs.idle_wave * (waves - tiles / resident)
        compute = self._pace(k_tile, epilogue).after(waves)
        return self._launch(compute, self._dram(), self._energy(tiles, k_tile, epilogue), epilogue)

    def _pace(self, k_tile: _KTile, epilogue: float) -> Pace:
        mainloop = k_tile.cycles * self._k_tiles
        if not self.config.pingpong:
            return Pace(mainloop + epilogue, 0)
        each_tile = max(mainloop + self.costs.pingpong_contention * epilogue, (mainloop + epilogue) / 2)
        return Pace(each_tile, mainloop + epilogue - each_tile)

    def _energy(self, tiles: float, k_tile: _KTile, epilogue: float) -> float:
        """The time for the tiles' work at the power limit."""
        each = self._k_tiles * k_tile.energy + self.costs.epilogue_power * epilogue
        return each * tiles * self.config.cluster_size / self.device.sm_count

    def _launch(self, compute: float, dram: float, energy: float, epilogue: float) -> float:
        """The time of a launch whose slowest cluster needs `compute`, and whose bytes need `dram` at the full rate."""
        config, costs = self.config, self.costs
        dram_idle = epilogue * (config.split_k > 1)  # All CTAs add their accumulators at once.
        unthrottled = soft_maximum(4, compute - dram_idle, dram) + dram_idle
        launch = costs.launch + costs.cluster_launch * (config.cluster_size > 1)
        return launch + soft_maximum(4, unthrottled, energy + costs.dram_power * dram)

    @staticmethod
    def side_by_side(siblings: Sequence[Estimate]) -> float:
        """The time of one launch in which each GEMM has clusters of its own. All share L2 and DRAM."""
        tiles = [each.sizes.tiles(each.config) for each in siblings]
        clusters = [min(own, x.config.persistent_clusters or own) for own, x in zip(tiles, siblings, strict=True)]
        busy_sms, dram = sum(clusters) * siblings[0].config.cluster_size, sum(each._dram() for each in siblings)
        # Clusters that are not persistent may be more than the device holds at a time.
        rounds = ceil_div(sum(clusters), siblings[0]._resident)
        busy_sms = min(busy_sms, siblings[0].device.sm_count)
        work = [(x._k_tile(busy_sms, x.waves), x._epilogue(busy_sms)) for x in siblings]
        energy = sum(x._energy(count, *own) for x, count, own in zip(siblings, tiles, work, strict=True))
        return max(
            x._launch(x._pace(k_tile, epilogue).after(rounds * waves), dram, energy, epilogue)
            for x, waves, (k_tile, epilogue) in zip(siblings, map(ceil_div, tiles, clusters), work, strict=True)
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
        multicast = a * (config.cluster_n > 1) + b * (config.cluster_m > 1) or a + b
        hindrance = 1 + self.costs.multicast_hindrance * max(1 - 4 * multicast / (a + b), 0)
        return (operand_bytes * hindrance + sizes.elements * element_cost(problem).moved_bytes) / self.costs.dram_bytes

    def _k_tile(self, busy_sms: float, waves: float) -> _KTile:
        """It takes as long as its slowest resource."""
        problem, config, costs = self.problem, self.config, self.costs
        a, b = self._loads(waves)
        rows, columns = config.tile_m * len(problem.a), config.tile_n * len(problem.b)
        mmas = rows * columns / costs.mma_elements * problem.tile_k_bytes / SWIZZLE_BYTES
        if problem.quantized:  # TMA writes the codes, threads read them, and each MMA reads its columns of B.
            shared_bytes = 2 * a.received_bytes + rows // MMA_M * b.received_bytes
        else:  # Each MMA reads its own rows of A and all its columns of B.
            operand_rows = rows // MMA_M * (MMA_M * columns // (config.promotion_n or columns) + columns)
            shared_bytes = operand_rows * problem.tile_k_bytes
        shared, l2 = shared_bytes / costs.shared_bytes, (a.l2_bytes + b.l2_bytes) / costs.l2_bytes
        issue, one_warp = self._dequantization()
        gathered = sum(side for views, side in ((problem.a, rows), (problem.b, columns)) if views[0].gathered)
        cycles = soft_maximum(
            8,
            mmas + self._promotion_stalls() + costs.dequantizing_stall * issue,
            shared,
            self._promotion(),
            issue,
            one_warp,
            (a.received_bytes + b.received_bytes) / costs.tma_bytes,
            a.issue_cycles + b.issue_cycles,
            gathered * costs.gathered_line,
            l2 * busy_sms,
            costs.tma_latency / (config.stages - 1),
            costs.shortest_k_tile + costs.peer_release * (config.cluster_m + config.cluster_n - 2),
        )
        return _KTile(cycles, costs.shared_power * shared + costs.l2_power * l2 * self.device.sm_count)

    def _loads(self, waves: float) -> tuple[Loads, Loads]:
        """The loads of A and of B. In a single wave, the CTAs at the edges of the tensors end last."""
        problem, config, sizes = self.problem, self.config, self.sizes
        # Past the end of a group, TMA finds the next group's rows, so it fills in no zeros.
        m = config.tile_m if problem.contraction.grouped_by in (GroupedBy.ROW_IDS, GroupedBy.M) else sizes.m
        a_kind, b_kind = ((len(views), problem.is_k_major(views[0])) for views in (problem.a, problem.b))
        a = Side(*a_kind, m, config.tile_m, problem.a_row_bytes, sizes.alignments.a, config.cluster_n)
        b = Side(*b_kind, sizes.n, config.tile_n, problem.tile_k_bytes, sizes.alignments.b, config.cluster_m)
        b = b._replace(swizzle_width=config.b_swizzle_width, operands=0 if problem.keeps_b(config) else b.operands)
        a_loads, b_loads = (
            operand_loads(x, problem.tile_k, 1 if waves == 1 else max(ceil_div(x.extent, x.tile), 1), self.costs)
            for x in (a, b)
        )
        return a_loads, b_loads

    def _dequantization(self) -> tuple[float, float]:
        """The time to issue the instructions that compute A for a k-tile: for the whole SM, and for one warp alone."""
        problem, config, costs = self.problem, self.config, self.costs
        if not problem.quantized:
            return 0, 0
        each_thread = config.mma_tiles * ACCUMULATOR.registers(problem.tile_k) * _dequantizing_instructions(problem)
        return each_thread * config.warpgroups * costs.dequantizing_issue, each_thread * costs.dequantizing_latency

    def _promotion_stalls(self) -> float:
        """The time for each k-tile in which promotion leaves the tensor cores idle."""
        problem, config, costs = self.problem, self.config, self.costs
        if not config.promotion_n:
            return 0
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

    def _epilogue(self, busy_sms: float) -> float:
        problem, config, costs, stages = self.problem, self.config, self.costs, self.config.epilogue_stages
        has_inputs = bool(element_cost(problem).loaded_bytes)
        subtile = costs.subtile + costs.subtile_input * has_inputs / stages if stages else 0
        element = self._element(costs.staged_bytes if stages else costs.direct_bytes) + self._unstaged()
        in_sm = config.tile_m * config.tile_n * element + config.subtiles * subtile
        in_sm += costs.partial_input_line * partial_input_lines(problem, config) if stages else 0
        l2 = epilogue_l2_bytes(problem, config, self.sizes.alignments.result, costs) * busy_sms / costs.l2_bytes
        return costs.epilogue_start + self._split_k() + soft_maximum(4, in_sm, l2)

    def _unstaged(self) -> float:
        """One element's further time for the stores of a staged epilogue that TMA cannot address."""
        if not (self.counts_unstaged_stores and self.config.epilogue_stages):
            return 0
        staged = self.problem.staged_accesses(self.config)
        unstaged = sum(x.buffer.dtype.itemsize for x in self.problem.stores if x not in staged)
        return unstaged / self.costs.direct_bytes - unstaged / self.costs.staged_bytes

    def _free_epilogue(self, busy_sms: float) -> float:
        element = self._element(max(self.costs.staged_bytes, self.costs.direct_bytes))
        return self.costs.epilogue_start + self._split_k() + self.config.tile_m * self.config.tile_n * element

    def _element(self, bandwidth: float) -> float:
        """One element's time in the epilogue. The more warps a scheduler has there, the better they hide latencies."""
        config, costs, each = self.config, self.costs, element_cost(self.problem)
        reused = sum(itemsize * max(1 - period / config.tile_n, 0) for itemsize, period in _tables(self.problem))
        issue = each.instructions / costs.epilogue_instructions * (1 + costs.epilogue_stalls / config.warpgroups)
        return issue + (each.moved_bytes - reused) / bandwidth

    def _split_k(self) -> float:
        config, warps = self.config, self.config.consumer_warps
        if config.split_k == 1:
            return 0
        sent = config.tile_m * config.tile_n * len(self.problem.contraction.results)
        return (
            self.costs.split_k_barriers + sent * round_up(warps, config.split_k) / warps / self.costs.split_k_elements
        )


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


def soft_maximum(power: int, *times: float) -> float:
    """A norm of the times. It exceeds their maximum where several are close, as limits that are close interfere."""
    return float(sum(time**power for time in times) ** (1 / power))
