"""Chooses the tiles of warp-specialised kernels by what fits, and the order of tiles from their number.

Costs count visits: the time of one tile of scores.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from fusion.ir.attention import SUMMARY_TILE
from fusion.ir.scalar import find
from fusion.scheduler.access import ceil_div
from fusion.scheduler.attention.config import (
    MMA_M,
    AttentionConfig,
    BackwardConfig,
    ForwardConfig,
    QueryGradientConfig,
    TileOrder,
    padded,
)
from fusion.scheduler.attention.division import (
    INVARIANT_KEYS,
    LONG_ROW,
    TILE_OVERHEAD,
    Sizes,
    diagonals,
    has_short_rows,
    head_splits,
    holds_keys,
    is_uneven,
    key_splits,
    may_add_dq,
    needs_aligned_keys,
    order_by_hardware,
    other_head_splits,
    other_key_splits,
    query_rows,
)
from fusion.scheduler.attention.footprint import WIDEST_GRADIENTS, fits, head_dims
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.attention.inputs import score_inputs
from fusion.scheduler.device import Device

THREE_WARPGROUPS = 1.12
"""The speed of three warpgroups over that of two, with heads of up to 64."""
UNKNOWN_BALANCE = 1.1
"""The most loaded of the persistent CTAs over the mean, where a summary decides the cost of each tile."""

Config = TypeVar("Config", bound=AttentionConfig)


@functools.lru_cache(maxsize=1024)
def best_config(f: AttentionFormulas, sizes: Sizes, device: Device) -> AttentionConfig:
    if f.gradients is None:
        return _forward(f, sizes, device)
    return _backward(f, sizes, device) if holds_keys(f) else _query_gradient(f, sizes, device)


def neighbours(
    f: AttentionFormulas, config: AttentionConfig, sizes: Sizes, device: Device
) -> Iterator[AttentionConfig]:
    """The configurations that fit, and differ from `config` in one choice that the estimates may well get wrong."""
    others: list[AttentionConfig] = []
    if isinstance(config, ForwardConfig):
        others += _forward_neighbours(f, config, sizes, device)
    elif isinstance(config, BackwardConfig):
        others += _backward_neighbours(f, config)
    if not find("load", f.band) and sizes.queries > MMA_M:
        persistent = TileOrder(device.sm_count, is_paired=is_uneven(f))
        order = order_by_hardware(f, sizes.batch * sizes.heads, sizes) if config.order.persistent_ctas else persistent
        others.insert(0, replace(config, order=order))
    return (each for each in others if fits(f, each, device))


def _forward_neighbours(
    f: AttentionFormulas, config: ForwardConfig, sizes: Sizes, device: Device
) -> Iterator[ForwardConfig]:
    if f.batch_invariant:
        return
    yield from other_key_splits(config, sizes)
    if config.warpgroups > 1 and _may_have_three_warpgroups(f):
        shapes = _forward_tiles(f, 2 if config.warpgroups == 3 else 3, sizes)
        tiles = _first_that_fits(f, (replace(each, packs_heads=config.packs_heads) for each in shapes), device)
        yield replace(tiles, splits=config.splits, order=config.order)
    yield from (replace(config, tile_keys=n) for n in _key_tiles(f) if MMA_M <= n < config.tile_keys and n % 32 == 0)
    if config.warpgroups > 1:
        yield replace(config, skips_rescaling=not config.skips_rescaling)


def _backward_neighbours(f: AttentionFormulas, config: BackwardConfig) -> Iterator[BackwardConfig]:
    if may_add_dq(f) and not config.shares_keys:
        yield replace(config, adds_dq=not config.adds_dq)
    if config.tile_queries > MMA_M:
        yield replace(config, tile_queries=MMA_M)
    yield from other_head_splits(f, config)


def _forward(f: AttentionFormulas, sizes: Sizes, device: Device) -> ForwardConfig:
    packs, matrices, rows = query_rows(f, sizes)
    shapes = _forward_tiles(f, _warpgroups(f, matrices, rows, sizes, device), sizes)
    config = _first_that_fits(f, (replace(each, packs_heads=packs) for each in shapes), device)
    tiles, visits = ceil_div(rows, config.tile_queries), ceil_div(sizes.keys, config.tile_keys)
    splits = 1 if f.batch_invariant else key_splits(matrices * tiles, visits, device.sm_count * config.ctas_per_sm)
    return replace(config, splits=splits, order=_order(f, matrices * splits, tiles, visits / splits, sizes, device))


def _warpgroups(f: AttentionFormulas, matrices: int, rows: int, sizes: Sizes, device: Device) -> int:
    """With small heads the softmax takes as long as the MMAs, and a third warpgroup hides more of it.

    Its taller tile wastes more at the end of the queries and along a diagonal, and would straddle a summary's tiles.
    """
    if rows <= 2 * MMA_M:
        return ceil_div(rows, MMA_M)
    if not _may_have_three_warpgroups(f):
        return 2

    def time(warpgroups: int) -> float:
        height = warpgroups * MMA_M
        waves = matrices * ceil_div(rows, height) / device.sm_count
        per_tile = height / (THREE_WARPGROUPS if warpgroups == 3 else 1)
        if diagonals(f):
            return max(waves, 2) * per_tile * (sizes.keys / 2 + height * (warpgroups - 1))
        return math.ceil(waves) * per_tile

    return min(2, 3, key=time)


def _may_have_three_warpgroups(f: AttentionFormulas) -> bool:
    is_light = head_dims(f)[1] <= MMA_M and not score_inputs(f).score_bytes
    return is_light and f.summary is None and diagonals(f) <= 1 and not f.batch_invariant


def _forward_tiles(f: AttentionFormulas, warpgroups: int, sizes: Sizes) -> Iterator[ForwardConfig]:
    """The tiles to try, best first."""
    queries, is_long = warpgroups * MMA_M, sizes.keys >= LONG_ROW
    if f.batch_invariant:
        config = ForwardConfig(tile_queries=queries, tile_keys=INVARIANT_KEYS, stages_results=False)
        if warpgroups == 1:
            yield from (replace(config, stages=stages, ctas_per_sm=2) for stages in (3, 2))
        yield from (replace(config, stages_results=True), config)
    if warpgroups == 1:  # Few queries are bound by memory, and two CTAs on an SM hide each other's start and end.
        for keys, stages in ((128, 3), (128, 2), (64, 3), (64, 2)):
            yield ForwardConfig(
                tile_queries=queries, tile_keys=keys, stages=stages, ctas_per_sm=2, stages_results=False
            )
    for keys in _key_tiles(f):
        config = ForwardConfig(tile_queries=queries, tile_keys=keys, skips_rescaling=is_long and head_dims(f)[1] > 128)
        yield config
        if is_long or keys <= MMA_M:
            yield replace(config, stages_results=False)


def _backward(f: AttentionFormulas, sizes: Sizes, device: Device) -> BackwardConfig:
    parts = 2 if sum(map(padded, head_dims(f))) > WIDEST_GRADIENTS else 1
    keys, may_add = 2 * MMA_M // parts, may_add_dq(f) and parts == 1 and not has_short_rows(f, sizes)
    shapes = (
        BackwardConfig(
            tile_queries=queries, tile_keys=keys, stages=stages, adds_dq=adds, stages_results=staged, parts=parts
        )
        for stages in (2, 1)
        for adds in (may_add, False)
        for queries in ([2 * MMA_M, MMA_M] if sizes.queries > MMA_M and keys > MMA_M else [MMA_M])
        for staged in (True, False)
    )
    config = _first_that_fits(f, shapes, device)
    tiles, visits = ceil_div(sizes.keys, keys), ceil_div(sizes.queries, config.tile_queries)
    splits = head_splits(f, sizes.batch * sizes.key_heads * tiles, visits, device.sm_count)
    group = ceil_div(sizes.heads, sizes.key_heads * splits)
    order = _order(f, sizes.batch * sizes.key_heads * splits, tiles, visits * group, sizes, device)
    return replace(config, head_splits=splits, order=order)


def _query_gradient(f: AttentionFormulas, sizes: Sizes, device: Device) -> QueryGradientConfig:
    queries = MMA_M * min(ceil_div(sizes.queries, MMA_M), 2)
    config = _first_that_fits(
        f, (QueryGradientConfig(tile_queries=queries, tile_keys=n) for n in _key_tiles(f)), device
    )
    tiles, visits = ceil_div(sizes.queries, queries), sizes.keys / config.tile_keys
    return replace(config, order=_order(f, sizes.batch * sizes.heads, tiles, visits, sizes, device))


def _first_that_fits(f: AttentionFormulas, configs: Iterable[Config], device: Device) -> Config:
    """Among those that differ only in how results leave, room for tiles of a bias or a mask comes first."""
    has_staged = score_inputs(f).staged is not None

    def choices() -> Iterator[Config]:
        for shape, alike in itertools.groupby(configs, lambda x: replace(x, stages_results=False)):
            stages = (2, 1, 0) if has_staged and shape.can_stage_scores else (0,)
            yield from (replace(x, score_stages=n) for n, x in itertools.product(stages, alike))

    return next(each for each in choices() if fits(f, each, device))


def _key_tiles(f: AttentionFormulas) -> list[int]:
    return [keys for keys in (128, 96, 80, 64, 32, 16) if not needs_aligned_keys(f) or SUMMARY_TILE % keys == 0]


def _order(f: AttentionFormulas, matrices: int, tiles: int, visits: float, sizes: Sizes, device: Device) -> TileOrder:
    """Persistent CTAs hide each tile's overhead, but only balance their load if all work items cost the same."""
    by_hardware, sms, has_summary = order_by_hardware(f, matrices, sizes), device.sm_count, f.summary is not None
    if find("load", f.band) or sizes.queries <= MMA_M:
        return by_hardware
    if not is_uneven(f):
        return TileOrder(sms)
    paired = ceil_div(matrices * ceil_div(tiles, 2), sms) * visits * (UNKNOWN_BALANCE if has_summary else 1)
    each_alone = matrices * tiles * (visits / 2 + TILE_OVERHEAD * (1 + has_summary)) / sms + visits / 4
    return TileOrder(sms, is_paired=True) if paired < max(each_alone, visits) else by_hardware
