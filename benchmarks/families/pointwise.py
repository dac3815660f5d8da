"""Programs without a reduction."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.accuracy import WrongResult
from benchmarks.families.base import Builder, Family, Handle, in_fp64, randn, wide


class SwiGlu(Family):
    name = "swiglu"
    bytes_per_element = 6

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        return [randn(rows, width), randn(rows, width)]

    def formula(self, gate: Tensor, up: Tensor) -> list[Tensor]:
        return [F.silu(gate) * up]

    def define(self, b: Builder, gate: Handle, up: Handle) -> list[Handle]:
        return [b.narrow(b.ops.mul(b.ops.silu(b.wide(gate)), b.wide(up)))]

    def liger(self, gate: Tensor, up: Tensor) -> list[Tensor]:
        from liger_kernel.ops.swiglu import swiglu_forward

        return [swiglu_forward(gate, up)[2]]


class AddTranspose(Family):
    name = "add_transpose"
    bytes_per_element = 6

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        return [randn(rows, width), randn(rows, width)]

    def formula(self, x: Tensor, y: Tensor) -> list[Tensor]:
        return [(x + y).t().contiguous()]

    def define(self, b: Builder, x: Handle, y: Handle) -> list[Handle]:
        ops = b.ops
        return [ops.stride_order(ops.permute(b.narrow(ops.add(b.wide(x), b.wide(y))), [1, 0]), [1, 0])]


class BiasGeluDropout(Family):
    name = "bias_gelu_dropout"
    keep = 0.9

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        return [randn(rows, width), randn(width)]

    def formula(self, x: Tensor, bias: Tensor) -> list[Tensor]:
        return [F.dropout(F.gelu(wide(x) + wide(bias), approximate="tanh"), 1 - self.keep).to(x.dtype)]

    def define(self, b: Builder, x: Handle, bias: Handle) -> list[Handle]:
        ops = b.ops
        x = ops.add(b.wide(x), b.per_column(b.wide(bias)))
        inner = ops.mul(ops.add(x, ops.mul(ops.mul(ops.mul(x, x), x), 0.044715)), math.sqrt(2 / math.pi))
        gelu = ops.mul(ops.mul(x, 0.5), ops.add(ops.tanh(inner), 1.0))
        kept = ops.lt(ops.uniform(0.0, 1.0, [x.size(0), x.size(1)], dtype=b.types.Float), self.keep)
        return [b.narrow(ops.mul(ops.mul(gelu, b.wide(kept)), 1 / self.keep))]

    def reference(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The value that each element has if it is kept."""
        x, bias = in_fp64(inputs)
        return [F.gelu(x + bias, approximate="tanh") / self.keep]

    def errors(self, results: Sequence[Tensor], references: Sequence[Tensor]) -> list[float]:
        kept = results[0] != 0
        # GELU itself rounds to zero far below the origin, where a kept element looks dropped.
        telling = references[0].abs() > 1e-2
        count = int(telling.sum())
        rate = int((kept & telling).sum()) / count
        if abs(rate - self.keep) > 6 * math.sqrt(self.keep * (1 - self.keep) / count):
            raise WrongResult(f"dropout kept {rate:.4f} of the elements, not {self.keep}")
        return super().errors(results, [references[0] * kept])


class Rope(Family):
    """Rotary embedding of the queries and keys, laid out as [batch, position, head, feature]."""

    name = "rope"
    fixed_width = True
    head_size = 128

    def inputs(self, batch: int, positions: int, query_heads: int, key_heads: int) -> list[Tensor]:
        frequencies = 10000 ** (-torch.arange(0, self.head_size, 2) / self.head_size)
        angles = (torch.arange(positions)[:, None] * frequencies).repeat(1, 2)
        queries, keys = (randn(batch, positions, heads, self.head_size) for heads in (query_heads, key_heads))
        return [queries, keys, angles.cos().bfloat16(), angles.sin().bfloat16()]

    def formula(self, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        cos, sin = wide(cos)[:, None], wide(sin)[:, None]

        def rotate(x: Tensor) -> Tensor:
            low, high = x.chunk(2, -1)
            return x * cos + torch.cat([-high, low], -1) * sin

        return [rotate(wide(x)).to(x.dtype) for x in (queries, keys)]

    def define(self, b: Builder, queries: Handle, keys: Handle, cos: Handle, sin: Handle) -> list[Handle]:
        ops, half = b.ops, self.head_size // 2
        cos, sin = (ops.broadcast(b.wide(table), [True, False, True, False]) for table in (cos, sin))

        def rotate(x: Handle) -> Handle:
            outer = [x.size(0), x.size(1), x.size(2)]
            low = b.wide(ops.slice(x, [0, 0, 0, 0], [*outer, half]))
            high = b.wide(ops.slice(x, [0, 0, 0, half], [*outer, self.head_size]))
            return ops.add(ops.mul(b.wide(x), cos), ops.mul(ops.cat([ops.neg(high), low], 3), sin))

        return [b.narrow(rotate(x)) for x in (queries, keys)]

    def liger(self, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        from liger_kernel.ops.rope import _rope_strided

        return list(_rope_strided(queries, keys, cos, sin, self.head_size, seq_dim=1, backward=False))


class AdamW(Family):
    """One FP32 step, in place, over GPT-2's parameters. Each is followed by its gradient and its two moments."""

    name = "adamw_gpt2"
    slow_to_compile = True

    rate, decay, beta1, beta2, eps, step = 1e-3, 0.1, 0.9, 0.999, 1e-8, 10
    step_size = rate / (1 - beta1**step)
    correction = 1 / math.sqrt(1 - beta2**step)

    def inputs(self, layers: int, hidden: int, vocabulary: int, positions: int) -> list[Tensor]:
        norm = [(hidden,), (hidden,)]
        attention = [(hidden, 3 * hidden), (3 * hidden,), (hidden, hidden), (hidden,)]
        feed_forward = [(hidden, 4 * hidden), (4 * hidden,), (4 * hidden, hidden), (hidden,)]
        shapes = [(vocabulary, hidden), (positions, hidden), *(norm + attention + norm + feed_forward) * layers, *norm]
        return [
            tensor
            for shape in shapes
            for tensor in (torch.randn(shape) * 0.02, torch.randn(shape), torch.randn(shape), torch.rand(shape) + 0.01)
        ]

    def formula(self, *tensors: Tensor) -> list[Tensor]:
        for start in range(0, len(tensors), 4):
            parameter, grad, mean, square = tensors[start : start + 4]
            mean.mul_(self.beta1).add_(grad, alpha=1 - self.beta1)
            square.mul_(self.beta2).add_(grad * grad, alpha=1 - self.beta2)
            direction = mean / (square.sqrt() * self.correction + self.eps)
            parameter.mul_(1 - self.rate * self.decay).sub_(direction, alpha=self.step_size)
        return []

    def define(self, b: Builder, *tensors: Handle) -> list[Handle]:
        ops = b.ops
        for start in range(0, len(tensors), 4):
            parameter, grad, mean, square = tensors[start : start + 4]
            new_mean = ops.add(ops.mul(mean, self.beta1), ops.mul(grad, 1 - self.beta1))
            new_square = ops.add(ops.mul(square, self.beta2), ops.mul(ops.mul(grad, grad), 1 - self.beta2))
            direction = ops.div(new_mean, ops.add(ops.mul(ops.sqrt(new_square), self.correction), self.eps))
            decayed = ops.mul(parameter, 1 - self.rate * self.decay)
            b.fd.add_output(ops.sub(decayed, ops.mul(direction, self.step_size)), parameter)
            b.fd.add_output(new_mean, mean)
            b.fd.add_output(new_square, square)
        return []

    def results(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        return [tensor for index, tensor in enumerate(inputs) if index % 4 != 1]
