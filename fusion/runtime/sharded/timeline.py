"""Orders a rank's program: which values are stored, when each is computed, and when each transfer is waited for.

Round `r` has two *phases*, `2r` and `2r + 1`, and the work of a phase is one region. The early phase needs nothing that
the round before it sent, so it runs while that is in flight. As in the segmenter, only roots are placed, and every
other value is recomputed wherever it is used.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusion.distributed.packing import sizes_of
from fusion.distributed.partition import Partition
from fusion.distributed.transfers import Transfer
from fusion.ir import Graph, Output, Tensor, primitives
from fusion.ir.extern import sdpfa
from fusion.ir.graph import topological
from fusion.ir.layout import Layouts
from fusion.ir.movement import VIEWS, view_base
from fusion.ir.tensor import ExternCall, Input, Matmul, Pointwise, ResultOf, producer
from fusion.runtime.outputs import required_order
from fusion.scheduler.partition.segmenter import find_roots


@dataclass(frozen=True)
class Compute:
    """The work of one phase: the stored values that it reads, and those that it stores."""

    reads: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    writes: Mapping[Tensor, Tensor]
    """The new value of each input that it overwrites."""


@dataclass(frozen=True)
class Start:
    """Starts a transfer, without waiting for it."""

    transfer: Transfer


@dataclass(frozen=True)
class Wait:
    """Waits for a transfer's result."""

    transfer: Transfer


Event: TypeAlias = Compute | Start | Wait


class Timeline:
    """The `events` of one rank's program, in order."""

    def __init__(self, partition: Partition) -> None:
        self._partition, self._last = partition, 2 * partition.last_round + 1
        self._writes: dict[Tensor, Tensor] = {}
        self.returned = list(self._outputs())
        """The local outputs. None stands for an output whose mesh this rank is not in."""
        self._sent = {each.source: each for each in partition.transfers if each.source is not None}
        self._arrivals: dict[object, Transfer] = {
            each.result: each for each in partition.transfers if each.result is not None
        }
        self._leaving = {*self._sent, *(x for x in self.returned if x is not None)}
        ends = [*self._sent, *(x for x in self.returned if x is not None), *self._writes.values()]
        whole = Graph((), tuple(map(Output, ends)))
        self.layouts = Layouts(whole.nodes)
        found = find_roots(whole, self.layouts, lambda x: math.prod(sizes_of(x)) * x.dtype.itemsize)
        unstored = _mask_formulas(whole).union(x for x in found if isinstance(x, VIEWS))
        roots = [x for x in found if x not in unstored or x in self._leaving or x in self._writes.values()]
        stored = {*roots, *(x for x in whole.nodes if isinstance(x, Input))}
        self._reads = {root: [x for x in topological(root.tensors, stored) if x in stored] for root in roots}
        self._phases = self._latest_phases(roots)
        self._fill_early_phases(roots)
        # Only a tensor can pass from one phase to the next.
        self._phases |= {x: self._phases[x.source] for x in roots if isinstance(x, ResultOf)}
        self.events = list(self._events(roots))

    def _outputs(self) -> Iterator[Tensor | None]:
        """Yields the local outputs, and notes those that overwrite an input.

        As on one device, a result shares memory only with an input that it is a view of, and that is not written.
        """
        partition = self._partition
        targets = [None if each.target is None else partition.inputs[each.target] for each in partition.graph.outputs]
        free = set(partition.inputs).difference(targets)
        taken: set[object] = set(targets)
        results: dict[Tensor, Tensor] = {}
        for output, target, local in zip(partition.graph.outputs, targets, partition.outputs):
            if (x := local.value) is not None and isinstance(target, Tensor):
                self._writes[target], x = x, target
            elif x is not None:
                base, order = view_base(x), required_order(output.value)
                needs_copy = (base in taken and base not in free) or order not in (None, required_order(x))
                x = results.setdefault(output.value, primitives.copy(x, order) if needs_copy else x)
                taken.add(base)
            if output.returned:
                yield x

    def _latest_phases(self, roots: Sequence[Tensor]) -> dict[Tensor, int]:
        """The phase of each root: the late phase of its round, unless a transfer needs it sooner."""
        rounds, written = self._partition.rounds, set(self._writes.values())
        phases = {x: 2 * rounds[x] + 1 if x in rounds and x not in written else self._last for x in roots}
        for transfer in self._partition.transfers:
            if transfer.source in phases:
                phases[transfer.source] = min(phases[transfer.source], _phase(transfer))
        for root in reversed(roots):
            for x in self._reads[root]:
                if x in phases:
                    phases[x] = min(phases[x], phases[root])
        return phases

    def _fill_early_phases(self, roots: Sequence[Tensor]) -> None:
        """Moves roots that need no pending transfer into the early phase, where they overlap with communication.

        That can split a kernel in two, so it is done only if they include a library call, a matmul, or a value that is
        sent or returned.
        """
        phases, written = self._phases, set(self._writes.values())
        independent: dict[int, set[Tensor]] = defaultdict(set)

        def is_there(x: Tensor, phase: int) -> bool:
            if x in self._arrivals:
                return 2 * self._arrivals[x].round + 3 < phase
            return phases.get(x, -1) < phase or x in independent[phase]

        for root in roots:
            if (
                (phase := phases[root]) % 2
                and root not in written
                and all(is_there(x, phase) for x in self._reads[root])
            ):
                independent[phase].add(root)
        for phase, group in independent.items():
            if phase > 1 and any(isinstance(producer(x), ExternCall | Matmul) or x in self._leaving for x in group):
                phases.update(dict.fromkeys(group, phase - 1))

    def _events(self, roots: Sequence[Tensor]) -> Iterator[Event]:
        phases, pending = self._phases, dict[Transfer, None]()
        kept = self._leaving | {x for root in roots for x in self._reads[root] if phases.get(x) != phases[root]}
        kept |= {x for x in self._writes.values() if phases.get(x) != self._last}
        computed: dict[int, list[Tensor]] = defaultdict(list)
        started: dict[int, list[Transfer]] = defaultdict(list)
        for root in roots:
            computed[phases[root]].append(root)
        for transfer in self._partition.transfers:
            started[_phase(transfer)].append(transfer)

        def wait(transfers: Sequence[Transfer | None]) -> Iterator[Wait]:
            for transfer in transfers:
                if transfer in pending:
                    del pending[transfer]
                    yield Wait(transfer)

        for phase in range(self._last + 1):
            own, writes = computed[phase], self._writes if phase == self._last else {}
            touched = [*(x for root in own for x in self._reads[root]), *writes, *writes.values()]
            reads = tuple(x for x in dict.fromkeys(touched) if phases.get(x) != phase)
            # A transfer may still be reading what is about to be overwritten.
            yield from wait(list(pending) if writes else [self._arrivals.get(x) for x in reads])
            if own or writes:
                yield Compute(reads, tuple(x for x in own if x in kept), writes)
            for transfer in started[phase]:
                yield from wait([self._arrivals.get(transfer.source)])
                pending[transfer] = None
                yield Start(transfer)
        yield from wait(list(pending))


def _mask_formulas(graph: Graph) -> set[Tensor]:
    """The elementwise ops that make attention's masks. They stay in its region, where a kernel need not store them."""
    found: set[Tensor] = set()
    for x in reversed(graph.nodes):
        if sdpfa.is_sdpfa(x):
            found.update(sdpfa.masks(x))
        elif x in found and isinstance(x, (Pointwise, *VIEWS)):
            found.update(each for each in x.tensors if each.shape[-2:] == x.shape[-2:])
    return {x for x in found if isinstance(x, Pointwise)}


def _phase(transfer: Transfer) -> int:
    """The phase after which the transfer starts."""
    return 2 * transfer.round + (not transfer.is_early)
