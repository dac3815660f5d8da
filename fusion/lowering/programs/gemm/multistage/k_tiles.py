"""The k-tiles of one output tile, on their way through a multi-stage pipeline."""

from __future__ import annotations

import functools
from dataclasses import replace

from fusion.ir.index import add, ceil_divide, less, minimum
from fusion.ir.scalar import ZERO, Scalar
from fusion.ir.tensor import GroupedBy
from fusion.lowering.programs.gemm.operands import OperandTiles
from fusion.lowering.programs.gemm.scales import Scales
from fusion.lowering.tile.cp_async_loads import CpAsyncLoader
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.multistage import MultistagePipeline
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.contraction import span_along
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.tma import TmaView, window_start


class KTiles:
    """For a sum of products, the k-tiles of the other terms come first, and their numbers run on through all terms."""

    def __init__(
        self,
        cta: Cta,
        problem: GemmProblem,
        tile: WorkTile,
        pipeline: MultistagePipeline,
        operands: OperandTiles,
        scales: Scales,
    ) -> None:
        self._cta, self._problem, self._operands, self._scales = cta, problem, operands, scales
        self.tile, self.pipeline, self.read, self.write = tile, pipeline, pipeline.state(), pipeline.state()
        self._requested = cta.counter("requested")
        self._other_counts = [ceil_divide(term.k.extent, problem.tile_k) for term in problem.other_terms]
        sides = [*((x, problem.m) for x in problem.a), *((x, problem.n) for x in problem.b)]
        self._loaders = [self._loader(view, axis) for view, axis in sides]

    def fill(self) -> None:
        """Starts to load a k-tile into each stage but one."""
        for _ in self._cta.loop("early", self.pipeline.stages - 1):
            self._request()

    def next_stage(self) -> Scalar:
        """Waits for the next k-tile, and starts to load a later one where the last one was. It follows a `fill`."""
        stage = self.pipeline.wait(self.read)
        self.read.advance()
        self._request()
        return stage

    def copy(self, k_tile: Scalar, stage: Scalar, part: tuple[int, int] = (0, 1)) -> None:
        """Starts the copies of A and B for a k-tile of the last term. Past the last k-tile, they only write zeros.

        K-tiles must come in order, as a table of rows along K is read one k-tile ahead.
        """
        origin = self._origin(k_tile)
        for loader, target in zip(self._loaders, self._operands.in_stage(stage), strict=True):
            loader.load(target, origin, part=part)
            if loader.line_axis == self._problem.k and part[0] == part[1] - 1:
                loader.looked_up(target, self._origin(k_tile + 1))

    def _request(self) -> None:
        cta = self._cta
        number = cta.let("number", self._requested, add(self.tile.k_tiles, *self._other_counts) + self.pipeline.stages)
        with self.pipeline.produce(self.write) as stage:
            self._load_from_term(0, number, stage)
        cta.assign(self._requested, number + 1)

    def _load_from_term(self, term_number: int, k_tile: Scalar, stage: Scalar) -> None:
        """Loads the k-tile that is this far from the start of a term, if there is one."""
        cta, problem, tile = self._cta, self._problem, self.tile
        if term_number == len(problem.other_terms):
            with cta.when(less(k_tile, tile.k_tiles)):
                k_tile = cta.let("loaded", k_tile, tile.k_tiles)
                self.copy(k_tile, stage)
                self._scales.cp_async(tile.at(k_tile), stage)
            return
        term, count = problem.other_terms[term_number], self._other_counts[term_number]
        later_terms = functools.partial(self._load_from_term, term_number + 1, k_tile - count, stage)
        with cta.when(less(k_tile, count), otherwise=later_terms):
            origin = {**tile.origin, term.k: cta.let("loaded", k_tile, count) * problem.tile_k}
            axes = [problem.m] * len(term.a) + [problem.n] * len(term.b)
            for view, axis, target in zip((*term.a, *term.b), axes, self._operands.in_stage(stage), strict=True):
                CpAsyncLoader(cta, view, axis, term.k).load(target, origin)

    def _origin(self, k_tile: Scalar) -> dict[Axis, Scalar]:
        k, origin = self._problem.k, self._operands.position(self.tile.at(k_tile))
        codes = {x.view.inner: origin[k] // x.codes_per_element for x in self._problem.quantized}
        return origin | codes | {window_start(k): ZERO}

    def _loader(self, view: TmaView, axis: Axis) -> CpAsyncLoader:
        """The loader of an operand of the last term. A table along M or N is read once, for all the k-tiles."""
        problem, tile, groups = self._problem, self.tile, self._problem.contraction.groups
        target = self._operands.targets(ZERO)[view]
        is_codes = any(view is each.view for each in problem.quantized)
        if groups and groups.grouping.packed:
            view = self._packed(view)
        loader = CpAsyncLoader(self._cta, view, axis, view.inner if is_codes else problem.k)
        if problem.contraction.grouped_by is GroupedBy.K:
            start, end = span_along(problem.k)
            loader = loader.within(problem.k, start if problem.slides else ZERO, end)
        elif tile.grid.split_k > 1 and not is_codes:
            end = (tile.first_k_tile + tile.k_tiles) * problem.tile_k
            loader = loader.within(problem.k, ZERO, minimum(end, problem.k.extent))
        elif problem.contraction.grouped_by is GroupedBy.M and axis == problem.m == loader.line_axis:
            start, end = span_along(axis)
            loader = loader.within(axis, start if view.pages or view.gathered else ZERO, end)
        return loader.looked_up(target, self._origin(ZERO))

    def _packed(self, view: TmaView) -> TmaView:
        """The view of the tile's group, if memory holds each group's own row-major matrix in turn."""
        tile, (along_k, rows) = self.tile, view.dims
        first, length = tile.origin[tile.grid.k], tile.k_tiles * tile.grid.tile_k
        start = view.start + first * view.outer.extent - first
        return replace(view, start=start, dims=(along_k, replace(rows, stride=length)))
