"""The result of `aot_compile`, which `save_compiled_function` writes to a file with its plans and kernels."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fusion.frontend.dynamo.caching.internals import SerializableCallable
from fusion.frontend.dynamo.caching.keys import Uncacheable, held_tensors
from fusion.frontend.dynamo.caching.pickling import GraphPickler
from fusion.frontend.dynamo.caching.storing import StorableCapture
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.running.overlap import Overlap
from fusion.runtime import PlanStore
from fusion.runtime.fingerprints import software
from fusion.runtime.pickling import IrPickler


@dataclass(frozen=True)
class _Pickles:
    """The parts of a saved function that are fixed once it has been compiled."""

    options: Options
    module: bytes
    """Dynamo's graph, for the calls that run in eager."""
    compiled: bytes
    offsets: dict[int, int]


class SavableFunction(SerializableCallable):
    """A compiled graph, and its pickles or the reason why it has none."""

    def __init__(self, run: Callable[..., Any], pickles: _Pickles | Uncacheable, stores: Sequence[PlanStore]) -> None:
        self._run, self._pickles, self._stores = run, pickles, stores

    def __call__(self, *arguments: Any) -> Any:
        return self._run(*arguments)

    @classmethod
    def serialize_compile_artifacts(cls, fn: SavableFunction) -> bytes:
        """Pickles the graphs with the plans for the traced sizes, and those of the calls that have been made since."""
        if isinstance(fn._pickles, Uncacheable):
            raise RuntimeError(f"fusion cannot save this function, as {fn._pickles}")
        contents = IrPickler().dumps((fn._pickles, [store.shipment() for store in fn._stores]))
        return pickle.dumps((software(), contents))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SavableFunction:
        saved_by, contents = pickle.loads(data)
        if saved_by != software():
            raise RuntimeError(f"the function was saved with {saved_by}, and cannot be loaded with {software()}")
        pickles, shipments = pickle.loads(contents)
        capture, (module, _) = StorableCapture(pickles.options), pickle.loads(pickles.module)
        compiled, stores = capture.loads(pickles.compiled)
        for store, shipment in zip(stores, shipments, strict=True):
            store.received = shipment
        return cls(capture.falling_back(_at_offsets(compiled, pickles.offsets), module), pickles, stores)


class SavableCapture(StorableCapture):
    """Compiles a graph for `aot_compile`. It always traces, which also plans each region for the traced sizes."""

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> SavableFunction:
        try:
            if held_tensors(module):
                raise Uncacheable("its graph holds parameters or buffers that are not among its arguments")
            original = GraphPickler().dumps(module)
        except Uncacheable as reason:
            return SavableFunction(super().__call__(module, inputs), reason, ())
        run = super().__call__(module, inputs)
        try:
            compiled, stores = self.dumps(builds_kernels=True)
        except Uncacheable as reason:
            return SavableFunction(run, reason, ())
        return SavableFunction(run, _Pickles(self.options, original, compiled, self._offsets), stores)

    def compiled(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        given = enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._offsets = {position: x.storage_offset() for position, (node, x) in given if node in self._addressed}
        return _at_offsets(self.trace_for_storage(module, inputs), self._offsets)


def _at_offsets(compiled: Callable[..., Any], offsets: dict[int, int]) -> Callable[..., Any]:
    """Checks the offsets of the arguments that `as_strided` addresses, as `aot_compile` drops a back end's guards."""

    def run(*arguments: Any) -> Any:
        if any(arguments[position].storage_offset() != offset for position, offset in offsets.items()):
            raise Overlap("an argument that it gives to as_strided has another offset than its example had")
        return compiled(*arguments)

    return run if offsets else compiled
