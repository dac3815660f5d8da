"""Op definitions: what each basic operation computes, forward and backward, as IR.

An op definition is a tuple of plain settings that starts with its operation's name. Its `forward` returns the result,
and a function from the result's gradient to the input's. It raises `ValueError` if the input does not fit.
"""

from typing import TypeAlias

from fusion.nn.op_defs.activations import Activation, Glu, SwiGlu
from fusion.nn.op_defs.arithmetic import Add, Scale
from fusion.nn.op_defs.casts import Dequantize, Quantize
from fusion.nn.op_defs.dropout import Dropout
from fusion.nn.op_defs.linear import Bias, Linear
from fusion.nn.op_defs.norms import L2Norm, Norm
from fusion.nn.op_defs.reshape import Reshape

OpDef: TypeAlias = (
    Activation | Add | Bias | Dequantize | Dropout | Glu | L2Norm | Linear | Norm | Quantize | Reshape | Scale | SwiGlu
)

__all__ = [
    "Activation",
    "Add",
    "Bias",
    "Dequantize",
    "Dropout",
    "Glu",
    "L2Norm",
    "Linear",
    "Norm",
    "OpDef",
    "Quantize",
    "Reshape",
    "Scale",
    "SwiGlu",
]
