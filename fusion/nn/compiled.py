"""Runs steps inside a graph of `torch.compile`, with the same steps of delayed scaling as outside one."""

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
    """`run`, as a graph calls it. Dynamo steps over this function, and only AOTAutograd looks into it.

    The graph's backward pass may recompute its forward pass after the scales have been updated. So the forward pass
    works on copies of its scaling state, which are saved if a recomputation needs them.
    """
    copied, amaxes = [dict(own) for own in tensors], []
    for own in copied:
        for name, given in own.items():
            if f".{name}".endswith(MUTABLE):
                for each in parts_of(given):
                    may_change_before_backward(each)
            elif isinstance(given, Tensor) and name.endswith((".scale", ".amax")):
                own[name] = copy = given * 1  # Back ends would drop a clone.
                never_recompute(copy)
                amaxes += [(given, copy)] * name.endswith(".amax")
    y = run(op_defs, copied, settings, x, dummy_wgrads, Hooks() if is_symbolic(x) else _hooks_for_real_tensors(tensors))
    for amax, copy in amaxes:
        amax.copy_(copy)
    return y


def _hooks_for_real_tensors(tensors: Sequence[OpTensors]) -> Hooks:
    """Stands in for the effects of the windows' custom ops, if a back end calls Dynamo's graph as it is."""
    record_compiled_call(any(name.endswith(".scale") for own in tensors for name in own))
    scales = [scale for own in tensors if isinstance(scale := own.get(f"{GRADIENT}.scale"), Tensor)]

    def update() -> None:
        for scale in scales:
            update_after_backward(scale)

    return Hooks(update)
