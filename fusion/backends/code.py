"""What a printer hands to a compiler and a launcher."""

from dataclasses import dataclass

from fusion.backends.table import Table


@dataclass(frozen=True)
class KernelCode:
    """The text of one kernel, and the parts of its launch that the text fixes."""

    name: str
    source: str
    parameters: str
    """One `struct` format character a parameter: `P` for a tensor, else one of `?iqQfd`. A table is an `s`."""
    block: tuple[int, int, int]
    cluster: int = 1
    """Blocks in a cluster, along the grid's x dimension."""
    shared_bytes: int = 0
    table: Table | None = None
    """The layout of its one parameter, if it runs many jobs."""
    grain: int = 1
    """On a CPU, the fewest blocks that are worth a thread."""


class CompileError(RuntimeError):
    """A compiler is missing, or refused a kernel."""
