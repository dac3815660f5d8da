"""Chooses the parameters of a GEMM's tile scheduler that depend on its sizes."""

from __future__ import annotations

import math
from dataclasses import replace

from fusion.scheduler.access import ceil_div, next_power_of_two
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.cost import Estimate

GROUPS_PER_PARTITION = 128
"""With this many groups each, the partitions of a tile scheduler get about equal work."""
COLUMN_START_TILES = 1 / 8
"""The time, in tiles, for a CTA to start on new columns and read their broadcast vectors."""


def with_tile_order(estimate: Estimate) -> GemmConfig:
    """The estimate's configuration, with `even_shares`, `m_tiles_per_cta` and `partitions` filled in."""
    problem, config, groups = estimate.problem, estimate.config, estimate.problem.contraction.groups
    if groups and groups.stored_rows and problem.keeps_columns(config) and not problem.gathers:
        return replace(config, even_shares=True)
    return replace(config, m_tiles_per_cta=_m_tiles_per_cta(estimate), partitions=_partitions(estimate))


def _m_tiles_per_cta(estimate: Estimate) -> int:
    """With more tiles, a CTA starts on new columns less often, but more CTAs idle at the end of the kernel."""
    if not estimate.problem.keeps_columns(config := estimate.config):
        return 1
    most = next_power_of_two(ceil_div(estimate.sizes.m, config.tile_m))
    return min(1 << round(math.log2(max(estimate.waves * COLUMN_START_TILES, 1)) / 2), most)


def _partitions(estimate: Estimate) -> int:
    groups, clusters = estimate.problem.contraction.groups, estimate.config.persistent_clusters or 1
    most = estimate.sizes.batch // GROUPS_PER_PARTITION if groups and groups.stored_rows else 1
    return max(count for count in range(1, max(most, 1) + 1) if clusters % count == 0)
