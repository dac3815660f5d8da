"""Decompositions and rewrites keep eager's range and exactness, and constants of any value build."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from compiled import check as check_table
from compiled import table
from frontend.dynamo.against_eager import check, compiled, trained


def on(*backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


def exactly(backend, function, *arguments):
    arguments = backend.move_all(arguments)
    torch.testing.assert_close(compiled(backend, function)(*arguments), function(*arguments), rtol=0, atol=0)


@on("cpu", "cuda")
def test_the_norm_of_one_element_takes_no_power(backend):
    x = torch.tensor([[3e30], [-1e-30]])
    exactly(backend, lambda x: (x.norm(dim=1), x.norm(3, 1), x.norm(-2, 1), x[0].norm()), x)


@on("cpu", "cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_quotient_is_rounded_before_it_is_made_whole(backend, dtype):
    a, b = (torch.randn(4096) * 30).to(dtype), (torch.rand(4096) + 0.05).to(dtype)
    exactly(backend, lambda a, b: a.div(b, rounding_mode="trunc"), a, b)
    # Eager's own kernels floor alike only while the type holds the quotient with bits to spare.
    exactly(backend, lambda a, b: a // b, a / 64, b)


@on("cpu")
def test_a_cpu_keeps_its_own_range(backend):
    x = torch.tensor([[1e30, -2e30, 0], [1e-30, 3e-30, 0]])
    ours = compiled(backend, lambda x: (x.std(1), (x[0] * 1e-11).var(), x[1].addcdiv(x[0], x[1] + 1e-10, value=1e-4)))
    expected = x.std(1), (x[0] * 1e-11).var(), x[1].addcdiv(x[0], x[1] + 1e-10, value=1e-4)
    assert all(each.isfinite().all() for each in expected)
    torch.testing.assert_close(ours(x), expected, rtol=1e-5, atol=0)


@on("cpu", "cuda")
def test_a_mean_loss_fits_fp16_when_its_sum_does_not(backend):
    scores, labels = backend.move_all([torch.full((70_000, 2), -3.0).half(), torch.zeros(70_000, dtype=torch.int64)])
    assert compiled(backend, F.nll_loss)(scores, labels).item() == 3


@on("cpu", "cuda")
def test_losses_that_torch_decomposes_wrongly(backend):
    labels = torch.tensor([[3, 1, -1, 2], [-1, 0, 0, 0], [0, 1, 2, 3]])
    check(backend, lambda x, labels: F.multilabel_margin_loss(x, labels, reduction="none"), trained(3, 4), labels)
    x = backend.move(torch.tensor([nan, 1.0])).requires_grad_()
    compiled(backend, lambda x: F.smooth_l1_loss(x, torch.zeros_like(x)))(x).backward()
    assert x.grad.isnan().tolist() == [True, False]


@on("cpu", "cuda")
def test_a_narrow_weight_norm_trains(backend):
    check(backend, torch._weight_norm, trained(4, 6, dtype=torch.float16), trained(4, 1, dtype=torch.float16))


@on("aten", "cuda")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scale_that_keeps_or_doubles_the_size(backend, dynamic):
    def resize(line, image):
        modes = ((line, "linear", 1.05), (image, "nearest", 2.05), (image, "bilinear", (1.05, 1.5)))
        return [F.interpolate(x, scale_factor=scale, mode=mode) for x, mode, scale in modes]

    check(backend, resize, trained(1, 2, 12), trained(1, 2, 10, 12), dynamic=dynamic)


@on("cpu", "cuda")
def test_interpolation_between_infinities(backend):
    x = torch.tensor([[[-inf, -inf, -inf, 1, 3e38, -3e38]]])
    y = check(backend, lambda x: F.interpolate(x, scale_factor=2, mode="linear")[..., 1:], x)
    assert not y.isnan().any()


@on("cpu", "emulator", "cuda")
def test_constants_that_no_integer_holds(backend):
    cases = """
        torch.where(x > 9, torch.full_like(x, inf).int(), 1); torch.where(x > 9, (x.new_zeros(()) / 0).long(), 2)
        F.pad(x.new_full((1,), -1e30), (0, 2)).long()[1:]; F.pad(x, (1, 0), value=nan).int()[1:]
        torch.full_like(x, 1e30).half(); x.round(decimals=400); x.new_full((2,), -2**63, dtype=torch.int64) % -1
    """
    check_table(backend, table(cases), {"x": torch.ones(3)})
