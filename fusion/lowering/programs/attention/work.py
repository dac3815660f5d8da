"""Deals the tiles of queries, or of keys, out to CTAs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.index import product, unflatten
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.longest_first import LongestFirstScheduler
from fusion.lowering.tile.work_tiles import TileGrid, WorkTile
from fusion.scheduler.attention.config import AttentionConfig, split_axis
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.attention.inputs import score_inputs
from fusion.scheduler.schedule.nest import Axis


class Work:
    """The work tiles of one kernel. Each lies in one member of the batch, one head and one split.

    In its `TileGrid`, M is the axis that a CTA holds, K the one that it streams, and N the head dim. A causal mask
    makes late queries, and early keys, the longest.
    """

    def __init__(
        self, formulas: AttentionFormulas, config: AttentionConfig, *, holds_keys: bool, splits: int = 1
    ) -> None:
        f, order = formulas, config.order
        outer = [f.batch, f.key_head if holds_keys else f.head]
        # A bias that the batch shares stays in L2 while all its members run.
        if any(not x.variables & f.batch.index.variables for x in score_inputs(f).by_score):
            outer.reverse()
        self._formulas, self._axes = f, (*outer, split_axis(splits))
        matrices = Axis("matrix", product(axis.extent for axis in self._axes))
        sides = [(f.query, config.tile_queries), (f.key, config.tile_keys)]
        (held, tile_m), (streamed, tile_k) = sides[::-1] if holds_keys else sides
        grid = TileGrid(matrices, held, f.dim, streamed, tile_m, f.dim.extent.value, tile_k)
        grid = replace(grid, persistent_clusters=order.persistent_ctas, raster_swizzle=order.heads_per_section)
        self.scheduler = LongestFirstScheduler(grid, cost_rises=not holds_keys, is_paired=order.is_paired)

    def tiles(self, cta: Cta) -> Iterator[WorkTile]:
        f = self._formulas
        for tile in self.scheduler.tiles(cta):
            positions = unflatten(tile.batch, [axis.extent for axis in self._axes])
            outer = {axis: cta.let(axis.name, at, axis.extent) for axis, at in zip(self._axes, positions)}
            if f.key_head not in outer:
                outer[f.key_head] = cta.let("key_head", outer[f.head] // f.group, f.key_head.extent)
            yield replace(tile, outer=outer)

    def query_heads(self, cta: Cta, tile: WorkTile) -> Iterator[WorkTile]:
        """For a tile of keys, the loop over its split's share of the query heads that they serve."""
        f, split = self._formulas, self._axes[-1]
        each = f.group // split.extent
        first = (tile.origin[f.key_head] * split.extent + tile.origin[split]) * each
        for member in cta.loop("head_in_group", each):
            yield replace(tile, outer={**tile.outer, f.head: cta.let("query_head", first + member, f.head.extent)})
