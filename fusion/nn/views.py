"""How torch's ops see a quantised tensor: they read its values, and a view of it refuses writes, so none is lost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from fusion.backends.torch_internals import written_arguments
from fusion.nn.internals import refuse_as_data, wrapper_like

_UNDECLARED_VIEWS = "aten::unsafe_split", "aten::_unsafe_view"
"""The ops whose results share their input's memory, though their schemas do not say so."""


class EncodedTensor(Tensor):
    """A tensor without memory of its own, whose values are decoded each time that an op reads them."""

    def decoded(self) -> Tensor:
        """A plain copy of its values, outside autograd."""
        raise NotImplementedError

    def whole(self) -> EncodedTensor:
        """The contiguous tensor that its strides and its offset refer to."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def apply_(self, function: object) -> NoReturn:
        refuse_write("apply_")

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.dim() else self.item(), spec)

    def __dlpack__(self, *_: object, **options: object) -> NoReturn:
        raise BufferError("a quantised tensor has no memory of its own to export; call fusion.nn.maybe_dequantize")

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, _: object, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        options = options or {}
        # `set_` would promise that its target shares the memory of a quantised tensor.
        written = arguments if op.name().startswith("aten::set_.") else written_arguments(op, arguments, options)
        if any(isinstance(each, EncodedTensor) for each in written):
            refuse_write(str(op))
        # In inference mode, ops such as `reshape` arrive whole, and only their parts say whether they make a view.
        if (result := op.decompose(*arguments, **options)) is not NotImplemented:
            return result
        if (op.is_view or op.name().startswith(_UNDECLARED_VIEWS)) and isinstance(x := arguments[0], EncodedTensor):
            whole = x.whole()
            layouts = op(_laid_out_as(x, _blank(whole)), *arguments[1:], **options)
            with torch.inference_mode(x.is_inference()):  # A view shares the version counter, if there is one.
                if isinstance(layouts, Tensor):
                    return QuantizedView(whole, layouts)
                return [QuantizedView(whole, each) for each in layouts]
        dense = map_aggregate((arguments, options), lambda x: x.decoded() if isinstance(x, EncodedTensor) else x)
        return op(*dense[0], **dense[1])


refuse_as_data(EncodedTensor)


class QuantizedView(EncodedTensor):
    """A slice, transpose or other view of a quantised tensor, which shows that tensor's current values."""

    def __new__(cls, source: EncodedTensor, layout: Tensor) -> QuantizedView:
        """`layout` is the same view of a tensor on the meta device."""
        return wrapper_like(cls, layout, source.device)

    def __init__(self, source: EncodedTensor, layout: Tensor) -> None:
        self.source = source

    def decoded(self) -> Tensor:
        return _laid_out_as(self, self.source.decoded())

    def whole(self) -> EncodedTensor:
        return self.source

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        refuse_write("an assignment to a view's data")

    def share_memory_(self) -> QuantizedView:
        self.source.share_memory_()  # type: ignore[no-untyped-call]
        return self

    def is_shared(self) -> bool:
        return bool(self.source.is_shared())  # type: ignore[no-untyped-call]

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedView(shape={list(self.shape)}, of {self.source!r})"

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.decoded()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles the view as a plain tensor of its values, which any program can load."""
        return self.decoded().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, int]]:
        return ["source"], (self.dtype, int(self.storage_offset()))

    @staticmethod
    def __tensor_unflatten__(
        inner: Mapping[str, Any], rest: tuple[torch.dtype, int], shape: Sequence[int], strides: Sequence[int]
    ) -> QuantizedView:
        source, (dtype, offset) = inner["source"], rest
        return QuantizedView(source, _blank(source).view(-1).view(dtype).as_strided(shape, strides, offset))


def refuse_write(writer: str) -> NoReturn:
    raise RuntimeError(f"{writer} would write into a quantised tensor, which can only be replaced whole, as by copy_")


def _blank(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _laid_out_as(view: Tensor, whole: Tensor) -> Tensor:
    """A view of the plain tensor `whole`, with the dtype, shape, strides and offset of `view`."""
    return whole.view(-1).view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())
