"""Builds the stages of a kernel that reduces or scans rows, on a loop nest that its scheduler has shaped.

A *register-cached* row is loaded into registers once, and every row pass reads it there. This is nvFuser's persistent
buffer. A *streamed* row has a serial loop, and each row pass loads it again, a *chunk* in each iteration.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.scalar import Scalar
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.blockwise import blockwise_stages
from fusion.scheduler.schedule.buffers import Buffer, read
from fusion.scheduler.schedule.computes import Accumulate, Combiner, Compute, Define, PrefixScan, Store
from fusion.scheduler.schedule.nest import BLOCKS, IN_THREAD, Nest, ParallelType
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.schedule.stages import Stage


class RowStages:
    """Builds the stages for one set of formulas. Call one of `register_cached`, `streamed` and `scanned`, once."""

    def __init__(self, formulas: Formulas, nest: Nest) -> None:
        self.formulas, self.nest = formulas, nest
        self.passes = RowPasses(formulas)
        along_row = nest.descendants(formulas.columns)
        self.reduced = along_row - (set(nest.bound_to(*BLOCKS)) - set(nest.bound_to(ParallelType.cluster)))
        """The axes along a row that one block or cluster reduces: all but those that are bound to the grid."""
        self.chunk = along_row.intersection(nest.bound_to(*IN_THREAD)) - set(nest.bound_to(ParallelType.serial))
        """The unrolled and vectorised axes along a row. They span a thread's share of one chunk."""
        self.row_nest = nest.without(self.reduced)
        """The nest of a value that is constant along a row."""
        self.in_serial_loop = max((nest.axes.index(axis) + 1 for axis in nest.bound_to(ParallelType.serial)), default=0)
        """The position just inside the innermost serial loop, or 0 if there is none."""
        self._cached: dict[Scalar, Scalar] = {}
        self._count = 0

    def register_cached(self, *, cache_intermediates: bool, cache_rounded: bool = False) -> list[Stage]:
        """Stages that load each row once.

        With `cache_intermediates`, costly values stay in registers too. With `cache_rounded`, so do values that are
        rounded to a narrow float, packed, where they can take the place of the loads that they come from.
        """
        passes, position = self.passes, self.in_serial_loop
        computes = [*self.formulas.row_reductions, *passes.last_pass]
        loads = passes.element_loads(computes, major=True)
        intermediates = passes.shared_intermediates() if cache_intermediates else []
        intermediates = passes.rounded_intermediates() if cache_rounded else intermediates
        stages = list(self._cache("regs", loads, self.nest, position, keep_packed=not cache_intermediates))
        if position:
            # A thread that loops over many rows loads what they all share just once.
            invariant = [x for x in passes.element_loads(computes, major=False) if x not in loads]
            any_row = self.nest.without(self.nest.bound_to(ParallelType.serial))
            stages += self._cache("common", invariant, any_row, position=0, keep_packed=True)
        for number in range(passes.reduction_passes + 1):
            stages += self._row_values(number, position)
            ready = [x for x in intermediates if passes.earliest[x] == number]
            stages += self._cache("temp", ready, self.nest, position, keep_packed=cache_rounded)
            stages += self._reduce(passes.reductions_in(number), position, in_chunks=False)
        return stages + list(self._finish())

    def streamed(self) -> list[Stage]:
        """Stages that load each row again in every row pass."""
        passes = self.passes
        stages: list[Stage] = []
        for number in range(passes.reduction_passes + 1):
            stages += self._row_values(number, position=0)
            stores = passes.early_stores if number == 0 else ()
            loads = passes.element_loads([*passes.reductions_in(number), *stores], major=False)
            stages += self._cache("chunk", loads, self.nest, self.in_serial_loop)
            stages += self._reduce(passes.reductions_in(number), position=0, in_chunks=True, stores=stores)
            for loaded in loads:
                del self._cached[loaded]
        return stages + list(self._finish(skipping=passes.early_stores))

    def scanned(self, starts: Sequence[Scalar], totals: Sequence[Store] = ()) -> list[Stage]:
        """Stages that scan each row in one pass, a chunk at a time.

        Each component of each scan goes on from its entry in `starts`. The stores `totals` come after the pass, and
        read the last results of the scans.
        """
        scans, position = self.formulas.scans, self.in_serial_loop
        carry = {x: replace(x, name=f"carry_{x.name}") for scan in scans for x in scan.buffers}
        carries = [Define(buffer, start) for buffer, start in zip(carry.values(), starts, strict=True)]
        prefixes = [
            PrefixScan(x.buffers, x.values, x.combiner, tuple(map(carry.__getitem__, x.buffers))) for x in scans
        ]
        at_end = Rewriter({read(buffer): read(last) for buffer, last in carry.items()})
        loads = self.passes.element_loads([*scans, *self.passes.element_stores], major=True)
        return [
            Stage(self.row_nest, tuple(carries)),
            *self._cache("chunk", loads, self.nest, position),
            Stage(self.nest, self.rewritten(prefixes), position=position, scanned=self.reduced),
            *self._finish(),
            *(Stage(self.row_nest, (store.map(at_end),)) for store in totals),
        ]

    def rewritten(self, computes: Iterable[Compute]) -> tuple[Compute, ...]:
        """The computes, changed to read the values that earlier stages have cached."""
        rewrite = Rewriter(self._cached)
        return tuple(compute.map(rewrite) for compute in computes)

    def _cache(
        self, stem: str, values: Sequence[Scalar], nest: Nest, position: int, *, keep_packed: bool = False
    ) -> Iterator[Stage]:
        """A stage that computes `values` into registers named after `stem`, for later stages to read."""
        if values:
            defines = [Define(Buffer(f"{stem}{self._count + n}", x.dtype), x) for n, x in enumerate(values)]
            stage = Stage(nest, self.rewritten(defines), position=position, keep_packed=keep_packed)
            self._cached.update({define.value: read(define.buffer) for define in defines})
            self._count += len(values)
            yield stage

    def _row_values(self, number: int, position: int) -> Iterator[Stage]:
        values = [x for x in self.passes.row_values if self.passes.earliest[x] == number]
        return self._cache("row", values, self.row_nest, position)

    def _reduce(
        self, reductions: Sequence[Accumulate], position: int, *, in_chunks: bool, stores: Sequence[Store] = ()
    ) -> Iterator[Stage]:
        """The stages of one row pass. In a streamed row or an online reduction, a thread first reduces its chunk.

        That keeps long sums accurate, and rebases an online result once per chunk instead of once per element.
        """
        if not reductions:
            return
        plain_components, rebased_components, across_threads = [], [], []
        for reduction in self.rewritten(reductions):
            assert isinstance(reduction, Accumulate)
            names, rebase = reduction.combiner.ops, reduction.combiner.rebase
            partials = tuple(replace(buffer, name=f"part_{buffer.name}") for buffer in reduction.buffers)
            count = len(partials) - (rebase is not None)
            plain_components.append(Accumulate(partials[:count], reduction.values[:count], Combiner(names[:count])))
            if rebase is not None:
                term = rebase(reduction.values, tuple(map(read, partials[:count])))
                rebased_components.append(Accumulate(partials[count:], (term,), Combiner(names[count:])))
            across_threads.append(replace(reduction, values=tuple(map(read, partials))))
        last_pass = self.passes.pass_of(reductions[0]) == self.passes.reduction_passes - 1
        leader_only = last_pass and len(stores) == len(self.passes.last_pass)
        if not (in_chunks or rebased_components):
            yield Stage(self.nest, self.rewritten(reductions), self.reduced, position, leader_only)
            return
        for computes in ([*self.rewritten(stores), *plain_components], rebased_components):
            if computes:
                yield Stage(self.nest, tuple(computes), self.chunk, self.in_serial_loop)
        nest = self.nest.without(self.chunk)
        yield Stage(nest, tuple(across_threads), self.reduced - self.chunk, position, leader_only)

    def _finish(self, skipping: Sequence[Store] = ()) -> Iterator[Stage]:
        """The stages of the last row pass, which makes all the stores but `skipping`."""
        if self.passes.row_stores:
            whole_rows = self.nest.without(self.nest.descendants(self.formulas.columns))
            nest = self.row_nest if self.formulas.row_reductions else whole_rows
            yield Stage(nest, self.rewritten(self.passes.row_stores))
        rewrite = Rewriter(self._cached)
        stores = [store.map(rewrite) for store in self.passes.element_stores if store not in skipping]
        if self.formulas.blockwise:
            inside = frozenset(self.nest.bound_to(ParallelType.block_x, ParallelType.vectorize))
            per_vector = min(map(self.nest.axes.index, inside))
            shapes = [blocks.map(rewrite) for blocks in self.formulas.blockwise]
            yield from blockwise_stages(shapes, stores, self.nest, lambda _: inside, per_vector)
        elif stores:
            yield Stage(self.nest, tuple(stores))
