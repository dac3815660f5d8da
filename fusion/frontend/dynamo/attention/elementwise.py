"""Copies elementwise nodes of Dynamo's graph into a score function."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fusion.frontend.dynamo.attention.effects import is_ever_written, is_in_place
from fusion.frontend.dynamo.attention.examples import Mismatch, is_tensor, name_of, static, value_of
from fusion.frontend.dynamo.attention.masks import ABSORBING
from fusion.frontend.dynamo.attention.score_functions import FUNCTIONS, register
from fusion.frontend.dynamo.nodes import called
from fusion.frontend.dynamo.tracing.writes import has_inplace_flag

CASTS = frozenset("to type type_as float half bfloat16 contiguous clone".split())  # noqa: SIM905
"""The ops that keep a float's value, apart from its rounding."""
_ELEMENTWISE = frozenset(
    """
    abs add atan clamp clamp_max clamp_min clip cos div divide erf exp exp2 expm1 gelu hardtanh leaky_relu log log1p
    log2 logsigmoid masked_fill maximum minimum mul multiply neg negative pow reciprocal relu rsqrt rsub sigmoid silu
    sin softplus sqrt square sub subtract tanh true_divide truediv where
    eq ge gt le lt ne and_ or_ invert logical_and logical_not logical_or
    """.split()  # noqa: SIM905
)


def plain_name(node: fx.Node) -> str:
    """The name of the node's op, or of its form that does not write in place."""
    name = name_of(node)
    if not is_in_place(node):
        return name
    return name.removesuffix("_") if name.endswith("_") else name.removeprefix("i")


def is_step(node: fx.Node) -> bool:
    """Whether the node can be a step of a score function."""
    return (plain_name(node) in _ELEMENTWISE and "out" not in node.kwargs and is_tensor(node)) or is_cast(node)


def is_cast(node: fx.Node) -> bool:
    if name_of(node) not in CASTS or not (node.args and is_tensor(node) and is_tensor(node.args[0])):
        return False
    result, source = value_of(node), value_of(node.args[0])
    is_float = all(x.is_floating_point() and x.itemsize > 1 for x in (result, source))
    return bool(is_float and result.device == source.device)


class ScoreFunctionBuilder:
    """Builds a score function step by step. Values that are not computed in it become its `operands`."""

    def __init__(self) -> None:
        self._graph = fx.Graph()
        self.score = self._last = self._graph.placeholder("score")
        self.values: dict[fx.Node, fx.Node] = {}
        """What each node of Dynamo's graph is in the function."""
        self.operands: list[fx.Node] = []
        self._dtypes: list[torch.dtype] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> fx.Node:
        return self._graph.call_function(function, arguments)

    def operand(self, dtype: torch.dtype) -> fx.Node:
        """A further parameter of the function."""
        with self._graph.inserting_after(self._last):
            self._last = self._graph.placeholder(f"operand{len(self._dtypes)}")
        self._dtypes.append(dtype)
        return self._last

    def read(self, node: fx.Node) -> Any:
        """A value of Dynamo's graph. The elementwise ops that spread a learned tensor become part of the function."""
        if node in self.values:
            return self.values[node]
        value = value_of(node)
        if not isinstance(value, torch.Tensor) and not varies_with_sizes(value):
            return static(node)
        if name_of(node) == "tensor" and isinstance(node.args[0], int | float) and not is_ever_written(node):
            return self.call(_constant, node.args[0], value.dtype)
        if isinstance(value, torch.Tensor) and _spreads_learned_tensor(node):
            return self.step(node)
        self.operands.append(node)
        self.values[node] = self.operand(value.dtype if isinstance(value, torch.Tensor) else torch.float32)
        return self.values[node]

    def step(self, node: fx.Node) -> fx.Node:
        """Copies an elementwise node. Casts are dropped, as the whole function is computed in FP32."""
        if is_cast(node):
            made: fx.Node = self.read(node.all_input_nodes[0])
        else:
            arguments, options = fx.map_arg((node.args, node.kwargs), self.read)
            function = called(node)
            if is_in_place(node):
                owner = operator if function.__name__.startswith("i") else torch.Tensor
                function = getattr(owner if hasattr(owner, plain_name(node)) else F, plain_name(node))
            elif has_inplace_flag(node) and "inplace" not in options:
                arguments = arguments[:-1]
            if plain_name(node) == "add" and value_of(node).dtype is torch.half:
                arguments = tuple(self._absorbing(x, each) for x, each in zip(node.args, arguments))
            options = {name: each for name, each in options.items() if name != "inplace"}
            made = self._graph.call_function(function, arguments, options)
        self.values[node] = made
        return made

    def _absorbing(self, node: Any, addend: Any) -> Any:
        """Adding the lowest FP16 number rounds a score away. To do so in FP32, a mask must add a far lower one."""
        is_mask = (
            node in self.operands
            and is_tensor(node)
            and value_of(node).dtype is torch.half
            and not value_of(node).requires_grad
        )
        if not is_mask:
            return addend
        return self.call(torch.where, self.call(operator.eq, addend, torch.finfo(torch.half).min), ABSORBING, addend)

    def finish(self, result: fx.Node, *, trains: bool) -> int:
        """The number of the function that gives `result`. Raises `Mismatch` if no kernel can compute it."""
        self._graph.output(result)
        graph, steps = self._graph, [(x.target, repr((x.args, x.kwargs))) for x in self._graph.nodes]
        number = register(lambda *arguments: _run(graph, arguments), tuple(steps), self._dtypes)
        if reason := FUNCTIONS[number].refusal(trains=trains):
            raise Mismatch(reason)
        return number


def _run(graph: fx.Graph, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
    values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in graph.nodes:
        if node.op == "call_function":
            values[node] = node.target(*fx.map_arg(node.args, values.get), **fx.map_arg(node.kwargs, values.get))
    return values[graph.output_node().all_input_nodes[0]].float()


def _constant(number: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.full((), number, dtype=dtype, device="cpu")


def varies_with_sizes(number: Any) -> bool:
    return isinstance(number, torch.SymInt | torch.SymFloat) and any(x.is_integer for x in free_symbols(number))


def _spreads_learned_tensor(node: fx.Node) -> bool:
    """Whether the node is like `where(mask, bias, lowest)`. The gradient of the bias is then summed by the kernel."""
    tensors = [x for x in node.all_input_nodes if is_tensor(x)]
    if not value_of(node).requires_grad or any(map(is_ever_written, (node, *tensors))):
        return False
    learned = sum(value_of(x).requires_grad for x in tensors)
    return learned == 1 and (is_cast(node) or (is_step(node) and plain_name(node) in ("add", "where", "masked_fill")))
