"""E2M1, UE8M0 and block quantisation as IR, along any dim."""

import pytest
import torch
from graphs import Compiled
from quantized import from_e2m1, identical, to_e2m1

from fusion.ir import DataType
from fusion.ir.formats import bitwise
from fusion.ir.formats.quantization import power_of_two_to, quantize

on_a_gpu_and_in_aten = pytest.mark.parametrize("backend", ["aten", "emulator", "cuda"], indirect=True)


@on_a_gpu_and_in_aten
def test_e2m1_at_and_beside_each_tie_along_an_outer_dim(backend):
    ties = torch.arange(-28, 28) / 4
    x = torch.stack([ties.nextafter(ties + step) for step in (0, 1, -1)], 1)

    def build(x):
        even, toward_zero = (bitwise.pack_e2m1(x, 0, ties_to_even=rule) for rule in (True, False))
        return even, toward_zero, bitwise.unpack_e2m1(even, 0, DataType.BFloat16)

    even, toward_zero, values = Compiled(backend, build, x)(x)
    identical(even.T, to_e2m1(x.T))
    identical(toward_zero.T, to_e2m1(x.T, ties_to_even=False))
    identical(values.T, from_e2m1(even.T).bfloat16())


@pytest.mark.parametrize("backend", ["aten"], indirect=True)
def test_every_ue8m0_byte(backend):
    words = torch.arange(256, dtype=torch.uint8).view(torch.int32)

    def build(words):
        scales = bitwise.unpack_ue8m0(words, 0)
        return scales, bitwise.pack_ue8m0(scales, 0)

    scales, packed = Compiled(backend, build, words)(words)
    identical(scales, torch.tensor([*(2.0**e for e in range(-127, 128)), torch.nan]))
    identical(packed, words)


@pytest.mark.parametrize("backend", ["aten"], indirect=True)
def test_blocks_of_any_shape_saturate_in_e5m2(backend):
    x = torch.randn(3, 5, 7) * 1e5

    def build(x):
        return quantize(x, (2, 1, 3), DataType.Float8_e5m2, lambda amax: amax, lambda elements, _: elements)

    values, amax = Compiled(backend, build, x)(x)
    identical(values, x.clamp(-57344, 57344).to(torch.float8_e5m2))
    identical(amax, torch.nn.functional.max_pool3d(x.abs()[None], (2, 1, 3), ceil_mode=True)[0])


@on_a_gpu_and_in_aten
@pytest.mark.parametrize("most", [448.0, 57344.0])
def test_a_power_of_two_is_the_quotient_without_its_mantissa(backend, most):
    edges = (torch.tensor([[1.0], [1.75]]) * 2.0 ** torch.arange(-149.0, 128)).flatten()
    beside = [edges.nextafter(torch.tensor(toward)) for toward in (0.0, torch.inf)]
    amax = torch.cat([edges, *beside, torch.tensor([0, torch.inf, torch.nan])])
    quotient = (torch.tensor(most) / amax).clamp(max=torch.finfo().max).where((amax > 0) & amax.isfinite(), 1)
    (found,) = Compiled(backend, lambda amax: [power_of_two_to(most, amax)], amax)(amax)
    identical(found, 2.0 ** (quotient.frexp().exponent - 1))
