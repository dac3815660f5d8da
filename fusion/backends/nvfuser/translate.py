"""Translates a graph into calls of nvFuser's builder.

Our graph has explicit types and nvFuser promotes, so operands are cast to a type that promotion leaves alone, and each
result is cast to the type we want. A dim whose extent is the constant 1 is always a broadcast dim in nvFuser.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from fusion.ir import tensor as ir
from fusion.ir.dtypes import SMALL_INTEGERS, DataType, Kind
from fusion.ir.formats.scale_layouts import is_cropped_buffer
from fusion.ir.graph import topological
from fusion.ir.index import dense_strides
from fusion.ir.ops import OPS, Promotion, represent
from fusion.ir.printer import op_name
from fusion.ir.scalar import ONE, ZERO, Scalar, constant
from fusion.ir.values import Number

Handle: TypeAlias = Any
"""A tensor or a scalar of the definition being recorded."""

_HELD_AS = {
    # nvFuser's Index may be 32 bits wide.
    DataType.Index: DataType.Int,
    # Every conversion that nvFuser has to E5M2 saturates, so an infinity can live only in a wider type.
    DataType.Float8_e5m2: DataType.Half,
}
_E5M2_OVERFLOW = 61440.0
"""Halfway from the largest E5M2 to the next power of two: the least number that rounds to infinity."""

_FP8 = (DataType.Float8_e4m3fn, DataType.Float8_e5m2)

_SCALAR_TYPES = {Kind.BOOL: DataType.Bool, Kind.INTEGER: DataType.Int, Kind.FLOAT: DataType.Double}


def record(module: Any, outputs: Sequence[ir.Tensor]) -> tuple[Any, list[ir.Operand]]:
    """A definition of `module` that computes `outputs`, and what each of its inputs stands for.

    A selection, or a value that aten computes, is an input, and must be passed contiguous.
    """
    for x in topological(outputs):
        if x.dtype in SMALL_INTEGERS or (isinstance(x, ir.Pointwise) and x.op != "cast" and OPS[x.op].result):
            raise RuntimeError(f"the nvfuser back end has neither small integers nor bit casts, but {x} needs one")
        if is_cropped_buffer(x):
            raise RuntimeError(f"the nvfuser back end cannot pad the storage of swizzled scales, but {x} needs that")
    given = {x for x in topological(outputs) if is_selection(x) or runs_in_aten(x)}
    nodes = topological(outputs, given)
    with module.FusionDefinition() as definition:
        recorder = _Recorder(definition, module.DataType)
        for x in sorted(nodes, key=lambda x: not (isinstance(x, ir.Input) or x in given)):
            recorder.add(x)
        for x in outputs:
            definition.add_output(recorder.tensors[x])
    return definition, recorder.inputs


def is_extern_call(x: ir.Tensor) -> bool:
    """Whether `x` is, or is a result of, an extern call other than a matmul, for which nvFuser has its own op."""
    return isinstance(ir.producer(x), ir.ExternCall) and not isinstance(x, ir.ExternMatmul)


def runs_in_aten(x: ir.Tensor) -> bool:
    """True if ATen computes `x`, between two nvFuser definitions. nvFuser's own scatter fails on many shapes."""
    has_offset_on_device = isinstance(x, ir.Random) and bool(x.tensors)
    is_missing = isinstance(x, ir.Scan | ir.Matmul | ir.Membership | ir.Search) or op_name(x) == "logaddexp"
    return has_offset_on_device or is_missing or is_extern_call(x) or isinstance(x, ir.Scatter | ir.SegmentedReduce)


def is_selection(x: ir.Tensor) -> bool:
    """Whether `x` slices a dim down to size 1.

    nvFuser makes that a broadcast dim, which it then fails to index in a kernel, or to expand to two sizes.
    """
    if not isinstance(x, ir.Slice):
        return False
    return any(new is ONE and old is not ONE for new, old in zip(x.shape, x.source.shape, strict=True))


def dense_input(x: ir.Tensor) -> ir.Input:
    return ir.Input(dense_strides(x.shape), x.shape, x.dtype, tuple(range(x.rank)))


def scalar_argument(value: Number, dtype: DataType) -> Number:
    """A number of type `dtype`, as the bool, signed integer or float that nvFuser takes it as."""
    return represent(represent(value, dtype), _SCALAR_TYPES[dtype.kind])


def describe_layout(x: ir.Input) -> dict[str, Any]:
    """The `contiguity` and `stride_order` of `define_tensor`."""
    stretched = [dim for dim in range(x.rank) if x.shape[dim] is ONE or x.scalars[dim] is ZERO]
    order = [dim for dim in x.order if dim not in stretched]
    dense, step = {}, ONE
    for dim in reversed(order):
        dense[dim], step = x.scalars[dim] is step, x.scalars[dim] * x.shape[dim]
    for dim in stretched:
        order.insert(dim, dim)
    layout: dict[str, Any] = {"contiguity": [dense.get(dim) for dim in order]}
    return layout if order == sorted(order) else {**layout, "stride_order": _stride_order(order)}


def _stride_order(order: Sequence[int]) -> list[int]:
    """Each dim's rank in memory, 0 being innermost, from the dims listed outermost first."""
    return [len(order) - 1 - order.index(dim) for dim in range(len(order))]


def _without_ones(shape: ir.Shape) -> list[Scalar]:
    return [extent for extent in shape if extent is not ONE]


class _Recorder:
    """Adds IR values to an open nvFuser definition, and remembers the handle of each."""

    def __init__(self, definition: Any, types: Any) -> None:
        self.definition = definition
        self.ops = definition.ops
        self.types = types
        self.inputs: list[ir.Operand] = []
        self.tensors: dict[ir.Tensor, Handle] = {}
        self.scalars: dict[Scalar, Handle] = {}
        self.first_reduction: dict[ir.Tensor, str] = {}

    def add(self, x: ir.Tensor) -> None:
        if x.dtype.kind is Kind.COMPLEX or x.dtype is DataType.Float8_e8m0fnu:
            raise RuntimeError(f"the nvfuser back end cannot compute with {x.dtype.name}, the type of {x}")
        self.tensors[x] = self.cast(self.translate(x), _HELD_AS.get(x.dtype, x.dtype))

    def translate(self, x: ir.Tensor) -> Handle:
        match x:
            case ir.Input():
                return self.define_input(x, x)
            case _ if is_selection(x) or runs_in_aten(x):
                return self.define_input(x, dense_input(x))
            case ir.Pointwise():
                return self.pointwise(x)
            case ir.Reduce():
                return self.reduce(x)
            case ir.Broadcast():
                return self.broadcast(x)
            case ir.Permute():
                return self.ops.permute(self.tensors[x.source], list(x.dims)) if x.rank else self.tensors[x.source]
            case ir.Reshape():
                return self.reshape(x)
            case ir.Slice() | ir.Pad():
                return self.resize(x)
            case ir.Cat():
                parts = [self.movable(part) for part in x.tensors]
                return self.ops.cat(parts, x.dim) if len(parts) > 1 else self.ops.set(parts[0])
            case ir.Gather():
                pairs = enumerate(zip(x.shape, x.source.shape, strict=True))
                exact = all(ours is theirs for dim, (ours, theirs) in pairs if dim != x.dim)
                # Only the exact form fuses with its neighbours.
                return (self.ops.take_along_axis if exact else self.ops.gather)(*map(self.movable, x.tensors), x.dim)
            case ir.Iota():
                return self.ops.iota(*map(self.scalar, (x.shape[0], ZERO, ONE)), self.types.Int)
            case ir.Full():
                dtype = DataType.Float if x.dtype.is_narrow else _HELD_AS.get(x.dtype, x.dtype)
                return self.ops.full(self.extents(x.shape), self.scalar(x.scalars[0]), self.type(dtype))
            case ir.Random():
                zero, one = (self.scalar(constant(number, DataType.Double)) for number in (0, 1))
                seed, offset = map(self.scalar, x.scalars)
                draw = self.ops.normal if x.normal else self.ops.uniform
                return draw(
                    zero, one, self.extents(x.shape), rng_seed=seed, rng_offset=offset, dtype=self.type(x.dtype)
                )
            case ir.Copy():
                copied = (self.ops.segment_set if x.boundary else self.ops.set)(self.tensors[x.source])
                return self.ops.stride_order(copied, _stride_order(x.order)) if x.order else copied
            case ir.ExternMatmul():
                return getattr(self.ops, x.op)(*(self.tensors[operand] for operand in x.tensors))
        raise RuntimeError(f"nvFuser has no counterpart of {x}")

    def type(self, dtype: DataType) -> Any:
        return getattr(self.types, dtype.name)

    def cast(self, tensor: Handle, dtype: DataType) -> Handle:
        if tensor.dtype() == self.type(dtype):
            return tensor
        if dtype in _FP8 or tensor.dtype() in map(self.type, _FP8):
            # nvFuser converts FP8 only to and from wider floats, yet folds a chain of casts into one that it lacks.
            tensor = self.times_one(self.cast_directly(tensor, DataType.Float), DataType.Float)
        return self.cast_directly(tensor, dtype)

    def cast_directly(self, tensor: Handle, dtype: DataType) -> Handle:
        return tensor if tensor.dtype() == self.type(dtype) else self.ops.cast(tensor, self.type(dtype))

    def times_one(self, tensor: Handle, dtype: DataType) -> Handle:
        """The same values in a tensor that nvFuser's passes do not see through, as they do a `set`."""
        return self.ops.mul(tensor, self.scalar(constant(1, dtype)))

    def movable(self, x: ir.Tensor) -> Handle:
        """The handle of `x` in a type that nvFuser can pad and concatenate. It uses arithmetic for that, so not FP8."""
        return self.cast(self.tensors[x], DataType.Half) if x.dtype is DataType.Float8_e4m3fn else self.tensors[x]

    def scalar(self, x: Scalar) -> Handle:
        """The handle of a scalar. nvFuser's are Bool, Int or Double, and take the width of the tensor they meet."""
        if x not in self.scalars:
            value = scalar_argument(x.value, x.dtype) if x.is_constant else None
            handle = self.definition.define_scalar(value, dtype=self.type(_SCALAR_TYPES[x.dtype.kind]))
            self.scalars[x] = self.ops.cast(handle, self.types.UInt64) if x.dtype is DataType.UInt64 else handle
            if not x.is_constant:
                self.inputs.append(x)
        return self.scalars[x]

    def extents(self, extents: Sequence[Scalar]) -> list[Handle]:
        return [extent.value if extent.is_constant else self.scalar(extent) for extent in extents]

    def define_input(self, x: ir.Tensor, layout: ir.Input) -> Handle:
        shape = [extent.value if extent.is_constant else -1 for extent in x.shape]
        dtype = DataType.from_torch(x.dtype.torch_dtype)
        tensor = self.definition.define_tensor(shape=shape, dtype=self.type(dtype), **describe_layout(layout))
        self.inputs.append(x)
        for dim, extent in enumerate(x.shape):
            if not extent.is_constant and extent not in self.scalars:
                self.scalars[extent] = tensor.size(dim)
        return tensor

    def pointwise(self, x: ir.Pointwise) -> Handle:
        operands = [self.operand(each) for each in x.operands]
        if x.op == "cast":
            result = operands[0]
        elif x.operands[-1].dtype is DataType.Bool and OPS[x.op].promote is not Promotion.LOGICAL and x.op != "where":
            # nvFuser lacks most arithmetic on Bool. On 0 and 1 as integers, a result other than 0 means True.
            result = getattr(self.ops, x.op)(*(self.ops.cast(operand, self.types.Int32) for operand in operands))
        else:
            result = getattr(self.ops, x.op)(*operands)
        if not x.dtype.is_narrow:
            return result
        result = self.cast(result, DataType.Float)
        return self.round_to_e5m2(result) if x.dtype is DataType.Float8_e5m2 else result

    def operand(self, x: ir.Operand) -> Handle:
        if isinstance(x, Scalar):
            return self.scalar(x)
        return self.cast(self.tensors[x], DataType.Float) if x.dtype.is_narrow else self.tensors[x]

    def round_to_e5m2(self, x: Handle) -> Handle:
        limit, infinity = (
            self.definition.define_scalar(each, dtype=self.types.Double) for each in (_E5M2_OVERFLOW, math.inf)
        )
        saturated = self.cast(self.cast(x, DataType.Float8_e5m2), DataType.Float)
        return self.ops.where(self.ops.ge(self.ops.abs(x), limit), self.ops.mul(x, infinity), saturated)

    def reduce(self, x: ir.Reduce) -> Handle:
        op, source = x.op, self.tensors[x.source]
        if x.dtype is DataType.Bool:
            op, source = {"max": "sum", "min": "prod"}.get(op, op), self.cast(source, DataType.Int)
        elif self.first_reduction.setdefault(x.source, op) != op:
            # nvFuser fills the registers past an operand's end with the identity, so one operand can have only one.
            source = self.times_one(source, x.dtype)
        return getattr(self.ops, op)(source, dims=list(x.dims)) if x.dims else self.ops.set(source)

    def broadcast(self, x: ir.Broadcast) -> Handle:
        result = self.insert_dims(self.tensors[x.source], [dim not in x.dims for dim in range(x.rank)])
        before = dict(zip(x.dims, x.source.shape, strict=True))
        grown = [dim for dim in range(x.rank) if before.get(dim, ONE) is ONE and x.shape[dim] is not ONE]
        shape = [x.shape[dim] if dim in grown else -ONE for dim in range(x.rank)]
        return self.ops.expand(result, self.extents(shape)) if grown else result

    def insert_dims(self, tensor: Handle, is_new: list[bool]) -> Handle:
        return self.ops.broadcast(tensor, is_new) if any(is_new) else tensor

    def reshape(self, x: ir.Reshape) -> Handle:
        source = self.tensors[x.source]
        if _without_ones(x.shape) != _without_ones(x.source.shape):
            return self.ops.reshape(source, self.extents(x.shape))
        # A reshape would wait for the sizes before nvFuser could tell that it only moves dims of size 1.
        if ones := [dim for dim, extent in enumerate(x.source.shape) if extent is ONE]:
            source = self.ops.squeeze(source, ones)
        return self.insert_dims(source, [extent is ONE for extent in x.shape])

    def resize(self, x: ir.Slice | ir.Pad) -> Handle:
        source = self.movable(x.source)
        if not x.rank:
            return source
        if isinstance(x, ir.Slice):
            return self.slice(x, source)
        result = self.pad(x, source)
        # A length of 1 between bounds that are not constants is not a broadcast dim until a reshape says so.
        terms = zip(x.shape, x.scalars[-x.rank :], x.source.shape, strict=True)
        hidden = any(new is ONE and not (offset.is_constant and old.is_constant) for new, offset, old in terms)
        return self.ops.reshape(result, self.extents(x.shape)) if hidden else result

    def slice(self, x: ir.Slice, source: Handle) -> Handle:
        ends = [start + extent for start, extent in zip(x.scalars, x.shape, strict=True)]
        # nvFuser sees that a dim is taken whole only if its end is that very tensor's size.
        stops = [
            source.size(dim) if end is x.source.shape[dim] and not end.is_constant else self.extents([end])[0]
            for dim, end in enumerate(ends)
        ]
        return self.ops.slice(source, self.extents(x.scalars), stops, manual_normalization=True)

    def pad(self, x: ir.Pad, source: Handle) -> Handle:
        value, *before = x.scalars
        widths = []
        for dim in reversed(range(x.rank)):
            widths += [before[dim], x.shape[dim] - before[dim] - x.source.shape[dim]]
        return self.ops.pad(source, self.extents(widths), self.scalar(value))
