"""The state of delayed scaling, and its update."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from fusion.backends.torch_internals import after_backward
from fusion.ir import DataType
from fusion.nn.recipes import DelayedScaling
from fusion.nn.tape import ROLES

_LARGEST = {dtype.name: torch.finfo(dtype.torch_dtype).max for dtype in (DataType.Float8_e4m3fn, DataType.Float8_e5m2)}
_ALL: weakref.WeakSet[Slots] = weakref.WeakSet()
_BY_ADDRESS: weakref.WeakValueDictionary[int, Slots] = weakref.WeakValueDictionary()
_WITHHELD: list[dict[Slots, Update]] = []


class Slots:
    """The delayed-scaling state of one role of one operation: a scale and an amax history for each group (slot).

    It is FP32 whatever the module's dtype. `torch.save` of a quantised tensor pickles this class by its path and its
    attributes by name, so none of them may change.
    """

    update: Update | None = None
    """The update of the recipe that last used this state. For inputs and weights it is None again once applied."""

    def __init__(self, role: str, count: int, device: torch.device) -> None:
        self.role = role
        self.scale = torch.ones(count, dtype=torch.float32, device=device)
        self.amax = torch.zeros_like(self.scale)
        """The largest magnitude in each slot since the last update."""
        self.past = self.scale.new_zeros(0, count)
        """The amaxes of earlier iterations, oldest first."""
        self.is_used = False
        _ALL.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "update": None}  # A process group cannot be copied.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _ALL.add(self)

    def table(self) -> Tensor:
        """A copy of all its numbers: a row of scales, and then the rows of `amax_history`."""
        return torch.cat([self.scale[None], self.amax[None], self.past])

    @contextlib.contextmanager
    def replaced_by(self, table: Tensor) -> Iterator[None]:
        """Inside the context it holds the numbers of an earlier `table`, and whatever happens to them is forgotten."""
        current = dict(vars(self))
        self.scale, self.amax, self.past, self.update = table[0].clone(), table[1].clone(), table[2:].clone(), None
        try:
            yield
        finally:
            vars(self).update({"update": None, **current})

    @property
    def amax_history(self) -> Tensor:
        return torch.cat([self.amax[None], self.past])

    def fit(self, recipe: DelayedScaling) -> None:
        """Pads or trims the history to the recipe's length. Trimming drops the oldest rows."""
        if missing := recipe.amax_history_len - 1 - self.past.shape[0]:
            with torch.inference_mode(False):
                self.past = torch.nn.functional.pad(self.past, (0, 0, missing, 0)).contiguous()

    @torch.inference_mode(False)
    def move(self, device: torch.device) -> None:
        if self.scale.is_meta:
            fresh = Slots(self.role, len(self.scale), device)
            self.scale, self.amax, self.past = fresh.scale, fresh.amax, fresh.past
        else:
            self.scale, self.amax, self.past = (x.to(device) for x in (self.scale, self.amax, self.past))


@dataclass(frozen=True)
class Update:
    """The update of delayed scaling: it appends each amax to its history, and computes new scales.

    It has no `__call__`, because the Dynamo of torch 2.11 would hash a callable before its fields are set.
    """

    recipe: DelayedScaling
    group: dist.ProcessGroup | None

    def apply(self, states: Sequence[Slots]) -> None:
        """Updates states that have one FP8 format, in a few kernels and at most one collective for all of them."""
        recipe, counts = self.recipe, [each.scale.shape[0] for each in states]
        for each in states:
            each.fit(recipe)
        scale, amax = torch.cat([each.scale for each in states]), torch.cat([each.amax for each in states])
        past = torch.cat([each.past for each in states], 1)
        if recipe.reduce_amax and dist.is_available() and dist.is_initialized():
            dist.all_reduce(amax, dist.ReduceOp.MAX, self.group)
        history = torch.cat([amax[None], past]).nan_to_num(0, 0)  # A loaded history may hold inf or NaN.
        is_seen = history[0] != 0
        fp8_max = _LARGEST[recipe.schemes()[ROLES.index(states[0].role)].format]
        new_scale = (recipe.scaling_factor_compute_algo or _scale_for)(self._amax_of(history), scale, fp8_max, recipe)
        scales = torch.split(torch.where(is_seen, new_scale, scale), counts)
        pasts = torch.split(torch.where(is_seen, history.roll(-1, 0)[1:], past), counts, 1)
        torch._foreach_copy_([each.scale for each in states] + [each.past for each in states], [*scales, *pasts])
        torch._foreach_zero_([each.amax for each in states])

    def _amax_of(self, history: Tensor) -> Tensor:
        if callable(algorithm := self.recipe.amax_compute_algo):
            return algorithm(history)
        return history.amax(0) if algorithm == "max" else history[0]


def _scale_for(amax: Tensor, old: Tensor, fp8_max: float, recipe: DelayedScaling) -> Tensor:
    scale = (torch.full_like(amax, fp8_max) / amax / 2**recipe.margin).clamp(max=torch.finfo(torch.float32).max)
    return torch.where((amax > 0) & amax.isfinite(), scale, old)


def update_all(states: Iterable[tuple[Slots, Update]]) -> None:
    """Updates the states in batches. Ranks that used the states in the same order form the same batches."""
    if not is_compiling() and _WITHHELD:
        _WITHHELD[-1].update(states)
        return
    batches: list[tuple[Update, list[Slots]]] = []
    for each, update in states:
        for other, batch in batches:
            is_alike = update is other or (not is_compiling() and update == other)
            if is_alike and batch[0].scale.device == each.scale.device:
                batch.append(each)
                break
        else:
            batches.append((update, [each]))
    for update, batch in batches:
        update.apply(batch)


@contextlib.contextmanager
def updates_withheld() -> Iterator[dict[Slots, Update]]:
    """Collects the updates that fall due, in autograd's threads too, and makes none, as for a graph's capture."""
    _WITHHELD.append({})
    try:
        yield _WITHHELD[-1]
    finally:
        _WITHHELD.pop()


class _PendingGradients:
    """The gradients' scaling states that are updated when the backward pass ends. Autograd's threads share them."""

    def __init__(self) -> None:
        self._states: dict[Slots, Update] = {}
        self._lock = threading.Lock()

    def add(self, states: Iterable[Slots], update: Update) -> None:
        with self._lock:
            self._states.update(dict.fromkeys(states, update))

    def flush(self) -> None:
        with self._lock:
            states, self._states = self._states, {}
        update_all(states.items())


PENDING_GRADIENTS = _PendingGradients()


def update_after_backward(scale: Tensor) -> None:
    """Updates the state that has this scale when the backward pass ends. A graph knows only a state's tensors."""
    if (owner := _owner_of(scale)) is not None and owner.update is not None:
        PENDING_GRADIENTS.add([owner], owner.update)
        after_backward(PENDING_GRADIENTS.flush)


def _owner_of(scale: Tensor) -> Slots | None:
    """The state that has this scale tensor, or None if its operation has been deleted since the forward pass."""
    address = scale.data_ptr()
    if (owner := _BY_ADDRESS.get(address)) is None or owner.scale.data_ptr() != address:
        _BY_ADDRESS.update({each.scale.data_ptr(): each for each in _ALL})
        owner = _BY_ADDRESS.get(address)
    return owner if owner is not None and owner.scale.data_ptr() == address else None
