"""Roundings to BF16 that are widened again."""

import re

import pytest
import torch
from support import nvrtc_arch

import fusion
from fusion import DataType, ops
from fusion.backends.cuda import nvrtc


def rounded_square(fd):
    x = fd.define_tensor([-1], dtype=DataType.Float)
    fd.add_output(ops.add(ops.cast(ops.mul(x, x), DataType.BFloat16), x))
    return [x := torch.randn(1000)], (x * x).bfloat16().float() + x


def loaded_or_rounded(fd):
    """A branch gives each thread either words that hold two loaded values, or values that it has rounded."""
    x, y = (fd.define_tensor([-1, 64], dtype=each) for each in (DataType.BFloat16, DataType.Int32))
    fd.add_output(ops.cast(ops.cat([x, ops.cast(y, DataType.BFloat16)], 0), DataType.Float))
    x, y = torch.randn(6, 64).bfloat16(), torch.randint(-999, 999, (4, 65), dtype=torch.int32)[:, :64]
    return [x, y], torch.cat([x, y.bfloat16()]).float()


def source_of(program):
    with fusion.FusionDefinition("cuda") as fd:
        inputs, _ = program(fd)
    (kernel,) = fd.explain(inputs).kernels
    return kernel.source


def masks_in(source):
    return len(re.findall(r"and\.b32.* -65536;", nvrtc.compile_ptx(source, nvrtc_arch())))


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize("program", [rounded_square, loaded_or_rounded])
def test_the_bits_are_torchs(backend, program):
    with backend.define() as fd:
        inputs, expected = program(fd)
    assert torch.equal(backend.run(fd, inputs)[0], expected)


def test_widening_a_rounded_value_takes_no_instruction():
    assert masks_in(source_of(rounded_square)) == 0


def test_the_high_half_of_a_loaded_word_is_masked_after_a_branch():
    """Without the masks, the low bits of every other value would hold its neighbour."""
    assert masks_in(source_of(loaded_or_rounded)) >= 2
