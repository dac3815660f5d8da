"""The tiles of one of attention's matrices in shared memory. Each kind of program fills them in its own way."""

from __future__ import annotations

from collections.abc import Mapping

from fusion.ir.index import minimum
from fusion.ir.scalar import TRUE, Scalar
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.shared_tiles import SharedTile, TileShape, allocate_stages
from fusion.lowering.tile.work_tiles import evaluate_at
from fusion.scheduler.access import round_up
from fusion.scheduler.attention.config import MMA_K, padded, panel_of
from fusion.scheduler.attention.formulas import AttentionFormulas, Matrix
from fusion.scheduler.attention.operands import matrix_view
from fusion.scheduler.schedule.nest import Axis


class OperandTiles:
    """Tiles of `rows` queries or keys by the head dim.

    With `parts`, MMAs also take equal parts of the head dim. For `wgmma`, each must start at the edge of a panel.
    """

    def __init__(
        self, cta: Cta, formulas: AttentionFormulas, matrix: Matrix, rows: int, stages: int, *, parts: int = 1
    ) -> None:
        self._cta, self._matrix, dim = cta, matrix, matrix.dim.extent.value
        self.columns = round_up(dim, MMA_K)
        """The columns that MMAs need, of which those past the head dim are zeros."""
        self.part_columns = padded(dim) // parts if parts > 1 else self.columns
        panel = panel_of(padded(dim) // parts if cta.atoms.mma_ss.is_async else padded(dim))
        shape = TileShape(formulas.dtype, rows, padded(dim), panel=panel)
        (self.tiles,) = allocate_stages(f"{matrix.name}_tiles", stages, shape)
        view = matrix_view(matrix.element.attr, matrix.element.args[0], *matrix.axes)
        assert view is not None
        self._view, self._is_live = view, formulas.is_live if matrix.rows == formulas.key else TRUE

    def __getitem__(self, stage: Scalar) -> SharedTile:
        return self.tiles[stage].window(columns=self.columns)

    def part(self, stage: Scalar, number: Scalar) -> SharedTile:
        return self.tiles[stage].window(column=number * self.part_columns, columns=self.part_columns)

    def _is_live_at(self, origin: Mapping[Axis, Scalar], row: Scalar) -> Scalar:
        """False for a key that has weights of zero, but may hold NaN, as the unused part of a cache can."""
        keys = self._matrix.rows
        return evaluate_at(self._is_live, {**origin, keys: minimum(row, keys.extent - 1)})
