"""Matrix products on Hopper's tensor cores, with any pointwise epilogue."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.arithmetic import cast
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import flatten
from fusion.ir.scalar import Scalar, walk
from fusion.ir.tensor import GroupedBy
from fusion.scheduler.access import ceil_div, next_power_of_two, round_up, size_class
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gemm import cost
from fusion.scheduler.gemm.analysis import orient
from fusion.scheduler.gemm.candidates import candidates, has_candidate
from fusion.scheduler.gemm.config import SLAB, Tiling
from fusion.scheduler.gemm.cost import Sizes
from fusion.scheduler.gemm.problem import MatmulSchedule, Oriented
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, read
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import Axis, Nest
from fusion.scheduler.schedule.stages import Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "matmul"

SPLITS = (1, 2, 3, 4, 6, 8)
LEAST_STEPS = 4
"""Along K, for each block that shares a tile."""
WORTH_A_KERNEL = 1.1


def accept(formulas: Formulas) -> Rejection | None:
    if isinstance(plain := orient(formulas, False), Rejection):
        return plain
    ways = ((orient(formulas, swapped), swapped) for swapped in (False, True))
    if any(isinstance(work, Oriented) and has_candidate(work, swapped) for work, swapped in ways):
        return None
    return Rejection("no tile has room for its sums beside the values that its columns need")


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Tiling:
    given = _sizes(formulas, sizes, target.device)
    return _walked(formulas, _choose(formulas, given, target.device)[1], given)


shrink = cannot_shrink


def schedule(formulas: Formulas, params: Tiling) -> Scheduled:
    work = _oriented(formulas, params.swapped)
    epilogue = Stage(Nest.over(work.contraction.batch, work.rows, work.columns), formulas.computes)
    return Scheduled(MatmulSchedule([epilogue], str(params), work=work, tiling=params))


def is_bare(formulas: Formulas) -> bool:
    """Whether it does no more than cuBLAS would: it adds at most a bias, and rounds."""
    if formulas.blockwise or formulas.row_reductions:
        return False
    store, *others = formulas.stores
    ops = Counter(x.op for x in walk([store.value], formulas.loads) if x.op not in ("cast", "load"))
    is_bias = all(not formulas.rows.index.variables & x.variables for x in formulas.loads)
    return not others and store.offset is _row_major(formulas) and is_bias and ops <= Counter(read=1, add=1)


def gain(formulas: Formulas, sizes: Evaluator, device: Device, epilogue_bytes: float, *, needs_launch: bool) -> float:
    """The time of cuBLAS and a separate epilogue, over ours. cuBLAS is taken to be as fast as our own bare product."""
    given = _sizes(formulas, sizes, device)
    library = _choose(_bare(formulas), given, device)[0]
    separate = cost.separate_cycles(_oriented(formulas, False), given, epilogue_bytes, needs_launch=needs_launch)
    return (library + separate) / _choose(formulas, given, device)[0]


@functools.lru_cache(maxsize=4096)
def _choose(formulas: Formulas, sizes: Sizes, device: Device) -> tuple[float, Tiling]:
    """How K is split decides the order of the sums, so the epilogue has no say in that."""
    bare = _bare(formulas)
    steps = ceil_div(sizes.depth, _oriented(bare, False).step)
    fewest_tiles = ceil_div(sizes.points, 2 * SLAB * 256)
    useful = [n for n in SPLITS if n == 1 or (n * LEAST_STEPS <= steps and n * fewest_tiles <= 2 * device.sm_count)]
    if formulas.batch_invariant or useful == [1] or _oriented(bare, False).contraction.groups:
        return _best(formulas, sizes, device, [1])
    return _best(formulas, sizes, device, [_best(bare, sizes, device, useful)[1].splits])


def alternatives(formulas: Formulas, sizes: Evaluator, device: Device) -> list[Tiling]:
    """Every tiling that can run, best first."""
    given, work = _sizes(formulas, sizes, device), _oriented(formulas, False)
    most = 1 if work.contraction.groups else ceil_div(given.depth, work.step) // LEAST_STEPS
    scored = _scored(formulas, given, device, [n for n in SPLITS if n <= max(most, 1)])
    return [_walked(formulas, tiling, given) for _, tiling in sorted(scored, key=lambda each: each[0])]


def _best(formulas: Formulas, sizes: Sizes, device: Device, splits: list[int]) -> tuple[float, Tiling]:
    scored = _scored(formulas, sizes, device, splits)
    return min(scored, key=lambda each: (_overflows(each[1], sizes, device), each[0]))


def _scored(formulas: Formulas, sizes: Sizes, device: Device, splits: list[int]) -> Iterator[tuple[float, Tiling]]:
    ways = [(swapped, orient(formulas, swapped), sizes.swapped if swapped else sizes) for swapped in (False, True)]
    return (
        (cost.cycles(work, tiling, seen, device), tiling)
        for swapped, work, seen in ways
        if isinstance(work, Oriented)
        for count in splits
        for tiling in candidates(work, swapped, count, device)
    )


@functools.lru_cache(maxsize=4096)
def _walked(formulas: Formulas, tiling: Tiling, sizes: Sizes) -> Tiling:
    work, sizes = _oriented(formulas, tiling.swapped), sizes.swapped if tiling.swapped else sizes
    return replace(tiling, stack=cost.best_stack(work, tiling, sizes), crews=cost.best_crews(work, tiling, sizes))


def _overflows(tiling: Tiling, sizes: Sizes, device: Device) -> bool:
    """Blocks that split K do not stay resident, so only their number keeps them within a limit on multiprocessors."""
    seen = sizes.swapped if tiling.swapped else sizes
    tiles = seen.batch * ceil_div(seen.rows, tiling.height) * ceil_div(seen.columns, tiling.width)
    return tiling.splits > 1 and tiles * tiling.splits > device.usable_sms(tiling.splits)


@functools.lru_cache(maxsize=1024)
def _bare(formulas: Formulas) -> Formulas:
    """The products alone, each rounded to the type of the operands, or to 16 bits, and stored."""
    contraction = formulas.contraction
    assert contraction is not None
    offset, dtype = _row_major(formulas), contraction.left[0].dtype
    dtype = DataType.BFloat16 if dtype.itemsize == 1 else dtype
    stores = (Store(Buffer(x.name, dtype, GLOBAL), offset, cast(read(x), dtype)) for x in contraction.sums)
    return replace(formulas, stores=tuple(stores), row_reductions=(), blockwise=())


def _row_major(formulas: Formulas) -> Scalar:
    assert formulas.contraction is not None
    axes = formulas.contraction.batch, formulas.rows, formulas.columns
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def _oriented(formulas: Formulas, swapped: bool) -> Oriented:
    work = orient(formulas, swapped)
    assert isinstance(work, Oriented), work
    return work


def _sizes(formulas: Formulas, sizes: Evaluator, device: Device) -> Sizes:
    """With groups, those of one. Sizes that are arguments count by their class, so that few kernels serve them all."""
    contraction = formulas.contraction
    assert contraction is not None
    axes = contraction.batch, formulas.rows, formulas.columns, contraction.depth
    whole = Sizes(*(size_class(axis, sizes) for axis in axes))
    if (groups := contraction.groups) is None:
        close = Sizes(*(_close_class(axis, sizes) for axis in axes))
        return close if close != whole and _is_worth_a_kernel(_bare(formulas), close, whole, device) else whole
    expected = groups.grouping.expected
    if groups.grouping.by is GroupedBy.K:
        return replace(whole, depth=expected or ceil_div(whole.depth, whole.batch))
    return replace(
        whole, rows=min(expected or ceil_div(whole.rows, whole.batch if groups.share_rows else 1), whole.rows)
    )


def _close_class(axis: Axis, sizes: Evaluator) -> int:
    """Like `size_class`, with sixteen classes from one power of two to the next."""
    size: int = sizes(axis.extent)
    unit = 1 if axis.extent.is_constant else ceil_div(next_power_of_two(size), 32)
    return round_up(size, unit)


@functools.lru_cache(maxsize=4096)
def _is_worth_a_kernel(bare: Formulas, close: Sizes, whole: Sizes, device: Device) -> bool:
    """With few waves of tiles, those that suit the largest sizes of a class may leave much of the device idle."""
    shared = _choose(bare, whole, device)[1]
    cycles = cost.cycles(_oriented(bare, shared.swapped), shared, close.swapped if shared.swapped else close, device)
    return cycles > WORTH_A_KERNEL * _choose(bare, close, device)[0]
