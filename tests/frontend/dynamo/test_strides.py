"""Libraries and custom ops get the strides that they need, whatever the op before them returned."""

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import check, compiled
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusion.frontend.dynamo.running.strides import laid_out

on_one_backend = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
on_a_gpu = pytest.mark.parametrize("backend", ["cuda"], indirect=True)
TAGS = {
    "untagged": [],
    "exact": [torch.Tag.needs_exact_strides],
    "order": [torch.Tag.needs_fixed_stride_order],
    "contiguous": [torch.Tag.needs_contiguous_strides],
}


def strides_of(xs: list[torch.Tensor], *, y: float) -> torch.Tensor:
    return torch.tensor([x.stride() for x in xs], device=xs[0].device)


def number_in_memory(x: torch.Tensor) -> None:
    x.as_strided((x.numel(),), (1,)).copy_(torch.arange(x.numel()))


for name, tags in TAGS.items():
    op = torch.library.custom_op(f"stride_tests::{name}", strides_of, mutates_args=(), tags=tags)
    op.register_fake(lambda xs, y: xs[0].new_empty(len(xs), 2, dtype=torch.int64))
number = torch.library.custom_op("stride_tests::number", number_in_memory, mutates_args=["x"], tags=TAGS["contiguous"])


@torch.library.custom_op("stride_tests::transposed", mutates_args=())
def transposed(x: torch.Tensor) -> torch.Tensor:
    """Returns other strides than tracing foresees, as a library may."""
    return x.t().contiguous().t()


transposed.register_fake(lambda x: x.new_empty(x.shape))


@on_one_backend
@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_custom_op_gets_the_strides_of_its_tag(backend, tag, dynamic):
    def program(x):
        return getattr(torch.ops.stride_tests, tag)([x.t(), x.exp().t(), transposed(x), x[:, :2]], y=1.0)

    seen = compiled(backend, program, dynamic=dynamic)(torch.randn(3, 5, device=backend.device)).tolist()
    assert seen == ([[3, 1], [3, 1], [5, 1], [2, 1]] if tag == "contiguous" else [[1, 5], [1, 5], [5, 1], [5, 1]])


@on_one_backend
def test_a_custom_op_writes_a_contiguous_tensor(backend):
    x = torch.zeros(3, 3, device=backend.device)
    compiled(backend, lambda x: number(x.t()[1:]))(x)
    assert x.tolist() == [[0, 0, 3], [0, 1, 4], [0, 2, 5]]


@on_one_backend
def test_a_body_gets_the_strides_that_it_was_traced_for(backend):
    def program(x):
        return torch.cond(x.sum() > 0, lambda y: y.view(-1) + 1, lambda y: y.view(-1) - 1, (transposed(x),))

    x = torch.ones(3, 5, device=backend.device).cumsum(1)
    assert compiled(backend, program)(x).equal(x.view(-1) + 1)


def test_only_strides_that_place_an_element_cause_a_copy():
    x = torch.randn(4, 1, 3)
    assert laid_out(x, (3, 99, 1)) is x
    for strides, offset in [((1, 1, 4), None), ((8, 1, 2), 5)]:
        copy = laid_out(x, strides, offset)
        assert (copy.stride(), copy.storage_offset()) == (strides, offset or 0) and copy.equal(x)


def attention_inputs():
    make = lambda: torch.randn(2, 256, 4, 64, device="cuda", dtype=torch.bfloat16)  # noqa: E731
    return [make().requires_grad_() for _ in range(3)], make()


def attend(*heads_inside):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in heads_inside), is_causal=True)


@on_a_gpu
def test_cudnn_attention_gets_a_gradient_that_is_laid_out_as_its_output(backend):
    """Eager goes first, and leaves a plan for a gradient with the heads inside. Ours arrives with them outside."""
    qkv, gradient = attention_inputs()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        expected = torch.autograd.grad(attend(*qkv), qkv, gradient.transpose(1, 2))
        actual = torch.autograd.grad(
            compiled(backend, attend, matmul="aten")(*qkv), qkv, gradient.transpose(1, 2).contiguous()
        )
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.05)


@on_a_gpu
def test_a_transformer_copies_no_gradient_for_cudnn_attention(backend):
    qkv, gradient = attention_inputs()
    weight = torch.randn(256, 256, device="cuda", dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        y = compiled(backend, lambda *qkv: attend(*qkv).transpose(1, 2).flatten(2) @ weight, matmul="aten")(*qkv)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(y, qkv, gradient.flatten(2))
    names = {event.name for event in profile.events()}
    assert "aten::_scaled_dot_product_cudnn_attention_backward" in names and "aten::copy_" not in names


@on_a_gpu
def test_a_view_of_an_argument_keeps_its_offset_in_a_cuda_graph(backend):
    def halves(x):
        return x[x.shape[0] // 2 :], x * 2

    ours, memory = torch.compile(halves, backend="fusion", mode="reduce-overhead", dynamic=True), torch.randn(40).cuda()
    for start in (3, 4, 5, 6):
        torch.testing.assert_close(ours(memory[start : start + 8]), halves(memory[start : start + 8]))


REORDERED = {
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "roll": lambda x: x.roll(1, 1),
    "floor division": lambda x: x // x.amax(),
    "copysign": lambda x: x.copysign(x.amin()),
    "logsigmoid": F.logsigmoid,
    "rrelu": F.rrelu,
    "power of a number": lambda x: 2**x,
    "batch norm": lambda x: F.batch_norm(x[..., 0], None, None, training=True),
    "max_pool1d": lambda x: F.max_pool1d(x[..., 0], 2),
    "isin": lambda x: torch.isin(x, x[0, 0, 0]),
    "bernoulli": lambda x: torch.bernoulli((x > 0).float()),
    "normal": lambda x: torch.normal(x, x * 0),
}


@on_one_backend
@pytest.mark.parametrize("trains", [False, True])
def test_results_have_the_memory_order_of_eager(backend, trains):
    names = ["channel_shuffle", "roll", "logsigmoid", "batch norm", "max_pool1d"] if trains else REORDERED
    functions, x = [REORDERED[name] for name in names], torch.randn(2, 4, 6, 4).to(memory_format=torch.channels_last)
    check(backend, lambda x: [each(x) for each in functions], x.requires_grad_(trains))
