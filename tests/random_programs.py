"""Random builder programs, with inputs for them at any size.

An exact program computes small whole numbers, so two right answers are equal whatever order they add in. A smooth one
is in FP64 and has no op that jumps, so they differ by roundings alone.
"""

import math
import random
from dataclasses import dataclass

import torch

from fusion import DataType

LENGTHS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32, 33, 48, 64, 67, 127, 128, 129, 256, 257, 520, 1031, 4096, 9001)
BLOCKED_DIMS = (("*", "a", 16), ("*", "b", 32), ("*", "c", 32), ("*", "b", 128), 64, 128, 160, "a")
MOST_ELEMENTS = 1 << 16
SMALL = 100
"""An exact operand is at most this, so that FP32 holds any sum of them and BF16 any one."""
EXACT_TYPES = (DataType.Float, DataType.Float, DataType.BFloat16, DataType.Half, DataType.Double, DataType.Int32)


def length(dim, sizes):
    """A dim is a number, the name of a size, or an operator and two dims."""
    if not isinstance(dim, tuple):
        return sizes.get(dim, dim)
    first, second = length(dim[1], sizes), length(dim[2], sizes)
    return first * second if dim[0] == "*" else first // second if dim[0] == "/" else max(first + second, 0)


def divisor(dim):
    """A number that divides the dim at any sizes."""
    if isinstance(dim, tuple):
        return divisor(dim[1]) * divisor(dim[2]) if dim[0] == "*" else 1
    return dim if isinstance(dim, int) else 1


def replaced(shape, axis, *dims):
    return (*shape[:axis], *dims, *shape[axis + 1 :])


@dataclass(frozen=True, eq=False)
class Value:
    handle: object
    shape: tuple
    bound: float = SMALL


class RandomProgram:
    """Records the program of a seed, or of a `random.Random`, into `fd`."""

    SHARE_EXACT = 0.65
    MATMUL = "auto"

    def __init__(self, seed, fd):
        self.random, self.fd, self.ops = seed if isinstance(seed, random.Random) else random.Random(seed), fd, fd.ops
        self.exact = self.random.random() < self.SHARE_EXACT
        self.makers, self.shapes, self.inputs, self.targets = [], [], [], set()
        with fd:
            first, in_blocks = self.start()
            self.values = [first]
            self.used = set()
            steps = (self.unary, self.binary, self.binary, self.reduce, self.normalize, self.normalize, self.cast)
            steps += (self.reduce_blocks,) * (6 if in_blocks else 1)
            others = (self.scatter, self.matmul, self.reduce_both_ways, self.flip_through_reshape)
            moves = (self.permute, self.reshape, self.broadcast, self.slice, self.pad, self.cat, self.gather)
            for _ in range(self.random.randint(2, 9)):
                x = self.values[-1] if self.random.random() < 0.7 else self.random.choice(self.values)
                step = self.random.choice(self.choices([*steps, *steps, *moves, *others]) if x.shape else steps[:3])
                self.values.append(step(self.use(x)))
                self.shapes.append(self.values[-1].shape)
            for x in self.values[1:]:
                if x not in self.used or self.random.random() < 0.15:
                    self.output(x)
            self.finish()

    def start(self):
        """The first value, and whether its dims are made of blocks."""
        rank = self.random.choice((1, 2, 2, 2, 3, 3, 4))
        shape = tuple(self.random.choices(("a", "b", "c", "a", "b", "c", 4, 6, 32), k=rank))
        if in_blocks := self.random.random() < 0.2:
            shape = (*shape[2:3], *(self.random.choice(BLOCKED_DIMS) for _ in range(2)))
        return self.tensor(shape), in_blocks

    def choices(self, steps):
        return steps

    def finish(self):
        """Runs in the definition's block, once the outputs are added."""

    def execute(self, inputs):
        """The results, or None if this call would not test what the program is meant to."""
        return self.fd.execute(inputs)

    def use(self, x):
        self.used.add(x)
        if not self.exact or x.bound <= SMALL:
            return x
        return Value(self.ops.remainder(x.handle, 11), x.shape, 11)

    def output(self, x):
        alike = [each for each in self.inputs if each[1].shape == x.shape and each[0] not in self.targets]
        if alike and self.random.random() < 0.3:
            position, target = self.random.choice(alike)
            self.targets.add(position)
            self.fd.add_output(self.use(x).handle, target.handle)
        else:
            self.fd.add_output(x.handle)

    def declare(self, shape, dtype, values):
        self.makers.append((shape, dtype, values))
        self.shapes.append(shape)
        declared = [dim if isinstance(dim, int) else -1 for dim in shape]
        return self.fd.define_tensor(declared, dtype=dtype)

    def tensor(self, shape):
        dtype = self.random.choice(EXACT_TYPES) if self.exact else DataType.Double
        values = (lambda size, _: torch.randint(-4, 5, size)) if self.exact else (lambda size, _: torch.randn(size))
        self.inputs.append((len(self.makers), x := Value(self.declare(shape, dtype, values), shape, 4)))
        return x

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def axes(self, x):
        if self.random.random() < 0.6:
            return [self.random.choice((0, len(x.shape) - 1, len(x.shape) - 1))]
        return sorted(self.random.sample(range(len(x.shape)), self.random.randint(1, len(x.shape))))

    def partner(self, x):
        """An operand to go with `x`: an earlier value, a new input, a ramp or a number."""
        kind = self.random.random()
        alike = [each for each in self.values if each.shape == x.shape[len(x.shape) - len(each.shape) :]]
        if kind < 0.45 and alike:
            return self.use(self.random.choice(alike))
        if kind < 0.8:
            return self.tensor(tuple(dim if self.random.random() < 0.7 else 1 for dim in x.shape))
        if kind < 0.87 and x.shape:
            axis = self.axis(x)
            ramp = self.ops.remainder(self.ops.iota(x.handle.size(axis)), 5)
            return Value(self.ops.broadcast(ramp, [each != axis for each in range(len(x.shape))]), x.shape, 5)
        if kind < 0.94:
            self.makers.append(None)
            return Value(self.fd.define_scalar(dtype=DataType.Double), (), 3)
        return Value(self.random.choice((0, 1, 2, -1)), (), 2)

    def unary(self, x):
        name = self.random.choice(("neg", "abs", "relu", "sign") if self.exact else ("neg", "tanh", "sigmoid", "sin"))
        return Value(getattr(self.ops, name)(x.handle), x.shape, x.bound)

    def binary(self, x):
        y, name = self.partner(x), self.random.choice(("add", "sub", "mul", "maximum", "where"))
        if name == "where" and self.exact:
            result = self.ops.where(self.ops.lt(x.handle, y.handle), self.ops.neg(x.handle), y.handle)
        else:
            result = getattr(self.ops, "add" if name == "where" else name)(x.handle, y.handle)
        return Value(result, x.shape, x.bound * y.bound if name == "mul" else x.bound + y.bound)

    def cast(self, x):
        dtype = self.random.choice((*EXACT_TYPES, DataType.Int)) if self.exact else DataType.Double
        handle = self.ops.segment_set(x.handle) if self.random.random() < 0.1 else x.handle
        return Value(self.ops.cast(handle, dtype), x.shape, x.bound)

    def reduce(self, x, keepdim=None):
        axes, name = self.axes(x), self.random.choice(("sum", "sum", "sum", "max", "min"))
        keepdim = self.random.random() < 0.3 if keepdim is None else keepdim
        shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keepdim or axis not in axes)
        return Value(getattr(self.ops, name)(x.handle, axes, keepdim), shape, math.inf if name == "sum" else x.bound)

    def normalize(self, x):
        ops, axes = self.ops, self.axes(x)
        if self.exact:
            total = self.use(self.reduce(x, keepdim=True))
            self.values.append(total)
            self.used.add(total)
            return Value(ops.sub(x.handle, total.handle), x.shape, x.bound + total.bound)
        if self.random.random() < 0.5:
            weights = ops.exp(ops.sub(x.handle, ops.max(x.handle, axes, True)))
            return Value(ops.div(weights, ops.sum(weights, axes, True)), x.shape)
        variance, mean = ops.var_mean(x.handle, axes, 0, True)
        return Value(ops.mul(ops.sub(x.handle, mean), ops.rsqrt(ops.add(variance, 0.5))), x.shape)

    def reduce_both_ways(self, x):
        if len(x.shape) < 2:
            return self.reduce(x)
        split = self.random.randrange(1, len(x.shape))
        along = self.ops.max(x.handle, list(range(split, len(x.shape))), True)
        centred = Value(self.ops.sub(x.handle, along), x.shape, 2 * x.bound)
        across = self.ops.sum(self.use(self.random.choice((x, centred))).handle, list(range(split)))
        self.values.append(Value(across, x.shape[split:], math.inf))
        return centred

    def reduce_blocks(self, x):
        """Takes each block's maximum from its elements, as quantisation would. The result may be stored transposed."""
        ops, sizes, shape, axes = self.ops, x.handle.shape()[:-2], list(x.shape[:-2]), []
        for size, dim in zip(x.handle.shape()[-2:], x.shape[-2:], strict=True):
            side = self.random.choice([1, *(side for side in (2, 16, 32, 32, 128) if divisor(dim) % side == 0)])
            sizes += [size] if side == 1 else [ops.div(size, side), side]
            shape.append(dim if side == 1 else ("/", dim, side))
            axes += [len(sizes) - 1] * (side > 1)
        if not axes:
            return self.unary(x)
        blocks = ops.reshape(x.handle, sizes)
        largest = ops.max(blocks, axes)
        spread = ops.broadcast(largest, [axis in axes for axis in range(len(sizes))])
        result = Value(ops.reshape(ops.sub(blocks, spread), x.handle.shape()), x.shape, 2 * x.bound)
        self.values.append(Value(largest, tuple(shape), x.bound))
        if self.random.random() < 0.4:
            self.fd.add_output(ops.stride_order(result.handle, list(range(len(x.shape)))))
        if self.random.random() < 0.6:
            return result
        self.values.append(result)
        return self.reduce_blocks(x)

    def matmul(self, x):
        weight = self.tensor((x.shape[-1], self.random.choice((x.shape[-1], 4))))
        result = self.ops.matmul(*(self.ops.cast(each.handle, DataType.Double) for each in (x, weight)))
        return Value(result, (*x.shape[:-1], weight.shape[1]), math.inf)

    def flip_through_reshape(self, x):
        """A reshape whose old and new dims have no boundary in common."""
        flat = self.ops.reshape(x.handle, [-1]) if self.random.random() < 0.5 else x.handle
        return Value(self.ops.reshape(flat, x.handle.shape()[::-1]), x.shape[::-1], x.bound)

    def permute(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return Value(self.ops.permute(x.handle, order), tuple(x.shape[axis] for axis in order), x.bound)

    def reshape(self, x):
        axis, sizes = self.axis(x), x.handle.shape()
        dim = x.shape[axis]
        if isinstance(dim, tuple) and dim[0] == "*":
            parts = self.random.sample(dim[1:], 2)
            extents = self.tensor(tuple(parts)).handle.shape()
        elif dim in (4, 6, 32):
            parts = extents = self.random.sample((2, dim // 2), 2)
        elif axis + 1 < len(x.shape):
            shape = (*x.shape[:axis], ("*", dim, x.shape[axis + 1]), *x.shape[axis + 2 :])
            sizes[axis : axis + 2] = [self.ops.mul(*sizes[axis : axis + 2])]
            return Value(self.ops.reshape(x.handle, sizes), shape, x.bound)
        else:
            parts, extents = (dim, 1), (sizes[axis], 1)
        result = self.ops.reshape(x.handle, replaced(sizes, axis, *extents))
        return Value(result, replaced(x.shape, axis, *parts), x.bound)

    def broadcast(self, x):
        axis, dim = self.random.randint(0, len(x.shape)), self.random.choice(("a", "b", "c", 4))
        sizes = x.handle.shape()
        sizes.insert(axis, self.tensor((dim,)).handle.size(0))
        result = self.ops.broadcast_in_dim(x.handle, sizes, [each for each in range(len(sizes)) if each != axis])
        return Value(result, (*x.shape[:axis], dim, *x.shape[axis:]), x.bound)

    def slice(self, x):
        axis, dropped = self.axis(x), self.random.choice((1, 1, 2, 4))
        sizes = x.handle.shape()
        kept = self.ops.maximum(self.ops.sub(sizes[axis], dropped), 0)
        start, end = (dropped, 1 << 40) if self.random.random() < 0.6 else (0, kept)
        starts, ends = replaced([0] * len(sizes), axis, start), replaced(sizes, axis, end)
        shape = replaced(x.shape, axis, ("+", x.shape[axis], -dropped))
        return Value(self.ops.slice(x.handle, starts, ends), shape, x.bound)

    def pad(self, x):
        axis, widths = self.axis(x), self.random.choice(((1, 0), (0, 3), (4, 4), (2, 1), (1, -1), (-1, 1)))
        fill = self.fd.define_scalar(self.random.choice((0, 2)), x.handle.dtype())
        result = self.ops.pad(x.handle, [0, 0] * (len(x.shape) - 1 - axis) + list(widths), fill)
        shape = replaced(x.shape, axis, ("+", x.shape[axis], sum(widths))) if sum(widths) else x.shape
        return Value(result, shape, x.bound + 2)

    def cat(self, x):
        axis = self.axis(x)
        other = x if self.random.random() < 0.3 else self.tensor(replaced(x.shape, axis, self.random.choice(("a", 8))))
        parts = self.random.sample([x.handle, self.ops.cast(other.handle, x.handle.dtype())], 2)
        shape = replaced(x.shape, axis, ("+", x.shape[axis], other.shape[axis]))
        return Value(self.ops.cat(parts, axis), shape, x.bound + 4)

    def gather(self, x):
        axis = self.axis(x)
        shape = replaced(x.shape, axis, self.random.choice((x.shape[axis], "b", 1)))

        def positions(size, sizes):
            return torch.randint(length(x.shape[axis], sizes), size)

        if self.random.random() < 0.5:
            index = self.declare((shape[axis],), DataType.Int, positions)
            return Value(self.ops.index_select(x.handle, index, axis), shape, x.bound)
        return Value(self.ops.gather(x.handle, self.declare(shape, DataType.Int, positions), axis), shape, x.bound)

    def scatter(self, x):
        axis = self.axis(x)
        shape = replaced(x.shape, axis, ("+", x.shape[axis], -1))

        def distinct_positions(size, sizes):
            order = torch.rand([length(dim, sizes) for dim in x.shape]).argsort(axis)
            return order.narrow(axis, 0, size[axis])

        index = self.declare(shape, DataType.Int, distinct_positions)
        updates = self.ops.cast(self.tensor(shape).handle, x.handle.dtype())
        return Value(self.ops.scatter(x.handle, index, updates, axis), x.shape, x.bound + 4)

    def draw_sizes(self, rng, *, shortest):
        """Sizes under which no value is large, or None if there seem to be none."""
        for longest in (len(LENGTHS),) * 30 + (8,) * 20 + (2,) * 20:
            sizes = {name: max(rng.choice(LENGTHS[:longest]), shortest) for name in "abc"}
            if shortest == 0:
                sizes[rng.choice("abc")] = rng.choice((0, 1))
            if self.largest(sizes) <= MOST_ELEMENTS:
                return sizes
        return None

    def largest(self, sizes):
        return max(math.prod(max(length(dim, sizes), 1) for dim in shape) for shape in self.shapes)

    def draw_inputs(self, rng, sizes, *, dense):
        inputs = []
        for position, maker in enumerate(self.makers):
            if maker is None:
                inputs.append(float(rng.randint(-3, 3)))
                continue
            shape, dtype, values = maker
            x = values([length(dim, sizes) for dim in shape], sizes).to(dtype.torch_dtype).contiguous()
            may_repeat = position not in self.targets and dtype is not DataType.Int
            inputs.append(x if dense else laid_out(rng, x, may_repeat))
        return inputs


def laid_out(rng, x, may_repeat):
    """`x` with its dims in any order in memory, and perhaps with gaps, misaligned, or expanded along a dim."""
    order = rng.sample(range(x.ndim), x.ndim) if rng.random() < 0.5 else range(x.ndim)
    strides, span = [0] * x.ndim, rng.choice((1, 1, 1, 1, 1, 2))
    for dim in reversed(order):
        strides[dim], span = span, span * (max(x.size(dim), 1) + rng.choice((0, 0, 0, 0, 1, 8)))
    offset = rng.choice((0, 0, 0, 1, 2, 3))
    x = x.new_zeros(span + offset).as_strided(x.shape, strides, offset).copy_(x)
    if may_repeat and x.numel() > 1 and rng.random() < 0.1:
        return x.narrow(rng.randrange(x.ndim), 0, 1).expand(x.shape)
    return x
