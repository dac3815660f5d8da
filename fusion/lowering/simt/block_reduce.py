"""Lowers each `BlockReduce` to warp shuffles, and then to shared memory within a block or a cluster.

No thread ever branches around a block reduction. One that has no element takes part with the identity. Across a
cluster, each block writes its partial results into the others' shared memory, and waits on a *mailbox*: an `mbarrier`
that counts the bytes that have arrived.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fusion.ir.arithmetic import cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide, flatten, less, product
from fusion.ir.scalar import TRUE, Scalar, as_index, node, variable
from fusion.lowering.simt.kernel import (
    BARRIER,
    Assign,
    Block,
    BlockReduce,
    Effect,
    Kernel,
    Statement,
    guarded,
    leading_prefetches,
    loops,
    rewrite_in_loops,
    statements,
)
from fusion.lowering.simt.thread_groups import ThreadGroup, is_first_thread, thread_group
from fusion.scheduler.access import next_power_of_two
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load
from fusion.scheduler.schedule.computes import Combiner, Scalars

MAX_SERIAL_PARTIALS = 8
"""Each thread combines up to this many partial results serially, or half as many if it has several results.

If there are more, or if the reduction is online, the lanes of a warp share them and then shuffle.
"""


def lower_block_reductions(kernel: Kernel) -> Kernel:
    numbers = itertools.count()

    def visit(statement: Statement, enclosing: tuple[Scalar, ...]) -> Iterable[Statement]:
        if not isinstance(statement, BlockReduce):
            return (statement,)
        group = thread_group(statement.stage, statement.stage.reduced, kernel)
        return _block_reduce(statement, group, next(numbers), enclosing)

    return _open_mailboxes(replace(kernel, body=rewrite_in_loops(kernel.body, visit)))


def _open_mailboxes(kernel: Kernel) -> Kernel:
    """Initialises the mailboxes at the start, and waits for the cluster to have done so before the first send.

    The kernel's first loads come between the two, and hide the wait.
    """

    def mailboxes(block: Block) -> list[Buffer]:
        sends = (each for each in statements(block) if isinstance(each, Effect) and each.function == "receive")
        return [boxes for each in sends if isinstance(boxes := each.arguments[0], Buffer)]

    if not (all_boxes := mailboxes(kernel.body)):
        return kernel
    opening = (Effect("open_mailbox", (boxes, as_index(box))) for boxes in all_boxes for box in range(boxes.size.value))
    first = next(number for number, each in enumerate(kernel.body) if _sends(each))
    start = (*guarded(is_first_thread(kernel), tuple(opening)), Effect("cluster_arrive_relaxed"))
    top = len(leading_prefetches(kernel))
    body = (*kernel.body[:top], *start, *kernel.body[top:first], Effect("cluster_wait"), *kernel.body[first:])
    return replace(kernel, body=body)


def _sends(statement: Statement) -> bool:
    return any(isinstance(each, Effect) and each.function == "send" for each in statements((statement,)))


def _assign(pairs: Iterator[tuple[Scalars, Scalars]]) -> Assign:
    """One statement that assigns all the values to all the places, given as pairs of tuples."""
    places, values = zip(*pairs, strict=True)
    return Assign(sum(places, ()), sum(values, ()))


def _warp_reduced(combiner: Combiner, state: Scalars, group: ThreadGroup) -> Scalars:
    """The components of an accumulator, reduced over the group's lanes by shuffles."""

    def across_lanes(name: str, x: Scalar) -> Scalar:
        return node("warp_reduce", (x,), x.dtype, (name, group.lanes, group.lane_stride))

    combined = tuple(map(across_lanes, combiner.ops, state))
    if combiner.rebase is None:
        return combined
    return *combined[:-1], across_lanes(combiner.ops[-1], combiner.rebase(state, combined[:-1]))


def _block_reduce(
    reduction: BlockReduce, group: ThreadGroup, number: int, enclosing: tuple[Scalar, ...]
) -> Iterator[Statement]:
    """The statements of one block reduction. `number` names its buffers, and `enclosing` are the loops around it."""
    accumulators = reduction.accumulators

    def warp_reduce(lanes: int) -> Assign:
        among = replace(group, lanes=lanes)
        return _assign((state, _warp_reduced(combiner, state, among)) for combiner, state in accumulators)

    # First, each warp reduces its own lanes to a partial result.
    if group.lanes > 1:
        yield from loops(reduction.loops, (warp_reduce(group.lanes),))
    if group.partials == 1:
        return

    # Second, it publishes that in shared memory. Inside a loop, double buffering makes one barrier an iteration enough.
    iteration, buffers = flatten(enclosing, [index.args[0] for index in enclosing]), as_index(2 if enclosing else 1)
    extents = [*(index.args[0] for index in reduction.loops), as_index(group.partials), as_index(group.count)]

    def slot(x: Scalar, partial: Scalar) -> Scalar:
        dtype = DataType.Int32 if x.dtype.itemsize == 1 else x.dtype
        buffer = Buffer(f"parts{number}_{x.attr.name}", dtype, SHARED, buffers * product(extents))
        return load(buffer, flatten((iteration % 2, *reduction.loops, partial, group.index), [buffers, *extents]))

    own = {slot(x, group.partial): x for _, state in accumulators for x in state}
    publish = Assign(tuple(own), tuple(cast(x, place.dtype) for place, x in own.items()))
    if group.blocks == 1:
        yield from guarded(less(group.lane, 1), loops(reduction.loops, (publish,)))
        yield BARRIER
    else:  # The lanes share the work of sending it to every block of the cluster.
        mailbox = Buffer(f"mailboxes{number}", DataType.UInt64, SHARED, buffers), iteration % 2
        peers = variable("peer", ceil_divide(as_index(group.blocks), group.lanes))
        peer = peers * group.lanes + group.lane
        pairs = zip(publish.places, publish.values, strict=True)
        sends = tuple(Effect("send", (*mailbox, peer, place.attr, place.args[0], value)) for place, value in pairs)
        yield from loops([peers, *reduction.loops], guarded(less(peer, group.blocks), sends))
        expected_bytes = product(extents) * sum(place.dtype.itemsize for place in own)
        yield Effect("receive", (*mailbox, iteration // 2, expected_bytes, group.is_first_thread))

    # Third, each warp that needs the result combines all the partial results.
    is_online = any(combiner.rebase for combiner, _ in accumulators)
    most_serial = 1 if is_online else MAX_SERIAL_PARTIALS // (2 if reduction.loops else 1)
    lanes = min(group.lanes, next_power_of_two(group.partials)) if group.partials > most_serial else 1
    serial = variable("part", ceil_divide(as_index(group.partials), lanes))
    partial = serial * lanes + group.lane % lanes
    clear = _assign((state, combiner.identity(x.dtype for x in state)) for combiner, state in accumulators)
    gather = _assign(
        (state, combiner.combine(state, tuple(cast(slot(x, partial), x.dtype) for x in state)))
        for combiner, state in accumulators
    )
    combine = (clear, *loops([serial], guarded(less(partial, group.partials), (gather,))))
    if lanes > 1:
        combine += (warp_reduce(lanes),)
    needs_result = less(group.partial, 1) if reduction.stage.leader_only else TRUE
    yield from guarded(needs_result, loops(reduction.loops, combine))
