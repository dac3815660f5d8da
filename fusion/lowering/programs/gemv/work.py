"""`GemvCta`: the builder of a GEMV kernel, which knows each thread's place in the problem."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fusion.ir.arithmetic import Rewriter
from fusion.ir.index import ceil_divide, less, minimum
from fusion.ir.scalar import ZERO, Scalar, find, find_outermost, variable
from fusion.lowering.tile.builder import Builder
from fusion.scheduler.device import WARP
from fusion.scheduler.gemv.problem import MMA, GemvConfig, GemvProblem
from fusion.scheduler.schedule.buffers import load


class KTile(NamedTuple):
    """The part of the weights that a warp takes in one step."""

    column: Scalar
    """The first of its `MMA.m` columns."""
    number: Scalar
    """Its place along K, in k-tiles. It may lie past the end, if the warps do not divide the k-tiles."""


class GemvCta(Builder):
    """The CTAs of a member of the batch take its tiles of columns in turn. A warp's k-tiles are numbered by steps."""

    def __init__(self, problem: GemvProblem, config: GemvConfig) -> None:
        super().__init__()
        self.problem, self.config = problem, config
        self.thread = variable("tx", config.threads)
        self.block = variable("bx", problem.contraction.batch.extent * config.ctas)
        self.lane, self.warp = self.thread % WARP, self.thread // WARP
        self.columns, self.k_steps = problem.formulas.columns.extent, problem.k_steps(config)
        self.turns = ceil_divide(ceil_divide(self.columns, config.tile_columns), config.ctas)
        """The most tiles that a CTA takes."""
        self._constants: dict[Scalar, Scalar] = {}

    def first_column(self, turn: Scalar) -> Scalar:
        return (turn * self.config.ctas + self.block % self.config.ctas) * self.config.tile_columns

    def has_tile(self, turn: Scalar) -> Scalar:
        return less(self.first_column(turn), self.columns)

    def k_tile(self, step: Scalar) -> KTile:
        k_warps = self.config.k_warps
        column = self.first_column(step // self.k_steps) + self.warp // k_warps * MMA.m
        return KTile(column, step % self.k_steps * k_warps + self.warp % k_warps)

    def column(self, step: Scalar, line: Scalar) -> Scalar:
        """One of the columns of a warp's k-tile. The weight's last column stands in for those past it."""
        return minimum(self.k_tile(step).column + line, self.columns - 1)

    def at(
        self, row: Scalar = ZERO, column: Scalar = ZERO, k: Scalar = ZERO, known: Mapping[Scalar, Scalar] | None = None
    ) -> Rewriter:
        """Evaluates formulas at a point of the CTA's member of the batch. `known` replaces some of their parts."""
        formulas, contraction = self.problem.formulas, self.problem.contraction
        batch = self.block // self.config.ctas
        point = {contraction.batch: batch, formulas.rows: row, formulas.columns: column, contraction.k: k}
        indices = {axis.index: position for axis, position in point.items() if axis.index.variables}
        return Rewriter({**indices, **self._constants, **(known or {})})

    def load_constants(self, formulas: Iterable[Scalar]) -> None:
        """Loads, once, what is the same for the whole CTA: the index of its expert, and any scale of a whole weight."""
        batch = self.problem.contraction.batch.index.variables

        def is_constant(x: Scalar) -> bool:
            return x.variables <= batch if x.op in ("checked", "bounded") else x.op == "load" and not x.variables

        for x in find_outermost(list(formulas), is_constant):
            if x.op == "load":
                self.assign(register := load(self.declare("scale", x.dtype), ZERO), x)
                self._constants[x] = register
            else:
                self._constants[x] = self.let("index", self.at()(x), x.args[1])


def is_steady(formulas: Iterable[Scalar]) -> bool:
    """True if the formulas may be evaluated while the previous kernel still runs."""
    return all(x.attr.steady for x in find("load", list(formulas)))
