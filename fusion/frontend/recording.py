"""The mutable state of one `with FusionDefinition()` block, and the means by which ops reach it."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from fusion.ir import Check, Graph, Output, Scalar
from fusion.ir.generator import with_generator
from fusion.ir.scalar import FALSE, TRUE
from fusion.scheduler.manual import ManualSchedule

if TYPE_CHECKING:
    from fusion.frontend.handles import TensorView, Val

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Recording:
    """Values hang off their handles, so only a graph's ends and its checks are kept here."""

    def __init__(self) -> None:
        self.inputs: list[Val] = []
        self.returned: list[TensorView] = []
        self.written: dict[int, TensorView] = {}
        """What is written in place into the input at each position."""
        self.input_sizes: dict[Scalar, tuple[int, int]] = {}
        """The input and the dim that each size symbol stands for."""
        self.checks: dict[Scalar, Check] = {}
        self.call: str | None = None
        """The name of the call that the user made, while it runs."""
        self.draws = itertools.count()
        """Numbers the random ops that draw from torch's generator."""
        self.schedule: ManualSchedule | None = None

    def manual(self) -> ManualSchedule:
        """The schedule made by hand. It is of the graph as it stands when scheduling starts."""
        if self.schedule is None:
            self.schedule = ManualSchedule(self.graph())
        return self.schedule

    def outputs(self) -> list[tuple[TensorView, Output]]:
        """The returned values in order, then those that are only written in place."""
        outputs = [(handle, Output(handle._stored)) for handle in self.returned]
        for target, handle in self.written.items():
            plain = (handle, Output(handle._stored))
            if plain in outputs:
                outputs[outputs.index(plain)] = (handle, replace(plain[1], target=target))
            else:
                outputs.append((handle, Output(handle._stored, target, returned=False)))
        return outputs

    def graph(self) -> Graph:
        inputs = tuple(handle._stored for handle in self.inputs)
        outputs = tuple(output for _, output in self.outputs())
        return with_generator(Graph(inputs, outputs, tuple(self.checks.values())))


CURRENT: contextvars.ContextVar[Recording] = contextvars.ContextVar("recording")
current = CURRENT.get


def recorded(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes `function` a builder call: its errors and checks carry its name, and if it fails it leaves no trace.

    When one such call makes another, the name stays that of the outer one, which is the one the user wrote.
    """
    name = function.__name__

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        recording = current(None)
        if recording is None:
            raise RuntimeError(f"{name} was called outside a `with FusionDefinition()` block")
        if recording.call is not None:
            return function(*args, **kwargs)
        recording.call, known_checks = name, len(recording.checks)
        try:
            return function(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            while len(recording.checks) > known_checks:
                recording.checks.popitem()
            error.args = (f"{name}: {error}",)
            raise
        finally:
            recording.call = None

    return call


def require(condition: Scalar, message: str, *values: Scalar) -> None:
    """Raises now if `condition` cannot hold, and has each run test it if it may not. `values` fill `message`."""
    if condition is FALSE:
        raise RuntimeError(message.format(*values))
    if condition is not TRUE:
        recording = current()
        recording.checks.setdefault(condition, Check(condition, f"{recording.call}: {message}", values))
