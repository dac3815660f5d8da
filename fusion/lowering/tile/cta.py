"""`Cta`: the builder through which a tile program says what one thread block does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import NamedTuple

from fusion.ir.arithmetic import cast
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import TRUE, ZERO, Scalar, as_index, node, variable
from fusion.lowering.tile.builder import Builder
from fusion.lowering.tile.fragments import BFragment, Element, ElementFunction, Fragment, RowFragment, TiledMma
from fusion.lowering.tile.multicast import ALONE, Multicast
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.lowering.tile.statements import (
    Copy,
    ElementLoops,
    LoadOperand,
    Map,
    Mma,
    Operand,
    ReduceRows,
    TileError,
    accumulates_at,
)
from fusion.scheduler.access import ceil_div, round_up
from fusion.scheduler.atoms import ACCUMULATOR, Atoms, CopyAtom
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import Buffer, load
from fusion.scheduler.schedule.computes import Combiner


class RowReduction(NamedTuple):
    total: RowFragment
    combiner: Combiner
    value: ElementFunction


class Cta(Builder):
    """The first `consumer_warps` warps multiply. The other `producer_warps` warps load. With none, all load."""

    def __init__(self, atoms: Atoms, consumer_warps: int, producer_warps: int = 0) -> None:
        super().__init__()
        self.atoms, self.consumer_warps = atoms, consumer_warps
        # `setmaxnreg` works on whole warpgroups, and only pays if there are several consumers to share what it frees.
        self.moves_registers = producer_warps > 0 and consumer_warps > atoms.mma_ss.warps
        self.warps = consumer_warps + (atoms.mma_ss.warps if self.moves_registers else producer_warps)
        self.thread = variable("tx", WARP * self.warps)
        self.lane = self.thread % WARP
        self.warp = variable("warp", consumer_warps)
        """The index of a consumer warp. Producers have none."""
        self.setup = Builder()
        """What one thread does before any warp starts its role, such as initialising mbarriers."""
        self.signals_other_ctas = False
        """True if an mbarrier gets arrivals from other CTAs, so that the whole cluster must be set up first."""

    @property
    def warpgroup(self) -> Scalar:
        """The index of a consumer's warpgroup."""
        return self.warp // self.atoms.mma_ss.warps

    def elect_one(self) -> AbstractContextManager[None]:
        """Runs its body in one lane of the warp."""
        return self.when(node("intrinsic", (), DataType.Bool, "elect_one"))

    def sync_warp(self) -> None:
        self.call("sync_warp")

    def named_barrier(self, number: Scalar | int, warps: int, *, waits: bool = True) -> None:
        """Arrives at one of the hardware's barriers for some of the warps. They are numbered from 1 to 15."""
        self.call("named_barrier_sync" if waits else "named_barrier_arrive", number, warps * WARP)

    def ballot(self, name: str, test: Scalar) -> Scalar:
        """A register with one bit for each lane of the warp in which `test` holds."""
        bits = load(self.declare(name, DataType.Int32), ZERO)
        self.assign(bits, node("intrinsic", (test,), DataType.Int32, "ballot"))
        return bits

    def sync_cluster(self) -> None:
        """A barrier for all threads of all CTAs in the cluster."""
        self.call("cluster_arrive")
        self.call("cluster_wait")

    # Fragments

    def tiled_mma(self, warpgroups: int, mma_tiles: int = 1) -> TiledMma:
        return TiledMma(self.atoms.mma_ss, warpgroups, mma_tiles, self.warp, self.lane)

    def warp_tiled_mma(self, warps: int, mma_tiles: int = 1) -> TiledMma:
        """`mma.sync` needs no warpgroup, so any number of warps may divide the rows. Further warps have them again."""
        return TiledMma(replace(self.atoms.mma_ss, warps=warps), 1, mma_tiles, self.warp, self.lane)

    def fragment(self, name: str, mma: TiledMma, columns: int, dtype: DataType = DataType.Float) -> Fragment:
        """Registers for all the rows of a tile, in the accumulator's layout. They start as zeros."""
        each = mma.layout.registers(columns)
        return Fragment(self.declare(name, dtype, mma.mma_tiles * each), mma, mma.layout, mma.mma_tiles, columns, each)

    def subtile_fragment(self, name: str, mma: TiledMma, first: Element, columns: int, dtype: DataType) -> Fragment:
        """Registers for a window of one MMA tile, which starts at `first`."""
        each = mma.layout.registers(columns)
        return Fragment(self.declare(name, dtype, each), mma, mma.layout, 1, columns, each, first=first)

    def a_fragment(self, name: str, accumulator: Fragment, dtype: DataType) -> Fragment:
        """Registers for one k-block of the A that is multiplied into the MMA tiles of `accumulator`."""
        k, dtype = self.atoms.mma_rs.k(dtype), self.atoms.mma_rs.operand_type(dtype)
        layout = self.atoms.mma_rs.a_layout(dtype)
        tiles, each, first = accumulator.mma_tiles, layout.registers(k), Element(accumulator.first.m)
        return Fragment(self.declare(name, dtype, tiles * each), accumulator.mma, layout, tiles, k, each, first=first)

    def b_fragment(self, name: str, rows: int, dtype: DataType) -> BFragment:
        """Registers for one k-block of B. `ldmatrix` fills them 16 rows at a time."""
        k, dtype = self.atoms.mma_rs.k(dtype), self.atoms.mma_rs.operand_type(dtype)
        return BFragment(self.declare(name, dtype, round_up(rows, ACCUMULATOR.rows) * k // WARP), rows, k)

    def row_fragment(
        self,
        name: str,
        mma: TiledMma,
        dtype: DataType = DataType.Float,
        blocks: int = 1,
        block_width: int | None = None,
    ) -> RowFragment:
        """Registers for one value for each row, or for each of its `blocks` of `block_width` columns."""
        each, columns = blocks * mma.layout.rows_per_lane, blocks * (block_width or 0)
        buffer = self.declare(name, dtype, mma.mma_tiles * each)
        return RowFragment(buffer, mma, mma.layout, mma.mma_tiles, columns, each, block_width=block_width)

    def elements(self, fragment: Fragment, *, vectorize: bool = False) -> Iterator[Element]:
        """A loop over the thread's elements of a fragment, for statements that are not a plain `map`."""
        over = self._loops_over(fragment, vectorize)
        with self._within(over.around, *over.indices, over.vector):
            yield over.element

    # Statements

    def copy(
        self,
        atom: CopyAtom | None,
        source: Operand,
        target: Operand,
        barrier: Scalar | None = None,
        multicast: Multicast = ALONE,
        *,
        count: Scalar | None = None,
    ) -> None:
        if atom is None:
            raise TileError("this generation of GPUs has no instruction for the copy")
        self.emit(Copy(atom, source, target, barrier, multicast, count))

    def mma(
        self, accumulator: Fragment, a: SharedTile | Fragment, b: SharedTile | BFragment, *, accumulate: Scalar = TRUE
    ) -> None:
        """Starts `accumulator += a @ b.T`. It belongs inside `mma_group`.

        Where MMAs read only registers, it first loads each k-block of the operands that are in shared memory.
        """
        atom = self.atoms.mma_rs if isinstance(a, Fragment) else self.atoms.mma_ss
        k, m = atom.k(b.dtype), self.fresh_index("m", accumulator.mma_tiles)
        if atom.is_async:
            self.emit(Mma(atom, accumulator, a, b, accumulate, self.fresh_index("k_block", ceil_div(b.columns, k)), m))
            return
        if a.columns != b.columns:
            raise TileError(f"{atom.function} cannot multiply ({a}) by ({b})")
        k = b.columns if isinstance(b, BFragment) else k
        for k_block in self.unrolled("k_block", ceil_div(b.columns, k)):
            if isinstance(a, Fragment):
                left = a.columns_from(k_block * k, k)
            else:
                left = self.a_fragment("a_block", accumulator, a.dtype)
                self.load_operand(left, a.window(column=k_block * k, columns=k))
            if isinstance(b, BFragment):
                right = b
            else:
                right = self.b_fragment("b_block", b.rows, b.dtype)
                self.load_operand(right, b.window(column=k_block * k, columns=k))
            n = self.fresh_index("n", b.rows // accumulator.layout.block_columns)
            half, adds = self.fresh_index("half", k // atom.k(right.dtype)), accumulates_at(accumulate, k_block)
            self.emit(Mma(self.atoms.mma_rs, accumulator, left, right, adds, half, m, n))

    def load_operand(self, target: Fragment | BFragment, source: SharedTile) -> None:
        """Loads one k-block of an operand, for a program that does so ahead of its `mma`."""
        parts = target.mma_tiles if isinstance(target, Fragment) else ceil_div(target.rows, ACCUMULATOR.rows)
        self.emit(LoadOperand(source, target, self.lane, self.fresh_index("part", parts)))

    @contextmanager
    def mma_group(self) -> Iterator[None]:
        """Commits the MMAs of its body as one group. Their registers must not be touched until `mma_wait`."""
        self._order_mmas("wgmma_fence")
        yield
        self._order_mmas("wgmma_commit")

    def mma_wait(self, pending: int) -> None:
        """Waits until at most the latest `pending` groups of MMAs are still running."""
        self._order_mmas(f"wgmma_wait<{pending}>")

    def fence_operand(self, registers: Fragment) -> None:
        """Keeps the C++ compiler from moving any access to a fragment's buffer across this point. It costs nothing."""
        self._order_mmas("fence_operand", registers.buffer)

    def _order_mmas(self, function: str, *arguments: Buffer) -> None:
        """Synchronous MMAs need no fences and no waits."""
        if self.atoms.mma_ss.is_async:
            self.call(function, *arguments)

    def map(self, target: Fragment, value: ElementFunction, *, vectorize: bool = False) -> None:
        """Sets `target[e] = value(e)` for each element. With `vectorize`, adjacent columns share their loads."""
        self.map_all({target: value}, vectorize=vectorize)

    def fill(self, target: Fragment, value: Scalar) -> None:
        self.map(target, lambda _: value)

    def map_all(self, values: Mapping[Fragment, ElementFunction], *, vectorize: bool = False) -> None:
        """Like `map`, for several fragments of one window. All values are computed before any is written."""
        self.emit(_map(values, self._loops_over(next(iter(values)), vectorize)))

    def as_operand(self, name: str, source: Fragment, dtype: DataType) -> Fragment:
        """Rounds an accumulator to `dtype`, as the A operand of a later MMA. No value leaves its thread."""
        if self.atoms.mma_rs.a_layout(dtype) != source.layout:
            raise TileError(f"as an operand, {dtype.name} has another layout than {source.buffer}")
        operand = self.fragment(name, source.mma, source.columns, dtype)
        self.map(operand, lambda e: cast(source[e], dtype), vectorize=True)
        return operand

    def reduce_rows(
        self,
        over: Fragment,
        *reductions: RowReduction,
        producing: Mapping[Fragment, ElementFunction] | None = None,
        vectorize: bool = False,
    ) -> None:
        """Adds the values at the thread's elements of `over` to its totals, after setting the fragments `producing`."""
        each = self._loops_over(over, vectorize)
        totals, combiners, functions = zip(*reductions)
        values = tuple(function(each.element) for function in functions)
        self.emit(ReduceRows(totals, combiners, values, each, _map(producing, each) if producing else None))

    def all_reduce_rows(self, total: RowFragment, op: str) -> None:
        """Joins the totals of the lanes that share a row, and leaves the result in all of them."""
        self.map(total, lambda e: across_row(total, op, e))

    def _loops_over(self, fragment: Fragment, vectorize: bool) -> ElementLoops:
        layout, first, index = fragment.layout, fragment.first, self.fresh_index
        m, i, j = index("m", fragment.mma_tiles), index("i", layout.rows_per_lane), index("j", layout.columns_per_lane)
        if isinstance(fragment, RowFragment):
            block = index("block", fragment.columns // fragment.block_width if fragment.block_width else 1)
            n = block * (fragment.block_width or 0) // layout.block_columns
            return ElementLoops((m, block, i), Element(first.m + m, first.n + n, i))
        if vectorize:
            n = index("n", fragment.columns // layout.block_columns)
            return ElementLoops((m, n, i), Element(first.m + m, first.n + n, i, j), vector=j)
        register = index("r", layout.registers(fragment.columns))
        n, i, j = layout.coordinates(register)
        return ElementLoops((m, register), Element(first.m + m, first.n + n, i, j))


def across_row(total: RowFragment, op: str, element: Element) -> Scalar:
    """The reduction of `total[element]` over the lanes that share the element's row, by warp shuffles."""
    return node("warp_reduce", (total[element],), total.dtype, (op, total.layout.lanes_per_row, 1))


def shuffle_xor(x: Scalar, lane_mask: int) -> Scalar:
    """The `x` of the lane whose number differs from this one's in the bits of `lane_mask`."""
    return node("shuffle", (x, as_index(lane_mask)), x.dtype, "shuffle_xor")


def warp_uniform(x: Scalar) -> Scalar:
    """`x`, on which all lanes agree. After a shuffle, ptxas keeps it in a uniform register, and does not redo it."""
    return node("shuffle", (x, ZERO), x.dtype)


def population_count(bits: Scalar) -> Scalar:
    return node("intrinsic", (bits,), DataType.Index, "population_count")


def lowest_set_bit(bits: Scalar) -> Scalar:
    return node("intrinsic", (bits,), DataType.Index, "lowest_set_bit")


def _map(values: Mapping[Fragment, ElementFunction], over: ElementLoops) -> Map:
    return Map(tuple(values), tuple(value(over.element) for value in values.values()), over)
