"""The scheduler of GEMM kernels. It enumerates configurations, drops those that do not fit, and takes the cheapest."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fusion.ir.arithmetic import cast
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import flatten
from fusion.ir.scalar import Scalar, walk
from fusion.ir.tensor import GroupedBy
from fusion.scheduler.access import ceil_div, next_power_of_two, round_up, size_class
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gemm.analysis import analyze
from fusion.scheduler.gemm.candidates import candidates as tile_shapes
from fusion.scheduler.gemm.candidates import fit, has_candidate, with_early_stages
from fusion.scheduler.gemm.column_sums import split_off_column_sums
from fusion.scheduler.gemm.config import MAX_TILE_N, MMA_M, GemmConfig
from fusion.scheduler.gemm.cost import Estimate, separate_epilogue
from fusion.scheduler.gemm.multistage.candidates import candidates as multistage_shapes
from fusion.scheduler.gemm.multistage.candidates import with_epilogue
from fusion.scheduler.gemm.multistage.cost import MultistageEstimate
from fusion.scheduler.gemm.multistage.split_k import zero_counters
from fusion.scheduler.gemm.problem import GemmProblem, GemmSchedule
from fusion.scheduler.gemm.sizes import Alignments, Sizes
from fusion.scheduler.gemm.tile_order import with_tile_order
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, read
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import Axis, Nest
from fusion.scheduler.schedule.stages import Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, TopOfRange, cannot_shrink

NAME = "matmul"

SPLIT_K = (1, 2, 3, 4, 6, 8)
LEAST_K_TILES = 4
"""The fewest k-tiles for each CTA that shares a tile by split-K."""
WORTH_A_KERNEL = 1.1
"""A size gets a kernel of its own if the kernel of its class would be slower by this factor."""
RANGE_SAMPLES = (0.27, 0.36, 0.43, 0.52, 0.62, 0.73, 0.86, 1)
"""The shares of the top of a range of M at which a kernel that serves the whole range is estimated."""


class _Scored(NamedTuple):
    cycles: float
    config: GemmConfig


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.streams:
        return Rejection("its matmul streams its weight")
    return problem if isinstance(problem := analyze(formulas, _must_swap(formulas)), Rejection) else None


def lacks_room(formulas: Formulas, target: Target[Device]) -> Rejection | None:
    if any(has_candidate(problem, swap_ab) for swap_ab, problem in orientations(formulas)):
        return None
    return Rejection("no tile has room for its accumulator beside the values that its columns need")


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> GemmConfig:
    given = _sizes(formulas, sizes, target)
    config = _choose(formulas, given, target).config
    if _serves_range(formulas, sizes):
        config = _best_for_range(formulas, config, given, target)
    return _with_tile_order(formulas, config, given, target)


def candidates(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Iterator[GemmConfig]:
    """The choice, and then the others by their estimates. None breaks batch invariance or a user's limit on SMs."""
    yield (chosen := choose(formulas, sizes, target))
    given = _sizes(formulas, sizes, target)
    for each in _ranked(formulas, given, target, [1] if formulas.batch_invariant else _split_ks(formulas, given)):
        config = _with_tile_order(formulas, each.config, given, target)
        if config != chosen and not _needs_too_many_sms(config, given, target.device):
            yield config


shrink = cannot_shrink


def schedule(formulas: Formulas, params: GemmConfig) -> Scheduled:
    problem = _problem(formulas, params.swap_ab)
    params = with_early_stages(problem, params)
    own, sums = split_off_column_sums(formulas)
    epilogue = Stage(Nest.over(problem.contraction.batch, problem.m, problem.n), own.computes)
    operands = tuple(problem.contraction.loads)
    summary = str(params) + ", weight loaded before the wait" * problem.loads_early(params)
    kernel = GemmSchedule([epilogue], summary, operands=operands, problem=problem, config=params)
    before = (zero_counters(problem, params),) if params.split_k > 1 and not params.atoms.has_tma else ()
    return Scheduled(kernel, (sums.finish(params),) if sums else (), before)


def alternatives(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> list[GemmConfig]:
    """Every configuration that can run, best first."""
    given = _sizes(formulas, sizes, target)
    ranked = _ranked(formulas, given, target, _split_ks(formulas, given))
    return [_with_tile_order(formulas, each.config, given, target) for each in ranked]


def with_fewer_stages(formulas: Formulas, config: GemmConfig, stages: int) -> GemmConfig:
    """Without TMA, the epilogue takes the room of the stages, so it may have to shrink with them."""
    config = replace(config, stages=stages)
    return config if config.atoms.has_tma else with_epilogue(_problem(formulas, config.swap_ab), config)


def _split_ks(formulas: Formulas, sizes: Sizes) -> list[int]:
    problem = _problem(formulas)
    most = ceil_div(sizes.k, problem.tile_k) // LEAST_K_TILES if can_split_k(problem) else 1
    return [n for n in SPLIT_K if n <= max(most, 1)]


def library_can_run(formulas: Formulas) -> bool:
    """True if the kernel would do no more than cuBLAS does: add at most a bias and round, or for int8, neither."""
    assert formulas.contraction is not None
    if formulas.blockwise or formulas.row_reductions or formulas.column_reductions or formulas.contraction.other_terms:
        return False
    store, *others = formulas.stores
    if (result := formulas.contraction.results[0]).dtype is DataType.Int32:
        return not others and store.offset is _row_major(formulas) and store.value is read(result)
    ops = Counter(x.op for x in walk([store.value], formulas.loads) if x.op not in ("cast", "load"))
    is_bias = all(not formulas.rows.index.variables & x.variables for x in formulas.loads)
    return not others and store.offset is _row_major(formulas) and is_bias and ops <= Counter(read=1, add=1)


def is_bound_by_weight(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> bool:
    """True if one tile has all the rows, and the weight takes longer to read than a kernel takes to launch.

    Such a GEMM beats a library's even with no epilogue, as it loads its weight while the previous kernel ends.
    """
    assert target.costs is not None
    given, problem = _sizes(formulas, sizes, target), _problem(formulas)
    cycles = given.n * given.k * problem.dtype.itemsize / target.costs.dram_bytes
    is_plain = given.batch == 1 and problem.dtype.itemsize == 2 and not _serves_range(formulas, sizes)
    return is_plain and target.device.has_dependent_launch and given.m <= MMA_M and cycles >= target.costs.launch


def gain(
    formulas: Formulas, sizes: Evaluator, target: Target[Device], epilogue_bytes: float, *, needs_launch: bool
) -> float:
    """The time of cuBLAS and a separate epilogue, over ours. cuBLAS is taken to be as fast as our own bare GEMM."""
    assert target.costs is not None
    given = _sizes(formulas, sizes, target)
    library = _library_cycles(formulas, sizes, target)
    separate = separate_epilogue(_problem(formulas), given, target.costs, epilogue_bytes, needs_launch=needs_launch)
    return (library + separate) / _choose(formulas, given, target).cycles


def cycles(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> float:
    """The estimated time of the best kernel."""
    return _choose(formulas, _sizes(formulas, sizes, target), target).cycles


def _library_cycles(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> float:
    """For a sum of products, cuBLAS takes a call for each term, and each call but the first reads the result."""
    contraction, bare = formulas.contraction, _bare(formulas)
    assert contraction is not None
    assert target.costs is not None
    alone = replace(contraction, other_terms=())
    terms = [alone, *(replace(alone, k=k, a=a, b=b) for k, a, b in contraction.other_terms)]
    calls = [replace(bare, contraction=each) for each in terms]
    reread = _sizes(bare, sizes, target).elements * contraction.a[0].dtype.itemsize / target.costs.dram_bytes
    return sum(_choose(x, _sizes(x, sizes, target), target).cycles for x in calls) + reread * (len(calls) - 1)


@functools.lru_cache(maxsize=4096)
def _choose(formulas: Formulas, sizes: Sizes, target: Target[Device]) -> _Scored:
    """Split-K decides the order of the additions, so it is chosen for the matmuls without their epilogue."""
    bare = _bare(formulas)
    k_tiles, fewest_tiles = ceil_div(sizes.k, _problem(bare).tile_k), ceil_div(sizes.elements, 2 * MMA_M * MAX_TILE_N)
    useful = [n for n in SPLIT_K[1:] if n * LEAST_K_TILES <= k_tiles and n * fewest_tiles <= 2 * target.device.sm_count]
    may_split = useful and not formulas.batch_invariant and can_split_k(_problem(bare))
    split_k = _best(bare, sizes, target, [1, *useful]).config.split_k if may_split else 1
    return _best(formulas, sizes, target, [split_k])


@functools.lru_cache(maxsize=4096)
def _best_for_range(formulas: Formulas, best: GemmConfig, top: Sizes, target: Target[Device]) -> GemmConfig:
    """The large tiles that are `best` at the top of a range of M may leave half the device idle further down."""
    samples = _range_below(top)

    def mean_cycles(config: GemmConfig) -> float:
        problem = _problem(formulas, config.swap_ab)
        return statistics.geometric_mean(estimate(problem, config, each, target).total() for each in samples)

    others = (_best(formulas, each, target, [best.split_k]).config for each in samples[:2])
    return min((best, *others), key=mean_cycles)


def sizes_served(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> tuple[Sizes, ...]:
    """The sizes at which a kernel that is chosen for `sizes` should be fast, smallest first."""
    top = _sizes(formulas, sizes, target)
    return _range_below(top) if _serves_range(formulas, sizes) else (top,)


def _serves_range(formulas: Formulas, sizes: Evaluator) -> bool:
    has_one_m = formulas.rows.extent.is_constant or _problem(formulas).contraction.groups
    return isinstance(sizes, TopOfRange) and not has_one_m


def _range_below(top: Sizes) -> tuple[Sizes, ...]:
    return tuple(top._replace(m=math.ceil(top.m * share)) for share in RANGE_SAMPLES)


def can_split_k(problem: GemmProblem) -> bool:
    return not (problem.contraction.groups or problem.other_terms)


def _best(formulas: Formulas, sizes: Sizes, target: Target[Device], split_ks: list[int]) -> _Scored:
    return next(_ranked(formulas, sizes, target, split_ks))


def _ranked(formulas: Formulas, sizes: Sizes, target: Target[Device], split_ks: list[int]) -> Iterator[_Scored]:
    """Each configuration that fits, from the best on. Those that need too many SMs come last.

    Fitting a shape takes far longer than estimating it, so each is fitted only once its lower bound is the least.
    """
    shapes = list(_shapes(formulas, sizes, target, split_ks))
    heap = sorted(
        (_needs_too_many_sms(shape, sizes, target.device), estimate(problem, shape, sizes, target).lower_bound(), n)
        for n, (problem, shape) in enumerate(shapes)
    )
    fitted: dict[int, _Scored] = {}
    while heap:
        is_too_wide, _, number = heapq.heappop(heap)
        if number in fitted:
            yield fitted[number]
        elif (scored := _score(*shapes[number], sizes, target)) is not None:
            fitted[number] = scored
            heapq.heappush(heap, (is_too_wide, scored.cycles, number))


def _shapes(
    formulas: Formulas, sizes: Sizes, target: Target[Device], split_ks: list[int]
) -> Iterator[tuple[GemmProblem, GemmConfig]]:
    assert target.atoms is not None
    loads_slowly = sizes.alignments.has_straddling_operand
    for (swap_ab, problem), split_k in itertools.product(orientations(formulas), split_ks):
        if target.atoms.has_tma:
            shapes = tile_shapes(problem, swap_ab, split_k, target.device, target.atoms, loads_slowly=loads_slowly)
        else:
            shapes = multistage_shapes(problem, swap_ab, split_k, target.device, target.atoms)
        yield from ((problem, shape) for shape in shapes)


def _score(problem: GemmProblem, shape: GemmConfig, sizes: Sizes, target: Target[Device]) -> _Scored | None:
    config = fit(problem, shape, target.device) if shape.atoms.has_tma else shape
    return None if config is None else _Scored(estimate(problem, config, sizes, target).total(), config)


def estimate(problem: GemmProblem, config: GemmConfig, sizes: Sizes, target: Target[Device]) -> Estimate:
    assert target.costs is not None
    kind = Estimate if config.atoms.has_tma else MultistageEstimate
    return kind(problem, config, sizes.for_kernel(config.swap_ab), target.device, target.costs)


@functools.lru_cache(maxsize=4096)
def _with_tile_order(formulas: Formulas, config: GemmConfig, sizes: Sizes, target: Target[Device]) -> GemmConfig:
    return with_tile_order(estimate(_problem(formulas, config.swap_ab), config, sizes, target))


def _needs_too_many_sms(config: GemmConfig, sizes: Sizes, device: Device) -> bool:
    """Only its number of tiles keeps a split-K kernel that is not persistent within a user's limit on SMs."""
    ctas = sizes.for_kernel(config.swap_ab).tiles(config) * config.cluster_size
    return config.split_k > 1 and config.persistent_clusters is None and ctas > device.usable_sms(config.cluster_size)


def orientations(formulas: Formulas) -> Iterator[tuple[bool, GemmProblem]]:
    """Each value of `swap_ab` that the kernel supports for these formulas, with the problem that results."""
    problems = ((swap_ab, analyze(formulas, swap_ab)) for swap_ab in (False, True))
    return ((swap_ab, problem) for swap_ab, problem in problems if isinstance(problem, GemmProblem))


def _problem(formulas: Formulas, swap_ab: bool = False) -> GemmProblem:
    problem = analyze(formulas, swap_ab or _must_swap(formulas))
    assert isinstance(problem, GemmProblem), problem
    return problem


def _must_swap(formulas: Formulas) -> bool:
    """Only A can come from registers, so a weight that threads dequantise takes its place."""
    return formulas.contraction is not None and formulas.contraction.dequantizes


@functools.lru_cache(maxsize=1024)
def _bare(formulas: Formulas) -> Formulas:
    """The matmuls with no epilogue: each is stored in the operands' type, in BF16 for FP8, or in Int32 for int8."""
    contraction = formulas.contraction
    assert contraction is not None
    offset, dtype = _row_major(formulas), contraction.a[0].dtype
    if dtype.itemsize == 1:
        dtype = DataType.Int32 if dtype is DataType.Char else DataType.BFloat16
    stores = (Store(Buffer(x.name, dtype, GLOBAL), offset, cast(read(x), dtype)) for x in contraction.results)
    return replace(formulas, stores=tuple(stores), row_reductions=(), column_reductions=(), blockwise=())


def _row_major(formulas: Formulas) -> Scalar:
    assert formulas.contraction is not None
    axes = formulas.contraction.batch, formulas.rows, formulas.columns
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def _sizes(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Sizes:
    """The sizes to optimise for. One that is a run-time argument counts as the top of its class, to share a kernel."""
    contraction = formulas.contraction
    assert contraction is not None
    axes = contraction.batch, formulas.rows, formulas.columns, contraction.k
    others = sum(round_up(size_class(x.k, sizes), _problem(formulas).tile_k) for x in contraction.other_terms)
    batch, m, n, k = (size_class(axis, sizes) for axis in axes)
    coarse = Sizes(batch, m, n, k + others, alignments(formulas))
    if (groups := contraction.groups) is None:
        batch, m, n, k = (_fine_class(axis, sizes) for axis in axes)
        fine = Sizes(batch, m, n, k + others, alignments(formulas, None if isinstance(sizes, TopOfRange) else sizes))
        return fine if fine != coarse and _is_worth_a_kernel(_bare(formulas), fine, coarse, target) else coarse
    expected = groups.grouping.expected
    if groups.grouping.by is GroupedBy.K:
        return coarse._replace(k=expected or ceil_div(coarse.k, coarse.batch))
    return coarse._replace(m=min(expected or ceil_div(coarse.m, coarse.batch if groups.share_rows else 1), coarse.m))


def alignments(formulas: Formulas, sizes: Evaluator | None = None) -> Alignments:
    """The alignments of the matmul's A, B and result, as far as they are constants or `sizes` gives them."""
    own = Alignments.of(_problem(formulas), sizes)
    return own.swapped if _must_swap(formulas) else own


def _fine_class(axis: Axis, sizes: Evaluator) -> int:
    """Like `size_class`, but with sixteen classes from one power of two to the next."""
    size: int = sizes(axis.extent)
    unit = 1 if axis.extent.is_constant else ceil_div(next_power_of_two(size), 32)
    return round_up(size, unit)


@functools.lru_cache(maxsize=4096)
def _is_worth_a_kernel(bare: Formulas, fine: Sizes, coarse: Sizes, target: Target[Device]) -> bool:
    """With few waves, the tiles that suit the largest size of a class may leave much of the device idle at another."""
    shared = _choose(bare, coarse, target).config
    cycles = estimate(_problem(bare, shared.swap_ab), shared, fine, target).total()
    return cycles > WORTH_A_KERNEL * _choose(bare, fine, target).cycles
