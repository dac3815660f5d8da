"""The GEMMs that are written with the builder: fused epilogues, dequantised weights, and groups in BF16."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

import fusion
from benchmarks import matmul_cases
from benchmarks.low_precision_cases.base import Maker, lengths_around
from fusion import DataType, TensorView, ops

INT4_GROUP = 128
"""The number of 4-bit codes that share a scale and a zero point."""


@dataclass(frozen=True)
class Defined(matmul_cases.Case):
    """A GEMM that the builder records. A subclass gives its inputs, its program and its reference."""

    groups: int = 1

    def make(self, maker: Maker) -> list[Tensor]:
        return [maker.normal(self.m, self.k), self._weight(maker)]

    def program(self, *inputs: TensorView) -> TensorView:
        raise NotImplementedError

    def arguments(self, device: str, filled: bool = True) -> list[Tensor]:
        return self.make(Maker(device, filled))

    def definition(self, arguments: Sequence[Tensor], backend: str | None) -> fusion.FusionDefinition:
        with fusion.FusionDefinition(backend=backend, matmul="fusion") as definition:
            inputs = [definition.from_pytorch(x, static_sizes=True) for x in arguments]
            definition.add_output(_rounded(self.program(*inputs)))
        return definition

    def _weight(self, maker: Maker) -> Tensor:
        return maker.normal(self.n, self.k, deviation=self.k**-0.5)


def _rounded(x: TensorView) -> TensorView:
    return ops.cast(x, DataType.BFloat16)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return x.double() @ weight.double().T


class BiasGelu(Defined):
    def make(self, maker: Maker) -> list[Tensor]:
        return [*super().make(maker), maker.normal(self.n)]

    def program(self, x: TensorView, weight: TensorView, bias: TensorView) -> TensorView:
        y = ops.linear(x, weight, bias)
        cubic = ops.add(y, ops.mul(ops.mul(ops.mul(y, y), y), 0.044715))
        return ops.mul(ops.mul(y, 0.5), ops.add(ops.tanh(ops.mul(cubic, math.sqrt(2 / math.pi))), 1.0))

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        return [F.gelu(_linear(*arguments[:2]) + arguments[2], approximate="tanh")]


class Residual(Defined):
    def make(self, maker: Maker) -> list[Tensor]:
        return [*super().make(maker), maker.normal(self.m, self.n)]

    def program(self, x: TensorView, weight: TensorView, skipped: TensorView) -> TensorView:
        return ops.add(ops.linear(x, weight), skipped)

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        return [_linear(*arguments[:2]) + arguments[2]]


class TransposedResidual(Residual):
    def make(self, maker: Maker) -> list[Tensor]:
        return [maker.normal(self.m, self.k), self._weight(maker), maker.normal(self.n, self.m).T]


class SwiGlu(Defined):
    """Two matmuls in one kernel. `n` is the number of rows in each weight."""

    def make(self, maker: Maker) -> list[Tensor]:
        return [*super().make(maker), self._weight(maker)]

    def program(self, x: TensorView, gate: TensorView, up: TensorView) -> TensorView:
        return ops.mul(ops.silu(ops.linear(x, gate)), ops.linear(x, up))

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        x, gate, up = arguments
        return [F.silu(_linear(x, gate)) * _linear(x, up)]


def _random_bytes(maker: Maker, *shape: int) -> Tensor:
    codes = torch.empty(shape, dtype=torch.uint8, device=maker.device)
    return codes.random_(256) if maker.filled else codes


class Int8Weight(Defined):
    """A weight of 8-bit integers, with a scale for each of its rows."""

    def make(self, maker: Maker) -> list[Tensor]:
        return [maker.normal(self.m, self.k), self._codes(maker), maker.scales(self.n)]

    def _codes(self, maker: Maker) -> Tensor:
        return _random_bytes(maker, self.n, self.k).view(torch.int8)

    def program(self, x: TensorView, codes: TensorView, scales: TensorView) -> TensorView:
        return ops.mul(ops.linear(x, _rounded(codes)), ops.broadcast(scales, [True, False]))

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        return [_linear(*arguments[:2]) * arguments[2]]


class Fp8Weight(Int8Weight):
    def _codes(self, maker: Maker) -> Tensor:
        return maker.fp8(self.n, self.k)


class Int4Weight(Defined):
    """A weight of two codes to a byte, with a scale for each `INT4_GROUP` codes."""

    def make(self, maker: Maker) -> list[Tensor]:
        packed = _random_bytes(maker, self.n, self.k // 2)
        return [maker.normal(self.m, self.k), packed, maker.normal(self.n, self.k // INT4_GROUP, 1)]

    def program(self, x: TensorView, packed: TensorView, scales: TensorView) -> TensorView:
        pairs = ops.reshape(packed, [self.n, self.k // 2, 1])
        codes = ops.cat([ops.bitwise_and(pairs, 15), ops.bitwise_right_shift(pairs, 4)], 2)
        grouped = _rounded(ops.reshape(codes, [self.n, self.k // INT4_GROUP, INT4_GROUP]))
        return ops.linear(x, ops.reshape(_rounded(ops.mul(ops.sub(grouped, 8.0), scales)), [self.n, self.k]))

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        x, packed, scales = arguments
        codes = torch.stack([packed & 15, packed >> 4], -1).view(self.n, -1, INT4_GROUP)
        return [_linear(x, ((codes.bfloat16() - 8) * scales).flatten(1))]


class Spans(Defined):
    """Groups of about `m` rows that start anywhere, as in the forward pass of experts."""

    @property
    def lengths(self) -> list[int]:
        return lengths_around(self.m, self.groups)

    def make(self, maker: Maker) -> list[Tensor]:
        weights = maker.normal(self.groups, self.n, self.k).mT
        return [maker.normal(sum(self.lengths), self.k), weights, maker.integers([*accumulate(self.lengths)])]

    def program(self, a: TensorView, b: TensorView, ends: TensorView) -> TensorView:
        return ops.grouped_mm(a, b, ends)

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        groups = zip(arguments[0].split(self.lengths), arguments[1], strict=True)
        return [torch.cat([rows.double() @ weight.double() for rows, weight in groups])]


class SpansOfK(Spans):
    """Groups of about `k` positions along K, as in the weight gradients of experts."""

    @property
    def lengths(self) -> list[int]:
        return lengths_around(self.k, self.groups)

    def make(self, maker: Maker) -> list[Tensor]:
        a, b = (maker.normal(sum(self.lengths), size) for size in (self.m, self.n))
        return [a.T, b, maker.integers([*accumulate(self.lengths)])]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        groups = zip(arguments[0].split(self.lengths, 1), arguments[1].split(self.lengths), strict=True)
        return [torch.stack([a.double() @ b.double() for a, b in groups])]


PROGRAMS: dict[str, Callable[..., Defined]] = {
    "bias-gelu": BiasGelu,
    "residual": Residual,
    "transposed-residual": TransposedResidual,
    "swiglu": SwiGlu,
    "int8-weight": Int8Weight,
    "fp8-weight": Fp8Weight,
    "int4-weight": Int4Weight,
    "spans": Spans,
    "spans-of-k": SpansOfK,
}
