"""Stand-ins for `cond`, `while_loop` and `map`, which mend two faults in the gradients that torch derives for them.

- The backward pass runs the body again, and a dropout there would draw another mask than in the forward pass. So a
  body that draws gets a seed as one more operand, which is saved like any other.
- The backward pass of a loop takes one step even if the loop took none. So the gradient then bypasses the loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.internals import OpOverloadPacket, tree_leaves
from fusion.frontend.dynamo.nodes import example, method_name
from fusion.frontend.dynamo.ops.seeding import POP_SEED, PUSH_SEED
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.subgraphs import higher_order_name
from fusion.frontend.dynamo.tracing.identities import is_idle_dropout

_SEED_LIMIT = 2**62
_DRAWING_FUNCTIONS = ("dropout", "gumbel_softmax", "fractional_max_pool")
"""Parts of the names of the functions that draw, and that no random op of ATen is named after."""
_DROPOUT_POSITIONS = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
"""The functions that draw only if they have a `dropout_p`, each with the position of that argument."""


def calls_to_mend(module: fx.GraphModule) -> dict[fx.Node, torch.device | None]:
    """The calls at any depth of Dynamo's graph that need a stand-in, each with the device that it draws on, if any.

    A loop that writes to its operands is left out. Torch gives it no gradient, and finds those operands by position.
    """
    found = {}
    for call in _all_nodes(module):
        if (name := method_name(call)) in _STAND_INS and higher_order_name(call) and not any(call.kwargs.values()):
            bodies = (example(each) for each in call.all_input_nodes if each.op == "get_attr")
            devices = [x.device for body in bodies for x in _results(filter(_draws, _all_nodes(body)))]
            if devices or (name == "while_loop" and any(x.requires_grad for x in _results([call]))):
                found[call] = max(devices, key=lambda device: device.type == "cuda", default=None)
    return found


def mend_calls(calls: Mapping[fx.Node, torch.device | None]) -> None:
    """Replaces each call by its stand-in. Other rewrites can no longer find its bodies after that."""
    for call, device in calls.items():
        call.target, call.kwargs = _STAND_INS[method_name(call)], {"draws_on": device}
        assert call.graph.owning_module is not None
        call.graph.owning_module.recompile()


def cond(predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any], draws_on: torch.device) -> Any:
    seed = torch.randint(_SEED_LIMIT, (), device=draws_on)
    branches = (functools.partial(_run_seeded, each) for each in (if_true, if_false))
    return torch.ops.higher_order.cond(predicate, *branches, (seed, *operands))


def map_impl(body: Any, sequences: Sequence[torch.Tensor], others: Sequence[Any], draws_on: torch.device) -> Any:
    seeds = torch.randint(_SEED_LIMIT, sequences[0].shape[:1], device=draws_on)
    return torch.ops.higher_order.map_impl(functools.partial(_run_seeded, body), [seeds, *sequences], others)


def while_loop(
    goes_on: Any, body: Any, initial: Sequence[Any], others: Sequence[Any], draws_on: torch.device | None
) -> Any:
    """Carries a counter, which tells whether there was an iteration. If the body draws, the counter is its seed."""

    def test(_counter: torch.Tensor, *operands: Any) -> Any:
        return fx.Interpreter(goes_on).run(*operands)

    def step(counter: torch.Tensor, *operands: Any) -> Any:
        results = _run_seeded(body, counter, *operands) if draws_on else fx.Interpreter(body).run(*operands)
        return counter + 1, *results

    if draws_on:
        start = torch.randint(_SEED_LIMIT, (), device=draws_on)
    else:
        start = next(filter(_has_gradient, (*initial, *others)), initial[0]).new_zeros((), dtype=torch.int64)
    end, *results = torch.ops.higher_order.while_loop(test, step, (start, *initial), others)
    return [torch.where(end > start, x, given) if _has_gradient(x) else x for x, given in zip(results, initial)]


_STAND_INS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (cond, map_impl, while_loop)}


def _run_seeded(body: fx.GraphModule, seed: torch.Tensor, *operands: Any) -> Any:
    PUSH_SEED(seed)
    results = fx.Interpreter(body).run(*operands)
    POP_SEED(seed, list(filter(torch.is_tensor, results)))
    return results


def _has_gradient(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _results(nodes: Iterable[fx.Node]) -> list[torch.Tensor]:
    """Dynamo's examples of the tensors that the nodes give."""
    return [x for x in tree_leaves([node.meta.get("example_value") for node in nodes]) if isinstance(x, torch.Tensor)]


def _all_nodes(module: Any) -> list[fx.Node]:
    """The nodes of a graph and of its subgraphs at any depth. Any other attribute has none."""
    modules = module.modules() if isinstance(module, fx.GraphModule) else ()
    return [node for each in modules if isinstance(each, fx.GraphModule) for node in each.graph.nodes]


def _draws(node: fx.Node) -> bool:
    """Whether a call of Dynamo's graph may read torch's generator."""
    if not (name := method_name(node)) or is_idle_dropout(node):
        return False
    if name in _DROPOUT_POSITIONS:
        return bool(node.kwargs.get("dropout_p") or any(node.args[_DROPOUT_POSITIONS[name] :][:1]))
    op: Any = getattr(aten, name, node.target)
    overloads = [getattr(op, each) for each in op.overloads()] if isinstance(op, OpOverloadPacket) else [op]  # type: ignore[no-untyped-call]
    is_tagged = any(torch.Tag.nondeterministic_seeded in getattr(each, "tags", ()) for each in overloads)
    return is_tagged or any(part in name for part in _DRAWING_FUNCTIONS)
