"""The target that kernels are scheduled for, and the contract that each of its schedulers keeps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from fusion.ir.evaluate import Evaluator
from fusion.scheduler.atoms import Atoms
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.cost_model import CostModel
from fusion.scheduler.device import Device, Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.segment import Rejection

Work: TypeAlias = Formulas | AttentionFormulas
"""What one scheduler is given."""
Params = TypeVar("Params", bound=Hashable)
Hardware = TypeVar("Hardware", bound=Device | Processor, covariant=True)


@dataclass(frozen=True, kw_only=True)
class Target(Generic[Hardware]):
    """All that scheduling knows of a back end. `fusion.backends.interface.CodegenTarget` adds passes and a printer."""

    device: Hardware
    simt_schedulers: tuple[Scheduler[Any], ...]
    """The schedulers for formulas without a matmul, in the order that they are asked."""
    tensor_core_schedulers: tuple[TensorCoreScheduler[Any], ...] = ()
    """The schedulers for formulas with a matmul. If there are none, every matmul runs in ATen."""
    attention_scheduler: Scheduler[Any] | None = None
    """The scheduler for attention nodes. If there is none, front ends leave attention to ATen."""
    atoms: Atoms | None = None
    """The instructions that tensor-core kernels are built from."""
    costs: CostModel | None = None
    """The constants with which the tensor-core schedulers compare their candidates."""
    is_timed: bool = False
    """True if its tensor-core kernels have been timed on such a device, so that estimates can be trusted."""
    raises_on_failed_check: bool = False
    """True if a failed check on data raises in the caller, as it does in eager on a CPU. On a GPU it traps.

    The caller then lives to see its tensors, so no input is written until every check has passed. Integer divisors
    are checked too.
    """

    def scheduler_for(self, formulas: Work) -> Scheduler[Any] | Rejection:
        """The first scheduler that accepts the formulas, or why each of them refuses."""
        if not isinstance(formulas, Formulas):
            return self.attention_scheduler or Rejection("this target has no attention kernels")
        return _scheduler_for(self, formulas)


class TopOfRange(Evaluator):
    """Sizes that have been rounded up by a factor of up to 4 or 16, so that one kernel serves all those below them."""


@dataclass(frozen=True)
class Scheduled:
    """A kernel, and the work that it leaves to later kernels, which it reaches through workspaces."""

    kernel: Schedule | None
    rest: tuple[Work, ...] = ()
    before: tuple[Work, ...] = ()
    """Work that must run first, such as zeroing what the kernel adds to."""


class Scheduler(Protocol[Params]):
    """A scheduler is a module with these members. It keeps no state. It takes one kind of `Work`."""

    NAME: str

    def accept(self, formulas: Any) -> Rejection | None:
        """Says why it cannot run the formulas. It looks at structure alone: what it accepts, it runs at any size."""

    def choose(self, formulas: Any, sizes: Evaluator, target: Target[Any]) -> Params:
        """Picks parameters for one set of sizes. Similar sizes must give equal parameters, to share a kernel."""

    def candidates(self, formulas: Any, sizes: Evaluator, target: Target[Any]) -> Iterable[Params]:
        """Lists the parameters that are worth timing, most promising first. The first is what `choose` gives.

        Each must be right at every size at which the first is. Repeats, and kernels that do not fit, are passed over.
        """

    def schedule(self, formulas: Any, params: Params) -> Scheduled:
        """Builds the schedule that the parameters describe."""

    def shrink(self, params: Params) -> Params:
        """Gives parameters that need less shared memory, for a kernel that did not fit, or else the same ones."""


class TensorCoreScheduler(Scheduler[Params], Protocol[Params]):
    """A scheduler of matmuls. Its kernels hold whole tiles in shared memory, so they cannot shrink to fit any GPU."""

    def lacks_room(self, formulas: Formulas, target: Target[Any]) -> Rejection | None:
        """Says why no kernel for formulas that it accepts fits this target's registers and shared memory."""


def only_candidate(
    choose: Callable[[Any, Evaluator, Target[Any]], Params],
) -> Callable[[Any, Evaluator, Target[Any]], Iterable[Params]]:
    """The `candidates` of a scheduler that has nothing to offer beside its choice."""
    return lambda formulas, sizes, target: [choose(formulas, sizes, target)]


def unique(listed: Iterable[Params], key: Callable[[Params], Hashable] = lambda each: each) -> Iterator[Params]:
    """The first of the parameters with each key, so that the few candidates that get timed differ in what matters."""
    seen: set[Hashable] = set()
    for each in listed:
        if (own := key(each)) not in seen:
            seen.add(own)
            yield each


def cannot_shrink(params: Params) -> Params:
    """The `shrink` of a scheduler whose kernels fit the shared memory of every device as they are chosen."""
    return params


@functools.lru_cache(maxsize=1024)
def _scheduler_for(target: Target[Any], formulas: Formulas) -> Scheduler[Any] | Rejection:
    answers: Iterable[tuple[Scheduler[Any], Rejection | None]]
    if formulas.contraction is None:
        answers = ((x, x.accept(formulas)) for x in target.simt_schedulers)
    else:
        answers = ((x, x.accept(formulas) or x.lacks_room(formulas, target)) for x in target.tensor_core_schedulers)
    reasons = []
    for scheduler, rejection in answers:
        if rejection is None:
            return scheduler
        reasons.append(f"{scheduler.NAME}: {rejection.reason}")
    return Rejection("; ".join(reasons) or "this target has no tensor-core kernels")
