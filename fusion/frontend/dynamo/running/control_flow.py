"""Runs torch's higher-order ops on compiled subgraphs. Each function takes the arguments of its namesake."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Subgraph:
    """A compiled subgraph, which is called as its `GraphModule` would be."""

    run: Callable[[list[Any]], Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.run(list(arguments))


def invoke_subgraph(body: Subgraph, _name: str, *operands: Any) -> Any:
    return body(*operands)


def invoke(body: Subgraph, *operands: Any, **_options: Any) -> Any:
    return body(*operands)


def cond(predicate: Any, if_true: Subgraph, if_false: Subgraph, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def while_loop(goes_on: Subgraph, body: Subgraph, initial: Sequence[Any], others: Sequence[Any], **_: Any) -> Any:
    carried = initial
    while goes_on(*carried, *others):
        carried = body(*carried, *others)
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in initial] if carried is initial else carried


def while_loop_stack_output(goes_on: Subgraph, body: Subgraph, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    """Stacks what each iteration carries, for the backward pass. With no iteration, that is the initial values."""
    steps = []
    while goes_on(*carried, *others):
        steps.append(carried := body(*carried, *others))
    return _stacked(steps or [carried])


def scan(body: Subgraph, carried: Sequence[Any], sequences: Sequence[torch.Tensor], others: Sequence[Any]) -> Any:
    count, steps = len(carried), []
    for items in zip(*map(torch.unbind, sequences), strict=True):
        results = body(*carried, *items, *others)
        carried = results[:count]
        steps.append(results[count:])
    return [*carried, *_stacked(steps)]


def map_impl(body: Subgraph, sequences: Sequence[torch.Tensor], others: Sequence[Any]) -> Any:
    return scan(body, (), sequences, others)


def _stacked(steps: Sequence[Sequence[Any]]) -> list[torch.Tensor | None]:
    return [None if results[0] is None else torch.stack(results) for results in zip(*steps, strict=True)]


CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (invoke_subgraph, cond, while_loop, while_loop_stack_output, scan, map_impl)},
    **dict.fromkeys(("foreach_map", "invoke_quant"), invoke),
}
