"""Element types."""

from __future__ import annotations

import enum

import torch


class Kind(enum.IntEnum):
    """The families of types, in the order that promotion ranks them."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


class DataType(enum.Enum):
    """The type of a scalar, or of a tensor's elements. The names are nvFuser's."""

    Bool = ("bool", torch.bool, Kind.BOOL)
    Byte = ("u8", torch.uint8, Kind.INTEGER)
    Char = ("i8", torch.int8, Kind.INTEGER)
    Short = ("i16", torch.int16, Kind.INTEGER)
    Int32 = ("i32", torch.int32, Kind.INTEGER)
    Int = ("i64", torch.int64, Kind.INTEGER)
    UInt64 = ("u64", torch.uint64, Kind.INTEGER)
    Index = ("index_t", torch.int64, Kind.INTEGER)
    Float4_e2m1fn = ("e2m1", torch.float4_e2m1fn_x2, Kind.FLOAT)
    Float4_e2m1fn_x2 = ("e2m1x2", torch.float4_e2m1fn_x2, Kind.FLOAT)
    """Only the builder has the two FP4 types. In the IR, FP4 is pairs in Bytes, or the same numbers in a wider type."""
    Float8_e4m3fn = ("e4m3", torch.float8_e4m3fn, Kind.FLOAT)
    Float8_e5m2 = ("e5m2", torch.float8_e5m2, Kind.FLOAT)
    Float8_e8m0fnu = ("e8m0", torch.float8_e8m0fnu, Kind.FLOAT)
    Half = ("f16", torch.float16, Kind.FLOAT)
    BFloat16 = ("bf16", torch.bfloat16, Kind.FLOAT)
    Float = ("float", torch.float32, Kind.FLOAT)
    Double = ("double", torch.float64, Kind.FLOAT)
    ComplexFloat = ("complex64", torch.complex64, Kind.COMPLEX)
    ComplexDouble = ("complex128", torch.complex128, Kind.COMPLEX)
    Null = ("void", torch.uint8, Kind.BOOL)
    """Stands for "not given" in the builder. In the IR, only a `MultiResult` has this type."""

    def __init__(self, c_name: str, torch_dtype: torch.dtype, kind: Kind) -> None:
        self.c_name = c_name
        self.torch_dtype = torch_dtype
        self.kind = kind
        self.itemsize: int = torch_dtype.itemsize
        self.is_narrow: bool = kind is Kind.FLOAT and self.itemsize < 4

    def __repr__(self) -> str:
        return f"DataType.{self.name}"

    __hash__ = object.__hash__

    @property
    def compute_type(self) -> DataType:
        """The type in which arithmetic on this type is done: Float for the narrow floats."""
        return DataType.Float if self.is_narrow else self

    @staticmethod
    def from_torch(dtype: torch.dtype) -> DataType:
        """Raises `KeyError` for a dtype that has no counterpart."""
        return _FROM_TORCH[dtype]


BYTES = (DataType.Byte, DataType.Char)
SMALL_INTEGERS = (*BYTES, DataType.Short)
FLOAT4S = (DataType.Float4_e2m1fn, DataType.Float4_e2m1fn_x2)
_FROM_TORCH = {dtype.torch_dtype: dtype for dtype in DataType if dtype not in (DataType.Index, DataType.Null)}
