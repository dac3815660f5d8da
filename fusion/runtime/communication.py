"""What `explain` says of a collective."""

from __future__ import annotations

from dataclasses import dataclass

from fusion.distributed.mesh import format_ranks


@dataclass(frozen=True)
class Collective:
    """One collective operation of a sharded plan."""

    kind: str
    """`all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all` or `send_recv`."""
    bytes_moved: int
    """The size of this rank's larger buffer. For `send_recv`, all that it sends and receives."""
    ranks: tuple[int, ...]
    op: str = ""
    """The reduction, if there is one."""

    def __str__(self) -> str:
        name = f"{self.kind} ({self.op})" if self.op else self.kind
        return f"{name} of {self.bytes_moved:,} bytes among ranks {format_ranks(self.ranks)}"
