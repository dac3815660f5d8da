"""The workspaces through which CTAs that share an output tile add up their parts of K, without a cluster."""

from __future__ import annotations

from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide
from fusion.ir.scalar import ONE, constant
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.nest import Axis


def arrival_counters(problem: GemmProblem, config: GemmConfig) -> Buffer:
    """For each warp's part of each tile, the number of CTAs that have written their partial sums of it."""
    tiles = ceil_divide(problem.m.extent, config.tile_m) * ceil_divide(problem.n.extent, config.tile_n)
    return Buffer("arrivals", DataType.Int32, GLOBAL, problem.contraction.batch.extent * tiles * config.consumer_warps)


def zero_counters(problem: GemmProblem, config: GemmConfig) -> Formulas:
    """The formulas of the kernel that runs first."""
    counters = arrival_counters(problem, config)
    axis = Axis("counter", counters.size)
    store = Store(counters, axis.index, constant(0, counters.dtype))
    return Formulas(axis, Axis("column", ONE), (store,), row_dims=(axis.extent,))
