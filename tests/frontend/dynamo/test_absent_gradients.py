"""A result that the loss does not use costs nothing in the backward pass, and changes no gradient."""

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import compiled, copies, tolerance, trained
from support import long
from torch.testing._internal.two_tensor import TwoTensor

import fusion

on_own_kernels = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
on_aten = pytest.mark.parametrize("backend", ["aten"], indirect=True)


def two_heads(x, w, v):
    """The square root's gradient is infinite at 0, so a zero gradient for it would give NaN."""
    hidden = x.relu()
    logits = hidden @ w
    return logits.square().mean(), logits, hidden.sqrt() @ v


def operands(rows=5):
    return trained(rows, 8), trained(8, 6), trained(8, 3)


def same_gradients(backend, ours, eager, arguments, *patterns):
    """Runs a backward pass from each set of results, through one forward pass."""
    found = []
    for function in (ours, eager):
        given = copies(arguments, backend.device)
        results = function(*given)
        losses = (sum(results[each].float().sin().sum() for each in used) for used in patterns)
        found.append([torch.autograd.grad(x, given, retain_graph=True, allow_unused=True) for x in losses])
    torch.testing.assert_close(*found, **tolerance(arguments[0]), equal_nan=True)


@on_own_kernels
def test_unused_results_start_no_work(backend):
    given = copies(operands(), backend.device)
    loss, *_ = compiled(backend, two_heads)(*given)
    planned = fusion.stats().planned
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    calls = [event.name for event in profile.events()]
    assert calls.count("aten::mm") == 2 and not any("zero" in name for name in calls)
    assert fusion.stats().planned == planned
    assert given[0].grad.isfinite().all() and given[2].grad is None


def test_explain_shows_the_backward_pass_of_the_scalar_results():
    report = fusion.explain(two_heads, *operands(), backend="cpu")
    assert [each.op for each in report.fallbacks].count("aten.mm.default") == 4


@on_own_kernels
@pytest.mark.parametrize("dynamic", [long(False), True])
def test_each_pattern_of_gradients_gives_eagers(backend, dynamic):
    function = compiled(backend, two_heads, dynamic=dynamic)
    for rows in (5, 7) if dynamic else (5,):
        same_gradients(backend, function, two_heads, operands(rows), [0], [1], [2], [0, 1, 2], [0])


class Swap(torch.autograd.Function):
    """Its backward pass is not linear, so it needs real zeros."""

    @staticmethod
    def forward(ctx, a, b):
        return b * 2, a * 3

    @staticmethod
    def backward(ctx, first, second):
        return second.cos() * first, first + second + 1


def pieces(x, y):
    a, b = (x * y).chunk(2)
    return a.sin(), b.exp(), torch.cat([x, y]).t().cumsum(0), x[torch.tensor([1, 1, 0])]


PROGRAMS = {
    "pieces": pieces,
    "custom function": lambda x, y: Swap.apply(x.sin(), y),
    "equal gradients": lambda x, y: ((x + y).sin(), x * 2, y.t() * 3),
    "a branch": lambda x, y: torch.cond(x.sum() > 0, lambda a, b: (a * b, -a), lambda a, b: (a - b, b * b), (x, y)),
    "convolution": lambda x, y: (x * y, F.layer_norm(F.conv1d(x[None], y[None].repeat(2, 1, 1), padding=2), [5])),
}


@on_aten
@pytest.mark.parametrize("dynamic", [False, long(True)])
@pytest.mark.parametrize(
    "name", [long(name) if name in ("a branch", "convolution", "equal gradients") else name for name in PROGRAMS]
)
def test_zeros_pass_through_any_op(backend, name, dynamic):
    function = compiled(backend, PROGRAMS[name], dynamic=dynamic)
    patterns = [[0]] if name == "a branch" else [[0], [1], [0, 1]]
    same_gradients(backend, function, PROGRAMS[name], (trained(4, 6), trained(4, 6)), *patterns)


@on_aten
def test_an_unreached_parameter_gets_none_through_any_op(backend):
    def function(x, w):
        return x.sin(), F.max_pool2d((x @ w)[None], 2)

    same_gradients(backend, compiled(backend, function), function, operands()[:2], [0])


@on_aten
def test_gradients_do_not_come_to_share_memory(backend):
    def function(x, y):
        return (x + y).sin().sum(), x * 2, y * 3

    x, y = trained(4, 6), trained(4, 6)
    compiled(backend, function)(x, y)[0].backward()
    assert x.grad.data_ptr() != y.grad.data_ptr()


@on_aten
def test_a_hook_is_never_given_none(backend):
    x, w, v = operands()
    v.register_hook(lambda gradient: gradient * 2)
    function = compiled(backend, two_heads)
    for given in (v, v * 1):
        function(x, w, given)[0].backward()
        assert not v.grad.any()


@on_aten
def test_compiled_autograd_is_given_zeros(backend):
    def function(x):
        return x.sin().sum(), x.cos()

    x = trained(4)
    loss, _ = compiled(backend, function)(x)
    with torch._dynamo.compiled_autograd._enable(lambda module: module):
        loss.backward()
    torch.testing.assert_close(x.grad, x.detach().cos())


@on_aten
def test_an_argument_may_be_a_subclass(backend):
    def function(x, pair):
        return x.sin().sum(), x.cos(), pair.detach() * 2

    x, pair = trained(4), TwoTensor(torch.randn(4), torch.randn(4)).requires_grad_()
    compiled(backend, function)(x, pair)[0].backward()
    torch.testing.assert_close(x.grad, x.detach().cos())


@pytest.mark.parametrize("backend", [long("emulator"), "cuda"], indirect=True)
def test_a_returned_cache_adds_nothing_to_attentions_gradients(backend):
    def layer(q, k, v):
        k, v = k * 2, v + 1
        return F.scaled_dot_product_attention(q, k, v, is_causal=True), k, v

    given = [torch.randn(1, 2, 128, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    same_gradients(backend, compiled(backend, layer), layer, given, [0], [1])


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_each_pattern_is_recorded_as_a_cuda_graph(backend):
    function = torch.compile(two_heads, backend="fusion", mode="reduce-overhead")
    given = copies(operands(), backend.device)
    for used in (0, 0, 0, 1, 1, 1, 0):
        torch.compiler.cudagraph_mark_step_begin()
        ours, eager = (torch.autograd.grad(each(*given)[used].sum(), given[:2]) for each in (function, two_heads))
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
