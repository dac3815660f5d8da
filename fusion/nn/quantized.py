"""A tensor that is stored quantised, and acts like the values that it stands for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusion.backends.torch_internals import wrapper_subclass
from fusion.frontend.inlining import intercepts_ops
from fusion.gemm.settings import BACKEND
from fusion.ir import DataType
from fusion.nn.fusion_groups import FORWARD
from fusion.nn.launching import TensorOrList, launch
from fusion.nn.op_defs import Dequantize, OpDef, Quantize
from fusion.nn.schemes import Encoding
from fusion.nn.signatures import DYNAMIC_ROWS, Argument, Signature
from fusion.nn.tape import Settings
from fusion.nn.views import EncodedTensor, QuantizedView, refuse_write

aten: Any = torch.ops.aten


class QuantizedTensor(EncodedTensor):
    """A tensor that is stored quantised, and reports the shape and dtype of the values that it stands for.

    Torch's ops read those values, and can only replace all of them at once. `torch.save` pickles this class by its path
    and its attributes by name, so none of them may change.
    """

    encoding: Encoding
    fp8_meta: tuple[dict[str, Any], int] | None = None
    """The delayed-scaling state that quantised the tensor, and the tensor's slot in that state."""

    def __new__(
        cls, arrays: Sequence[Tensor], encoding: Encoding, shape: Sequence[int], dtype: torch.dtype
    ) -> QuantizedTensor:
        return wrapper_subclass(cls, shape, dtype, arrays[0].device)

    def __init__(self, arrays: Sequence[Tensor], encoding: Encoding, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.encoding, self._names = encoding, [f"_array{number}" for number in range(len(arrays))]
        for name, array in zip(self._names, arrays, strict=True):
            setattr(self, name, array)

    @property
    def arrays(self) -> list[Tensor]:
        """The values, any block scales and any per-tensor factor: rowwise, and then perhaps columnwise."""
        return [getattr(self, name) for name in self._names]

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        """Replaces the arrays too, which torch's own setter would keep. That still refuses what is no tensor."""
        new: Any = value if isinstance(value, QuantizedTensor) or not torch.is_tensor(value) else self._holding(value)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        QuantizedTensor.__init__(self, new.arrays, new.encoding, new.shape, new.dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        dense: Tensor = _Dequantized.apply(self, dtype or self.dtype)  # type: ignore[no-untyped-call]
        return dense

    def share_memory_(self) -> QuantizedTensor:
        """Shares the arrays. Torch's own method would copy from a storage that has no memory, and crash."""
        for array in self.arrays:
            array.share_memory_()  # type: ignore[no-untyped-call]
        return self

    def is_shared(self) -> bool:
        return all(array.is_shared() for array in self.arrays)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.encoding.scheme.kind}, shape={list(self.shape)}, dtype={self.dtype})"

    def __setitem__(self, index: Any, value: Any) -> None:
        """Allows only an assignment to all items. Torch would make even that through a view, which refuses writes."""
        slices = all(part is ... or isinstance(part, slice) for part in (index if type(index) is tuple else [index]))
        if not slices or torch.empty(self.shape, device="meta")[index].shape != self.shape:
            refuse_write("an assignment to some items")
        super().__setitem__(..., value)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Encoding, torch.dtype]]:
        return self._names, (self.encoding, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        arrays: Mapping[str, Tensor], rest: tuple[Encoding, torch.dtype], shape: Sequence[int], _: object
    ) -> QuantizedTensor:
        return QuantizedTensor(list(arrays.values()), rest[0], shape, rest[1])

    def __coerce_same_metadata_as_tangent__(self, _: object, expected_type: type | None = None) -> Tensor | None:
        """Gives a compiled backward pass, which was traced with a plain gradient, the values of a quantised one."""
        return self.decoded() if expected_type is Tensor else None

    def decoded(self) -> Tensor:
        return _decoded(self, self.dtype)

    def whole(self) -> QuantizedTensor:
        return self._alias(self.shape)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, _: object, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        x, options = arguments[0], options or {}
        if isinstance(x, cls) and (kept := x._still_quantized(op, arguments[1:], options)) is not None:
            return kept
        return super().__torch_dispatch__(op, _, arguments, options)

    def _still_quantized(self, op: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Tensor | None:
        """The result of an op that leaves a tensor quantised, such as `clone`, or None for any other op."""
        if op in (aten.detach.default, aten.alias.default):
            return self._alias(self.shape)
        if op is aten.clone.default:
            return self._with(torch.clone, self.shape)
        if op is aten._to_copy.default and options.get("dtype", self.dtype) == self.dtype and "device" in options:
            return self._with(lambda array: array.to(options["device"], copy=True), self.shape)
        if op in (aten.view.default, aten._unsafe_view.default) and not self.encoding.is_stack:
            shape = self.arrays[0].new_empty(()).expand(self.shape).reshape(arguments[0]).shape
            return self._alias(shape) if math.prod(shape[-1:]) == math.prod(self.shape[-1:]) else None
        if op is aten.copy_.default:
            source = arguments[0].to(self.device).expand(self.shape)
            for array, new in zip(self.arrays, encoded(source, self.encoding).arrays, strict=True):
                array.copy_(new)
            return self
        return None

    def _holding(self, x: Tensor) -> QuantizedTensor:
        """`x` in this tensor's encoding, for an assignment to `data`.

        A module changes its dtype by assigning the same values, which must not be quantised twice. They keep their
        arrays.
        """
        x, old = as_plain(x), self.decoded().to(x.device, x.dtype)
        if old.shape == x.shape and torch.allclose(old, x, rtol=0, atol=0, equal_nan=True):
            return QuantizedTensor([array.to(x.device) for array in self.arrays], self.encoding, x.shape, x.dtype)
        return encoded(x, self.encoding)

    def _alias(self, shape: Sequence[int]) -> QuantizedTensor:
        with torch.inference_mode(self.is_inference()):  # An alias shares the version counter, if there is one.
            return self._with(lambda array: array, shape)

    def _with(self, change: Callable[[Tensor], Tensor], shape: Sequence[int]) -> QuantizedTensor:
        result = QuantizedTensor([*map(change, self.arrays)], self.encoding, shape, self.dtype)
        result.fp8_meta = self.fp8_meta
        return result


def as_plain(x: Tensor) -> Tensor:
    """The values of a quantised tensor or of a view of one, under autograd. Any other tensor is returned as it is."""
    if isinstance(x, QuantizedTensor):
        return x.dequantize()
    return x.clone() if isinstance(x, QuantizedView) else x


def is_symbolic(x: Tensor) -> bool:
    """True if a graph is being traced through `x`. In torch 2.11, `is_compiling` is false under `allow_in_graph`."""
    x = x.source if isinstance(x, QuantizedView) else x
    return intercepts_ops(x.arrays[0] if isinstance(x, QuantizedTensor) else x)


def with_arrays(tensors: Mapping[str, TensorOrList]) -> dict[str, TensorOrList]:
    """Replaces each quantised tensor `x` with its arrays, under the names `x#0`, `x#1` and so on that passes read."""
    found: dict[str, TensorOrList] = {}
    for name, x in tensors.items():
        if isinstance(x, QuantizedTensor):
            found |= {f"{name}#{number}": array for number, array in enumerate(x.arrays)}
        elif isinstance(x, Tensor) or not isinstance(x[0], QuantizedTensor):
            found[name] = x
        else:
            by_group = (each.arrays for each in x if isinstance(each, QuantizedTensor))
            found |= {f"{name}#{number}": arrays for number, arrays in enumerate(zip(*by_group, strict=True))}
    return found


def encoded(x: Tensor, encoding: Encoding) -> QuantizedTensor:
    """Quantises `x` outside autograd. A delayed scheme has no state here, so its scale comes from `x` itself."""
    op_def = Quantize("Quantize", True, False, encoding.scheme, encoding.has_columnwise)
    dense = x.decoded() if isinstance(x, EncodedTensor) else x.detach()
    return QuantizedTensor(_converted(op_def, dense, encoding), encoding, x.shape, x.dtype)


def unstacked(x: QuantizedTensor) -> list[QuantizedTensor]:
    """A stack's matrices, as views of its arrays."""
    by_group = zip(*(array.unbind() if array.dim() > 1 else array[:, None].unbind() for array in x.arrays), strict=True)
    return [QuantizedTensor(each, x.encoding._replace(is_stack=False), x.shape[1:], x.dtype) for each in by_group]


def is_quantized_tensor(tensor: object) -> bool:
    return isinstance(tensor, QuantizedTensor)


def maybe_dequantize(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A plain, contiguous tensor. It is `tensor` itself if that is one already."""
    if isinstance(tensor, QuantizedTensor):
        return tensor.dequantize(dtype)
    return as_plain(tensor).to(dtype or tensor.dtype).contiguous()


def _decoded(x: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    return _converted(Dequantize("dequantize", DataType.from_torch(dtype).name), x, None)[0].view(x.shape)


def _converted(op_def: OpDef, x: Tensor, result_encoding: Encoding | None) -> list[Tensor]:
    """Runs a lone `Quantize` or `Dequantize` on `x`, and returns the arrays of its result."""
    encoding = x.encoding if isinstance(x, QuantizedTensor) else None
    rows = math.prod(x.shape[:-1])
    shape: tuple[int, ...] = DYNAMIC_ROWS, int(math.prod(x.shape[-1:]))
    if any(each and each.is_stack for each in (encoding, result_encoding)):
        shape = tuple(map(int, x.shape))
    elif encoding is None:
        x = x.reshape(rows, shape[1])
    given = Argument("input", shape, DataType.from_torch(x.dtype).name, encoding=encoding)
    signature = Signature((op_def,), Settings(backend=BACKEND.get()), (given,), result_encoding is not None)
    return list(launch(signature, FORWARD, rows, with_arrays({"input": x})).values())


class _Dequantized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: QuantizedTensor, dtype: torch.dtype) -> Tensor:
        return _decoded(x, dtype).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
