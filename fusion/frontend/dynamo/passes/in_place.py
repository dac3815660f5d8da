"""Turns small updates of large tensors back into writes in place, so that none costs a copy of the whole tensor.

A write stands between two calls of `fence`. The first makes all that needs the old value be computed, and the second
gives the written memory a new name, from which the rest of the graph reads.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion.frontend.dynamo.importing.slice_writes import is_read, window_of_input
from fusion.frontend.dynamo.internals import OpOverload, tree_leaves
from fusion.frontend.dynamo.nodes import base, example, fence, first, has_memory, mutates, readers, traced_op
from fusion.frontend.dynamo.ops import indexing
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.allocations import allocate_outputs
from fusion.frontend.dynamo.passes.updates import (
    FUNCTIONALIZED,
    TRITON,
    WINDOWS,
    Update,
    as_view,
    has_layout,
    update_of,
    whole_update_of,
)
from fusion.frontend.dynamo.subgraphs import NESTED_REGION, higher_order_name

LEAST_BYTES = 64 << 10
"""A smaller tensor is copied in about the time of one more launch."""
MOST_SHARE = 1 / 4
"""An update of a greater part of a tensor is better fused with its neighbours."""
LONG_CHAIN = 16
"""Fewer updates of one tensor in a row fuse into one kernel, unless something needs the tensor between them."""
MOST_COPIES = 2
"""How often a chain of updates may copy a tensor that the graph made itself."""


def update_in_place(graph: Graph) -> None:
    allocate_outputs(graph)
    chosen = [update for chain in _chains(graph) for update in _worthwhile(chain)]
    renamed: dict[Node, Node] = {}
    for update in sorted(chosen, key=lambda update: update.result):
        renamed[update.result] = _write(replace(update, source=renamed.get(update.source, update.source)))


def _chains(graph: Graph) -> list[list[Update]]:
    """The updates that could be made in place, in runs of which each starts from the result of the one before."""
    starting_from: dict[Node, list[Update]] = {}
    taken: set[Node] = set()
    for node in reversed(graph.nodes):
        update = None if node in taken else whole_update_of(node)
        # All the nodes of an update but the last are erased, so no other may start from one.
        if update is not None and starting_from.keys().isdisjoint(update.nodes[:-1]) and _may_overwrite(update):
            starting_from[update.source] = [update, *starting_from.pop(node, ())]
            taken.update(update.nodes)
    return list(starting_from.values())


def _may_overwrite(update: Update) -> bool:
    """Whether it changes little of a large tensor, whose old value nothing needs afterwards."""
    old, memory = example(update.source), base(update.source)
    saves_a_launch = update.wrapper and memory.op != "placeholder"
    if not has_memory(update.source):
        return False
    if not saves_a_launch and statically_known_true(_nbytes(update.source) < LEAST_BYTES):
        return False
    is_whole = statically_known_true(_nbytes(update.source) == _nbytes(memory)) and not (old.is_conj() or old.is_neg())
    if not is_whole or not has_layout(example(update.result), old) or update.share > MOST_SHARE:
        return False
    operands = (x for x in tree_leaves((update.write.args, update.write.kwargs)) if isinstance(x, Node))
    if update.wrapper and sum(base(x) is memory for x in operands) != len(update.parts):
        return False
    if any(reader not in update.nodes for part in update.further for reader in readers(part.source)):
        return False
    return all(
        reader in update.nodes or _is_write_back(reader, memory) or (reader < update.write and not _may_hold(reader))
        for reader in readers(memory)
    )


def _nbytes(node: Node) -> Any:
    return example(node).numel() * example(node).itemsize


def _worthwhile(chain: Sequence[Update]) -> Sequence[Update]:
    """The updates of a chain to make in place.

    An argument may be overwritten only if it is to get the chain's last value. Otherwise the first update copies any
    memory that is not the graph's own, and the others fuse with their neighbours unless that would copy too often.
    """
    source, last = chain[0].source, chain[-1].result
    is_returned = any(reader.op == "output" for reader in readers(last))
    if not is_returned and any(_is_write_back(user, source) for user in last.users):
        return [] if len(chain) == 1 and _is_in_place_anyway(chain[0]) else chain
    chain = chain if _is_private(base(source)) else chain[1:]
    copies = sum(each.write.target not in WINDOWS or _is_read(each) for each in chain[1:])
    return chain if copies > MOST_COPIES or len(chain) >= LONG_CHAIN else [each for each in chain if each.wrapper]


def _is_in_place_anyway(update: Update) -> bool:
    """Whether the importer makes the only update of an argument a scatter in place, which needs no fence."""
    x, write = example(update.source), update.write
    if x.is_complex() or update.wrapper:
        return False
    if write.target in WINDOWS:
        return window_of_input(update.result) is not None
    if update.views or _is_read(update) or indexing.is_deterministic():  # type: ignore[attr-defined]
        return False
    if write.target is aten.index_put.default:
        is_one_dim = sum(each is not None for each in tree_leaves(write.args[1])) == 1
        return is_one_dim and (x.itemsize >= 4 or not any(write.args[3:]))
    return write.target in (aten.index_copy.default, aten.scatter.src) or (
        x.itemsize >= 4 and write.target in (aten.index_add.default, aten.scatter_add.default)
    )


def _write(update: Update) -> Node:
    """Makes one update in place. Returns the node that takes the place of its result."""
    write, result, memory = update.write, update.result, update.source

    def apart(x: Node) -> Node:
        """A write may not read the memory that it overwrites."""
        return _insert(write, aten.clone.default, x) if base(x) is base(update.source) else x

    if not update.wrapper:
        write.args = (first(write), *map_arg(write.args[1:], apart))
    if update.wrapper or _is_read(update) or not (memory.op == "placeholder" or memory.target is fence):
        memory = _insert(write, fence, memory)
    for part in update.parts:
        target = memory
        for view in part.views:
            target = _insert_view(write, view, target)
        (_stop_copying if update.wrapper else _insert_write)(part, target)
    for part in update.further:
        part.source.replace_all_uses_with(memory)
    if update.wrapper != FUNCTIONALIZED:
        result = _insert(min(result.users, default=result.next), fence, memory)
        update.result.replace_all_uses_with(result)
        for node in reversed(update.nodes[bool(update.wrapper) :]):
            node.graph.erase_node(node)
    result.meta["is_in_place"] = True
    return result


def _insert_write(update: Update, target: Node) -> None:
    """Inserts the in-place form of the op that writes. It gets a view of its own, which nothing else reads."""
    write: Any = update.write
    if write.target in WINDOWS:
        target = _insert_view(write, write, target)
        op, arguments, options = aten.copy.default, write.args[1:2], {}
    else:
        target = _insert(write, aten.alias.default, target)
        op, arguments, options = write.target, write.args[1:], write.kwargs
    in_place = getattr(getattr(aten, f"{op._opname}_"), op._overloadname)
    with write.graph.inserting_before(write):
        made = write.graph.call_function(in_place, (target, *arguments), options)
    made.meta.update(val=example(target), functional=op)


def _stop_copying(update: Update, target: Node) -> None:
    """Has a wrapper run its op on `target` itself."""
    call: Any = update.write
    if update.wrapper == TRITON:
        name = update.nodes[1].args[1]
        call.update_kwarg("kwargs", {**call.kwargs["kwargs"], name: target})
        call.update_kwarg("tensors_to_clone", [each for each in call.kwargs["tensors_to_clone"] if each != name])
    else:
        bases = call.kwargs["_all_bases"]
        copied = call.kwargs.get("_only_clone_these_bases", range(len(bases)))
        call.update_kwarg("_only_clone_these_bases", tuple(n for n in copied if bases[n] is not update.source))
        call.replace_input_with(update.source, target)


def _insert_view(before: Node, view: Node, source: Node) -> Node:
    op, place = as_view(view)
    return _insert(before, op, source, *place, **view.kwargs)


def _insert(before: Node, op: Any, *arguments: Any, **options: Any) -> Node:
    with before.graph.inserting_before(before), example(arguments[0]).fake_mode:
        node = before.graph.call_function(op, arguments, options)
        node.meta["val"] = op(*map_arg(arguments, example), **options)
    return node


def _is_read(update: Update) -> bool:
    """Whether any value but the update itself depends on the source's elements."""
    write_backs = (user for user in update.source.users if _is_write_back(user, update.source))
    return is_read(update.source, {*update.nodes, *write_backs})


def _is_write_back(node: Node, argument: Node) -> bool:
    """Whether the node gives an argument its new value."""
    return node.target is aten.copy_.default and first(node) is argument and argument.op == "placeholder"


def _may_hold(reader: Node) -> bool:
    """Whether the node may use its operands after it returns, as a collective does, or may return them."""
    is_collective = str(getattr(traced_op(reader), "namespace", "")).startswith(("_c10d", "_dtensor"))
    return is_collective or mutates(reader) or higher_order_name(reader) == NESTED_REGION


def _is_private(memory: Node) -> bool:
    """Whether the graph has made this memory, and has no other name for it."""
    maker = first(memory) if memory.target is operator.getitem else memory
    if isinstance(op := maker.target, OpOverload):
        return op.namespace in ("aten", "prims") and not mutates(maker)
    return update_of(memory) is not None
