"""Stages for reductions over small blocks of the domain, as in quantisation with a scale for each block."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, find_outermost, walk
from fusion.scheduler.formulas import Blockwise
from fusion.scheduler.schedule.buffers import Buffer, read
from fusion.scheduler.schedule.computes import Define, Store, expressions
from fusion.scheduler.schedule.nest import Axis, Nest
from fusion.scheduler.schedule.stages import Stage


def block_stages(
    shapes: Sequence[Blockwise],
    stores: Sequence[Store],
    nest: Nest,
    inside: Callable[[Blockwise], frozenset[Axis]],
    position: int,
    *,
    keep_packed: bool = False,
) -> list[Stage]:
    """Computes the elements once, reduces each block of them, and makes the blocks' stores and the elements' `stores`.

    `inside` gives the loops that stay inside one block.
    """
    defines, kept = cache_in_registers("element", shared_elements(shapes, stores), packed=keep_packed)
    stages = [Stage(nest, defines, position=position, keep_packed=keep_packed)]
    for blocks in shapes:
        stages.append(Stage(nest, tuple(total.map(kept) for total in blocks.reductions), inside(blocks), position))
    stages += [Stage(nest.without(inside(blocks)), blocks.stores) for blocks in shapes]
    stages.append(Stage(nest, tuple(store.map(kept) for store in stores)))
    return [stage for stage in stages if stage.computes]


def _is_computed(x: Scalar) -> bool:
    return bool(x.args) and x.dtype is not DataType.Index


def shared_elements(
    shapes: Sequence[Blockwise], stores: Sequence[Store], is_wanted: Callable[[Scalar], bool] = _is_computed
) -> list[Scalar]:
    """The largest of the wanted values that both a reduction and a store need."""
    reduced = set(walk(expressions(total for blocks in shapes for total in blocks.reductions)))
    return find_outermost((store.value for store in stores), lambda x: x in reduced and is_wanted(x))


def cache_in_registers(name: str, values: Sequence[Scalar], *, packed: bool) -> tuple[tuple[Define, ...], Rewriter]:
    """Definitions of the values, and a rewrite that reads them. A `packed` value is kept as it was before widening."""
    distinct = dict.fromkeys(x.args[0] if packed and is_widened(x) else x for x in values)
    defines = tuple(Define(Buffer(f"{name}{number}", x.dtype), x) for number, x in enumerate(distinct))
    return defines, Rewriter({each.value: read(each.buffer) for each in defines})


def is_widened(x: Scalar) -> bool:
    return x.op == "cast" and x.args[0].dtype.is_narrow
