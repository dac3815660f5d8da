"""What every scheduler is."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from fusion.ir.evaluate import Evaluator
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.segment import Rejection

Params = TypeVar("Params", bound=Hashable)


@dataclass(frozen=True)
class Scheduled:
    """A kernel, and the work that it leaves to later kernels, which it reaches through workspaces."""

    kernel: Schedule | None
    rest: tuple[Formulas, ...] = ()


class Scheduler(Protocol[Params]):
    """A module with these members. Schedulers keep no state.

    One whose kernels can outgrow a device's shared memory also has `shrink(params)`, which gives more frugal ones.
    """

    NAME: str

    def accept(self, formulas: Formulas) -> Rejection | None:
        """Looks at structure alone: what it accepts, it can run at any size on any device."""

    def choose(self, formulas: Formulas, sizes: Evaluator, device: Any) -> Params:
        """Runs for each new set of sizes, on a `Device` or a `Processor`. Alike sizes must give equal parameters."""

    def schedule(self, formulas: Formulas, params: Params) -> Scheduled: ...
