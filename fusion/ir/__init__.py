"""The intermediate representation: values, types, scalar expressions, tensor graphs, and the passes over them."""

from fusion.ir.dtypes import DataType, Kind
from fusion.ir.graph import Check, Graph, Output
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import Tensor

__all__ = ["Check", "DataType", "Graph", "Kind", "Output", "Scalar", "Tensor"]
