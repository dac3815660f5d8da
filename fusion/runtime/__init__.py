"""Turns a graph and a call into a plan, compiles the plan's kernels, and runs it."""

from fusion.backends.registry import arch_for, checked_backend
from fusion.runtime.executor import Executor, Failure
from fusion.runtime.kernels import Builds
from fusion.runtime.report import Fallback, Report
from fusion.runtime.stats import Stats, stats
from fusion.runtime.stored_plans import PlanStore
from fusion.scheduler.partition.dispatch import ALWAYS_GENERATED, checked_matmul

__all__ = [
    "ALWAYS_GENERATED",
    "Builds",
    "Executor",
    "Failure",
    "Fallback",
    "PlanStore",
    "Report",
    "Stats",
    "arch_for",
    "checked_backend",
    "checked_matmul",
    "stats",
]
