"""The registers and the shared memory that the tiles of a multi-stage attention kernel take."""

from __future__ import annotations

from fusion.ir.scalar import TRUE
from fusion.scheduler.access import round_up
from fusion.scheduler.attention.config import (
    COLUMN_STAGES,
    MMA_K,
    MMA_M,
    AttentionConfig,
    BackwardConfig,
    ForwardConfig,
    padded,
)
from fusion.scheduler.attention.footprint import ITEMSIZE, head_dims
from fusion.scheduler.attention.formulas import SCORE, AttentionFormulas
from fusion.scheduler.attention.inputs import ScoreInputs, score_inputs
from fusion.scheduler.device import REGISTERS_PER_SM, WARP, Device

MOST_REGISTERS = 256
OTHER_REGISTERS = 64
"""The registers of a thread for addresses and for the operands of `mma.sync`."""
SOFTMAX_REGISTERS = 16
"""The further registers for the statistics of the online softmax."""
MODIFIER_REGISTERS = 32
"""The further registers for a score function, a mask that is no band, or dropout."""


def fits(f: AttentionFormulas, config: AttentionConfig, device: Device) -> bool:
    inputs = score_inputs(f, is_transposed=isinstance(config, BackwardConfig))
    is_plain = f.score is SCORE and f.mask is TRUE and f.keep is TRUE
    registers = min(REGISTERS_PER_SM // (WARP * config.warps * config.ctas_per_sm), MOST_REGISTERS)
    # With few queries and shared keys, each weight goes to shared memory at once, which leaves room for modifiers.
    has_room = isinstance(config, BackwardConfig) and config.shares_keys and config.tile_queries <= MMA_M
    registers -= OTHER_REGISTERS + (SOFTMAX_REGISTERS + device.register_margin) * isinstance(config, ForwardConfig)
    registers -= MODIFIER_REGISTERS * (not is_plain and not has_room)
    return _registers(f, config, inputs) <= registers and fits_shared_memory(f, config, device)


def fits_shared_memory(f: AttentionFormulas, config: AttentionConfig, device: Device) -> bool:
    """A CTA has the tiles that it holds and the stages that it streams. Its results leave through the former."""
    queries, keys, (dim, value_dim) = config.tile_queries, config.tile_keys, map(padded, head_dims(f))
    row_bytes = ITEMSIZE * (dim + value_dim)
    if isinstance(config, BackwardConfig):
        score_tiles = 2 if config.shares_keys else config.adds_dq
        held, streamed = keys * (row_bytes + score_tiles * ITEMSIZE * queries), queries
    else:
        held, streamed = queries * (row_bytes if f.gradients else ITEMSIZE * dim), keys
    column_bytes = score_inputs(f, is_transposed=isinstance(config, BackwardConfig)).column_bytes
    held += config.score_stages * queries * keys * ITEMSIZE
    total = held + streamed * (config.stages * row_bytes + COLUMN_STAGES * column_bytes)
    return total <= device.shared_bytes_for_each(config.ctas_per_sm)


def _registers(f: AttentionFormulas, config: AttentionConfig, inputs: ScoreInputs) -> float:
    """The registers of one thread for the running totals, and for one tile of scores and of their inputs.

    In each MMA tile, a thread holds half as many elements of a fragment as that has columns.
    """
    dim, value_dim = (round_up(each, MMA_K) for each in head_dims(f))
    if isinstance(config, ForwardConfig):
        total, columns, floats = value_dim, config.tile_keys, 1
    elif isinstance(config, BackwardConfig):
        total, columns, floats = (dim + value_dim) // config.parts, config.tile_queries // config.parts, 2
    else:
        total, columns, floats = dim, config.tile_keys, 2
    prefetched_bytes = inputs.score_bytes - ITEMSIZE * bool(config.score_stages)
    return config.mma_tiles * (total + columns * (floats + prefetched_bytes / 4)) / 2
