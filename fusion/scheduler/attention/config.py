"""The parameters of attention kernels that the scheduler chooses."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from fusion.ir.scalar import TRUE, Scalar, as_index
from fusion.scheduler.access import round_up
from fusion.scheduler.atoms import HOPPER, Atoms
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.schedule.stages import Schedule

MMA_M, MMA_K = HOPPER.mma_ss.m, 16
WARP_ROWS = HOPPER.mma_ss.accumulator.rows
COLUMN_STAGES = 2
"""A multi-stage kernel keeps the values by column of one visit and of the next."""
WIDEST_PANEL = 64
"""The number of 16-bit elements in a row of the widest swizzle pattern."""


def padded(dim: int) -> int:
    """The columns of a head's tile in shared memory. Those past the head dim are loaded as zeros."""
    return round_up(dim, 32)


def panel_of(*columns: int) -> int:
    """The widest panel at whose edges all these numbers of columns end."""
    return math.gcd(WIDEST_PANEL, *columns)


def split_axis(splits: int) -> Axis:
    """The axis over the CTAs that share one tile's work."""
    return Axis("split", as_index(splits))


@dataclass(frozen=True)
class TileOrder:
    """Which CTA computes which tile. `LongestFirstScheduler` has the details."""

    persistent_ctas: int | None = None
    is_paired: bool = False
    heads_per_section: int = 1

    def __str__(self) -> str:
        if self.persistent_ctas:
            return "persistent" + ", long and short tiles paired" * self.is_paired
        return f"longest first in sections of {self.heads_per_section} heads"


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    tile_queries: int
    tile_keys: int
    stages: int = 2
    """The number of tiles of each streamed operand that shared memory holds."""
    score_stages: int = 0
    """The number of tiles of a bias or a mask that shared memory holds. With none, threads load their own elements."""
    stages_results: bool = True
    """True if results leave through shared memory, in whole rows. Otherwise threads store their own elements."""
    mma_tiles: int = 1
    """The MMA tiles of each warp. With two, `mma.sync` uses each fragment of a streamed operand twice."""
    ctas_per_sm: int = 1
    order: TileOrder = TileOrder()
    atoms: Atoms = field(default=HOPPER, hash=False, repr=False)

    @property
    def warps(self) -> int:
        """The warps that multiply."""
        return self.tile_queries // (WARP_ROWS * self.mma_tiles)

    @property
    def warpgroups(self) -> int:
        return self.warps // self.atoms.mma_ss.warps

    @property
    def can_stage_scores(self) -> bool:
        """A row of a staged tile must be at least 32 bytes long."""
        return self.tile_keys >= 32

    def __str__(self) -> str:
        tiles = f"{self.tile_queries} queries x {self.tile_keys} keys"
        warps = [f"{self.warps} warps of mma.sync"] * (not self.atoms.has_tma)
        stages = f"{self.stages} stage{'s' * (self.stages > 1 or self.atoms.has_tma)}"
        staged = [f"bias or mask by {'TMA' if self.atoms.has_tma else 'cp.async'}"] * bool(self.score_stages)
        return ", ".join([tiles, *warps, stages, *staged, *self._features(), str(self.order)])

    def _features(self) -> list[str]:
        return []


@dataclass(frozen=True, kw_only=True)
class ForwardConfig(AttentionConfig):
    """A CTA holds a tile of queries, and streams keys and values."""

    skips_rescaling: bool = False
    """True if a warp in which no row's maximum has grown skips rescaling its total. That pays on long, wide rows."""
    packs_heads: bool = False
    """True if the queries of all the heads that share a key head are rows of one tile."""
    splits: int = 1
    """The number of CTAs that share the keys of one tile of queries. A second kernel joins their results."""

    @property
    def can_stage_scores(self) -> bool:
        return super().can_stage_scores and not self.packs_heads

    def _features(self) -> list[str]:
        splits = [f"keys split {self.splits} ways"] * (self.splits > 1)
        return [*["query heads packed"] * self.packs_heads, *splits]


@dataclass(frozen=True, kw_only=True)
class BackwardConfig(AttentionConfig):
    """A CTA holds a tile of keys and values, and streams queries and the output's gradient."""

    adds_dq: bool = True
    """True if it also adds its part of the queries' gradient to an FP32 workspace, in no fixed order."""
    head_splits: int = 1
    """The number of CTAs that share the query heads of one key head. A second kernel adds up their results."""
    parts: int = 1
    """The number of warps that have the same keys. They divide the scores' queries, and the gradients' head dim."""

    @property
    def warps(self) -> int:
        return self.tile_keys // (WARP_ROWS * self.mma_tiles) * self.parts

    @property
    def shares_keys(self) -> bool:
        """True if each warp needs the scores of others, so that all scores pass through shared memory."""
        return self.parts > 1

    def _features(self) -> list[str]:
        return [
            *[f"{self.parts} warps for each key"] * (self.shares_keys and not self.atoms.has_tma),
            f"dQ by {'bulk reduce-add' if self.atoms.has_tma else 'atomics'}" if self.adds_dq else "no dQ",
            *[f"query heads split {self.head_splits} ways"] * (self.head_splits > 1),
        ]


@dataclass(frozen=True, kw_only=True)
class QueryGradientConfig(AttentionConfig):
    """A CTA holds a tile of queries and of the output's gradient, and streams keys and values."""


@dataclass(frozen=True)
class AttentionSchedule(Schedule):
    """What the attention scheduler hands to a tile program. Its one stage has the stores, for reports."""

    formulas: AttentionFormulas = field(kw_only=True)
    config: AttentionConfig = field(kw_only=True)

    @property
    def multiply_adds(self) -> tuple[Scalar, ...]:
        """Every score counts, whatever the mask leaves."""
        f, config = self.formulas, self.config
        depth = f.dim.extent + f.value_dim.extent
        if isinstance(config, BackwardConfig):
            depth = depth * 2 + f.dim.extent * int(config.adds_dq)
        elif f.gradients:
            depth += f.dim.extent
        return f.batch.extent, f.head.extent, f.query.extent, f.key.extent, depth

    @property
    def registers(self) -> tuple[int, int]:
        """The registers of each consumer thread and of each producer thread, after `setmaxnreg`."""
        if self.config.warpgroups == 3:
            return 160, 32
        f = self.formulas
        producers_compute = f.summary is not None or f.is_live is not TRUE
        return (232, 40) if producers_compute and not isinstance(self.config, BackwardConfig) else (240, 24)
