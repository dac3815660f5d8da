"""The parameters of a GEMM kernel that the scheduler chooses."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from fusion.scheduler.atoms import HOPPER, Atoms

MMA_M = HOPPER.mma_ss.m
MAX_TILE_N = max(HOPPER.mma_ss.n_sizes)
WIDEST_SWIZZLE = 64
"""The number of 16-bit elements in a row of the widest swizzle pattern."""


@dataclass(frozen=True)
class GemmConfig:
    """M and N are the kernel's own: with `swap_ab`, they are the matmul's N and M."""

    tile_n: int
    mma_tiles: int = 1
    """The number of m64 MMA tiles that each warpgroup computes."""
    warpgroups: int = 2
    """The number of warpgroups that cooperate on one tile, each on its own rows."""
    pingpong: bool = False
    """True if two sets of warpgroups take tiles in turn: one runs its mainloop while the other runs its epilogue."""
    swap_ab: bool = False
    """True if the kernel computes the transposed result. That suits a small M, as tile_n can be 8 but tile_m cannot."""
    cluster_m: int = 1
    """The number of CTAs along M in a cluster. They share one tile of B, which TMA multicasts."""
    cluster_n: int = 1
    """The number of CTAs along N in a cluster. They share one tile of A."""
    split_k: int = 1
    """The number of CTAs that share one output tile, each summing a part of K. With TMA, they form a cluster."""
    b_swizzle_width: int = WIDEST_SWIZZLE
    """The width along N of B's swizzle pattern, and so of its TMA boxes, if B is N-major."""
    promotion_n: int = 0
    """With FP8 promotion, the number of columns that are multiplied and promoted at a time. Otherwise 0."""
    unroll: int = 1
    """The number of k-tiles in one iteration of a mainloop with promotion."""
    stages: int = 2
    """The number of k-tiles that the mainloop's pipeline holds in shared memory."""
    subtile_n: int = 8
    """The number of columns in an epilogue subtile."""
    epilogue_stages: int = 0
    """The number of subtiles of each tensor that a warp can stage. With 0, threads access global memory."""
    raster_swizzle: int = 8
    """The number of tiles along M that are visited before moving along N, so that a wave shares operands in L2."""
    m_tiles_per_cta: int = 1
    """The number of consecutive tiles along M that a CTA computes, with their columns' vectors held in registers."""
    even_shares: bool = False
    """True if, with spans of rows, each cluster takes an equally long run of consecutive tiles."""
    partitions: int = 1
    """Persistent clusters are split into this many sets. Each set visits every n-th group, and never sees the rest."""
    persistent_clusters: int | None = None
    """The number of clusters that stay resident and loop over the tiles. With None, each tile has its own cluster."""
    warpgroups_n: int = 1
    """The number of warpgroups side by side along N, each with its own columns. Only multi-stage kernels have two."""
    ctas_per_sm: int = 1
    """The number of CTAs of a multi-stage kernel that share an SM, so that one's mainloop hides another's epilogue."""
    atoms: Atoms = field(default=HOPPER, hash=False, repr=False)

    @property
    def tile_m(self) -> int:
        return self.atoms.mma_ss.m * self.mma_tiles * self.warpgroups

    @property
    def per_warpgroup(self) -> GemmConfig:
        """The configuration as each of the warpgroups along N sees it, with only its own columns in a tile."""
        return replace(self, tile_n=self.tile_n // self.warpgroups_n)

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k if self.atoms.has_tma else 1

    @property
    def has_multicast(self) -> bool:
        return self.cluster_m * self.cluster_n > 1

    @property
    def tiles_in_flight(self) -> int:
        """The number of tiles that a CTA works on at once."""
        return 2 if self.pingpong else 1

    @property
    def warps_per_tile(self) -> int:
        return self.atoms.mma_ss.warps * self.warpgroups

    @property
    def consumer_warpgroups(self) -> int:
        return self.warpgroups * self.warpgroups_n * self.tiles_in_flight

    @property
    def consumer_warps(self) -> int:
        return self.atoms.mma_ss.warps * self.consumer_warpgroups

    @property
    def subtiles(self) -> int:
        """The number of epilogue subtiles that each warp has in a tile."""
        return self.mma_tiles * self.tile_n // self.subtile_n

    def __str__(self) -> str:
        kind = "TMA" if self.atoms.has_tma else "staged"
        staging = f"{kind} epilogue of {self.epilogue_stages} x {self.subtile_n} columns"
        warp_tile = f"{self.tile_m // self.warps_per_tile} x {self.per_warpgroup.tile_n}"
        parts = [
            f"{self.tile_m} x {self.tile_n} tiles",
            *["A and B swapped"] * self.swap_ab,
            *["ping-pong" + " of two warpgroups each" * (self.warpgroups == 2)] * self.pingpong,
            *[f"{self.consumer_warps} warps of {warp_tile}"] * (not self.atoms.has_tma),
            *[f"{self.ctas_per_sm} CTAs per SM"] * (self.ctas_per_sm > 1),
            f"{self.stages} stages",
            *[f"clusters of {self.cluster_m} x {self.cluster_n}"] * self.has_multicast,
            *[f"{self.m_tiles_per_cta} M tiles per CTA"] * (self.m_tiles_per_cta > 1),
            *["even shares of tiles"] * self.even_shares,
            *[f"{self.partitions} scheduler partitions"] * (self.partitions > 1),
            *[f"B swizzled in {self.b_swizzle_width} columns"] * (self.b_swizzle_width != WIDEST_SWIZZLE),
            *[f"{self.promotion_n} columns promoted at a time"] * bool(self.promotion_n),
            *[f"split-K {self.split_k}"] * (self.split_k > 1),
            staging if self.epilogue_stages else "direct epilogue",
        ]
        return ", ".join(parts)
