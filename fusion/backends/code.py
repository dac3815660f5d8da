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
    maps: int = 0
    """The tensor maps that follow its other parameters. A kernel that has any needs sm_90a, and may start early."""


@dataclass(frozen=True)
class MapLayout:
    """A tensor map that lacks only the address of its tensor. Dims are innermost first, and the first is contiguous."""

    tensor: int
    """The position of its tensor among the kernel's."""
    start_bytes: int
    itemsize: int
    extents: tuple[int, ...]
    stride_bytes: tuple[int, ...]
    """Those of all dims but the first."""
    box: tuple[int, ...]
    """A row of 32, 64 or 128 bytes has the swizzle of that width. Any other has 16 bytes, or over 128."""
    rounds_to_tf32: bool = False


class CompileError(RuntimeError):
    """A compiler is missing, or refused a kernel."""
