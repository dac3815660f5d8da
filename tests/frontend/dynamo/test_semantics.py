"""A compiled function gives eager's values, types and strides, for any ordinary tensor and in any autograd mode."""

import math

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import agree, check, compiled, on_kernel_backends, same, trained
from support import unpoisoned
from torch.utils.checkpoint import checkpoint

pytestmark = on_kernel_backends

INF, NAN = math.inf, math.nan


def test_expanded_and_empty_tensors(backend):
    def sums(one, empty):
        return one.expand(6).sum(), empty.sum(1), empty.sum(0), empty.exp(), torch.cat([empty, one.expand(5, 1)], 1)

    total, rows, columns, *_ = check(backend, sums, torch.ones(1), torch.empty(5, 0, dtype=torch.bfloat16))
    assert (total.item(), rows.tolist(), columns.shape) == (6, [0] * 5, (0,))


def test_integers_keep_their_width_and_round_as_in_python(backend):
    def integers(a):
        return torch.arange(4, device=a.device) * 1_000_000_000, a // 2, a % 2

    steps, quotient, remainder = check(backend, integers, torch.tensor([-7, 7]))
    assert (steps[-1].item(), quotient[0].item(), remainder[0].item()) == (3_000_000_000, -4, 1)


def test_offsets_beyond_32_bits(backend):
    pitch = 2**30 + 16
    with unpoisoned():
        x = torch.empty(2 * pitch + 8, dtype=torch.bool, device=backend.device).as_strided((3, 8), (pitch, 1))
    x.copy_(torch.arange(24).view(3, 8) % 5 == 0)
    assert compiled(backend, lambda x: x.sum(1))(x).tolist() == [2, 2, 1]


def test_algebra_respects_infinities_nan_and_negative_zero(backend):
    def algebra(x):
        return x.clamp(min=0).abs(), 1 / (x * 0.0), 1 / (x * -0.0), x - x, x / x, x + 0, x + -0.0, 0 - x

    x = torch.tensor([INF, -INF, NAN, -0.0, 0.0, -2.0], device=backend.device)
    for result, expected in zip(compiled(backend, algebra)(x), algebra(x), strict=True):
        assert repr(result.tolist()) == repr(expected.tolist())


def test_softmax_keeps_its_range(backend):
    x = torch.randn(4, 300)
    x[0], x[1], x[2, :-7], x[3] = -1e9, torch.finfo(x.dtype).min, -INF, -INF
    check(backend, lambda x: (x.softmax(1), x.log_softmax(1)), x)


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
def test_ties_and_degenerate_statistics(backend):
    x = torch.tensor([[1, 3, 3, 0], [1, 9, NAN, NAN]])
    positions, variance = check(backend, lambda x: (x.argmax(1), x[0, :2].var(correction=3)), x)
    assert (positions.tolist(), variance.item()) == ([1, 2], INF)


def test_fp8_overflow_saturates(backend):
    x = torch.tensor([500.0, -500.0], device=backend.device)
    assert compiled(backend, lambda x: x.to(torch.float8_e4m3fn))(x).float().tolist() == [448, -448]


def test_explicit_rounding_is_kept(backend):
    assert check(backend, lambda x: x - x.bfloat16().float(), torch.randn(100)).any()


def inference_tensor():
    with torch.inference_mode():
        return torch.randn(4, 6)


ORDINARY = {
    "transposed": lambda: torch.randn(6, 4).t(),
    "stepped": lambda: torch.randn(8, 18)[::2, ::3],
    "misaligned": lambda: torch.randn(25)[1:].view(4, 6),
    "expanded": lambda: torch.randn(6).expand(4, 6),
    "overlapping": lambda: torch.randn(12).unfold(0, 6, 2),
    "channels last": lambda: torch.randn(2, 3, 4, 6).contiguous(memory_format=torch.channels_last),
    "odd strides of size 1": lambda: torch.randn(40).as_strided((1, 4, 1, 6), (7, 6, 99, 1)),
    "0-d": lambda: torch.tensor(0.5),
    "parameter": lambda: torch.nn.Parameter(torch.randn(4, 6)),
    "inference": inference_tensor,
    "negative": lambda: torch._neg_view(torch.randn(4, 6)),
    "conjugate": lambda: torch.randn(4, 6, dtype=torch.complex64).conj(),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_tensor_given_twice(backend, kind):
    x = ORDINARY[kind]()
    check(backend, lambda a, b: (a * b + a, a.sum(-1)), x, x)


def test_a_kernel_is_not_reused_for_another_alignment(backend):
    """Dynamo has no guard on where a tensor starts."""
    double, memory = compiled(backend, lambda x: x[1:] * 2), torch.randn(80, device=backend.device)
    for start in (0, 1, 3, 0):
        same(double(memory[start : start + 65]), memory[start + 1 : start + 65] * 2)


def test_a_scalar_on_the_host_stands_beside_any_tensor(backend):
    def scale(x, factor):
        return x * factor + (factor + 1), factor * 2

    ours, x = compiled(backend, scale), torch.randn(9, device=backend.device)
    for factor in (torch.tensor(2.0), torch.tensor(-3.0)):
        torch.testing.assert_close(ours(x, factor), scale(x, factor))


def test_results_have_eagers_strides(backend):
    def layouts(x, image):
        transposed = x.t()
        like = torch.zeros_like(transposed), torch.empty_strided((4, 6), (16, 2), device=x.device).copy_(x)
        formats = image.contiguous(), image.half(), F.relu(image), torch.cat([image, image], 1)
        return (
            transposed + 1,
            (x + 1).t(),
            transposed.contiguous(),
            x.sum(0).expand(3, 6),
            (x * 2)[::2, 1:],
            *like,
            *formats,
        )

    check(backend, layouts, torch.randn(4, 6), ORDINARY["channels last"]())


def test_a_library_sees_eagers_strides(backend):
    check(backend, lambda x: (x.t() + 1).as_strided((3, 2), (2, 5), 1) * 2, torch.randn(4, 6))


def test_types_are_promoted_as_in_eager(backend):
    def mixed(half, count, flag, wide):
        return half * wide, half + count, count / 2, count * 1.5, flag + flag, flag + 1, count.sum(), half * 2

    given = torch.randn(5).half(), torch.arange(5, dtype=torch.int32), torch.rand(5) > 0.5, torch.tensor(2.0).double()
    check(backend, mixed, *given)


def test_tensor_constants(backend):
    def shifted(x):
        table = torch.tensor([1.0, 2.0, 3.0], device=x.device)
        return x * table + torch.tensor(0.5), table, x[[2, 0]]

    ours, x = compiled(backend, shifted), torch.randn(3, device=backend.device)
    ours(x)[1].zero_()
    torch.testing.assert_close(ours(x), shifted(x))


def block(x, weight):
    return F.layer_norm(F.gelu(x @ weight), [8]).softmax(-1) @ weight


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(backend, inside):
    def mixed(x, weight):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=inside or torch.is_autocast_enabled(x.device.type)):
            narrow = (x @ weight).relu()
            with torch.autocast(x.device.type, enabled=False):
                return narrow, narrow.float() @ weight

    def call(function, *arguments):
        with torch.autocast(backend.device.type, torch.bfloat16, enabled=not inside):
            return function(*arguments)

    ours = compiled(backend, mixed)
    results = agree(backend, lambda *xs: call(ours, *xs), lambda *xs: call(mixed, *xs), trained(4, 8), trained(8, 8))
    assert [x.dtype for x in results] == [torch.bfloat16, torch.float32]


def test_one_function_in_each_autograd_mode(backend):
    ours = compiled(backend, block)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        result = agree(backend, mode()(ours), mode()(block), trained(4, 8), trained(8, 8))
        assert result.is_inference() == (mode is torch.inference_mode)


def test_gradients_stop_where_the_function_says(backend):
    def partly(x, y, unused):
        with torch.no_grad():
            scale = x.abs().max()
        return x / scale + y.detach(), y.detach().exp(), y.argmax()

    check(backend, partly, trained(5), trained(5), trained(5))


def test_a_graph_can_be_retained_after_one_that_was_not(backend):
    ours = compiled(backend, lambda x, weight: block(x, weight).sum())
    x, weight = (torch.randn(8, 8, device=backend.device, requires_grad=True) for _ in range(2))
    (first,) = torch.autograd.grad(ours(x, weight), x)
    loss = ours(x, weight)
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], first)


def test_activation_checkpointing(backend):
    def twice(x, weight):
        return checkpoint(block, checkpoint(block, x, weight, use_reentrant=False), weight, use_reentrant=False)

    check(backend, twice, trained(4, 8), trained(8, 8))


def test_a_custom_autograd_function(backend):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

        @staticmethod
        def backward(context, gradient):
            return gradient.clamp(-0.5, 0.5)

    check(backend, lambda x: StraightThrough.apply(x * 3) * x, trained(7))


def test_graph_breaks(backend):
    def branching(x, weight):
        y = (x @ weight).tanh()
        return y.exp() if y.sum() > 0 else y * y

    ours, x, weight = compiled(backend, branching, fullgraph=False), torch.rand(4, 8), trained(8, 8).detach().abs()
    for sign in (1, -1):
        agree(backend, ours, branching, (sign * x).requires_grad_(), weight)


def test_cond(backend):
    def choose(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y * 2, (x + 1,)) * 3

    def reference(x):
        return ((x + 1).sin() if x.sum() > 0 else (x + 1) * 2) * 3

    ours = compiled(backend, choose)
    for sign in (1, -1):
        agree(backend, ours, reference, (sign * torch.rand(6)).requires_grad_())


def test_types_and_ops_that_kernels_lack(backend):
    def mixture(x, pixels, samples):
        spectrum = torch.fft.rfft(x + 1) * 1j
        bits = (x * 2).view(torch.int32) & 0xFF
        return spectrum.abs() + 1, pixels + 200, pixels.float() / 255, samples * 300, bits, (x * 2).to(torch.int16)

    given = torch.randn(8), torch.arange(90, 98, dtype=torch.uint8), torch.arange(200, 208, dtype=torch.int16)
    check(backend, mixture, *given)


def test_gradients_through_complex_numbers(backend):
    def rotate(x):
        return torch.view_as_real(torch.view_as_complex(x * 2).conj() * 1j) + 1

    check(backend, rotate, trained(4, 2))


def test_a_nested_compile_region(backend):
    region = torch.compiler.nested_compile_region(lambda x: (x @ x).tanh())
    check(backend, lambda x: region(region(x)) + 1, trained(4, 4))


def test_a_function_with_no_work_for_a_kernel(backend):
    check(backend, lambda x, y: (x @ y, x.t(), 3, None), torch.randn(3, 3), torch.randn(3, 3))


def test_a_result_may_be_changed_though_the_backward_pass_needs_an_equal_value(backend):
    def twice(x, weight):
        return x @ weight, (x @ weight).sin()

    def then_changed(function):
        return lambda *arguments: [each.mul_(2) for each in function(*arguments)]

    agree(backend, then_changed(compiled(backend, twice)), then_changed(twice), trained(5, 4), trained(4, 3))


def test_whole_numbers_are_spaced_as_in_eager(backend):
    def spaced(x):
        return x + torch.linspace(4, -3, 50, dtype=torch.int64, device=x.device)

    check(backend, spaced, torch.zeros(50, dtype=torch.int64))


def test_the_terms_of_a_logistic_loss_are_not_rounded_before_they_cancel(backend):
    def loss(x, target, weight):
        return F.binary_cross_entropy_with_logits(x, target, pos_weight=weight, reduction="none")

    x, target, weight = torch.linspace(-4, -2, 32), torch.full((32,), 0.015625), torch.full((32,), 3.0)
    inputs = [each.bfloat16() for each in (x, target, weight)]
    actual = compiled(backend, loss)(*backend.move_all(inputs)).cpu()
    torch.testing.assert_close(actual.double(), loss(*(each.double() for each in inputs)), rtol=2**-8, atol=0)


@pytest.mark.filterwarnings("ignore:.*deterministic implementation")
def test_unpooling_has_the_layout_of_eager(backend):
    x = torch.randn(2, 3, 4, 6).to(memory_format=torch.channels_last)
    check(backend, lambda *pooled: F.max_unpool2d(*pooled, 2), *F.max_pool2d(x, 2, return_indices=True))


@pytest.mark.filterwarnings("ignore:.*deterministic implementation")
def test_unpooling_into_empty_planes(backend):
    x, indices = backend.move_all([torch.ones(1, 2, 1, 1), torch.zeros(1, 2, 1, 1, dtype=torch.int64)])
    assert compiled(backend, lambda *pooled: F.max_unpool2d(*pooled, 2, padding=1))(x, indices).shape == (1, 2, 0, 0)


@pytest.mark.filterwarnings("ignore:.*deterministic implementation")
@pytest.mark.parametrize("index", [-1, 4])
def test_unpooling_does_not_reach_into_another_plane(backend, index):
    if backend.device.type == "cuda":
        pytest.skip("the error would end the CUDA context")
    indices = torch.tensor([0, index, 0]).view(1, 3, 1, 1)
    with pytest.raises((IndexError, RuntimeError), match=rf"{index} is out of (range|bounds)"):
        compiled(backend, lambda *pooled: F.max_unpool2d(*pooled, 2))(torch.ones(1, 3, 1, 1), indices)


def test_a_logistic_loss_refuses_integer_logits(backend):
    inputs = backend.move_all([torch.ones(3, dtype=torch.int64), torch.ones(3)])
    with pytest.raises(RuntimeError, match="Long"):
        compiled(backend, F.binary_cross_entropy_with_logits)(*inputs)


@pytest.mark.parametrize("weight", [1.0, torch.inf])
def test_activations_have_eagers_gradients_at_nan_and_infinity(backend, weight):
    """The tensors are too short for eager's vector loops on a CPU, which differ from its scalar loops and its GPU's."""
    functions = [F.relu6, F.elu, F.hardswish, F.hardshrink, F.softshrink, F.softplus, F.leaky_relu, F.hardsigmoid]

    def gradients(run):
        xs = [torch.tensor([torch.nan, torch.inf, 0.25], device=backend.device, requires_grad=True) for _ in functions]
        return torch.autograd.grad(run(xs), xs, [torch.full_like(x, weight) for x in xs])

    def activate(xs):
        return [function(x) for function, x in zip(functions, xs)]

    torch.testing.assert_close(gradients(compiled(backend, activate)), gradients(activate), equal_nan=True)
