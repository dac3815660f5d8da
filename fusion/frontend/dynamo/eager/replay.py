"""Lets eager have the last word on a call that fails, so that it raises eager's error and leaves eager's writes.

Tracing merges all the writes to a tensor into one, so only the program as Dynamo captured it can stop between two.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusion.backends.code import CompileError
from fusion.backends.torch_internals import is_out_of_memory
from fusion.frontend.dynamo.failures import Failures
from fusion.frontend.dynamo.nodes import fence, first, sets_a_mode, traced_op, written_by_caller, written_inputs
from fusion.frontend.dynamo.ops.table import aten


def failing_in_eager(module: fx.GraphModule, expected: Exception, failures: Failures) -> Callable[..., Any]:
    """Runs Dynamo's graph as it is. That should raise, for the reason that `expected` gives."""

    def run(*arguments: Any) -> Any:
        results = _Unwinding(module).run(*arguments)
        failures.contradicted(expected)
        return results

    return run


def is_worth_replaying(graph: fx.Graph) -> bool:
    """Whether an ATen graph writes to an input, and has no effect that a second run would repeat."""
    has_effects = any(map(_has_effect, graph.nodes))
    return bool(written_inputs(graph) or written_by_caller(graph)) and not has_effects


def replaying_failures(compiled: Callable[..., Any], module: fx.GraphModule, failures: Failures) -> Callable[..., Any]:
    """Wraps a compiled graph so that a call which fails runs again in eager.

    The graph must make its checks before its writes, except for writes that can be repeated to no effect.
    """

    def run(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except (RuntimeError, IndexError) as error:
            if isinstance(error, CompileError) or is_out_of_memory(error):
                raise
            expected = error
        return failing_in_eager(module, expected, failures)(*arguments)

    return run


class _Unwinding(fx.Interpreter):
    """Runs a graph, and leaves the open `with` blocks after an error. A graph has each as two plain calls."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        try:
            return super().run_node(node)
        except Exception:
            for later in self.graph.nodes:
                if later > node and sets_a_mode(later) and all(x in self.env for x in later.all_input_nodes):
                    self.env[later] = super().run_node(later)
            raise


def _has_effect(node: fx.Node) -> bool:
    is_collective = getattr(node.target, "namespace", None) in ("_c10d_functional", "_dtensor")
    only_checks = traced_op(node) is aten._linalg_check_errors.default
    writes_early = node.target is fence and first(node).op == "placeholder"
    return is_collective or writes_early or (node.target is torch.ops.higher_order.with_effects and not only_checks)
