"""`autocast`: the recipe that this thread's operations quantise with."""

from __future__ import annotations

import threading
from typing import NamedTuple

import torch
import torch.distributed as dist

from fusion.nn.recipes import DelayedScaling, Recipe
from fusion.nn.scaling import Pending


class Mode(NamedTuple):
    recipe: Recipe | None = None
    """None where nothing is quantised or calibrated."""
    calibrating: bool = False
    group: dist.ProcessGroup | None = None


class _State(threading.local):
    def __init__(self) -> None:
        self.mode = Mode()
        self.depth = 0
        self.pending = Pending()


STATE = _State()
_DEFAULT = DelayedScaling()


class autocast:
    """Quantises the operations inside with `recipe`. Their backward passes run outside it, and remember it.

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
        self._mode = Mode(recipe, not enabled, amax_reduction_group) if enabled or calibrating else Mode()
        self._outer: list[Mode] = []

    def __enter__(self) -> None:
        self._outer.append(STATE.mode)
        STATE.mode = self._mode
        STATE.depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        STATE.mode = self._outer.pop()
        STATE.depth -= 1
        if not torch.compiler.is_compiling() and STATE.depth == 0:
            STATE.pending.flush()


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: dist.ProcessGroup | None = None,
) -> autocast:
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)
