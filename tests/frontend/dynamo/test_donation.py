"""Kernels write over tensors that die, and over no tensor that anything could still read."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import check, compiled, copies, explained, trained
from support import long
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusion
from fusion.ir.extern.matmuls import matmul_sum

on_own_kernels = pytest.mark.parametrize("backend", ["cpu", long("emulator"), "cuda"], indirect=True)
on_real_memory = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
WIDE = 2 * 64 * 512 * 4
"""The bytes of the one large kind of tensor in these programs."""


def operands():
    return trained(2, 64, 8), trained(8, 512)


def peak_bytes(device, function):
    """The most memory that is allocated at once during a call, beyond what was there before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def step(x, w):
    """The backward pass makes a gradient as large as the saved product."""
    return (x @ w).logsumexp(-1).mean()


@on_real_memory
@pytest.mark.parametrize("dynamic", [False, long(True)])
def test_a_result_takes_the_memory_of_a_product(backend, dynamic):
    def function(x, w):
        return (x @ w).softmax(-1)

    x, w = (each.detach().to(backend.device) for each in operands())
    ours = compiled(backend, function, matmul="aten", dynamic=dynamic)
    torch.testing.assert_close(result := ours(x, w), function(x, w))
    assert result._base is None
    assert peak_bytes(backend.device, lambda: ours(x, w)) < 1.2 * WIDE


@on_real_memory
@pytest.mark.parametrize("checkpointed", [False, long(True)])
def test_a_gradient_takes_the_memory_of_what_was_saved(backend, checkpointed):
    given, ours = copies(operands(), backend.device), compiled(backend, step)

    def gradients():
        loss = checkpoint(ours, *given, use_reentrant=False) if checkpointed else ours(*given)
        return torch.autograd.grad(loss, given)

    torch.testing.assert_close(gradients(), torch.autograd.grad(step(*given), given))
    assert peak_bytes(backend.device, gradients) < 1.2 * WIDE


@on_real_memory
def test_a_saved_input_is_freed_before_its_gradient_is_made(backend):
    def mlp(x, w, v, bias):
        return F.linear(F.gelu(x @ w), v, bias).square().mean()

    given, ours = copies((*operands(), trained(8, 512), trained(8)), backend.device), compiled(backend, mlp)
    torch.testing.assert_close(torch.autograd.grad(ours(*given), given), torch.autograd.grad(mlp(*given), given))
    assert peak_bytes(backend.device, lambda: torch.autograd.grad(ours(*given), given)) < 2.3 * WIDE


@on_own_kernels
def test_saved_tensors_survive_for_whoever_still_needs_them(backend):
    given, ours = copies(operands(), backend.device), compiled(backend, step)
    expected = torch.autograd.grad(step(*given), given)
    loss = ours(*given)
    for options in ({"retain_graph": True}, {"create_graph": True}, {}):
        torch.testing.assert_close(torch.autograd.grad(loss, given, **options), expected)

    held = []
    with saved_tensors_hooks(lambda x: held.append((x, x.clone())) or x, lambda x: x):
        loss = ours(*given)
    torch.testing.assert_close(torch.autograd.grad(loss, given), expected)
    assert all(torch.equal(*pair) for pair in held)

    def as_storage(x):
        return x.untyped_storage(), x.storage_offset(), x.shape, x.stride()

    with saved_tensors_hooks(as_storage, lambda packed: given[0].new_empty(0).set_(*packed)):
        loss = ours(*given)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, given, retain_graph=True), expected)


def updated(x, w):
    y = (x @ w).flatten(0, 1)
    for row in range(16):
        y[row] = 2 * y[row + 1]
    return y


def chunked_loss(x, w):
    return F.cross_entropy(x.flatten(0, 1) @ w, torch.arange(128, device=x.device))


@on_real_memory
@pytest.mark.parametrize("function", [lambda x, w: (x @ w).softmax(-1), long(updated), long(chunked_loss)])
def test_a_product_that_a_selective_checkpoint_keeps_is_not_overwritten(backend, function):
    options = {"backend": backend.name, "strict": True, "matmul": "aten", "logits_bytes": WIDE // 8}
    given, ours = copies(operands(), backend.device), torch.compile(function, backend="fusion", options=options)
    ours(*given)
    expected = torch.autograd.grad(function(*given).square().sum(), given)
    torch.testing.assert_close(gradients_keeping_products(ours, given), expected, atol=1e-2, rtol=1e-3)


def test_a_sum_of_products_leaves_the_first_to_a_selective_checkpoint():
    x, w = trained(4, 8), trained(8, 2)
    functions = lambda x, w: matmul_sum(x, w, x.sin(), w), lambda x, w: (x + x.sin()) @ w
    torch.testing.assert_close(*(gradients_keeping_products(each, (x, w)) for each in functions), atol=1e-4, rtol=1e-4)


def gradients_keeping_products(function, given):
    keeping = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    loss = checkpoint(lambda: function(*given).square().sum(), use_reentrant=False, context_fn=keeping)
    return torch.autograd.grad(loss, given)


@on_own_kernels
@pytest.mark.parametrize("shape", [(256, 128), long((40, 999)), long((9, 200_000))])
def test_rows_are_overwritten_only_if_one_kernel_also_sums_the_columns(backend, shape):
    def function(x, w):
        y = x @ w
        centred = y - y.mean(1, keepdim=True)
        return centred, (centred * y).sum(0)

    given = torch.randn(shape[0], 4) / 4, torch.randn(4, shape[1]) / 4
    check(backend, function, *given)
    if shape == (256, 128):
        assert not any("allocate float32[256, 128]" in line for line in explained(backend, function, *given).plan)


KEPT = []


@torch.library.custom_op("donation_tests::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    KEPT.append((x, x.clone()))
    return x.new_ones(())


keep.register_fake(lambda x: x.new_empty(()))


def returned(x, w):
    y = x @ w
    return y[0, 0], y.exp()


def kept_by_an_op(x, w):
    y = x @ w
    return y.sin() * keep(y)


def read_later(x, w):
    y = x @ w
    return y.sin() @ y[0].t()


PROGRAMS = {
    "returned": returned,
    "kept by an op": kept_by_an_op,
    "read later": read_later,
    "read by other threads": lambda x, w: (y := x @ w).flip(-1) + y.roll(1, 0),
    "transposed": lambda x, w: (x @ w).transpose(0, 2).contiguous(),
    "read by a second kernel": lambda x, w: ((y := x @ w).exp(), y.sum(1), y.cumsum(0).amax()),
    "two in a row": lambda x, w: F.layer_norm((x @ w).softmax(1), [512]),
}


@on_own_kernels
@pytest.mark.parametrize("name", [*list(PROGRAMS)[:4], *map(long, list(PROGRAMS)[4:])])
def test_no_value_is_overwritten_too_soon(backend, name):
    KEPT.clear()
    check(backend, PROGRAMS[name], torch.randn(2, 64, 8) / 4, torch.randn(8, 512) / 4)
    assert all(torch.equal(*pair) for pair in KEPT)


@pytest.mark.parametrize("backend", [long("emulator"), "cuda"], indirect=True)
def test_an_epilogue_writes_over_the_tile_that_it_has_read(backend):
    def function(x, w, v):
        return F.conv1d(w[None], x[..., None])[0] * (x @ v).tanh()

    given = [torch.randint(-1, 2, shape).bfloat16() / 4 for shape in ((200, 64), (64, 264), (64, 264))]
    check(backend, function, *given, matmul="fusion")
    report = fusion.explain(function, *given, backend="cuda", matmul="fusion")
    assert [kernel.scheduler for kernel in report.kernels] == ["matmul"]
    assert not any("allocate" in line for line in report.plan)


@on_real_memory
@pytest.mark.parametrize("view", [lambda z: z.T, long(lambda z: z.view(2, 3, 16)[:, 1:])])
def test_a_write_to_a_view_of_what_was_saved_is_noticed(backend, view):
    def function(x, w):
        z = x @ w
        return (z + 1).sin().sum(), view(z)

    inputs = trained(6, 8), trained(8, 16)
    check(backend, function, *inputs)
    loss, result = compiled(backend, function)(*copies(inputs, backend.device))
    with torch.no_grad():
        result.mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)
def test_a_saved_view_of_a_result_stays_conjugated(backend):
    check(backend, lambda z: (y := z.cumprod(0), y.conj() * z), trained(4, 4, dtype=torch.complex64))


def with_its_own_view(x):
    y = x.expand(2, 4, 4).contiguous() @ x
    return y.view(8, 4), y, y.sin()


@pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("function", "dtype"),
    [long(lambda z: [torch.linalg.inv(z).real], torch.complex64), long(with_its_own_view, torch.float32)],
)
def test_a_write_to_a_view_with_another_type_or_of_another_result_is_noticed(backend, function, dtype):
    (z,) = copies([trained(4, 4, dtype=dtype)], backend.device)
    check(backend, function, z)
    results = compiled(backend, function)(z)
    loss = results[-1].sum()
    with torch.no_grad():
        results[0].mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
