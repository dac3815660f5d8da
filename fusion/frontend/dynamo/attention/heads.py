"""Finds the keys and values from before their heads were repeated, so that they need not be copied."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from fusion.frontend.dynamo.attention.effects import stands_for
from fusion.frontend.dynamo.attention.examples import is_tensor, name_of, named, same, value_of
from fusion.frontend.dynamo.nodes import traced_value

_RESHAPES = ("reshape", "view", "flatten")


def without_repeats(query: Sequence[int], key: fx.Node, value: fx.Node, user: fx.Node) -> tuple[fx.Node, fx.Node]:
    """The key and the value with each head once, if both repeat their heads equally. Otherwise they stay as given.

    `query` is the query's shape. If it has one head, only the repeats say how many the output has.
    """
    found = _unrepeated(key), _unrepeated(value)
    fits = len(query) > 2 and not same(query[-3], 1) and same(*(value_of(x).shape[-3:-2] for x in found))
    return found if fits and stands_for(found[0], key, user) and stands_for(found[1], value, user) else (key, value)


def _unrepeated(x: fx.Node) -> fx.Node:
    node = x
    while name_of(node) in ("contiguous", "clone") and is_tensor(node.args[0]):
        node = node.args[0]  # type: ignore[assignment]
    shape = value_of(x).shape
    if len(shape) < 3 or not node.args or not is_tensor(source := node.args[0]):
        return x
    assert isinstance(source, fx.Node)
    if name_of(node) == "repeat_interleave":
        given = named(node, "input", "repeats", dim=None)
        is_by_head = given["dim"] in (-3, len(shape) - 3) and not is_tensor(given["repeats"])
        return source if is_by_head else x
    is_merged = name_of(node) in _RESHAPES and name_of(source) in ("expand", "repeat")
    if is_merged and name_of(source.args[0]) in ("getitem", "unsqueeze"):
        return _behind_expansion(source, shape) or x
    return x


def _behind_expansion(expanded: fx.Node, shape: tuple[int, ...]) -> fx.Node | None:
    """The `x` of `x[..., None, :, :].expand(..., groups, length, dim)`, if merging two dims of that gives `shape`."""
    unsqueezed = expanded.all_input_nodes[0]
    source = unsqueezed.all_input_nodes[0]
    if name_of(unsqueezed) == "getitem":
        index = unsqueezed.args[1] if isinstance(unsqueezed.args[1], tuple) else unsqueezed.args[1:]
        if not all(each in (None, Ellipsis, slice(None)) for each in index):
            return None
    if value_of(source).dim() != len(shape) or value_of(expanded).dim() != len(shape) + 1:
        return None
    *outer, length, dim = value_of(source).shape
    groups = value_of(expanded).size(-3)
    steps = zip(
        (value_of(unsqueezed).shape, value_of(expanded).shape, shape),
        ((*outer, 1), (*outer, groups), (*outer[:-1], outer[-1] * groups)),
        strict=True,
    )
    return source if traced_value(groups) and all(same(got, (*wanted, length, dim)) for got, wanted in steps) else None
