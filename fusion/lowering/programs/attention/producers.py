"""The producer warp that puts into each stage what TMA cannot: the columns' values, and which tile the stage holds."""

from __future__ import annotations

from fusion.lowering.programs.attention.scores import ColumnValues
from fusion.lowering.programs.attention.visits import Visits
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.pipeline import Pipeline, PipelineState


def produce_values(cta: Cta, pipeline: Pipeline, write: PipelineState, columns: ColumnValues, visits: Visits) -> None:
    """Each tile's values are loaded before its stage is free, which hides their latency."""
    for visit in visits:
        store = columns.compute(cta, visit.tile)
        with pipeline.produce_by_warp(write) as (stage, full):
            store(stage)
            visits.announce(visit, stage)
            full.arrive()
