"""The cache key of a captured graph: a digest of everything that decides its compiled form.

Only what is known to be safe gets a description. Anything else raises `Uncacheable`, such as a function whose code
the versions of torch and fusion do not pin down.
"""

from __future__ import annotations

import enum
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fusion.backends.registry import needs_gpu
from fusion.frontend.dynamo.caching import internals
from fusion.frontend.dynamo.internals import OpOverload, OpOverloadPacket
from fusion.frontend.dynamo.nodes import SYMBOLIC, traced_value
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.reporting import is_logging
from fusion.runtime.fingerprints import digest, environment, hardware

_LITERALS = (type(None), type(...), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout)
_C_MODULES = ("torch", "_operator", "math", "builtins")
_PYTHON_MODULES = (
    *("torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.init", "torch.nn.attention"),
    *("torch.amp.autocast_mode", "torch.autograd.grad_mode", "torch.autograd.function", "torch._functorch.vmap"),
    *(
        "torch._functorch.predispatch",
        "torch.fx.experimental.symbolic_shapes",
        "torch.autograd",
        "torch._functorch.eager_transforms",
    ),
)
"""The modules whose functions read no state but the settings in the key."""
_HIGHER_ORDER = """
    associative_scan autograd_function_apply cond flex_attention hints_wrapper invoke_subgraph map_impl scan
    tag_activation_checkpoint while_loop wrap
"""
"""The higher-order ops that are wholly described by their arguments and subgraphs."""
_BOOKKEEPING = ("dynamo_flat_name_to_original_fqn", "dynamo_compile_id", "backend_id")
"""The metadata of a graph that tracing does not read."""
_TORCH = Path(torch.__file__).parent


class Uncacheable(Exception):
    """A compiled graph cannot be stored, or has no safe key. The message says why."""


def key_of(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str:
    """The key of Dynamo's graph, which must not have been rewritten yet. It leaves out the values of symbolic sizes."""
    if (reason := internals.why_tracing_is_needed()) is not None:
        raise Uncacheable(reason)
    examples = (node.meta.get("example_value") for node in module.graph.nodes)
    devices = {x.device for x in examples if isinstance(x, torch.Tensor)}
    settings = _text(_settings(options, on_gpu=any(device.type == "cuda" for device in devices)))
    machine = environment(), *sorted(f"{device} {hardware(device)}" for device in devices)
    return digest(*machine, settings, "\n".join([*_arguments(module, inputs), *_lines(module, held_tensors(module))]))


def _settings(options: Options, *, on_gpu: bool) -> dict[str, Any]:
    backends = torch.backends
    return {
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        # The type counts while autocast is off too, as a graph that turns it on may inherit the type.
        "autocast": [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")],
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), torch.is_autocast_cache_enabled()),
        "determinism": (torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory),  # type: ignore[attr-defined]
        "tf32": [x.fp32_precision for x in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)],  # type: ignore[attr-defined]
        "einsum": (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        "fast path": backends.mha.get_fastpath_enabled(),
        "processors": torch.cuda.current_device() if on_gpu else torch.get_num_threads(),
        "has a GPU": needs_gpu(options.backend) and torch.cuda.is_available(),
        "options": repr(options),
        "reports": is_logging(),
        "tag": torch.compiler.config.cache_key_tag,
        **internals.private_settings(),
    }


def held_tensors(module: fx.GraphModule) -> dict[str, torch.Tensor]:
    """The parameters and buffers that a graph holds, as an optimiser's does. Tracing makes them its first arguments."""
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _arguments(module: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[str]:
    """Describes each argument by its symbolic layout, by what autograd knows of it, and by whose memory it shares."""
    given = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    arguments = [(x, {"example_value": x}) for x in held_tensors(module).values()] + [(x, n.meta) for n, x in given]
    storages: dict[torch.UntypedStorage, int] = {}
    objects: dict[int, int] = {}
    for x, meta in arguments:
        if not isinstance(x, torch.Tensor):
            yield _text(x)
            continue
        if not internals.is_plain_tensor(x):
            raise Uncacheable(f"it takes a {type(x).__name__} that is not a plain strided tensor")
        layout = _layout(meta["example_value"])
        if len(layout) != len(_layout(x)) or any(traced_value(a) not in (b, None) for a, b in zip(layout, _layout(x))):
            raise Uncacheable("it changes the layout of an argument")
        autograd = x.requires_grad, x.is_leaf, x.is_inference(), x._is_view()
        flags = type(x).__name__, x.is_conj(), x.is_neg(), meta.get("tensor_dict")
        sharing = storages.setdefault(x.untyped_storage(), len(storages)), objects.setdefault(id(x), len(objects))
        yield _text((layout, x.dtype, x.device, sharing, autograd, flags))


def _layout(x: torch.Tensor) -> list[Any]:
    return [*x.shape, *x.stride(), x.storage_offset()]


def _lines(module: fx.GraphModule, held: Iterable[str] = ()) -> Iterator[str]:
    """Describes each node and each subgraph. Names are left out, so that equal layers have one key."""
    subgraphs = dict(module.named_children())
    attributes = {name: name for name in subgraphs} | {name: f"#{number}" for number, name in enumerate(held)}
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}
    yield _text({name: value for name, value in module.meta.items() if name not in _BOOKKEEPING})
    for node in module.graph.nodes:
        yield _text((node.op, _target(node, attributes), node.args, node.kwargs, node.meta.get("custom")), numbers)
        if isinstance(value := node.meta.get("example_value"), torch.SymFloat):
            yield _text(value)  # A float comes in as a tensor, so only this ties the guards' symbol to its argument.
    for name, subgraph in subgraphs.items():
        if not isinstance(subgraph, fx.GraphModule):
            raise Uncacheable(f"it holds the module {name}")
        yield from (f"{name} {line}" for line in _lines(subgraph))


def _target(node: fx.Node, attributes: dict[str, str]) -> object:
    """What a node calls or reads. `attributes` has the text for each attribute that is described elsewhere."""
    match node.op:
        case "get_attr" | "call_module":
            if node.target not in attributes:
                raise Uncacheable(f"it holds the constant {node.target}")
            return attributes[str(node.target)]
        case "call_method":
            method = getattr(torch.Tensor, str(node.target), None)
            return method if isinstance(method, types.FunctionType) else node.target
    return None if node.op == "placeholder" else node.target


def _text(x: Any, numbers: dict[fx.Node, int] | None = None) -> str:
    """Describes a value in a way that is the same in every process. `numbers` has the nodes that it may refer to."""
    if isinstance(x, fx.Node) and numbers:
        return f"%{numbers[x]}"
    if type(x) in _LITERALS or isinstance(x, torch.memory_format | enum.Enum):
        return repr(x)
    if isinstance(x, list | tuple):
        return f"{type(x).__name__}({', '.join([_text(each, numbers) for each in x])})"
    if isinstance(x, dict):
        return f"dict{_text(list(x.items()), numbers)}"
    if isinstance(x, slice):
        return f"slice{_text((x.start, x.stop, x.step), numbers)}"
    if isinstance(x, SYMBOLIC):
        return f"{type(x).__name__}({x.node.expr})"
    if (name := _function_name(x)) is None:
        raise Uncacheable(f"it depends on {getattr(x, '__name__', type(x).__name__)}, whose code is not in the key")
    return name


def _function_name(x: Any) -> str | None:
    """The name of an op or a function, if that and torch's version decide what it does."""
    if isinstance(x, OpOverload | OpOverloadPacket):
        return str(x) if str(x).startswith(("aten.", "prims.")) else None
    if isinstance(x, internals.HigherOrderOperator):
        return f"higher_order.{x.__name__}" if x.__name__ in _HIGHER_ORDER.split() else None
    if isinstance(x, types.MethodDescriptorType | types.WrapperDescriptorType):
        return x.__qualname__ if issubclass(torch.Tensor, x.__objclass__) else None
    module, name = str(getattr(x, "__module__", "")), getattr(x, "__name__", "")
    if isinstance(x, types.BuiltinFunctionType):
        return f"{module}.{x.__qualname__}" if module.partition(".")[0] in _C_MODULES else None
    if module not in _PYTHON_MODULES or not any(
        x is getattr(each, name, 0) for each in (sys.modules[module], torch.Tensor)
    ):
        return None
    return f"{module}.{x.__qualname__} {name}" if _is_torchs(x, set()) else None


def _is_torchs(x: Any, seen: set[str]) -> bool:
    """Whether torch has the code of a callable, and of each function of `torch.nn.functional` that it calls.

    A function that a user has put in the place of torch's may have taken its name, but not its file.
    """
    if not isinstance(x, types.FunctionType):
        return isinstance(x, types.BuiltinFunctionType | type)
    names = set(x.__code__.co_names) - seen if x.__globals__ is vars(F) else set()
    seen |= names
    callees = filter(callable, map(vars(F).get, names))
    return Path(x.__code__.co_filename).is_relative_to(_TORCH) and all(_is_torchs(each, seen) for each in callees)
