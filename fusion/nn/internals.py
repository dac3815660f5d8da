"""All that `fusion.nn` takes from torch's private modules for checkpoints, traced graphs and tensor subclasses."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as with_side_effects
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.optim.optimizer import _foreach_supported_types
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import CheckpointFunction, CheckpointPolicy

__all__ = [
    "Checkpoint",
    "allow_in_foreach",
    "around_coalesced_broadcast",
    "as_function_result",
    "may_change_before_backward",
    "never_recompute",
    "open_checkpoints",
    "refuse_as_data",
    "replace_contents",
    "tree_flatten",
    "tree_unflatten",
    "unseen_by_modes",
    "with_side_effects",
    "wrapper_like",
]

Subclass = TypeVar("Subclass", bound=Tensor)

_autograd: Any = torch._C._autograd
_ATEN = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


class Checkpoint(NamedTuple):
    """A call of `torch.utils.checkpoint.checkpoint` whose first pass is running."""

    owner: Any
    is_reentrant: bool

    @property
    def recompute(self) -> Callable[..., Any]:
        """What the backward pass calls to run the function again."""
        function: Callable[..., Any] = self.owner.run_function if self.is_reentrant else self.owner.recompute_fn
        return function

    def replace_recompute(self, function: Callable[..., Any]) -> None:
        setattr(self.owner, "run_function" if self.is_reentrant else "recompute_fn", function)

    @property
    def hides_gradients(self) -> bool:
        """True if the program has gradients on, and only this checkpoint's first pass runs without them."""
        return self.is_reentrant and bool(self.owner.next_functions)


def open_checkpoints() -> list[Checkpoint]:
    """The checkpoints around the caller: the non-reentrant ones from the innermost out, and then the reentrant ones."""
    return [*_non_reentrant(), *_reentrant()]


def _non_reentrant() -> Iterator[Checkpoint]:
    """Finds non-reentrant checkpoints on the stack of saved-tensor hooks, of which torch shows only the top."""
    stack = []
    while (hooks := _autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    for pack, _ in stack:
        maker = getattr(pack, "__qualname__", "").partition(".")[0]
        if maker == "_recomputation_hook":  # What lies below belongs to the caller of the backward pass.
            return
        if maker == "_checkpoint_hook":
            yield Checkpoint(pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents, False)


def _reentrant() -> Iterator[Checkpoint]:
    """Finds reentrant checkpoints on the call stack, the only place that shows them.

    The stack is searched only if forward-mode AD is off, as it is inside any autograd function.
    """
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is CheckpointFunction.forward.__code__:
            yield Checkpoint(frame.f_locals["ctx"], True)
        frame = frame.f_back


@contextlib.contextmanager
def unseen_by_modes() -> Iterator[None]:
    """Hides ops that run in only one pass from a selective checkpoint, which pairs the passes' ops by their order."""
    with _disable_current_modes():
        yield


def refuse_as_data(kind: type[Tensor]) -> None:
    """Makes `x.data = y` raise if only `y` is of this subclass, which has no memory. Reading `x` would crash.

    Torch asks no method of `y`, but it asks this op. The kernel runs only if a subclass or a mode is involved.
    """
    op: Any = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(x: Tensor, y: Tensor) -> bool:
        return (isinstance(x, kind) or not isinstance(y, kind)) and op.decompose(x, y)

    _ATEN.impl(op, is_compatible, "PythonTLSSnapshot")  # type: ignore[no-untyped-call]


def replace_contents(x: Tensor, new: Tensor) -> None:
    """Gives `x` the memory and class of `new`, which is spent. `swap_tensors` refuses one that Dynamo has seen."""
    torch._C._swap_tensor_impl(x, new)
    x.__class__ = type(new)
    vars(x).update(vars(new))


def allow_in_foreach(kind: type[Tensor]) -> None:
    """Keeps the optimisers' default of multi-tensor kernels, which one parameter of an unknown type would turn off."""
    _foreach_supported_types.append(kind)


def around_coalesced_broadcast(wrapper: Callable[[Callable[[list[Tensor]], None], Sequence[Tensor]], None]) -> None:
    """Makes the broadcast of a module's tensors call `wrapper`, with a function that does it and with the tensors.

    Torch does that broadcast in C++, where a subclass sees only ordinary reads and writes.
    """
    distributed: Any = torch.distributed
    if not distributed.is_available():
        return
    original = distributed._broadcast_coalesced

    @functools.wraps(original)
    def broadcast(process_group: object, tensors: Sequence[Tensor], buffer_size: int, src: int = 0) -> None:
        wrapper(lambda plain: original(process_group, plain, buffer_size, src), tensors)

    distributed._broadcast_coalesced = broadcast


def wrapper_like(kind: type[Subclass], layout: Tensor, device: torch.device) -> Subclass:
    """A tensor without memory of its own, with the shape, strides, offset and dtype of `layout`."""
    return Tensor._make_wrapper_subclass(
        kind, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
    )


def as_function_result(x: Tensor) -> Tensor:
    """Clones the result of an autograd function while tracing.

    Under the Dynamo of torch 2.11, an autograd function that returns what it wrote in place gets a zero gradient.
    """
    return x.clone() if torch.compiler.is_compiling() else x


def never_recompute(x: Tensor) -> None:
    """Makes a traced backward pass that needs `x` save it, even inside a checkpoint or under a memory budget."""
    if (node := _node_of(x)) is not None:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def may_change_before_backward(x: Tensor) -> None:
    """Makes a traced backward pass hold the input `x` itself, with no check of its version."""
    if (node := _node_of(x)) is not None:
        node.meta["saved_tensor_with_no_vc_check"] = True


def _node_of(x: Tensor) -> fx.Node | None:
    """The node that stands for `x` in the graph that AOTAutograd is recording, if it is recording one."""
    if (mode := get_proxy_mode()) is None:
        return None
    inner = torch._from_functional_tensor(x.elem) if isinstance(x, FunctionalTensor) else x
    slot = get_proxy_slot(inner, mode.tracer, None)
    return None if slot is None else slot.proxy.node
