"""Op definitions: what each basic operation computes, forward and backward, as IR.

An op definition is a tuple of plain settings that starts with its operation's name. Its `forward` returns the result,
and a function from the result's gradient to the input's. It raises `ValueError` if the input does not fit.
"""

from typing import TypeAlias

from fusion.nn.op_defs.activations import Gelu, Glu
from fusion.nn.op_defs.arithmetic import Add, Scale
from fusion.nn.op_defs.casts import Dequantize, Quantize
from fusion.nn.op_defs.linear import Bias, Linear
from fusion.nn.op_defs.norms import Norm

OpDef: TypeAlias = Add | Bias | Dequantize | Gelu | Glu | Norm | Linear | Quantize | Scale

__all__ = ["Add", "Bias", "Dequantize", "Gelu", "Glu", "Linear", "Norm", "OpDef", "Quantize", "Scale"]
