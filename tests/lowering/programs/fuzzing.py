"""Random epilogues of a 16-bit matmul, each under a random one of the configs that fit it."""

import math

import hypothesis
import torch
from fuzzing import Program
from lowering.programs.matmuls import aligned, any_config
from random_programs import SMALL, Value, laid_out, length, replaced

from fusion import DataType

ROWS = ("a", "a", ("*", "a", 8), ("*", "a", 16), 64, 200)
COLUMNS = ("b", ("*", "b", 8), ("*", "b", 32), ("*", "b", 128), 32, 64, 128, 160, 512)
DEPTHS = (("*", "c", 8), ("*", "c", 64), 16, 64, 200, 1024)
LONGEST_DEPTH = 2048
LARGE = 1 << 15
TYPICAL_SUM = 30
"""Twice the deviation at that depth. It is no strict bound, but far enough below what the types hold exactly."""


class ProductProgram(Program):
    """Operands are sparse, so that their products stay small."""

    SHARE_EXACT = math.inf  # Always, as the others are in FP64. A draw can be 1.
    MATMUL = "fusion"

    def start(self):
        choose = self.random.choice
        self.dtype, self.is_turned = choose((DataType.BFloat16, DataType.Half)), {}
        self.rank, self.clusters = self.random.randrange(1 << 16), choose((1, 2, 0))
        self.left = self.operand((*choose(((), (), (), (3,))), choose(ROWS), choose(DEPTHS)))
        return self.product(self.left, choose(COLUMNS)), self.random.random() < 0.5

    def choices(self, steps):
        epilogue = (self.binary, self.binary, self.unary, self.cast, self.noise, self.reduce_blocks, self.gate)
        return [*super().choices(steps), *epilogue * 4]

    def use(self, x):
        self.used.add(x)
        if x.bound <= SMALL:
            return x
        finite = self.ops.clamp(x.handle, -LARGE, LARGE)  # A sum can overflow a Half, and inf has no remainder.
        return super().use(Value(finite, x.shape, LARGE))

    def operand(self, shape):
        def values(size, _):
            return torch.randint(-1, 2, size) * (torch.rand(size) < 0.5)

        self.is_turned[len(self.makers)] = self.random.random() < 0.35
        return Value(self.declare(shape, self.dtype, values), shape, 1)

    def product(self, x, columns):
        kind, depth = self.random.random(), x.shape[-1]
        if kind < 0.5:
            bias = [self.operand((columns,)).handle] if kind < 0.2 else []
            result = self.ops.linear(x.handle, self.operand((columns, depth)).handle, *bias)
        else:
            batch = x.shape[:-2] if kind < 0.8 else ()
            result = self.ops.matmul(x.handle, self.operand((*batch, depth, columns)).handle)
        return Value(result, (*x.shape[:-1], columns), TYPICAL_SUM)

    def gate(self, x):
        """Joins the halves of the last dim, or `x` and a second matmul of the same operand."""
        last, columns = len(x.shape) - 1, x.shape[-1]
        if x.shape == self.values[0].shape and self.random.random() < 0.5:
            other = self.product(self.left, columns)
            return Value(self.ops.sub(x.handle, other.handle), x.shape, x.bound + other.bound)
        if not isinstance(columns, int) or columns % 2:
            return self.binary(x)
        starts, ends = [0] * len(x.shape), x.handle.shape()
        first, second = (
            self.ops.slice(x.handle, replaced(starts, last, start), replaced(ends, last, start + columns // 2))
            for start in (0, columns // 2)
        )
        return Value(self.ops.sub(first, second), replaced(x.shape, last, columns // 2), 2 * x.bound)

    def draw_sizes(self, rng, *, shortest):
        sizes = super().draw_sizes(rng, shortest=max(shortest, 1))
        return sizes if sizes and length(self.left.shape[-1], sizes) <= LONGEST_DEPTH else None

    def draw_inputs(self, rng, sizes, *, dense):
        """Operands always lie so that TMA can address them, as the matmul would otherwise go to ATen."""
        inputs = super().draw_inputs(rng, sizes, dense=True)
        for position, x in enumerate(inputs):
            if position in self.is_turned and x.ndim > 1:
                inputs[position] = aligned(x.mT).mT if self.is_turned[position] else aligned(x)
            elif torch.is_tensor(x) and not dense:
                inputs[position] = laid_out(rng, x, may_repeat=False)
        return inputs

    def execute(self, inputs):
        with any_config(self.rank, self.clusters) as configs:
            has_product = any(each.scheduler == "matmul" for each in self.fd.explain(inputs).kernels)
            hypothesis.note(repr(configs))
            return self.fd.execute(inputs) if has_product else None
