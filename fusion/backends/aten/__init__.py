"""Evaluates a graph op by op in PyTorch: the reference for tests, and the fallback."""

from fusion.backends.aten.interpreter import evaluate_graph
from fusion.backends.interface import Backend

__all__ = ["ATEN", "evaluate_graph"]

ATEN = Backend(name="aten", follows_cpu_eager=True)
