"""The tiles of a matmul, and who works on them."""

from __future__ import annotations

from dataclasses import dataclass

SLAB = 64
"""The rows that a warpgroup multiplies at once."""
WARP_ROWS = 16
GROUP_WARPS = 4
MAX_WIDTH = 256


@dataclass(frozen=True)
class Tiling:
    width: int
    """The columns of a tile."""
    slabs: int = 1
    """Those of one warpgroup."""
    groups: int = 2
    """The warpgroups that share a tile, and make a team."""
    teams: int = 1
    """Two take tiles in turn, so that the tensor cores work for one while the other is in its epilogue."""
    swapped: bool = False
    """Whether the result's columns are a tile's rows. A tile can be far narrower than it is high."""
    cluster: tuple[int, int] = (1, 1)
    """The tiles, down and across, of blocks that fetch their common operand once for all."""
    splits: int = 1
    """The blocks of a cluster that share one tile, each summing a part of K."""
    strip: int = SLAB
    """The columns in one box of a transposed right operand."""
    unit: int = 0
    """Where sums are promoted to FP32, the columns that are multiplied and promoted at a time."""
    unroll: int = 1
    """The steps along K in one pass of the loop."""
    stages: int = 2
    """The steps along K that the circular buffer holds."""
    chunk: int = 8
    """The columns that the epilogue takes at a time."""
    buffers: int = 0
    """The chunks of each tensor that a warp has room for in shared memory. With none, threads access global memory."""
    band: int = 8
    """How far tiles go down before they go across, so that those which run together share operands in L2."""
    stack: int = 1
    """The tiles, one below the other, that a block takes in a row. It keeps their columns' vectors in registers."""
    crews: int = 1
    """The clusters form so many, which take groups of rows in turn. Each cluster then looks at fewer groups."""
    clusters: int | None = None
    """How many stay resident and walk the tiles. With None, each tile has its own."""

    @property
    def height(self) -> int:
        return SLAB * self.slabs * self.groups

    @property
    def blocks(self) -> int:
        """Those of one cluster."""
        return self.cluster[0] * self.cluster[1] * self.splits

    @property
    def warps(self) -> int:
        """Those that multiply."""
        return GROUP_WARPS * self.warpgroups

    @property
    def warpgroups(self) -> int:
        """Those that multiply."""
        return self.groups * self.teams

    @property
    def pieces(self) -> int:
        """The chunks of a tile that fall to each warp."""
        return self.slabs * self.width // self.chunk

    def __str__(self) -> str:
        parts = [
            f"{'swapped ' * self.swapped}{self.height} x {self.width} tiles{' in two turns' * (self.teams > 1)}",
            f"{self.stages} stages",
            *[f"clusters of {self.cluster[0]} x {self.cluster[1]}"] * (self.cluster != (1, 1)),
            *[f"stacks of {self.stack}"] * (self.stack > 1),
            *[f"{self.crews} crews"] * (self.crews > 1),
            *[f"strips of {self.strip}"] * (self.strip != SLAB),
            *[f"{self.unit} columns promoted at a time"] * bool(self.unit),
            *[f"K in {self.splits} parts"] * (self.splits > 1),
            f"{self.buffers} x {self.chunk} columns staged" if self.buffers else "a direct epilogue",
        ]
        return ", ".join(parts)
