"""The state of delayed scaling, and its update."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from fusion.ir import DataType
from fusion.nn.recipes import DelayedScaling
from fusion.nn.tape import ROLES

_LARGEST = {dtype.name: torch.finfo(dtype.torch_dtype).max for dtype in (DataType.Float8_e4m3fn, DataType.Float8_e5m2)}


class Slots:
    """The scales of one role of one operation, with a slot for each group. They are FP32 whatever the module is."""

    def __init__(self, role: str, count: int, device: torch.device) -> None:
        self.role = role
        self.scale = torch.ones(count, dtype=torch.float32, device=device)
        self.amax = torch.zeros_like(self.scale)
        """The largest magnitudes since the last update."""
        self.past = self.scale.new_zeros(0, count)
        """Those of earlier steps, oldest first."""
        self.is_used = False

    @property
    def amax_history(self) -> Tensor:
        return torch.cat([self.amax[None], self.past])

    def fit(self, recipe: DelayedScaling) -> None:
        """A history that must shrink loses its oldest steps."""
        if missing := recipe.amax_history_len - 1 - self.past.shape[0]:
            with torch.inference_mode(False):
                self.past = torch.nn.functional.pad(self.past, (0, 0, missing, 0)).contiguous()

    def move(self, device: torch.device) -> None:
        if self.scale.is_meta:
            fresh = Slots(self.role, len(self.scale), device)
            self.scale, self.amax, self.past = fresh.scale, fresh.amax, fresh.past
        else:
            self.scale, self.amax, self.past = (x.to(device) for x in (self.scale, self.amax, self.past))


@dataclass(frozen=True)
class Update:
    """Not a callable: the Dynamo of torch 2.11 would hash one before its fields are set."""

    recipe: DelayedScaling
    group: dist.ProcessGroup | None

    def apply(self, states: Sequence[Slots]) -> None:
        """Takes a few kernels and at most one collective, however many states there are. They have one format."""
        recipe, counts = self.recipe, [each.scale.shape[0] for each in states]
        for each in states:
            each.fit(recipe)
        scale, amax = torch.cat([each.scale for each in states]), torch.cat([each.amax for each in states])
        past = torch.cat([each.past for each in states], 1)
        if recipe.reduce_amax and dist.is_available() and dist.is_initialized():
            dist.all_reduce(amax, dist.ReduceOp.MAX, self.group)
        history = torch.cat([amax[None], past]).nan_to_num(0, 0)  # A loaded history may hold inf or NaN.
        is_seen = history[0] != 0
        most = _LARGEST[recipe.schemes()[ROLES.index(states[0].role)].format]
        new_scale = (recipe.scaling_factor_compute_algo or _scale_for)(self._largest(history), scale, most, recipe)
        scales = torch.split(torch.where(is_seen, new_scale, scale), counts)
        pasts = torch.split(torch.where(is_seen, history.roll(-1, 0)[1:], past), counts, 1)
        torch._foreach_copy_([each.scale for each in states] + [each.past for each in states], [*scales, *pasts])
        torch._foreach_zero_([each.amax for each in states])

    def _largest(self, history: Tensor) -> Tensor:
        if callable(algorithm := self.recipe.amax_compute_algo):
            return algorithm(history)
        return history.amax(0) if algorithm == "max" else history[0]


def _scale_for(amax: Tensor, old: Tensor, most: float, recipe: DelayedScaling) -> Tensor:
    scale = (torch.full_like(amax, most) / amax / 2**recipe.margin).clamp(max=torch.finfo(torch.float32).max)
    return torch.where((amax > 0) & amax.isfinite(), scale, old)


class Pending:
    """States that wait for their update, in the order in which every rank meets them."""

    def __init__(self) -> None:
        self._states: dict[Slots, Update] = {}
        self._lock = threading.Lock()

    def add(self, states: Iterable[Slots], update: Update) -> None:
        with self._lock:
            self._states.update(dict.fromkeys(states, update))

    def flush(self) -> None:
        with self._lock:
            states, self._states = self._states, {}
        batches: dict[tuple[Update, torch.device], list[Slots]] = {}
        for each, update in states.items():
            batches.setdefault((update, each.scale.device), []).append(each)
        for (update, _), batch in batches.items():
            update.apply(batch)
