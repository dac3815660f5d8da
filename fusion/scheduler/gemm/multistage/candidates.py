"""Enumerates the configurations of a multi-stage GEMM, and keeps those that fit registers and shared memory."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from fusion.scheduler.access import ceil_div
from fusion.scheduler.atoms import ACCUMULATOR, Atoms
from fusion.scheduler.device import Device
from fusion.scheduler.gemm.candidates import (
    DEQUANTIZING_REGISTERS,
    NARROWEST_SWIZZLE,
    SPARE_BYTES,
    epilogue_registers,
    is_slow_to_compile,
    raster_swizzle,
)
from fusion.scheduler.gemm.config import MAX_TILE_N, WIDEST_SWIZZLE, GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.gemm.vectors import WORD_BYTES
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.tma import SWIZZLE_BYTES

WARP_LAYOUTS = ((1, 1, 1), (1, 1, 2), (2, 1, 1), (1, 2, 1))
"""The choices of `warpgroups`, `warpgroups_n` and `ctas_per_sm`. With eight warps on an SM, each has 255 registers."""
MMA_TILES = (1, 2, 4)
WARP_COLUMNS = (8, 16, 32, 48, 64, 96, 128)
PROMOTION_N = 16
"""The columns that one `ldmatrix` loads of B."""

MAX_STAGES = 6
LEAST_STAGES = 2

MAX_ACCUMULATORS = 128
MAINLOOP_REGISTERS = 200
"""The most for accumulators, fragments and scales. Addresses and guards need the rest."""
OVERLAP_REGISTERS = 48
"""What ptxas takes to start on the next slices while it promotes one."""
EPILOGUE_REGISTERS = 232


@functools.lru_cache(maxsize=1024)
def candidates(problem: GemmProblem, swap_ab: bool, split_k: int, device: Device, atoms: Atoms) -> list[GemmConfig]:
    """Every configuration that fits. The least tiles are kept even if their registers are tight, as one must run."""
    fitted = list(filter(None, (fit(problem, x, device) for x in _tile_shapes(problem, swap_ab, split_k, atoms))))
    roomy = [x for x in fitted if has_registers(problem, x.per_warpgroup)]
    least = min((problem.accumulator_registers(x.per_warpgroup) for x in fitted), default=0)
    return roomy or [x for x in fitted if problem.accumulator_registers(x.per_warpgroup) == least]


@functools.lru_cache(maxsize=1 << 14)
def fit(problem: GemmProblem, config: GemmConfig, device: Device) -> GemmConfig | None:
    """Completes a tile shape with the stages, the epilogue and the grid. None if the shape does not fit."""
    stages, clusters = _most_stages(problem, config, device), device.sm_count * config.ctas_per_sm // config.split_k
    may_share_sms = config.ctas_per_sm == 1 or not device.is_limited
    if stages < LEAST_STAGES or not (clusters and may_share_sms and problem.can_load(config)):
        return None
    columns = config.per_warpgroup.tile_n * len(problem.b)
    promotion_n = math.gcd(columns, PROMOTION_N) if problem.contraction.promotion_k else 0
    config = with_epilogue(problem, replace(config, stages=stages, promotion_n=promotion_n))
    return replace(config, raster_swizzle=raster_swizzle(problem, config, clusters), persistent_clusters=clusters)


def prefetches_fragments(problem: GemmProblem, own: GemmConfig) -> bool:
    """True if the mainloop only multiplies whole k-tiles, and has registers for the fragments of two k-blocks."""
    computes = problem.quantized or problem.row_sums or problem.contraction.promotion_k
    k = problem.k.extent
    has_room = problem.accumulator_registers(own) + 2 * _operand_registers(problem, own) <= MAINLOOP_REGISTERS
    return has_room and not (computes or problem.other_terms or (k.is_constant and k.value <= problem.tile_k))


def _tile_shapes(problem: GemmProblem, swap_ab: bool, split_k: int, atoms: Atoms) -> Iterator[GemmConfig]:
    groups, block_width = problem.contraction.groups, problem.blockwise.columns if problem.blockwise else 1
    may_divide_n = len(problem.b) == 1 and not (problem.quantized or problem.contraction.promotion_k)
    for (down, across, ctas), mma_tiles, columns in itertools.product(WARP_LAYOUTS, MMA_TILES, WARP_COLUMNS):
        tile_n = columns * across
        is_fixed = problem.is_k_major(problem.b[0]) or problem.b[0].gathered
        swizzle = WIDEST_SWIZZLE if is_fixed else max(math.gcd(tile_n, WIDEST_SWIZZLE), NARROWEST_SWIZZLE)
        config = GemmConfig(tile_n, mma_tiles, down, swap_ab=swap_ab, split_k=split_k, b_swizzle_width=swizzle)
        config = replace(config, warpgroups_n=across, ctas_per_sm=ctas, atoms=atoms)
        accumulators = mma_tiles * len(problem.contraction.results) * ACCUMULATOR.registers(columns)
        fits = accumulators <= MAX_ACCUMULATORS and max(config.tile_m, tile_n * len(problem.b)) <= MAX_TILE_N
        is_in_one_group = not (groups and groups.row_group) or groups.grouping.alignment % config.tile_m == 0
        can_divide = across == 1 or (may_divide_n and columns % NARROWEST_SWIZZLE == 0)
        if fits and is_in_one_group and can_divide and columns % block_width == 0:
            yield config


def _most_stages(problem: GemmProblem, config: GemmConfig, device: Device) -> int:
    room = device.shared_bytes_for_each(config.ctas_per_sm) - SPARE_BYTES
    promotions = problem.tile_k // (problem.contraction.promotion_k or problem.tile_k)
    scales = sum(x.words for x in problem.scale_tiles(config)) * promotions * WORD_BYTES
    ks = [problem.k.extent, *(term.k.extent for term in problem.other_terms)]
    k_tiles = sum(ceil_div(k.value, problem.tile_k * config.split_k) if k.is_constant else MAX_STAGES for k in ks)
    return min(room // (problem.stage_bytes(config) + scales), max(k_tiles + 1, LEAST_STAGES), MAX_STAGES)


def with_epilogue(problem: GemmProblem, config: GemmConfig) -> GemmConfig:
    """Takes the widest subtile, and then the most slots for inputs, that fit where the stages were."""
    widest = max((view.buffer.dtype.itemsize for _, view in problem.tma_accesses), default=SWIZZLE_BYTES)
    for subtile_n, slots in itertools.product((64, 32, 16), (4, 2, 1)):
        own = replace(config.per_warpgroup, subtile_n=subtile_n, epilogue_stages=slots)
        if own.tile_n % subtile_n or subtile_n * widest > SWIZZLE_BYTES or slots > own.subtiles:
            continue
        staged = problem.staged_accesses(own)
        has_inputs = not all(isinstance(x, Store) for x in staged)
        itemsizes = sum(each.view.buffer.dtype.itemsize for each in staged.values())
        room = config.consumer_warps * slots * ACCUMULATOR.rows * subtile_n * itemsizes
        fits = 0 < room <= config.stages * problem.stage_bytes(config)
        if fits and (has_inputs or slots == 1) and epilogue_registers(problem, own) <= EPILOGUE_REGISTERS:
            return replace(own, tile_n=config.tile_n)
    return replace(config, subtile_n=math.gcd(config.per_warpgroup.tile_n, 16), epilogue_stages=0)


def has_registers(problem: GemmProblem, own: GemmConfig) -> bool:
    needed = problem.accumulator_registers(own) + _operand_registers(problem, own)
    return needed <= MAINLOOP_REGISTERS and not is_slow_to_compile(problem, own)


def _operand_registers(problem: GemmProblem, own: GemmConfig) -> int:
    """The registers that a warp's mainloop needs beside the accumulator. A k-block of 16 rows takes four."""
    a, b = 4 * own.mma_tiles * len(problem.a), own.tile_n * len(problem.b) // 4
    widening = 2 if problem.widens_fp8(own) else 1
    if problem.quantized:
        return own.mma_tiles * sum(each.registers for each in problem.quantized) + DEQUANTIZING_REGISTERS + b
    if problem.contraction.promotion_k:
        k_blocks = problem.tile_k // own.atoms.mma_ss.k(problem.dtype)
        partial = own.mma_tiles * ACCUMULATOR.registers(own.promotion_n)
        scales = sum(x.registers for x in problem.scale_tiles(own)[1:])
        return (a + own.promotion_n // 4) * k_blocks * widening + partial + scales + OVERLAP_REGISTERS
    return (a + b) * widening + ACCUMULATOR.registers(problem.tile_k) // 2 * bool(problem.row_sums)
