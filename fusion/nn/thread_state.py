"""The state that a thread keeps between calls of operations: its recipe, and the scales that await an update."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from fusion.nn.internals import with_side_effects
from fusion.nn.recipes import Recipe
from fusion.nn.scaling import Slots, Update
from fusion.nn.schemes import Scheme

Item = TypeVar("Item")


class Mode(NamedTuple):
    """What the innermost `autocast` has set."""

    recipe: Recipe | None = None
    """The active recipe, or None if nothing is quantised or calibrated."""
    enabled: bool = False
    calibrating: bool = False
    update: Update | None = None
    """The update that computes new scales from the amax history. Only delayed scaling has one."""


class WeightInit(NamedTuple):
    """What the innermost `quantized_model_init` has set. `torch.save` of a layer pickles this class by its path."""

    scheme: Scheme
    keeps_initial_values: bool


class Log(Generic[Item]):
    """An immutable sequence, as a linked list. Dynamo would guard on a list's length, and recompile for each layer."""

    def __init__(self, latest: Sequence[Item] = (), earlier: Log[Item] | None = None) -> None:
        self._latest, self._earlier = latest, earlier

    def items(self) -> list[Item]:
        """All its items, the oldest first."""
        links = [self]
        while (earlier := links[-1]._earlier) is not None:
            links.append(earlier)
        return [item for link in reversed(links) for item in link._latest]


class ThreadState:
    """All that `autocast`, `quantized_model_init` and `checkpoint` keep for one thread."""

    def __init__(self) -> None:
        self.mode = Mode()
        self.weight_init: WeightInit | None = None
        self.depth = 0
        """The number of `autocast` contexts that are open."""
        self.pending: Log[Slots] = Log()
        """The scaling states that are updated when the outermost `autocast` ends."""
        self.snapshots: Log[tuple[Slots, Tensor]] | None = None
        """Inside `checkpoint`, the scaling states that its function has used, each with its `table` before that use."""
        self.exports_state = False
        """True while Dynamo traces the function of a `checkpoint`, which returns any tensor that it gives a `Slots`."""
        self.has_nested_backward = False
        """True while a reentrant checkpoint recomputes, as it then runs a backward pass inside the program's own."""


class _Local(threading.local):
    """Holds a thread's `ThreadState`, because Dynamo loses writes to a thread-local's own attributes."""

    def __init__(self) -> None:
        self.state = ThreadState()


_LOCAL = _Local()


def this_thread() -> ThreadState:
    return _LOCAL.state


def changing_state(function: Callable[..., Item], *args: Any) -> Item:
    """Calls a function that may store new tensors in scaling state.

    Inside a checkpoint's subgraph, that is safe only for `fusion.nn.checkpoint`, which returns the new tensors from the
    subgraph. Under torch's checkpoint, Dynamo refuses the write and runs the checkpoint eagerly.
    """
    if this_thread().exports_state:
        return with_side_effects(function, *args)
    return function(*args)  # If Dynamo refuses this inside torch's checkpoint, use fusion.nn.checkpoint.
