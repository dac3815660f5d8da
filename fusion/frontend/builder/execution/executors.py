"""The objects that run a `Fusion`, and the caches that share them between equal programs."""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch

from fusion import runtime
from fusion._forks import delaying_forks
from fusion.backends.cuda import nvrtc
from fusion.backends.torch_internals import dynamo_is_watching, hidden_from_dynamo, outside_dynamo
from fusion.frontend.builder.execution import profiler
from fusion.frontend.builder.execution.options import Variant, as_device, chosen_variant, flatten
from fusion.frontend.builder.execution.packing import Packing
from fusion.frontend.builder.fusions import Fusion, as_fusion
from fusion.frontend.builder.literals import as_int
from fusion.frontend.builder.multidevice.running import ShardedRunner, is_distributed, plain_tensors
from fusion.frontend.builder.multidevice.tensors import Sharding
from fusion.ir.binding import is_host_scalar
from fusion.ir.passes.precision import without_fma
from fusion.ir.passes.verify import verify
from fusion.runtime.plan import Plan
from fusion.scheduler.schedule.manual.tuning import Tuning

Device: TypeAlias = int | str | torch.device | None
_SEQUENCES = (list, tuple)


class FusionExecutorCache:
    """Runs a program as it stands at construction, and caches what it compiles for later calls."""

    @outside_dynamo
    def __init__(
        self, fusion: Fusion, fusion_id: int = 0, auto_schedule: bool = True, *, _tuning: Tuning | None = None
    ) -> None:
        self._fusion, self._id = as_fusion(fusion), fusion_id
        recording = fusion._recording
        self._settings = recording.settings
        self._packing = Packing(recording) if Packing.is_needed(recording) else None
        self._forwarded = recording.forwarded_scalars()
        self._converts = bool(recording.takes_vectors or self._packing or self._forwarded)
        """True if a call's arguments or results are not always the executor's own."""
        with delaying_forks():
            self._graph = verify(recording.graph())
            if not self._graph.outputs:
                raise NotImplementedError("the definition has no outputs: call add_output in its `with` block")
            self._sharded = ShardedRunner(recording, self._graph, self._packing, is_manual=not auto_schedule)
            self._manual = _tuning if auto_schedule else recording.manual_choice(self._graph, _tuning)
            if isinstance(self._manual, Tuning):
                self._settings = self._settings._replace(matmul=self._manual.matmul)
            self._executor = self._make_executor(Variant(self._settings.matmul))
        self._executors = {Variant(self._settings.matmul): self._executor}

    def _make_executor(self, variant: Variant) -> runtime.Executor:
        backend, batch_invariant, matmul = self._settings.backend, self._settings.batch_invariant, variant.matmul
        graph = self._graph if variant.uses_fma else without_fma(self._graph)
        if backend == "nvfuser" and not variant.uses_fma:
            raise RuntimeError("the nvfuser back end cannot disable fma")
        if batch_invariant and matmul == "auto":  # cuBLAS chooses its order of summation by the number of rows.
            matmul = runtime.ALWAYS_GENERATED
        return runtime.Executor(
            graph,
            backend,
            self._manual,
            arch=self._settings.arch,
            batch_invariant=batch_invariant,
            matmul=matmul,
            autotune=self._settings.autotune,
        )

    def fusion(self) -> Fusion:
        return self._fusion

    def execute(
        self,
        inputs: Iterable[Any],
        *,
        device: Device = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        return self._execute(inputs, device, _enable_options, _disable_options)

    def _execute(
        self, inputs: Iterable[Any], device: Any, enabled: Sequence[str] = (), disabled: Sequence[str] = ()
    ) -> list[torch.Tensor]:
        """Runs one call. This is the hot path: a flat list of plain arguments goes straight to the executor."""
        if dynamo_is_watching():
            return _execute_unwatched(self, inputs, device, enabled, disabled)
        executor = self._executor
        if enabled or disabled:
            variant = chosen_variant(enabled, disabled, self._settings.matmul)
            executor = self._executors.get(variant) or self._executors.setdefault(variant, self._make_executor(variant))
        if device is not None:
            device = as_device(device)
        if self._sharded.may_be_sharded or self._converts or profiler.active():
            return self._execute_general(executor, inputs, device)
        if not isinstance(inputs, _SEQUENCES):
            return self._execute_general(executor, inputs, device)
        try:
            return executor.run(inputs, device)
        except RuntimeError:
            # Nested lists are rare without vectors, and looking for them beforehand would tax every call.
            if not any(isinstance(entry, _SEQUENCES) or is_distributed(entry) for entry in inputs):
                raise
        return self._execute_general(executor, inputs, device)

    def _execute_general(self, executor: runtime.Executor, inputs: Iterable[Any], device: Any) -> list[torch.Tensor]:
        """Runs a call that is sharded or profiled, or has nested lists, FP4, complex values or forwarded scalars."""
        if self._sharded.takes(inputs := flatten(inputs)):
            variant = next(key for key, x in self._executors.items() if x is executor)
            if not variant.uses_fma:
                raise RuntimeError("a sharded call cannot disable fma")
            return self._sharded.run(inputs, device, variant.matmul)
        arguments, self._sharded.output_specs = self._arguments(inputs), ()
        if profiler.active():
            results = profiler.run(executor, arguments, device, self._id)
        else:
            results = executor.run(arguments, device)
        results = self._packing.results(results) if self._packing else results
        for output, position in self._forwarded.items():
            if is_host_scalar(given := inputs[position]):  # Kernels get its value, but the tensor stays on the CPU.
                results[output] = given
        return results

    def _arguments(self, inputs: Iterable[Any]) -> list[Any]:
        arguments = plain_tensors(flatten(inputs))
        return self._packing.arguments(arguments) if self._packing else arguments

    @outside_dynamo
    def _explain(self, inputs: Iterable[Any], device: Device = None, backend: str | None = None) -> runtime.Report:
        if self._sharded.takes(inputs := flatten(inputs)):
            return self._sharded.explain(inputs, as_device(device), runtime.checked_backend(backend))
        return self._executor.explain(self._arguments(inputs), as_device(device), runtime.checked_backend(backend))

    @outside_dynamo
    def _plan(self, inputs: Iterable[Any]) -> Plan:
        return self._executor.plan(self._arguments(inputs))

    def get_output_shardings(self) -> list[Sharding]:
        """How each result of the latest call is sharded. The list is empty if that call had no mesh."""
        return [*map(Sharding, self._sharded.output_specs)]

    def is_compiled(self, inputs: Iterable[Any], device: Device = None) -> bool:
        """Whether a call with these sizes and layouts has been planned."""
        arguments = self._arguments(inputs)
        return any(executor.is_ready(arguments, as_device(device)) for executor in self._executors.values())

    def get_cuda_kernel(self, inputs: Iterable[Any], intrinsic_code: bool = False, device: Device = None) -> str:
        """The source of each kernel, after the prelude if `intrinsic_code`. CPU tensors stand for a described GPU's."""
        sources = dict.fromkeys(kernel.source for kernel in self._explain(inputs, device, "cuda").kernels)
        return "\n".join([*([nvrtc.prelude_text()] if intrinsic_code else []), *sources])

    def get_scheduled_ir(self, inputs: Iterable[Any], tensor_transforms: bool = False, device: Device = None) -> str:
        """The graph and its plan. With `tensor_transforms`, the loops of each kernel too."""
        return _scheduled_ir(self._explain(inputs, device), tensor_transforms)

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str:
        """As `get_scheduled_ir`, for the call that was planned last."""
        if (report := self._executor.latest_report()) is None:
            raise RuntimeError("no kernel has been planned yet")
        return _scheduled_ir(report, tensor_transforms)


_execute_unwatched = hidden_from_dynamo(FusionExecutorCache._execute)


def _scheduled_ir(report: runtime.Report, with_loops: bool) -> str:
    loops = (f"{kernel.name}:\n{next(iter(kernel.passes().values()))}" for kernel in report.kernels)
    return "\n\n".join([str(report), *(loops if with_loops else ())])


class LRUCache:
    """Gives equal programs one `FusionExecutorCache`, and forgets the least recently used beyond `max_fusions`."""

    def __init__(self, max_fusions: int) -> None:
        if as_int(max_fusions, "max_fusions") < 1:
            raise RuntimeError(f"max_fusions must be positive, but is {max_fusions}")
        self._capacity, self._lookups, self._hits = max_fusions, 0, 0
        self._entries: OrderedDict[object, FusionExecutorCache] = OrderedDict()
        self._lock = threading.Lock()

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        key = as_fusion(fusion)._key()
        with delaying_forks(), self._lock:
            if key in self._entries:
                self._hits += 1
                self._entries.move_to_end(key)
            else:
                self._entries[key] = FusionExecutorCache(fusion, fusion_id=self._lookups - self._hits)
            self._lookups += 1
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
            return self._entries[key]

    def num_fusions(self) -> int:
        return len(self._entries)

    def stats(self) -> str:
        return f"{self.num_fusions()} of at most {self._capacity} fusions; {self._hits} hits in {self._lookups} lookups"


class LruFusionCache:
    """Decorates a function that returns a definition, so that equal definitions share what they compile."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self._cache = LRUCache(max_fusions)

    def __call__(self, define: Callable[..., Any]) -> Any:
        @functools.wraps(define)
        def cached(*args: Any, **kwargs: Any) -> Any:
            fd = define(*args, **kwargs)
            fd.fec = self._cache.cache_compile(fd.fusion)
            return fd

        vars(cached).update(stats=self._cache.stats, num_fusions=self._cache.num_fusions)
        return cached
