"""Partitions a graph of global tensors into one rank's ops and transfers, for one set of global shapes.

Which transfers there are, and in what order, follows from those shapes alone. Otherwise ranks would wait for each other
in different collectives.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusion.distributed import attention
from fusion.distributed.local import local_op
from fusion.distributed.overlap import Overlap, Pieces
from fusion.distributed.packing import extents
from fusion.distributed.propagate import Propagation
from fusion.distributed.resharding import LocalTensor, Resharder, is_plain_copy
from fusion.distributed.rules import matmul_loops
from fusion.distributed.sharding import PLAIN, LocalSpec, Sharding
from fusion.ir import primitives
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.movement import view_base
from fusion.ir.passes.precision import pinned_forms
from fusion.ir.scalar import Scalar, constant
from fusion.ir.tensor import Input, ResultOf, Tensor


class Partition:
    """One rank's program. Its tensors have constant extents, and its scalars are still those of the global graph."""

    def __init__(
        self,
        graph: Graph,
        declared: Mapping[Tensor, Sharding],
        overlaps: Mapping[Tensor, Overlap],
        sizes: Evaluator,
        rank: int,
    ) -> None:
        self.graph, self.sizes, self.rank = graph, sizes, rank
        self.propagation = Propagation(graph, declared, sizes)
        self.rounds: dict[Tensor, int] = {}
        """The round that the program has reached where it makes each value."""
        self.last_round = 0
        self.local_extents: dict[Scalar, set[int]] = defaultdict(set)
        """The local sizes that each extent of the global graph has on this rank."""
        self.notes: list[str] = []
        self._pinned = pinned_forms(graph)
        self._resharder = Resharder()
        self._locals: dict[Tensor, dict[Sharding, LocalTensor]] = defaultdict(dict)
        self._arguments: set[Tensor] = set()

        for x in graph.nodes:
            if isinstance(x, Input):
                self._keep(x, self._argument(x))
            elif axes := attention.joined_axes(x, self.propagation.strategies[x].operands):
                self._attention_by_keys(x, axes)
            elif x not in self._locals:
                self._keep(x, (x in overlaps and self._op_in_pieces(x, overlaps[x])) or self._whole_op(x))
        self.inputs = tuple(self._nearest(x, None).value if isinstance(x, Tensor) else x for x in graph.inputs)
        """The local inputs. None stands for a tensor whose mesh this rank is not in."""
        self.outputs = tuple(map(self._resharded, (each.value for each in graph.outputs), self.propagation.outputs))
        self.transfers, self.communicates = self._resharder.transfers, self._resharder.communicates

    def _spec(self, x: Tensor, sharding: Sharding) -> LocalSpec:
        return LocalSpec(sharding, self.propagation.shape(x), self.rank)

    def _argument(self, x: Input) -> LocalTensor:
        spec = self._spec(x, self.propagation.sharding(x))
        value = replace(x, shape=extents(spec.sizes))
        self._arguments.add(value)
        return LocalTensor(spec, value if spec.is_held else None, -1)

    def _whole_op(self, x: Tensor) -> LocalTensor:
        """Reshards the operands of `x` as its strategy asks, computes it, and reshards the result."""
        strategy = self.propagation.strategies[x]
        operands = list(map(self._resharded, x.tensors, strategy.operands))
        result = self._compute(x, operands, self._spec(x, strategy.result))
        self._place(result, max(result.ready, self.last_round))
        return self._resharder.reshard(result, self.propagation.sharding(x), x, self.last_round)

    def _compute(self, x: Tensor, operands: Sequence[LocalTensor], spec: LocalSpec) -> LocalTensor:
        ready = max([0, *(each.ready for each in operands)])
        if not spec.is_held:
            return LocalTensor(spec, None, ready)
        values = [each.value for each in operands if each.value is not None]
        if is_plain_copy(x) and isinstance(base := view_base(values[0]), Input) and base not in self._arguments:
            return LocalTensor(spec, values[0], ready)  # What a transfer gives has memory of its own already.
        pinned = self._pinned.get(x, x)  # A later region may recompute it, and compare it with its maximum.
        return LocalTensor(spec, local_op(pinned, values, [each.spec for each in operands], spec, self.sizes), ready)

    def _attention_by_keys(self, x: Tensor, axes: Sequence[int]) -> None:
        """Attends over this rank's keys, joins the ranks' parts along `axes`, and keeps each result that is used."""
        strategy = self.propagation.strategies[x]
        operands = list(map(self._resharded, x.tensors, strategy.operands))
        call = self._compute(x, operands, self._spec(x, strategy.operands[0]))
        values = [None] * 3 if call.value is None else attention.as_part(call.value)
        rows = replace(call.spec, shape=call.spec.shape[:-1])
        parts = [LocalTensor(spec, value, call.ready) for spec, value in zip((call.spec, rows, rows), values)]
        for part in parts:
            self._place(part, max(part.ready, self.last_round))

        def reshard(local: LocalTensor, target: Sharding, like: Tensor = x) -> LocalTensor:
            return self._resharder.reshard(local, target, like, self.last_round)

        results = {y: y.position if isinstance(y, ResultOf) else 0 for y in self.graph.results_of(x)}
        count = 2 if 1 in results.values() else 1
        joined = list(itertools.islice(attention.joined(parts, axes, strategy.result, reshard), count))
        for y, position in results.items():
            if position < 2:
                local = joined[position]
            else:  # There is no dropout, so its seed and offset mean nothing.
                zeros = primitives.full(y.shape, constant(0, y.dtype))
                local = LocalTensor(self._spec(y, PLAIN), zeros, 0)
            self._keep(y, reshard(local, self.propagation.sharding(y), y))

    def _op_in_pieces(self, x: Tensor, overlap: Overlap) -> LocalTensor | None:
        """Computes a matmul piece by piece, to overlap it with its collectives. Returns None if it cannot be cut.

        The transfers of all the operands' pieces start at once. Each piece of the matmul then takes a round of its own.
        """
        strategy, dim = self.propagation.strategies[x], overlap.dim
        target, wanted = self.propagation.sharding(x), list(+self.propagation.wanted[x])
        if target.partial_axes and len(wanted) == 1:
            target = wanted[0]
        loop = next((each for each in matmul_loops(x, self.sizes) if each.result == dim), None)
        sources = list(map(self._nearest, x.tensors, strategy.operands))
        cuts = [(strategy.result, dim), (target, dim)]
        for source, taken, own in zip(sources, strategy.operands, loop.operands if loop else ()):
            cuts += [(source.spec.sharding, own), (taken, own)] if own is not None else []
        if loop is None or (pieces := Pieces.of(self.sizes(x.shape[dim]), overlap.count, cuts)) is None:
            self.notes.append(f"a matmul is not cut for overlap, as its dim {dim} has no equal chunks to cut")
            return None

        uncut = [each for each in zip(x.tensors, strategy.operands, loop.operands) if each[2] is None]
        shared = {(y, taken): self._resharded(y, taken) for y, taken, _ in uncut}
        current_round, results = self.last_round, []
        for number, span in enumerate(pieces.spans):
            operands = [
                shared[y, taken]
                if own is None
                else self._resharder.reshard(pieces.take(local, own, span), taken, y, current_round)
                for y, local, taken, own in zip(x.tensors, sources, strategy.operands, loop.operands)
            ]
            piece = self._compute(x, operands, pieces.spec(self._spec(x, strategy.result), dim, span))
            piece = replace(piece, ready=max(piece.ready, current_round) + number)
            self._place(piece, piece.ready)
            results.append(self._resharder.reshard(piece, target, x, piece.ready))
        return pieces.join(results, dim, self._spec(x, target))

    def _resharded(self, x: Tensor, target: Sharding) -> LocalTensor:
        """`x` in the sharding `target`. Each sharding of a value is made only once."""
        # A partial value is first reduced to the least sharded form that is wanted, as the others are slices of that.
        wanted = +self.propagation.wanted[x] if self.propagation.sharding(x).partial_axes else ()
        for sharding in (*sorted(wanted, key=lambda each: len(each.shards)), target):
            if sharding not in self._locals[x]:
                self._keep(x, self._resharder.reshard(self._nearest(x, sharding), sharding, x, self.last_round))
        return self._locals[x][target]

    def _nearest(self, x: Tensor, target: Sharding | None) -> LocalTensor:
        """The existing form of `x` that is cheapest to reshard to `target`. With no target, the one made first."""
        made = self._locals[x]
        return made[min(made, key=lambda each: self.propagation.cost(x, each, target) if target else 0)]

    def _keep(self, x: Tensor, local: LocalTensor) -> None:
        self._locals[x][local.spec.sharding] = local
        self._place(local, max(local.ready, self.last_round))
        if local.spec.is_held:
            for extent, size in zip(x.shape, local.spec.sizes):
                self.local_extents[extent].add(size)

    def _place(self, local: LocalTensor, at_round: int) -> None:
        self.last_round = max(self.last_round, at_round)
        if local.value is not None:
            self.rounds.setdefault(local.value, at_round)
