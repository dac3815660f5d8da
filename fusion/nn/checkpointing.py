"""`checkpoint`: activation checkpointing that changes no result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.compiler import is_compiling

from fusion.nn.internals import open_checkpoints, with_side_effects
from fusion.nn.recording import open_recordings, record_tracker
from fusion.nn.scaling import Slots
from fusion.nn.thread_state import Log, this_thread

Result = TypeVar("Result")
_Exported: TypeAlias = list[list[Tensor]]
"""For each snapshot that a traced function took, its table, and then the state's history if that is a new tensor."""

_TORCH_OPTIONS = ("preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


def checkpoint(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Returns `function(*args, **kwargs)`, and computes its activations again in the backward pass to save memory.

    Results, gradients, random draws and scaling state are those of a plain call, bit for bit. It takes the options of
    `torch.utils.checkpoint.checkpoint`, and `get_rng_state_tracker` for a tracker that is no `CudaRNGStatesTracker`.
    `use_reentrant` changes nothing: a nested backward pass would add up gradients in another order, so none is run.
    """
    if not callable(function):
        raise TypeError(f"checkpoint takes a function first, but was given a {type(function).__name__}")
    options = {name: kwargs.pop(name) for name in _TORCH_OPTIONS if name in kwargs}
    get_tracker = kwargs.pop("get_rng_state_tracker", None)
    kwargs.pop("use_reentrant", None)
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    count, names = len(args), list(kwargs)

    def wrapped(*values: Any) -> tuple[Result, _Exported | None]:
        """Takes all arguments by position, the only place where torch looks for tensors and their generators."""

        def call() -> Result:
            return function(*values[:count], **dict(zip(names, values[count:])))

        return _traced(call) if is_compiling() else (_eager(call, get_tracker), None)

    thread = this_thread()
    outer, exports = thread.snapshots, thread.exports_state
    result, exported = torch.utils.checkpoint.checkpoint(
        wrapped, *args, *kwargs.values(), use_reentrant=False, **options
    )
    if exported is not None:
        with_side_effects(_import_state, exported, outer, exports)
    return result  # type: ignore[no-any-return]


def _eager(call: Callable[[], Result], get_tracker: Callable[[], Any] | None) -> Result:
    """Runs a checkpoint's function outside a trace.

    The first pass and the recomputation both take snapshots, so that compiled code in the function runs the same graph
    in both.
    """
    is_first_pass = any(not each.is_reentrant for each in open_checkpoints())
    recording = open_recordings()[0] if is_first_pass else None
    if recording is not None:
        recording.follows_compiled_code = True
    if get_tracker is not None:
        record_tracker(get_tracker())
    thread = this_thread()
    outer, thread.snapshots = thread.snapshots, Log()
    try:
        return call()
    finally:
        snapshots = thread.snapshots.items()
        thread.snapshots = outer and Log(snapshots, outer)
        if recording is not None:
            recording.scaling.update(reversed(snapshots))


def _traced(call: Callable[[], Result]) -> tuple[Result, _Exported]:
    """Runs a checkpoint's function under Dynamo, and returns the snapshots' tensors with its result.

    Dynamo traces the function as a subgraph, and a tensor that outlives a subgraph must be one of its results.
    """
    with_side_effects(_start_snapshots)
    result = call()
    thread = this_thread()
    assert thread.snapshots is not None
    # An update replaces a history with a new tensor if its recipe wants another length.
    return result, [
        [table] + [each.past] * (len(table) != 2 + len(each.past)) for each, table in thread.snapshots.items()
    ]


def _start_snapshots() -> None:
    thread = this_thread()
    thread.snapshots, thread.exports_state = Log(), True


def _import_state(exported: _Exported, outer: Log[tuple[Slots, Tensor]] | None, exports: bool) -> None:
    """Replaces the tensors that a subgraph left in this thread's state and in the scaling states with its results."""
    thread = this_thread()
    assert thread.snapshots is not None
    snapshots = []
    for (slots, _), tensors in zip(thread.snapshots.items(), exported):
        snapshots.append((slots, tensors[0]))
        if len(tensors) > 1:
            slots.past = tensors[1]
    thread.snapshots, thread.exports_state = None if outer is None else Log(snapshots, outer), exports
