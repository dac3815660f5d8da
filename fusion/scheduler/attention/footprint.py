"""The registers and the shared memory that the tiles of a warp-specialised attention kernel take."""

from __future__ import annotations

from fusion.scheduler.access import round_up
from fusion.scheduler.attention.config import (
    MMA_K,
    MMA_M,
    AttentionConfig,
    BackwardConfig,
    ForwardConfig,
    padded,
    panel_of,
)
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.attention.inputs import ScoreInputs, score_inputs
from fusion.scheduler.device import Device

TILE_REGISTERS = {1: 200, 2: 208, 3: 128}
"""For each number of consumer warpgroups on an SM, the registers that a thread can spare for tiles."""
TILE_REGISTERS_OF_TWO_CTAS = 128
WIDEST_GRADIENTS = 256
"""The most columns of dK and dV together that a warp of 16 keys has registers for."""
ITEMSIZE = 2
BARRIER_BYTES = 256


def head_dims(f: AttentionFormulas) -> tuple[int, int]:
    """The head dims of the keys and of the values."""
    return f.dim.extent.value, f.value_dim.extent.value


def fits(f: AttentionFormulas, config: AttentionConfig, device: Device) -> bool:
    inputs = score_inputs(f, is_transposed=isinstance(config, BackwardConfig))
    registers = TILE_REGISTERS_OF_TWO_CTAS if config.ctas_per_sm > 1 else TILE_REGISTERS[config.warpgroups]
    room = device.shared_bytes_for_each(config.ctas_per_sm) - BARRIER_BYTES
    return _registers(f, config, inputs) <= registers and _shared_bytes(f, config, inputs) <= room


def _registers(f: AttentionFormulas, config: AttentionConfig, inputs: ScoreInputs) -> float:
    """The registers of one thread for the running totals, and for one tile of scores and of their inputs.

    A thread holds half as many elements of a fragment as that has columns. The forward pass has each score in FP32
    and the previous one rounded. The backward pass has a score and its weight's gradient, both in FP32.
    """
    dim, value_dim = (round_up(each, MMA_K) for each in head_dims(f))
    total: float
    if isinstance(config, ForwardConfig):
        total, columns, score_bytes = value_dim, config.tile_keys, 4 + ITEMSIZE
    elif isinstance(config, BackwardConfig):
        total, columns, score_bytes = (dim + value_dim) // config.parts, config.tile_queries // config.parts, 4 + 4
    else:
        total, columns, score_bytes = dim, config.tile_keys, 4 + 4
    # A backward kernel's inputs for each score may spill, as its smallest tile has no room for all of them.
    is_smallest = isinstance(config, BackwardConfig) and config.tile_queries == MMA_M
    return (total + columns * (score_bytes + inputs.score_bytes * (not is_smallest)) / 4) / 2


def _shared_bytes(f: AttentionFormulas, config: AttentionConfig, inputs: ScoreInputs) -> int:
    """The bytes of the tiles that a CTA holds, of the stages that it streams, and of the staging for its results."""
    queries, keys, (dim, value_dim) = config.tile_queries, config.tile_keys, map(padded, head_dims(f))
    row_bytes, results = ITEMSIZE * (dim + value_dim), [round_up(each, MMA_K) for each in head_dims(f)]
    if isinstance(config, ForwardConfig):
        own, streamed, results = queries * ITEMSIZE * dim, keys, results[1:]
    elif isinstance(config, BackwardConfig):
        score_tiles = 2 if config.shares_keys else config.adds_dq
        own = keys * row_bytes + score_tiles * 2 * ITEMSIZE * keys * queries + config.adds_dq * queries * dim * 4
        streamed, results = queries, [dim // 2, value_dim // 2] if config.shares_keys else results
    else:
        own, streamed, results = queries * row_bytes, keys, results[:1]
    staged = config.score_stages * queries * keys * inputs.staged.dtype.itemsize if inputs.staged else 0
    staging = config.stages_results * config.warpgroups * MMA_M * ITEMSIZE * sum(map(panel_of, results))
    return own + config.stages * streamed * (row_bytes + inputs.column_bytes) + staged + staging
