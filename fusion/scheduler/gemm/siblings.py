"""Chooses the configurations with which independent GEMMs, such as those of Q, K and V, share one launch.

Each sibling gets clusters of its own, and runs its usual tile program on them, with its own tiles and its own epilogue.
So the siblings need agree only on what a launch fixes: the warps and their registers, and the size of a cluster.
"""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusion.ir.evaluate import Evaluator
from fusion.scheduler import gemm
from fusion.scheduler.access import ceil_div
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gemm.candidates import candidates, fit, raster_swizzle
from fusion.scheduler.gemm.config import MAX_TILE_N, MMA_M, GemmConfig
from fusion.scheduler.gemm.cost import Estimate, Pace
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.gemm.sizes import Sizes
from fusion.scheduler.target import Target

LEAST_GAIN = 1.07
"""The estimated speedup below which siblings stay apart. The slowest one ends their launch, so errors do not cancel."""
LIBRARY_LEAD = 1.05
"""A sibling that would otherwise run in cuBLAS is taken to run there faster by this factor than the model says."""
MOST_WITH_ADDRESSES = 128
"""The most accumulator registers beside an epilogue that addresses elements itself. With more, ptxas spills."""
SAMPLES = (0.125, 0.375, 0.625, 0.875)
"""The places between the least and the greatest sizes of a plan at which one launch is compared with several."""


@dataclass(frozen=True)
class Sibling:
    """One GEMM that could share a launch."""

    formulas: Formulas
    served: tuple[Sizes, ...]
    """The sizes that its configuration is chosen for."""
    expected: tuple[Sizes, ...]
    """The sizes that it will be called with. They decide whether sharing pays."""
    alone: GemmConfig
    """Its configuration in a launch of its own."""
    library_speedup: float | None = None
    """If it would otherwise run in a library, the factor by which that is faster than `alone`."""

    @staticmethod
    def at(formulas: Formulas, sizes: Evaluator, target: Target[Device], ends: Sequence[Evaluator] = ()) -> Sibling:
        """The GEMM whose kernel is chosen for `sizes`. `ends` are a plan's least and greatest sizes, if it has many."""
        served = gemm.sizes_served(formulas, sizes, target)
        expected = _between(formulas, served[-1], *ends) if ends else served
        return Sibling(formulas, served, expected, gemm.choose(formulas, sizes, target))

    def against_library(self, speedup: float) -> Sibling:
        """The same GEMM, if it has this speedup over a library, which is too little to have a launch of its own."""
        return replace(self, library_speedup=LIBRARY_LEAD / min(speedup, 1))

    @property
    def work(self) -> int:
        assert self.formulas.contraction is not None
        return self.served[-1].elements * self.served[-1].k * len(self.formulas.contraction.results)


def can_share_a_launch(formulas: Formulas) -> bool:
    """True for a GEMV, and for a GEMM whose tiles follow from its sizes and whose operands TMA loads by itself."""
    if formulas.contraction is None or formulas.contraction.groups:
        return False
    if formulas.streams:
        return True
    return not any(x.gathers or x.is_paged or x.is_reduction_bound for _, x in gemm.orientations(formulas))


@functools.lru_cache(maxsize=1024)
def join(siblings: tuple[Sibling, ...], target: Target[Device]) -> dict[int, GemmConfig]:
    """The siblings that should share a launch, by their positions, each with its configuration. There may be none.

    The largest may fill the device better alone, so the others are also tried without it. A launch must replace at
    least one generated kernel, so that there are never more kernels to compile.
    """
    if not siblings[0].alone.atoms.has_tma:  # Launch shapes and paces are those of warp-specialised kernels.
        return {}
    by_work = sorted(range(len(siblings)), key=lambda position: -siblings[position].work)
    best, most_saved = dict[int, GemmConfig](), 0.0
    for positions in (by_work, by_work[1:])[: len(siblings) - 1]:
        members = [siblings[position] for position in positions]
        if all(each.library_speedup for each in members) or (configs := _configure(members, target)) is None:
            continue
        apart = sum(_cycles_alone(each, target) for each in members)
        together = _cycles_together(members, configs, [each.expected for each in members], target)
        if apart >= LEAST_GAIN * together and apart - together > most_saved:
            best, most_saved = dict(sorted(zip(positions, configs, strict=True))), apart - together
    return best


class _LaunchShape(NamedTuple):
    """What all the CTAs of a launch have in common."""

    cluster_size: int
    split_k: int
    consumer_warpgroups: int
    has_cp_async_warp: bool
    producer_registers: int


class _Option(NamedTuple):
    """One way to run a sibling."""

    problem: GemmProblem
    config: GemmConfig
    pace: Pace
    tiles: tuple[int, ...]
    """The number of cluster tiles at each of the sizes served."""

    def cycles(self, clusters: int) -> float:
        return sum(self.pace.after(ceil_div(each, clusters)) for each in self.tiles) / len(self.tiles)

    def needed(self, clusters: int) -> int:
        """The fewest clusters that take no more waves than `clusters` do."""
        return max(ceil_div(each, ceil_div(each, clusters)) for each in self.tiles)


def _configure(siblings: Sequence[Sibling], target: Target[Device]) -> list[GemmConfig] | None:
    """The best configurations that have one launch shape, for siblings in order of falling work."""
    split_ks = _split_ks(siblings, target.device)
    tables = [_options(each.formulas, each.served, split_ks, target) for each in siblings]
    shapes = (shape for shape in tables[0] if all(shape in table for table in tables))
    found = (_on_shape(siblings, [table[shape] for table in tables], shape, target) for shape in shapes)
    served = [each.served for each in siblings]
    return min(filter(None, found), key=lambda x: _cycles_together(siblings, x, served, target), default=None)


def _split_ks(siblings: Sequence[Sibling], device: Device) -> tuple[int, ...]:
    """The numbers of parts that all the Ks can be split into, with an SM for each part of each tile."""
    problems = (problem for each in siblings for _, problem in gemm.orientations(each.formulas))
    if any(each.formulas.batch_invariant for each in siblings) or not all(map(gemm.can_split_k, problems)):
        return (1,)
    k_tiles = min(ceil_div(x.served[-1].k, _problem(x, x.alone).tile_k) for x in siblings)
    fewest_tiles = sum(ceil_div(each.served[-1].elements, 2 * MMA_M * MAX_TILE_N) for each in siblings)
    most = min(k_tiles // gemm.LEAST_K_TILES, device.sm_count // fewest_tiles)
    return tuple(n for n in gemm.SPLIT_K if n <= max(most, 1))


@functools.lru_cache(maxsize=64)
def _options(
    formulas: Formulas, served: tuple[Sizes, ...], split_ks: tuple[int, ...], target: Target[Device]
) -> dict[_LaunchShape, list[_Option]]:
    """The tile shapes of a sibling, for each launch shape. They are not fitted yet, so each pace is a lower bound."""
    assert target.atoms is not None
    device, found = target.device, defaultdict(list)
    for swap_ab, problem in gemm.orientations(formulas):
        sizes = [each.for_kernel(swap_ab) for each in served]
        for x in (x for split_k in split_ks for x in candidates(problem, swap_ab, split_k, device, target.atoms)):
            tiles = tuple(each.tiles(x) for each in sizes)
            if x.split_k == 1 or tiles[-1] * x.split_k < device.sm_count:
                warps = x.consumer_warpgroups, problem.has_cp_async_warp(x), problem.producer_registers(x)
                pace = _estimate(problem, x, served[-1], target).pace(device.sm_count, lower_bound=True)
                found[_LaunchShape(x.cluster_size, x.split_k, *warps)].append(_Option(problem, x, pace, tiles))
    return dict(found)


def _on_shape(
    siblings: Sequence[Sibling], options: Sequence[Sequence[_Option]], shape: _LaunchShape, target: Target[Device]
) -> list[GemmConfig] | None:
    """Offers each sibling a share of the free clusters in proportion to its work. What it does not need stays free."""
    free, chosen, shares = target.device.usable_sms(shape.cluster_size) // shape.cluster_size, [], []
    for number, (sibling, own) in enumerate(zip(siblings, options, strict=True)):
        fair = round(free * sibling.work / sum(each.work for each in siblings[number:]))
        offered = min(max(fair, 1), free - len(siblings[number + 1 :]))
        if offered < 1 or (best := _fastest(own, offered, sibling.served[-1], target)) is None:
            return None
        chosen.append(best)
        shares.append(best.needed(offered))
        free -= shares[-1]
    if shape.split_k > 1:  # Such a kernel is not persistent: each tile has its own cluster.
        return [each.config for each in chosen]
    return [
        replace(x.config, persistent_clusters=share, raster_swizzle=raster_swizzle(x.problem, x.config, share))
        for x, share in zip(chosen, _balanced(chosen, sum(shares) + free), strict=True)
    ]


def _fastest(options: Sequence[_Option], clusters: int, sizes: Sizes, target: Target[Device]) -> _Option | None:
    """Branch and bound, which fits only the options whose lower bound could still win."""
    best = None
    for x in sorted(options, key=lambda x: x.cycles(clusters)):
        if best is not None and best.cycles(clusters) <= x.cycles(clusters):
            break
        has_room = x.config.split_k == 1 or x.tiles[-1] <= clusters
        if has_room and (config := fit(x.problem, x.config, target.device)) and not _may_spill(x.problem, config):
            x = x._replace(config=config, pace=_estimate(x.problem, config, sizes, target).pace(target.device.sm_count))
            best = x if best is None or x.cycles(clusters) < best.cycles(clusters) else best
    return best


def _may_spill(problem: GemmProblem, config: GemmConfig) -> bool:
    """A spill costs a lone kernel little. In a launch of siblings, ptxas then takes far longer over all of them."""
    is_all_staged = len(problem.staged_accesses(config)) == len(problem.inputs) + len(problem.stores)
    return not is_all_staged and problem.accumulator_registers(config) > MOST_WITH_ADDRESSES


def _balanced(options: Sequence[_Option], clusters: int) -> list[int]:
    """Deals out the clusters. The slowest sibling that they can still speed up takes the fewest that do so."""
    shares = [1] * len(options)
    while True:
        spare, cycles = clusters - sum(shares), [x.cycles(share) for x, share in zip(options, shares, strict=True)]
        slowest_first = sorted(range(len(options)), key=lambda n: -cycles[n])
        raises = ((n, shares[n] + more) for n in slowest_first for more in range(1, spare + 1))
        if (found := next(((n, share) for n, share in raises if options[n].cycles(share) < cycles[n]), None)) is None:
            return shares
        shares[found[0]] = found[1]


def _cycles_alone(sibling: Sibling, target: Target[Device]) -> float:
    """The mean time of a sibling that does not share a launch."""
    estimates = (_estimate(_problem(sibling, sibling.alone), sibling.alone, x, target) for x in sibling.expected)
    return statistics.fmean(each.total() for each in estimates) / (sibling.library_speedup or 1)


def _cycles_together(
    siblings: Sequence[Sibling], configs: Sequence[GemmConfig], sizes: Sequence[Sequence[Sizes]], target: Target[Device]
) -> float:
    """The mean time of the launch. `sizes` has the samples of each sibling, or only one if its sizes are fixed."""
    samples = max(map(len, sizes))
    estimates = (
        [_estimate(_problem(sibling, config), config, own[n % len(own)], target) for n in range(samples)]
        for sibling, config, own in zip(siblings, configs, sizes, strict=True)
    )
    return statistics.fmean(map(Estimate.side_by_side, zip(*estimates, strict=True)))


def _between(formulas: Formulas, top: Sizes, least: Evaluator, greatest: Evaluator) -> tuple[Sizes, ...]:
    """Samples of the sizes between two ends. K counts the further terms of a sum of products, as it does in `top`."""
    contraction = formulas.contraction
    assert contraction is not None
    axes = contraction.batch, formulas.rows, formulas.columns, contraction.k
    ends = [(max(least(axis.extent), 1), greatest(axis.extent)) for axis in axes]
    samples = ([round(low + (high - low) * place) for low, high in ends] for place in SAMPLES)
    return tuple(
        Sizes(batch, m, n, top.k if contraction.other_terms else k, top.alignments) for batch, m, n, k in samples
    )


def _problem(sibling: Sibling, config: GemmConfig) -> GemmProblem:
    return dict(gemm.orientations(sibling.formulas))[config.swap_ab]


def _estimate(problem: GemmProblem, config: GemmConfig, sizes: Sizes, target: Target[Device]) -> Estimate:
    assert target.costs is not None
    own = sizes.for_kernel(config.swap_ab)
    return Estimate(problem, config, own, target.device, target.costs, counts_unstaged_stores=True)
