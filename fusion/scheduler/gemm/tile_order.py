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
CACHED_OPERAND_BYTES = 16 << 20
"""An operand of up to this size stays in L2, in whatever order the CTAs read it."""


def with_tile_order(estimate: Estimate) -> GemmConfig:
    """The estimate's configuration, with `even_shares`, `m_tiles_per_cta` and `partitions` filled in."""
    if _suits_even_shares(estimate):
        return replace(estimate.config, even_shares=True)
    return replace(estimate.config, m_tiles_per_cta=_m_tiles_per_cta(estimate), partitions=_partitions(estimate))


def _suits_even_shares(estimate: Estimate) -> bool:
    """CTAs with even shares are far apart along M, so those that read the same rows of A do so at different times."""
    problem, sizes, groups = estimate.problem, estimate.sizes, estimate.problem.contraction.groups
    if not (groups and groups.stored_rows and problem.keeps_columns(estimate.config)) or problem.gathers:
        return False
    if problem.is_paged:  # Its size only bounds the rows that each group really has.
        return True
    differs_by_group = groups.share_rows or any(dim.axis is problem.contraction.batch for dim in problem.a[0].dims)
    rows = sizes.m * (sizes.batch if differs_by_group else 1)
    return rows * sizes.k * problem.dtype.itemsize <= CACHED_OPERAND_BYTES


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
