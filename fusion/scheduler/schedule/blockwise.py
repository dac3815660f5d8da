"""Builds the stages of blockwise reductions, as in quantisation with a scale for each block of elements."""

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


def blockwise_stages(
    shapes: Sequence[Blockwise],
    stores: Sequence[Store],
    nest: Nest,
    loops_in_block: Callable[[Blockwise], frozenset[Axis]],
    position: int,
    *,
    keep_packed: bool = False,
) -> list[Stage]:
    """Stages that cache the elements in registers, reduce each block, and store the results of both.

    `stores` have one element for each point of the domain. `loops_in_block` gives the axes of `nest` that stay inside
    one block.
    """
    defines, from_cache = cache_in_registers("element", shared_elements(shapes, stores), packed=keep_packed)
    stages = [Stage(nest, defines, position=position, keep_packed=keep_packed)]
    for blockwise in shapes:
        stages.append(
            Stage(
                nest,
                tuple(reduction.map(from_cache) for reduction in blockwise.reductions),
                loops_in_block(blockwise),
                position,
            )
        )
    stages += [Stage(nest.without(loops_in_block(blockwise)), blockwise.stores) for blockwise in shapes]
    stages.append(Stage(nest, tuple(store.map(from_cache) for store in stores)))
    return [stage for stage in stages if stage.computes]


def _is_computed(x: Scalar) -> bool:
    return bool(x.args) and x.dtype is not DataType.Index


def shared_elements(
    shapes: Sequence[Blockwise], stores: Sequence[Store], is_wanted: Callable[[Scalar], bool] = _is_computed
) -> list[Scalar]:
    """The largest subexpressions that both a blockwise reduction and a store need, among those that are wanted."""
    reduced = set(walk(expressions(reduction for blockwise in shapes for reduction in blockwise.reductions)))
    return find_outermost((store.value for store in stores), lambda x: x in reduced and is_wanted(x))


def cache_in_registers(name: str, values: Sequence[Scalar], *, packed: bool) -> tuple[tuple[Define, ...], Rewriter]:
    """A `Define` for each value, and a rewrite that reads the values from those buffers.

    With `packed`, a value that was widened from an 8- or 16-bit float is cached in that narrow type.
    """
    distinct = dict.fromkeys(x.args[0] if packed and is_widened(x) else x for x in values)
    defines = tuple(Define(Buffer(f"{name}{number}", x.dtype), x) for number, x in enumerate(distinct))
    return defines, Rewriter({each.value: read(each.buffer) for each in defines})


def is_widened(x: Scalar) -> bool:
    """True if `x` is a cast from an 8- or 16-bit float."""
    return x.op == "cast" and x.args[0].dtype.is_narrow
