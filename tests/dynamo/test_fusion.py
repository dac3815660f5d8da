"""What the kernels of common patterns look like, and that they are right."""

import pytest
import torch
import torch.nn.functional as F
from support import close

import fusion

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
