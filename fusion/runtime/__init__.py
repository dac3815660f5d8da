"""Turns a graph and a call into a plan, compiles the plan's kernels, and runs it."""

from fusion.runtime.executor import BACKENDS, Executor
from fusion.runtime.report import Report
from fusion.runtime.stats import Stats, stats

__all__ = ["BACKENDS", "Executor", "Report", "Stats", "stats"]
