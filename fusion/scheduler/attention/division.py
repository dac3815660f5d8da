"""How attention's work is divided among CTAs and kernels, on any generation of GPU.

Costs count visits: the time of one tile of scores. A slot is the room for one CTA on an SM.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fusion.ir.scalar import find
from fusion.scheduler.access import ceil_div, next_power_of_two
from fusion.scheduler.attention.config import MMA_M, BackwardConfig, ForwardConfig, TileOrder
from fusion.scheduler.attention.footprint import head_dims
from fusion.scheduler.attention.formulas import D_KEY, D_QUERY, D_VALUE, AttentionFormulas
from fusion.scheduler.attention.inputs import score_inputs

L2_BYTES = 32 << 20
"""The bytes of streamed operands that stay in L2 beside everything else."""
TILE_OVERHEAD = 1
"""What it costs to start a CTA, fill its pipelines and drain them. Reading a summary costs as much again."""
JOIN_COST = 4
"""What a further kernel that joins partial results costs."""
MOST_SPLITS = 64
LONG_ROW = 4096
"""From this many keys on, the end of a tile hardly counts, and most visits change no row's maximum."""
INVARIANT_KEYS = 64
"""The keys in a tile decide a row's bits. This many fit beside any number of queries, whatever the lengths are."""
SHORT_ROW = 256
"""Up to this many visible keys, computing the scores twice costs less than zeroing and rounding a workspace for dQ."""


class Sizes(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int


class QueryRows(NamedTuple):
    """The forward pass's queries, as `matrices` of `rows` that share no tile."""

    packs_heads: bool
    matrices: int
    rows: int


def query_rows(f: AttentionFormulas, sizes: Sizes) -> QueryRows:
    """Few queries are packed with those of the other heads that share their keys, if all visit the same tiles."""
    by_head = f.head.index.variables - f.key_head.index.variables
    skips_by_head = any(by_head & x.variables for x in (*f.band, f.summary) if x is not None)
    packs = sizes.queries <= MMA_M and not skips_by_head
    heads = sizes.key_heads if packs else sizes.heads
    return QueryRows(packs, sizes.batch * heads, sizes.queries * ceil_div(sizes.heads, heads))


def holds_keys(f: AttentionFormulas) -> bool:
    """True if these formulas need the kernel that holds keys, as they have gradients other than the queries'."""
    return f.gradients is not None and bool(f.store_of(D_KEY) or f.store_of(D_VALUE) or f.gradients.captured)


def may_add_dq(f: AttentionFormulas) -> bool:
    """Whether the kernel for dK and dV may add to dQ as well, which it does in no fixed order."""
    assert f.gradients is not None
    return f.store_of(D_QUERY) is not None and not (f.gradients.deterministic or f.batch_invariant)


def has_short_rows(f: AttentionFormulas, sizes: Sizes) -> bool:
    return sizes.keys <= SHORT_ROW * (1 + (diagonals(f) == 1))


def key_splits(tiles: int, visits: int, slots: int) -> int:
    """The number of CTAs for each tile that finishes soonest. More than one pays only if the tiles leave SMs idle."""

    def time(splits: int) -> float:
        waves = ceil_div(tiles * splits, slots)
        return waves * (ceil_div(visits, splits) + TILE_OVERHEAD) + (splits > 1) * (JOIN_COST + splits / 8)

    return min(range(1, MOST_SPLITS + 1), key=time) if 3 * tiles < 2 * slots or slots < tiles < 2 * slots else 1


def other_key_splits(config: ForwardConfig, sizes: Sizes) -> Iterator[ForwardConfig]:
    if config.splits > 1 or sizes.queries <= MMA_M:
        most = min(ceil_div(sizes.keys, config.tile_keys), MOST_SPLITS)
        yield from (replace(config, splits=n) for n in (config.splits * 2, config.splits // 2) if 1 <= n <= most)


def head_splits(f: AttentionFormulas, tiles: int, visits: int, slots: int) -> int:
    """The number of CTAs that share the query heads of a key head, where one CTA for all would leave SMs idle."""
    group = f.group.value if f.group.is_constant and not f.batch_invariant else 1

    def time(splits: int) -> float:
        longest = group // splits * visits + TILE_OVERHEAD * (1 + 2 * (splits > 1))
        waves = tiles * splits / slots
        return (max(waves / 2, 1) if is_uneven(f) else math.ceil(waves)) * longest + (splits > 1) * JOIN_COST

    return min((splits for splits in range(1, group + 1) if group % splits == 0), key=time)


def other_head_splits(f: AttentionFormulas, config: BackwardConfig) -> Iterator[BackwardConfig]:
    if f.group.is_constant and not f.batch_invariant:
        splits = (config.head_splits * 2, config.head_splits // 2)
        yield from (replace(config, head_splits=n) for n in splits if n and f.group.value % n == 0)


def needs_aligned_keys(f: AttentionFormulas) -> bool:
    """A tile must lie within one tile of the summary, and be whole pages and whole panels of a bias, or lie in one."""
    return f.summary is not None or bool(find("checked", [f.k, f.v])) or score_inputs(f).staged is not None


def order_by_hardware(f: AttentionFormulas, matrices: int, sizes: Sizes) -> TileOrder:
    """A CTA for each tile, in sections of heads whose streamed operands stay in L2 together."""
    streamed = 2 * max(sizes.keys, sizes.queries) * sum(head_dims(f))
    section = min(next_power_of_two(L2_BYTES // streamed + 1) // 2 or 1, next_power_of_two(matrices))
    return TileOrder(heads_per_section=section)


def is_uneven(f: AttentionFormulas) -> bool:
    """True if tiles may differ much in cost."""
    return diagonals(f) == 1 or f.summary is not None


def diagonals(f: AttentionFormulas) -> int:
    """The diagonal edges of the band: one if it is causal, and two if it is a window."""
    return sum(bool(f.query.index.variables & x.variables and f.key.index.variables & x.variables) for x in f.band)
