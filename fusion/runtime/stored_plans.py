"""Keeps the plans of one region for other processes, which then need not segment, schedule, lower or compile it."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusion.backends.code import KernelCode
from fusion.backends.interface import Jit
from fusion.backends.torch_internals import caches_graphs
from fusion.ir import Graph, Scalar
from fusion.ir.binding import is_host_scalar
from fusion.ir.layout import VECTOR_BYTES
from fusion.runtime import artifacts
from fusion.runtime.fingerprints import digest, environment, hardware
from fusion.runtime.kernels import Binary, Compiled, adopt, compile_all
from fusion.runtime.pickling import IrPickler
from fusion.runtime.plan import Plan

MAX_PLANS = 8
"""The number of plans that a region keeps. Dynamic sizes may need thousands, and each is quick to make again."""


@dataclass(frozen=True)
class StoredPlan:
    """All that a launcher is made from. Once it has been pickled, its launches have their source but no kernel IR."""

    plan: Plan
    inputs: Graph
    """A graph with the inputs of the plan's program, and no outputs."""
    sizes: Mapping[Scalar, Any]
    binaries: Mapping[KernelCode, str] = field(default_factory=dict)
    """The identity of each kernel in the disk cache, once the kernels are built."""

    @property
    def codes(self) -> list[KernelCode]:
        return [launch.code for launch in self.plan.launches]


@dataclass
class Shipment:
    """A region's plans and binaries, for a process that has no cache."""

    plans: dict[str, StoredPlan] = field(default_factory=dict)
    binaries: dict[tuple[str, KernelCode], Binary] = field(default_factory=dict)
    """The binary of each kernel, by the hardware that it runs on and by its code."""


class PlanStore:
    """The first few plans of a region, in memory and on disk. A pickle of the store holds only its identity."""

    def __init__(self, identity: str) -> None:
        self.identity = identity
        self._plans: dict[str, StoredPlan] = {}
        self._builders: dict[str, tuple[Jit, torch.device]] = {}
        self._on_disk: set[str] = set()
        self.received = Shipment()
        """The plans and binaries that came with a saved function."""

    @staticmethod
    def of(graph: Graph, *settings: object) -> PlanStore:
        """The store for a graph. `settings` are all else that decides its plans, other than their calls."""
        return PlanStore(digest(IrPickler().dumps(graph), repr(settings)))

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanStore, (self.identity,)

    def find(self, name: str) -> StoredPlan | None:
        """The plan that `name_of` has given this name. An entry that cannot be loaded is a miss."""
        if (stored := self._plans.get(name) or self.received.plans.get(name)) is not None:
            return stored
        if caches_graphs() and (contents := artifacts.fetch(self._identity_of(name))) is not None:
            with contextlib.suppress(Exception):
                stored = pickle.loads(contents)
                self._on_disk.add(name)
        return stored

    def expect(self, name: str, stored: StoredPlan, jit: Jit, device: torch.device) -> None:
        """Notes a plan whose kernels need not be built yet."""
        if name in self._plans or len(self._plans) < MAX_PLANS:
            self._plans[name], self._builders[name] = stored, (jit, device)

    def build(self, name: str, stored: StoredPlan, jit: Jit, device: torch.device) -> dict[KernelCode, Compiled]:
        """Finds or compiles the kernels of a plan, and keeps the plan."""
        kernels = self._kernels(stored, jit, device)
        stored = replace(stored, binaries={code: each.identity for code, each in kernels.items()})
        self.expect(name, stored, jit, device)
        if caches_graphs():
            for each in kernels.values():
                artifacts.export(each.identity, each.binary)
            if name in self._plans and name not in self._on_disk and not stored.plan.is_provisional:
                self._on_disk.add(name)
                artifacts.store(self._identity_of(name), IrPickler().dumps(stored))
        return kernels

    def shipment(self) -> Shipment:
        """The plans that have been made, used or received so far, with their binaries."""
        binaries = dict(self.received.binaries)
        for name, stored in self._plans.items():
            jit, device = self._builders[name]
            for code, each in self._kernels(stored, jit, device).items():
                binaries[hardware(device), code] = Binary(each.identity, each.binary)
        return Shipment(self.received.plans | self._plans, binaries)

    def _kernels(self, stored: StoredPlan, jit: Jit, device: torch.device) -> dict[KernelCode, Compiled]:
        for code in stored.codes:
            adopt(jit, code, self.received.binaries.get((hardware(device), code)) or stored.binaries.get(code))
        return compile_all(jit, stored.codes)

    def _identity_of(self, name: str) -> str:
        return f"plan-{digest(environment(), self.identity, name)}"


def name_of(arguments: Sequence[Any], shaping: set[int], device: torch.device, mode: Hashable) -> str:
    """Names a call by all that decides its plan. A meta tensor gives the name of a real one with its layout.

    `shaping` are the positions of the scalars that decide shapes, and `mode` has the settings of torch that matter.
    """
    parts = [_layout(x) if torch.is_tensor(x) else x if at in shaping else None for at, x in enumerate(arguments)]
    return repr((hardware(device), mode, parts))


def _layout(x: torch.Tensor) -> tuple[Any, ...]:
    strides = [stride * (size > 1) for size, stride in zip(x.shape, x.stride())]
    return tuple(x.shape), strides, x.dtype, x.data_ptr() % VECTOR_BYTES * (x.numel() > 1), is_host_scalar(x)
