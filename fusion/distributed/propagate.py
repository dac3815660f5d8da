"""Sharding propagation: decides on which mesh, and by which rule along each axis, every op runs.

A forward pass moves no data until an op needs it. A backward pass then knows what each value's users want. It shards
what they would slice, and moves each collective up to where it is smallest.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fusion.distributed import attention
from fusion.distributed.mesh import EVERYWHERE, Mesh
from fusion.distributed.rules import OpOnAxis, Rule, is_matmul
from fusion.distributed.sharding import PLAIN, REPLICATED, LocalShape, Partial, Placement, Shard, Sharding, Sizes
from fusion.distributed.transforms import reshard_cost
from fusion.ir.evaluate import Evaluator
from fusion.ir.extern import sdpfa
from fusion.ir.graph import Graph
from fusion.ir.movement import VIEWS
from fusion.ir.tensor import Broadcast, Copy, Input, MultiResult, Pointwise, Reduce, ResultOf, Tensor


@dataclass(frozen=True)
class Strategy:
    """The shardings in which an op takes its tensor operands and gives its result. It is a rule for each axis."""

    operands: tuple[Sharding, ...]
    result: Sharding


class Propagation:
    """Chooses a strategy for every op of a graph.

    A `declared` value has its sharding whatever that costs. An input that is not declared is a plain tensor.
    """

    def __init__(self, graph: Graph, declared: Mapping[Tensor, Sharding], sizes: Evaluator) -> None:
        self.graph, self.sizes = graph, sizes
        self.strategies: dict[Tensor, Strategy] = {}
        self.wanted: dict[Tensor, Counter[Sharding]] = defaultdict(Counter)
        """The shardings that ops and outputs take each value in, each with its number of users."""
        self._declared = declared
        self._uses = Counter(x for each in graph.nodes for x in set(each.tensors))
        self._uses.update({output.value for output in graph.outputs})
        self._cost_factors: dict[Tensor, float] = {}

        computed = [x for x in graph.nodes if not isinstance(x, Input | ResultOf)]
        for x in computed:
            self._choose(x, self._mesh_of_operands(x), is_final=False)
        self.outputs = tuple(self._of_output(output.value, output.target) for output in graph.outputs)
        for output, sharding in zip(graph.outputs, self.outputs):
            self.wanted[output.value][sharding] += 1
        for x in reversed(computed):
            self._choose(x, self._mesh_of_users(x), is_final=True)

    def sharding(self, x: Tensor) -> Sharding:
        """The sharding in which the users of `x` find it."""
        return self._declared.get(x) or (PLAIN if isinstance(x, Input) else self.strategies[x].result)

    def shape(self, x: Tensor) -> Sizes:
        return self.sizes.all(x.shape)

    def cost(self, x: Tensor, source: Sharding, target: Sharding) -> float:
        return 0 if source == target else reshard_cost(source, target, self.shape(x), x.dtype.itemsize)

    def _mesh_of_operands(self, x: Tensor) -> Mesh:
        meshes = [mesh for each in _by_precedence(x) if (mesh := self.sharding(each).mesh) != EVERYWHERE]
        # A reduction runs where its operand is, so that only the result travels.
        if x in self._declared and not (meshes and isinstance(x, Reduce)):
            return self._declared[x].mesh
        return meshes[0] if meshes else EVERYWHERE

    def _mesh_of_users(self, x: Tensor) -> Mesh:
        """The mesh of `x`. A value that comes from plain tensors alone is computed on its users' mesh."""
        mesh, meshes = self.strategies[x].result.mesh, list(dict.fromkeys(each.mesh for each in +self.wanted[x]))
        return meshes[0] if mesh == EVERYWHERE and len(meshes) == 1 else mesh

    def _of_output(self, x: Tensor, target: int | None) -> Sharding:
        """An output's sharding. Unless that is declared, it is not partial, and has no blocks unknown to the caller."""
        if target is not None:
            home = self.graph.inputs[target]
            assert isinstance(home, Tensor)
            return self._declared.get(home) or Sharding.whole(self.sharding(x).mesh)
        found = self.sharding(x)
        if x in self._declared and not found.partial_axes:
            return found
        left, placements = LocalShape(self.shape(x)), []
        for each, num_ranks in zip(found.placements, found.mesh.shape):
            plain = replace(each, chunk=None) if isinstance(each, Shard) and self._is_known(x, each) else REPLICATED
            placements.append(plain if left.fits(plain, num_ranks) else REPLICATED)
            left = left.cut(placements[-1], num_ranks)
        return Sharding(found.mesh, tuple(placements))

    def _is_known(self, x: Tensor, shard: Shard) -> bool:
        """True if the shard has no blocks, or the same blocks as a declared tensor with a dim of this extent."""
        declared = (
            (y.shape[cut.dim], cut.blocks) for y, each in self._declared.items() for cut in each.shards.values()
        )
        return shard.blocks == 1 or (x.shape[shard.dim], shard.blocks) in declared

    def _choose(self, x: Tensor, mesh: Mesh, *, is_final: bool) -> None:
        """Picks the cheapest strategy for `x`, and updates what is wanted of its operands."""
        if x in self.strategies:
            for operand, sharding in zip(x.tensors, self.strategies[x].operands):
                self.wanted[operand][sharding] -= 1
        results = self.graph.results_of(x)
        wanted = [each for result in results if result.rank == x.rank for each in self._targets(result)]
        options = list(self._strategies(x, mesh, wanted))
        best = min(options, key=lambda each: self._score(x, each, wanted, is_final)) if options[1:] else options[0]
        self.strategies[x] = best
        for operand, sharding in zip(x.tensors, best.operands):
            self.wanted[operand][sharding] += 1
        # A node with several results is never resharded itself: only its results are.
        for result in results if isinstance(x, MultiResult) else ():
            self.strategies[result] = Strategy((best.result,), _sharding_of(result, best))

    def _targets(self, x: Tensor) -> list[Sharding]:
        return [self._declared[x]] if x in self._declared else list(+self.wanted[x])

    def _strategies(self, x: Tensor, mesh: Mesh, wanted: Collection[Sharding]) -> Iterator[Strategy]:
        """Every combination of candidate rules, one for each axis of the mesh."""
        given = [self._seen_from(operand, mesh) for operand in x.tensors]
        ends = [each.placements for each in wanted if each.mesh.shape == mesh.shape]
        changes_mesh = any(self.sharding(operand).mesh not in (mesh, EVERYWHERE) for operand in x.tensors)

        def extend(op: OpOnAxis, chosen: tuple[Rule, ...]) -> Iterator[tuple[Rule, ...]]:
            if (axis := len(chosen)) == mesh.ndim:
                yield chosen
                return
            here = [each[axis] for each in given]
            rules = op.rules(here, [each[axis] for each in ends])
            for rule in rules if changes_mesh else _without_waste(x, here, rules):
                yield from extend(op.after(rule, num_ranks[axis + 1]), (*chosen, rule))

        num_ranks = (*mesh.shape, 1)
        whole = tuple(LocalShape(self.shape(each)) for each in x.tensors)
        for rules in extend(OpOnAxis(x, self.sizes, num_ranks[0], whole, LocalShape(self.shape(x))), ()):
            operands = (Sharding(mesh, tuple(rule.operands[at] for rule in rules)) for at in range(len(given)))
            yield Strategy(tuple(operands), Sharding(mesh, tuple(rule.result for rule in rules)))

    def _seen_from(self, x: Tensor, mesh: Mesh) -> tuple[Placement, ...]:
        """The placements that a user may take over. A partial value with several users is reduced once for them all."""
        sharding = self.sharding(x)
        if sharding.mesh.shape != mesh.shape:
            return (REPLICATED,) * mesh.ndim
        is_shared = self._uses[x] > 1 or sharding.mesh != mesh
        return (sharding.placed(sharding.partial_axes, REPLICATED) if is_shared else sharding).placements

    def _score(self, x: Tensor, strategy: Strategy, wanted: Sequence[Sharding], is_final: bool) -> tuple[float, ...]:
        """The sort key of a strategy. The smallest wins."""
        result = strategy.result
        operand_costs = {each: self._operand_cost(*each) for each in zip(x.tensors, strategy.operands)}
        before = sum(operand_costs.values())
        after = sum(self._result_cost(y, _sharding_of(y, strategy), self._targets(y)) for y in self.graph.results_of(x))
        if axes := attention.joined_axes(x, strategy.operands):
            after += attention.join_cost(self.shape(x), axes, strategy.operands[0], result)
        # A sequence is sharded because it is too long for one rank, so its keys are not gathered even if that is cheap.
        gathers_keys = sdpfa.is_sdpfa(x) and attention.gathers_keys(
            x, [*map(self.sharding, x.tensors)], strategy.operands, self.sizes
        )
        # A matmul's second operand is the weight. It moves only to give the very result that was declared.
        moves_weight = is_matmul(x) and operand_costs[x.tensors[1], strategy.operands[1]] > 0
        # At equal cost a partial sum is reduced early, which leaves the rest of its chain to fuse with what follows.
        partials = len(result.partial_axes) if is_final else -len(result.partial_axes)
        return (
            gathers_keys or (moves_weight and result != self._declared.get(x)),
            before + after,
            any(self.sharding(each).partial_axes for each in x.tensors) and is_final and partials,
            before,
            -len(result.shards) if result in wanted or not is_final else 1,
            partials,
        )

    def _operand_cost(self, x: Tensor, target: Sharding) -> float:
        """The cost of having `x` in one more sharding."""
        sources = (self.sharding(x), *+self.wanted[x])
        return min(self.cost(x, source, target) for source in sources) * self._cost_factor(x)

    def _result_cost(self, x: Tensor, source: Sharding, targets: Sequence[Sharding]) -> float:
        """The cost of resharding `x` from `source` to all the targets, each from the nearest form made so far."""
        total, sources = 0.0, [source]
        for target in sorted(targets, key=lambda each: len(each.shards)):
            total += min(self.cost(x, each, target) for each in sources)
            sources.append(target)
        return total

    def _cost_factor(self, x: Tensor) -> float:
        """A discount on resharding a broadcast, because its smaller source can be resharded in its place."""
        if x not in self._cost_factors:
            source = x
            while source not in self._declared and (isinstance(source, Broadcast) or _is_cast(source)):
                source = source.source
            is_smaller = math.prod(self.shape(source)) < math.prod(self.shape(x))
            self._cost_factors[x] = 0.5 if is_smaller else 1
        return self._cost_factors[x]


def _sharding_of(result: Tensor, strategy: Strategy) -> Sharding:
    """The sharding that a node with this strategy gives one of its results. Only attention has several."""
    if not isinstance(result, ResultOf):
        return strategy.result
    return attention.result_sharding(result.source, result.position, strategy.operands, strategy.result)


def _without_waste(x: Tensor, given: Sequence[Placement], rules: list[Rule]) -> list[Rule]:
    """Keeps only the rules that need no communication, if an op with real work and a sharded operand has any."""
    if isinstance(x, (*VIEWS, Copy)) or _is_cast(x) or not any(isinstance(each, Shard) for each in given):
        return rules
    free = [rule for rule in rules if all(old in (new, REPLICATED) for old, new in zip(given, rule.operands))]
    return [rule for rule in free if not any(isinstance(each, Partial) for each in rule.operands)] or rules


def _by_precedence(x: Tensor) -> Sequence[Tensor]:
    return (x.tensors[1], *x.tensors) if is_matmul(x) else x.tensors


def _is_cast(x: Tensor) -> bool:
    return isinstance(x, Pointwise) and x.op == "cast"
