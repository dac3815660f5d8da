"""The job table: the parameter of a kernel that runs many jobs, with an array for each parameter of one job.

It is passed by value, so a launch allocates and copies nothing on the device, and a CUDA graph can capture it.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from fusion.ir.values import Pointer, Struct, Value

MAX_PARAMETER_BYTES = 32764
CAPACITIES = (8, 32, 256, 1024)
"""The numbers of rows that a table can have, each a kernel of its own. As multiples of 8 they need no padding."""


def capacity_for(jobs: int, parameters: int) -> int | None:
    """The smallest capacity that holds the jobs, or else the largest that can be passed. None if none can."""
    fitting = [rows for rows in CAPACITIES if rows * (8 * parameters + 4) <= MAX_PARAMETER_BYTES]
    return next((rows for rows in fitting if rows >= jobs), max(fitting, default=None))


@dataclass(frozen=True)
class JobTable:
    """The layout of a job table. Its columns are the tensors, the values, the sizes, and each job's first block."""

    capacity: int
    names: tuple[str, ...]
    formats: str
    """One `struct` format character a column."""
    fixed: int
    """The number of trailing columns that do not change from call to call."""

    def columns(self, arguments: Sequence[Value]) -> Struct:
        """Cuts a flat list of arguments, which lists one column after another, into named columns."""
        jobs, extra = divmod(len(arguments), len(self.names))
        if extra or not 1 <= jobs <= self.capacity:
            raise TypeError(f"{len(arguments)} arguments are not 1 to {self.capacity} jobs of {len(self.names)} each")
        return Struct(tuple((name, list(arguments[n * jobs : (n + 1) * jobs])) for n, name in enumerate(self.names)))

    def encode(self, columns: Struct) -> bytes:
        """The bytes that the kernel reads. Unused rows are all ones, so their first block lies beyond the grid."""
        parts = []
        for name, kind in zip(self.names, self.formats, strict=True):
            column = columns[name]
            assert isinstance(column, list)
            cells = struct.pack(f"{len(column)}{kind}", *(x.address if isinstance(x, Pointer) else x for x in column))
            parts.append(cells.ljust(self.capacity * struct.calcsize(kind), b"\xff"))
        return b"".join(parts)

    def template(self, fixed: Sequence[int]) -> tuple[bytes, str]:
        """The table with only its fixed columns filled in, and the format that writes the others over it."""
        jobs, varying = len(fixed) // self.fixed, self.formats[: -self.fixed]
        refill = "".join(f"{jobs}{kind}{(self.capacity - jobs) * struct.calcsize(kind)}x" for kind in varying)
        return self.encode(self.columns([*[0] * (jobs * len(varying)), *fixed])), refill
