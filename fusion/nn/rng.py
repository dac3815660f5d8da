"""Named states of torch's generator, so that ranks can draw alike in some places and differently in others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fusion.backends.torch_internals import hidden_from_dynamo
from fusion.nn.recording import record_tracker

_record = hidden_from_dynamo(record_tracker)


def _generator() -> torch.Generator:
    if not torch.cuda.is_available():
        return torch.default_generator
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return torch.cuda.default_generators[torch.cuda.current_device()]


class CudaRNGStatesTracker:
    """Holds named states of the current GPU's generator, or of the CPU's if there is no GPU."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._states: dict[str, Tensor] = {}
        self._seeds: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self._states)

    def set_states(self, states: Mapping[str, Tensor]) -> None:
        self._states = dict(states)

    def add(self, name: str, seed: int) -> None:
        if seed in self._seeds:
            raise RuntimeError(f"another RNG state already has the seed {seed}")
        if name in self._states:
            raise RuntimeError(f"there already is an RNG state named {name!r}")
        self._states[name] = torch.Generator(_generator().device).manual_seed(seed).get_state()
        self._seeds.add(seed)

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Random draws inside this context advance the named state, and leave the generator's own state as it was."""
        if name not in self._states:
            raise KeyError(f"no RNG state is named {name!r}")
        _record(self)
        generator = _generator()
        outer = generator.get_state()
        generator.set_state(self._states[name])
        try:
            yield
        finally:
            self._states[name] = generator.get_state()
            generator.set_state(outer)


def validate_ctx_manager(ctx: Callable[[], Any]) -> None:
    try:
        with ctx():
            pass
    except Exception as error:
        raise ValueError(f"{ctx!r} does not give a context manager that can be entered") from error


def validate_rng_states_func(get_rng_tracker: Callable[[], Any]) -> None:
    if not callable(get_rng_tracker):
        raise AssertionError(f"{get_rng_tracker!r} must be a function that gives an RNG tracker")
    try:
        tracker = get_rng_tracker()
    except Exception as error:
        raise RuntimeError("the function that should give an RNG tracker failed") from error
    for method in ("get_states", "set_states", "fork"):
        if not callable(getattr(tracker, method, None)):
            raise AssertionError(f"an RNG tracker needs a method {method}")
    validate_ctx_manager(tracker.fork)
