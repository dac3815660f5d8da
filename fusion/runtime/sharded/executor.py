"""Runs one sharded graph, call after call.

Launchers are cached by a call's local signature, and programs by its global shapes. Cached or not, a call starts only
once all its ranks have agreed on what they are about to run.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from fusion.distributed.mesh import Mesh
from fusion.distributed.partition import Partition
from fusion.distributed.sharding import LocalSpec
from fusion.ir import Graph, Scalar
from fusion.ir.binding import common_device
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import count_draws
from fusion.runtime.caches import Bounded
from fusion.runtime.executor import Executor
from fusion.runtime.launcher import Launcher
from fusion.runtime.report import Report
from fusion.runtime.sharded.agreement import CallSummary, Peers, peers_of
from fusion.runtime.sharded.calls import Annotations, ArgumentSpec, CallReader, GlobalCall
from fusion.runtime.sharded.collectives import Channel
from fusion.runtime.sharded.program import RankProgram
from fusion.runtime.sharded.reports import report_rank
from fusion.runtime.sharded.seeds import has_replicated_draws, with_seed
from fusion.runtime.sharded.world import World, backend_for, default_group, digest, position, world


class _Ready(NamedTuple):
    """All that a call with a known local signature needs."""

    launcher: Launcher
    specs: tuple[LocalSpec, ...]
    summary: CallSummary
    peers: Peers | None


class _Planned(NamedTuple):
    program: RankProgram
    shares_seed: bool
    communicates: bool
    """True if any rank has a transfer."""


class ShardedExecutor:
    """Runs a sharded graph on this rank. `make` builds the executor of one region, for a back end."""

    def __init__(
        self, graph: Graph, annotations: Annotations, backend: str | None, make: Callable[[Graph, str | None], Executor]
    ) -> None:
        self._graph, self._backend, self._make = graph, backend, make
        self._calls, self._draws = CallReader(graph, annotations), count_draws(graph)
        self._first_sizes: dict[Scalar, Any] = {}
        self._varying: set[Scalar] = set()
        self._regions: Bounded[Hashable, Executor] = Bounded(512)
        self._programs: Bounded[Hashable, _Planned] = Bounded(128)
        self._launchers: Bounded[Hashable, _Ready] = Bounded(128)
        self._latest_given: Sequence[ArgumentSpec | None] = ()
        self._lock = threading.RLock()

    def run(
        self, arguments: Sequence[Any], given: Sequence[ArgumentSpec | None], device: torch.device | None
    ) -> tuple[list[torch.Tensor], tuple[LocalSpec, ...]]:
        """Returns this rank's shard of each output, and the spec of each."""
        key = (world(), device, *given, *map(self._signature, range(len(arguments)), arguments))
        self._latest_given = given
        if (ready := self._launchers.get(key)) is None:
            with self._lock:
                ready = self._launchers.put(key, self._new_launcher(arguments, given, device))
        else:
            _expect_agreement(ready.peers, ready.summary)
        return ready.launcher(arguments), ready.specs

    def withdraw(self, error: Exception) -> None:
        """Makes the other ranks' call raise, as this rank's has failed before it could `run`.

        Where the arguments cannot say which ranks take part, they are taken to be those of the latest call.
        """
        if peers := peers_of(here := world(), self._ranks(here, self._latest_given)):
            peers.mismatch(CallSummary(error=str(error) or repr(error)))

    def explain(
        self,
        arguments: Sequence[Any],
        given: Sequence[ArgumentSpec | None],
        device: torch.device | None,
        backend: str | None,
    ) -> Report:
        """Reports this rank's program. It needs no process group, so the mesh can be larger than the world."""
        rank, backend = position().rank, backend or self._backend
        with self._lock:
            call = self._calls.read(arguments, given, rank)
            planned, device = self._plan(call, rank, backend), _device(arguments, device)
        plan = (f"on rank {rank}", *["take the random seed from the first rank"] * planned.shares_seed)
        heading = Report(backend or device.type, str(device), "", plan=plan)
        return report_rank(planned.program, arguments, device, rank, heading)

    def sizes(self, arguments: Sequence[Any], given: Sequence[ArgumentSpec | None]) -> Evaluator:
        return self._calls.read(arguments, given, position().rank).sizes

    def _signature(self, slot: int, x: Any) -> tuple[object, ...]:
        if isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested:
            return type(x), x.shape, x.stride(), x.dtype, x.device
        return type(x), repr(x) if slot in self._calls.shaping else None

    def _ranks(self, here: World, given: Sequence[ArgumentSpec | None]) -> tuple[int, ...]:
        return tuple(sorted({rank for mesh in self._calls.meshes(given) for rank in mesh.ranks if rank < here.size}))

    def _new_launcher(
        self, arguments: Sequence[Any], given: Sequence[ArgumentSpec | None], requested: torch.device | None
    ) -> _Ready:
        here = world()
        try:
            _expect_ranks(self._calls.meshes(given), here.size)
            call, device = self._calls.read(arguments, given, here.rank), _device(arguments, requested)
            key = here, call.layout, call.shapes
            planned = self._programs.get(key) or self._programs.put(key, self._plan(call, here.rank, self._backend))
        except Exception as error:
            self.withdraw(error)
            raise
        ranks = self._ranks(here, given)
        backend = (backend_for(device.type, default_group()) or "no back end") if planned.communicates else ""
        summary = CallSummary(digest((str(self._graph), call.layout)), _format_shapes(call.shapes), backend)
        _expect_agreement(peers := peers_of(here, ranks), summary)

        program = planned.program
        # Making a group waits for its members, so all ranks make theirs in the order of the transfers.
        channels = {each: Channel(each, here.group(each.ranks), device) for each in program.transfers}
        launcher: Launcher = functools.partial(program.run, channels, device)
        if self._draws:
            shares_seed = planned.shares_seed and here.rank in ranks and len(ranks) > 1
            on_host = None if backend_for("cpu", default_group()) else "gloo"
            launcher = with_seed(launcher, self._draws, device, here.group(ranks, on_host) if shares_seed else None)
        return _Ready(launcher, program.specs, summary, peers)

    def _plan(self, call: GlobalCall, rank: int, backend: str | None) -> _Planned:
        sizes = call.sizes.symbols()
        self._varying |= {x for x, value in sizes.items() if self._first_sizes.setdefault(x, value) != value}
        partition = Partition(self._graph, call.declared, call.overlaps, call.sizes, rank)
        program = RankProgram(partition, self._varying, functools.partial(self._region_executor, backend))
        shares_seed = has_replicated_draws(partition)
        return _Planned(program, shares_seed, partition.communicates)

    def _region_executor(self, backend: str | None, graph: Graph) -> Executor:
        """The executor of a region. Equal regions, such as those of a model's layers, share one."""
        key = backend, str(graph)
        return self._regions.get(key) or self._regions.put(key, self._make(graph, backend))


def _expect_agreement(peers: Peers | None, summary: CallSummary) -> None:
    if peers and (mismatch := peers.mismatch(summary)):
        raise RuntimeError(mismatch)


def _expect_ranks(meshes: Collection[Mesh], size: int) -> None:
    for mesh in meshes:
        if mesh.ranks and max(mesh.ranks) >= size:
            raise RuntimeError(
                f"{mesh} names rank {max(mesh.ranks)}, but the world has only {size} rank{'s' * (size > 1)}"
            )


def _device(arguments: Sequence[Any], requested: torch.device | None) -> torch.device:
    if (device := common_device(arguments, requested)) is not None:
        return device
    on_gpu = torch.cuda.is_available() and not any(isinstance(x, torch.Tensor) for x in arguments)
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def _format_shapes(shapes: Sequence[object]) -> str:
    return ", ".join(str(list(each) if isinstance(each, tuple) else each) for each in shapes)
