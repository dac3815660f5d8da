"""`autocast` and `quantized_model_init`: the recipes that this thread's operations and new weights take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch.distributed as dist
from torch.compiler import is_compiling

from fusion.nn.internals import with_side_effects
from fusion.nn.recipes import DelayedScaling, Recipe, recipe_or_default
from fusion.nn.recording import open_recordings
from fusion.nn.scaling import Slots, Update, update_all
from fusion.nn.thread_state import Log, Mode, WeightInit, changing_state, this_thread


class autocast:
    """Quantises the operations inside with `recipe`. Their backward passes use it too, even outside the context.

    With `calibrating`, delayed scaling learns its scales even if gradients are off, or if nothing is quantised.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: dist.ProcessGroup | None = None,
    ) -> None:
        recipe = recipe_or_default(recipe)
        update = Update(recipe, amax_reduction_group) if isinstance(recipe, DelayedScaling) else None
        self._mode = Mode(recipe, enabled, calibrating, update) if enabled or calibrating else Mode()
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


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Makes the linear layers that are built inside hold their weights quantised, as `recipe` quantises weights.

    With `preserve_high_precision_init_val`, each weight's `get_high_precision_init_val()` returns its initial values
    before rounding, on the CPU, until its `clear_high_precision_init_val()` is called.
    """
    thread, init = this_thread(), WeightInit(recipe_or_default(recipe).schemes()[1], preserve_high_precision_init_val)
    outer, thread.weight_init = thread.weight_init, init if enabled else None
    try:
        yield
    finally:
        thread.weight_init = outer


fp8_model_init = quantized_model_init
