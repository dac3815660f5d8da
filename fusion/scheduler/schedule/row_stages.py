"""Builds the stages of a kernel that reduces or scans, on a nest that its scheduler has shaped.

A *held* row is loaded into registers once, and every pass reads it there. A *streamed* row has a serial loop, and each
pass loads it again, a chunk at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.scalar import Scalar
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.blockwise import block_stages
from fusion.scheduler.schedule.buffers import Buffer, read
from fusion.scheduler.schedule.computes import Accumulate, Combiner, Compute, Define, PrefixScan, Store
from fusion.scheduler.schedule.nest import BLOCKS, IN_THREAD, Nest, ParallelType
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.schedule.stages import Stage


class Staging:
    def __init__(self, formulas: Formulas, nest: Nest) -> None:
        self.formulas, self.nest = formulas, nest
        self.passes = RowPasses(formulas)
        along_row = nest.descendants(formulas.columns)
        self.reduced = along_row - (set(nest.bound_to(*BLOCKS)) - set(nest.bound_to(ParallelType.cluster)))
        self.chunk = along_row.intersection(nest.bound_to(*IN_THREAD)) - set(nest.bound_to(ParallelType.serial))
        self.row_nest = nest.without(self.reduced)
        self.in_serial_loop = max((nest.axes.index(axis) + 1 for axis in nest.bound_to(ParallelType.serial)), default=0)
        self._kept: dict[Scalar, Scalar] = {}
        self._count = 0

    def held(self, *, keep_work: bool) -> list[Stage]:
        """If `keep_work`, costly values stay in registers between passes. Otherwise only what was loaded does."""
        passes, position = self.passes, self.in_serial_loop
        computes = [*self.formulas.row_reductions, *passes.last_pass]
        loads = passes.element_loads(computes, major=True)
        work = passes.repeated_work() if keep_work else []
        stages = list(self._keep("tile", loads, self.nest, position, keep_packed=not keep_work))
        if position:
            # Threads that walk many rows load what all rows share just once.
            common = [x for x in passes.element_loads(computes, major=False) if x not in loads]
            any_row = self.nest.without(self.nest.bound_to(ParallelType.serial))
            stages += self._keep("common", common, any_row, position=0, keep_packed=True)
        for number in range(passes.reducing + 1):
            stages += self._row_values(number, position)
            stages += self._keep("work", [x for x in work if passes.first[x] == number], self.nest, position)
            stages += self._reduce(passes.totals(number), position, in_chunks=False)
        return stages + list(self._finish())

    def streamed(self) -> list[Stage]:
        passes = self.passes
        stages: list[Stage] = []
        for number in range(passes.reducing + 1):
            stages += self._row_values(number, position=0)
            stores = passes.early_stores if number == 0 else ()
            loads = passes.element_loads([*passes.totals(number), *stores], major=False)
            stages += self._keep("chunk", loads, self.nest, self.in_serial_loop)
            stages += self._reduce(passes.totals(number), position=0, in_chunks=True, stores=stores)
            for loaded in loads:
                del self._kept[loaded]
        return stages + list(self._finish(skipping=passes.early_stores))

    def scanned(self, starts: Sequence[Scalar]) -> list[Stage]:
        """One pass, a chunk at a time, in which each scan goes on from its start."""
        scans, position = self.formulas.scans, self.in_serial_loop
        carries, prefixes = [], []
        for scan, start in zip(scans, starts, strict=True):
            (buffer,), (value,) = scan.buffers, scan.values
            carries.append(Define(replace(buffer, name=f"carry_{buffer.name}"), start))
            prefixes.append(PrefixScan(buffer, value, scan.combiner, carries[-1].buffer))
        loads = self.passes.element_loads([*scans, *self.passes.element_stores], major=True)
        return [
            Stage(self.row_nest, tuple(carries)),
            *self._keep("chunk", loads, self.nest, position),
            Stage(self.nest, self.rewritten(prefixes), position=position, scanned=self.reduced),
            *self._finish(),
        ]

    def rewritten(self, computes: Iterable[Compute]) -> tuple[Compute, ...]:
        """The computes, reading what earlier stages have kept."""
        rewrite = Rewriter(self._kept)
        return tuple(compute.map(rewrite) for compute in computes)

    def _keep(
        self, stem: str, values: Sequence[Scalar], nest: Nest, position: int, *, keep_packed: bool = False
    ) -> Iterator[Stage]:
        if values:
            defines = [Define(Buffer(f"{stem}{self._count + n}", x.dtype), x) for n, x in enumerate(values)]
            stage = Stage(nest, self.rewritten(defines), position=position, keep_packed=keep_packed)
            self._kept.update({define.value: read(define.buffer) for define in defines})
            self._count += len(values)
            yield stage

    def _row_values(self, number: int, position: int) -> Iterator[Stage]:
        values = [x for x in self.passes.row_values if self.passes.first[x] == number]
        return self._keep("row", values, self.row_nest, position)

    def _reduce(
        self, totals: Sequence[Accumulate], position: int, *, in_chunks: bool, stores: Sequence[Store] = ()
    ) -> Iterator[Stage]:
        """One pass. A thread first reduces its chunk by itself if the row is streamed, or if the reduction is online.

        That keeps long sums accurate, and rescales an online result once a chunk instead of once an element.
        """
        if not totals:
            return
        leading, trailing, joins = [], [], []
        for total in self.rewritten(totals):
            assert isinstance(total, Accumulate)
            names, rebase = total.combiner.ops, total.combiner.rebase
            parts = tuple(replace(buffer, name=f"part_{buffer.name}") for buffer in total.buffers)
            plain = len(parts) - (rebase is not None)
            leading.append(Accumulate(parts[:plain], total.values[:plain], Combiner(names[:plain])))
            if rebase is not None:
                term = rebase(total.values, tuple(map(read, parts[:plain])))
                trailing.append(Accumulate(parts[plain:], (term,), Combiner(names[plain:])))
            joins.append(replace(total, values=tuple(map(read, parts))))
        last_pass = self.passes.of(totals[0]) == self.passes.reducing - 1
        leader_only = last_pass and len(stores) == len(self.passes.last_pass)
        if not (in_chunks or trailing):
            yield Stage(self.nest, self.rewritten(totals), self.reduced, position, leader_only)
            return
        for computes in ([*self.rewritten(stores), *leading], trailing):
            if computes:
                yield Stage(self.nest, tuple(computes), self.chunk, self.in_serial_loop)
        yield Stage(self.nest.without(self.chunk), tuple(joins), self.reduced - self.chunk, position, leader_only)

    def _finish(self, skipping: Sequence[Store] = ()) -> Iterator[Stage]:
        if self.passes.row_stores:
            row_nest = self.nest.without(self.nest.descendants(self.formulas.columns))
            yield Stage(
                self.row_nest if self.formulas.row_reductions else row_nest, self.rewritten(self.passes.row_stores)
            )
        rewrite = Rewriter(self._kept)
        stores = [store.map(rewrite) for store in self.passes.element_stores if store not in skipping]
        if self.formulas.blockwise:
            inside = frozenset(self.nest.bound_to(ParallelType.block_x, ParallelType.vectorize))
            per_vector = min(map(self.nest.axes.index, inside))
            shapes = [blocks.map(rewrite) for blocks in self.formulas.blockwise]
            yield from block_stages(shapes, stores, self.nest, lambda _: inside, per_vector)
        elif stores:
            yield Stage(self.nest, tuple(stores))
