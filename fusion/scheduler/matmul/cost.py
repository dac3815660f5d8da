"""Estimates, in cycles, how long a tiling takes, and how long cuBLAS and a separate kernel would."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from fusion.ir.dtypes import DataType
from fusion.ir.ops import OPS
from fusion.ir.scalar import walk
from fusion.scheduler.access import ceil_div
from fusion.scheduler.device import Device
from fusion.scheduler.matmul.boxes import ROW_BYTES
from fusion.scheduler.matmul.tiling import Oriented, Tiling
from fusion.scheduler.schedule import expressions

# Bytes a cycle: for the whole device, and then for one multiprocessor.
DRAM = 1800
L2 = 4000
INTAKE = 56
SHARED = 128

LAUNCH = 3500
FETCH_LATENCY = 1300
EXCHANGE = 1500


@dataclass(frozen=True)
class Sizes:
    batch: int
    rows: int
    columns: int
    depth: int

    @property
    def swapped(self) -> Sizes:
        return Sizes(self.batch, self.columns, self.rows, self.depth)

    @property
    def points(self) -> int:
        return self.batch * self.rows * self.columns


@dataclass(frozen=True)
class Epilogue:
    """What one point of the result costs."""

    instructions: float
    loaded_bytes: int
    stored_bytes: int


@functools.lru_cache(maxsize=1024)
def epilogue_of(work: Oriented) -> Epilogue:
    data = [x for x in walk(expressions(work.stores)) if x.dtype is not DataType.Index]
    calls = (x for x in data if x.op == "intrinsic" or (x.op in OPS and OPS[x.op].code[0].isalpha()))
    weights = (40 if str(x.attr).startswith(("uniform", "normal")) else 5 for x in calls)
    instructions = sum(x.op not in ("const", "symbol", "read") for x in data) + sum(weights)
    stored = sum(each.buffer.dtype.itemsize for each in work.stores)
    return Epilogue(instructions, sum(x.dtype.itemsize for x in work.loads), stored)


def cycles(work: Oriented, tiling: Tiling, sizes: Sizes, device: Device) -> float:
    """`sizes` are as the tile sees them."""
    down, across = tiling.cluster
    left, right, epilogue = tiling.height * len(work.left), tiling.width * len(work.right), epilogue_of(work)
    tiles = sizes.batch * ceil_div(sizes.rows, tiling.height * down) * ceil_div(sizes.columns, tiling.width * across)
    resident = device.usable_sms(tiling.blocks) // tiling.blocks
    waves, busy = ceil_div(tiles, resident), min(tiles, resident) * tiling.blocks
    step = max(
        left * right / 32,
        (left * (64 + right) * 2 + work.stage_bytes(tiling)) / SHARED * 0.9,
        work.stage_bytes(tiling) / INTAKE,
        (left / across + right / down) * ROW_BYTES * busy / L2,
        FETCH_LATENCY / (tiling.stages - 1),
    )
    loop = step * ceil_div(ceil_div(sizes.depth, work.step), tiling.splits)
    moved = epilogue.loaded_bytes + epilogue.stored_bytes
    ending = tiling.height * tiling.width * (epilogue.instructions / 100 + moved / (48 if tiling.buffers else 16))
    ending += (EXCHANGE + left * right / 8) * (tiling.splits > 1)
    busy_time = (
        waves * (loop + ending) if tiling.teams == 1 else waves * max(loop, (loop + 2 * ending) / 2) + 2 * ending
    )
    operands = sizes.batch * sizes.depth * (sizes.rows * len(work.left) + sizes.columns * len(work.right))
    memory_time = (operands * work.dtype.itemsize + sizes.points * moved) / DRAM
    return LAUNCH + (busy_time**4 + memory_time**4) ** 0.25


def separate_cycles(work: Oriented, sizes: Sizes, spared_bytes: int) -> float:
    """A pointwise kernel for the epilogue. Each point moves `spared_bytes` fewer if it joins a kernel that runs anyway."""
    epilogue = epilogue_of(work)
    moved = len(work.contraction.sums) * work.dtype.itemsize + epilogue.loaded_bytes + epilogue.stored_bytes
    return LAUNCH * (not spared_bytes) + sizes.points * (moved - spared_bytes) / DRAM
