"""The mainloops on `mma.sync`. Each says in which order a warp loads fragments, multiplies and copies later k-tiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusion.ir.index import less
from fusion.ir.scalar import TRUE, ZERO, Scalar, as_index
from fusion.lowering.programs.gemm.accumulators import Accumulators
from fusion.lowering.programs.gemm.dequantizing_mainloop import WeightFragments
from fusion.lowering.programs.gemm.multistage.k_tiles import KTiles
from fusion.lowering.programs.gemm.row_sums import add_row_sums
from fusion.lowering.programs.gemm.scales import Scales, promote
from fusion.lowering.programs.gemm.terms import runs_of
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import BFragment, Fragment, TiledMma
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.dequantization import CHUNK_K
from fusion.scheduler.gemm.multistage.candidates import has_registers, prefetches_fragments
from fusion.scheduler.gemm.problem import GemmProblem


class _KBlock(NamedTuple):
    """The fragments of one k-block: of each A, and of all Bs together."""

    a: Sequence[Fragment]
    b: BFragment


@dataclass(frozen=True)
class Mainloops:
    """`a` has the tiles of each A in all stages, and `b` the warpgroup's own rows of those of B."""

    cta: Cta
    mma: TiledMma
    problem: GemmProblem
    config: GemmConfig
    a: Sequence[SharedTile]
    b: SharedTile
    scales: Scales

    def run(self, k_tiles: KTiles, accumulators: Accumulators) -> None:
        if prefetches_fragments(self.problem, self.config):
            count = k_tiles.tile.k_tiles
            with self.cta.when(less(0, count) if count.variables else TRUE):  # Only a group can be empty.
                self._prefetching(k_tiles, accumulators)
            return
        k_tiles.fill()
        if self.problem.quantized:
            self._dequantizing(k_tiles, accumulators)
        elif self.config.promotion_n:
            self._promoting(k_tiles, accumulators)
        else:
            self._plain(k_tiles, accumulators)

    @property
    def _mma_k(self) -> int:
        return self.mma.atom.k(self.problem.dtype)

    def _plain(self, k_tiles: KTiles, accumulators: Accumulators) -> None:
        cta = self.cta
        for run in runs_of(self.problem, k_tiles.tile.k_tiles, self._mma_k):
            for _ in cta.loop("k_tile", run.k_tiles):
                stage = k_tiles.next_stage()
                for k_block in cta.unrolled("k_block", run.k_blocks):
                    fragments = self._declare_fragments(accumulators)
                    self._load(fragments, stage, k_block)
                    self._multiply(accumulators, fragments)
                add_row_sums(cta, self.problem, accumulators, self.a[0][stage])

    def _prefetching(self, k_tiles: KTiles, accumulators: Accumulators) -> None:
        """Loads each k-block's fragments before the MMAs of the k-block before it, also from one k-tile to the next.

        So the barrier comes before a k-tile's last MMAs, which hide the first `ldmatrix` after it. The copies of a
        later k-tile are spread over the other k-blocks, as a burst of them would hold up the `ldmatrix` behind it.
        With two stages that would leave them no time to land, so they all follow the barrier that frees their stage.
        """
        cta, pipeline, read, write = self.cta, k_tiles.pipeline, k_tiles.read, k_tiles.write
        last, spreads = self.problem.tile_k // self._mma_k - 1, pipeline.stages > 2
        ahead = pipeline.stages - spreads
        fragments = [self._declare_fragments(accumulators) for _ in range(2)]

        for early in cta.loop("early", ahead):
            with pipeline.produce(write) as stage:
                k_tiles.copy(early, stage)
        self._load(fragments[0], pipeline.wait(read, pending=ahead - 1), ZERO)
        for k_tile in cta.loop("k_tile", k_tiles.tile.k_tiles):
            stage, free = read.stage(), write.stage()
            for k_block in range(last):
                self._load(fragments[(k_block + 1) % 2], stage, as_index(k_block + 1))
                if spreads:
                    k_tiles.copy(k_tile + ahead, free, part=(k_block, last))
                self._multiply(accumulators, fragments[k_block % 2])
            if spreads:
                pipeline.commit(write)
            read.advance()
            self._load(fragments[0], pipeline.wait(read), ZERO)
            if not spreads:
                k_tiles.copy(k_tile + ahead, free)
                pipeline.commit(write)
            self._multiply(accumulators, fragments[last % 2])

    def _dequantizing(self, k_tiles: KTiles, accumulators: Accumulators) -> None:
        """Threads compute A's fragments from the codes of a quantised weight, half a k-tile at a time."""
        cta, tile = self.cta, k_tiles.tile
        weights = [WeightFragments(cta, self.mma, tile, each) for each in self.problem.quantized]
        for k_tile in cta.loop("k_tile", tile.k_tiles):
            for weight in weights:
                weight.advance_scales(k_tile)
            stage = k_tiles.next_stage()
            for column in range(0, self.problem.tile_k, CHUNK_K):
                for number, (weight, codes) in enumerate(zip(weights, self.a, strict=True)):
                    a = weight.dequantize(codes[stage], k_tile, column)
                    cta.mma(accumulators.of_a(number), a, self.b[stage].window(0, column, columns=CHUNK_K))
                if len(weights) > 1:  # ptxas would unpack the codes of the whole k-tile first, and spill.
                    cta.call("scheduling_fence")

    def _promoting(self, k_tiles: KTiles, accumulators: Accumulators) -> None:
        """For FP8: sums each block of K into a partial accumulator, and adds that to the real one, times its scales."""
        cta, tile, block_k = self.cta, k_tiles.tile, self.problem.tile_k // self.scales.blocks
        for k_tile in cta.loop("k_tile", tile.k_tiles):
            stage = k_tiles.next_stage()
            for block in cta.unrolled("scale_block", self.scales.blocks):
                scaling = self.scales.read(self.mma, tile.at(k_tile), stage, block)
                for number, a in enumerate(self.a):
                    a_block, b_block = (x[stage].window(0, block * block_k, columns=block_k) for x in (a, self.b))
                    for total, partial in self._slices(accumulators.of_a(number), a_block, b_block):
                        promote(cta, total, partial, as_index(number), scaling)
                if self.scales.blocks > 1:  # ptxas would load the scales and fragments of all blocks first, and spill.
                    cta.call("scheduling_fence")

    def _slices(self, accumulator: Fragment, a: SharedTile, b: SharedTile) -> Iterator[tuple[Fragment, Fragment]]:
        """Yields each slice of the accumulator with its partial sum. A slice has all MMA tiles, so B is loaded once."""
        cta, width, k = self.cta, self.config.promotion_n, self._mma_k
        a_blocks = [cta.a_fragment("a_block", accumulator, a.dtype) for _ in range(a.columns // k)]
        for k_block, fragment in enumerate(a_blocks):
            cta.load_operand(fragment, a.window(column=k_block * k, columns=k))
        for number in cta.unrolled("slice", accumulator.columns // width):
            total = accumulator.columns_from(number * width, width)
            partial = cta.fragment("partial", self.mma, width).moved_to(total.first)
            for k_block, fragment in enumerate(a_blocks):
                cta.mma(partial, fragment, b.window(number * width, k_block * k, rows=width, columns=k))
            yield total, partial
            if not has_registers(self.problem, self.config):  # ptxas would overlap the slices, and spill.
                cta.call("scheduling_fence")

    def _declare_fragments(self, accumulators: Accumulators) -> _KBlock:
        a = [self.cta.a_fragment("a_block", accumulators.results[0], each.dtype) for each in self.a]
        return _KBlock(a, self.cta.b_fragment("b_block", self.b.rows, self.b.dtype))

    def _load(self, fragments: _KBlock, stage: Scalar, k_block: Scalar) -> None:
        targets: list[Fragment | BFragment] = [*fragments.a, fragments.b]
        for fragment, tile in zip(targets, (*self.a, self.b), strict=True):
            self.cta.load_operand(fragment, tile[stage].window(column=k_block * self._mma_k, columns=self._mma_k))

    def _multiply(self, accumulators: Accumulators, fragments: _KBlock) -> None:
        for number, a in enumerate(fragments.a):
            self.cta.mma(accumulators.of_a(number), a, fragments.b)
