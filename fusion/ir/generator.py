"""The hidden inputs through which torch's generator reaches the random ops that have no seed of their own.

The seed and the offset each have two parts that add up: a number, and a 0-d tensor. Outside a CUDA graph the tensors
are zeros on the host, so that Philox's round keys are the same in every thread and take none of its registers. Inside
one they are in device memory, where each replay can change them.
"""

from __future__ import annotations

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import symbol
from fusion.ir.tensor import Input, Operand

SEED, OFFSET = symbol("generator.seed", DataType.Int), symbol("generator.offset", DataType.Int)
GENERATOR: tuple[Operand, ...] = (SEED, OFFSET, *(Input((), (), DataType.Int, ()) for _ in range(2)))
"""The last inputs of a graph that draws from the generator, and the operands of each `Random` node that does."""
