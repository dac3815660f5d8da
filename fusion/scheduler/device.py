"""What the schedulers know of a GPU, or of a CPU."""

import math
from dataclasses import dataclass

WARP = 32
MAX_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
REGISTERS_PER_SM = 65536
SM_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)
"""These sizes give the driver's counts of resident clusters on an H200. Its other 8 multiprocessors hold only pairs."""


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    sm_count: int
    threads_per_sm: int
    shared_bytes: int
    """The most shared memory that one block can have."""

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def max_cluster(self) -> int:
        """The largest cluster that is sure to launch."""
        return 8 if self.capability >= (9, 0) else 1

    def resident_blocks(self, threads: int, registers: int) -> int:
        """How many blocks of this size one multiprocessor holds at a time. Each quarter of it has its own registers."""
        warps = min(4 * (REGISTERS_PER_SM // 4 // (WARP * 8 * math.ceil(registers / 8))), self.threads_per_sm // WARP)
        return min(warps // math.ceil(threads / WARP), 32)

    def usable_sms(self, cluster: int) -> int:
        """A cluster stays within one group of multiprocessors, and large ones leave a few in each group unused."""
        in_groups = sum(group // cluster * cluster for group in SM_GROUPS)
        return self.sm_count if cluster <= 2 else self.sm_count * in_groups // H100.sm_count


@dataclass(frozen=True)
class Processor:
    name: str
    lanes: int
    """The floats in one vector register."""
    cores: int


H100 = Device("NVIDIA H100", (9, 0), sm_count=132, threads_per_sm=2048, shared_bytes=227 << 10)
"""The GPU that is described where there is none: to the emulator, and to `explain`."""
