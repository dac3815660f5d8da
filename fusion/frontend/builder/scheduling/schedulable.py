"""The scheduling methods of a tensor handle, and the handles of its axes."""

from __future__ import annotations

import copy
import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fusion.frontend.builder import statements
from fusion.frontend.builder.literals import as_dim, as_int, as_list, wrong_type
from fusion.frontend.builder.recording import TensorVal, Val, current, recorded
from fusion.ir.arithmetic import substitute
from fusion.ir.layout import Layouts
from fusion.ir.ops import REDUCTIONS
from fusion.ir.tensor import Cat, Copy, Input, Pad, Permute, Reduce, Reshape, Slice
from fusion.scheduler.schedule.buffers import GLOBAL, LOCAL, SHARED, MemoryType
from fusion.scheduler.schedule.manual.tensors import Placement
from fusion.scheduler.schedule.nest import Axis, Merge, ParallelType, ScheduleError, Split, results, sources

Handle = TypeVar("Handle", bound="Schedulable")

_OFF_DEVICE = (ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.mesh_z, ParallelType.stream)
_STATEMENTS: dict[type, type[statements.Expr]] = {Split: statements.Split, Merge: statements.Merge}


class LoadStoreOpType(enum.Enum):
    """nvFuser's kinds of copy. Those that are supported are `set`, a plain load and store, and `tma`."""

    set = enum.auto()
    load_matrix = enum.auto()
    cp_async = enum.auto()
    tma = enum.auto()


CacheOp = enum.Enum("CacheOp", ["unspecified", "all_levels", "streaming", "global"])


class IterDomain(Val):
    """One axis of a tensor. Two handles of the same axis are equal."""

    def __init__(self, tensor: Schedulable, axis: Axis) -> None:
        super().__init__(substitute(axis.extent, tensor._recording.manual().extents), tensor._recording)
        self._tensor, self._placement, self._axis = tensor, tensor._placement(), axis

    def extent(self) -> Val:
        return Val(self._value, self._recording)

    def is_reduction(self) -> bool:
        return bool(self._placement.nest.descendants(self._axis) & self._placement.reduced)

    def definition(self) -> statements.Expr | None:
        """The split, merge or swizzle that produced the axis, or None for a root axis."""
        for transform in self._placement.nest.transforms:
            if self._axis in results(transform):
                kind = _STATEMENTS.get(type(transform), statements.Expr)
                before, after = (
                    [*map(self._of_same_tensor, axes)] for axes in (sources(transform), results(transform))
                )
                return kind(type(transform).__name__.lower(), before, {}, after)
        return None

    def parallelize(self, parallel_type: ParallelType) -> None:
        """Binds the axis to threads or blocks, or has it unrolled or vectorised."""
        axes = self._placement.nest.axes
        if self._axis not in axes:
            raise ScheduleError("parallelize: the axis has been transformed since, and is no longer a loop")
        self._tensor._parallelize(axes.index(self._axis), parallel_type)

    def _of_same_tensor(self, axis: Axis) -> IterDomain:
        return IterDomain(self._tensor, axis)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IterDomain) and (self._placement, self._axis) == (other._placement, other._axis)

    def __hash__(self) -> int:
        return hash((self._placement, self._axis))

    def __repr__(self) -> str:
        return f"{'reduced ' * self.is_reduction()}{self._axis.name}[{self._value}]"


@dataclass(frozen=True)
class TensorDomain:
    """A tensor's axes before any transform (`logical`), and now (`loop`)."""

    logical: list[IterDomain]
    loop: list[IterDomain]


class Schedulable(TensorVal):
    """The methods of `TensorView` that schedule it. Each edits the tensor's `Placement`.

    Axis numbers are positions in the current loop domain. That starts as the tensor's dims, and for a reduction it also
    has the reduced ones.
    """

    def axis(self, index: int) -> IterDomain:
        return self.get_loop_domain()[self._position(index)]

    def get_loop_domain(self) -> list[IterDomain]:
        return self._axes(self._placement().nest.axes)

    def get_logical_domain(self) -> list[IterDomain]:
        """The axes as they were before any split, merge or reorder."""
        placement = self._placement()
        return self._axes(axis for axis in placement.nest.roots if placement.nest.descendants(axis))

    def has_root(self) -> bool:
        """True if the tensor is the result of a cat, pad, permute, reshape or slice, whose operand has other axes."""
        placement = self._placement()
        return placement.source is None and isinstance(placement.value, Cat | Pad | Permute | Reshape | Slice)

    def get_root_domain(self) -> list[IterDomain]:
        """The axes of the operand if `has_root`, and otherwise the logical domain."""
        if not self.has_root():
            return self.get_logical_domain()
        operand = self._recording.manual().unscheduled(self._placement().value.source)
        return self._axes(operand.dims)

    def domain(self) -> TensorDomain:
        return TensorDomain(self.get_logical_domain(), self.get_loop_domain())

    @recorded
    def split(self: Handle, axis: int, factor: int, inner_split: bool = True) -> Handle:
        """Splits an axis of extent n into `[ceil(n / factor), factor]`, or the reverse if not `inner_split`."""
        self._editable().split(self._position(axis), as_int(factor, "factor"), inner=inner_split)
        return self

    def inner_split(self: Handle, axis: int, factor: int) -> Handle:
        return self.split(axis, factor)

    def outer_split(self: Handle, axis: int, factor: int) -> Handle:
        return self.split(axis, factor, inner_split=False)

    @recorded
    def merge(self: Handle, axis_o: int, axis_i: int) -> Handle:
        self._editable().merge(self._position(axis_o), self._position(axis_i))
        return self

    @recorded
    def reorder(self: Handle, old2new: Mapping[int, int] | None = None) -> Handle:
        """Moves each axis in `old2new` to its new position. The rest keep their order."""
        self._editable().reorder({self._position(old): self._position(new) for old, new in (old2new or {}).items()})
        return self

    @recorded
    def rfactor(self: Handle, axes: Sequence[int]) -> Handle:
        """Returns a new producer that reduces only `axes`. This tensor then reduces the rest."""
        return self._handle_for(self._recording.manual().rfactor(self._editable(), [*map(self._position, axes)]))

    @recorded
    def cache_after(
        self: Handle,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
        propagate_allocation_domain: bool = True,
        cached_uses: Sequence[object] = (),
    ) -> Handle:
        """Returns a new copy of this tensor, which its users then read instead."""
        by_tma = _is_tma(op_type, cache_op)
        if cached_uses and set(cached_uses) != {x for x in self._recording.calls if x.result and self in x.inputs()}:
            raise ScheduleError("all of a tensor's users read its copy, so cached_uses cannot leave any out")
        return self._handle_for(self._recording.manual().cache_after(self._editable(), by_tma=by_tma))

    @recorded
    def cache_before(self: Handle, op_type: LoadStoreOpType = LoadStoreOpType.set) -> Handle:
        """Returns a new tensor that takes over the computation. This tensor becomes its copy."""
        by_tma = _is_tma(op_type, CacheOp.unspecified)
        return self._handle_for(self._recording.manual().cache_before(self._editable(), by_tma=by_tma))

    @recorded
    def set_memory_type(self, memory_type: MemoryType) -> None:
        if not isinstance(memory_type, MemoryType):
            raise wrong_type("memory_type", "a MemoryType", memory_type)
        placement = self._editable()
        allowed = (GLOBAL,) if placement.memory is GLOBAL else (LOCAL, SHARED)
        if memory_type not in allowed:
            kind = "an input or an output" if placement.memory is GLOBAL else "an intermediate"
            raise ScheduleError(
                f"{kind} must be in {' or '.join(x.name for x in allowed)} memory, not {memory_type.name}"
            )
        placement.memory = memory_type

    @recorded
    def set_allocation_domain(self, new_allocation_domain: Sequence[IterDomain], new_contiguity: bool) -> None:
        """Lays an intermediate out along these axes, outermost first, whatever becomes of its loops afterwards.

        For an input or an output it only checks the order, which the declaration or `ops.stride_order` decides.
        """
        placement, given = self._placement(), as_list(new_allocation_domain, "new_allocation_domain")
        if not all(isinstance(each, IterDomain) and each._placement is placement for each in given):
            raise wrong_type("new_allocation_domain", "a list of this tensor's axes", given)
        if placement.memory is not GLOBAL:
            placement.allocate([each._axis for each in given])
            return
        nest, x = placement.nest, placement.value
        loops = [loop for each in given for loop in nest.in_order_within(each._axis) if loop in nest.axes]
        wanted = [loop for loop in loops if loop not in placement.reduced and loop not in nest.bound_to(*_OFF_DEVICE)]
        order = x.order if isinstance(x, Input) else Layouts(self._recording.graph().nodes).order(x)
        actual = [loop for dim in order for loop in nest.in_order_within(placement.dims[dim])]
        if not set(loops) >= set(nest.axes) - placement.reduced:
            raise ScheduleError("the allocation domain must cover all of the tensor's axes")
        if list(dict.fromkeys(wanted)) != [each for each in dict.fromkeys(actual) if each in wanted]:
            raise ScheduleError(
                "that is not how the tensor lies in memory: an input lies as it is declared, and an output as "
                "ops.stride_order asks"
            )

    @recorded
    def swizzle(self: Handle, x: int, y: int) -> Handle:
        """Has loop `y` visit its elements in another order for each index of loop `x`: at `y ^ x`, for `y`."""
        self._editable().swizzle(self._position(x), self._position(y))
        return self

    @recorded
    def swizzle1d(self, x: int, parallel_type: ParallelType) -> None:
        raise ScheduleError(
            "every rank takes the chunks of an overlapped matmul in the same order, so they cannot be swizzled"
        )

    @recorded
    def _parallelize(self, position: int, parallel_type: ParallelType) -> None:
        if not isinstance(parallel_type, ParallelType):
            raise wrong_type("parallel_type", "a ParallelType", parallel_type)
        placement = self._editable()
        placement.nest = placement.nest.bind(position, parallel_type)

    def _axes(self, axes: Iterable[Axis]) -> list[IterDomain]:
        return [IterDomain(self, axis) for axis in axes]

    def _placement(self) -> Placement:
        """The tensor's placement in the manual schedule, which the first call creates."""
        if self._parts is not None:
            raise ScheduleError("a complex tensor cannot be scheduled by hand")
        if self._scheduled_as is None:
            # One call of `sum` may record casts and a broadcast too. Its handle schedules the reduction.
            x = self._value
            while self._made_by in REDUCTIONS and x.tensors and not isinstance(x, Reduce | Copy):
                x = x.source
            self._scheduled_as = self._recording.manual().place(x)
        return self._scheduled_as

    def _editable(self) -> Placement:
        """The tensor's placement, for a call that changes it. This marks the program as manually scheduled."""
        if current() is not self._recording:
            raise RuntimeError("the tensor belongs to another definition")
        self._recording.is_scheduled = True
        return self._placement()

    def _position(self, axis: int) -> int:
        return as_dim(axis, len(self._placement().nest.loops))

    def _handle_for(self: Handle, placement: Placement) -> Handle:
        """A new handle of the same value with another placement: a cache or an `rfactor`."""
        handle = copy.copy(self)
        handle._scheduled_as = placement
        return handle


def _is_tma(op_type: LoadStoreOpType, cache_op: CacheOp) -> bool:
    """Whether a copy is TMA's, and not a plain one. Any other kind is refused."""
    for name, value, kind in (("op_type", op_type, LoadStoreOpType), ("cache_op", cache_op, CacheOp)):
        if not isinstance(value, kind):
            raise wrong_type(name, f"a {kind.__name__}", value)
    is_known = op_type in (LoadStoreOpType.set, LoadStoreOpType.tma)
    if not is_known or cache_op not in (CacheOp.unspecified, CacheOp.all_levels):
        asked = cache_op if is_known else op_type
        raise ScheduleError(f"a schedule made by hand copies with plain loads and stores or with TMA, not with {asked}")
    return op_type is LoadStoreOpType.tma
