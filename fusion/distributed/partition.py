"""Writes out one rank's program, for one set of global shapes.

Which transfers there are, and in what order, follows from those shapes alone. Otherwise ranks would wait for each other
in different collectives.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusion.distributed.local import local_op
from fusion.distributed.overlap import Overlap, Pieces
from fusion.distributed.packing import extents
from fusion.distributed.propagate import Propagation
from fusion.distributed.resharding import Part, Resharder, is_plain_copy
from fusion.distributed.rules import product_links
from fusion.distributed.sharding import Sharding, Share
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.movement import view_base
from fusion.ir.passes.precision import pinned_forms
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import Input, Tensor


class Partition:
    """The values of the program have constant extents. Its scalars are still those of the whole graph."""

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
        self.stages: dict[Tensor, int] = {}
        """The stage that the program has reached where it makes each value."""
        self.last_stage = 0
        self.local_extents: dict[Scalar, set[int]] = defaultdict(set)
        """What this rank has of each extent of the whole graph."""
        self.notes: list[str] = []
        self._pinned = pinned_forms(graph)
        self._resharder = Resharder()
        self._parts: dict[Tensor, dict[Sharding, Part]] = defaultdict(dict)
        self._arguments: set[Tensor] = set()

        for x in graph.nodes:
            if isinstance(x, Input):
                self._keep(x, self._argument(x))
            else:
                self._keep(x, (x in overlaps and self._in_pieces(x, overlaps[x])) or self._in_one(x))
        self.inputs = tuple(self._nearest(x, None).value if isinstance(x, Tensor) else x for x in graph.inputs)
        """None stands for an input of which this rank has no part."""
        self.outputs = tuple(map(self._fetch, (each.value for each in graph.outputs), self.propagation.outputs))
        self.transfers, self.communicates = self._resharder.transfers, self._resharder.communicates

    def _share(self, x: Tensor, sharding: Sharding) -> Share:
        return Share(sharding, self.propagation.shape(x), self.rank)

    def _argument(self, x: Input) -> Part:
        share = self._share(x, self.propagation.sharding(x))
        value = replace(x, shape=extents(share.sizes))
        self._arguments.add(value)
        return Part(share, value if share.is_held else None, -1)

    def _in_one(self, x: Tensor) -> Part:
        strategy = self.propagation.strategies[x]
        operands = list(map(self._fetch, x.tensors, strategy.operands))
        result = self._compute(x, operands, self._share(x, strategy.result))
        self._place(result, max(result.ready, self.last_stage))
        return self._resharder.reshard(result, self.propagation.sharding(x), x, self.last_stage)

    def _compute(self, x: Tensor, operands: Sequence[Part], share: Share) -> Part:
        ready = max([0, *(each.ready for each in operands)])
        if not share.is_held:
            return Part(share, None, ready)
        values = [each.value for each in operands if each.value is not None]
        if is_plain_copy(x) and isinstance(base := view_base(values[0]), Input) and base not in self._arguments:
            return Part(share, values[0], ready)  # What a transfer gives has memory of its own already.
        form = self._pinned.get(x, x)  # A later stage may compute it again, and compare it with this one's maximum.
        return Part(share, local_op(form, values, [each.share for each in operands], share, self.sizes), ready)

    def _in_pieces(self, x: Tensor, overlap: Overlap) -> Part | None:
        """The operands' pieces all set out at once. Each piece of the product then has a stage of its own."""
        strategy, dim = self.propagation.strategies[x], overlap.dim
        target, wanted = self.propagation.sharding(x), list(+self.propagation.wanted[x])
        if target.partial_axes and len(wanted) == 1:
            target = wanted[0]
        link = next((each for each in product_links(x, self.sizes) if each.result == dim), None)
        sources = list(map(self._nearest, x.tensors, strategy.operands))
        cuts = [(strategy.result, dim), (target, dim)]
        for source, taken, own in zip(sources, strategy.operands, link.operands if link else ()):
            cuts += [(source.share.sharding, own), (taken, own)] if own is not None else []
        if link is None or (pieces := Pieces.of(self.sizes(x.shape[dim]), overlap.count, cuts)) is None:
            self.notes.append(f"a product is not cut for overlap, as its dim {dim} has no equal chunks to cut")
            return None

        uncut = [each for each in zip(x.tensors, strategy.operands, link.operands) if each[2] is None]
        shared = {(y, taken): self._fetch(y, taken) for y, taken, _ in uncut}
        now, results = self.last_stage, []
        for number, span in enumerate(pieces.spans):
            operands = [
                shared[y, taken]
                if own is None
                else self._resharder.reshard(pieces.take(part, own, span), taken, y, now)
                for y, part, taken, own in zip(x.tensors, sources, strategy.operands, link.operands)
            ]
            piece = self._compute(x, operands, pieces.share(self._share(x, strategy.result), dim, span))
            piece = replace(piece, ready=max(piece.ready, now) + number)
            self._place(piece, piece.ready)
            results.append(self._resharder.reshard(piece, target, x, piece.ready))
        return pieces.join(results, dim, self._share(x, target))

    def _fetch(self, x: Tensor, target: Sharding) -> Part:
        # Of a partial value, the fullest form that anyone wants comes first, as the others can be sliced from it.
        wanted = +self.propagation.wanted[x] if self.propagation.sharding(x).partial_axes else ()
        for sharding in (*sorted(wanted, key=lambda each: len(each.shards)), target):
            if sharding not in self._parts[x]:
                self._keep(x, self._resharder.reshard(self._nearest(x, sharding), sharding, x, self.last_stage))
        return self._parts[x][target]

    def _nearest(self, x: Tensor, target: Sharding | None) -> Part:
        """With no target, the part that was made first."""
        parts = self._parts[x]
        return parts[min(parts, key=lambda each: self.propagation.cost(x, each, target) if target else 0)]

    def _keep(self, x: Tensor, part: Part) -> None:
        self._parts[x][part.share.sharding] = part
        self._place(part, max(part.ready, self.last_stage))
        if part.share.is_held:
            for extent, size in zip(x.shape, part.share.sizes):
                self.local_extents[extent].add(size)

    def _place(self, part: Part, stage: int) -> None:
        self.last_stage = max(self.last_stage, stage)
        if part.value is not None:
            self.stages.setdefault(part.value, stage)
