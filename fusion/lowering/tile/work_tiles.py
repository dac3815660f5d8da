"""How a problem is cut into tiles, and where one of those tiles lies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fusion.ir.arithmetic import all_of, substitute
from fusion.ir.index import less
from fusion.ir.scalar import FALSE, TRUE, ZERO, Scalar, variable
from fusion.lowering.tile.multicast import ALONE, Multicast
from fusion.scheduler.schedule.nest import Axis


@dataclass(frozen=True)
class TileGrid:
    """A batch of M x N outputs, each reduced along K, and the sizes of their tiles. `GemmConfig` explains the rest."""

    batch: Axis
    m: Axis
    n: Axis
    k: Axis
    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    persistent_clusters: int | None = None
    raster_swizzle: int = 1
    m_tiles_per_cta: int = 1
    partitions: int = 1
    tiles_in_flight: int = 1

    @property
    def cluster_rows(self) -> int:
        return self.tile_m * self.cluster_m

    @property
    def cta_rank(self) -> Scalar:
        """The CTA's index in its cluster. Ranks count along M first, then along N, and then along K."""
        return variable("cta_rank", self.cluster_m * self.cluster_n * self.split_k)

    @property
    def rank_m(self) -> Scalar:
        return self.cta_rank % self.cluster_m

    @property
    def rank_n(self) -> Scalar:
        return self.cta_rank // self.cluster_m % self.cluster_n

    @property
    def rank_k(self) -> Scalar:
        return self.cta_rank // (self.cluster_m * self.cluster_n)

    @property
    def sharing_a(self) -> Multicast:
        """The CTAs along N, which need the same A."""
        first = self.rank_k * self.cluster_m * self.cluster_n + self.rank_m
        return Multicast(self.cluster_n, self.rank_n, first, self.cluster_m) if self.cluster_n > 1 else ALONE

    @property
    def sharing_b(self) -> Multicast:
        """The CTAs along M, which need the same B."""
        first = self.cta_rank // self.cluster_m * self.cluster_m
        return Multicast(self.cluster_m, self.rank_m, first) if self.cluster_m > 1 else ALONE

    def rank_of_split(self, split: Scalar) -> Scalar:
        """The rank of the CTA that has this one's output tile, and the given part of K."""
        plane = self.cluster_m * self.cluster_n
        return split * plane + self.cta_rank % plane


@dataclass(frozen=True)
class WorkTile:
    """The output tile that a CTA is working on, as a tile scheduler yields it."""

    grid: TileGrid
    cluster_row: Scalar
    """The first row of the cluster's tiles."""
    column: Scalar
    row_end: Scalar
    """The end of the rows that it may store: M, or the end of its group."""
    first_k_tile: Scalar
    k_tiles: Scalar
    batch: Scalar = ZERO
    """Its member of the batch, or its group."""
    turn: Scalar = ZERO
    """The number of tiles that this consumer has had before it. Only ping-pong uses it."""
    k_tiles_before: Scalar | None = None
    """In ping-pong, the k-tiles of the other consumer's tile before it, unless all tiles have as many."""
    row_alignment: int = 0
    """A divisor of `row_end`, if that is the end of a group."""
    has_new_columns: Scalar = TRUE
    """False if the CTA's previous tile was the one above it, so that the columns' vectors are still in registers."""
    shares_b: Scalar = TRUE
    """False if the cluster's tiles lie in different groups, so that they cannot share one multicast tile of B."""
    starts_group: Scalar = FALSE
    """True for the CTA's first tile in a group along K."""
    k_tile: Scalar = ZERO
    """The k-tile that `origin` refers to, counted from `first_k_tile`."""
    outer: Mapping[Axis, Scalar] = field(default_factory=dict)
    """Its position along any further axes that `batch` stands for, such as attention's heads."""

    def at(self, k_tile: Scalar) -> WorkTile:
        return replace(self, k_tile=k_tile)

    @property
    def origin(self) -> dict[Axis, Scalar]:
        """The position of the tile's first element along each axis."""
        grid = self.grid
        return {
            **self.outer,
            grid.batch: self.batch,
            grid.m: self.cluster_row + grid.rank_m * grid.tile_m,
            grid.n: self.column,
            grid.k: (self.first_k_tile + self.k_tile) * grid.tile_k,
        }

    @property
    def is_whole(self) -> Scalar:
        """True if the tile may store all its rows and columns."""
        grid, origin = self.grid, self.origin
        return all_of(
            (less(origin[grid.m] + grid.tile_m - 1, self.row_end), less(self.column + grid.tile_n - 1, grid.n.extent))
        )

    def evaluate(self, formula: Scalar, position: Mapping[Axis, Scalar] | None = None) -> Scalar:
        """A formula of the axes' indices, at the tile's origin or, along some axes, at another position."""
        return evaluate_at(formula, {**self.origin, **(position or {})})


def evaluate_at(formula: Scalar, position: Mapping[Axis, Scalar]) -> Scalar:
    return substitute(formula, {axis.index: at for axis, at in position.items() if axis.index.variables})
