"""`validate` accepts right results and refuses wrong ones, whatever their scale."""

import pytest
import torch
from support import close

from fusion import DataType, FusionDefinition, ops
from fusion.backends.cpu.backend import CpuKernel

BF16, HALF, E4M3 = DataType.BFloat16, DataType.Half, DataType.Float8_e4m3fn


def define(program, *inputs, backend="aten"):
    with FusionDefinition(backend) as fd:
        fd.add_output(program(*map(fd.from_pytorch, inputs)))
    return fd


def define_scale():
    return define(lambda x: ops.mul(x, 2.0), torch.randn(6, 40), backend="cpu")


def refuses(fd, inputs, reference):
    with pytest.raises(AssertionError, match="output 0 differs"):
        fd.validate(inputs, [reference])


def through(dtype, x):
    return ops.cast(ops.cast(x, dtype), DataType.Float)


def softmax(x):
    weights = ops.exp(ops.sub(x, ops.max(x, [1], keepdim=True)))
    return ops.cast(ops.div(weights, ops.sum(weights, [1], keepdim=True)), x.dtype())


def test_validate_against_references():
    fd, x = define_scale(), torch.randn(6, 40)
    assert fd.validate([x], [x * 2])[0].equal(x * 2)
    for references, message in (
        ([x * 2.0001], "output 0 differs"),
        ([x.double() * 2], r"output 0 is torch.float32\[6, 40\], but the reference is torch.float64"),
        ([], "has 1 outputs, but 0 references"),
    ):
        with pytest.raises(AssertionError, match=message):
            fd.validate([x], references)


def test_validate_allows_a_half_reference_that_rounds_after_each_op():
    with FusionDefinition(backend="aten") as fd:
        x = fd.define_tensor([-1], dtype=DataType.Half)
        fd.add_output(ops.cast(ops.sub(ops.add(x, 6.0), 6.0), DataType.Half))
    x = torch.rand(100).half()
    fd.validate([x], [x + 6 - 6])
    with pytest.raises(AssertionError, match="output 0 differs"):
        fd.validate([x], [x + 0.02])


def test_validate_against_aten_sees_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(CpuKernel, "prepare", lambda *_: lambda tensors, _: tensors[-1].zero_())
    with pytest.raises(RuntimeError, match="output 0 differs"):
        define_scale().validate([torch.randn(6, 40)])


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_validate_allows_for_long_sums_random_numbers_and_writes(backend):
    with backend.define() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(ops.sum(x, [1]))
        fd.add_output(ops.add(x, ops.rand_like(x)), alias_input=x)
    x = backend.move(torch.randn(8, 20_000))
    before = x.clone()
    close(*fd.validate([x]), before.double().sum(1), scale=1000)
    assert 0.49 < (x - before).mean() < 0.51


@pytest.mark.parametrize("spread", [1, 20], ids=["flat", "peaked"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float], ids=str)
def test_a_softmax_is_judged_by_its_own_scale(dtype, spread):
    x = (torch.randn(3, 2048) * spread).to(dtype)
    fd, weights = define(softmax, x), (x - x.amax(1, keepdim=True)).exp()
    right = x.double().softmax(1).to(dtype)
    fd.validate([x], [right])
    fd.validate([x], [weights / weights.sum(1, keepdim=True)])
    for wrong in (torch.zeros_like(x), right * 1.1, right.roll(1, 1)):
        refuses(fd, [x], wrong)


@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1e20])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float, torch.double, torch.cfloat], ids=str)
def test_the_verdict_does_not_depend_on_the_scale(dtype, scale):
    x = torch.randn(4, 32, dtype=dtype) * scale
    fd = define(lambda x: ops.cast(ops.add(x, x), x.dtype()), x)
    fd.validate([x], [x * 2])
    refuses(fd, [x], x * 2.2)


def test_large_elements_hide_no_error_in_small_ones():
    x = torch.randn(4, 64)
    x[0, 0], x[3] = 1e12, x[3] * 1e-9
    fd = define(ops.neg, x)
    for place in ((0, 1), 3):
        wrong = -x
        wrong[place] = 0
        refuses(fd, [x], wrong)


@pytest.mark.parametrize("dtype", [HALF, BF16, E4M3], ids=str)
def test_a_narrow_intermediate_may_round_either_way(dtype):
    """The reference's sum is rounded once, and ours three times. What follows magnifies the difference."""
    a, b, c = inputs = list(torch.randn(3, 200_000))
    fd = define(lambda a, b, c: ops.exp(ops.sub(through(dtype, ops.add(ops.mul(a, b), ops.mul(c, c))), c)), *inputs)
    wide = (a.double() * b + c.double() * c).float()
    fd.validate(inputs, [(wide.to(dtype.torch_dtype).float() - c).exp()])
    fd.validate(inputs, [(wide - c).exp()])


def test_a_narrow_intermediate_excuses_only_its_own_share():
    x, y = torch.randn(2, 500)
    with FusionDefinition("aten") as fd:
        first, second = fd.from_pytorch(x), fd.from_pytorch(y)
        fd.add_output(ops.add(first, ops.mul(through(BF16, second), 1e-3)))
        fd.add_output(through(BF16, second))
    rounded = y.bfloat16().float()
    fd.validate([x, y], [x + y * 1e-3, y])
    for wrong in ([x * 1.001 + y * 1e-3, rounded], [x + y * 1e-3, rounded * 1.05]):
        with pytest.raises(AssertionError, match="differs"):
            fd.validate([x, y], wrong)


def test_a_result_whose_terms_cancel_is_judged_by_those_terms():
    x = torch.randn(4, 1000) + 100
    fd = define(lambda x: ops.sum(ops.sub(x, ops.div(ops.sum(x, [1], keepdim=True), 1000.0)), [1]), x)
    fd.validate([x], [torch.zeros(4)])
    refuses(fd, [x], torch.full([4], 20.0))


def test_a_long_sum_of_narrow_values_is_not_excused():
    x = torch.randn(2, 100_000)
    fd = define(lambda x: ops.sum(through(BF16, x), [1]), x)
    fd.validate([x], [x.double().sum(1).float()])
    refuses(fd, [x], x.sum(1) / 2)


def test_special_values_must_match():
    x = torch.tensor([1, torch.inf, torch.nan, 0])
    fd = define(ops.neg, x)
    fd.validate([x], [-x])
    for wrong in ([-1, torch.inf, torch.nan, 0], [-1, -torch.inf, 0, 0], [torch.nan, -torch.inf, torch.nan, 0]):
        refuses(fd, [x], torch.tensor(wrong))


def test_quantised_values_get_no_slack_from_their_bit_tricks():
    x = torch.randn(4, 64)
    fd = define(lambda x: ops.cast(ops.cast(x, DataType.Float4_e2m1fn), DataType.Float), x)
    refuses(fd, [x], fd.execute([x])[0] * 1.5)


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_fast_math_and_tensor_cores_pass_against_aten(backend):
    def program(x, w):
        hidden = ops.tanh(ops.linear(x, w))
        return softmax(ops.cast(ops.mul(ops.sub(1.0, ops.mul(hidden, hidden)), 8.0), BF16))

    inputs = backend.move_all([torch.randn(64, 256).bfloat16(), (torch.randn(128, 256) / 8).bfloat16()])
    define(program, *inputs, backend=backend.name).validate(inputs, _enable_options=["fuse_matmul"])


def test_a_masks_fill_value_does_not_set_the_scale():
    x, keep = torch.randn(16, 64).bfloat16(), torch.ones(16, 64, dtype=torch.bool).tril()
    fd = define(lambda x, keep: ops.cast(ops.where(keep, ops.mul(x, 0.125), -1e4), BF16), x, keep)
    fd.validate([x, keep], [torch.where(keep, x / 8, -1e4)])
    refuses(fd, [x, keep], torch.where(keep, x * 0, -1e4))
