"""`autocast`: the recipe that this thread's operations quantise with."""

from __future__ import annotations

import torch.distributed as dist
from torch.compiler import is_compiling

from fusion.nn.internals import with_side_effects
from fusion.nn.recipes import DelayedScaling, Recipe
from fusion.nn.recording import open_recordings
from fusion.nn.scaling import Slots, Update, update_all
from fusion.nn.thread_state import Log, Mode, changing_state, this_thread

_DEFAULT = DelayedScaling()


class autocast:
    """Quantises the operations inside with `recipe`. Their backward passes use it too, even outside the context.

    With `calibrating` and not `enabled`, nothing is quantised, but delayed scaling learns its scales.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: dist.ProcessGroup | None = None,
    ) -> None:
        if recipe is not None and not isinstance(recipe, Recipe):
            raise TypeError(f"recipe must be a recipe of fusion.nn, but is of type {type(recipe).__name__}")
        recipe = _DEFAULT if recipe is None else recipe
        update = Update(recipe, amax_reduction_group) if isinstance(recipe, DelayedScaling) else None
        self._mode = Mode(recipe, not enabled, update) if enabled or calibrating else Mode()
        self._outer: list[Mode] = []

    def __enter__(self) -> None:
        if not is_compiling():
            open_recordings()  # A checkpoint around this context recomputes in the mode that is outside it.
        with_side_effects(self._enter)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with_side_effects(self._exit)
        if this_thread().depth == 0:
            changing_state(update_all, with_side_effects(_take_pending))

    def _enter(self) -> None:
        thread = this_thread()
        self._outer.append(thread.mode)
        thread.mode = self._mode
        thread.depth += 1

    def _exit(self) -> None:
        thread = this_thread()
        thread.mode = self._outer.pop()
        thread.depth -= 1


def _take_pending() -> list[tuple[Slots, Update]]:
    """Empties the log of states that await their update, and gives each of them once."""
    thread = this_thread()
    pending, thread.pending = thread.pending.items(), Log()
    taken = []
    for each in pending:
        if each.update is not None:
            taken.append((each, each.update))
            each.update = None
    return taken


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: dist.ProcessGroup | None = None,
) -> autocast:
    """`autocast`, under Transformer Engine's older name and arguments."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)
