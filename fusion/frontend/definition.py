"""`FusionDefinition`: records a program, and runs it."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, overload

import torch

from fusion import runtime
from fusion.frontend import ops, schedule
from fusion.frontend.fp4 import PackingExecutor
from fusion.frontend.handles import TensorView, Val
from fusion.frontend.inputs import scalar_input, tensor_from_shape, tensor_from_strides
from fusion.frontend.literals import as_constant, as_dtype, as_int, is_int, wrong_type
from fusion.frontend.options import as_device, check_options, flatten
from fusion.frontend.outputs import add_output
from fusion.frontend.pytorch_utils import torch_dtype_to_nvfuser_dtype
from fusion.frontend.recording import CURRENT, Recording, current, recorded
from fusion.ir import DataType, arithmetic
from fusion.ir.verify import verify

_SEQUENCES = (list, tuple)


class Fusion:
    """A view of what a definition has recorded."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def inputs(self) -> list[Val]:
        return list(self._recording.inputs)

    def outputs(self) -> list[TensorView]:
        """The returned tensors, then those that are only written in place."""
        return [handle for handle, _ in self._recording.outputs()]

    def print_math(self) -> str:
        """The values that the outputs need, one a line."""
        return str(self._recording.graph())


class FusionDefinition:
    """A tensor program. Record it in a `with` block, then call `execute`.

    `backend` names the back end that runs it. By default the inputs' device decides. With `batch_invariant`, the bits
    of a row's results do not depend on how many rows there are, or on where among them it is. That holds for
    inputs of one layout, whose leading sizes are declared as -1. `matmul` says who runs matrix products: "fusion"
    wherever its kernels can, "aten", or with "auto" whichever should be faster.
    """

    ops = ops
    sched = schedule

    def __init__(self, backend: str | None = None, *, batch_invariant: bool = False, matmul: str = "auto") -> None:
        self._batch_invariant, self._matmul = batch_invariant, runtime.checked_matmul(matmul)
        self._backend = runtime.checked_backend(backend)
        self._recording: Recording | None = None
        self._token: contextvars.Token[Recording] | None = None
        self._executor: runtime.Executor | None = None
        self._manual_executor: runtime.Executor | None = None
        self._ran_by: str | None = None
        self._takes_vectors = False

    def __enter__(self) -> FusionDefinition:
        if self._token is not None:
            raise RuntimeError("this definition is already being recorded")
        self._recording, self._takes_vectors = Recording(), False
        self._executor = self._manual_executor = self._ran_by = None
        self._token = CURRENT.set(self._recording)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._token is not None
        CURRENT.reset(self._token)
        self._token = None
        if error_type is not None:
            # Half a program must not run as if it were whole.
            self._recording = None

    @property
    def fusion(self) -> Fusion:
        return Fusion(self._recorded())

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
        second = args[1] if len(args) > 1 and isinstance(args[1], _SEQUENCES) else ()
        by_strides = any(map(is_int, second)) or kwargs.keys() & {"sizes", "strides", "static_sizes"}
        return tensor_from_strides(*args, **kwargs) if by_strides else tensor_from_shape(*args, **kwargs)

    @recorded
    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        """Declares the next input, with the rank, dtype and layout of `tensor`."""
        self._expect_current()
        if not isinstance(tensor, torch.Tensor):
            raise wrong_type("tensor", "a torch.Tensor", tensor)
        dtype, is_cpu = torch_dtype_to_nvfuser_dtype(tensor.dtype), tensor.is_cpu and tensor.ndim == 0
        return tensor_from_strides(tensor.shape, tensor.stride(), dtype, static_sizes, is_cpu)

    @recorded
    def define_scalar(self, value: bool | int | float | DataType | None = None, dtype: DataType | None = None) -> Val:
        """A constant if there is a value. Otherwise the next input, which is a Double by default."""
        self._expect_current()
        if isinstance(value, DataType) and dtype is None:
            value, dtype = None, value
        given = None if dtype is None or dtype is DataType.Null else as_dtype(dtype)
        if value is None:
            return scalar_input(given or DataType.Double)
        literal = as_constant(value, "value")
        return Val(arithmetic.cast(literal, given or literal.dtype))

    @recorded
    def define_vector(self, size: int) -> list[Val]:
        """Declares the next `size` inputs as Int scalars. `execute` takes them as one list, or one by one."""
        self._expect_current()
        if as_int(size, "size") < 0:
            raise RuntimeError(f"size cannot be negative, but is {size}")
        self._takes_vectors = True
        return [scalar_input(DataType.Int) for _ in range(size)]

    @recorded
    def add_output(self, output: Val, alias_input: Val | None = None) -> None:
        """Has `execute` return `output`, or write it in place into `alias_input`, in that input's dtype."""
        self._expect_current()
        add_output(output, alias_input)

    def execute(
        self,
        inputs: Iterable[Any],
        *,
        device: int | str | torch.device | None = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """Runs the program, compiling what these inputs need, and returns its outputs."""
        executor = self._executor
        if executor is None or self._ran_by != "execute":
            executor = self._executor_for("execute")
        if _enable_options or _disable_options:
            check_options(_enable_options, _disable_options)
        if device is not None:
            device = as_device(device)
        if self._takes_vectors or not isinstance(inputs, _SEQUENCES):
            return executor.run(flatten(inputs), device)
        try:
            return executor.run(inputs, device)
        except RuntimeError:
            # Nested lists are rare without vectors, and looking for them beforehand would tax every call.
            if not any(isinstance(entry, _SEQUENCES) for entry in inputs):
                raise
        return executor.run(flatten(inputs), device)

    def manual_execute(self, inputs: Iterable[Any]) -> list[torch.Tensor]:
        """Runs the program as one kernel, exactly as it was scheduled. CPU tensors run on the emulator."""
        return self._executor_for("manual_execute").run(flatten(inputs))

    def explain(
        self,
        inputs: Iterable[Any],
        *,
        device: int | str | torch.device | None = None,
        backend: str | None = None,
        manual: bool = False,
    ) -> runtime.Report:
        """Compiles what `execute` would, or `manual_execute` if `manual`, and reports on it. Nothing runs."""
        return self._get_executor(manual=manual).explain(
            flatten(inputs), as_device(device), runtime.checked_backend(backend)
        )

    def _expect_current(self) -> None:
        if current() is not self._recording:
            raise RuntimeError("the innermost `with` block is that of another definition")

    def _recorded(self) -> Recording:
        if self._recording is None:
            raise NotImplementedError("nothing has been recorded: define the program in a `with` block first")
        return self._recording

    def _executor_for(self, method: str) -> runtime.Executor:
        if self._ran_by not in (None, method):
            raise AssertionError(f"{method} cannot be used on a definition that has been run by {self._ran_by}")
        executor = self._get_executor(manual=method == "manual_execute")
        self._ran_by = method
        return executor

    def _get_executor(self, *, manual: bool) -> runtime.Executor:
        if executor := self._manual_executor if manual else self._executor:
            return executor
        recording = self._recorded()
        graph = recording.graph()
        if not graph.outputs:
            raise NotImplementedError("the definition has no outputs: call add_output in its `with` block")
        by_hand = recording.manual().finished(graph) if manual else None
        make = partial(PackingExecutor, recording) if PackingExecutor.is_needed(recording) else runtime.Executor
        executor = make(
            verify(graph), self._backend, by_hand, batch_invariant=self._batch_invariant, matmul=self._matmul
        )
        if self._token is not None:
            return executor  # Inside its block the program may still grow, so nothing is kept.
        if manual:
            self._manual_executor = executor
        else:
            self._executor = executor
        return executor
