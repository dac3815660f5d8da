"""Enumerates the configurations of a GEMM, and keeps those that fit the device's registers and shared memory."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusion.ir.tensor import GroupedBy
from fusion.scheduler.access import ceil_div, round_up
from fusion.scheduler.atoms import ACCUMULATOR, HOPPER, Atoms
from fusion.scheduler.device import H100, WARP, Device
from fusion.scheduler.gemm.config import MAX_TILE_N, WIDEST_SWIZZLE, GemmConfig
from fusion.scheduler.gemm.cost import element_cost, instructions_after_reductions
from fusion.scheduler.gemm.problem import RESIDENT_B_STAGES, GemmProblem
from fusion.scheduler.gemm.vectors import WORD_BYTES
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.tma import SWIZZLE_BYTES

WARP_LAYOUTS = ((1, 1, False), (1, 2, False), (2, 2, False), (1, 1, True), (2, 1, True), (3, 1, True))
"""The choices of `mma_tiles`, `warpgroups` and `pingpong`."""
TALL = (2, 2, False)
"""The choice for spans whose results are only reduced, as its MMA tiles share the columns' vectors and the waits."""
WIDE_PINGPONG = (1, 2, True)
"""A further choice for a long epilogue, which one warp on each of an SM's schedulers issues at half its rate."""
WIDE_PINGPONG_COLUMNS = 128
"""ptxas refuses a wider MMA, as it would not fit the 96 registers with which five warpgroups are launched."""
LONG_EPILOGUE = 16
NO_CLUSTER = (1, 1)
CLUSTER_SHAPES = (NO_CLUSTER, (2, 1), (1, 2))
LARGE_CLUSTERS = ((2, 2), (4, 2), (2, 4))
NARROWEST_SWIZZLE = 16
LEAST_PROMOTION_N = 64
UNROLLED_INSTRUCTIONS = 576
"""A mainloop with more promotion instructions than this misses the instruction cache."""
STAGED_EPILOGUE_INSTRUCTIONS = 9216
"""The most for a thread's whole epilogue, which is unrolled. NVRTC's time grows faster than that length."""
DIRECT_EPILOGUE_INSTRUCTIONS = 6656
"""The most for an epilogue that stages nothing, whose guards make it slower to compile."""

MAX_STAGES = 12
MAX_EARLY_STAGES = 24
"""The most stages of a kernel that fills them with a weight before it waits for the previous kernel."""
ENOUGH_STAGES = 4
LEAST_STAGES = 3
STREAMED_BYTES = 96 << 10
"""The stages of a paged operand hold no more than this. With more in flight, DRAM serves all the SMs slower."""
SPARE_BYTES = 256
"""Shared memory for barriers that belong to no stage, and for the alignment of small buffers."""
BARRIER_BYTES = 8
SCAN_BYTES = 512
"""Shared memory for the scans that find a CTA's even shares."""

# Budgets for the registers of a consumer thread. ptxas spills when they are exceeded.
MAX_ACCUMULATORS = 192
MAX_WITH_PROMOTION = 196
"""The most for the accumulator, the partial accumulator and the scales together."""
MAINLOOP_REGISTERS = 16
ROW_SUM_REGISTERS = 48
DEQUANTIZING_REGISTERS = 40
"""The codes of half a k-tile, their addresses, and the temporaries of their formula."""
EPILOGUE_REGISTERS = 20
"""The epilogue's addresses and temporaries, beside its fragments."""
ADDRESS_REGISTERS = 8
"""The addresses of each staged tensor beyond the second."""
UNPACKING_REGISTERS = 2
"""Each element of a packed, cached value needs one register as a float, and one for its result."""
SHORT_EPILOGUE = 10
"""An epilogue of up to this many instructions for each element needs no temporaries."""
INSTRUCTIONS_PER_TEMPORARY = 16


@functools.lru_cache(maxsize=1024)
def candidates(
    problem: GemmProblem, swap_ab: bool, split_k: int, device: Device, atoms: Atoms, *, loads_slowly: bool = False
) -> list[GemmConfig]:
    """The tile and cluster shapes to try, with more stages than they may have room for. `fit` completes them.

    `loads_slowly` says that an operand's rows straddle cache lines, so that more multicast may be worth its idle SMs.
    """
    if problem.is_reduction_bound:
        clusters = [NO_CLUSTER]
    elif loads_slowly and not (problem.contraction.groups or problem.quantized):
        clusters = [(m, n) for m, n in (*CLUSTER_SHAPES, *LARGE_CLUSTERS) if m * n * split_k <= device.max_cluster]
    else:
        clusters = [NO_CLUSTER] if split_k > 1 else [*CLUSTER_SHAPES]
    shapes = [*_tile_shapes(problem, swap_ab, split_k, clusters, atoms)]
    if problem.is_reduction_bound and problem.contraction.groups:
        tall = [x for x in shapes if (x.mma_tiles, x.warpgroups, x.pingpong) == TALL and fit(problem, x, device)]
        shapes = tall or shapes
    return [each for each in shapes if device.usable_sms(each.cluster_size) >= each.cluster_size]


@functools.lru_cache(maxsize=1024)
def has_candidate(problem: GemmProblem, swap_ab: bool) -> bool:
    """The answer holds for every Hopper GPU, as all give a CTA the same registers and shared memory."""
    return any(fit(problem, each, H100) for each in _tile_shapes(problem, swap_ab, 1, [NO_CLUSTER], HOPPER))


@functools.lru_cache(maxsize=1 << 14)
def fit(problem: GemmProblem, config: GemmConfig, device: Device) -> GemmConfig | None:
    """Completes a tile and cluster shape with the stages, the epilogue and the grid. None if the shape does not fit."""
    clusters = device.usable_sms(config.cluster_size) // config.cluster_size
    if not (clusters and problem.can_load(config)) or (promoted := _with_promotion(problem, config)) is None:
        return None
    config = _with_stages(problem, promoted, device)
    if config.stages < LEAST_STAGES or _split_k_bytes(problem, config) > config.stages * problem.stage_bytes(config):
        return None
    if is_slow_to_compile(problem, config):
        return None
    persistent = None if config.split_k > 1 else clusters
    return replace(config, raster_swizzle=raster_swizzle(problem, config, clusters), persistent_clusters=persistent)


def with_early_stages(problem: GemmProblem, config: GemmConfig) -> GemmConfig:
    """Adds the stages that a kernel can fill before its wait. It follows the search, so that it changes no result."""
    if not problem.loads_early(config):
        return config
    k, most = problem.k.extent, _most_stages(problem, config, H100, MAX_EARLY_STAGES)
    k_tiles = ceil_div(k.value, problem.tile_k * config.split_k) if k.is_constant else most
    return replace(config, stages=max(config.stages, min(most, k_tiles)))


def _tile_shapes(
    problem: GemmProblem, swap_ab: bool, split_k: int, clusters: Sequence[tuple[int, int]], atoms: Atoms
) -> Iterator[GemmConfig]:
    """The tile and cluster shapes whose accumulators fit in registers."""
    groups, is_split = problem.contraction.groups, split_k > 1
    may_pingpong = problem.allows_pingpong and not is_split
    layouts = [each for each in WARP_LAYOUTS if may_pingpong or not each[2]]
    shapes = [*itertools.product(layouts, _widths(problem, atoms), clusters)]
    is_elementwise = not (swap_ab or groups or problem.blockwise or problem.row_sums)
    if may_pingpong and is_elementwise and element_cost(problem).instructions >= LONG_EPILOGUE:
        widths = (each for each in _widths(problem, atoms) if each[0] * len(problem.b) <= WIDE_PINGPONG_COLUMNS)
        shapes += itertools.product([WIDE_PINGPONG], widths, clusters)
    most = MAX_ACCUMULATORS - ROW_SUM_REGISTERS * bool(problem.row_sums)
    for layout, (tile_n, b_swizzle_width), cluster in shapes:
        config = GemmConfig(
            tile_n, *layout, swap_ab, *cluster, split_k, b_swizzle_width, stages=MAX_STAGES, atoms=atoms
        )
        free = problem.consumer_registers(config) - _mainloop_registers(problem, config)
        has_room = _live_registers(problem, config) <= min(most, free)
        is_in_one_group = not (groups and groups.row_group) or groups.grouping.alignment % config.tile_m == 0
        if has_room and is_in_one_group:
            yield config


def _widths(problem: GemmProblem, atoms: Atoms) -> Iterator[tuple[int, int]]:
    """Each `tile_n` and `b_swizzle_width`. A narrow swizzle does not overhang the tile, but takes more TMA loads."""
    block_width = problem.blockwise.columns if problem.blockwise else 1
    for tile_n in atoms.mma_ss.n_sizes:
        if tile_n * len(problem.b) <= MAX_TILE_N and tile_n % block_width == 0:
            yield tile_n, WIDEST_SWIZZLE
            if not problem.is_k_major(problem.b[0]) and tile_n % WIDEST_SWIZZLE and tile_n % NARROWEST_SWIZZLE == 0:
                yield tile_n, math.gcd(tile_n, WIDEST_SWIZZLE)


def _mainloop_registers(problem: GemmProblem, config: GemmConfig) -> int:
    """The registers that the mainloop needs beside the accumulator."""
    weights = config.mma_tiles * sum(each.registers for each in problem.quantized)
    return MAINLOOP_REGISTERS + (weights and weights + DEQUANTIZING_REGISTERS)


def _live_registers(problem: GemmProblem, config: GemmConfig) -> int:
    """The registers that are live as the epilogue starts: the accumulator, and the vectors of its columns."""
    vectors = (x.registers for x in problem.staged_vectors(config) if x.is_per_column)
    return problem.accumulator_registers(config) + sum(vectors)


def _with_promotion(problem: GemmProblem, config: GemmConfig) -> GemmConfig | None:
    """Chooses the widest `promotion_n` whose partial accumulator fits in registers, and the mainloop's unrolling."""
    if (promotion_k := problem.contraction.promotion_k) is None:
        return config
    columns, accumulators = config.tile_n * len(problem.b), problem.accumulator_registers(config)
    free = MAX_WITH_PROMOTION - accumulators - sum(x.registers for x in problem.scale_tiles(config)[1:])
    divisors = (n for n in config.atoms.mma_ss.n_sizes if columns % n == 0 and n >= min(columns, LEAST_PROMOTION_N))
    if not (promotion_n := max((n for n in divisors if ACCUMULATOR.registers(n) <= free), default=0)):
        return None
    instructions = accumulators * (1 + problem.has_column_scales(config)) * problem.tile_k // promotion_k
    unroll = next((n for n in (4, 2) if config.warpgroups > 1 and n * instructions <= UNROLLED_INSTRUCTIONS), 1)
    return replace(config, promotion_n=promotion_n, unroll=unroll)


def _with_stages(problem: GemmProblem, config: GemmConfig, device: Device) -> GemmConfig:
    """Divides shared memory between the mainloop and the epilogue, which may cost it a stage but not the last few."""
    *staged, direct = (replace(x, stages=_most_stages(problem, x, device)) for x in _epilogues(problem, config))
    wanted = min(ENOUGH_STAGES, direct.stages)
    enough = (x for least in (wanted, wanted - 1) for x in staged if x.stages >= max(least, LEAST_STAGES))
    return next(enough, direct)


def _epilogues(problem: GemmProblem, config: GemmConfig) -> Iterator[GemmConfig]:
    """The choices of `subtile_n` and `epilogue_stages`, best first. The last one stages nothing."""
    widest = max((view.buffer.dtype.itemsize for _, view in problem.tma_accesses), default=SWIZZLE_BYTES)
    for subtile_n, stages in itertools.product((128, 64, 32, 16), (2, 1)):
        option = replace(config, subtile_n=subtile_n, epilogue_stages=stages)
        divides = config.tile_n % subtile_n == 0 and option.subtiles % stages == 0
        can_stage = divides and subtile_n * widest <= SWIZZLE_BYTES and problem.staged_accesses(option)
        if can_stage and epilogue_registers(problem, option) <= problem.consumer_registers(config):
            yield option
    yield replace(config, subtile_n=math.gcd(config.tile_n, 16))


def epilogue_registers(problem: GemmProblem, config: GemmConfig) -> float:
    """An estimate of what a staged epilogue needs, given that ptxas works on all of a subtile's elements at once."""
    staged = problem.staged_accesses(config)
    input_words = sum(x.dtype.itemsize for x in staged if not isinstance(x, Store)) / WORD_BYTES
    return (
        _live_registers(problem, config)
        + ACCUMULATOR.registers(config.subtile_n) * (input_words + _element_registers(problem))
        + EPILOGUE_REGISTERS
        + ADDRESS_REGISTERS * max(len(staged) - 2, 0)
    )


def _element_registers(problem: GemmProblem) -> float:
    """The registers for one element's results and temporaries. The first result reuses the accumulator's register."""
    if problem.cached:  # A store of a cached value as it is needs no further register.
        results = sum(each.value.op != "read" for each in problem.stores)
        instructions, least = instructions_after_reductions(problem), UNPACKING_REGISTERS
    else:
        results, instructions = len(problem.stores), element_cost(problem).instructions
        results += len(problem.column_sums.sums) if problem.column_sums else 0
        results += len(problem.blockwise.reductions) if problem.blockwise and problem.reduces_subtiles else 0
        least = int(instructions > SHORT_EPILOGUE)
    return (results - 1) / 2 + max(least, instructions // INSTRUCTIONS_PER_TEMPORARY)


def is_slow_to_compile(problem: GemmProblem, config: GemmConfig) -> bool:
    """True if the epilogue is over its budget of code, and a narrower tile that is still of use would shorten it."""
    columns, least = config.mma_tiles * config.tile_n, problem.blockwise.columns if problem.blockwise else 0
    is_direct = problem.stores and not config.epilogue_stages
    budget = DIRECT_EPILOGUE_INSTRUCTIONS if is_direct else STAGED_EPILOGUE_INSTRUCTIONS
    instructions = ACCUMULATOR.registers(columns) * element_cost(problem).instructions
    return instructions > budget and columns > max(least, WIDEST_SWIZZLE)


def _most_stages(problem: GemmProblem, config: GemmConfig, device: Device, limit: int = MAX_STAGES) -> int:
    itemsizes = sum(each.view.buffer.dtype.itemsize for each in problem.staged_accesses(config).values())
    slot = ACCUMULATOR.rows * config.subtile_n * itemsizes + BARRIER_BYTES
    epilogue = config.consumer_warps * config.epilogue_stages * slot
    promotions = problem.tile_k // (problem.contraction.promotion_k or problem.tile_k)
    in_stage = problem.scale_tiles(config) if problem.producer_loads_b_scales(config) else problem.staged_scales(config)
    scales = sum(x.words for x in in_stage) * promotions * WORD_BYTES
    vectors = sum(x.words for x in problem.staged_vectors(config)) * WORD_BYTES  # They have one slot more than stages.
    padding = 8 * max(SWIZZLE_BYTES - problem.tile_k_bytes, 0)  # Narrow k-tiles may end short of a swizzle period.
    resident = RESIDENT_B_STAGES * problem.b_tile_bytes(config) * problem.keeps_b(config)
    fixed = SPARE_BYTES + SCAN_BYTES * problem.keeps_columns(config) + padding + epilogue + vectors + resident
    if problem.is_paged and problem.keeps_b(config):
        limit = min(max(STREAMED_BYTES // problem.stage_bytes(config), LEAST_STAGES), limit)
    each = problem.stage_bytes(config) + scales + vectors + 2 * BARRIER_BYTES
    return min((device.shared_bytes - fixed) // each, limit)


def _split_k_bytes(problem: GemmProblem, config: GemmConfig) -> int:
    """The shared memory in which a CTA receives partial accumulators. They reuse the pipeline's stages."""
    warps = round_up(config.consumer_warps, config.split_k) if config.split_k > 1 else 0
    return warps * WARP * WORD_BYTES * problem.accumulator_registers(config)


def raster_swizzle(problem: GemmProblem, config: GemmConfig, clusters: int) -> int:
    """The power of two that makes one wave of tiles nearly square, which minimises what it reads of A and B."""
    rows, columns = config.tile_m * len(problem.a), config.tile_n * len(problem.b)
    side = math.sqrt(clusters * columns * config.cluster_n / (rows * config.cluster_m))
    # A wave that reaches into a second group streams that group's B too, so flatter waves are better.
    side /= 2 if problem.contraction.grouped_by is GroupedBy.ROW_IDS else 1
    return 1 << round(math.log2(max(side, 1)))
