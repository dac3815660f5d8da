"""Random matmuls with epilogues, in the builder and through `torch.compile`.

Data and scales have so few bits that FP32 sums them exactly, so the FP64 reference can round as the kernel does.
"""

import itertools
from typing import NamedTuple

import torch
from frontend.dynamo.against_eager import compiled
from gemm.place import Place
from quantized import from_e2m1
from scaled import dequantized, fp8, grouped, offsets, swizzled
from support import Backend, close

from fusion import DataType, ops

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
RUN = 16


def matrix(*shape, dtype, transposed=False):
    """Small integers, with NaN between its rows, or between its columns if it is `transposed`."""
    stored = Place(Backend("emulator")).operand(*shape[:-2], *shape[-2:][:: -1 if transposed else 1], dtype=dtype)
    return (stored.mT if transposed else stored).copy_(fp8(*shape))


def quarters(*shape):
    return torch.randint(2, 7, shape) / 4


def powers(*shape, dtype):
    return (2.0 ** torch.randint(-1, 2, shape)).to(dtype)


def fp4(*shape, block, dtype):
    """Pairs along the last dim, their scales, and what they stand for."""
    pairs = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    factors = powers(*shape[:-1], shape[-1] // block, dtype=dtype)
    return pairs.view(torch.float4_e2m1fn_x2), factors, dequantized(from_e2m1(pairs), factors, 1, block)


class Step(NamedTuple):
    """One op of an epilogue, on a result `y` and perhaps on one more input."""

    in_torch: object
    in_builder: object
    shape: object = None
    """Gives the shape of that input, from the shape of `y`."""
    multiple: int = 1
    """What must divide the columns of `y`."""


def _halves(y, columns):
    starts, sizes = [0] * (y.ndim - 1), y.shape()[:-1]
    return (ops.slice(y, [*starts, start], [*sizes, start + columns // 2]) for start in (0, columns // 2))


STEPS = {
    "relu": Step(torch.relu, lambda y, _: ops.relu(y)),
    "bias": Step(torch.add, lambda y, _, x: ops.add(y, x), lambda shape: shape[-1:]),
    "row scale": Step(torch.mul, lambda y, _, x: ops.mul(y, x), lambda shape: (*shape[:-1], 1)),
    "residual": Step(torch.add, lambda y, _, x: ops.add(y, x), lambda shape: shape),
    "gate": Step(lambda y: torch.sub(*y.chunk(2, -1)), lambda y, n: ops.sub(*_halves(y, n)), multiple=2),
    "maxima of runs": Step(
        lambda y: y.unflatten(-1, (-1, RUN)).amax(-1),
        lambda y, n: ops.max(ops.reshape(y, [*y.shape()[:-1], n // RUN, RUN]), [-1]),
        multiple=RUN,
    ),
}


class Epilogue:
    """Up to three steps in FP32, and a cast. The matmul itself may be a result too."""

    def __init__(self, draws, product):
        self.steps, self.inputs, y = [], [], product
        for name in draws.random.sample([*STEPS], draws.choose(0, 1, 1, 2, 3)):
            if y.size(-1) % (step := STEPS[name]).multiple == 0:
                given = [draws.laid_out(quarters(*step.shape(y.shape)))] if step.shape else []
                self.steps.append((name, y.size(-1), len(given)))
                self.inputs += given
                y = step.in_torch(y, *given)
        self.dtype, self.keeps_product = draws.choose(FP32, BF16), draws.chance(0.25)
        draws.note(epilogue=self.steps, result=self.dtype, keeps_product=self.keeps_product)

    def in_torch(self, product, inputs, *, is_reference=False):
        y, rest = product.double() if is_reference else product.float(), iter(inputs)
        for name, _, count in self.steps:
            y = STEPS[name].in_torch(y, *itertools.islice(rest, count))
        return [y if is_reference else y.to(self.dtype), *[product] * self.keeps_product]

    def in_builder(self, product, inputs):
        y, rest = ops.cast(product, DataType.Float), iter(inputs)
        for name, columns, count in self.steps:
            y = STEPS[name].in_builder(y, columns, *itertools.islice(rest, count))
        return [ops.cast(y, DataType.from_torch(self.dtype)), *[product] * self.keeps_product]

    def expect(self, results, product):
        for actual, expected in zip(results, self.in_torch(product, self.inputs, is_reference=True), strict=True):
            close(actual, expected.double())


def check_builder(backend, draws, program, inputs, product, dtype):
    epilogue, static_sizes = Epilogue(draws, product), draws.chance()
    given = backend.move_all([*inputs, *epilogue.inputs])
    draws.note(dtype=dtype, static_sizes=static_sizes, inputs=[(x.dtype, x.shape, x.stride()) for x in inputs])
    with backend.define() as fd:
        handles = [fd.from_pytorch(x, static_sizes) for x in given]
        y = program(*handles[: len(inputs)], dtype=DataType.from_torch(dtype))
        for output in epilogue.in_builder(y[0] if isinstance(y, tuple) else y, handles[len(inputs) :]):
            fd.add_output(output)
    epilogue.expect(fd.execute(given), product.to(dtype))


def check_compiled(backend, draws, function, inputs, product, dtype):
    epilogue, given = Epilogue(draws, product), backend.move_all(inputs)
    # TMA needs to know what divides a stride, so only a size that is in none may vary.
    if rows_vary := given[0].stride() == (given[0].size(1), 1) and draws.chance(0.3):
        torch._dynamo.maybe_mark_dynamic(given[0], 0)
    draws.note(dtype=dtype, rows_vary=rows_vary, inputs=[(x.dtype, x.shape, x.stride()) for x in inputs])
    torch.compiler.reset()
    program = compiled(backend, lambda own, more: epilogue.in_torch(function(*own), more))
    epilogue.expect(program(given, backend.move_all(epilogue.inputs)), product.to(dtype))


def scaled_operands(draws, m, n, k, recipes, *, may_turn):
    """FP8 `[M, K]` and `[K, N]`, their FP32 scales as `torch._scaled_mm` takes them, and their matmul."""
    types, recipe = draws.choose((E4M3, E4M3), (E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)), draws.choose(*recipes)
    a = matrix(m, k, dtype=types[0], transposed=may_turn and draws.chance(0.2))
    b = matrix(k, n, dtype=types[1], transposed=not (may_turn and draws.chance(0.2)))
    height, width, depth = {"tensor": (m, n, k), "row": (1, 1, k)}.get(recipe, recipe)
    left, right = quarters(-(-m // height), -(-k // depth)), quarters(-(-k // depth), -(-n // width))
    product = dequantized(a, left, height, depth) @ dequantized(b, right, depth, width)
    draws.note(recipe=recipe)
    return a, b, *((left.view(()), right.view(())) if recipe == "tensor" else (left, right)), product


def recipes_for(m, n, k):
    """With one block along K, or one along another dim, a shape of scales could stand for two recipes."""
    blocks = ((1, 128, 128), (1, 128, 128), (1, 1, 128), (128, 1, 128)) if k > 128 and min(m, n) > 1 else ()
    return "tensor", "row", *blocks


def builder_scaled_mm(backend, draws):
    kind = draws.choose("float", "float", "float", "mxfp8", "nvfp4", "mxfp4")
    m, n, k = draws.dense_sizes(multiple_k=1 if kind == "float" else 32)
    draws.note(kind=kind)
    if kind == "float":
        a, b, left, right, product = scaled_operands(draws, m, n, k, recipes_for(m, n, k), may_turn=True)
        inputs = [a, b, draws.laid_out(left), draws.laid_out(right)]
    else:
        (a, left, x), (b, right, y) = (_with_swizzled_scales(kind, max(rows, 2), k) for rows in (m, n))
        inputs, product = [a, b.T, swizzled(left), swizzled(right)], x @ y.T
    if draws.chance(0.4):
        inputs += quarters(), quarters(product.size(1)).to(draws.choose(BF16, FP32))
        product = product * inputs[-2] + inputs[-1]
    check_builder(backend, draws, ops.scaled_mm, inputs, product, draws.choose(BF16, FP32))


def _with_swizzled_scales(kind, rows, k):
    if kind != "mxfp8":
        return fp4(rows, k, block=16, dtype=E4M3) if kind == "nvfp4" else fp4(rows, k, block=32, dtype=E8M0)
    data, factors = matrix(rows, k, dtype=E4M3), powers(rows, k // 32, dtype=E8M0)
    return data, factors, dequantized(data, factors, 1, 32)


def compiled_scaled_mm(backend, draws):
    m, n, k = draws.dense_sizes(16, 16)
    a, b, left, right, product = scaled_operands(draws, m, n, k, recipes_for(m, n, k), may_turn=False)
    if left.dim() and left.size(1) > 1:
        left, right = left.T.contiguous().T, right.T.contiguous().T if right.size(1) < n else right
    dtype, fast = draws.choose(BF16, FP32), draws.chance()
    bias = [quarters(n).to(BF16)] if dtype is BF16 and draws.chance() else []
    draws.note(fast=fast)

    def function(*inputs):
        return torch._scaled_mm(*inputs, out_dtype=dtype, use_fast_accum=fast)

    check_compiled(backend, draws, function, [a, b, left, right, *bias], product + sum(bias), dtype)


def grouped_operands(draws, dtype, *, multiple, may_turn):
    """`a`, `b`, the offsets, any scales with a size of 1 for K, and the matmul. What is in no group holds NaN."""
    cut = draws.choose("m", "m", "n", "k")
    ends = offsets([*itertools.accumulate(draws.group_sizes(may_be_many=cut != "k"))])
    sizes = {letter: draws.size(multiple, 270) for letter in "mnk"}
    sizes[cut] = -(-(int(ends[-1]) + draws.choose(0, 0, 1, 70)) // multiple) * multiple
    (m, n, k), groups = sizes.values(), (len(ends),)
    a = matrix(*groups * (cut == "n"), m, k, dtype=dtype, transposed=may_turn and draws.chance(0.3))
    b = matrix(*groups * (cut == "m"), k, n, dtype=dtype, transposed=not (may_turn and draws.chance(0.3)))
    scales = [quarters(*groups * (cut != "m"), m, 1), quarters(*groups * (cut != "n"), 1, n)] * (dtype.itemsize == 1)
    product = grouped(a, b, ends, *scales)
    for x in {"m": [a, *scales[:1]], "n": [x.T for x in (b, *scales[1:]) if x.dim() == 2], "k": [a.mT, b]}[cut]:
        x[int(ends[-1]) :] = torch.nan
    draws.note(cut=cut, ends=ends.tolist())
    return a, b, ends, scales, product


def builder_grouped_mm(backend, draws):
    dtype = draws.choose(BF16, FP16, E4M3, E4M3, E5M2)
    a, b, ends, scales, product = grouped_operands(draws, dtype, multiple=1, may_turn=True)
    inputs = [a, b, ends, *map(draws.laid_out, scales)]
    check_builder(backend, draws, ops.grouped_mm, inputs, product, draws.choose(BF16, FP32) if scales else dtype)


def compiled_grouped_mm(backend, draws):
    dtype = draws.choose(BF16, E4M3)
    a, b, ends, scales, product = grouped_operands(draws, dtype, multiple=16, may_turn=dtype is BF16)
    flat = [x.flatten() if operand.dim() == 2 else x.flatten(1) for x, operand in zip(scales, (a, b))]
    function = torch._scaled_grouped_mm if scales else torch._grouped_mm
    check_compiled(backend, draws, function, [a, b, *flat, ends], product, BF16)


def builder_nvfp4_groups(backend, draws):
    """Its groups may have gaps between them."""
    counts, n, k = draws.group_sizes(), draws.size(most=270) + 1, draws.size(32)
    *starts, m = itertools.accumulate((count + draws.choose(0, 0, 5) for count in counts), initial=draws.choose(0, 2))
    a, left, x = fp4(max(m, 2), k, block=16, dtype=E4M3)
    b, right, y = fp4(len(counts), n, k, block=16, dtype=E4M3)
    parts = [swizzled(left[start : start + count]) for start, count in zip(starts, counts)]
    alpha, product = quarters(len(counts)), x.new_zeros(len(x), n)
    for group, (start, count) in enumerate(zip(starts, counts)):
        product[start : start + count] = x[start : start + count] @ y[group].T * alpha[group]
    layout = [[count, n, k] for count in counts], starts, [*itertools.accumulate(map(len, parts[:-1]), initial=0)]
    inputs = [a, b.mT, torch.cat(parts), torch.stack([*map(swizzled, right)]), alpha, *map(offsets, layout)]
    draws.note(starts=starts, counts=counts)
    check_builder(backend, draws, ops.cutlass_nvfp4_grouped_mm, inputs, product, draws.choose(BF16, FP32))


CASES = (builder_scaled_mm, builder_grouped_mm, compiled_scaled_mm, compiled_grouped_mm, builder_nvfp4_groups)
