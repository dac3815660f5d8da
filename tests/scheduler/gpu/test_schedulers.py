"""Each form of each scheduler is right at ragged and misaligned sizes, whichever of them the heuristics would pick."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from support import close, long

import fusion
from fusion import DataType
from fusion.lowering.simt.signature import Signature
from fusion.scheduler.device import MIN_BLOCK_BYTES
from fusion.scheduler.gpu import inner, inner_outer, outer, pointwise, transpose

on_kernel_backends = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)

# Each form comes with the reduced length that it is tried at. A register-cached row has room for a vector more.
INNER = {
    "one thread": (inner.Params(1, 1, 7, rows=64), 7),
    "part of a warp": (inner.Params(4, 8, 2, rows=16), 53),
    "two warps": (inner.Params(4, 64, 2, rows=2), 500),
    "three warps": (inner.Params(4, 96, 1), 377),
    "seven warps": (inner.Params(2, 224, 2), 801),
    "cached intermediates": (inner.Params(4, 32, 3, rows=4, cache_intermediates=True), 301),
    "cluster": (inner.Params(4, 128, 1, cluster=4), 1201),
    "streamed": (inner.Params(4, 64, 2, cached=False), 1303),
    "streamed cluster": (inner.Params(4, 32, 2, cluster=2, cached=False), 1303),
    "split": (inner.Params(4, 64, 2, cached=False, splits=3), 2051),
}
OUTER = {
    "cached": (outer.Params(4, 8, 16, 4, cached=True), 61),
    "cached by one thread": (outer.Params(2, 32, 1, 8, cached=True), 5),
    "streamed": (outer.Params(4, 32, 4, 2), 67),
    "split": (outer.Params(4, 4, 32, 2, splits=3), 331),
    "shifted": (outer.Params(4, 4, 8, 2, splits=8), 331),
}
INNER_OUTER = {
    "aligned": (inner_outer.Params(inner.Params(4, 32, 2, rows=4), persistent_blocks=3), 200),
    "odd width": (inner_outer.Params(inner.Params(4, 64, 1, rows=2), persistent_blocks=4), 201),
    "cluster": (inner_outer.Params(inner.Params(4, 128, 1, cluster=2), persistent_blocks=4), 803),
    "prefetching": (
        inner_outer.Params(inner.Params(4, 32, 1, cluster=2, prefetch_distance=4), persistent_blocks=4),
        201,
    ),
    "prefetching rows apart": (
        inner_outer.Params(inner.Params(4, 64, 1, rows=2, prefetch_distance=8), persistent_blocks=4),
        203,
    ),
    "two kernels": (inner_outer.Params(None), 75),
}
FORMS = {f"inner {name}": (inner, *form) for name, form in INNER.items()}
FORMS |= {f"outer {name}": (outer, *form) for name, form in OUTER.items()}
ONLINE = ("inner cluster", "inner streamed", "inner split", "outer streamed", "outer split")


def define(fd, program, inputs):
    with fd:
        for output in program(fd.ops, *map(fd.from_pytorch, inputs)):
            fd.add_output(output)
    return fd


def check(backend, program, reference, *inputs, scale=None):
    actual = backend.run(define(backend.define(), program, inputs), inputs)
    expected = reference(*(x.double() if x.is_floating_point() else x for x in inputs))
    for got, wanted in zip(actual, expected, strict=True):
        close(got, wanted, scale=scale)


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def rows_for(scheduler, x):
    """The matrix `x`, laid out so that this scheduler reduces its rows."""
    return x if scheduler is inner else x.T.contiguous().T


def softmax(ops, x, dims=(-1,)):
    weights = ops.exp(ops.sub(x, ops.max(x, dims, True)))
    return [ops.div(weights, ops.sum(weights, dims, True))]


def normalize(ops, x, dims=(-1,)):
    variance, mean = ops.var_mean(ops.cast(x, DataType.Float), dims, 0, True)
    return [ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, 1e-5))), mean, variance]


def normalized(x, dims=(-1,)):
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    return [(x - mean) * (variance + 1e-5).rsqrt(), mean, variance]


def both_ways(ops, x, grad):
    centred = ops.sub(grad, ops.mul(ops.sum(ops.mul(x, grad), [1], True), 0.125))
    return [centred, ops.sum(ops.mul(centred, x), [0]), ops.max(grad, [0])]


def both_ways_reference(x, grad):
    centred = grad - (x * grad).sum(1, keepdim=True) / 8
    return [centred, (centred * x).sum(0), grad.amax(0)]


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape).float()


@on_kernel_backends
@pytest.mark.parametrize("form", FORMS)
def test_norm_of_misaligned_narrow_rows(backend, force, form):
    scheduler, params, length = FORMS[form]
    force(scheduler, params)
    x = torch.randn(37, length).bfloat16()
    check(backend, normalize, normalized, misaligned(x) if scheduler is inner else misaligned(x.T).T, scale=1)


@on_kernel_backends
@pytest.mark.parametrize("form", FORMS)
def test_softmax_of_special_rows_with_a_run_time_length(backend, force, symbolic_rows, form):
    scheduler, params, length = FORMS[form]
    force(scheduler, params)
    x = torch.randn(12, length)
    x[0], x[1, :-1], x[2, 1:] = -math.inf, -math.inf, -math.inf
    x[3, length // 2], x[4, -1], x[5, 0] = math.inf, math.nan, math.nan
    x[6], x[7, : length // 2], x[8], x[9] = -1e9, -1e9, 3e38, -3e38
    x[10] += 1e4
    check(backend, softmax, lambda x: [x.softmax(-1)], rows_for(scheduler, x))


@on_kernel_backends
@pytest.mark.parametrize("form", [*ONLINE, "outer shifted"])
def test_elements_that_are_stored_in_the_pass_that_reduces_them(backend, force, form):
    def program(ops, x):
        scaled = ops.mul(x, 3.0)
        return [scaled, ops.sum(scaled, [1]), ops.max(x, [1]), ops.var(x, [1], 0)]

    scheduler, params, length = FORMS[form]
    force(scheduler, params)
    x = rows_for(scheduler, whole_numbers(37, length) + 9 * torch.eye(37, length))
    check(backend, program, lambda x: [x * 3, (x * 3).sum(1), x.amax(1), x.var(1, correction=0)], x)


@on_kernel_backends
@pytest.mark.parametrize("form", ONLINE)
def test_variance_of_special_rows(backend, force, form):
    scheduler, params, length = FORMS[form]
    force(scheduler, params)
    x = torch.randn(8, length)
    x[0] += 1e4
    x[1], x[2, 0], x[3, -1], x[4, 7], x[5] = 2.0**100, math.inf, -math.inf, math.nan, -(2.0**30)
    inputs = [rows_for(scheduler, x)]
    (variance,) = backend.run(define(backend.define(), lambda ops, x: [ops.var(x, [1], 0)], inputs), inputs)
    # Each part's mean is rounded at the size of the mean, which for the first row is about 1e-3.
    torch.testing.assert_close(variance.double(), x.double().var(1, correction=0), rtol=1e-3, atol=0, equal_nan=True)


@on_kernel_backends
def test_squares_around_a_finite_centre_may_be_infinite(backend, force):
    def program(ops, x):
        distance = ops.sub(x, ops.min(x, [1], True))
        return [ops.sum(ops.mul(distance, distance), [1])]

    params, length = INNER["streamed"]
    force(inner, params)
    x = whole_numbers(2, length)
    x[0, 5] = math.inf
    check(backend, program, lambda x: [(x - x.amin(1, keepdim=True)).square().sum(1)], x)


@on_kernel_backends
@pytest.mark.parametrize("form", ["inner two warps", "inner streamed", "outer split"])
def test_a_product_equals_its_own_maximum(backend, force, form):
    scheduler, params, length = FORMS[form]
    force(scheduler, params)
    x = rows_for(scheduler, torch.randn(5, length) * 1e12)
    check(backend, lambda ops, x: softmax(ops, ops.mul(x, 0.3)), lambda x: [(x * 0.3).softmax(-1)], x)


@on_kernel_backends
@pytest.mark.parametrize(
    "form", ["inner part of a warp", "inner cluster", "inner split", "outer cached", "outer split"]
)
def test_integer_and_bool_reductions(backend, force, form):
    def program(ops, x):
        rare = ops.eq(x, -7)
        signs = ops.where(ops.lt(x, -500), -1, 1)
        large = ops.mul(ops.cast(x, DataType.Int), 1 << 33)
        return [
            ops.sum(large, [1]),
            ops.max(x, [1]),
            ops.min(ops.neg(x), [1]),
            ops.prod(signs, [1]),
            ops.max(rare, [1]),
            ops.min(ops.logical_not(rare), [1]),
        ]

    def reference(x):
        signs = torch.where(x < -500, -1, 1)
        return [x.sum(1) << 33, x.amax(1), (-x).amin(1), signs.prod(1), (x == -7).any(1), (x != -7).all(1)]

    scheduler, params, length = FORMS[form]
    force(scheduler, params)
    check(backend, program, reference, rows_for(scheduler, torch.randint(-999, -1, (19, length), dtype=torch.int32)))


@on_kernel_backends
def test_one_narrow_element_a_thread_is_cached_for_two_passes(backend, force):
    force(inner, inner.Params(1, 8, 1, rows=16))
    check(backend, softmax, lambda x: [x.softmax(-1)], torch.randn(5, 7).half())


@on_kernel_backends
@pytest.mark.parametrize("form", INNER_OUTER)
@pytest.mark.parametrize("rows", [2, 45])
def test_reductions_both_ways(backend, force, form, rows):
    params, length = INNER_OUTER[form]
    force(inner_outer, params)
    check(backend, both_ways, both_ways_reference, whole_numbers(rows, length), whole_numbers(rows, length))


@on_kernel_backends
@pytest.mark.parametrize("params", [pointwise.Params(1, 4), pointwise.Params(4, 2), pointwise.Params(8, 4)], ids=str)
def test_unrolled_pointwise(backend, force, params):
    force(pointwise, params)
    inputs = misaligned(torch.randn(131, 67)), torch.randn(131, 67).bfloat16(), torch.randn(67)
    check(backend, lambda ops, a, b, c: [ops.add(ops.mul(a, b), c)], lambda a, b, c: [a * b + c], *inputs)


@on_kernel_backends
@pytest.mark.parametrize("width", [3, 67, 1031])
def test_pointwise_by_rows(backend, force, width):
    force(pointwise, pointwise.Params(4, 1, by_rows=True))
    inputs = misaligned(torch.randn(3, 5, width)), torch.randn(3, 1, 1).bfloat16(), torch.randn(width)
    check(backend, lambda ops, a, b, c: [ops.add(ops.mul(a, b), c)], lambda a, b, c: [a * b + c], *inputs)


@on_kernel_backends
@pytest.mark.parametrize("width", [7, long(9), 12, long(67), 1030])
def test_flat_vectors_that_wrap_into_the_next_row(backend, force, width):
    """The emulator also traps a load of the row after the last, and a prefetch past the end."""
    force(pointwise, pointwise.Params(8, 2, prefetches=True))
    shapes = (7, 23, width), (7, 1, 1), (23, 1), (width,)
    inputs = [whole_numbers(*shape).bfloat16() for shape in shapes]

    def program(ops, x, by_plane, by_row, by_column):
        return [ops.add(ops.mul(x, ops.add(by_plane, by_row)), by_column)]

    check(backend, program, lambda x, a, b, c: [x * (a + b) + c], *inputs)


@on_kernel_backends
@pytest.mark.parametrize("width", [5, 37, 38])
def test_shifted_column_sums(backend, force, width):
    force(outer, OUTER["shifted"][0])
    x, y = misaligned(whole_numbers(331, width)), whole_numbers(331, width)
    check(backend, lambda ops, x, y: [ops.sum(ops.mul(x, y), [0])], lambda x, y: [(x * y).sum(0)], x, y)


@on_kernel_backends
@pytest.mark.parametrize("form", ["inner split", "outer split", "outer shifted"])
def test_split_batch_norm(backend, force, form):
    scheduler, params, _ = FORMS[form]
    force(scheduler, params, all_passes=True)
    x = torch.randn(7, 13, 15, 19) + 3
    x = x if scheduler is inner else x.contiguous(memory_format=torch.channels_last)
    check(backend, lambda ops, x: normalize(ops, x, [0, 2, 3]), lambda x: normalized(x, [0, 2, 3]), x, scale=3)


@pytest.mark.parametrize("backend", [long("emulator"), "cuda"], indirect=True)
def test_a_value_that_is_carried_in_place_is_not_taken_for_the_old_one(backend, force):
    """The last kernel applies to the new `x` the same costly function that the first applied to the old."""

    def costly(ops, x):
        for _ in range(20):
            x = ops.add(ops.mul(ops.sin(x), ops.cos(ops.mul(x, 0.125))), 0.001)
        return x

    force(inner, INNER["split"][0])
    x = torch.rand(2, 2051)
    given = backend.move(x.clone())
    with backend.define() as fd:
        y = costly(fd.ops, old := fd.from_pytorch(x, static_sizes=True))
        fd.add_output(y, alias_input=old)
        fd.add_output(fd.ops.mul(costly(fd.ops, y), fd.ops.sum(y, [1], True)))
    (result,), y = fd.execute([given]), costly(torch, x.double())
    close(given, y, scale=8)
    close(result, costly(torch, y) * y.sum(1, keepdim=True), scale=8)


@on_kernel_backends
@pytest.mark.parametrize("prefetch_distance", [1, 50])
@pytest.mark.parametrize("form", ["part of a warp", "three warps", "cluster"])
def test_prefetches_stay_inside_the_tensor(backend, force, form, prefetch_distance):
    """The emulator traps a prefetch that is misaligned or out of bounds."""
    params, length = INNER[form]
    force(inner, replace(params, prefetch_distance=prefetch_distance))
    inputs = [misaligned(torch.randn(37, length))]
    (kernel,) = define(backend.define(), softmax, inputs).explain(backend.move_all(inputs)).kernels
    assert "prefetch(in0" in kernel.source
    check(backend, softmax, lambda x: [x.softmax(-1)], *inputs)


@on_kernel_backends
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integer_overflow_wraps(backend, dtype):
    def program(ops, x):
        tests = [ops.gt(ops.add(x, 1), x), ops.lt(ops.sub(x, 1), x), ops.lt(ops.neg(x), 0), ops.lt(ops.abs(x), 0)]
        return [*tests, ops.div(ops.mul(x, 2), 2), ops.sum(x, [1]), ops.prod(x, [1])]

    def reference(x):
        return [x + 1 > x, x - 1 < x, -x < 0, x.abs() < 0, x * 2 // 2, x.sum(1), x.prod(1)]

    limits = torch.iinfo(dtype)
    check(backend, program, reference, torch.tensor([[limits.max] * 3, [limits.min, -1, 3]], dtype=dtype))


@on_kernel_backends
@pytest.mark.parametrize("shape", [(1, 129, 255), (2, 17, 130), (1, 264, 136)], ids=str)
def test_ragged_transpose_in_large_tiles(backend, force, shape):
    force(transpose, transpose.Params(128, 512))
    x = whole_numbers(*shape).bfloat16()
    check(backend, lambda ops, x: [ops.stride_order(ops.neg(x), [2, 0, 1])], lambda x: [-x], x)


@on_kernel_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, long(torch.float32), long(torch.uint8)], ids=str)
@pytest.mark.parametrize("shape", [(2, 169, 136), (1, 57, 131), long((1, 112, 16))], ids=str)
def test_transpose_with_shifted_rows(backend, force, shape, dtype):
    force(transpose, transpose.Params(128, 512, shifts=True))
    x, y = torch.randint(100, shape).to(dtype), misaligned(torch.randint(100, shape).to(dtype).mT.contiguous()).mT
    check(
        backend, lambda ops, x, y: [ops.stride_order(ops.maximum(x, y), [2, 0, 1])], lambda x, y: [x.maximum(y)], x, y
    )


@on_kernel_backends
@pytest.mark.parametrize("side", [32, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(1, 128, 72), (3, 67, 131)], ids=str)
def test_transpose(backend, force, side, dtype, shape):
    force(transpose, transpose.Params(side))
    a, b = whole_numbers(*shape).to(dtype), misaligned(whole_numbers(*shape).to(dtype).mT).mT
    check(backend, lambda ops, a, b: [ops.sub(a, b), ops.neg(b)], lambda a, b: [a - b, -b], a, b)


@on_kernel_backends
@pytest.mark.parametrize("form", ["inner three warps", "inner split", "outer split"])
def test_wide_indices(backend, force, symbolic_rows, monkeypatch, form):
    monkeypatch.setattr(Signature, "needs_wide_indices", lambda *_: True)
    scheduler, params, length = FORMS[form]
    force(scheduler, params)
    inputs = [rows_for(scheduler, torch.randn(11, length))]
    report = define(backend.define(), normalize, inputs).explain(backend.move_all(inputs))
    assert all("index_t = i64" in kernel.source for kernel in report.kernels)
    check(backend, normalize, normalized, *inputs, scale=1)


@on_kernel_backends
@pytest.mark.parametrize("dims", [dims for n in (1, 2, 3) for dims in itertools.combinations(range(3), n)], ids=str)
def test_any_dims(backend, dims):
    check(backend, lambda ops, x: softmax(ops, x, dims), lambda x: [softmax_over(x, dims)], torch.randn(13, 37, 22))


def softmax_over(x, dims):
    return (x - x.logsumexp(dims, keepdim=True)).exp()


@on_kernel_backends
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_batch_norm_and_group_norm(backend, memory_format):
    def group_norm(ops, x):
        grouped = normalize(ops, ops.reshape(x, [5, 4, 3, 7, 9]), [2, 3, 4])[0]
        return [ops.reshape(grouped, x.shape())]

    x = (torch.randn(5, 12, 7, 9) + 3).contiguous(memory_format=memory_format)
    check(backend, lambda ops, x: normalize(ops, x, [0, 2, 3]), lambda x: normalized(x, [0, 2, 3]), x, scale=3)
    check(backend, group_norm, lambda x: [torch.nn.functional.group_norm(x, 4)], x, scale=3)


@on_kernel_backends
@pytest.mark.parametrize("block_rows", [1, 16])
def test_block_quantization(backend, block_rows):
    blocks = [48 // block_rows, block_rows, 3, 128]

    def program(ops, x):
        x = ops.reshape(x, blocks)
        largest = ops.max(ops.abs(x), [1, 3], True)
        return [ops.reshape(ops.cast(ops.div(x, largest), DataType.Float8_e4m3fn), [48, 384]), largest]

    def reference(x):
        largest = x.view(blocks).abs().amax((1, 3), keepdim=True)
        return [(x.view(blocks) / largest).view(48, 384), largest]

    check(backend, program, reference, torch.randn(48, 384).bfloat16())


def compiled_for(capability, program, *inputs):
    fd = fusion.FusionDefinition("cuda", arch="sm_{}{}".format(*capability))
    return define(fd, program, inputs).explain(inputs).kernels


CAPABILITIES = [(8, 0), (8, 9), (10, 0), (12, 0)]
ANY_GPU = ["inner three warps", "inner split", "outer cached", "outer split"]


@pytest.mark.parametrize(
    ("capability", "form"),
    [*itertools.product(CAPABILITIES, ANY_GPU), ((10, 0), "inner cluster"), ((12, 0), "inner cluster")],
    ids=str,
)
def test_reductions_compile_for_other_gpus(force, capability, form):
    def program(ops, x):
        return [ops.cast(softmax(ops, x)[0], DataType.Float8_e4m3fn)]

    scheduler, params, length = FORMS[form]
    force(scheduler, params)
    kernels = compiled_for(capability, program, rows_for(scheduler, torch.empty(37, length).bfloat16()))
    assert kernels[0].scheduler == scheduler.NAME


@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
def test_the_other_schedulers_compile_for_other_gpus(capability):
    x = torch.empty(64, 64, dtype=torch.bfloat16)
    for program, other, scheduler in (
        (lambda ops, a, b: [ops.tanh(ops.add(a, b))], x, pointwise),
        (lambda ops, a, b: [ops.add(a, b)], x.T, transpose),
        (both_ways, x, inner_outer),
    ):
        assert compiled_for(capability, program, x, other)[0].scheduler == scheduler.NAME


@pytest.mark.parametrize("program", [lambda ops, x, _: softmax(ops, x), both_ways], ids=["inner", "inner_outer"])
def test_a_long_row_needs_no_cluster_before_hopper(program):
    x = torch.empty(4, 1 << 17)
    assert not any("CLUSTER" in kernel.source for kernel in compiled_for((8, 9), program, x, x))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: torch.rms_norm(x, [768]), [(32768, 768)]),
        (lambda x: torch.rms_norm(x, [1024]), [(32768, 1024)]),
        (lambda x, cos: x * cos + x.roll(64, -1), [(4, 2048, 8, 128), (2048, 1, 128)]),
        (lambda x: x.repeat_interleave(4, 0), [(32, 1 << 18)]),
    ],
)
def test_the_blocks_of_a_large_grid_are_worth_their_launch(function, shapes):
    torch.compiler.reset()
    inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    (kernel,) = fusion.explain(function, *inputs, backend="cuda").kernels
    assert 2 * function(*(x.to("meta") for x in inputs)).nbytes / math.prod(kernel.grid) >= MIN_BLOCK_BYTES
