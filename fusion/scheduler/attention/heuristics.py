"""Chooses tile sizes from the registers and shared memory that they need, and the order of tiles from their number.

Costs count visits: the time of one tile of scores.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fusion.ir.attention import SUMMARY_TILE
from fusion.ir.scalar import find
from fusion.scheduler.access import ceil_div, next_power_of_two
from fusion.scheduler.attention.config import (
    MMA_M,
    AttentionConfig,
    BackwardConfig,
    ForwardConfig,
    QueryGradientConfig,
    TileOrder,
    padded,
)
from fusion.scheduler.attention.footprint import fits, head_dims
from fusion.scheduler.attention.formulas import D_KEY, D_QUERY, D_VALUE, AttentionFormulas
from fusion.scheduler.attention.inputs import score_inputs
from fusion.scheduler.device import Device

L2_BYTES = 32 << 20
"""The bytes of streamed operands that stay in L2 beside everything else."""
TILE_OVERHEAD = 1
"""What it costs to start a CTA, fill its pipelines and drain them. Reading a summary costs as much again."""
JOIN_COST = 4
"""What a further kernel that joins partial results costs."""
MOST_SPLITS = 64
THREE_WARPGROUPS = 1.12
"""The speed of three warpgroups over that of two, with heads of up to 64."""
UNKNOWN_BALANCE = 1.1
"""The most loaded of the persistent CTAs over the mean, where a summary decides the cost of each tile."""
WIDEST_GRADIENTS = 256
"""The most columns of dK and dV together that one warpgroup has registers for."""
LONG_ROW = 4096
"""From this many keys on, the end of a tile hardly counts, and most visits change no row's maximum."""
INVARIANT_KEYS = 64
"""The keys in a tile decide a row's bits. This many fit beside any number of queries, whatever the lengths are."""
SHORT_ROW = 256
"""Up to this many visible keys, computing the scores twice costs less than zeroing and rounding a workspace for dQ."""

Config = TypeVar("Config", bound=AttentionConfig)


class Sizes(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int


@functools.lru_cache(maxsize=1024)
def best_config(f: AttentionFormulas, sizes: Sizes, device: Device) -> AttentionConfig:
    if f.gradients is None:
        return _forward(f, sizes, device)
    if f.store_of(D_KEY) or f.store_of(D_VALUE) or f.gradients.captured:
        return _backward(f, sizes, device)
    return _query_gradient(f, sizes, device)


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
        persistent = TileOrder(device.sm_count, is_paired=_is_uneven(f))
        order = _by_hardware(f, sizes.batch * sizes.heads, sizes) if config.order.persistent_ctas else persistent
        others.insert(0, replace(config, order=order))
    return (each for each in others if fits(f, each, device))


def _forward_neighbours(
    f: AttentionFormulas, config: ForwardConfig, sizes: Sizes, device: Device
) -> Iterator[ForwardConfig]:
    if f.batch_invariant:
        return
    if config.splits > 1 or sizes.queries <= MMA_M:
        most = min(ceil_div(sizes.keys, config.tile_keys), MOST_SPLITS)
        yield from (replace(config, splits=n) for n in (config.splits * 2, config.splits // 2) if 1 <= n <= most)
    if config.warpgroups > 1 and _may_have_three_warpgroups(f):
        shapes = _forward_tiles(f, 2 if config.warpgroups == 3 else 3, sizes)
        tiles = _first_that_fits(f, (replace(each, packs_heads=config.packs_heads) for each in shapes), device)
        yield replace(tiles, splits=config.splits, order=config.order)
    yield from (replace(config, tile_keys=n) for n in _key_tiles(f) if MMA_M <= n < config.tile_keys and n % 32 == 0)
    if config.warpgroups > 1:
        yield replace(config, skips_rescaling=not config.skips_rescaling)


def _backward_neighbours(f: AttentionFormulas, config: BackwardConfig) -> Iterator[BackwardConfig]:
    if _may_add_dq(f, config.tile_keys):
        yield replace(config, adds_dq=not config.adds_dq)
    if config.tile_queries > MMA_M:
        yield replace(config, tile_queries=MMA_M)
    if f.group.is_constant and not f.batch_invariant:
        splits = (config.head_splits * 2, config.head_splits // 2)
        yield from (replace(config, head_splits=n) for n in splits if n and f.group.value % n == 0)


def _forward(f: AttentionFormulas, sizes: Sizes, device: Device) -> ForwardConfig:
    by_head = f.head.index.variables - f.key_head.index.variables
    skips_by_head = any(by_head & x.variables for x in (*f.band, f.summary) if x is not None)
    packs = sizes.queries <= MMA_M and not skips_by_head
    heads = sizes.key_heads if packs else sizes.heads
    matrices, rows = sizes.batch * heads, sizes.queries * ceil_div(sizes.heads, heads)
    shapes = _forward_tiles(f, _warpgroups(f, matrices, rows, sizes, device), sizes)
    config = _first_that_fits(f, (replace(each, packs_heads=packs) for each in shapes), device)
    tiles, visits = ceil_div(rows, config.tile_queries), ceil_div(sizes.keys, config.tile_keys)
    splits = 1 if f.batch_invariant else _key_splits(matrices * tiles, visits, device.sm_count * config.ctas_per_sm)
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
        if _diagonals(f):
            return max(waves, 2) * per_tile * (sizes.keys / 2 + height * (warpgroups - 1))
        return math.ceil(waves) * per_tile

    return min(2, 3, key=time)


def _may_have_three_warpgroups(f: AttentionFormulas) -> bool:
    is_light = head_dims(f)[1] <= MMA_M and not score_inputs(f).score_bytes
    return is_light and f.summary is None and _diagonals(f) <= 1 and not f.batch_invariant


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


def _key_splits(tiles: int, visits: int, slots: int) -> int:
    """The number of CTAs for each tile that finishes soonest. More than one pays only if the tiles leave SMs idle."""

    def time(splits: int) -> float:
        waves = ceil_div(tiles * splits, slots)
        return waves * (ceil_div(visits, splits) + TILE_OVERHEAD) + (splits > 1) * (JOIN_COST + splits / 8)

    return min(range(1, MOST_SPLITS + 1), key=time) if 3 * tiles < 2 * slots or slots < tiles < 2 * slots else 1


def _backward(f: AttentionFormulas, sizes: Sizes, device: Device) -> BackwardConfig:
    keys = MMA_M if sum(map(padded, head_dims(f))) > WIDEST_GRADIENTS else 2 * MMA_M
    is_short = sizes.keys <= SHORT_ROW * (1 + (_diagonals(f) == 1))
    may_add = _may_add_dq(f, keys) and not is_short
    shapes = (
        BackwardConfig(tile_queries=queries, tile_keys=keys, stages=stages, adds_dq=adds, stages_results=staged)
        for stages in (2, 1)
        for adds in (may_add, False)
        for queries in ([2 * MMA_M, MMA_M] if sizes.queries > MMA_M and keys > MMA_M else [MMA_M])
        for staged in (True, False)
    )
    config = _first_that_fits(f, shapes, device)
    tiles, visits = ceil_div(sizes.keys, keys), ceil_div(sizes.queries, config.tile_queries)
    splits = _head_splits(f, sizes.batch * sizes.key_heads * tiles, visits, device)
    group = ceil_div(sizes.heads, sizes.key_heads * splits)
    order = _order(f, sizes.batch * sizes.key_heads * splits, tiles, visits * group, sizes, device)
    return replace(config, head_splits=splits, order=order)


def _may_add_dq(f: AttentionFormulas, tile_keys: int) -> bool:
    """Whether the kernel for dK and dV may add to dQ as well, which it does in no fixed order."""
    assert f.gradients is not None
    is_repeatable = f.gradients.deterministic or f.batch_invariant
    return f.store_of(D_QUERY) is not None and tile_keys > MMA_M and not is_repeatable


def _head_splits(f: AttentionFormulas, tiles: int, visits: int, device: Device) -> int:
    """The number of CTAs that share the query heads of a key head, where one CTA for all would leave SMs idle."""
    group = f.group.value if f.group.is_constant and not f.batch_invariant else 1

    def time(splits: int) -> float:
        longest = group // splits * visits + TILE_OVERHEAD * (1 + 2 * (splits > 1))
        waves = tiles * splits / device.sm_count
        return (max(waves / 2, 1) if _is_uneven(f) else math.ceil(waves)) * longest + (splits > 1) * JOIN_COST

    return min((splits for splits in range(1, group + 1) if group % splits == 0), key=time)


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
    """A tile must lie within one tile of the summary, and be whole pages and whole panels of a bias, or lie in one."""
    is_aligned = f.summary is not None or find("checked", [f.k, f.v]) or score_inputs(f).staged
    return [keys for keys in (128, 96, 80, 64, 32, 16) if not is_aligned or SUMMARY_TILE % keys == 0]


def _order(f: AttentionFormulas, matrices: int, tiles: int, visits: float, sizes: Sizes, device: Device) -> TileOrder:
    """Persistent CTAs hide each tile's overhead, but only balance their load if all work items cost the same."""
    by_hardware, sms, has_summary = _by_hardware(f, matrices, sizes), device.sm_count, f.summary is not None
    if find("load", f.band) or sizes.queries <= MMA_M:
        return by_hardware
    if not _is_uneven(f):
        return TileOrder(sms)
    paired = ceil_div(matrices * ceil_div(tiles, 2), sms) * visits * (UNKNOWN_BALANCE if has_summary else 1)
    each_alone = matrices * tiles * (visits / 2 + TILE_OVERHEAD * (1 + has_summary)) / sms + visits / 4
    return TileOrder(sms, is_paired=True) if paired < max(each_alone, visits) else by_hardware


def _by_hardware(f: AttentionFormulas, matrices: int, sizes: Sizes) -> TileOrder:
    """A CTA for each tile, in sections of heads whose streamed operands stay in L2 together."""
    streamed = 2 * max(sizes.keys, sizes.queries) * sum(head_dims(f))
    section = min(next_power_of_two(L2_BYTES // streamed + 1) // 2 or 1, next_power_of_two(matrices))
    return TileOrder(heads_per_section=section)


def _is_uneven(f: AttentionFormulas) -> bool:
    """True if tiles may differ much in cost."""
    return _diagonals(f) == 1 or f.summary is not None


def _diagonals(f: AttentionFormulas) -> int:
    """The diagonal edges of the band: one if it is causal, and two if it is a window."""
    return sum(bool(f.query.index.variables & x.variables and f.key.index.variables & x.variables) for x in f.band)
