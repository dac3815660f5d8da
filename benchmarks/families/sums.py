"""Plain reductions."""

from torch import Tensor

from benchmarks.families.base import Builder, Family, Handle, randn, wide


class Sum(Family):
    bytes_per_element = 2

    def __init__(self, name: str, dims: list[int]) -> None:
        self.name = name
        self.dims = dims

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        return [randn(rows, width)]

    def formula(self, x: Tensor) -> list[Tensor]:
        return [wide(x).sum(self.dims).to(x.dtype)]

    def define(self, b: Builder, x: Handle) -> list[Handle]:
        return [b.narrow(b.ops.sum(b.wide(x), self.dims))]
