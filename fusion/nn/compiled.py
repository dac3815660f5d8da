"""Runs fusion groups inside a `torch.compile` graph, with the same updates of delayed scaling as in eager."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fusion.nn.internals import may_change_before_backward, never_recompute
from fusion.nn.op_defs import OpDef
from fusion.nn.planning import OpTensors
from fusion.nn.quantized import is_symbolic
from fusion.nn.recording import record_compiled_call
from fusion.nn.running import MUTABLE, Hooks, parts_of, run
from fusion.nn.scaling import update_after_backward
from fusion.nn.tape import GRADIENT, Settings


def run_in_graph(
    op_defs: Sequence[OpDef], tensors: Sequence[OpTensors], settings: Settings, x: Tensor, dummy_wgrads: Sequence[int]
) -> Tensor:
    """The form of `run` that a graph calls. Dynamo does not enter this function, and only AOTAutograd traces it.

    The graph's backward pass may recompute its forward pass after the scales have been updated. So the forward pass
    works on copies of its scaling state, which are saved if a recomputation needs them.
    """
    copied, amaxes = [dict(op_tensors) for op_tensors in tensors], []
    for op_tensors in copied:
        for name, given in op_tensors.items():
            if f".{name}".endswith(MUTABLE):
                for each in parts_of(given):
                    may_change_before_backward(each)
            elif isinstance(given, Tensor) and name.endswith((".scale", ".amax")):
                op_tensors[name] = copy = given * 1  # Back ends would drop a clone.
                never_recompute(copy)
                amaxes += [(given, copy)] * name.endswith(".amax")
    y = run(op_defs, copied, settings, x, dummy_wgrads, Hooks() if is_symbolic(x) else _hooks_for_real_tensors(tensors))
    for amax, copy in amaxes:
        amax.copy_(copy)
    return y


def _hooks_for_real_tensors(tensors: Sequence[OpTensors]) -> Hooks:
    """Does the host's work of the custom ops, which never run if a back end calls Dynamo's graph without tracing it."""
    record_compiled_call(any(name.endswith(".scale") for op_tensors in tensors for name in op_tensors))
    scales = [scale for op_tensors in tensors if isinstance(scale := op_tensors.get(f"{GRADIENT}.scale"), Tensor)]

    def update() -> None:
        for scale in scales:
            update_after_backward(scale)

    return Hooks(update)
