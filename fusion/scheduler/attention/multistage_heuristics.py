"""Chooses the tiles of multi-stage kernels: the first shape, of a list in order of speed, that fits.

`mma.sync` reads its operands from registers, so shared memory's bandwidth favours warps of 32 rows. Two CTAs on an SM
do not wait at the same barriers, so one's softmax runs under the other's MMAs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.attention import SUMMARY_TILE
from fusion.scheduler.access import ceil_div
from fusion.scheduler.atoms import Atoms
from fusion.scheduler.attention.config import (
    MMA_K,
    MMA_M,
    AttentionConfig,
    BackwardConfig,
    ForwardConfig,
    QueryGradientConfig,
    padded,
)
from fusion.scheduler.attention.division import (
    INVARIANT_KEYS,
    Sizes,
    has_short_rows,
    head_splits,
    holds_keys,
    key_splits,
    may_add_dq,
    needs_aligned_keys,
    order_by_hardware,
    other_head_splits,
    other_key_splits,
    query_rows,
)
from fusion.scheduler.attention.footprint import ITEMSIZE, WIDEST_GRADIENTS, head_dims
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.attention.inputs import score_inputs
from fusion.scheduler.attention.multistage_footprint import fits, fits_shared_memory
from fusion.scheduler.device import Device

HOLDING_QUERIES = (
    # Queries, keys, MMA tiles of each warp, and CTAs on an SM.
    (128, 64, 2, 2),
    (128, 48, 2, 2),
    (128, 32, 2, 2),
    (64, 128, 1, 2),
    (64, 64, 1, 2),
    (128, 64, 1, 1),
    (64, 32, 1, 2),
    (128, 32, 1, 1),
    (64, 64, 1, 1),
    (64, 32, 1, 1),
    (64, 16, 1, 1),
    (32, 16, 1, 1),
)
HOLDING_KEYS = (
    # Queries, keys, MMA tiles of each warp, warps for each key, and CTAs on an SM.
    (128, 128, 2, 2, 1),
    (64, 128, 2, 2, 1),
    (32, 128, 2, 1, 2),
    (64, 128, 1, 1, 1),
    (32, 128, 1, 1, 1),
    (64, 64, 2, 4, 1),
    (64, 64, 1, 2, 1),
    (32, 64, 1, 2, 1),
    (32, 32, 1, 2, 1),
)
COLUMN_ROOM = 8 << 10
"""The shared memory that a batch-invariant kernel leaves for values by column, whether it has any or not."""
OTHER_SHAPES = 3
"""The number of further shapes that tuning may time."""


@functools.lru_cache(maxsize=1024)
def best_config(f: AttentionFormulas, sizes: Sizes, device: Device, atoms: Atoms) -> AttentionConfig:
    """If no shape has the registers for a long score function, the smallest takes it, and may spill."""
    listed = list(_listed(f, sizes, device, atoms))
    smallest = (each for each in reversed(listed) if fits_shared_memory(f, each, device))
    best = next(itertools.chain((each for each in listed if fits(f, each, device)), smallest))
    return _divided(f, best, sizes, device)


def neighbours(
    f: AttentionFormulas, config: AttentionConfig, sizes: Sizes, device: Device
) -> Iterator[AttentionConfig]:
    """The configurations that fit, and differ from `config` in one choice that the estimates may well get wrong."""
    if f.batch_invariant:
        return
    others: list[AttentionConfig] = []
    if isinstance(config, ForwardConfig):
        others += other_key_splits(config, sizes)
    elif isinstance(config, BackwardConfig):
        others += [replace(config, adds_dq=not config.adds_dq)] * may_add_dq(f)
        others += other_head_splits(f, config)
    yield from (each for each in others if fits(f, each, device))
    fitting = (each for each in _listed(f, sizes, device, config.atoms) if fits(f, each, device))
    shapes = itertools.groupby(fitting, _shape)
    yield from (_divided(f, next(alike), sizes, device) for _, alike in itertools.islice(shapes, 1, 1 + OTHER_SHAPES))


def _listed(f: AttentionFormulas, sizes: Sizes, device: Device, atoms: Atoms) -> Iterator[AttentionConfig]:
    """The configurations to try, best first."""
    if f.gradients is None:
        shapes: Iterator[AttentionConfig] = _forward(f, sizes, device)
    else:
        shapes = _backward(f, sizes) if holds_keys(f) else _query_gradient(f, sizes, device)
    staged = score_inputs(f, is_transposed=holds_keys(f)).staged
    may_stage = staged is not None and staged.dtype.itemsize == ITEMSIZE
    for _, group in itertools.groupby(shapes, _shape):  # Room for a bias is worth more than a second stage.
        alike = [replace(each, atoms=atoms) for each in group]
        yield from (replace(each, score_stages=each.stages) for each in alike if may_stage and each.can_stage_scores)
        yield from alike


def _shape(config: AttentionConfig) -> tuple[int, ...]:
    return config.tile_queries, config.tile_keys, config.mma_tiles, config.ctas_per_sm


def _forward(f: AttentionFormulas, sizes: Sizes, device: Device) -> Iterator[ForwardConfig]:
    """A wide tile of keys pays only with few queries, where it keeps more bytes in flight."""
    packs, matrices, rows = query_rows(f, sizes)
    for queries, keys, mma_tiles, ctas in _holding_queries(matrices, rows, device):
        is_wide, is_aligned = keys > MMA_M, SUMMARY_TILE % keys == 0
        if (is_wide and rows > MMA_M) or (needs_aligned_keys(f) and not is_aligned):
            continue
        if not f.batch_invariant or keys == _invariant_keys(f, device):
            config = ForwardConfig(
                tile_queries=queries, tile_keys=keys, mma_tiles=mma_tiles, ctas_per_sm=ctas, packs_heads=packs
            )
            has_short_visits = max(head_dims(f)) <= MMA_M  # One visit is then too short to hide a copy.
            stages = (2,) if is_wide else (2, 1) if rows <= MMA_M or has_short_visits else (1,)
            yield from (replace(config, stages=each) for each in stages)


def _invariant_keys(f: AttentionFormulas, device: Device) -> int:
    """The keys in a tile decide a row's bits, so they depend only on the head dims and the GPU."""
    dim, value_dim = map(padded, head_dims(f))
    needed = ITEMSIZE * (MMA_M * dim + INVARIANT_KEYS * (dim + value_dim)) + COLUMN_ROOM
    return INVARIANT_KEYS if needed <= device.shared_bytes else INVARIANT_KEYS // 2


def _query_gradient(f: AttentionFormulas, sizes: Sizes, device: Device) -> Iterator[QueryGradientConfig]:
    for queries, keys, mma_tiles, ctas in _holding_queries(sizes.batch * sizes.heads, sizes.queries, device):
        if SUMMARY_TILE % keys == 0:
            yield QueryGradientConfig(
                tile_queries=queries, tile_keys=keys, stages=1, mma_tiles=mma_tiles, ctas_per_sm=ctas
            )


def _holding_queries(matrices: int, rows: int, device: Device) -> Iterator[tuple[int, int, int, int]]:
    """Tall tiles are left out if they would be half empty, or leave SMs idle."""
    may_be_tall = rows > MMA_M and matrices * ceil_div(rows, 2 * MMA_M) >= device.sm_count
    return (shape for shape in HOLDING_QUERIES if may_be_tall or shape[0] <= MMA_M)


def _backward(f: AttentionFormulas, sizes: Sizes) -> Iterator[BackwardConfig]:
    adds_dq = may_add_dq(f) and not has_short_rows(f, sizes)
    for queries, keys, mma_tiles, parts, ctas in HOLDING_KEYS:
        config = BackwardConfig(tile_queries=queries, tile_keys=keys, mma_tiles=mma_tiles, parts=parts, adds_dq=adds_dq)
        divides_heads = all(padded(dim) % (parts * MMA_K) == 0 for dim in head_dims(f))
        holds_gradients = mma_tiles * sum(map(padded, head_dims(f))) <= parts * WIDEST_GRADIENTS
        if divides_heads and holds_gradients and queries <= max(sizes.queries * 2 - 1, MMA_M):
            yield from (replace(config, stages=stages, ctas_per_sm=ctas) for stages in (2, 1))


def _divided(f: AttentionFormulas, config: AttentionConfig, sizes: Sizes, device: Device) -> AttentionConfig:
    """Adds the splits that fill the GPU, and the order of tiles. Each tile has a CTA of its own."""
    slots, matrices = device.sm_count * config.ctas_per_sm, sizes.batch * sizes.heads
    key_tiles = ceil_div(sizes.keys, config.tile_keys)
    if isinstance(config, ForwardConfig):
        _, matrices, rows = query_rows(f, sizes)
        tiles = matrices * ceil_div(rows, config.tile_queries)
        # Where MMAs take the time, one CTA that is alone on its SM runs nearly twice as fast.
        splits = 1 if f.batch_invariant else key_splits(tiles, key_tiles, device.sm_count if rows > MMA_M else slots)
        config, matrices = replace(config, splits=splits), matrices * splits
    elif isinstance(config, BackwardConfig):
        matrices = sizes.batch * sizes.key_heads
        splits = head_splits(f, matrices * key_tiles, ceil_div(sizes.queries, config.tile_queries), slots)
        config, matrices = replace(config, head_splits=splits), matrices * splits
    return replace(config, order=order_by_hardware(f, matrices, sizes))
