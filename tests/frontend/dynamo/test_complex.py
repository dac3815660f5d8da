"""Complex arithmetic in generated kernels. `tests/long/test_opinfo.py` has every op."""

import pytest
import torch
from compiled import fallbacks
from frontend.dynamo.against_eager import agree, check, compiled, explained, on_kernel_backends, trained

on_the_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def check_fused(backend, function, *arguments):
    with fallbacks() as found:
        check(backend, function, *arguments)
    assert not found


def rope(x, rotations):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations[:, None]).flatten(-2).type_as(x)


@on_kernel_backends
def test_rope_is_one_kernel_of_vectors_in_each_pass(backend):
    given = trained(2, 5, 3, 16, dtype=torch.bfloat16), torch.polar(torch.ones(5, 8), torch.randn(5, 8))
    check_fused(backend, rope, *given)
    forward, backward = explained(backend, rope, *given).kernels
    assert all(each.source.count("_vector<8>(") == 3 for each in (forward, backward))


@on_the_cpu
def test_formulas_and_their_gradients(backend):
    def function(z, w, x):
        return (z * w.conj() / (x + 2j)).exp() + z**2, torch.polar(z.abs(), x).sum(0), torch.where(z == w, 1, z).imag

    check_fused(backend, function, numbers(4, 6).requires_grad_(), numbers(6).requires_grad_(), trained(4, 1))


@pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)
@pytest.mark.parametrize(
    "z",
    [
        numbers(6, 4).t(),
        numbers(5, 13)[1:, 1::2],
        numbers(6).expand(4, 6),
        numbers(4, 6).conj(),
        torch._neg_view(numbers(4, 6, dtype=torch.complex128)),
        numbers(),
        numbers(0, 3),
    ],
    ids=["transposed", "sliced", "expanded", "conjugate", "negative", "0-d", "empty"],
)
def test_any_layout_gives_eagers_values_strides_and_views(backend, z):
    def function(z):
        y = z * (1 - 2j)
        return y, y.conj(), y.real, y.conj().imag, z.conj().imag * 2, z[None], z.sum()

    check_fused(backend, function, z)


@on_the_cpu
def test_writes_in_place(backend):
    def function(z, lazy):
        z.mul_(z.flip(0))
        z.real.add_(1)
        lazy.add_(1j)
        return z + lazy

    check(backend, function, numbers(4, 6), numbers(4, 6).conj())


@on_the_cpu
def test_parts_of_different_types_are_refused(backend):
    with pytest.raises(RuntimeError, match="Double"):
        compiled(backend, lambda x: torch.complex(x, x.double()))(torch.ones(3))


@on_the_cpu
def test_a_gradient_may_be_a_lazy_conjugate(backend):
    z, w, gradient = numbers(8).requires_grad_(), numbers(8), numbers(8).conj()
    (found,) = torch.autograd.grad(compiled(backend, lambda z, w: z * w)(z, w), z, gradient)
    torch.testing.assert_close(found, gradient * w.conj())


@pytest.mark.long
@on_the_cpu
def test_work_around_an_fft_with_dynamic_sizes(backend):
    def filtered(x, response):
        return torch.fft.irfft(torch.fft.rfft(x) * response[:, None].sigmoid())

    ours = compiled(backend, filtered, dynamic=True)
    with fallbacks() as found:
        for rows in (3, 5):
            agree(backend, ours, filtered, torch.randn(rows, 8), numbers(rows))
    assert set(found) == {"aten._fft_r2c.default", "aten._fft_c2r.default"}


@on_kernel_backends
def test_a_reduction_loads_whole_numbers_as_vectors(backend):
    def power(z):
        return z.abs().square().mean(-1)

    check_fused(backend, power, numbers(3, 37))
    (kernel,) = explained(backend, power, numbers(8, 512)).kernels
    assert "load_vector<4>" in kernel.source
