"""The GEMV's prologue: every CTA computes all of A into shared memory, in the order that its MMAs read it."""

from __future__ import annotations

from collections.abc import Iterator

from fusion.ir.arithmetic import apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import less, minimum
from fusion.ir.scalar import TRUE, ZERO, Scalar, as_index, constant, find_outermost, node
from fusion.lowering.programs.gemv.unpacking import CHUNK_K, pair_positions
from fusion.lowering.programs.gemv.work import GemvCta, is_steady
from fusion.lowering.simt.kernel import BARRIER
from fusion.lowering.tile.pairs import pair_of
from fusion.scheduler.access import ceil_div, next_power_of_two
from fusion.scheduler.device import WARP
from fusion.scheduler.gemm.vectors import VECTOR_WORDS
from fusion.scheduler.gemv.problem import MMA, MMA_ROWS
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load, read
from fusion.scheduler.schedule.computes import Accumulate, expressions

MOST_CACHED_WORDS = 64
"""The most registers in which a thread keeps A's inputs. With more inputs, each pass over a row loads them again."""
UNROLL = 8
QUAD = MMA.accumulator.lanes_per_row


class Activations:
    """Adjacent threads share a row, and take its chunks in turn."""

    def __init__(self, cta: GemvCta) -> None:
        self._cta, problem = cta, cta.problem
        (self._value,), self._statistics = problem.contraction.a, problem.contraction.statistics
        self._threads = cta.config.threads // next_power_of_two(problem.rows)
        self._row = minimum(cta.thread // self._threads, as_index(problem.rows - 1))
        self._chunks = problem.k_tiles * problem.tile_k // CHUNK_K
        self._passes = ceil_div(self._chunks, self._threads)
        self.run_chunks = problem.tile_k // QUAD // CHUNK_K
        """The number of chunks that a lane multiplies in one k-tile."""
        self._shared = Buffer(
            "activations", DataType.Int32, SHARED, as_index(problem.rows * self._chunks * VECTOR_WORDS)
        )
        self._totals: dict[Scalar, Scalar] = {}
        loads = find_outermost([*expressions(self._statistics), self._value], lambda x: x.op == "load")
        loads = [x for x in loads if problem.contraction.k.index in x.variables and not find_outermost([x], _is_read)]
        self._is_cached = self._passes * CHUNK_K * sum(x.dtype.itemsize for x in loads) <= 4 * MOST_CACHED_WORDS
        self._cached = {x: cta.declare("cached", x.dtype, self._passes * CHUNK_K) for x in loads if self._is_cached}

    def load_inputs(self, *, steady: bool) -> None:
        """Starts the loads of the inputs that are steady, such as a norm's weight, or of all the others."""
        cta = self._cta
        for x, registers in self._cached.items():
            if is_steady([x]) == steady:
                for number in cta.unrolled("part", self._passes):
                    for e in cta.vectorized("e", CHUNK_K):
                        cta.assign(load(registers, number * CHUNK_K + e), cta.at(self._row, k=self._k(number, e))(x))

    def compute(self) -> None:
        """Reduces the rows, and writes A with zeros up to the end of its last k-tile."""
        cta, problem = self._cta, self._cta.problem
        for each in self._statistics:
            self._reduce(each)
        is_rounded = self._value.op == "cast" and self._value.args[0].dtype is DataType.Float
        wide = self._value.args[0] if is_rounded else cast(self._value, DataType.Float)
        for number in self._each_pass():
            values, words = (
                self._evaluate(wide, number, constant(0, wide.dtype)),
                cta.declare("words", DataType.Int32, 4),
            )
            for word, positions in enumerate(pair_positions(problem.weights[0])):
                pair = pair_of(problem.dtype, *(load(values, as_index(each)) for each in positions))
                cta.assign(load(words, as_index(word)), pair)
            run, chunk = self._chunk(number) // self.run_chunks, self._chunk(number) % self.run_chunks
            with (
                cta.when(less(self._chunk(number), self._chunks)),
                cta.when(less(cta.thread, problem.rows * self._threads)),
            ):
                for word_index in cta.vectorized("word", VECTOR_WORDS):
                    place = self._place(run // QUAD, chunk, self._row, run % QUAD) + word_index
                    cta.assign(load(self._shared, place), load(words, word_index))
        cta.emit(BARRIER)

    def fragments(self, k_tile: Scalar, chunk: Scalar) -> list[Buffer]:
        """For each MMA along the rows, the B operands of a chunk. The last row stands in for those past it."""
        cta, rows = self._cta, self._cta.problem.rows
        fragments = [cta.declare("inputs", DataType.Int32, VECTOR_WORDS) for _ in range(0, rows, MMA_ROWS)]
        for number, fragment in enumerate(fragments):
            row = minimum(number * MMA_ROWS + cta.lane // QUAD, as_index(rows - 1))
            for word in cta.vectorized("word", VECTOR_WORDS):
                cta.assign(
                    load(fragment, word), load(self._shared, self._place(k_tile, chunk, row, cta.lane % QUAD) + word)
                )
        return fragments

    def _reduce(self, statistic: Accumulate) -> None:
        """Leaves the total of its row in each thread. Every CTA adds in the same order, and so gets the same bits."""
        cta, (buffer,), combiner = self._cta, statistic.buffers, statistic.combiner
        total, (identity,) = load(cta.declare(buffer.name, buffer.dtype), ZERO), combiner.identity([buffer.dtype])
        cta.assign(total, identity)
        for number in self._each_pass():
            terms = self._evaluate(statistic.values[0], number, identity)
            for e in cta.unrolled("e", CHUNK_K):
                cta.assign(total, combiner.combine((total,), (load(terms, e),))[0])
        cta.assign(total, node("warp_reduce", (total,), total.dtype, (combiner.ops[0], min(self._threads, WARP), 1)))
        if (warps := self._threads // WARP) > 1:
            partials = Buffer(f"{buffer.name}_partials", buffer.dtype, SHARED, as_index(cta.config.warps))
            with cta.when(less(cta.lane, 1)):
                cta.assign(load(partials, cta.warp), total)
            cta.emit(BARRIER)
            cta.assign(total, identity)
            for other in cta.unrolled("other", warps):
                cta.assign(total, combiner.combine((total,), (load(partials, cta.warp // warps * warps + other),))[0])
        self._totals[read(buffer)] = total

    def _evaluate(self, formula: Scalar, number: Scalar, padding: Scalar) -> Buffer:
        """The formula's values in the thread's chunk of a pass, or `padding` past the end of K."""
        cta = self._cta
        values = cta.declare("values", formula.dtype, CHUNK_K)
        for e in cta.vectorized("e", CHUNK_K):
            cached = {x: load(registers, number * CHUNK_K + e) for x, registers in self._cached.items()}
            cta.assign(load(values, e), cta.at(self._row, k=self._k(number, e), known=cached | self._totals)(formula))
        if (is_real := less(self._chunk(number), cta.problem.k // CHUNK_K)) is not TRUE:
            for e in cta.unrolled("e", CHUNK_K):
                cta.assign(load(values, e), apply("where", is_real, load(values, e), padding))
        return values

    def _each_pass(self) -> Iterator[Scalar]:
        cta = self._cta
        return cta.unrolled("part", self._passes) if self._is_cached else cta.loop("part", self._passes, unroll=UNROLL)

    def _chunk(self, number: Scalar) -> Scalar:
        return number * self._threads + self._cta.thread % self._threads

    def _k(self, number: Scalar, e: Scalar) -> Scalar:
        """The last chunk of K stands in for those past it, so that no load waits behind a branch."""
        return minimum(self._chunk(number), as_index(self._cta.problem.k // CHUNK_K - 1)) * CHUNK_K + e

    def _place(self, k_tile: Scalar, chunk: Scalar, row: Scalar, run: Scalar) -> Scalar:
        """The offset of a chunk of a run. Those that a warp reads together are adjacent."""
        return (((k_tile * self.run_chunks + chunk) * self._cta.problem.rows + row) * QUAD + run) * VECTOR_WORDS


def _is_read(x: Scalar) -> bool:
    return x.op == "read"
