"""`FusionDefinition`: records a program, and runs it."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

import torch

from fusion import runtime
from fusion.frontend.builder import inputs as declared
from fusion.frontend.builder import ops, schedule
from fusion.frontend.builder.execution.executors import Device, FusionExecutorCache
from fusion.frontend.builder.execution.kernel_executor import KernelExecutor
from fusion.frontend.builder.execution.options import as_device, flatten
from fusion.frontend.builder.fusions import Fusion
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.literals import as_int
from fusion.frontend.builder.multidevice.annotations import is_sharded
from fusion.frontend.builder.outputs import add_output
from fusion.frontend.builder.pytorch_utils import torch_dtype_to_nvfuser_dtype
from fusion.frontend.builder.recording import CURRENT, Recording, Settings, current, recorded
from fusion.frontend.builder.repro import examples, scripts, source
from fusion.frontend.builder.scheduling.params import HeuristicParams, as_params
from fusion.frontend.builder.validation.compare import validate
from fusion.ir import DataType
from fusion.scheduler.schedule.manual.tuning import Tuning

Handle = TypeVar("Handle", bound=Val)


class FusionDefinition:
    """A tensor program. Record it in a `with` block, then call `execute`.

    `backend` names the back end that runs it. By default the inputs' device decides. With `batch_invariant`, the bits
    of a row's results do not depend on how many rows there are, or on where among them it is. That holds for inputs of
    one layout, whose leading sizes are declared as -1. `matmul` says where matmuls run: "fusion" in our kernels
    wherever they can, "aten" in ATen, and "auto" in whichever should be faster. With `autotune`, each kernel's best
    candidates are timed on scratch tensors, and the fastest runs. `arch`, such as "sm_80", picks the kernels and the
    limits of a generation of GPUs, which the emulator and any later GPU can run.
    """

    ops = ops
    sched = schedule

    fec: FusionExecutorCache
    """The executor that `execute` uses. The first call creates it, unless one has been assigned."""
    ke: KernelExecutor
    """The executor that `manual_execute` uses. The first call creates it, unless one has been assigned."""
    _fusion: Fusion

    def __init__(
        self,
        backend: str | None = None,
        *,
        batch_invariant: bool = False,
        matmul: str = "auto",
        autotune: bool = False,
        arch: str | None = None,
    ) -> None:
        backend, matmul = runtime.checked_backend(backend), runtime.checked_matmul(matmul)
        self._settings = Settings(backend, batch_invariant, matmul, autotune, runtime.arch_for(backend, arch))
        self._token: contextvars.Token[Recording] | None = None
        self._forget()

    def _forget(self) -> None:
        """Drops the recorded program and all that was compiled for it."""
        for name in ("_fusion", "fec", "ke"):
            vars(self).pop(name, None)
        self._ran_by: str | None = None
        self._saved_call: list[str] | None = None
        self._saved_inputs: list[Any] = []

    def __enter__(self) -> FusionDefinition:
        if self._token is not None:
            raise RuntimeError("this definition is already being recorded")
        self._forget()
        self._fusion = Fusion(Recording(self._settings))
        self._token = CURRENT.set(self._fusion._recording)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._token is not None
        CURRENT.reset(self._token)
        self._token = None
        if error_type is not None:
            self._forget()  # Half a program must not run as if it were whole.

    @property
    def fusion(self) -> Fusion:
        """The recorded program."""
        if hasattr(self, "_fusion"):
            return self._fusion
        if hasattr(self, "fec"):
            return self.fec.fusion()
        raise NotImplementedError("nothing has been recorded: define the program in a `with` block first")

    @overload
    def define_tensor(
        self,
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> TensorView: ...

    @overload
    def define_tensor(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> TensorView: ...

    @recorded
    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        """Declares the next input, by its shape and contiguity or by an example's sizes and strides.

        A size of -1 is known at run time, and a size of 1 broadcasts. `stride_order` gives each dim's rank in memory,
        0 being innermost. A `contiguity` list is in memory order, outermost first, with None for a broadcast dim.
        """
        self._expect_current()
        return _registered(declared.define_tensor(*args, **kwargs))

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        """Declares the next input, with the rank, dtype and layout of `tensor`."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"from_pytorch: tensor must be a torch.Tensor, but got a {type(tensor).__name__}")
        dtype, is_cpu = torch_dtype_to_nvfuser_dtype(tensor.dtype), tensor.is_cpu and tensor.ndim == 0
        return self.define_tensor(
            sizes=tensor.shape, strides=tensor.stride(), dtype=dtype, static_sizes=static_sizes, is_cpu=is_cpu
        )

    @recorded
    def define_scalar(self, value: complex | DataType | None = None, dtype: DataType | None = None) -> Val:
        """Defines a constant if there is a value. Otherwise it declares the next input, by default a Double."""
        self._expect_current()
        scalar = declared.define_scalar(value, dtype)
        return _registered(scalar) if scalar.is_symbolic() else scalar

    @recorded
    def define_vector(self, size: int) -> list[Val]:
        """Declares the next `size` inputs as Int scalars. `execute` takes them as one list, or one by one."""
        self._expect_current()
        if as_int(size, "size") < 0:
            raise RuntimeError(f"size cannot be negative, but is {size}")
        current().takes_vectors = True
        return [_registered(declared.define_scalar(DataType.Int)) for _ in range(size)]

    @recorded
    def add_output(self, output: Val, alias_input: Val | None = None) -> None:
        """Has `execute` return `output`, or write it in place into `alias_input`, in that input's dtype."""
        self._expect_current()
        add_output(output, alias_input)

    def execute(
        self,
        inputs: Iterable[Any],
        *,
        device: Device = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """Runs the program, compiling what these inputs need, and returns its outputs."""
        cache = self.fec if self._ran_by == "execute" else self._cache_to_run("execute")
        if save_repro_inputs:
            inputs = flatten(inputs)
            options = {"_enable_options": _enable_options, "_disable_options": _disable_options}
            self._saved_call = scripts.automatic_call(inputs, as_device(device), **options)
            self._saved_inputs = [*map(examples.described, inputs)]
        return cache._execute(inputs, device, _enable_options, _disable_options)

    def manual_execute(
        self, inputs: Iterable[Any], heuristic_params: HeuristicParams | None = None
    ) -> list[torch.Tensor]:
        """Runs the program exactly as it was scheduled. CPU tensors run on the emulator."""
        tuning = None if heuristic_params is None else as_params(heuristic_params)._tuning()
        device = None if heuristic_params is None else heuristic_params.cparams.device
        return self._cache_to_run("manual_execute", tuning)._execute(inputs, device)

    def validate(
        self,
        inputs: Iterable[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Device = None,
        **kwargs: Any,
    ) -> list[torch.Tensor]:
        """Runs `execute`, and compares the results with the references, or with ATen's if there are none."""
        given, cache = flatten(inputs), self._cache_to_run("execute")
        return validate(cache, lambda: self.execute(given, device=device, **kwargs), given, reference_outputs, device)

    def manual_validate(
        self, inputs: Iterable[Any], reference_outputs: Sequence[torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        """Runs `manual_execute`, and compares the results with the references, or with ATen's if there are none."""
        given, cache = flatten(inputs), self._cache_to_run("manual_execute")
        return validate(cache, lambda: self.manual_execute(given), given, reference_outputs, None)

    def explain(
        self, inputs: Iterable[Any], *, device: Device = None, backend: str | None = None, manual: bool = False
    ) -> runtime.Report:
        """Compiles what `execute` would, or `manual_execute` if `manual`, and reports on it. Nothing runs."""
        return self._cache(manual=manual)._explain(inputs, device, backend)

    def repro_script_for(self, inputs: Iterable[Any] | None = None) -> str:
        """A script that records this program. With `inputs`, it also runs on random ones of their sizes and layouts."""
        recording = self._recorded()
        if inputs is None:
            return scripts.script(recording)
        latest = self.ke._latest if hasattr(self, "ke") else None
        tuning = latest._manual if latest is not None and isinstance(latest._manual, Tuning) else recording.tuning
        is_scheduled = (recording.is_scheduled or tuning is not None) and not is_sharded(recording)
        if self._ran_by == "manual_execute" or (self._ran_by is None and is_scheduled):
            return scripts.script(recording, scripts.manual_call(flatten(inputs), tuning))
        return scripts.script(recording, scripts.automatic_call(flatten(inputs)))

    def last_repro_script(self) -> str:
        """A script that repeats the latest call of `execute` that had `save_repro_inputs=True`."""
        if self._saved_call is None:
            raise AssertionError("no inputs have been saved: call execute with save_repro_inputs=True first")
        return scripts.script(self._recorded(), self._saved_call)

    @property
    def fake_inputs(self) -> list[Any]:
        """The inputs of the latest call of `execute` that had `save_repro_inputs=True`, as fake tensors."""
        return examples.faked(self._saved_inputs)

    def __repr__(self) -> str:
        """The source of a function `nvfuser_fusion(fd)` that makes the same calls, without any manual schedule."""
        is_recorded = hasattr(self, "_fusion") or hasattr(self, "fec")
        return source.function_source(self._recorded() if is_recorded else Recording())

    def _expect_current(self) -> None:
        if not hasattr(self, "_fusion") or current() is not self._fusion._recording:
            raise RuntimeError("the innermost `with` block is that of another definition")

    def _recorded(self) -> Recording:
        return self.fusion._recording

    def _cache_to_run(self, method: str, tuning: Tuning | None = None) -> FusionExecutorCache:
        """The executor for "execute" or "manual_execute". As in nvFuser, a definition may use only one of them."""
        if self._ran_by not in (None, method):
            raise AssertionError(f"{method} cannot be used on a definition that has been run by {self._ran_by}")
        cache = self._cache(manual=method == "manual_execute", tuning=tuning)
        self._ran_by = method if self._token is None else None
        return cache

    def _cache(self, *, manual: bool, tuning: Tuning | None = None) -> FusionExecutorCache:
        if self._token is not None:  # Inside its block the program may still grow, so nothing is cached.
            return FusionExecutorCache(self.fusion, auto_schedule=not manual, _tuning=tuning)
        if not manual:
            self.fec = vars(self).get("fec") or FusionExecutorCache(self.fusion)
            return self.fec
        self.ke = vars(self).get("ke") or KernelExecutor()
        return self.ke._cache_for(self.fusion, tuning)


def _registered(handle: Handle) -> Handle:
    declared.register(handle)
    return handle
