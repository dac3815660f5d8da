"""Splits a CTA's warps into roles: consumers that multiply, and producers that load."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from fusion.ir.index import less
from fusion.ir.scalar import variable
from fusion.lowering.simt.kernel import BARRIER, Block, Effect, Kernel, statements
from fusion.lowering.tile.cta import Cta, warp_uniform
from fusion.lowering.tile.schedulers import TileScheduler
from fusion.lowering.tile.statements import Box, Copy
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.nest import ParallelType
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.tma import TensorMap

Role: TypeAlias = Callable[[], None]
"""Emits the code of the warps that have one role."""


def warp_specialized(
    cta: Cta,
    schedule: Schedule,
    scheduler: TileScheduler,
    *,
    consumer: Role,
    producers: Sequence[Role],
    registers: tuple[int, int],
    after_producers: Role | None = None,
    loads_early: bool = False,
) -> Kernel:
    """The kernel in which the consumer warps run `consumer`, and each of the next warps runs one of `producers`.

    `registers` are those of a consumer thread and of a producer thread, if the CTA moves any between them.
    All warps but the consumers, even those that have no role, end with `after_producers`.
    With `loads_early`, the first producer calls `griddepcontrol_wait` itself, and each other role begins with it.
    """
    warp = variable("role", cta.warps)

    def from_producer(number: int) -> None:
        if number < len(producers):
            with cta.when(less(warp, cta.consumer_warps + number + 1), otherwise=lambda: from_producer(number + 1)):
                if loads_early and number > 0:
                    cta.call("griddepcontrol_wait")
                producers[number]()

    def other_warps() -> None:
        if cta.moves_registers:
            cta.call(f"setmaxnreg_dec<{registers[1]}>")
        from_producer(0)
        if after_producers:
            after_producers()

    with cta.captured() as roles, cta.when(less(warp, cta.consumer_warps), otherwise=other_warps):
        cta.bind(cta.warp, warp)
        if cta.moves_registers:
            cta.call(f"setmaxnreg_inc<{registers[0]}>")
        if loads_early:
            cta.call("griddepcontrol_wait")
        consumer()

    with cta.captured() as body:
        cta.bind(warp, warp_uniform(cta.thread // WARP))
        _set_up(cta, _tensor_maps(tuple(roles)))
        # With programmatic dependent launch, all of the above overlaps the end of the previous kernel.
        if not loads_early:
            cta.call("griddepcontrol_wait")
        scheduler.prepare(cta)
        cta.emit(*roles)
    indices = {
        ParallelType.block_x: cta.thread,
        ParallelType.cluster: scheduler.grid.cta_rank,
        ParallelType.grid_x: scheduler.cluster,
    }
    launch = {dimension: index for dimension, index in indices.items() if index.variables}
    return Kernel(schedule, tuple(body), launch, is_tile_program=True)


def _set_up(cta: Cta, tensor_maps: Iterable[TensorMap]) -> None:
    """One thread initialises the mbarriers, and all threads that could use them wait for that."""
    with cta.when(less(cta.thread, 1)):
        for each in tensor_maps:
            cta.call("prefetch_tensor_map", each)
        cta.emit(*cta.setup.emitted)
        cta.call("fence_mbarrier_init")
    cta.emit(BARRIER)
    if cta.signals_other_ctas:
        cta.call("cluster_arrive_relaxed")
        cta.call("cluster_wait")


def _tensor_maps(block: Block) -> Iterable[TensorMap]:
    """The maps that are parameters of the kernel, in order of first use."""
    found: list[object] = []
    for statement in statements(block):
        if isinstance(statement, Copy):
            found += (
                x.tensor_map for x in (statement.source, statement.target) if isinstance(x, Box) and not x.stored_map
            )
        elif isinstance(statement, Effect):
            found += statement.arguments
    return dict.fromkeys(x for x in found if isinstance(x, TensorMap))
