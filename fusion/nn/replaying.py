"""One call of a module as two CUDA graphs, with the host's work that each replay needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusion.backends.torch_internals import after_backward
from fusion.nn.context import autocast
from fusion.nn.internals import open_checkpoints, tree_flatten, tree_unflatten
from fusion.nn.modules.fuser import schedule_update
from fusion.nn.modules.weights import LinearBase
from fusion.nn.quantized import QuantizedTensor, as_plain
from fusion.nn.scaling import PENDING_GRADIENTS, Slots, Update, updates_withheld

Result = TypeVar("Result")


class Capturer:
    """Captures graphs on one side stream and in one memory pool."""

    def __init__(self, pool: Any, tensors: Sequence[Tensor]) -> None:
        if others := [x.device for x in tensors if not x.is_cuda]:
            raise ValueError(f"a CUDA graph reads only tensors on a GPU, but a sample or parameter is on {others[0]}")
        self._pool = torch.cuda.graph_pool_handle() if pool is None else pool
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize()

    def capture(self, function: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """A function that replays the kernels of `function`, and the result whose tensors they write."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=self._pool, stream=self._stream):
            result = function()
        return graph.replay, result


class Timeline:
    """The graphs of one pool in the order of their capture, and the calls whose activations are intact.

    A call's activations are reserved only from its forward graph to its backward graph. Any graph that was captured
    outside that span may use the same memory.
    """

    def __init__(self) -> None:
        self.intact: dict[GraphedCall, object] = {}
        """A token for the latest forward pass of each call that awaits its backward pass."""
        self._replays: list[Callable[[], None]] = []

    def append(self, replay: Callable[[], None]) -> int:
        self._replays.append(replay)
        return len(self._replays) - 1

    def replay(self, position: int) -> None:
        self.intact = {call: token for call, token in self.intact.items() if call.survives(position)}
        self._replays[position]()


class GraphedCall:
    """A module's forward and backward pass for arguments like one sample. It is called as the module's `forward` is."""

    def __init__(
        self,
        module: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        context: autocast,
        timeline: Timeline,
        *,
        allows_unused: bool,
        retains_graph: bool,
        takes_cache_hint: bool,
    ) -> None:
        """With `takes_cache_hint`, a call may pass `is_first_microbatch`. Every replay still quantises the weights."""
        self.module, self._eager, self._modes = module, module.forward, _modes_of(module)
        self._drops_cache_hint = takes_cache_hint and "is_first_microbatch" not in kwargs
        self._context, self._timeline = context, timeline
        self._allows_unused, self._retains_graph = allows_unused, retains_graph
        leaves, self._structure = _flattened(args, kwargs)
        self._leaves = [_leaf_like(x) if isinstance(x, Tensor) else x for x in leaves]
        self.inputs = [x for x in self._leaves if isinstance(x, Tensor)]
        self._backward_position: int | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a graphed {type(self.module).__name__} cannot be copied or pickled; use its state dict")

    def warm_up(self) -> None:
        versions = [x._version for x in self.inputs]
        outputs = _differentiable(self._run_forward()[0])
        self._written = [place for place, x in enumerate(self.inputs) if x._version != versions[place]]
        if outputs:
            self._run_backward(outputs, [torch.zeros_like(x) for x in outputs])

    def capture_forward(self, capturer: Capturer) -> None:
        self._memory = _memory_of(self.module)
        with updates_withheld() as self._forward_updates:
            replay, (self._outputs, self._output_structure) = capturer.capture(self._run_forward)
        self._forward_position = self._timeline.append(replay)
        self._has_gradient = [x.requires_grad for x in self._outputs if isinstance(x, Tensor)]

    def capture_backward(self, capturer: Capturer) -> None:
        if not (outputs := _differentiable(self._outputs)):
            return
        self._output_gradients = [torch.zeros_like(x) for x in outputs]
        with updates_withheld() as self._backward_updates:
            replay, self._gradients = capturer.capture(lambda: self._run_backward(outputs, self._output_gradients))
        self._backward_position = self._timeline.append(replay)
        self._marked = [op for op in self.module.modules() if isinstance(op, LinearBase) and op.wants_dummy_wgrad()]
        if not self._retains_graph:
            self._outputs = [x.detach() if isinstance(x, Tensor) else x for x in self._outputs]

    def survives(self, position: int) -> bool:
        """True if the graph at this position of the timeline leaves this call's activations as they are."""
        if self._backward_position is None or position <= self._forward_position:
            return False
        return self._retains_graph or position < self._backward_position

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._drops_cache_hint:
            kwargs.pop("is_first_microbatch", None)
        with self._context:
            if _modes_of(self.module) != self._modes:
                return self._eager(*args, **kwargs)
            given = self._checked(args, kwargs)
            sources = *map(as_plain, given), *self.module.parameters()
            results = iter(_Replay.apply(self, *sources))  # type: ignore[no-untyped-call]
            for place in self._written:
                given[place].detach().copy_(self.inputs[place].detach())
            for state, update in self._forward_updates.items():
                schedule_update(update, [state])
        outputs = [next(results) if isinstance(x, Tensor) else x for x in self._outputs]
        return tree_unflatten(outputs, self._output_structure)

    def replay_forward(self, ctx: Any, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for static, x in zip(self.inputs, given):
            static.data.copy_(x)
        self._timeline.replay(self._forward_position)
        ctx.call = self
        ctx.token = self._timeline.intact[self] = object()
        results = [x.detach().clone() for x in self._outputs if isinstance(x, Tensor)]
        ctx.mark_non_differentiable(*(x for x, has_gradient in zip(results, self._has_gradient) if not has_gradient))
        return tuple(results)

    def replay_backward(self, token: object, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        if self._timeline.intact.get(self) is not token or self._backward_position is None:
            raise RuntimeError(
                f"the activations of this call of the graphed {type(self.module).__name__} have been overwritten; "
                "run the passes in the order of their capture, and give _order to have several micro-batches in flight"
            )
        given = (x for x, has_gradient in zip(gradients, self._has_gradient) if has_gradient)
        for static, x in zip(self._output_gradients, given, strict=True):
            static.copy_(x)
        self._timeline.replay(self._backward_position)
        for op in self._marked:
            op.mark_wgrad_added()
        _update_after_backward(self._backward_updates)
        # Autograd would make a static tensor a parameter's `grad`, which the next replay would overwrite.
        found = iter(_copies(self._gradients))
        return [next(found) if x.requires_grad else None for x in self._sources()]

    def _sources(self) -> list[Tensor]:
        return [*self.inputs, *self.module.parameters()]

    def _run_forward(self) -> tuple[list[Any], Any]:
        args, kwargs = tree_unflatten(self._leaves, self._structure)
        with self._context:
            return tree_flatten(self._eager(*args, **kwargs))

    def _run_backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Sequence[Tensor | None]:
        sources = _differentiable(self._sources())
        found = torch.autograd.grad(outputs, sources, gradients, self._retains_graph, allow_unused=True)
        unused = (x for x, gradient in zip(sources, found) if gradient is None and not hasattr(x, "main_grad"))
        if not self._allows_unused and next(unused, None) is not None:
            raise RuntimeError("an input or a parameter gets no gradient; if that is intended, set allow_unused_input")
        return found

    def _checked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """The tensors among the arguments. Raises if a replay would not compute what the module does."""
        name = f"the graphed {type(self.module).__name__}"
        leaves, structure = _flattened(args, kwargs)
        if structure != self._structure or not all(map(_fits, leaves, self._leaves)):
            raise ValueError(
                f"{name} needs arguments like its sample: tensors of the same shape, dtype and device, "
                "which need a gradient only if the sample did, and equal values otherwise"
            )
        if _memory_of(self.module) != self._memory:
            raise RuntimeError(f"{name} has a parameter, buffer or main_grad that has been moved, replaced or frozen")
        if open_checkpoints():
            raise RuntimeError(f"{name} keeps its activations, so a checkpoint must be inside it and not around it")
        return [x for x in leaves if isinstance(x, Tensor)]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: GraphedCall, *given: Tensor) -> tuple[Tensor, ...]:
        return call.replay_forward(ctx, given)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.replay_backward(ctx.token, gradients)


def _flattened(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
    return tree_flatten((tuple(args), dict(sorted(kwargs.items()))))


def _leaf_like(x: Tensor) -> Tensor:
    return as_plain(x.detach()).clone().requires_grad_(x.requires_grad)


def _fits(x: Any, sample: Any) -> bool:
    if not (isinstance(x, Tensor) and isinstance(sample, Tensor)):
        return type(x) is type(sample) and x == sample
    is_alike = (x.shape, x.dtype, x.device) == (sample.shape, sample.dtype, sample.device)
    return is_alike and (sample.requires_grad or not (x.requires_grad and torch.is_grad_enabled()))


def _differentiable(leaves: Sequence[Any]) -> list[Tensor]:
    return [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]


def _modes_of(module: torch.nn.Module) -> list[bool]:
    return [each.training for each in module.modules()]


def _memory_of(module: torch.nn.Module) -> list[tuple[object, ...]]:
    """What a captured graph has fixed about each of the module's parameters and buffers."""
    return [
        (
            (x.arrays[0] if isinstance(x, QuantizedTensor) else x).data_ptr(),
            x.requires_grad,
            main_grad.data_ptr() if isinstance(main_grad := getattr(x, "main_grad", None), Tensor) else None,
            getattr(x, "overwrite_main_grad", False),
        )
        for x in (*module.parameters(), *module.buffers())
    ]


def _copies(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Copies all the tensors in a few kernels."""
    copies = [None if x is None else torch.empty_like(x) for x in tensors]
    if sources := [x for x in tensors if x is not None]:
        torch._foreach_copy_([x for x in copies if x is not None], sources)
    return copies


def _update_after_backward(updates: Mapping[Slots, Update]) -> None:
    for state, update in updates.items():
        state.is_used = True
        PENDING_GRADIENTS.add([state], update)
    if updates:
        after_backward(PENDING_GRADIENTS.flush)
