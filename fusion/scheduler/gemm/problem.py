"""A GEMM and its epilogue in the kernel's terms: how each tensor reaches a tile, and the room that this takes.

The scheduler and the tile program both ask these questions, so what the scheduler budgets is what the program uses.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fusion.ir.dtypes import DataType
from fusion.ir.index import add
from fusion.ir.scalar import ONE, Scalar, as_index
from fusion.ir.tensor import GroupedBy
from fusion.scheduler.access import next_power_of_two, round_up
from fusion.scheduler.atoms import ACCUMULATOR, HOPPER
from fusion.scheduler.contraction import Contraction
from fusion.scheduler.device import REGISTERS_PER_SM, WARPGROUP
from fusion.scheduler.formulas import Blockwise
from fusion.scheduler.gemm.column_sums import ColumnSums
from fusion.scheduler.gemm.config import WIDEST_SWIZZLE, GemmConfig
from fusion.scheduler.gemm.dequantization import TILE_K, QuantizedWeight
from fusion.scheduler.gemm.vectors import VECTOR_WORDS, BroadcastVector, VectorTile, tile_of
from fusion.scheduler.schedule.computes import Accumulate, Compute, Define, Store
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.tma import SWIZZLE_BYTES, TensorMap, TmaView

MOST_DIRECT_SCALES = 2
"""If a tile has no more scales of B than this for each k-tile, threads may load them from global memory."""
RESIDENT_B_STAGES = 3
GATHERED_ROWS = range(16, 129)
"""The sides of a tile whose rows warps can gather. Each warp needs some rows, and registers for their positions."""


@dataclass(frozen=True)
class RowSums:
    """Sums along K of a function of A, such as a norm's statistics, and the stores that have one element a row."""

    totals: tuple[Accumulate, ...]
    stores: tuple[Store, ...]


class TermViews(NamedTuple):
    """The operands of one term of a sum of products, after any swap."""

    k: Axis
    a: tuple[TmaView, ...]
    b: tuple[TmaView, ...]


@dataclass(frozen=True)
class GemmProblem:
    """The formulas of a segment with A along the tile's rows (`m`) and B along its columns (`n`), after any swap."""

    contraction: Contraction
    m: Axis
    n: Axis
    a: tuple[TmaView, ...]
    b: tuple[TmaView, ...]
    scales: tuple[BroadcastVector, ...]
    """The scales of A and of B, if the matmul has scales."""

    stores: tuple[Store, ...]
    """The epilogue's stores that have one element for each element of the accumulator."""
    inputs: tuple[Scalar, ...]
    """The epilogue's loads that differ for each element of the accumulator, such as a residual."""
    tma_accesses: tuple[tuple[Scalar | Store, TmaView], ...]
    """The inputs and stores that TMA can address."""
    vectors: tuple[BroadcastVector, ...]
    """The epilogue's broadcast vectors, if K is so short that waiting for them would be much of a tile's time."""

    blockwise: Blockwise | None
    """The epilogue's reductions over blocks of adjacent columns, such as the amaxes of a quantised result."""
    reduces_subtiles: bool
    """True if the blockwise reductions run with the stores, subtile by subtile, and not before them."""
    blockwise_inputs: tuple[TmaView, ...]
    """The inputs that the blockwise reductions need. They are needed too early to stage, so they are prefetched."""
    cached: tuple[Define, ...]
    """The values that both the blockwise reductions and the stores need. They replace the accumulator in registers."""
    row_sums: RowSums | None
    column_sums: ColumnSums | None
    padding_tile_stores: tuple[Store, ...]
    """What a tile stores if it lies outside its group's span, provided that this needs no accumulator."""
    other_terms: tuple[TermViews, ...]
    """For a sum of products, the terms that the mainloop adds up before A x B."""
    quantized: tuple[QuantizedWeight, ...]
    """Each A, if the mainloop dequantises it. The views in `a` are then those of the codes."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """A problem is a key of several caches, which the search asks for each configuration."""
        return hash((self.contraction, self.m, self.n, self.stores))

    @property
    def k(self) -> Axis:
        return self.contraction.k

    @property
    def dtype(self) -> DataType:
        """The type in which the tensor cores read A."""
        return self.quantized[0].dtype if self.quantized else self.a[0].buffer.dtype

    @functools.cached_property
    def tile_k_bytes(self) -> int:
        """A k-tile is one row of the 128-byte swizzle. A shorter K takes a narrower one, as TMA fills zeros slowly."""
        if self.quantized:  # The codes are narrower, so B takes two rows.
            return TILE_K * self.dtype.itemsize
        k, contraction = self.k.extent, self.contraction
        is_plain = not (contraction.promotion_k or self.row_sums or contraction.grouped_by is GroupedBy.K)
        is_plain = is_plain and not (self.other_terms or self.gathers)
        if not (k.is_constant and is_plain and all(map(self.is_k_major, (*self.a, *self.b)))):
            return SWIZZLE_BYTES
        return min(max(next_power_of_two(k.value * self.dtype.itemsize), HOPPER.mma_ss.k_bytes), SWIZZLE_BYTES)

    @property
    def tile_k(self) -> int:
        return self.tile_k_bytes // self.dtype.itemsize

    @property
    def a_columns(self) -> int:
        """The elements in a row of A's tile in shared memory."""
        return self.tile_k // (self.quantized[0].codes_per_element if self.quantized else 1)

    @property
    def a_row_bytes(self) -> int:
        return self.a_columns * self.a[0].buffer.dtype.itemsize

    @property
    def epilogue(self) -> tuple[Compute, ...]:
        sums = self.column_sums.sums if self.column_sums else ()
        return *self.cached, *(self.blockwise.computes if self.blockwise else ()), *sums, *self.stores

    @property
    def is_reduction_bound(self) -> bool:
        """True if a tile's time goes into blockwise reductions: K is short, and only their results are stored."""
        return bool(self.vectors) and not (self.stores or self.column_sums or self.contraction.promotion_k)

    @property
    def is_paged(self) -> bool:
        return bool(self.a[0].pages or self.b[0].pages)

    @property
    def gathers(self) -> bool:
        """True if threads gather the rows of an operand."""
        return any(each.gathered for each in (*self.a, *self.b))

    @property
    def slides(self) -> bool:
        """True if groups along K start anywhere, so that each group's last k-tile ends where the group does."""
        groups = self.contraction.groups
        return groups is not None and groups.grouping.splits_k_tiles(self.tile_k)

    def widens_fp8(self, config: GemmConfig) -> bool:
        """True if threads convert FP8 operands to FP16, as the tensor cores cannot read them."""
        return config.atoms.mma_rs.operand_type(self.dtype) is not self.dtype

    def is_k_major(self, operand: TmaView) -> bool:
        return operand.inner not in (self.m, self.n)

    # The operands

    def a_maps(self, config: GemmConfig, term: TermViews | None = None) -> list[TensorMap | None]:
        return [self._operand_map(each, config.tile_m, config.cluster_n, WIDEST_SWIZZLE) for each in (term or self).a]

    def b_maps(self, config: GemmConfig, term: TermViews | None = None) -> list[TensorMap | None]:
        views = (term or self).b
        return [self._operand_map(each, config.tile_n, config.cluster_m, config.b_swizzle_width) for each in views]

    def can_load(self, config: GemmConfig) -> bool:
        """True if the tiles of all operands of all terms can be addressed."""
        terms = None, *self.other_terms
        return all(all(self.a_maps(config, term)) and all(self.b_maps(config, term)) for term in terms)

    def _operand_map(self, operand: TmaView, rows: int, multicast: int, atom: int) -> TensorMap | None:
        """The map for an operand's tiles, or None if there is none. CTAs that multicast each load a part of a box."""
        if operand.gathered and (multicast > 1 or atom != WIDEST_SWIZZLE):
            return None
        if operand.gathered and self.is_k_major(operand) and rows not in GATHERED_ROWS:
            return None
        is_codes = any(operand is each.view for each in self.quantized)
        box_k = self.a_columns if is_codes else min(self.tile_k, SWIZZLE_BYTES // self.dtype.itemsize)
        if not self.is_k_major(operand):
            may_overhang = len(self.b) == 1 and operand.dims[0].is_outermost
            return None if rows % atom and not may_overhang else operand.tensor_map(atom, box_k // multicast)
        boxes = functools.partial(operand.tensor_map, box_k, rounds_to_tf32=self.dtype is DataType.Float)
        if operand.pages:
            return None if multicast > 1 else boxes(math.gcd(rows, operand.pages.size))
        return None if rows % (8 * multicast) else boxes(rows // multicast)

    def loads_early(self, config: GemmConfig) -> bool:
        """True if A is a steady weight, whose first k-tiles are loaded before the wait for the previous kernel."""
        is_dense = not (self.contraction.groups or self.other_terms or self.gathers or self.is_paged)
        may_start = config.atoms.has_tma and config.swap_ab and not config.has_multicast
        return may_start and is_dense and all(each.buffer.steady for each in self.a)

    def loaded_n(self, config: GemmConfig) -> int:
        """The columns of B in a stage. An N-major B comes in whole swizzle atoms, which may overhang the tile."""
        return config.tile_n if self.is_k_major(self.b[0]) else round_up(config.tile_n, config.b_swizzle_width)

    def stage_bytes(self, config: GemmConfig) -> int:
        """The bytes of A and B in one stage of the pipeline."""
        return len(self.a) * config.tile_m * self.a_row_bytes + self.b_tile_bytes(config) * (not self.keeps_b(config))

    def b_tile_bytes(self, config: GemmConfig) -> int:
        return len(self.b) * self.loaded_n(config) * self.tile_k_bytes

    def keeps_columns(self, config: GemmConfig) -> bool:
        """True if a CTA takes several tiles down a column, and holds the column's vectors in registers meanwhile."""
        return self.is_reduction_bound and bool(self.staged_vectors(config))

    def keeps_b(self, config: GemmConfig) -> bool:
        """True if the tiles of a column also share one load of B, which then has `RESIDENT_B_STAGES` of its own."""
        k = self.k.extent
        is_one_k_tile = k.is_constant and 0 < k.value <= self.tile_k
        return bool(is_one_k_tile and self.keeps_columns(config) and config.cluster_m == 1 and not self.gathers)

    # Scales and other broadcast vectors

    def scale_tiles(self, config: GemmConfig) -> list[VectorTile]:
        return self._tiles(self.scales, config)

    def has_column_scales(self, config: GemmConfig) -> bool:
        """True if B has a scale for each column, which costs one more multiply in promotion."""
        return any(each.is_per_column for each in self.scale_tiles(config))

    def loads_b_scales_directly(self, config: GemmConfig) -> bool:
        """True if B's few scales come by ordinary loads, which spares the kernel a `cp.async` warp."""
        if not self.scales or config.warpgroups == 1 or self.contraction.promotion_k != self.tile_k:
            return False
        a, b = self.scale_tiles(config)
        return bool(a.boxes) and b.count <= MOST_DIRECT_SCALES

    def producer_loads_b_scales(self, config: GemmConfig) -> bool:
        """True if the producer makes those loads, once for all consumers. With groups, they would hold it up."""
        return self.loads_b_scales_directly(config) and not (self.contraction.groups or self.loads_early(config))

    def staged_scales(self, config: GemmConfig) -> list[VectorTile]:
        """The scales that TMA or `cp.async` copies into the mainloop's pipeline."""
        return self.scale_tiles(config)[: 1 if self.loads_b_scales_directly(config) else 2]

    def staged_vectors(self, config: GemmConfig) -> list[VectorTile]:
        """The epilogue's vectors that pass through the mainloop's pipeline. Ping-pong hides their latency instead."""
        can_stage = config.atoms.has_tma and config.split_k == 1 and not config.pingpong
        return self._tiles(self.vectors, config) if can_stage else []

    def has_cp_async_warp(self, config: GemmConfig) -> bool:
        return not all(each.boxes for each in (*self.staged_vectors(config), *self.staged_scales(config)))

    def _tiles(self, vectors: tuple[BroadcastVector, ...], config: GemmConfig) -> list[VectorTile]:
        if not config.atoms.has_tma:
            vectors = tuple(replace(each, tma_slack=None, paged=None) for each in vectors)
        return [tile_of(each, config.tile_n if each.along_n else config.tile_m) for each in vectors]

    # The epilogue

    def staged_accesses(self, config: GemmConfig) -> dict[Scalar | Store, TensorMap]:
        """The epilogue's inputs and stores that go through shared memory, each with the map for one subtile.

        With split-K no input does, as each CTA would load the subtiles of the warps that it does not finish.
        """
        if not config.epilogue_stages:
            return {}
        wanted = ((x, view) for x, view in self.tma_accesses if config.split_k == 1 or isinstance(x, Store))
        sides = {self.m: ACCUMULATOR.rows, self.n: config.subtile_n}
        return {x: found for x, view in wanted if (found := view.tensor_map(sides[view.inner], sides[view.outer]))}

    # Registers

    @property
    def allows_pingpong(self) -> bool:
        """Ping-pong lets one warpgroup multiply at a time, so nothing would hide FP8 promotion or dequantisation.

        A tile of padding that needs no accumulator is filled by all consumers together. Groups along K that were
        aligned to k-tiles are long, so their epilogue is not worth hiding. Spans whose results are only reduced do
        better to keep their columns' vectors in registers from tile to tile.
        """
        is_long = self.contraction.grouped_by is GroupedBy.K and not self.slides
        keeps_vectors = self.contraction.grouped_by is GroupedBy.M and self.is_reduction_bound
        computes_in_mainloop = self.contraction.promotion_k or self.quantized
        return not (computes_in_mainloop or self.padding_tile_stores or is_long or keeps_vectors)

    def accumulator_registers(self, config: GemmConfig) -> int:
        """The registers in which a thread accumulates: those of the matmuls, followed by those of the row sums."""
        matmuls = config.mma_tiles * len(self.contraction.results) * ACCUMULATOR.registers(config.tile_n)
        rows = config.mma_tiles * ACCUMULATOR.rows_per_lane * len(self.row_sums.totals) if self.row_sums else 0
        return matmuls + round_up(rows, VECTOR_WORDS)

    def producer_registers(self, config: GemmConfig) -> int:
        """The registers that each thread of the producer warpgroup keeps after `setmaxnreg`."""
        does_more_than_load = self.scales or self.vectors or self.contraction.groups or self.is_paged
        if self.gathers:  # Each copy in flight holds its address in registers.
            return 56
        return 32 if config.consumer_warpgroups > 2 else 40 if does_more_than_load else 24

    def consumer_registers(self, config: GemmConfig) -> int:
        """The registers that each consumer thread has, once it has taken its share of what the producer gave up."""
        consumers = max(config.consumer_warpgroups, 2)
        at_launch = REGISTERS_PER_SM // ((consumers + 1) * WARPGROUP) // 8 * 8
        return (at_launch * (consumers + 1) - self.producer_registers(config)) // consumers // 8 * 8


@dataclass(frozen=True)
class GemmSchedule(Schedule):
    """What the GEMM scheduler hands to the tile program. Its one stage is the epilogue, for reports."""

    problem: GemmProblem = field(kw_only=True)
    config: GemmConfig = field(kw_only=True)

    @property
    def multiply_adds(self) -> tuple[Scalar, ...]:
        problem, contraction = self.problem, self.problem.contraction
        groups = contraction.groups
        divides_work = groups is not None and (groups.share_rows or contraction.grouped_by is GroupedBy.K)
        batch = ONE if divides_work else contraction.batch.extent
        k = add(problem.k.extent, *(term.k.extent for term in problem.other_terms))
        return as_index(len(contraction.results)), batch, problem.m.extent, problem.n.extent, k
