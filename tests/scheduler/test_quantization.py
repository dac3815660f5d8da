"""Block quantisation, written as a user would write it, is one kernel with whatever produces the values."""

import math
import re
from dataclasses import dataclass

import pytest
import torch
from support import close, long, nvrtc_arch

import fusion
from fusion import DataType
from fusion.backends.cuda import nvrtc
from fusion.scheduler.gpu import inner

on_kernel_backends = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)

E4M3_MAX = 448.0


def transposed(ops, x):
    order = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    return ops.stride_order(ops.permute(x, order), list(range(x.ndim))[::-1])


@dataclass(frozen=True)
class Recipe:
    height: int
    width: int
    layouts: str = "n"
    """How the values are stored: `n` as they are, `t` transposed, or both."""
    power_of_two: bool = False
    transposed_scales: bool = False

    def __str__(self):
        return f"{self.height}x{self.width}{self.layouts}{'-e8m0' * self.power_of_two}{'-ts' * self.transposed_scales}"

    def record(self, ops, x):
        sizes, dims = x.shape()[:-2], []
        for size, side in zip(x.shape()[-2:], (self.height, self.width), strict=True):
            sizes += [size] if side == 1 else [ops.div(size, side), side]
            dims += [len(sizes) - 1] * (side > 1)
        blocks = ops.reshape(x, sizes)
        scales = ops.div(ops.maximum(ops.max(ops.abs(blocks), dims), 1e-4), E4M3_MAX)
        if self.power_of_two:
            scales = ops.cast(ops.exp2(ops.ceil(ops.log2(scales))), DataType.Float8_e8m0fnu)
        divisors = ops.broadcast(ops.cast(scales, DataType.Float), [dim in dims for dim in range(len(sizes))])
        values = ops.reshape(ops.cast(ops.div(blocks, divisors), DataType.Float8_e4m3fn), x.shape())
        copies = [values if layout == "n" else transposed(ops, values) for layout in self.layouts]
        return [transposed(ops, scales) if self.transposed_scales else scales, *copies]

    def check(self, outputs, x):
        """Takes its own outputs from the iterator. The values are checked against the scales that were stored."""
        scales = next(outputs)
        assert scales.is_contiguous()
        scales = scales.mT if self.transposed_scales else scales
        largest = x.unflatten(-1, (-1, self.width)).unflatten(-3, (-1, self.height)).abs().amax((-3, -1))
        exact = largest.clamp(min=1e-4) / E4M3_MAX
        if self.power_of_two:
            assert scales.dtype == torch.float8_e8m0fnu and scales.shape == exact.shape
            assert ((scales.double() / exact).log2() - 0.5).abs().max() < 0.501
        else:
            close(scales, exact)
        scaled = x / scales.double().repeat_interleave(self.height, -2).repeat_interleave(self.width, -1)
        for layout in self.layouts:
            values = next(outputs)
            assert values.dtype == torch.float8_e4m3fn and values.is_contiguous()
            values = values if layout == "n" else values.mT
            torch.testing.assert_close(values.double(), scaled, rtol=2**-4 + 1e-4, atol=2**-10 + 1e-3)


class Gated:
    @staticmethod
    def record(ops, x, other, weight):
        return [ops.mul(ops.silu(ops.cast(x, DataType.Float)), ops.cast(other, DataType.Float))]

    @staticmethod
    def reference(x, other, weight):
        return [torch.nn.functional.silu(x) * other]


class RmsNorm:
    @staticmethod
    def record(ops, x, other, weight):
        x = ops.cast(x, DataType.Float)
        mean_square = ops.div(ops.sum(ops.mul(x, x), [-1], True), x.size(-1))
        return [ops.mul(ops.mul(x, ops.rsqrt(ops.add(mean_square, 1e-5))), weight)]

    @staticmethod
    def reference(x, other, weight):
        return [torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-5)]


class AddRmsNorm:
    @staticmethod
    def record(ops, x, other, weight):
        total = ops.add(ops.cast(x, DataType.Float), ops.cast(other, DataType.Float))
        return [*RmsNorm.record(ops, total, None, weight), ops.cast(total, DataType.BFloat16)]

    @staticmethod
    def reference(x, other, weight):
        return [*RmsNorm.reference(x + other, None, weight), x + other]


class LayerNorm:
    @staticmethod
    def record(ops, x, other, weight):
        x = ops.cast(x, DataType.Float)
        variance, mean = ops.var_mean(x, [-1], 0, True)
        return [ops.mul(ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, 1e-5))), weight), variance]

    @staticmethod
    def reference(x, other, weight):
        return [torch.nn.functional.layer_norm(x, weight.shape, weight), x.var(-1, correction=0, keepdim=True)]


def draw(*shape):
    """Magnitudes vary by row and by column, so that a block with another's scale shows."""
    spread = torch.rand(*shape[:-1], 1) * torch.rand(shape[-1]) * 4 + 0.1
    return [(torch.randn(shape) * spread).bfloat16(), torch.randn(shape).bfloat16(), torch.randn(shape[-1]).bfloat16()]


def define(fd, producer, recipes, inputs, *, static=False):
    with fd:
        values, *others = producer.record(fd.ops, *(fd.from_pytorch(x, static_sizes=static) for x in inputs))
        for output in (*(each for recipe in recipes for each in recipe.record(fd.ops, values)), *others):
            fd.add_output(output)
    return fd


def check(backend, producer, recipes, shape, *, static=False, kernels=1):
    inputs = draw(*shape)
    fd = define(backend.define(), producer, recipes, inputs, static=static)
    report = fd.explain(backend.move_all(inputs))
    assert len(report.kernels) <= kernels and not report.fallbacks, str(report)
    outputs = iter(backend.run(fd, inputs))
    values, *others = producer.reference(*(x.double() for x in inputs))
    for recipe in recipes:
        recipe.check(outputs, values)
    for got, wanted in zip(outputs, others, strict=True):
        close(got, wanted)
    return report


def name(value):
    return "+".join(map(str, value)) if isinstance(value, list) else getattr(value, "__name__", str(value))


# Each set of recipes comes with a shape that does not fill whole tiles, where its blocks allow one.
AFTER_POINTWISE = [
    ([Recipe(1, 128)], (37, 384)),
    ([Recipe(1, 32, power_of_two=True)], (37, 160)),
    ([Recipe(128, 128)], (256, 384)),
    ([Recipe(1, 128, transposed_scales=True)], (37, 384)),
    ([Recipe(1, 128, "nt")], (131, 384)),
    ([Recipe(128, 128, "nt", transposed_scales=True)], (256, 384)),
    ([Recipe(1, 128), Recipe(128, 1)], (256, 384)),
    ([Recipe(1, 128, transposed_scales=True), Recipe(128, 1, "t")], (256, 384)),
    ([Recipe(1, 32, power_of_two=True), Recipe(32, 1, power_of_two=True)], (160, 224)),
    ([Recipe(1, 32), Recipe(32, 1, "t", transposed_scales=True)], (96, 160)),
    ([Recipe(128, 1, "t")], (256, 203)),
    ([Recipe(32, 1, "t", power_of_two=True)], (160, 136)),
]


@on_kernel_backends
@pytest.mark.parametrize(
    ("recipes", "shape", "sizes"),
    [
        (*case, sizes) if number % 3 == turn else long(*case, sizes)
        for number, case in enumerate(AFTER_POINTWISE)
        for turn, sizes in enumerate(("static", "symbolic", "3-d"))
    ],
    ids=name,
)
def test_after_a_pointwise_producer(backend, request, recipes, shape, sizes):
    if sizes == "symbolic":
        request.getfixturevalue("symbolic_rows")
    check(backend, Gated, recipes, (2, *shape) if sizes == "3-d" else shape, static=sizes == "static")


@on_kernel_backends
@pytest.mark.parametrize(("recipes", "shape"), AFTER_POINTWISE[5::2], ids=name)
def test_one_block_across_or_down(backend, recipes, shape):
    height, width = (max(getattr(recipe, side) for recipe in recipes) for side in ("height", "width"))
    check(backend, Gated, recipes, (shape[0], max(width, 8)))
    check(backend, Gated, recipes, (max(height, 2), shape[1]))


ROW_FORMS = {
    "cached": inner.Params(8, 32, 5, rows=4),
    "cluster": inner.Params(8, 64, 2, cluster=2),
    "streamed": inner.Params(8, 32, 2, cached=False),
}


@on_kernel_backends
@pytest.mark.parametrize("form", ROW_FORMS)
@pytest.mark.parametrize(
    ("producer", "recipe"),
    [
        (RmsNorm, Recipe(1, 32, power_of_two=True)),
        (AddRmsNorm, Recipe(1, 128, transposed_scales=True)),
        (LayerNorm, Recipe(1, 128)),
    ],
    ids=name,
)
def test_after_a_norm(backend, force, producer, recipe, form):
    force(inner, ROW_FORMS[form])
    check(backend, producer, [recipe], (7, 1152))


@on_kernel_backends
@pytest.mark.parametrize("shape", [(1, 384), (5, 128), (2, 3, 640), (2, 1 << 16)], ids=str)
@pytest.mark.parametrize(("producer", "recipe"), [(AddRmsNorm, Recipe(1, 128)), (LayerNorm, Recipe(1, 32))], ids=name)
def test_after_a_norm_of_a_run_time_length(backend, symbolic_rows, producer, recipe, shape):
    check(backend, producer, [recipe], shape)


@on_kernel_backends
@pytest.mark.parametrize(
    ("producer", "recipes"),
    [
        (RmsNorm, [Recipe(128, 128)]),
        (AddRmsNorm, [Recipe(1, 128), Recipe(128, 1, "t")]),
        (RmsNorm, [Recipe(1, 128, "nt")]),
        (LayerNorm, [Recipe(1, 128, "nt")]),
    ],
    ids=name,
)
def test_a_norm_before_tiles_passes_on_only_its_statistics(backend, producer, recipes):
    report = check(backend, producer, recipes, (256, 384), kernels=2)
    read, written = (4, 2) if producer is AddRmsNorm else (2, 0)
    written += sum(len(recipe.layouts) for recipe in recipes)
    assert sum(kernel.bytes_moved for kernel in report.kernels) < (2 * read + written + 0.5) * 256 * 384, str(report)


def bits(access):
    """The width of an access whose PTX type is, for example, `.v4.u32`."""
    return math.prod(map(int, re.findall(r"\d+", access)))


@on_kernel_backends
def test_a_single_column_in_blocks_of_two_heights(backend):
    check(backend, Gated, [Recipe(32, 1), Recipe(16, 1, "t")], (192, 1), kernels=2)


@pytest.mark.parametrize(
    ("producer", "recipes"),
    [long(Gated, each) if number % 3 else (Gated, each) for number, (each, _) in enumerate(AFTER_POINTWISE)]
    + [(AddRmsNorm, [Recipe(1, 128)]), (LayerNorm, [Recipe(1, 32)])],
    ids=name,
)
def test_accesses_are_whole_vectors_and_nothing_spills(producer, recipes):
    inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in ((2, 4096, 4096), (2, 4096, 4096), (4096,))]
    (kernel,) = define(fusion.FusionDefinition(), producer, recipes, inputs).explain(inputs, backend="cuda").kernels
    ptx = nvrtc.compile_ptx(kernel.source, "sm_90")
    loads, stores = (set(re.findall(rf"{op}\.global\S*?((?:\.v\d)?\.[a-z]\d+)\s", ptx)) for op in ("ld", "st"))
    assert {bits(kind) for kind in loads} == {128}
    scale_bits = {8 if recipe.power_of_two else 32 for recipe in recipes}
    assert {bits(kind) for kind in stores} <= {64, 128} | scale_bits
    assert ptx.count("st.global") <= 64, "a thread has at most 64 elements, and does not store them one by one"
    usage = nvrtc.resource_usage(kernel.source, nvrtc_arch())
    assert usage.spill_bytes == usage.stack_bytes == 0
