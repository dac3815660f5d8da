"""An `associative_scan` with an elementwise combiner is one scan. The reference is a sequential loop in FP64."""

import pytest
import torch
from frontend.dynamo.against_eager import compiled, explained, gradients
from support import long

on_kernels = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
mostly_on_cpu = pytest.mark.parametrize("backend", ["cpu", long("emulator"), long("aten"), "cuda"], indirect=True)


def scan(combine, leaves, dim, reverse):
    """What torch's public function traces to. That function refuses CPU tensors."""
    leaves = [x.movedim(dim, 0).flip(0) if reverse else x.movedim(dim, 0) for x in leaves]
    results = torch.ops.higher_order.associative_scan(combine, leaves, ())
    return [(x.flip(0) if reverse else x).movedim(0, dim) for x in results]


def loop(combine, leaves, dim, reverse):
    order = -1 if reverse else 1
    first, *rest = list(zip(*(x.unbind(dim) for x in leaves)))[::order]
    states = [first]
    for each in rest:
        states.append(combine(*states[-1], *each))
    return [torch.stack(each[::order], dim) for each in zip(*states)]


def affine(a, b, c, d):
    return [a * c, b * c + d]


def recurrence(how, dim=0, reverse=False):
    """A gated linear recurrence. The gates are so near 1 that the state remembers many blocks."""
    return lambda gate, x: [how(affine, [1 - (gate - 8).sigmoid(), x / 16], dim, reverse)[1] * x]


def matrix_product(a, b, c, d, e, f, g, h):
    return [a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h]


def softmax_sum(m, s, n, t):
    top = torch.maximum(m, n)
    return [top, s * (m - top).exp() + t * (n - top).exp()]


def segmented_sum(x, starts, y, restarts):
    return [torch.where(restarts, y, x + y), starts | restarts]


def first_maximum(x, i, y, j):
    return [torch.where(y > x, y, x), torch.where(y > x, j, i)]


def agree_with_loop(backend, ours, reference, *arguments, tolerance=1e-4):
    given = [x.to(backend.device) for x in arguments]
    wide = [
        x.detach().cpu().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in arguments
    ]
    actual, expected = ours(*given), reference(*wide)
    for got, wanted in zip([*actual, *gradients(actual, given)], [*expected, *gradients(expected, wide)], strict=True):
        scale = wanted.double().abs().max().item()
        torch.testing.assert_close(got.cpu().double(), wanted.double(), rtol=0, atol=tolerance * scale)


def schedulers(backend, function, *arguments):
    report = explained(backend, function, *arguments)
    assert not report.fallbacks
    return [kernel.scheduler for kernel in report.kernels]


# A shape, the dim, whether it is reversed, and the number of kernels on a GPU.
LAYOUTS = {
    "ragged rows": ((3, 1301), 1, False, 1),
    "outer, reversed": ((3, 77, 33), 1, True, 1),
    "one element": ((1, 5), 0, False, None),
    "shorter than a vector": ((300, 3), 1, False, 1),
    "part of a warp, reversed": ((70, 24), 1, True, 1),
    "several chunks": ((3, 9001), 1, False, 1),
    "outer": ((300, 72), 0, False, 1),
    "outer, short": ((2, 700), 0, False, 1),
    "split, ragged": ((2, 40003), 1, False, 3),
    "split, reversed": ((20001,), 0, True, 3),
    "outer, split": ((4100, 32), 0, False, 3),
    "outer, narrow and split": ((20001, 2), 0, True, 3),
}


@on_kernels
@pytest.mark.parametrize("layout", [name if name == "ragged rows" else long(name) for name in LAYOUTS])
def test_a_recurrence_is_one_scan_with_the_ops_around_it(backend, layout):
    shape, dim, reverse, count = LAYOUTS[layout]
    ours, arguments = recurrence(scan, dim, reverse), (torch.randn(shape), torch.randn(shape))
    agree_with_loop(backend, compiled(backend, ours), recurrence(loop, dim, reverse), *arguments)
    if count:
        assert schedulers(backend, ours, *arguments) == ["scan"] * (1 if backend.name == "cpu" else count)


@mostly_on_cpu
@pytest.mark.parametrize(("dim", "reverse"), [(0, True), long(1, False)])
def test_the_gradient_of_a_recurrence_is_one_more_scan(backend, dim, reverse):
    ours, arguments = recurrence(scan, dim, reverse), [torch.randn(37, 21, requires_grad=True) for _ in range(2)]
    agree_with_loop(backend, compiled(backend, ours), recurrence(loop, dim, reverse), *arguments)
    if backend.generates_kernels:
        assert schedulers(backend, ours, *arguments) == ["scan"] * 2


@pytest.mark.long
@mostly_on_cpu
@pytest.mark.parametrize(("dim", "trains"), [(0, True), (1, False)])
def test_dynamic_lengths_share_a_graph(backend, dim, trains):
    ours = compiled(backend, recurrence(scan, dim, True))
    for number, length in enumerate([7, 3, 64, 1301]):
        shape = (5, length) if dim else (length, 5)
        arguments = [torch.randn(shape, device=backend.device, requires_grad=trains) for _ in range(2)]
        for x in arguments:
            torch._dynamo.mark_dynamic(x, dim)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            agree_with_loop(backend, ours, recurrence(loop, dim, True), *arguments)


def rotations(*shape):
    angle = torch.randn(shape, dtype=torch.float64)
    return [
        (x + torch.randn(shape) / 50).requires_grad_() for x in (angle.cos(), -angle.sin(), angle.sin(), angle.cos())
    ]


COMBINERS = {
    matrix_product: rotations,
    softmax_sum: lambda *shape: [torch.randn(shape, requires_grad=True), torch.rand(shape, requires_grad=True)],
    segmented_sum: lambda *shape: [torch.randn(shape, requires_grad=True), torch.rand(shape) < 0.05],
    first_maximum: lambda *shape: [torch.randint(50, shape, dtype=torch.int8), torch.randint(1000, shape)],
}


@pytest.mark.long
@mostly_on_cpu
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("combine", COMBINERS, ids=lambda combine: combine.__name__)
def test_other_combiners(backend, combine, dim):
    def ours(*leaves):
        return scan(combine, leaves, dim, False)

    leaves = COMBINERS[combine](45, 150)
    agree_with_loop(backend, compiled(backend, ours), lambda *xs: loop(combine, xs, dim, False), *leaves)
    if backend.generates_kernels:
        assert schedulers(backend, ours, *(x.detach() for x in leaves)) == ["scan"]


@pytest.mark.long
@mostly_on_cpu
def test_narrow_floats_are_rounded_once(backend):
    decay, x = torch.ones(4, 2000, dtype=torch.bfloat16), torch.rand(4, 2000, dtype=torch.bfloat16)
    ours = compiled(backend, lambda *xs: scan(affine, xs, 1, False))
    agree_with_loop(backend, ours, lambda *xs: loop(affine, xs, 1, False), decay, x, tolerance=2**-8)


@pytest.mark.long
@mostly_on_cpu
def test_a_combiner_that_reads_another_tensor_is_a_tree(backend, monkeypatch, capsys):
    def damped(how):
        return lambda x, y, k: how(lambda a, b, c, d: [a + c, b * (-k * c).exp() + d], [x, y], 0, False)

    monkeypatch.setenv("FUSION_EXPLAIN", "1")
    agree_with_loop(backend, compiled(backend, damped(scan)), damped(loop), *torch.rand(2, 9, 4), torch.rand(4))
    assert "reads a tensor or a size besides its operands" in capsys.readouterr().err
