"""Records compiled graphs as CUDA graphs, in torch's trees, which let a forward and a backward pass share memory."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import fx

from fusion.backends.registry import backend_for
from fusion.frontend.dynamo.compiled import CompiledGraph
from fusion.frontend.dynamo.importing.importer import Imported
from fusion.frontend.dynamo.internals import (
    TracingContext,
    cuda_graph_trees,
    first_uncapturable,
    has_saved_tensor_hooks,
    placeholder_info,
    tree_leaves,
)
from fusion.frontend.dynamo.nodes import example, op_name, written_inputs
from fusion.frontend.dynamo.ops.seeding import PUSH_SEED
from fusion.frontend.dynamo.running.wrapper import Boxed
from fusion.frontend.dynamo.subgraphs import READING_PREDICATES, higher_order_name


class Recorder:
    """Records the graphs of one capture by Dynamo. A backward pass is recorded only if its forward pass is."""

    def __init__(self, backend: str | None) -> None:
        self._backend = backend
        self._device: int | None = None
        self._has_met_hooks = False
        """Whether a forward pass has run under saved-tensor hooks. Neither pass is replayed from then on."""

    def forward(self, compiled: CompiledGraph, run: Boxed, *, is_inference: bool) -> Boxed:
        if compiled.imported.device.type != "cuda":
            return run
        if (obstacle := self._obstacle(compiled)) is not None:
            return warning_unrecorded(run, obstacle)
        self._device = compiled.imported.device.index
        static = TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
        replay = self._recorded(compiled, run, list(static), is_backward=False, is_inference=is_inference)

        def unless_hooked(arguments: list[Any]) -> Any:
            # A recording needs saved tensors to stay where they are. A checkpoint frees them; offloading moves them.
            if not self._has_met_hooks and has_saved_tensor_hooks():
                self._has_met_hooks = True
                _warn_unrecorded("a checkpoint or another hook takes its saved tensors")
            return run(arguments) if self._has_met_hooks else replay(arguments)

        return replay if is_inference else unless_hooked

    def backward(self, compiled: CompiledGraph, run: Boxed) -> Boxed:
        if self._device is None:
            return run

        def unrecorded(arguments: list[Any]) -> Any:
            # The forward pass's memory is held until the tree hears of a backward pass.
            cuda_graph_trees().get_manager(self._device, create_if_none_exists=True).set_to_running_backward()
            return run(arguments)

        if compiled.imported.device.type != "cuda":
            return unrecorded
        if (obstacle := self._obstacle(compiled)) is not None:
            return warning_unrecorded(unrecorded, obstacle)
        given = compiled.imported.graph.find_nodes(op="placeholder")
        saved = [position for position, node in enumerate(given) if not node.name.startswith(("tangents", "bwd_"))]
        replay = self._recorded(compiled, run, saved, is_backward=True, is_inference=False)
        return lambda arguments: (unrecorded if self._has_met_hooks else replay)(arguments)

    def _obstacle(self, compiled: CompiledGraph) -> str | None:
        """Why the graph cannot be recorded, if it cannot."""
        imported = compiled.imported
        if not backend_for(self._backend, imported.device).launches_on_gpu:
            return f"the {self._backend} back end reads results on the host"
        if (node := first_uncapturable(imported.graph)) is not None:
            return f"{op_name(node)} cannot be captured"
        if obstacle := next(filter(None, map(self._obstacle, compiled.subgraphs.values())), None):
            return obstacle
        for node in imported.graph.nodes:
            if (name := higher_order_name(node)) in READING_PREDICATES:
                return f"{name} reads its predicate on the host"
            if node.target is PUSH_SEED:
                return "a body that draws random numbers reads its seed on the host"
            value = example(node)
            if (
                isinstance(value, torch.Tensor)
                and value.device != imported.device
                and not _is_harmless_on_host(node, imported)
            ):
                return f"{node.name} is on {value.device}"
        return None

    def _recorded(self, compiled: CompiledGraph, run: Boxed, static: list[int], **kind: bool) -> Boxed:
        graph = compiled.imported.graph
        details = {
            "device_index": self._device,
            "stack_traces": [getattr(node, "stack_trace", None) for node in tree_leaves(graph.output_node().args)],
            "constants": tuple(
                x for node in graph.nodes if node.op == "get_attr" and torch.is_tensor(x := example(node))
            ),
            "placeholders": placeholder_info(graph),
            "mutated_input_idxs": written_inputs(graph),
        }
        recorded: Boxed | None = None

        def replay(arguments: list[Any]) -> Any:
            nonlocal recorded
            if recorded is None:  # Only real arguments tell which are sizes.
                recorded = cuda_graph_trees().cudagraphify_impl(run, arguments, static, **details, **kind)
            return recorded(arguments)

        return replay


def warning_unrecorded(run: Boxed, reason: str) -> Boxed:
    """Warns at the first call, and not at compile time, so that a graph which comes from a cache warns too."""
    pending = [reason]

    def warn_and_run(arguments: list[Any]) -> Any:
        while pending:
            _warn_unrecorded(pending.pop())
        return run(arguments)

    return warn_and_run


def _warn_unrecorded(reason: str) -> None:
    warnings.warn(f"fusion runs a graph without CUDA graphs, as {reason}", RuntimeWarning, stacklevel=1)


def _is_harmless_on_host(node: fx.Node, imported: Imported) -> bool:
    """Whether a CPU tensor does not prevent recording.

    Constants and sizes are the same in each replay, and attention keeps its seeds on the GPU when it is recorded.
    """
    if node.op == "get_attr" or node in imported.replayed:
        return example(node).dim() == 0 and all(user.op != "output" for user in node.users)
    neighbours = node.users if node.op == "placeholder" else node.all_input_nodes
    return (node.op == "placeholder" or bool(neighbours)) and all("attention" in op_name(each) for each in neighbours)
