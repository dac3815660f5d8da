"""The sizes and limits of a GPU or a CPU, as the schedulers and the planner see them."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, replace

WARP = 32
WARPGROUP = 4 * WARP
MAX_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
REGISTERS_PER_SM = 65536
RESERVED_SHARED_BYTES = 1 << 10
"""The shared memory that the driver takes for each block."""
LINE_BYTES = 128
SECTOR_BYTES = 32
"""L2 serves a cache line in sectors of this size."""
MIN_BLOCK_BYTES = 6 << 10
"""The least that a block must move to keep memory busy. In a dependent launch, an H200 starts one block in 1.2 ns."""
SMS_PER_GPC = (18, 18, 16, 16, 16, 16, 16, 8)
"""GPC sizes that reproduce the driver's counts of resident clusters on an H200. Its other 8 SMs hold only pairs."""


@dataclass(frozen=True)
class Device:
    """An NVIDIA GPU."""

    name: str
    capability: tuple[int, int]
    sm_count: int
    threads_per_sm: int
    shared_bytes: int
    """The most shared memory that one block can have."""
    is_limited: bool = False
    """True if `sm_count` is a user's limit. Blocks then spread over idle SMs, so a kernel must not launch more."""

    max_grid = MAX_GRID

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def max_cluster(self) -> int:
        """The largest cluster that is sure to launch."""
        return 8 if self.capability >= (9, 0) else 1

    @property
    def has_vector_atomics(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def has_dependent_launch(self) -> bool:
        """True if a kernel may start before the previous one has ended, and wait for it with `griddepcontrol`."""
        return self.capability >= (9, 0)

    @property
    def has_fp8(self) -> bool:
        """True if there are instructions that convert and multiply FP8."""
        return self.capability >= (8, 9)

    @property
    def has_wgmma(self) -> bool:
        return self.capability == (9, 0)

    @property
    def register_margin(self) -> int:
        """The registers that a crowded loop should leave spare. From sm_100 on, ptxas needs more for the same code."""
        return 8 if self.capability >= (10, 0) else 0

    def with_sm_count(self, sm_count: int) -> Device:
        """The same GPU, for kernels that may occupy only `sm_count` SMs."""
        return replace(self, sm_count=sm_count, is_limited=self.is_limited or sm_count < self.sm_count)

    def resident_blocks(self, threads: int, registers: int) -> int:
        """The number of blocks that one SM holds at a time. Each of its four sub-partitions has its own registers."""
        warps = min(4 * (REGISTERS_PER_SM // 4 // (WARP * 8 * math.ceil(registers / 8))), self.threads_per_sm // WARP)
        return min(warps // math.ceil(threads / WARP), 32)

    def shared_bytes_for_each(self, blocks: int) -> int:
        """The most shared memory that a block can have, if this many are to share an SM."""
        return (self.shared_bytes + RESERVED_SHARED_BYTES) // blocks - RESERVED_SHARED_BYTES

    def is_launch_bound(self, blocks: int, block_bytes: float) -> bool:
        """True if a grid takes longer to start its blocks than to move their bytes, and both times matter."""
        return blocks > 8 * self.sm_count and block_bytes < MIN_BLOCK_BYTES

    def usable_sms(self, cluster: int) -> int:
        """The SMs that clusters of this size can fill. A cluster stays in one GPC, so large ones leave some idle."""
        in_gpcs = sum(sms // cluster * cluster for sms in SMS_PER_GPC)
        return self.sm_count if cluster <= 2 else self.sm_count * in_gpcs // H100.sm_count


@dataclass(frozen=True)
class Processor:
    """A CPU. Its block is a piece of work for one thread, so it has no shared memory, clusters or limit on a grid."""

    name: str
    lanes: int
    """The number of floats in one vector register."""
    cores: int

    shared_bytes = 0
    max_cluster = 1
    max_grid = (sys.maxsize,) * 3

    def with_sm_count(self, sm_count: int) -> Processor:
        """A limit on SMs does not apply to a CPU."""
        return self


H100 = Device("NVIDIA H100", (9, 0), sm_count=132, threads_per_sm=2048, shared_bytes=227 << 10)
"""The GPU that the emulator imitates, and that `explain` describes for CPU tensors, unless `arch` names another."""
A100 = Device("NVIDIA A100", (8, 0), sm_count=108, threads_per_sm=2048, shared_bytes=163 << 10)
RTX_3090 = Device("NVIDIA RTX 3090", (8, 6), sm_count=82, threads_per_sm=1536, shared_bytes=99 << 10)
L40S = Device("NVIDIA L40S", (8, 9), sm_count=142, threads_per_sm=1536, shared_bytes=99 << 10)
B200 = Device("NVIDIA B200", (10, 0), sm_count=148, threads_per_sm=2048, shared_bytes=227 << 10)
RTX_5090 = Device("NVIDIA RTX 5090", (12, 0), sm_count=170, threads_per_sm=1536, shared_bytes=99 << 10)

DESCRIBED_GPUS = {each.arch: each for each in (A100, RTX_3090, L40S, H100, B200, RTX_5090)}
"""One GPU for each value of the `arch` option."""
