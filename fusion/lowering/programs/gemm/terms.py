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
        is_short = k.extent.is_constant and not problem.slides  # A k-tile that slides has its elements at its end.
        return ceil_div(min(k.extent.value, problem.tile_k) if is_short else problem.tile_k, mma_k)

    terms = [Run(ceil_divide(x.k.extent, problem.tile_k), k_blocks(x.k)) for x in problem.other_terms]
    alike = itertools.groupby([*terms, Run(k_tiles, k_blocks(problem.k))], key=lambda run: run.k_blocks)
    return [Run(add(*(run.k_tiles for run in runs)), blocks) for blocks, runs in alike]


class OtherTerms:
    """The TMA loads of all terms but the last, into the stages that `operands` has for that one."""

    def __init__(self, cta: Cta, grid: TileGrid, problem: GemmProblem, config: GemmConfig, operands: Operands) -> None:
        self._cta, self._operands, self._terms = cta, operands, []
        for term in problem.other_terms:
            a_maps, b_maps = (filter(None, maps(config, term)) for maps in (problem.a_maps, problem.b_maps))
            a = [TileLoader(cta, each, grid.m, term.k, grid.sharing_a) for each in a_maps]
            b = [TileLoader(cta, each, grid.n, term.k, grid.sharing_b) for each in b_maps]
            self._terms.append((term.k, a, b))

    def tma_load(self, tile: WorkTile, pipeline: Pipeline, write: PipelineState) -> None:
        operands, grid = self._operands, tile.grid
        for k, a_loaders, b_loaders in self._terms:
            for k_tile in self._cta.loop("k_tile", ceil_divide(k.extent, grid.tile_k)):
                origin = {**tile.origin, k: k_tile * grid.tile_k}
                with pipeline.produce(write) as (stage, barrier):
                    for loader, a in zip(a_loaders, operands.a, strict=True):
                        loader.load(a[stage], origin, barrier)
                    for number, loader in enumerate(b_loaders):
                        loader.load(operands.b[stage].window(number * grid.tile_n, rows=grid.tile_n), origin, barrier)
