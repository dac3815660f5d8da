"""Makes a checkpoint's recomputation start from the state that its first pass started from.

Torch restores only its own generators and `torch.autocast`. So the first use of `fusion.nn` in a checkpointed function
wraps that checkpoint's recomputation in a `Recording`, which also restores the recipe, the scales and the RNG trackers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fusion.backends.torch_internals import after_backward
from fusion.gemm.settings import BACKEND, backend
from fusion.nn.internals import Checkpoint, open_checkpoints, unseen_by_modes
from fusion.nn.scaling import PENDING_GRADIENTS, Slots
from fusion.nn.thread_state import Log, this_thread


class Recording:
    """Replaces a checkpoint's recomputation. A call recomputes in the state of the first pass, and changes no state."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.scaling: dict[Slots, Tensor] = {}
        """The `table` of each scaling state, before the function first used it."""
        self.trackers: dict[Any, dict[str, Tensor]] = {}
        """The states of each RNG tracker, before the function first used it."""
        self.initialized: list[Any] = []
        """The operations whose parameters the first pass made, with random numbers that a recomputation must skip."""
        self.follows_compiled_code = False
        """True for `fusion.nn.checkpoint`, which also learns what scaling state compiled code has used."""
        self.hides_gradients = checkpoint.hides_gradients
        self._recompute, self._is_reentrant = checkpoint.recompute, checkpoint.is_reentrant
        thread = this_thread()
        self._mode, self._depth, self._backend = thread.mode, thread.depth, BACKEND.get()
        self._is_nested = thread.has_nested_backward

    def __call__(self, *args: Any) -> Any:
        if self._is_reentrant and not self._is_nested:
            after_backward(PENDING_GRADIENTS.flush)  # The nested backward passes leave this to the program's own.
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._thread_as_recorded())
            stack.enter_context(backend(self._backend))
            for slots, table in self.scaling.items():
                stack.enter_context(slots.replaced_by(table))
            for tracker, states in self.trackers.items():
                stack.callback(tracker.set_states, tracker.get_states())
                tracker.set_states(dict(states))
            for op in self.initialized:
                op.repeats_init = True
                stack.callback(setattr, op, "repeats_init", False)
            return self._recompute(*args)

    @contextlib.contextmanager
    def _thread_as_recorded(self) -> Iterator[None]:
        thread = this_thread()
        current = dict(vars(thread))
        thread.mode, thread.depth, thread.pending, thread.snapshots = self._mode, self._depth, Log(), None
        thread.has_nested_backward = self._is_reentrant or self._is_nested
        try:
            yield
        finally:
            vars(thread).update(current)


def open_recordings() -> list[Recording]:
    """The recordings of the checkpoints around the caller. Any that has none yet starts one now."""
    recordings = []
    for checkpoint in open_checkpoints():
        if not isinstance(recording := checkpoint.recompute, Recording):
            checkpoint.replace_recompute(recording := Recording(checkpoint))
        recordings.append(recording)
    return recordings


def record_scaling(states: Sequence[Slots]) -> None:
    """Tells the checkpoints around the caller that it is about to use these scaling states."""
    for recording in open_recordings():
        if new := [each for each in states if each not in recording.scaling]:
            with unseen_by_modes():
                recording.scaling.update({each: each.table() for each in new})


def record_tracker(tracker: Any) -> None:
    """Tells the checkpoints around the caller that it is about to draw from this RNG tracker."""
    for recording in open_recordings():
        recording.trackers.setdefault(tracker, tracker.get_states())


def record_compiled_call(is_delayed: bool) -> None:
    """Tells the checkpoints around the caller that compiled code runs operations, whose states it cannot name."""
    recordings = open_recordings()
    if is_delayed and not all(each.follows_compiled_code for each in recordings):
        raise RuntimeError(
            "torch.utils.checkpoint cannot recompute compiled fusion.nn operations under delayed scaling, "
            "as their scales change after the first pass; use fusion.nn.checkpoint in its place"
        )
