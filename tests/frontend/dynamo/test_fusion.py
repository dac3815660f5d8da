"""What the kernels of common patterns look like, and that they are right."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import close

import fusion
from fusion.frontend.dynamo.attention import dense_masks

pytestmark = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


def run(backend, function, *inputs):
    options = {"backend": backend.name, "strict": True}
    return torch.compile(function, backend="fusion", options=options, fullgraph=True)(*backend.move_all(inputs))


def kernels(function, *inputs):
    return fusion.explain(function, *inputs, backend="cuda").kernels


def moved(function, *inputs):
    """In units of the first input's size."""
    return sum(kernel.bytes_moved for kernel in kernels(function, *inputs)) / inputs[0].nbytes


def test_cross_entropy_reads_its_logits_once_in_each_pass(backend):
    logits, labels = torch.randn(64, 3001).bfloat16().requires_grad_(), torch.randint(3001, (64,))
    labels[5] = -100

    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    assert moved(loss, logits, labels) < 3.02
    exact, ours = logits.double(), logits.detach().to(backend.device).requires_grad_()
    close(
        *torch.autograd.grad(run(backend, loss, ours, labels), ours),
        *torch.autograd.grad(F.cross_entropy(exact, labels), exact),
    )


@pytest.mark.parametrize("shape", [(4099, 520), (3001, 77), (40, 520)])
def test_a_value_is_stored_in_the_pass_that_sums_its_columns(backend, shape):
    def function(x, y):
        product = x * y
        return product, product.sum(0)

    x, y = torch.randn(shape), torch.randn(shape)
    assert moved(function, x, y) < 3.5
    product, total = run(backend, function, x, y)
    close(product, x.double() * y)
    close(total, (x.double() * y).sum(0), scale=shape[0] ** 0.5)


@pytest.mark.parametrize(("before", "after"), [(0, 3), (5, 6), (-2, 5)])
def test_a_pad_of_odd_rows_loads_vectors(backend, before, after):
    def function(x):
        return F.pad(x, (before, after), value=7)

    x = torch.randn(33, 1021).bfloat16()
    (kernel,) = kernels(function, x)
    assert "load_unaligned<8>" in kernel.source and "in0[" not in kernel.source
    assert run(backend, function, x).cpu().equal(function(x))


def test_a_sum_over_shared_heads_fuses_with_what_follows(backend):
    def function(x):
        return x.sum(2).roll(8, -1) * 2

    x = torch.randn(2, 3, 4, 5, 16)
    assert [kernel.scheduler for kernel in kernels(function, x)] == ["pointwise"]
    close(run(backend, function, x), function(x.double()), scale=4)


def test_a_table_of_cosines_is_computed_once_for_all_layers(backend):
    def function(x, angles, weight):
        table = angles.cos()
        for _ in range(3):
            x = x @ weight * table
        return x

    inputs = torch.randn(5, 7, 16), torch.randn(7, 16), torch.eye(16)
    assert sum("cos(" in kernel.source for kernel in kernels(function, *inputs)) == 1
    close(run(backend, function, *inputs), function(*(each.double() for each in inputs)))


def test_fused_narrow_ops_round_once_unless_the_program_casts(backend):
    x = torch.randn(4096).bfloat16()
    fused, cast = run(backend, lambda x: ((x + 300) - 300, (x.float() + 200).bfloat16() - 200), x)
    close(fused, x.double(), scale=30)
    assert cast.cpu().equal((x + 200) - 200)


def test_a_recomputed_narrow_value_still_equals_its_maximum(backend):
    inputs = [torch.randn(64, 50).to(backend.device, torch.bfloat16).requires_grad_() for _ in range(3)]

    def function(a, b, c):
        return (a * b * c).amax(1)

    actual, expected = (
        torch.autograd.grad(y.sum(), inputs) for y in (run(backend, function, *inputs), function(*inputs))
    )
    torch.testing.assert_close(actual, expected)


def test_a_cpu_tensor_may_start_inside_an_element(backend):
    if backend.device.type != "cpu":
        pytest.skip("only host memory can be mapped like that")
    x = torch.frombuffer(bytearray(300), dtype=torch.float32, offset=1, count=64).copy_(torch.arange(64))
    assert run(backend, lambda x: x.mul_(2) + 1, x).equal(torch.arange(64) * 2 + 1)
    assert x.equal(torch.arange(64) * 2)


def test_a_transposed_copy_is_not_made_in_the_kernel_of_a_sum(backend):
    def function(x):
        return x.t().contiguous(), x.sum(1)

    x = torch.randn(300, 200)
    assert sorted(kernel.scheduler for kernel in kernels(function, x)) == ["inner", "transpose"]
    turned, total = run(backend, function, x)
    assert turned.cpu().equal(x.t())
    close(total, x.double().sum(1), scale=14)


def test_what_is_broadcast_under_a_pad_is_loaded_without_its_test(backend):
    def function(x, scale):
        return F.pad(x * scale, (0, 3, 1, 1)), F.pad(x + scale, (3, 0))

    x, scale = torch.randn(9, 1021), torch.randn(9, 1)
    assert sorted("? in1[" in kernel.source for kernel in kernels(function, x, scale)) == [False, True]
    torch.testing.assert_close([each.cpu() for each in run(backend, function, x, scale)], list(function(x, scale)))


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_mask_that_repeats_along_the_keys_still_gets_fused_attention(backend, monkeypatch, by_keyword):
    def function(query, bias):
        mask = bias.expand(2, 3, 64, 64)
        attend = functools.partial(F.scaled_dot_product_attention, query, query, query)
        return attend(attn_mask=mask) if by_keyword else attend(mask)

    if backend.device.type == "cpu":  # Its kernel takes any mask, but the copy must be right all the same.
        monkeypatch.setattr(dense_masks, "_is_refused", lambda _: True)
    query, bias = backend.move_all([torch.randn(2, 3, 64, 32), torch.randn(3, 64, 1)])
    report = fusion.explain(function, query, bias, backend="cuda")
    (call,), (copy,) = report.fallbacks, report.kernels
    assert "attention" in call.op and copy.bytes_moved == bias.nbytes * 65
    torch.testing.assert_close(run(backend, function, query, bias), function(query, bias), rtol=1e-4, atol=1e-4)
