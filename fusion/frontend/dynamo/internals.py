"""All that this front end takes from torch's private modules. A back end has no public way to any of it."""

import dataclasses
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.descriptors import GradAOTOutput, TangentAOTInput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._higher_order_ops import auto_functionalize
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._higher_order_ops.out_dtype import out_dtype
from torch._library.utils import get_layout_constraint_tag as layout_tag
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import make_contiguous_strides_for, suggest_memory_format
from torch._subclasses.fake_impls import op_implementations_dict as fake_implementations
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.grad_mode import _unsafe_preserve_version_counter as preserve_version
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "FakeTensorMode",
    "FunctionalTensor",
    "GradAOTOutput",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "PythonPrinter",
    "TangentAOTInput",
    "TorchDispatchMode",
    "TracingContext",
    "allow_retained_graphs",
    "aot_autograd",
    "aot_config",
    "autograd_function_of",
    "core_aten_decompositions",
    "cuda_graph_trees",
    "data_aliases",
    "fake_implementations",
    "first_uncapturable",
    "flex_attention",
    "flex_attention_backward",
    "get_decompositions",
    "gradient_shape",
    "guard_storage_offset",
    "has_dispatch_mode",
    "has_saved_tensor_hooks",
    "in_a_new_thread",
    "innermost_fn",
    "is_deterministic",
    "is_expected_to_vary",
    "is_leaf_without_hooks",
    "is_only_owner",
    "is_plain_example",
    "isolated",
    "jagged_like",
    "layout_tag",
    "make_contiguous_strides_for",
    "materialize_for_compiled_autograd",
    "min_cut_rematerialization_partition",
    "out_dtype",
    "outside_tracing",
    "placeholder_info",
    "preserve_version",
    "replay_no_earlier_views",
    "run_functionalized",
    "set_grad_enabled",
    "starts_transform",
    "suggest_memory_format",
    "traced_function",
    "tracing_as_eager",
    "tree_leaves",
    "tree_map_only",
    "unset_fake_temporarily",
    "without_recompile_limit",
]

T = TypeVar("T")
set_grad_enabled = torch._C._set_grad_enabled
is_deterministic = torch._C._get_deterministic_algorithms


@contextmanager
def tracing_as_eager(*, dense_gradients: bool) -> Iterator[None]:
    """Turns off the partitioner's merging of repeats, and expects `backward` to be called outside of autocast.

    The backward graph is compiled at once, so that its kernels are ready by the time they are needed. Arguments that
    overlap are not merged into one: `overlap.py` says why. A result's gradient is given that result's strides, unless
    `dense_gradients`.
    """
    autocast = aot_config.backward_pass_autocast
    autocast = "off" if autocast == "same_as_forward" else autocast
    with (
        aot_config.patch(cse=False, backward_pass_autocast=autocast, force_non_lazy_backward_lowering=True),
        aot_config.patch({"guess_tangent_strides_as_outputs": False} if dense_gradients else {}),
        mock.patch.object(runtime_wrappers, "compute_overlapping_inputs", return_value=set()),
    ):
        yield


def guard_storage_offset(argument: fx.Node) -> None:
    """Has Dynamo compile again when the offset of one of its graph's arguments changes, unless that is symbolic."""
    source = getattr(argument, "_dynamo_source", None)
    if source is not None and isinstance(argument.meta["example_value"].storage_offset(), int):
        install_guard(TensorPropertySource(source, TensorProperty.STORAGE_OFFSET).make_guard(GuardBuilder.EQUALS_MATCH))


def run_functionalized(wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """Runs torch's wrapper of an op that writes in place, past the dispatcher, which refuses it under a mode."""
    return getattr(auto_functionalize, f"{wrapper.__name__}_dense")(*arguments, **options)


@contextmanager
def outside_tracing() -> Iterator[None]:
    """In the middle of a trace, ops on real tensors run as in eager."""
    with _disable_current_modes(), no_python_dispatcher():
        yield


def in_a_new_thread(function: Callable[[], T]) -> T:
    """Calls a function clear of the modes of this thread, such as tracing, autocast and inference mode."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def is_plain_example(x: object) -> bool:
    """Whether Dynamo's example is of a strided tensor that is no subclass, and no wrapper of `vmap` or its like."""
    is_strided = type(x) is FakeTensor and x.layout is torch.strided
    return is_strided and not torch._C._functorch.is_functorch_wrapped_tensor(x)  # type: ignore[arg-type]


def starts_transform(target: object) -> bool:
    """Whether a call in Dynamo's graph enters `vmap`, `grad` or `jvp`, or a level of forward-mode gradients."""
    return str(getattr(target, "__name__", "")).endswith(("_increment_nesting", "_enter_dual_level"))


def data_aliases(graph: fx.Graph) -> list[fx.Node]:
    """The nodes of Dynamo's graph that take a tensor's `.data`, which has a version counter of its own."""
    target = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
    return list(graph.find_nodes(op="call_function", target=target))


def is_expected_to_vary(number: Any) -> bool:
    """Whether a number is symbolic because it is marked so or has changed, and not merely under `dynamic=True`."""
    if not isinstance(number, torch.SymInt | torch.SymFloat) or not (symbols := free_symbols(number)):
        return False
    if dynamo_config.assume_static_by_default:
        return True
    tensors = (each for each in number.node.shape_env.tracked_fakes if isinstance(each.fake, torch.Tensor))
    sizes = (pair for x in tensors for pair in zip(x.fake.shape, x.symbolic_context.constraint_sizes or ()))
    return any(mark is not None and not symbols.isdisjoint(free_symbols(size)) for size, mark in sizes)


def jagged_like(values: torch.Tensor, like: Any) -> Any:
    """A jagged tensor of these values, with the offsets of another, and what that knows of its sequences' lengths."""
    lengths = {"min_seqlen": like._maybe_min_seqlen, "max_seqlen": like._maybe_max_seqlen}
    return nested_view_from_values_offsets(values, like.offsets(), **lengths)  # type: ignore[no-untyped-call]


def is_only_owner(x: torch.Tensor) -> bool:
    """Whether torch has allocated the tensor's memory, and nothing else refers to it: no tensor, and no storage."""
    return _holders(x) == _holders_of_a_new_tensor()


def _holders(x: torch.Tensor) -> tuple[bool, int, int]:
    """Whether the tensor's storage is torch's own, and its references in C++ and in Python."""
    storage = x.untyped_storage()
    return storage.resizable(), torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _holders_of_a_new_tensor() -> tuple[bool, int, int]:
    with outside_tracing():
        return _holders(torch.empty(1, device="cpu"))


def allow_retained_graphs() -> None:
    """Lets a backward pass run twice. AOTAutograd would refuse, but ours overwrites only copies in that case."""
    if (metadata := TracingContext.get().fw_metadata) is not None:
        metadata.bw_donated_idxs = []


def autograd_function_of(backward: object) -> Any:
    """The autograd function that AOTAutograd has made around this function of a backward graph, if there is one."""
    functions = reversed(torch.autograd.Function.__subclasses__())
    return next((x for x in functions if getattr(vars(x).get("compiled_bw"), "run", None) is backward), None)


def materialize_for_compiled_autograd(function: Any) -> None:
    """Gives zeros for absent gradients under compiled autograd, which copies the general backward graph into its own.

    It asks each node for its key before it reads whether that node wants zeros.
    """
    key = function._compiled_autograd_key

    def materializing_key(ctx: Any) -> Any:
        ctx.set_materialize_grads(True)
        return key(ctx)

    function._compiled_autograd_key = staticmethod(materializing_key)


def is_leaf_without_hooks(node: Any) -> bool:
    """Whether a node of autograd's graph accumulates the gradient of a leaf that has no hook on that gradient."""
    return isinstance(node, torch._C._functions.AccumulateGrad) and not node.variable._backward_hooks  # type: ignore[attr-defined]


def gradient_shape(node: Any, position: int) -> Any:
    """The shape of the gradient that a node of autograd's graph takes at this position."""
    return node._input_metadata[position].shape


def replay_no_earlier_views() -> None:
    """Where AOTAutograd makes a returned view of `y` anew from `y`, stops it from applying the views that led to `y`.

    Those would give `y.detach()` a wrong layout. An `_unsafe_view` among them, as a batched matmul ends with, would
    hide a write from autograd, and its sizes do not survive a pickle. The graph's own output then gives the layout.
    """
    if (metadata := TracingContext.get().fw_metadata) is not None:
        for position, output in enumerate(metadata.output_info):
            views = output.view_meta_sequence.sequence if output.view_meta_sequence is not None else ()
            is_of_result = output.output_type.name == "alias_of_intermediate_base_is_user_output"
            if (is_of_result and not output.requires_grad) or any("_unsafe_view" in type(x).__name__ for x in views):
                metadata.output_info[position] = dataclasses.replace(output, view_meta_sequence=None)


def take_over_unsafe_views(places: set[int], results: int) -> set[int]:
    """Stops AOTAutograd from applying `_unsafe_view` to these outputs of the forward graph, of its first `results`.

    Returns those to which it would have.
    """
    if (metadata := TracingContext.get().fw_metadata) is None:
        return set()
    start = results - metadata.num_intermediate_bases - metadata.num_outputs
    taken = places.intersection(start + index for index in metadata.unsafe_view_out_indices)
    metadata.unsafe_view_out_indices = [each for each in metadata.unsafe_view_out_indices if start + each not in taken]
    metadata.num_unsafe_view_outputs = len(metadata.unsafe_view_out_indices)
    return taken


def traced_function() -> str:
    """The name and the place of the function that Dynamo is compiling."""
    places = (f"{x.co_name} ({x.co_filename}:{x.co_firstlineno})" for x in TracingContext.get_traced_code() or ())
    return next(places, "a function")


def without_recompile_limit() -> Any:
    """Lifts Dynamo's limit on recompiles, past which it would run a function without showing it to the back end."""
    return dynamo_config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)


def isolated() -> dict[str, Any]:
    """The options that keep a `torch.compile` from counting towards the limit of others, if this torch has any."""
    return {name: True for name in inspect.signature(torch.compile).parameters if name == "isolate_recompiles"}


def cuda_graph_trees() -> Any:
    """Torch's module of CUDA graph trees. It is imported on demand, as it brings much of Inductor with it."""
    return importlib.import_module("torch._inductor.cudagraph_trees")


def has_dispatch_mode() -> bool:
    """Whether a dispatch mode is active, other than the one with which AOTAutograd watches a graph's first call."""
    count = torch._C._len_torch_dispatch_stack()
    return count > 1 or (count == 1 and torch._C._get_dispatch_stack_at(0).__module__ != runtime_wrappers.__name__)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def first_uncapturable(graph: fx.Graph) -> fx.Node | None:
    found: fx.Node | None = importlib.import_module("torch._inductor.utils").get_first_incompatible_cudagraph_node(
        types.SimpleNamespace(graph=graph)
    )
    return found


def placeholder_info(graph: fx.Graph) -> tuple[Any, ...]:
    return tuple(importlib.import_module("torch._inductor.cudagraph_utils").get_placeholder_info(graph))


def sdpa_settings() -> dict[str, Any]:
    """The settings that choose ATen's attention kernel: which ones are enabled, and their order of priority."""
    names = (name for name in dir(torch._C) if name.startswith("_get_") and "_sdp_" in name)
    return {name: getattr(torch._C, name)() for name in names}
