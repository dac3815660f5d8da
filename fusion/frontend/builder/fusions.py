"""`Fusion`, a recorded program that is independent of any `FusionDefinition`, and `FusionGuard`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch

from fusion import runtime
from fusion.frontend.builder import outputs
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.inputs import register
from fusion.frontend.builder.literals import wrong_type
from fusion.frontend.builder.recording import CURRENT, Recording, recorded
from fusion.frontend.builder.repro.source import function_source, is_only_math
from fusion.frontend.builder.scheduling.params import CompileParams, expect_default_compilation
from fusion.ir import Scalar
from fusion.ir.graph import without_generator
from fusion.ir.passes.verify import verify


class Fusion:
    """A recorded program. Two are equal if the same calls made them, but one with a schedule or a mesh is unique."""

    def __init__(self, recording: Recording | None = None) -> None:
        self._recording = recording or Recording()

    def inputs(self) -> list[Val]:
        return list(self._recording.inputs)

    def outputs(self) -> list[TensorView]:
        """The returned tensors, then those that are only written in place."""
        return [cast(TensorView, handle) for handle, _ in self._recording.outputs()]

    def vals(self) -> list[Val]:
        """Each value that a call has returned."""
        results = (each for call in self._recording.calls for each in call.results)
        return list(dict.fromkeys(each for each in results if isinstance(each, Val)))

    def add_input(self, input: Val) -> None:
        """Makes a result of the module's `define_tensor` or `define_scalar` the next input."""
        with active(self):
            add_input(input)

    def add_output(self, output: Val, alias_input: Val | None = None) -> None:
        with active(self):
            recorded(outputs.add_output)(*((output,) if alias_input is None else (output, alias_input)))

    def print_math(self, from_outputs_only: bool = True) -> str:
        """The values that the outputs need, one on each line. Without `from_outputs_only`, every call as written."""
        return str(self._recording.graph()) if from_outputs_only else function_source(self._recording)

    def print_kernel(self, compile_params: CompileParams | None = None) -> str:
        """The CUDA source of the program as it is manually scheduled, for dense inputs with large run-time sizes."""
        graph = verify(self._recording.graph())
        expect_default_compilation(compile_params)
        manual, arch = self._recording.manual_choice(graph), self._recording.settings.arch
        executor = runtime.Executor(graph, "cuda", manual, arch=arch, fixes_lengths=False)
        report = executor.explain_example([*map(_example, without_generator(graph).inputs)], torch.device("cpu"))
        return "\n".join(kernel.source for kernel in report.kernels)

    def _key(self) -> object:
        recording = self._recording
        return (recording.settings, function_source(recording)) if is_only_math(recording) else recording

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fusion) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return function_source(self._recording)


_OPEN_SIZE = 1024
"""The value that `print_kernel` assumes for each run-time size and scalar."""


def _example(declared: Any) -> Any:
    if isinstance(declared, Scalar):
        return _OPEN_SIZE
    shape: Sequence[int] = [extent.value if extent.is_constant else _OPEN_SIZE for extent in declared.shape]
    return torch.empty_permuted(shape, declared.order, dtype=declared.dtype.torch_dtype, device="meta")


@recorded
def add_input(input: Val) -> None:
    register(input)


def as_fusion(fusion: object) -> Fusion:
    if not isinstance(fusion, Fusion):
        raise wrong_type("fusion", "a Fusion", fusion)
    return fusion


@contextmanager
def active(fusion: Fusion) -> Iterator[None]:
    """Makes builder calls in the `with` block record into `fusion`."""
    token = CURRENT.set(as_fusion(fusion)._recording)
    try:
        yield
    finally:
        CURRENT.reset(token)


class FusionGuard:
    """While it is alive, this thread's builder calls record into `fusion`."""

    _recording: Recording | None = None

    def __init__(self, fusion: Fusion) -> None:
        self._before: Any = CURRENT.get(None)
        self._recording = as_fusion(fusion)._recording
        CURRENT.set(self._recording)

    def __del__(self) -> None:
        if self._recording is not None and CURRENT.get(None) is self._recording:
            CURRENT.set(self._before)
