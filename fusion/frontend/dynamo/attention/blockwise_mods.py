"""Runs FlexAttention's `score_mod`, `mask_mod` and joint graphs, which are traced on scalars, over a tile of scores."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten

Positions = tuple[Tensor, Tensor, Tensor, Tensor]
"""The batch, head, query and key indices of a tile, each as a vector."""


def over_tile(function: Callable[..., Any], tiles: Sequence[Tensor], positions: Positions, out_dims: Any = 0) -> Any:
    """Maps `function(*elements, batch, head, query, key)` over tensors of shape [batch, heads, queries, keys]."""
    for dim in reversed(range(4)):
        in_dims = (*(0 for _ in tiles), *(0 if each == dim else None for each in range(4)))
        function = torch.vmap(function, in_dims, out_dims)
    return function(*tiles, *positions)


def unexpanded(x: Tensor) -> Tensor:
    """A view with size 1 in each dim along which `x` is only broadcast."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def _results(module: fx.GraphModule) -> Any:
    return module.graph.output_node().args[0]


def is_identity(score_mod: fx.GraphModule) -> bool:
    return _results(score_mod) is next(iter(score_mod.graph.nodes))


def hides_nothing(mask_mod: fx.GraphModule) -> bool:
    """True if the graph is a constant True, as that of `noop_mask` is."""
    result = _results(mask_mod)
    if not isinstance(result, fx.Node):
        return False
    return result.target is aten.new_ones.default or (result.target is aten.full.default and bool(result.args[1]))


def _is_scatter(node: fx.Node) -> bool:
    return str(node.target) == "flex_lib.zeros_and_scatter.default"


def _follows_scatter(node: fx.Node) -> bool:
    return any(_is_scatter(each) or _follows_scatter(each) for each in node.all_input_nodes)


def _addends(node: Any) -> Iterator[fx.Node]:
    if node.target is aten.add.Tensor and not node.kwargs and all(isinstance(x, fx.Node) for x in node.args):
        for each in node.args:
            yield from _addends(each)
    else:
        yield node


@dataclass(frozen=True)
class _Term:
    """One addend of the gradient of a captured tensor."""

    captured: int
    is_summed: bool
    """True if the graph itself sums the term over the tile, so that it has the captured tensor's shape."""


class Joint:
    """The derivative of a `score_mod`.

    torch's joint graph scatters into new zeros the size of each captured tensor, which every tile would pay for.
    This one returns the indices and the values instead, and adds them to one accumulator.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        graph = fx.Graph()
        gradients: Any = graph.graph_copy(module.graph, {})
        outputs, out_dims = [], list[int | None]()
        self.terms: list[_Term] = []
        for captured, gradient in enumerate(gradients[5:]):
            for addend in _addends(gradient) if isinstance(gradient, fx.Node) else ():
                values: Any = addend
                indices: list[Any] = []
                while _is_scatter(values):
                    indices, values = [*indices, *values.args[1]], values.args[2]
                is_summed = _follows_scatter(values)
                outputs.append((addend, []) if is_summed else (values, indices))
                out_dims.append(None if is_summed else 0)
                self.terms.append(_Term(captured, is_summed))
        graph.output((gradients[0], *outputs))
        self.module, self.out_dims = fx.GraphModule(module, graph), (0, *out_dims)
        self.module.graph.eliminate_dead_code()
        self.module.recompile()
        self.reaches_score = gradients[0] is not None

    def differentiates(self, captured: int) -> bool:
        return any(term.captured == captured for term in self.terms)

    def __call__(
        self,
        scores: Tensor,
        grad: Tensor,
        positions: Positions,
        visible: Tensor | None,
        captured: Sequence[Any],
        accumulators: Sequence[Any],
    ) -> Tensor:
        """Returns the gradient of the raw scores, and adds the tile's share to the captured tensors' `accumulators`."""

        def derivative(score: Tensor, grad: Tensor, *indices: Tensor) -> tuple[Any, ...]:
            grad_score, *terms = self.module(score, *indices, grad, *captured)
            return grad_score if self.reaches_score else torch.zeros_like(score), *terms

        grad_scores, *outputs = over_tile(derivative, [scores, grad], positions, self.out_dims)
        for term, (values, indices) in zip(self.terms, outputs):
            total = accumulators[term.captured]
            values = values.to(total.dtype)
            if term.is_summed:
                total += values
                continue
            if visible is not None:
                values = torch.where(visible[(..., *[None] * (values.dim() - 4))], values, 0)
            # Scores that share their indices are summed first, as a scatter is slow and rounds at every step.
            indices = [unexpanded(index) for index in indices]
            if shared := [dim for dim in range(4) if all(index.size(dim) == 1 for index in indices)]:
                values = values.sum(shared, keepdim=bool(indices))
            if indices:
                total.index_put_(tuple(indices), values, accumulate=True)
            else:
                total += values
        result: Tensor = grad_scores.to(scores.dtype)
        return result


_JOINTS: weakref.WeakKeyDictionary[fx.GraphModule, Joint] = weakref.WeakKeyDictionary()


def joint_of(module: fx.GraphModule) -> Joint:
    if module not in _JOINTS:
        _JOINTS[module] = Joint(module)
    return _JOINTS[module]
