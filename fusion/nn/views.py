"""How torch's ops see a quantised tensor: they read its values and write its master copy. Its views refuse writes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, SupportsIndex

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx.node import map_aggregate

from fusion.backends.torch_internals import written_arguments
from fusion.nn.internals import refuse_as_data, tree_flatten, wrapper_like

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

    def writable(self, writer: str) -> Tensor:
        """The plain tensor that an op changes in this tensor's place. `requantize` must follow the change."""
        raise NotImplementedError

    def requantize(self) -> None:
        """Makes the tensor show what has been written into `writable()`."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only copy, as a write into it could not reach the tensor."""
        array = self.decoded().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def apply_(self, function: object) -> NoReturn:
        refuse_write("apply_")

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.dim() else self.item(), spec)

    def __dlpack__(self, *_: object, **options: object) -> NoReturn:
        raise BufferError("a quantised tensor has no memory of its own to export; call fusion.nn.maybe_dequantize")

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, op: Any, _: object, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        options = options or {}
        written = [each for each in _written(op, arguments, options) if isinstance(each, EncodedTensor)]
        # `set_` would promise that its target shares the memory of a quantised tensor.
        if op.name().startswith("aten::set_.") or (written and torch.Tag.inplace_view in op.tags):
            refuse_write(str(op))
        if written:
            return _run_writing(op, written, arguments, options)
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

    def writable(self, writer: str) -> Tensor:
        """Allows only a collective on all the elements. `DistributedDataParallel` flattens a weight to broadcast it."""
        is_flat = self.is_contiguous() and (self.numel(), self.dtype) == (self.source.numel(), self.source.dtype)
        if not (is_flat and writer.startswith("c10d.")):
            refuse_write(writer)
        return self.source.writable(writer).view(self.shape)

    def requantize(self) -> None:
        self.source.requantize()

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
    raise RuntimeError(
        f"{writer} would write into a quantised tensor through a view, or change its layout; "
        "apply an in-place op to the whole tensor, such as copy_, add_ or masked_fill_"
    )


def _written(op: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Iterable[Any]:
    """The arguments that an op writes. A collective's schema does not declare them: they are in its first argument."""
    if op.namespace == "c10d" and op.name().endswith("_"):
        return tree_flatten(arguments[0])[0]
    return written_arguments(op, arguments, options)


def _run_writing(
    op: Any, written: Sequence[EncodedTensor], arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Runs an op on the master copies of the tensors that it writes, and then quantises those again."""
    masters = {id(x): x.writable(str(op)) for x in written}
    # An op would resize an `out` of another shape, so it gets a copy.
    targets = {key: x.clone() for key, x in masters.items()} if _has_out(op) else masters

    def plain(x: Any) -> Any:
        if id(x) in targets:
            return targets[id(x)]
        return x.decoded() if isinstance(x, EncodedTensor) else x

    dense = map_aggregate((arguments, options), plain)
    result = op(*dense[0], **dense[1])
    if op.namespace == "c10d" and (work := dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)):
        work.wait()
    if any(targets[id(x)].shape != x.shape for x in written):
        refuse_write(f"{op}, with an out of another shape,")
    for x in written:
        if targets is not masters:
            masters[id(x)].copy_(targets[id(x)])
        x.requantize()
    owners = {id(targets[id(x)]): x for x in written}
    return tuple(owners.get(id(x), x) for x in result) if isinstance(result, tuple) else owners.get(id(result), result)


def _has_out(op: Any) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def _blank(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _laid_out_as(view: Tensor, whole: Tensor) -> Tensor:
    """A view of the plain tensor `whole`, with the dtype, shape, strides and offset of `view`."""
    return whole.view(-1).view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())
