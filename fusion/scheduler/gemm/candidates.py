"""Enumerates the tilings that fit a problem and a device."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.tensor import GroupedBy
from fusion.scheduler.access import round_up
from fusion.scheduler.device import H100, Device
from fusion.scheduler.gemm.config import MAX_WIDTH, SLAB, WARP_ROWS, Tiling
from fusion.scheduler.gemm.cost import epilogue_of, instructions_after_runs
from fusion.scheduler.gemm.problem import Oriented
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.tma import ROW_BYTES

WIDTHS = (8, *range(16, MAX_WIDTH + 1, 16))
TEAMS = ((1, 1, 1), (1, 2, 1), (2, 2, 1), (1, 1, 2), (2, 1, 2), (3, 1, 2))
"""Slabs, groups and teams."""
FOUR_GROUPS = (1, 4, 1)
"""For an epilogue that is most of the work, and leaves each warpgroup waiting on its own instructions."""
SPARE_REGISTERS = 16
UNROLLED_INSTRUCTIONS = 576
"""A longer loop misses the instruction cache."""
LEAST_STRIP = 16
MAX_SUMS = 192
ROW_SUM_REGISTERS = 48
OTHER_REGISTERS = 20
"""What addresses and temporaries need, beside the sums and the epilogue's fragments."""
PROMOTING_REGISTERS = 196
"""What sums, partial sums and scales may take together."""
LEAST_UNIT = 64
ADDRESS_REGISTERS = 8
"""For each staged tensor beyond two."""
SHORT_EPILOGUE = 10
INSTRUCTIONS_A_TEMPORARY = 16
UNPACKING = 2
"""The registers for each element of a kept value: one for it as a float, and one for its result."""
MAX_STAGES = 12
LEAST_STAGES = 3
ENOUGH_STAGES = 4
BARRIER_BYTES = 512
WORD_BYTES = 4


@functools.lru_cache(maxsize=1024)
def candidates(work: Oriented, swapped: bool, splits: int, device: Device) -> tuple[Tiling, ...]:
    fitted = (fit(work, each, device) for each in _shapes(work, swapped, splits))
    return tuple(each for each in fitted if each is not None)


@functools.lru_cache(maxsize=1024)
def has_candidate(work: Oriented, swapped: bool) -> bool:
    """All Hopper GPUs give a block the same registers and shared memory."""
    return any(fit(work, each, H100) for each in _shapes(work, swapped, 1))


def _shapes(work: Oriented, swapped: bool, splits: int) -> Iterator[Tiling]:
    """Promoting needs two warpgroups at work at once, and tiles that groups cut short cannot be taken in turns."""
    contraction = work.contraction
    takes_turns = splits == 1 and contraction.block is None and not (contraction.groups and contraction.groups.span)
    most_sums = MAX_SUMS - ROW_SUM_REGISTERS * bool(work.row_sums)
    clusters = ((1, 1), (2, 1), (1, 2)) if splits == 1 else ((1, 1),)
    shapes = itertools.product(TEAMS, _widths(work), clusters)
    has_four = work.only_reduces and splits == 1 and not work.is_paged
    with_four = itertools.product([FOUR_GROUPS] * has_four, _widths(work), clusters[:1])
    for (slabs, groups, teams), (width, strip), cluster in itertools.chain(shapes, with_four):
        tiling = Tiling(width, slabs, groups, teams, swapped, cluster, splits, strip)
        has_room = _held(work, tiling) <= min(most_sums, work.consumer_registers(tiling) - SPARE_REGISTERS)
        fits = width * len(work.right) <= MAX_WIDTH and has_room and (teams == 1 or takes_turns)
        if fits and width % (work.blocks.columns if work.blocks else 1) == 0 and _stays_in_group(work, tiling):
            yield tiling


def _held(work: Oriented, tiling: Tiling) -> int:
    """The registers that are in use as an epilogue starts."""
    columns = (x for x in work.fetched_edges(tiling) if x.axis is work.columns and work.granule(x, tiling) == 1)
    return work.sums(tiling) + sum(work.column_registers(x, tiling) for x in columns)


def _stays_in_group(work: Oriented, tiling: Tiling) -> bool:
    groups = work.contraction.groups
    return not (groups and groups.owner) or groups.grouping.run % tiling.height == 0


def _with_unit(work: Oriented, tiling: Tiling) -> Tiling | None:
    """The widest unit for whose partial sums, and scales, the registers have room."""
    if work.contraction.block is None:
        return tiling
    columns = tiling.width * len(work.right)
    held = work.sums(tiling) + sum(work.column_registers(x, tiling) for x in work.scales[1:])
    units = (each for each in reversed(WIDTHS) if columns % each == 0 and each >= min(columns, LEAST_UNIT))
    unit = next((each for each in units if held + each // 2 <= PROMOTING_REGISTERS), None)
    instructions = work.sums(tiling) * (1 + work.has_own_scales(tiling)) * work.step // work.contraction.block
    unroll = next((each for each in (4, 2) if tiling.groups > 1 and each * instructions <= UNROLLED_INSTRUCTIONS), 1)
    return None if unit is None else replace(tiling, unit=unit, unroll=unroll)


def _widths(work: Oriented) -> Iterator[tuple[int, int]]:
    """Each with a strip. Narrow strips fetch no more than a tile uses, but take more requests."""
    for width in WIDTHS:
        yield width, SLAB
        if work.is_transposed(work.right[0]) and width % SLAB and width % LEAST_STRIP == 0:
            yield width, math.gcd(width, SLAB)


def fit(work: Oriented, tiling: Tiling, device: Device) -> Tiling | None:
    """Shares out the device's multiprocessors and their memory. None if the tiles do not fit."""
    clusters = device.usable_sms(tiling.blocks) // tiling.blocks
    if not clusters or not work.can_fetch(tiling) or (promoted := _with_unit(work, tiling)) is None:
        return None
    tiling = promoted
    options = [replace(each, stages=_stages(work, each, device)) for each in _stagings(work, tiling)]
    # Staging is worth a stage, but not the last few.
    least = min(ENOUGH_STAGES, options[-1].stages)
    staged = (
        each for wanted in (least, least - 1) for each in options[:-1] if each.stages >= max(wanted, LEAST_STAGES)
    )
    tiling = next(staged, options[-1])
    partial_bytes = round_up(tiling.warps, tiling.splits) * 128 * work.sums(tiling)
    lacks_room = tiling.splits > 1 and partial_bytes > tiling.stages * work.stage_bytes(tiling)
    if tiling.stages < LEAST_STAGES or lacks_room:
        return None
    rows, columns = tiling.height * len(work.left), tiling.width * len(work.right)
    square = math.sqrt(clusters * columns * tiling.cluster[1] / (rows * tiling.cluster[0]))
    # A band that reaches into a second group streams its matrix too.
    square /= 2 if work.contraction.grouped_by is GroupedBy.ROW_IDS else 1
    return replace(tiling, band=2 ** round(math.log2(max(square, 1))), clusters=None if tiling.splits > 1 else clusters)


def _stagings(work: Oriented, tiling: Tiling) -> Iterator[Tiling]:
    """The ways for the epilogue to reach memory, best first. The last stages nothing."""
    widest = max((view.buffer.dtype.itemsize for _, view in work.views), default=ROW_BYTES)
    for chunk in (128, 64, 32, 16):
        for buffers in (2, 1):
            option = replace(tiling, chunk=chunk, buffers=buffers)
            divides = tiling.width % chunk == 0 and chunk * widest <= ROW_BYTES and option.pieces % buffers == 0
            if divides and work.staged(option) and _registers(work, option) <= work.consumer_registers(tiling):
                yield option
    yield replace(tiling, chunk=math.gcd(tiling.width, 16))


def _registers(work: Oriented, tiling: Tiling) -> float:
    """What a staged epilogue needs. The compiler works on all of a chunk's elements at once."""
    staged = work.staged(tiling)
    loaded = sum(x.dtype.itemsize for x in staged if not isinstance(x, Store))
    return (
        _held(work, tiling)
        + tiling.chunk / 2 * (loaded / 4 + _element_registers(work))
        + OTHER_REGISTERS
        + ADDRESS_REGISTERS * max(len(staged) - 2, 0)
    )


def _element_registers(work: Oriented) -> float:
    """For an element's results and temporaries. The first result takes the place of the sums that it is made from."""
    if work.kept:  # A store of a kept value has registers already.
        results = sum(each.value.op != "read" for each in work.stores)
        instructions, least = instructions_after_runs(work), UNPACKING
    else:
        results, instructions = len(work.stores), epilogue_of(work).instructions
        least = int(instructions > SHORT_EPILOGUE)
    return (results - 1) / 2 + max(least, instructions // INSTRUCTIONS_A_TEMPORARY)


def _stages(work: Oriented, tiling: Tiling, device: Device) -> int:
    itemsizes = sum(each.view.buffer.dtype.itemsize for each in work.staged(tiling).values())
    staging = tiling.warps * tiling.buffers * WARP_ROWS * tiling.chunk * itemsizes
    # Edges have room for one tile more than there are stages.
    edges = sum(work.words(x, tiling) for x in work.fetched_edges(tiling)) * WORD_BYTES
    stage = work.stage_bytes(tiling) + work.stage_scales(tiling) * WORD_BYTES + edges
    padding = 8 * (ROW_BYTES - work.row_bytes)  # Short rows may end before the boundary at which staging starts.
    return min((device.shared_bytes - BARRIER_BYTES - padding - staging - edges) // stage, MAX_STAGES)
