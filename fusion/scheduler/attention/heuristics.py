"""Chooses tile sizes from the registers and shared memory that they need, and the order of tiles from their number."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fusion.ir.attention import SUMMARY_TILE
from fusion.ir.scalar import find
from fusion.scheduler.access import ceil_div, next_power_of_two, round_up
from fusion.scheduler.attention.config import (
    MMA_K,
    MMA_M,
    AttentionConfig,
    BackwardConfig,
    ForwardConfig,
    QueryGradient,
    QueryGradientConfig,
    TileOrder,
    padded,
    panel_of,
)
from fusion.scheduler.attention.formulas import D_KEY, D_QUERY, D_VALUE, AttentionFormulas
from fusion.scheduler.attention.inputs import score_inputs
from fusion.scheduler.device import Device

TILE_REGISTERS = {1: 200, 2: 196, 3: 128}
"""For each number of consumer warpgroups, the registers that a thread can spare for tiles."""
BARRIER_BYTES = 256
L2_BYTES = 32 << 20
"""The bytes of streamed operands that stay in L2 beside everything else."""
TILE_OVERHEAD = 1
"""What it costs to start a CTA, fill its pipelines and drain them, in visits."""
JOIN_COST = 4
"""What a further kernel that joins partial results costs, in visits."""
MOST_SPLITS = 64
THREE_WARPGROUPS = 1.12
"""The speed of three warpgroups over that of two, with heads of up to 64."""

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


def _forward(f: AttentionFormulas, sizes: Sizes, device: Device) -> ForwardConfig:
    by_head = f.head.index.variables - f.key_head.index.variables
    skips_by_head = any(by_head & x.variables for x in (*f.band, *[f.summary] * (f.summary is not None)) if x)
    packs = sizes.queries <= MMA_M and not skips_by_head
    heads, rows = (sizes.key_heads, sizes.queries * ceil_div(sizes.heads, sizes.key_heads)) if packs else sizes[1:4:2]
    warpgroups = _warpgroups(f, sizes.batch * heads, rows, sizes, device)
    choices = (each for tiles in _forward_tiles(f, warpgroups) for each in _with_score_stages(f, tiles))
    config = next(x for x in choices if _forward_bytes(f, x) <= (device.shared_bytes + 1024) // x.ctas_per_sm - 1024)
    tiles, visits = ceil_div(rows, config.tile_queries), ceil_div(sizes.keys, config.tile_keys)
    splits = (
        1 if f.batch_invariant else _splits(sizes.batch * heads * tiles, visits, device.sm_count * config.ctas_per_sm)
    )
    order = _order(f, sizes.batch * heads * splits, tiles, visits / splits, sizes, device)
    return replace(config, packs_heads=packs, splits=splits, order=order)


def _warpgroups(f: AttentionFormulas, matrices: int, rows: int, sizes: Sizes, device: Device) -> int:
    """With small heads the softmax takes as long as the MMAs, and a third warpgroup hides more of it.

    Its taller tile wastes more at the end of the queries and along a diagonal, and may not fit a summary's tiles.
    """
    if rows <= 2 * MMA_M:
        return ceil_div(rows, MMA_M)
    if f.value_dim.extent.value > MMA_M or f.summary is not None or score_inputs(f).score_bytes or _diagonals(f) > 1:
        return 2

    def time(warpgroups: int) -> float:
        height = warpgroups * MMA_M
        tiles = matrices * ceil_div(rows, height) / device.sm_count
        per_tile = height / (THREE_WARPGROUPS if warpgroups == 3 else 1)
        if _diagonals(f):
            return max(tiles, 2) * per_tile * (sizes.keys / 2 + height * (warpgroups - 1))
        return math.ceil(tiles) * per_tile

    return 2 if f.batch_invariant else min(2, 3, key=time)


def _forward_tiles(f: AttentionFormulas, warpgroups: int) -> Iterator[ForwardConfig]:
    """The tiles that fit the registers, best first."""
    value_dim, extra = round_up(f.value_dim.extent.value, MMA_K), score_inputs(f).score_bytes
    if warpgroups == 1 and value_dim <= 128 and not extra:
        # Few queries are bound by memory. Two CTAs on an SM hide each other's start and end.
        yield from (ForwardConfig(tile_queries=MMA_M, tile_keys=64, stages=n, ctas_per_sm=2) for n in (4, 3, 2))
    for keys in _key_tiles(f):
        if value_dim // 2 + keys * (4 + 2 + extra) // 8 <= TILE_REGISTERS[warpgroups] + 4 * (keys == 32):
            for stages_results in (True, False):
                shape = {"tile_queries": warpgroups * MMA_M, "tile_keys": keys, "stages_results": stages_results}
                yield ForwardConfig(**shape, pingpong=warpgroups > 1 and value_dim <= 128)  # type: ignore[arg-type]


def _with_score_stages(f: AttentionFormulas, config: Config) -> list[Config]:
    """The configuration with room for two tiles of a bias or a mask, for one, and for none."""
    staged = score_inputs(f).staged
    return [
        replace(config, score_stages=stages) for stages in ((2, 1, 0) if staged and config.tile_keys >= 32 else (0,))
    ]


def _score_bytes(f: AttentionFormulas, config: AttentionConfig) -> int:
    staged = score_inputs(f).staged
    return config.score_stages * config.tile_queries * config.tile_keys * staged.dtype.itemsize if staged else 0


def _key_tiles(f: AttentionFormulas) -> list[int]:
    """A tile must lie within one tile of the summary, and be whole pages and whole panels of a bias, or lie within one."""
    is_aligned = f.summary is not None or find("checked", [f.k, f.v]) or score_inputs(f).staged
    return [keys for keys in (128, 96, 80, 64, 32, 16) if not is_aligned or SUMMARY_TILE % keys == 0]


def _forward_bytes(f: AttentionFormulas, config: ForwardConfig) -> int:
    dim, value_dim = padded(f.dim.extent.value), padded(f.value_dim.extent.value)
    stage = config.tile_keys * (2 * (dim + value_dim) + score_inputs(f).column_bytes)
    staging = config.stages_results * config.tile_queries * 2 * panel_of(round_up(f.value_dim.extent.value, MMA_K))
    return config.tile_queries * 2 * dim + config.stages * stage + _score_bytes(f, config) + staging + BARRIER_BYTES


def _splits(tiles: int, visits: int, slots: int) -> int:
    """The number of CTAs for each tile that finishes soonest. More than one pays only if the tiles leave SMs idle."""

    def time(splits: int) -> float:
        waves = ceil_div(tiles * splits, slots)
        return waves * (ceil_div(visits, splits) + TILE_OVERHEAD) + (splits > 1) * (JOIN_COST + splits / 8)

    return min(range(1, MOST_SPLITS + 1), key=time) if tiles < 2 * slots else 1


def _backward(f: AttentionFormulas, sizes: Sizes, device: Device) -> BackwardConfig:
    assert f.gradients is not None
    columns, inputs = padded(f.dim.extent.value) + padded(f.value_dim.extent.value), score_inputs(f, is_transposed=True)
    is_wide = columns <= 128 and not inputs.score_bytes and sizes.queries > MMA_M
    config = BackwardConfig(tile_queries=MMA_M * (1 + is_wide), tile_keys=MMA_M * (1 + (columns <= 256)))
    adds = [QueryGradient.BULK, QueryGradient.ATOMIC]
    if f.gradients.deterministic or not f.store_of(D_QUERY):
        adds = [QueryGradient.NONE]
    choices = (
        replace(with_scores, stages=stages, query_gradient=each, stages_results=stages_results)
        for stages in (2, 1)
        for each in adds
        for with_scores in _with_score_stages(f, config)
        for stages_results in (True, False)
    )
    config = next(each for each in choices if _backward_bytes(f, each) <= device.shared_bytes)
    tiles, visits = ceil_div(sizes.keys, config.tile_keys), ceil_div(sizes.queries, config.tile_queries)
    splits = _head_splits(f, sizes.batch * sizes.key_heads * tiles, visits, device)
    group = ceil_div(sizes.heads, sizes.key_heads * splits)
    order = _order(f, sizes.batch * sizes.key_heads * splits, tiles, visits * group, sizes, device)
    return replace(config, head_splits=splits, order=order)


def _backward_bytes(f: AttentionFormulas, config: BackwardConfig) -> int:
    dim, value_dim, parts = padded(f.dim.extent.value), padded(f.value_dim.extent.value), 1 + config.shares_keys
    stage = config.tile_queries * (2 * (dim + value_dim) + score_inputs(f, is_transposed=True).column_bytes)
    score_tiles = 2 if config.shares_keys else config.query_gradient is not QueryGradient.NONE
    scores = score_tiles * 2 * 2 * config.tile_keys * config.tile_queries
    adds = (config.query_gradient is QueryGradient.BULK) * config.tile_queries * dim * 4
    panels = (
        panel_of(padded(x) // 2 if parts > 1 else round_up(x, MMA_K))
        for x in (f.dim.extent.value, f.value_dim.extent.value)
    )
    staging = config.stages_results * 2 * MMA_M * 2 * sum(panels)
    held = config.held_stages * config.tile_keys * 2 * (dim + value_dim)
    return held + config.stages * stage + scores + _score_bytes(f, config) + adds + staging + BARRIER_BYTES


def _head_splits(f: AttentionFormulas, tiles: int, visits: int, device: Device) -> int:
    """The number of CTAs that share the query heads of a key head, where one CTA for all would leave SMs idle."""
    group = f.group.value if f.group.is_constant and not f.batch_invariant else 1

    def time(splits: int) -> float:
        longest, waves = (
            group // splits * visits + TILE_OVERHEAD * (1 + 2 * (splits > 1)),
            tiles * splits / device.sm_count,
        )
        in_waves = max(waves / 2, 1) if _is_uneven(f) else ceil_div(tiles * splits, device.sm_count)
        return in_waves * longest + (splits > 1) * JOIN_COST

    return min((splits for splits in range(1, group + 1) if group % splits == 0), key=time)


def _query_gradient(f: AttentionFormulas, sizes: Sizes, device: Device) -> QueryGradientConfig:
    dim, inputs = round_up(f.dim.extent.value, MMA_K), score_inputs(f)
    row_bytes = 2 * (padded(f.dim.extent.value) + padded(f.value_dim.extent.value))
    queries = MMA_M * min(ceil_div(sizes.queries, MMA_M), 2)

    def fits(keys: int) -> bool:
        shared = (
            queries * (row_bytes + 2 * panel_of(dim)) + 2 * keys * (row_bytes + inputs.column_bytes) + BARRIER_BYTES
        )
        return dim // 2 + keys * (8 + inputs.score_bytes) // 8 <= TILE_REGISTERS[2] and shared <= device.shared_bytes

    keys = next(filter(fits, _key_tiles(f)))
    order = _order(f, sizes.batch * sizes.heads, ceil_div(sizes.queries, queries), sizes.keys / keys, sizes, device)
    return QueryGradientConfig(tile_queries=queries, tile_keys=keys, order=order)


def _order(f: AttentionFormulas, matrices: int, tiles: int, visits: float, sizes: Sizes, device: Device) -> TileOrder:
    """Persistent CTAs hide each tile's overhead, but only balance their load if all work items cost the same."""
    streamed = 2 * max(sizes.keys, sizes.queries) * (f.dim.extent.value + f.value_dim.extent.value)
    section = min(next_power_of_two(L2_BYTES // streamed + 1) // 2 or 1, next_power_of_two(matrices))
    by_hardware, sms = TileOrder(heads_per_section=section), device.sm_count
    if f.summary is not None or find("load", f.band) or sizes.queries <= MMA_M:
        return by_hardware
    if not _is_uneven(f):
        return TileOrder(sms)
    paired = ceil_div(matrices * ceil_div(tiles, 2), sms) * visits
    # A CTA that holds keys must wait for its next ones anyway, so it has less to hide.
    each_alone = max(matrices * tiles * (visits / 2 + TILE_OVERHEAD / (1 + bool(f.gradients))) / sms, visits)
    return TileOrder(sms, is_paired=True) if paired < each_alone else by_hardware


def _is_uneven(f: AttentionFormulas) -> bool:
    """True if tiles may differ much in cost."""
    return _diagonals(f) == 1 or f.summary is not None


def _diagonals(f: AttentionFormulas) -> int:
    """The diagonal edges of the band: one if it is causal, and two if it is a window."""
    return sum(bool(f.query.index.variables & x.variables and f.key.index.variables & x.variables) for x in f.band)
