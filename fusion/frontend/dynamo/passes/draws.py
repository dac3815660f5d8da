"""Names each random draw by its place in the program, so that no plan can change its numbers.

A graph takes one *key* from torch's generator, at its start. A draw is then a pure function of that key and of the
draw's number, and it may be moved, dropped or recomputed like any other value. Only the key's `randint` reads the
generator, and it reads it alike inside and outside a CUDA graph.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils.checkpoint import CheckpointPolicy

from fusion.backends.torch_internals import named_arguments
from fusion.frontend.dynamo.internals import OpOverload
from fusion.frontend.dynamo.nodes import example, first, main_device
from fusion.frontend.dynamo.ops.checks import require_probabilities
from fusion.frontend.dynamo.ops.random import INTEGER, NORMAL, UNIFORM
from fusion.frontend.dynamo.ops.seeding import POP_SEED, PUSH_SEED
from fusion.frontend.dynamo.ops.table import aten
from fusion.ir import DataType, Kind

_KEY_LIMIT = 2**62
"""Keys are below this. Two graphs share a draw only if their keys are within a few draws of each other."""
PURE_FORMS = {
    **dict.fromkeys((aten.rand, aten.rand_like), UNIFORM),
    **dict.fromkeys((aten.randn, aten.randn_like), NORMAL),
    **dict.fromkeys((aten.randint, aten.randint_like), INTEGER),
}
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_INTEGER_DTYPES = {each.torch_dtype for each in DataType if each.kind <= Kind.INTEGER} - {torch.uint64}


def name_draws(graph: fx.Graph, *, only_forward: bool = False) -> None:
    """Replaces each draw that a kernel can make by its pure form. A backward pass is left to take a key of its own."""
    device, numbers, key = main_device(graph), itertools.count(), None
    for node in graph.nodes:
        pure = PURE_FORMS.get(node.target.overloadpacket) if isinstance(node.target, OpOverload) else None
        if pure is None or is_key(node) or (only_forward and is_backward(node)):
            continue
        drawn, given = example(node), named_arguments(node.target, node.args, node.kwargs)
        if given.get("generator") is not None or drawn.device != device or drawn.layout is not torch.strided:
            continue
        bounds = (given.get("low", 0), given["high"]) if pure is INTEGER else ()
        if _holds_range(drawn.dtype, *bounds) if bounds else drawn.dtype in _DTYPES:
            key = key or _take_key(graph, node)
            size = _size_of(first(node), node) if "self" in given else given["size"]
            node.target, node.args, node.kwargs = pure, (key, next(numbers), size, drawn.dtype, *bounds), {}
    for pop in graph.find_nodes(op="call_function", target=POP_SEED):
        _release_results(pop)


def _release_results(pop: fx.Node) -> None:
    """Drops the work that a seeded body kept only until its draws had their numbers. What reads the generator stays."""
    pop.update_arg(1, [])
    for node in reversed(pop.graph.nodes):
        is_op = isinstance(node.target, OpOverload) or node.target is operator.getitem
        if is_op and not (node.users or node.is_impure(impure_random=False) or reads_generator(node)):
            pop.graph.erase_node(node)


def _holds_range(dtype: torch.dtype, *bounds: Any) -> bool:
    """Whether a range has integers, and the type holds each exactly. ATen refuses any other range, or adjusts it."""
    low, high = (example(each) if isinstance(each, fx.Node) else each for each in bounds)
    if isinstance(high, torch.Tensor) or dtype not in (*_DTYPES, *_INTEGER_DTYPES):
        return False
    if dtype.is_floating_point:
        most = int(2 / torch.finfo(dtype).eps)
        least = -most
    else:
        least, most = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    tests = [low < high] if dtype is torch.int64 else [low < high, least <= low, high <= most + 1]
    return all(map(guard_or_false, tests))


def _take_key(graph: fx.Graph, draw: fx.Node) -> fx.Node:
    """Takes the key at the start of the graph, or in a seeded body as soon as the generator has the seed."""
    seeded = (node.next for node in graph.find_nodes(op="call_function", target=PUSH_SEED))
    drawn, start = example(draw), next(seeded, None) or next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(start), drawn.fake_mode:
        key = graph.call_function(aten.randint.default, (_KEY_LIMIT, []), {"device": drawn.device})
        key.meta.update(val=drawn.new_empty((), dtype=torch.int64), is_key=True, recompute=CheckpointPolicy.MUST_SAVE)
    key.meta.update((name, draw.meta[name]) for name in ("partitioner_tag", "custom") if name in draw.meta)
    return key


def _size_of(x: fx.Node, user: fx.Node) -> list[Any]:
    """The shape of `x`, so that a draw of that shape can be recomputed without the values of `x`."""
    sizes = list(example(x).shape)
    for dim, size in enumerate(sizes):
        if isinstance(size, torch.SymInt):
            with user.graph.inserting_before(user):
                sizes[dim] = user.graph.call_function(aten.sym_size.int, (x, dim))
            sizes[dim].meta = {**user.meta, "val": size}
    return sizes


def is_key(node: fx.Node) -> bool:
    """Whether the node takes the graph's key from torch's generator."""
    return "is_key" in node.meta


def is_backward(node: fx.Node) -> bool:
    """Whether tracing met this node of a joint graph in the backward pass."""
    return "forward" not in node.meta.get("partitioner_tag", "")


def reads_generator(node: fx.Node) -> bool:
    """Whether running the node twice would give other numbers. Attention is tagged so even without dropout."""
    if not isinstance(node.target, OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    defaults = {each.name: each.default_value for each in node.target._schema.arguments}
    return bool((defaults | named_arguments(node.target, node.args, node.kwargs)).get("dropout_p") != 0)


def _noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x, dtype=torch.float64 if x.dtype == torch.float64 else torch.float32)


def _dropout(x: torch.Tensor, rate: float, train: bool | None) -> Any:
    if train is False or x.dtype not in _DTYPES or not 0 <= rate <= 1:
        return NotImplemented
    kept = torch.rand_like(x, dtype=torch.float32) < 1 - rate
    return x * kept * (0.0 if rate == 1 else 1 / (1 - rate)), kept


def _bernoulli(x: torch.Tensor, chance: Any = None, *, generator: object = None) -> Any:
    chance = x if chance is None else chance
    is_tensor = isinstance(chance, torch.Tensor)
    if generator is not None or not (chance.dtype in _DTYPES if is_tensor else 0 <= chance <= 1) or x.is_complex():
        return NotImplemented
    if is_tensor:
        chance = require_probabilities(chance, "bernoulli needs probabilities between 0 and 1")
        chance = chance.to(x.device).expand_as(x)
    return (_noise(x) < chance).to(x.dtype)


def _uniform(x: torch.Tensor, low: float = 0.0, high: float = 1.0, *, generator: object = None) -> Any:
    """Decomposes `uniform`. As in eager, a value that rounds to the upper bound becomes the lower bound."""
    limit = torch.finfo(x.dtype).max if x.dtype in _DTYPES else None
    if generator is not None or limit is None or not (-limit <= low <= high <= limit and high - low <= limit):
        return NotImplemented
    drawn = (_noise(x) * (high - low) + low).to(x.dtype)
    return drawn.masked_fill(drawn == high, low)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.uniform.default: _uniform,
    **dict.fromkeys((aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor), _bernoulli),
}
"""The other random ops, in terms of `rand_like`. Each leaves bad arguments for ATen to refuse."""
