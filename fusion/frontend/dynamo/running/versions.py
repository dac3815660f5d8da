"""Lets autograd notice a write to a result whose memory is saved for the backward pass.

Autograd compares each saved tensor's version counter, which views share. But AOTAutograd hides from autograd that a
result is a view, by `_unsafe_view`, which starts a new counter. A write to it would change the gradients unnoticed.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from fusion.frontend.dynamo.internals import take_over_unsafe_views
from fusion.frontend.dynamo.nodes import base, has_memory, returned
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.running.wrapper import Boxed


def sharing_versions(run: Boxed, graph: fx.Graph, results: int) -> Boxed:
    """Wraps the function of a forward graph, so that what it saves in a result's memory has that result's version.

    The graph's outputs after the first `results` are what is saved.
    """
    tensors = {place: x for place, x in enumerate(returned(graph)) if isinstance(x, fx.Node) and has_memory(x)}
    memories = {place: base(x) for place, x in tensors.items() if base(x).op == "call_function"}
    owners = {memory: place for place, memory in memories.items() if place < results}
    pairs = [(place, owners[memory]) for place, memory in memories.items() if place >= results and memory in owners]
    hidden = take_over_unsafe_views({owner for _, owner in pairs}, results) if pairs else ()
    pairs = [(place, owner) for place, owner in pairs if owner in hidden or tensors[place] is not tensors[owner]]

    def run_sharing_versions(arguments: list[Any]) -> Any:
        outputs = list(run(arguments))
        for place in hidden:
            outputs[place] = aten._unsafe_view.default(outputs[place], outputs[place].shape)
        for place, owner in pairs:
            saved, result = outputs[place], outputs[owner]
            if saved.untyped_storage() is result.untyped_storage():  # A kernel may have stored each by itself.
                outputs[place] = _with_version_of(result, saved)
        return outputs

    return run_sharing_versions if pairs else run


def _with_version_of(result: Tensor, saved: Tensor) -> Tensor:
    """`saved` with the version counter of `result`. It keeps its own type, layout and lazy conjugation."""
    alias = result.detach()
    alias.data = saved
    return alias
