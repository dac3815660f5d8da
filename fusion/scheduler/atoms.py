"""The tensor-core and copy instructions of a GPU generation, as data. CUTLASS calls such an instruction an atom.

Schedulers read an atom's shape to enumerate tile sizes, and the tile layer reads its layout to index registers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import GLOBAL, LOCAL, SHARED, MemoryType


@dataclass(frozen=True)
class FragmentLayout:
    """Which lane of a warp, and which of its registers, holds each element of a matrix.

    The matrix is a row of equal blocks, numbered by `n`. In each block, a lane holds element `(i, j)` for each of its
    rows `i` and each of its adjacent columns `j`. An accumulator's blocks are 16 x 8, with these lanes:

        columns     0 1   2 3   4 5   6 7
        row 0        0     1     2     3       i = 0
        row 1        4     5     6     7
        ...
        row 8        0     1     2     3       i = 1
        ...
        row 15      28    29    30    31
    """

    columns_per_lane: int
    rows_per_lane: int = 2
    lanes_per_row: int = 4
    """The PTX manual calls these lanes a quad."""

    @property
    def rows(self) -> int:
        return WARP // self.lanes_per_row * self.rows_per_lane

    @property
    def block_columns(self) -> int:
        return self.lanes_per_row * self.columns_per_lane

    def row(self, lane: Scalar, i: Scalar) -> Scalar:
        return i * (WARP // self.lanes_per_row) + lane // self.lanes_per_row

    def column(self, lane: Scalar, n: Scalar, j: Scalar) -> Scalar:
        return n * self.block_columns + lane % self.lanes_per_row * self.columns_per_lane + j

    def register(self, n: Scalar, i: Scalar, j: Scalar) -> Scalar:
        """The position of an element among those that its lane holds."""
        return (n * self.rows_per_lane + i) * self.columns_per_lane + j

    def coordinates(self, register: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """The inverse of `register`: `n`, `i` and `j`."""
        across, down = self.columns_per_lane, self.rows_per_lane
        return register // (across * down), register // across % down, register % across

    def registers(self, columns: int) -> int:
        """The number of elements that each lane holds of a matrix with this many columns."""
        return columns * self.rows // WARP


ACCUMULATOR = FragmentLayout(columns_per_lane=2)


@dataclass(frozen=True)
class MmaAtom:
    """An instruction that computes D += A x B, where D is an m x n accumulator in FP32 or int32 registers."""

    function: str
    """The function of the prelude that issues it."""
    a_memory: MemoryType
    warps: int
    """The number of warps that issue it together. Each holds the next `accumulator.rows` rows of D."""
    n_sizes: tuple[int, ...]
    k_bytes: int
    """The length of K in one instruction, in bytes of an operand."""
    accumulator: FragmentLayout = ACCUMULATOR
    is_async: bool = False
    """True if it runs behind the warps' own instructions, until they wait for it."""
    reads_fp8: bool = True
    """If false, FP8 operands are converted to FP16 in registers."""

    @property
    def m(self) -> int:
        return self.warps * self.accumulator.rows

    def k(self, dtype: DataType) -> int:
        return self.k_bytes // dtype.itemsize

    def operand_type(self, dtype: DataType) -> DataType:
        """The type in which it takes an operand that has `dtype` in memory."""
        is_fp8 = dtype in (DataType.Float8_e4m3fn, DataType.Float8_e5m2)
        return DataType.Half if is_fp8 and not self.reads_fp8 else dtype

    def a_layout(self, dtype: DataType) -> FragmentLayout:
        """The layout of A in registers. A lane's adjacent columns fill one register, so 16-bit A has D's layout."""
        return FragmentLayout(columns_per_lane=4 // dtype.itemsize)

    def __str__(self) -> str:
        return self.function


@dataclass(frozen=True)
class CopyAtom:
    """An instruction that moves data from one kind of memory to another."""

    function: str
    """The function of the prelude that issues it."""
    source: MemoryType
    target: MemoryType
    layout: FragmentLayout | None = None
    """The layout of the side that is in registers, if one is."""
    fills_zeros: bool = False
    """True if the source is a guarded load, which gives zeros where its guard is false."""

    def __str__(self) -> str:
        return self.function


@dataclass(frozen=True)
class Atoms:
    """The atoms of one GPU generation."""

    mma_ss: MmaAtom
    """The MMA that reads both operands from shared memory."""
    mma_rs: MmaAtom
    """The MMA that reads A from registers."""
    mma_sync: MmaAtom
    """The MMA of a single warp, which reads both operands from registers."""
    cp_async: CopyAtom
    cp_async_vector: CopyAtom
    cp_async_prefix: CopyAtom
    """Copies the first elements of a vector, and fills the rest with zeros."""
    ldmatrix: CopyAtom
    stmatrix: CopyAtom
    """Writes a fragment to shared memory. A generation without that instruction takes a store for each pair."""
    tma_load: CopyAtom | None = None
    tma_store: CopyAtom | None = None

    @property
    def has_fp8_mma(self) -> bool:
        return self.mma_ss.reads_fp8

    @property
    def has_tma(self) -> bool:
        """With TMA come mbarriers, clusters and warp-specialised kernels. Without it, kernels are multi-stage."""
        return self.tma_load is not None


_N_SIZES = (8, *range(16, 257, 16))

AMPERE = Atoms(
    mma_ss=MmaAtom("warp_mma", a_memory=SHARED, warps=4, n_sizes=_N_SIZES, k_bytes=32, reads_fp8=False),
    mma_rs=MmaAtom("warp_mma", a_memory=LOCAL, warps=4, n_sizes=_N_SIZES, k_bytes=32, reads_fp8=False),
    mma_sync=MmaAtom("mma_sync", a_memory=LOCAL, warps=1, n_sizes=(8,), k_bytes=32),
    cp_async=CopyAtom("cp_async_word", source=GLOBAL, target=SHARED),
    cp_async_vector=CopyAtom("cp_async_vector", source=GLOBAL, target=SHARED, fills_zeros=True),
    cp_async_prefix=CopyAtom("cp_async_prefix", source=GLOBAL, target=SHARED),
    ldmatrix=CopyAtom("load_fragment", source=SHARED, target=LOCAL, layout=ACCUMULATOR),
    stmatrix=CopyAtom("store_fragment_by_lanes", source=LOCAL, target=SHARED, layout=ACCUMULATOR),
)
"""Its MMAs are those of four warps that each repeat `mma.sync` along N, on operands that `ldmatrix` loads."""

ADA = replace(AMPERE, mma_ss=replace(AMPERE.mma_ss, reads_fp8=True), mma_rs=replace(AMPERE.mma_rs, reads_fp8=True))

HOPPER = replace(
    ADA,
    mma_ss=MmaAtom("wgmma_ss", a_memory=SHARED, warps=4, n_sizes=_N_SIZES, k_bytes=32, is_async=True),
    mma_rs=MmaAtom("wgmma_rs", a_memory=LOCAL, warps=4, n_sizes=_N_SIZES, k_bytes=32, is_async=True),
    tma_load=CopyAtom("tma_load", source=GLOBAL, target=SHARED),
    tma_store=CopyAtom("tma_store", source=SHARED, target=GLOBAL),
    stmatrix=CopyAtom("store_fragment", source=LOCAL, target=SHARED, layout=ACCUMULATOR),
)
