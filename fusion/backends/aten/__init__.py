"""Evaluates a graph op by op in PyTorch: the reference for tests, and the fallback."""

from fusion.backends.aten.interpreter import evaluate_graph

__all__ = ["evaluate_graph"]
