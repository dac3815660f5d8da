"""Adds up the partial accumulators of a cluster's CTAs, through distributed shared memory and in a fixed order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusion.ir.arithmetic import apply
from fusion.ir.scalar import ZERO, Scalar, as_index
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.work_tiles import TileGrid
from fusion.scheduler.access import round_up
from fusion.scheduler.device import WARP
from fusion.scheduler.gemm.vectors import VECTOR_WORDS
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load


@contextmanager
def reduce_split_k(cta: Cta, grid: TileGrid, accumulator: Buffer, scratch: Buffer) -> Iterator[None]:
    """Runs its body, with the complete sum in `accumulator`, in one CTA for each warp's part of the tile.

    CTA `w % split_k` owns the part of warp `w`. Warp `w` of every CTA writes its partial sums into the owner's shared
    memory, in the room of `scratch`, and the owner's warp `w` adds them up by rank.
    """
    splits, count = grid.split_k, int(accumulator.size.value)
    if splits == 1:
        yield
        return
    size = as_index(round_up(cta.consumer_warps, splits) * WARP * count)
    partials, owner = Buffer("partials", accumulator.dtype, SHARED, size, overlays=scratch), cta.warp % splits

    def place(sender: Scalar, vector: Scalar) -> Scalar:
        """The lanes' vectors lie side by side, so that there are no bank conflicts."""
        return ((cta.warp // splits * splits + sender) * count + vector * VECTOR_WORDS) * WARP + cta.lane * VECTOR_WORDS

    def receive(sender: Scalar, *, accumulate: bool) -> None:
        for vector in cta.unrolled("vector", count // VECTOR_WORDS):
            for word in cta.vectorized("word", VECTOR_WORDS):
                own, sent = (
                    load(accumulator, vector * VECTOR_WORDS + word),
                    load(partials, place(sender, vector) + word),
                )
                cta.assign(own, apply("add", own, sent) if accumulate else sent)

    cta.sync_cluster()  # All CTAs have left the mainloop, so `scratch` is free.
    for vector in cta.unrolled("vector", count // VECTOR_WORDS):
        target = partials, place(grid.rank_k, vector), grid.rank_of_split(owner)
        cta.call("send_accumulators", *target, accumulator, vector * VECTOR_WORDS)
    cta.sync_cluster()
    with cta.when(apply("eq", owner, grid.rank_k)):
        receive(ZERO, accumulate=False)
        for later in cta.loop("sender", splits - 1):
            receive(later + 1, accumulate=True)
        yield


def join_split_k_barriers(cta: Cta, grid: TileGrid) -> None:
    """What the other warps must do for `reduce_split_k`, since a cluster barrier counts every thread."""
    if grid.split_k > 1:
        cta.sync_cluster()
        cta.sync_cluster()
