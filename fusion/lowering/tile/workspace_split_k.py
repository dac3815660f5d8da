"""Adds up the partial accumulators of CTAs that form no cluster, through global memory and in a fixed order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide
from fusion.ir.scalar import ZERO, Scalar, constant
from fusion.lowering.simt.kernel import Effect, Move
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.device import WARP
from fusion.scheduler.gemm.vectors import VECTOR_WORDS
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load


@contextmanager
def reduce_in_workspace(cta: Cta, tile: WorkTile, accumulator: Buffer, counters: Buffer) -> Iterator[None]:
    """Runs its body, with the complete sum in `accumulator`, in one CTA for each warp's part of the tile.

    Each warp writes its partial sums, and counts itself in `counters`, which start as zeros. The warp that comes last
    adds up all the parts by rank, so the result does not depend on which that is. No warp waits for another.
    """
    grid, count = tile.grid, int(accumulator.size.value)
    if grid.split_k == 1:
        yield
        return
    partials = Buffer("partials", accumulator.dtype, GLOBAL, counters.size * grid.split_k * count * WARP)
    m_tiles, n_tiles = ceil_divide(grid.m.extent, grid.tile_m), ceil_divide(grid.n.extent, grid.tile_n)
    number = (tile.batch * m_tiles + tile.cluster_row // grid.tile_m) * n_tiles + tile.column // grid.tile_n
    part = number * cta.consumer_warps + cta.warp

    def place(sender: Scalar, vector: Scalar) -> Scalar:
        first = ((part * grid.split_k + sender) * count + vector * VECTOR_WORDS) * WARP
        return load(partials, first + cta.lane * VECTOR_WORDS)

    for vector in cta.unrolled("vector", count // VECTOR_WORDS):
        cta.emit(Move(place(grid.rank_k, vector), load(accumulator, vector * VECTOR_WORDS), VECTOR_WORDS))
    earlier, both = cta.declare("earlier_arrivals", DataType.Int32), (counters, partials)
    cta.emit(Effect("count_arrival", (earlier, counters, part, partials, cta.lane), reads=both, writes=both))
    with cta.when(apply("eq", load(earlier, ZERO), constant(grid.split_k - 1, earlier.dtype))):
        for register in cta.unrolled("r", count):
            cta.assign(load(accumulator, register), constant(0, accumulator.dtype))
        for sender in cta.loop("sender", grid.split_k):
            for vector in cta.unrolled("vector", count // VECTOR_WORDS):
                sent = cta.declare("sent", accumulator.dtype, VECTOR_WORDS)
                cta.emit(Move(load(sent, ZERO), place(sender, vector), VECTOR_WORDS))
                for word in cta.unrolled("word", VECTOR_WORDS):
                    own = load(accumulator, vector * VECTOR_WORDS + word)
                    cta.assign(own, apply("add", own, load(sent, word)))
        yield
