"""The bit fields that are found in an expression have that expression's value, for every byte."""

import itertools

import pytest
import torch

from fusion.ir.arithmetic import apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import constant, symbol
from fusion.scheduler.gemm.bit_fields import bit_field

STEPS = [
    *(("bitwise_right_shift", n) for n in (3, 4)),
    *(("bitwise_and", n) for n in (6, 15, 127)),
    ("bitwise_left_shift", 4),
    ("sub", 8),
    ("add", 100),
    *(("cast", each) for each in (DataType.Byte, DataType.Char, DataType.Int32)),
]


@pytest.mark.parametrize("dtype", [DataType.Byte, DataType.Char], ids=str)
def test_every_chain_of_three_steps(dtype):
    source, every, found = symbol("source", dtype), torch.arange(256), 0
    for steps in itertools.product(STEPS, repeat=3):
        x, values = source, every.to(dtype.torch_dtype)
        for op, operand in steps:
            x = cast(x, operand) if op == "cast" else apply(op, x, constant(operand, x.dtype))
            values = values.to(operand.torch_dtype) if op == "cast" else getattr(torch, op)(values, operand)
        if (field := bit_field(cast(x, DataType.Float), source)) is not None:
            bits = (every >> field.shift) % 2**field.width
            signed = bits - field.is_signed * (bits >> (field.width - 1) << field.width)
            assert (signed + field.offset).tolist() == values.tolist(), steps
            found += 1
    assert found > 200
