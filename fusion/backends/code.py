"""What a printer hands to a compiler and a launcher."""

from dataclasses import dataclass, field

from fusion.backends.job_table import JobTable


@dataclass(frozen=True)
class KernelCode:
    """The source of one kernel, and the launch parameters that the source fixes."""

    name: str
    source: str
    parameters: str
    """One `struct` format character a parameter: `P` for a tensor, `s` for a job table, or one of `?iqQfd`."""
    block: tuple[int, int, int]
    cluster: int = 1
    """The number of blocks in a cluster, which lie along the grid's x dimension."""
    shared_bytes: int = 0
    table: JobTable | None = None
    """The layout of the only parameter of a kernel that runs many jobs."""
    grain: int = 1
    """On a CPU, the fewest blocks that are worth starting a thread for."""
    maps: int = 0
    """The number of TMA tensor maps, which follow the other parameters. With any, it is compiled for sm_90a."""
    starts_early: bool = False
    """Whether it calls `griddepcontrol_wait`, and so is launched with programmatic dependent launch."""
    steady: tuple[int, ...] = field(default=(), compare=False)
    """The positions of the tensors that it may load before that wait. Kernels of one source are equal all the same."""
    written: tuple[int, ...] = ()
    """The positions of the tensors that it writes. In a job table, positions count columns."""


@dataclass(frozen=True)
class TensorMapLayout:
    """All of a TMA tensor map but its tensor's address. Dims are innermost first, and the first is contiguous."""

    tensor: int
    """The position of the tensor among the kernel's tensor parameters."""
    start_bytes: int
    itemsize: int
    extents: tuple[int, ...]
    stride_bytes: tuple[int, ...]
    """The strides of all dims but the first."""
    box: tuple[int, ...]
    """The extents of one TMA box. If `is_swizzled`, its rows have 16, 32, 64 or 128 bytes, or over 128."""
    rounds_to_tf32: bool = False
    is_swizzled: bool = True
    """Whether rows of 32, 64 or 128 bytes are swizzled in shared memory. Other rows never are."""


class CompileError(RuntimeError):
    """A compiler is missing, or refused a kernel."""
