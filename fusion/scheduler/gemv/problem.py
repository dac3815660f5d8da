"""A matmul with few rows in its kernel's terms, and the room that a configuration of that kernel takes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, as_index
from fusion.scheduler.access import ceil_div, round_up
from fusion.scheduler.atoms import AMPERE
from fusion.scheduler.contraction import Contraction
from fusion.scheduler.device import WARP, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gemm.dequantization import CodedWeight
from fusion.scheduler.gemm.vectors import WORD_BYTES
from fusion.scheduler.gemv.weights import LINE_BYTES, scales_in_k_tile, streamed_weight, tile_k
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.segment import Rejection

MMA = AMPERE.mma_sync
"""The weight is this MMA's A, so its M counts the matmul's columns, and its N the matmul's rows."""
MMA_ROWS = MMA.n_sizes[0]
MOST_ROWS = 2 * MMA_ROWS
LEAST_WARPS = MOST_ROWS * MMA.m // WARP
"""This many warps have a thread for each element of the narrowest tile."""
MOST_ACTIVATION_BYTES = 128 << 10
"""The most shared memory for A, which a CTA holds whole, on a GPU that has the room."""


@dataclass(frozen=True)
class GemvConfig:
    """The parameters of a GEMV kernel that the scheduler chooses."""

    warps: int
    k_warps: int
    """The number of warps that share the same columns, and take their k-tiles in turn."""
    ctas: int
    """The number of persistent CTAs for each member of the batch."""
    stages: int = 2
    """The number of k-tiles that each warp has in flight."""
    early_stages: int = 1
    """How many of those it starts to copy before it waits for the previous kernel, if the weights are steady."""
    tiles_per_epilogue: int = 1
    """The number of tiles whose sums wait in shared memory, to be finished together."""
    starts_early: bool = True
    """Whether it may start while the previous kernel runs, which needs programmatic dependent launch."""

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def tile_columns(self) -> int:
        return self.warps // self.k_warps * MMA.m

    def __str__(self) -> str:
        return f"streams tiles of {self.tile_columns} columns, {self.k_warps} warps along K, {self.stages} stages"


@dataclass(frozen=True)
class GemvProblem:
    formulas: Formulas
    contraction: Contraction
    weights: tuple[CodedWeight, ...]

    @property
    def dtype(self) -> DataType:
        return self.weights[0].dtype

    @property
    def rows(self) -> int:
        return int(self.formulas.rows.extent.value)

    @property
    def k(self) -> int:
        return int(self.contraction.k.extent.value)

    @property
    def tile_k(self) -> int:
        return tile_k(self.weights[0])

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, self.tile_k)

    @property
    def k_tile_bytes(self) -> int:
        return _k_tile_bytes(self.weights)

    def k_steps(self, config: GemvConfig) -> int:
        """The number of k-tiles that a warp takes for one tile of columns."""
        return ceil_div(self.k_tiles, config.k_warps)

    def partials(self, warps: int) -> int:
        """The number of partial sums that the warps exchange for one tile."""
        return _partials(self.rows, self.weights, warps)

    def fixed_shared_bytes(self, warps: int) -> int:
        """The shared memory beside the stages: A, the least room for partial sums, and those of A's statistics."""
        statistics = sum(round_up(warps * x.buffers[0].dtype.itemsize, 16) for x in self.contraction.statistics)
        return _resident_bytes(self.rows, self.k, self.weights, warps) + statistics

    def most_stages(self, warps: int, device: Device) -> int:
        return (device.shared_bytes - self.fixed_shared_bytes(warps)) // (warps * self.k_tile_bytes)


@dataclass(frozen=True)
class GemvSchedule(Schedule):
    """What the GEMV scheduler hands to its program. Its stages are the statistics and the epilogue, for reports."""

    problem: GemvProblem = field(kw_only=True)
    config: GemvConfig = field(kw_only=True)

    @property
    def multiply_adds(self) -> tuple[Scalar, ...]:
        formulas, contraction = self.problem.formulas, self.problem.contraction
        axes = contraction.batch, formulas.rows, formulas.columns, contraction.k
        return as_index(len(contraction.results)), *(axis.extent for axis in axes)


def _k_tile_bytes(weights: Sequence[CodedWeight]) -> int:
    """The bytes of one stage of one warp: the codes of all the weights, and a word for each of their scales."""
    scales = sum(count for each in weights for count in scales_in_k_tile(each).values())
    return MMA.m * (len(weights) * LINE_BYTES + scales * WORD_BYTES)


def _partials(rows: int, weights: Sequence[CodedWeight], warps: int) -> int:
    return len(weights) * rows * warps * MMA.m


def _resident_bytes(rows: int, k: int, weights: Sequence[CodedWeight], warps: int) -> int:
    """The bytes of A, padded to whole k-tiles, and of two rounds of partial sums."""
    activations = rows * round_up(k, tile_k(weights[0])) * weights[0].dtype.itemsize
    return activations + 2 * _partials(rows, weights, warps) * WORD_BYTES


def fits_alone(rows: int, k: int, weight: CodedWeight, device: Device) -> bool:
    """Whether the smallest kernel for one matmul, with nothing fused into it, fits the device's shared memory."""
    stage = LEAST_WARPS * _k_tile_bytes([weight])
    return _resident_bytes(rows, k, [weight], LEAST_WARPS) + stage <= device.shared_bytes


def unfit_activations(rows: Scalar, k: Scalar) -> Rejection | None:
    """Why a CTA cannot hold a 16-bit A of this size."""
    if not (rows.is_constant and k.is_constant and rows.value <= MOST_ROWS):
        return Rejection(f"it does not have a constant K, and a constant number of rows up to {MOST_ROWS}")
    if 2 * rows.value * k.value > MOST_ACTIVATION_BYTES:
        return Rejection("its rows would not fit in shared memory")
    return None


@functools.lru_cache(maxsize=1024)
def analyze(formulas: Formulas) -> GemvProblem | Rejection:
    contraction = formulas.contraction
    assert contraction is not None
    if not contraction.streams:
        return Rejection("its matmul does not stream its weight")
    if formulas.blockwise or formulas.row_reductions or formulas.column_reductions or len(contraction.a) > 1:
        return Rejection("a GEMV kernel multiplies one A, and does not reduce its results")
    if any(len(each.buffers) > 1 for each in contraction.statistics):
        return Rejection("a GEMV kernel's prologue reduces only single values")
    if unfit := unfit_activations(formulas.rows.extent, contraction.k.extent):
        return unfit
    weights = []
    for value in contraction.b:
        if isinstance(weight := streamed_weight(value, contraction.k), Rejection):
            return weight
        weights.append(weight)
    if len({each.code_bits for each in weights}) > 1:
        return Rejection("the codes of its two weights differ in width")
    return GemvProblem(formulas, contraction, tuple(weights))
