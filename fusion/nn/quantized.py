"""A tensor that is stored quantised, and acts like the values that it stands for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusion.backends.torch_internals import wrapper_subclass
from fusion.frontend.inlining import intercepts_ops
from fusion.gemm.settings import BACKEND
from fusion.ir import DataType
from fusion.nn.fusion_groups import FORWARD
from fusion.nn.internals import allow_in_foreach
from fusion.nn.launching import TensorOrList, launch
from fusion.nn.op_defs import Dequantize, OpDef, Quantize
from fusion.nn.schemes import Encoding
from fusion.nn.signatures import DYNAMIC_ROWS, Argument, Signature
from fusion.nn.tape import Settings
from fusion.nn.views import EncodedTensor, QuantizedView, refuse_write
from fusion.runtime.stacking import packed_view

aten: Any = torch.ops.aten
_FILLS = aten.fill_, aten.zero_, aten.normal_
"""The in-place ops that initialise a tensor. They do not read it, so they need no master copy.

`uniform_` does need one. An inverse CDF may follow, as in `trunc_normal_`, and would turn a rounded 1 into infinity.
"""


@dataclass
class _Unrounded:
    """The values that a quantised tensor has in its own dtype, if any. All its aliases share this object."""

    master: Tensor | None = None
    """The result of in-place arithmetic. An update that is too small to change the quantised values adds up here."""
    initial: Tensor | None = None
    has_kept_initial: bool = False
    """True if the weight was made with `preserve_high_precision_init_val`, even if `initial` has been cleared."""


class QuantizedTensor(EncodedTensor):
    """A tensor that is stored quantised, and reports the shape and dtype of the values that it stands for.

    Torch's ops read those values. In-place arithmetic works on a master copy, which its first use makes. `torch.save`
    pickles this class by its path and its attributes by name, so none of them may change.
    """

    encoding: Encoding
    fp8_meta: tuple[dict[str, Any], int] | None = None
    """The delayed-scaling state that quantised the tensor, and the tensor's slot in that state."""
    _member_of: tuple[QuantizedTensor, int] | None = None
    """For one of the `quantized_tensors` of a stack, that stack and the index in it."""

    def __new__(
        cls, arrays: Sequence[Tensor], encoding: Encoding, shape: Sequence[int], dtype: torch.dtype
    ) -> QuantizedTensor:
        return wrapper_subclass(cls, shape, dtype, arrays[0].device)

    def __init__(self, arrays: Sequence[Tensor], encoding: Encoding, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.encoding, self._names = encoding, [f"_array{number}" for number in range(len(arrays))]
        for name, array in zip(self._names, arrays, strict=True):
            setattr(self, name, array)
        self._unrounded = _Unrounded()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update({"_unrounded": _Unrounded(), **state})  # An earlier release had no master copies.

    @property
    def arrays(self) -> list[Tensor]:
        """The values, any block scales and any per-tensor factor: rowwise, and then perhaps columnwise."""
        return [getattr(self, name) for name in self._names]

    @property
    def master(self) -> Tensor | None:
        """The values before rounding, if in-place arithmetic has made a master copy."""
        if self._member_of is not None:
            stack, index = self._member_of
            master = None if stack.master is None else stack.master[index]
        else:
            master = self._unrounded.master
        return master if master is None or master.shape == self.shape else master.view(self.shape)

    def keep_master(self) -> Tensor:
        """The master copy. If there is none yet, it is made from the quantised values."""
        if self.master is None:
            owner = self if self._member_of is None else self._member_of[0]
            with torch.inference_mode(self.is_inference()):
                owner._unrounded.master = owner.decoded()
        assert self.master is not None
        return self.master

    def free_master(self) -> None:
        """Frees any master copy, and with it the updates that have not yet changed the quantised values."""
        self._unrounded.master = None

    def keep_initial(self, values: Tensor) -> None:
        self._unrounded.initial, self._unrounded.has_kept_initial = values.cpu(), True

    @property
    def get_high_precision_init_val(self) -> Callable[[], Tensor | None]:
        """This method exists only on a weight that has kept its initial values, as callers test for it by name."""
        if not self._unrounded.has_kept_initial:
            raise AttributeError("this tensor was not made with preserve_high_precision_init_val")
        return lambda: self._unrounded.initial

    def clear_high_precision_init_val(self) -> None:
        self._unrounded.initial = None

    @property
    def quantized_tensors(self) -> list[QuantizedTensor]:
        """The matrices of a grouped weight, outside autograd. A write into one changes the weight."""
        if not self.encoding.is_stack:
            raise AttributeError("only the single weight of a GroupedLinear consists of several quantised tensors")
        stack: Any = self.detach()
        with torch.inference_mode(self.is_inference()):
            members = unstacked(self)
        for index, member in enumerate(members):
            member._member_of = stack, index
        return members

    def split_into_quantized_tensors(self) -> list[QuantizedTensor]:
        return self.quantized_tensors

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        """Replaces the arrays too, which torch's own setter would keep. That still refuses what is no tensor."""
        new: Any = value if isinstance(value, QuantizedTensor) or not torch.is_tensor(value) else self._holding(value)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        shared = new._unrounded, new._member_of
        QuantizedTensor.__init__(self, new.arrays, new.encoding, new.shape, new.dtype)
        self._unrounded, self._member_of = shared

    def quantize_(self, tensor: Tensor) -> QuantizedTensor:
        """Replaces the values, outside autograd."""
        self.detach().copy_(tensor.detach())
        return self

    def writable(self, writer: str) -> Tensor:
        if self.master is None and is_symbolic(self):  # Dynamo breaks the graph at this kind of error.
            raise NotImplementedError(f"{writer} gives a quantised tensor a master copy, which a graph cannot do")
        return self.keep_master()

    def requantize(self) -> None:
        self.set_arrays(encoded(self.keep_master(), self.encoding).arrays)

    def set_arrays(self, arrays: Sequence[Tensor]) -> None:
        """Overwrites the arrays, so that a backward pass which has saved them, or the stack that has them, raises."""
        for array, new in zip(self.arrays, arrays, strict=True):
            array.copy_(new)
        if not is_symbolic(self):
            stack = [] if self._member_of is None else [self._member_of[0]]
            torch.autograd.graph.increment_version([*self.arrays, *stack])

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        dense: Tensor = _Dequantized.apply(self, dtype or self.dtype)  # type: ignore[no-untyped-call]
        return dense

    def share_memory_(self) -> QuantizedTensor:
        """Shares the arrays. Torch's own method would copy from a storage that has no memory, and crash.

        A trainable tensor first gets its master copy, as each process would otherwise update a copy of its own.
        """
        if self.requires_grad and self.is_cpu:
            self.keep_master()
        for array in (getattr(self, name) for name in self.__tensor_flatten__()[0]):
            array.share_memory_()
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

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Encoding, torch.dtype, bool]]:
        has_master = self.master is not None
        return [*self._names, "master"] if has_master else [*self._names], (self.encoding, self.dtype, has_master)

    @staticmethod
    def __tensor_unflatten__(
        inner: Mapping[str, Tensor], rest: tuple[Encoding, torch.dtype, bool], shape: Sequence[int], _: object
    ) -> QuantizedTensor:
        result = QuantizedTensor([x for name, x in inner.items() if name != "master"], rest[0], shape, rest[1])
        result._unrounded.master = inner.get("master")
        return result

    def __coerce_same_metadata_as_tangent__(self, _: object, expected_type: type | None = None) -> Tensor | None:
        """Gives a compiled backward pass, which was traced with a plain gradient, the values of a quantised one."""
        return self.decoded() if expected_type is Tensor else None

    def decoded(self) -> Tensor:
        return _decoded(self, self.dtype)

    def whole(self) -> QuantizedTensor:
        return self._alias(self.shape)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, op: Any, _: object, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        x, options = arguments[0], options or {}
        if isinstance(x, cls) and (kept := x._still_quantized(op, arguments[1:], options)) is not None:
            return kept
        if op is aten._foreach_copy_.default:
            for target, source in zip(*arguments[:2], strict=True):
                target.copy_(source)
            return None
        return super().__torch_dispatch__(op, _, arguments, options)

    def _still_quantized(self, op: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Tensor | None:
        """The result of an op that leaves a tensor quantised, such as `clone`, or None for any other op."""
        if op in (aten.detach.default, aten.alias.default):
            return self._alias(self.shape)
        if op is aten.clone.default:
            return self._copied(torch.clone)
        if op is aten._to_copy.default and options.get("dtype", self.dtype) == self.dtype and "device" in options:
            return self._copied(lambda array: array.to(options["device"], copy=True))
        if op in (aten.view.default, aten._unsafe_view.default) and not self.encoding.is_stack:
            shape = self.arrays[0].new_empty(()).expand(self.shape).reshape(arguments[0]).shape
            return self._alias(shape) if math.prod(shape[-1:]) == math.prod(self.shape[-1:]) else None
        if op is aten.copy_.default:
            return self._replace_values(arguments[0])
        if op.overloadpacket in _FILLS:
            blank = self.arrays[0].new_empty(self.shape, dtype=self.dtype)
            return self._replace_values(op(blank, *arguments, **options))
        return None

    def _replace_values(self, source: Tensor) -> QuantizedTensor:
        """Does `copy_`. A master copy that exists keeps its memory, because a CUDA graph may update it."""
        if isinstance(source, QuantizedTensor) and (source.encoding, source.shape) == (self.encoding, self.shape):
            if self.master is not None:
                self.master.copy_(unrounded(source))
            self.set_arrays(source.arrays)
            return self
        values = source.decoded() if isinstance(source, EncodedTensor) else source
        values = values.to(self.device, self.dtype).expand(self.shape)
        if self.master is not None:
            self.master.copy_(values)
        self.set_arrays(encoded(values, self.encoding).arrays)
        return self

    def _holding(self, x: Tensor) -> QuantizedTensor:
        """`x` in this tensor's encoding, for an assignment to `data`.

        A module changes its dtype by assigning the same values, which must not be quantised twice. They keep their
        arrays, and their master copy.
        """
        x, old = as_plain(x), self.decoded().to(x.device, x.dtype)
        if old.shape != x.shape or not torch.allclose(old, x, rtol=0, atol=0, equal_nan=True):
            return encoded(x, self.encoding)
        result = QuantizedTensor([array.to(x.device) for array in self.arrays], self.encoding, x.shape, x.dtype)
        is_converted = self.master is not None and x.dtype != self.dtype
        result._unrounded = replace(self._unrounded, master=unrounded(self).to(x) if is_converted else None)
        return result

    def _alias(self, shape: Sequence[int]) -> QuantizedTensor:
        with torch.inference_mode(self.is_inference()):  # An alias shares the version counter, if there is one.
            result = QuantizedTensor(self.arrays, self.encoding, shape, self.dtype)
        result.fp8_meta, result._unrounded, result._member_of = self.fp8_meta, self._unrounded, self._member_of
        return result

    def _copied(self, copy: Callable[[Tensor], Tensor]) -> QuantizedTensor:
        result = QuantizedTensor([*map(copy, self.arrays)], self.encoding, self.shape, self.dtype)
        result.fp8_meta = self.fp8_meta
        result._unrounded = replace(self._unrounded, master=None if self.master is None else copy(self.master))
        return result


allow_in_foreach(QuantizedTensor)


def unrounded(x: Tensor) -> Tensor:
    """The most exact values that `x` has, outside autograd. For a quantised tensor they are a plain copy."""
    if not isinstance(x, QuantizedTensor):
        return x.detach()
    return x.decoded() if x.master is None else x.master.clone()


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


def pack(weights: Sequence[Tensor]) -> None:
    """If the weights are quantised alike, moves their arrays side by side, so that a grouped GEMM needs no copy."""
    members = [each for each in weights if isinstance(each, QuantizedTensor) and not each.is_meta]
    if len(members) < max(len(weights), 2) or len({(x.encoding, x.shape, x.device) for x in members}) > 1:
        return
    for name in members[0]._names:
        if packed_view(arrays := [getattr(each, name) for each in members]) is None:
            for each, array in zip(members, torch.stack(arrays), strict=True):
                setattr(each, name, array)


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
