"""A sum of products, such as `x @ W + h @ B`, as one GEMM: the k-tiles of each term follow those of the one before.

The shortest terms go first. Their loads then overlap the previous tile's epilogue, and a term that is shorter than a
k-tile issues only the MMAs that it needs.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from fusion.ir.index import add, ceil_divide
from fusion.ir.scalar import Scalar
from fusion.lowering.programs.gemm.operands import Operands
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.pipeline import Pipeline, PipelineState
from fusion.lowering.tile.tile_loads import TileLoader
from fusion.lowering.tile.work_tiles import TileGrid, WorkTile
from fusion.scheduler.access import ceil_div
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.nest import Axis


class Run(NamedTuple):
    """Consecutive k-tiles that each take the same number of MMAs along K, and so share one loop of the consumers."""

    k_tiles: Scalar
    k_blocks: int


def runs_of(problem: GemmProblem, k_tiles: Scalar, mma_k: int) -> list[Run]:
    """All the k-tiles of an output tile, in order. The last term, which is usually the only one, has `k_tiles`."""

    def k_blocks(k: Axis) -> int:
        return ceil_div(min(k.extent.value, problem.tile_k) if k.extent.is_constant else problem.tile_k, mma_k)

    terms = [Run(ceil_divide(x.k.extent, problem.tile_k), k_blocks(x.k)) for x in problem.other_terms]
    alike = itertools.groupby([*terms, Run(k_tiles, k_blocks(problem.k))], key=lambda run: run.k_blocks)
    return [Run(add(*(run.k_tiles for run in runs)), blocks) for blocks, runs in alike]


class OtherTerms:
    """The TMA loads of all terms but the last, into the stages that `operands` has for that one."""

    def __init__(self, cta: Cta, grid: TileGrid, problem: GemmProblem, config: GemmConfig, operands: Operands) -> None:
        self._cta, self._operands, self._loaders = cta, operands, []
        for term in problem.other_terms:
            a_map, b_map = filter(None, problem.term_maps(term, config))
            a = TileLoader(cta, a_map, grid.m, term.k, grid.cluster_n, grid.rank_n)
            self._loaders.append((term.k, a, TileLoader(cta, b_map, grid.n, term.k, grid.cluster_m, grid.rank_m)))

    def tma_load(self, tile: WorkTile, pipeline: Pipeline, write: PipelineState) -> None:
        for k, a, b in self._loaders:
            for k_tile in self._cta.loop("k_tile", ceil_divide(k.extent, tile.grid.tile_k)):
                origin = {**tile.origin, k: k_tile * tile.grid.tile_k}
                with pipeline.produce(write) as (stage, barrier):
                    a.load(self._operands.a[0][stage], origin, barrier)
                    b.load(self._operands.b[stage].window(rows=tile.grid.tile_n), origin, barrier)
