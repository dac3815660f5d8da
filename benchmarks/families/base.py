"""What a family of cases consists of, and the helpers that their programs share."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks import accuracy
from benchmarks.timing import nbytes

# A tensor or scalar of either builder: fusion's and nvFuser's classes share no base.
Handle = Any

EPS = 1e-5
DATA_TYPES = {torch.bfloat16: "BFloat16", torch.float32: "Float", torch.int64: "Int"}


class Builder:
    """An open definition of `fusion` or `nvfuser_direct`."""

    def __init__(self, module: ModuleType, fd: Any, dtype: torch.dtype) -> None:
        self.fd = fd
        self.ops = fd.ops
        self.types = module.DataType
        self.stored_type = getattr(self.types, DATA_TYPES[dtype])

    def input(self, like: Tensor, fixed_width: bool) -> Handle:
        shape = [-1] * like.ndim
        if fixed_width:
            shape[-1] = like.shape[-1]
        innermost_first = sorted(range(like.ndim), key=like.stride)
        return self.fd.define_tensor(
            shape=shape,
            contiguity=True,
            dtype=getattr(self.types, DATA_TYPES[like.dtype]),
            stride_order=[innermost_first.index(dim) for dim in range(like.ndim)],
        )

    def wide(self, x: Handle) -> Handle:
        return self.ops.cast(x, self.types.Float)

    def narrow(self, x: Handle) -> Handle:
        return self.ops.cast(x, self.stored_type)

    def per_row(self, vector: Handle) -> Handle:
        return self.ops.broadcast(vector, [False, True])

    def per_column(self, vector: Handle) -> Handle:
        return self.ops.broadcast(vector, [True, False])

    def row_sum(self, x: Handle) -> Handle:
        return self.ops.sum(x, [1], keepdim=True)

    def row_mean(self, x: Handle, width: Handle) -> Handle:
        return self.ops.div(self.row_sum(x), width)


class Family:
    """One program at any shape."""

    name: str
    # Makes the inputs from the sizes of a case.
    inputs: Callable[..., list[Tensor]]
    # The program in PyTorch: run as it is, compiled by Inductor, and the reference when given FP64 inputs.
    formula: Callable[..., list[Tensor]]
    # The program for the builder: takes a `Builder` and the inputs' handles, and returns the outputs' handles.
    define: Callable[..., list[Handle]]
    liger: Callable[..., list[Tensor]] | None = None

    liger_max_width = 65536
    # Bytes moved for each element of the shape, from which a random case gets its number of rows.
    bytes_per_element = 4
    fixed_width = False
    slow_to_compile = False

    def definition(self, module: ModuleType, inputs: Sequence[Tensor], **options: object) -> Any:
        with module.FusionDefinition(**options) as fd:
            builder = Builder(module, fd, inputs[0].dtype)
            for output in self.define(builder, *(builder.input(tensor, self.fixed_width) for tensor in inputs)):
                fd.add_output(output)
        return fd

    def results(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        """The tensors that a call wrote."""
        return list(outputs)

    def reference(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        exact = in_fp64(inputs)
        return self.results(exact, self.formula(*exact))

    def errors(self, results: Sequence[Tensor], references: Sequence[Tensor]) -> list[float]:
        return accuracy.rms_errors(results, references)

    def floor_bytes(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> int:
        """The least traffic that any implementation has."""
        return nbytes(inputs) + nbytes(results)


def in_fp64(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def wide(x: Tensor) -> Tensor:
    """Converts to FP32, unless `x` is the FP64 of a reference."""
    return x if x.dtype == torch.float64 else x.float()
