"""Manual schedules, made tensor by tensor. The graph never changes: caches and `rfactor`s exist only here."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import networkx as nx
from networkx.utils import UnionFind

from fusion.ir.graph import Graph
from fusion.ir.printer import op_name
from fusion.ir.scalar import Scalar, symbol
from fusion.ir.tensor import Broadcast, Copy, ExternCall, Input, Permute, Pointwise, Reduce, Scan, Scatter, Tensor
from fusion.scheduler.schedule.buffers import GLOBAL, LOCAL, SHARED, MemoryType
from fusion.scheduler.schedule.nest import Axis, Loop, Nest, ParallelType, ScheduleError, sources


@dataclass(eq=False)
class Placement:
    """The schedule of one tensor: its loops, its memory and its inlining, as an nvFuser `TensorView` holds them.

    A tensor that has no placement is computed wherever it is used.
    """

    value: Tensor
    dims: tuple[Axis, ...]
    """The root axis of each of the value's dims."""
    nest: Nest
    reduces: frozenset[Axis] = frozenset()
    """The axes whose loops it reduces. They need not be loops any more: they may have been split since."""
    source: Placement | None = None
    """The placement that it copies, or whose partial reduction it finishes. If None, it computes `value` itself."""
    memory: MemoryType = LOCAL
    inlined: frozenset[Axis] = frozenset()
    """The axes of the loops that it should share with its users."""
    by_tma: bool = False
    """True if TMA copies it from its `source`: from an input into shared memory, or from there into an output."""
    allocation: tuple[Axis, ...] = ()
    """The axes in whose order it lies in shared memory, outermost first. By default, those are its loops."""

    @property
    def reduced(self) -> frozenset[Axis]:
        """The current loop axes that it reduces."""
        return self.nest.descendants(*self.reduces)

    def split(self, position: int, factor: int, *, inner: bool) -> None:
        if factor <= 0:
            raise ScheduleError(f"the factor must be positive, but is {factor}")
        self._expect_free(position, "split")
        self.nest = self.nest.split(position, factor, inner=inner)

    def merge(self, outer: int, inner: int) -> None:
        if outer == inner:
            raise ScheduleError(f"axis {outer} cannot be merged with itself")
        for position in (outer, inner):
            self._expect_free(position, "merged")
        if (self.nest.axes[outer] in self.reduced) != (self.nest.axes[inner] in self.reduced):
            raise ScheduleError(f"axes {outer} and {inner} cannot be merged, as only one of them is reduced")
        self.nest = self.nest.merge(outer, inner)

    def swizzle(self, x: int, y: int) -> None:
        if x == y:
            raise ScheduleError(f"axis {x} cannot be swizzled by itself")
        for position in (x, y):
            self._expect_free(position, "swizzled")
        if (self.nest.axes[x] in self.reduced) != (self.nest.axes[y] in self.reduced):
            raise ScheduleError(f"axes {x} and {y} cannot be swizzled, as only one of them is reduced")
        if not (extent := self.nest.axes[y].extent).is_constant or extent.value.bit_count() != 1:
            raise ScheduleError(f"the extent of axis {y} must be a constant power of two: split it first")
        self.nest = self.nest.swizzle(x, y)

    def allocate(self, axes: Sequence[Axis]) -> None:
        """Lays the tensor out along `axes`. Each is a loop or an ancestor of loops, and no two overlap."""
        if not all(map(self.nest.has, axes)):
            raise ScheduleError("the allocation domain has an axis that the tensor lost when it was transformed anew")
        cut = Nest.over(*self.nest.roots)
        for transform in self.nest.transforms:
            if set(sources(transform)) <= set(cut.axes).difference(axes):
                cut = cut.transformed(transform)
        if len(set(axes)) < len(axes) or not set(axes) <= set(cut.axes):
            raise ScheduleError("the axes of an allocation domain must not overlap")
        if any(self.nest.descendants(axis) - self.reduced for axis in cut.axes if axis not in axes):
            raise ScheduleError("the allocation domain must cover all of the tensor's axes")
        self.allocation = tuple(axes)

    def reorder(self, moves: Mapping[int, int]) -> None:
        if len(set(moves.values())) < len(moves):
            raise ScheduleError(f"two axes cannot move to one position: {dict(moves)}")
        staying = (old for old in range(len(self.nest.loops)) if old not in moves)
        arriving = {new: old for old, new in moves.items()}
        self.nest = self.nest.reorder(
            arriving[new] if new in arriving else next(staying) for new in range(len(self.nest.loops))
        )

    def transform_like(self, reference: Nest) -> None:
        """Replays the reference's transforms of the axes that both have. Loops that stay keep their bindings."""
        nest = Nest.over(*self.nest.roots)
        for transform in reference.transforms:
            if set(sources(transform)) <= set(nest.axes):
                nest = nest.transformed(transform)
        # The axes that a reduction reduces, those that its `rfactor` does, and its dims must all stay apart.
        groups = [nest.descendants(*axes) for axes in (self.reduces, self.nest.removed)]
        others = nest.descendants(*self.dims)
        if (
            not all(map(nest.covers, self.reduces | self.nest.removed))
            or others & (groups[0] | groups[1])
            or groups[0] & groups[1]
        ):
            raise ScheduleError("a reduction cannot be transformed like the reference: that would mix its axes up")
        nest = nest.without(groups[1])
        places = {axis: place for place, axis in enumerate(reference.axes)}
        bindings = {loop.axis: loop.binding for loop in self.nest.loops}
        ordered = sorted(nest.axes, key=lambda axis: places.get(axis, len(places)))
        self.nest = replace(nest, loops=tuple(Loop(axis, bindings.get(axis, ParallelType.serial)) for axis in ordered))

    def parallelize_like(self, loops: Iterable[Loop]) -> None:
        """Copies the bindings of the loops that both have. Only a tensor that TMA copies takes `ParallelType.tma`."""
        for loop in loops:
            applies = self.by_tma if loop.binding is ParallelType.tma else loop.binding is not ParallelType.serial
            if applies and loop.axis in self.nest.axes:
                self.nest = self.nest.bind(self.nest.axes.index(loop.axis), loop.binding)

    def inline(self, axes: Iterable[Axis]) -> None:
        """Asks to share these loops with the tensor's users. An input is not computed, so it has none to share."""
        if not _is_input(self):
            self.inlined |= frozenset(axes).intersection(self.nest.axes)

    def _expect_free(self, position: int, verb: str) -> None:
        loop = self.nest.loops[position]
        if loop.binding is not ParallelType.serial or loop.axis in self.inlined:
            state = "inlined" if loop.axis in self.inlined else f"bound to {loop.binding.name}"
            raise ScheduleError(f"axis {position} is {state}, so it cannot be {verb}")


class ManualSchedule:
    """The placements of one graph's tensors, and the edits that involve more than one of them."""

    def __init__(self, graph: Graph) -> None:
        self.placements: list[Placement] = []
        self.own: dict[Tensor, Placement] = {}
        """The placement that a tensor's handle names. For an output, it is the one that stores it."""
        self.provider: dict[Tensor, Placement] = {}
        """The placement that a tensor's users read."""
        self.extents: dict[Scalar, Scalar] = {}
        """The graph's extent that each root axis's symbol stands for."""
        self._graph = graph
        self._same_axis = _match_dims(graph)
        self._roots: dict[object, Axis] = {}
        self._propagated: list[tuple[Callable[[Placement], None], Collection[Tensor]]] = []
        """Each action that has been propagated, with the tensors that it reached."""

    def place(self, x: Tensor) -> Placement:
        """The placement of `x`. A new one first receives each earlier propagation that reached `x`."""
        if x not in self._graph.users:
            raise ScheduleError("no output needs this tensor: add the outputs first, and then schedule")
        if x not in self.own:
            self.own[x] = self.provider[x] = self.unscheduled(x)
            self.placements.append(self.own[x])
            for action, reached in self._propagated:
                if x in reached:
                    action(self.own[x])
        return self.own[x]

    def propagate(self, action: Callable[[Placement], None]) -> None:
        """Applies `action` to every placement. A tensor that has none yet receives it when it gets one."""
        for placement in self.everything():
            action(placement)
        self._propagated.append((action, self._graph.users))

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Restores the loops of all the tensors if any one of them refuses a transform."""
        nests = [each.nest for each in self.placements]
        try:
            yield
        except ScheduleError:
            for new in self.placements[len(nests) :]:
                del self.own[new.value], self.provider[new.value]
            del self.placements[len(nests) :]
            for placement, nest in zip(self.placements, nests):
                placement.nest = nest
            raise

    def unscheduled(self, x: Tensor) -> Placement:
        """A new placement with a serial loop for each dim, and for each dim that it reduces."""
        whole, reduced = (x.source, x.dims) if isinstance(x, Reduce) else (x, ())
        roots: list[Axis] = []
        for dim in range(whole.rank):
            root = self._root(self._same_axis[whole, dim], whole.shape[dim])
            roots.append(self._root((whole, dim, "again"), whole.shape[dim]) if root in roots else root)
        dims = tuple(root for dim, root in enumerate(roots) if dim not in reduced)
        memory = GLOBAL if isinstance(x, Input) or any(x is output.value for output in self._graph.outputs) else LOCAL
        return Placement(x, dims, Nest.over(*roots), frozenset(roots) - set(dims), memory=memory)

    def everything(self) -> list[Placement]:
        """The placements so far, and those of all the reductions and outputs, which must each have one."""
        for x in self._graph.nodes:
            if isinstance(x, Reduce) or any(x is output.value for output in self._graph.outputs):
                self.place(x)
        return list(self.placements)

    def propagate_between(
        self, action: Callable[[Placement], None], producers: Collection[Placement], consumer: Placement
    ) -> None:
        """Propagates `action` only along the paths from `producers` to `consumer`, without their ends."""
        placements = self.everything()
        flow: nx.DiGraph[Placement | Tensor] = nx.DiGraph()
        flow.add_nodes_from(placements)
        flow.add_edges_from((self.provider.get(y, y), x) for x in self._graph.nodes for y in x.tensors)
        flow.add_edges_from((each.source or each.value, each) for each in placements)
        after, before = {x for each in producers for x in nx.descendants(flow, each)}, nx.ancestors(flow, consumer)
        reached = (after & before).difference(producers)
        for placement in filter(reached.__contains__, placements):
            action(placement)
        self._propagated.append((action, {x for x in reached if isinstance(x, Tensor)}))

    def finished(self, graph: Graph) -> ManualSchedule:
        """Checks the schedule against the final graph, and returns a copy with every placement that it needs."""
        if graph.outputs != self._graph.outputs:
            raise ScheduleError("an output was added after scheduling began: add all the outputs first")
        unfit = next((x for x in graph.nodes if isinstance(x, ExternCall | Scan | Scatter)), None)
        if unfit is not None:
            raise ScheduleError(f"{op_name(unfit)} cannot be part of a manually scheduled kernel")
        finished = self._copy()._completed()
        for placement in finished.placements:
            _expect_tma_is_consistent(placement)
            if placement.allocation:
                placement.allocate(placement.allocation)
        return finished

    def _copy(self) -> ManualSchedule:
        copies = {each: replace(each) for each in self.placements}
        for duplicate in copies.values():
            duplicate.source = duplicate.source and copies[duplicate.source]
        other = copy.copy(self)
        other.placements, other.extents, other._roots = [*copies.values()], dict(self.extents), dict(self._roots)
        other.own, other.provider = ({x: copies[y] for x, y in each.items()} for each in (self.own, self.provider))
        return other

    def _completed(self) -> ManualSchedule:
        """Places the outputs and reductions that the user left alone, and inlines them fully."""
        touched = list(self.placements)
        for placement in self.everything()[len(touched) :]:
            # A result that is only cast or broadcast on its way out follows the reduction that it comes from.
            x = placement.value
            while (
                isinstance(x, Pointwise | Broadcast | Copy) and len(x.tensors) == 1 and self.own.get(x) not in touched
            ):
                x = x.source
            if isinstance(x, Reduce) and self.own[x] in touched:
                placement.transform_like(self.own[x].nest)
                placement.parallelize_like(self.own[x].nest.loops)
                self.own[x].inlined |= set(self.own[x].nest.axes)
            placement.inlined = frozenset(placement.nest.axes)
        return self

    def cache_after(self, placement: Placement, *, by_tma: bool = False) -> Placement:
        x = placement.value
        if by_tma and not _is_input(placement):
            raise ScheduleError("TMA loads only inputs")
        readers = [each for each in self.placements if each.source is placement]
        if not readers and not self._graph.users.get(x):
            raise ScheduleError("the tensor has no user to read a copy of it")
        if placement.inlined:
            raise ScheduleError("the tensor has been inlined: make its caches first")
        if any(reader.reduces for reader in readers):
            raise ScheduleError("a partial reduction is in registers already, and cannot be copied")
        cache = Placement(x, placement.dims, Nest.over(*placement.dims), source=placement, by_tma=by_tma)
        for reader in readers:
            reader.source = cache
        if self.provider[x] is placement:
            self.provider[x] = cache
        self.placements.append(cache)
        return cache

    def cache_before(self, placement: Placement, *, by_tma: bool = False) -> Placement:
        if _is_input(placement):
            raise ScheduleError("an input is not computed, so nothing can come before it")
        if by_tma and placement.memory is not GLOBAL:
            raise ScheduleError("TMA stores only outputs")
        if placement.inlined:
            raise ScheduleError("the tensor has been inlined: make its caches first")
        producer = self._add_producer(placement, placement.reduced)
        placement.by_tma = by_tma
        return producer

    def rfactor(self, placement: Placement, positions: Collection[int]) -> Placement:
        axes = frozenset(placement.nest.axes[position] for position in positions)
        if not axes or not axes < placement.reduced:
            reduced = [position for position, axis in enumerate(placement.nest.axes) if axis in placement.reduced]
            raise ScheduleError(
                f"the axes must be some, and not all, of the reduced ones {reduced}, but are {list(positions)}"
            )
        if placement.inlined:
            raise ScheduleError("the tensor has been inlined: factor it first")
        return self._add_producer(placement, axes)

    def _add_producer(self, placement: Placement, axes: frozenset[Axis]) -> Placement:
        """A new producer that takes over the placement's computation, and reduces `axes` for it."""
        producer = replace(placement, reduces=axes, memory=LOCAL)
        placement.source, placement.reduces = producer, placement.reduced - axes
        placement.nest = placement.nest.without(axes)
        self.placements.append(producer)
        return producer

    def _root(self, identity: object, extent: Scalar) -> Axis:
        """The root axis of a set of matched dims. A run-time extent gets a symbol of its own."""
        if identity not in self._roots:
            name = f"axis{len(self._roots)}"
            stand_in = extent if extent.is_constant else symbol(f"{name}.extent", low=0)
            self._roots[identity], self.extents[stand_in] = Axis(name, stand_in), extent
        return self._roots[identity]


def _is_input(placement: Placement) -> bool:
    return isinstance(placement.value, Input) and placement.source is None


def _expect_tma_is_consistent(placement: Placement) -> None:
    """A tensor has axes that are bound to TMA if and only if TMA copies it, between global and shared memory."""
    has_box, source = bool(placement.nest.bound_to(ParallelType.tma)), placement.source
    if not placement.by_tma or source is None:
        if has_box:
            raise ScheduleError(
                "an axis is bound to ParallelType.tma, but TMA does not copy its tensor. Bind those of the tensor that "
                "cache_after(LoadStoreOpType.tma) returns, or of the output after cache_before(LoadStoreOpType.tma)"
            )
    elif (source.memory, placement.memory) != ((GLOBAL, SHARED) if _is_input(source) else (SHARED, GLOBAL)):
        raise ScheduleError(
            f"TMA copies between an input or an output and shared memory, not from {source.memory.name} to "
            f"{placement.memory.name} memory: call set_memory_type(MemoryType.shared) on the cache next to that tensor"
        )
    elif not has_box:
        raise ScheduleError("TMA copies a tensor, but none of its axes is bound to ParallelType.tma")


def _match_dims(graph: Graph) -> UnionFind[tuple[Tensor, int]]:
    """Joins the `(tensor, dim)` pairs that an op runs through together, so that they can share loops."""
    same: UnionFind[tuple[Tensor, int]] = UnionFind()
    for x in graph.nodes:
        match x:
            case Pointwise() | Copy():
                pairs = [((operand, dim), dim) for operand in x.tensors for dim in range(x.rank)]
            case Permute():
                pairs = [((x.source, old), new) for new, old in enumerate(x.dims)]
            case Broadcast():
                pairs = [
                    ((x.source, old), new) for old, new in enumerate(x.dims) if x.source.shape[old] is x.shape[new]
                ]
            case Reduce():
                remaining = (dim for dim in range(x.source.rank) if dim not in x.dims)
                pairs = [((x.source, old), new) for new, old in enumerate(remaining)]
            case _:
                pairs = []
        for operand_dim, dim in pairs:
            same.union(operand_dim, (x, dim))
    return same
