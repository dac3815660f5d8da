"""The data that the scores' formulas read from shared memory. Each kind of program puts it there in its own way."""

from __future__ import annotations

from collections.abc import Mapping

from fusion.ir.scalar import Scalar, as_index
from fusion.lowering.programs.attention.visits import Visit
from fusion.lowering.tile.fragments import Fragment
from fusion.scheduler.attention.config import AttentionConfig, BackwardConfig
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.attention.inputs import score_inputs
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load


class ScoreData:
    """It has room for the values by column of `stages` visits."""

    def __init__(self, formulas: AttentionFormulas, config: AttentionConfig, stages: int) -> None:
        is_transposed = isinstance(config, BackwardConfig)
        self.inputs = score_inputs(formulas, is_transposed=is_transposed)
        self._width = config.tile_queries if is_transposed else config.tile_keys
        self._columns = {
            x: Buffer(f"column_values{number}", x.dtype, SHARED, as_index(stages * self._width))
            for number, x in enumerate(self.inputs.by_column)
        }

    def column_value(self, x: Scalar, stage: Scalar, column: Scalar) -> Scalar:
        return load(self._columns[x], stage * self._width + column)

    def receive(self, visit: Visit, fragments: Mapping[Scalar, Fragment], first_column: Scalar) -> Scalar | None:
        """Of the loads with an element for each score, returns any that is staged.

        Its fragment is filled either now, before the wait for the scores, or else by `read`.
        """
        return None

    def read(self, fragments: Mapping[Scalar, Fragment], stage: Scalar, first_column: Scalar, is_partial: bool) -> None:
        """Comes just before the scores' formulas, in the branch for partial tiles and in that for full ones."""
