"""A tile program that asks for the impossible is refused as it is built."""

import pytest

from fusion.ir import DataType
from fusion.ir.index import less
from fusion.ir.scalar import ZERO, as_index, constant
from fusion.lowering.simt.kernel import Effect, Kernel, statements
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.instructions import check_shared_memory, select_instructions
from fusion.lowering.tile.mbarriers import Mbarriers
from fusion.lowering.tile.multicast import Multicast
from fusion.lowering.tile.shared_tiles import TileShape, allocate_stages
from fusion.lowering.tile.statements import Box, TileError
from fusion.scheduler.atoms import HOPPER
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.tma import flat_map

BF16 = DataType.BFloat16
BOX = Box(flat_map(Buffer("x", BF16, GLOBAL, as_index(4096)), 256), (ZERO,))


@pytest.fixture
def cta():
    return Cta(HOPPER, consumer_warps=4, producer_warps=1)


def tile(rows, columns, dtype=BF16, swizzle_rows=0, panel=None):
    return allocate_stages("tiles", 1, TileShape(dtype, rows, columns, swizzle_rows, panel))[0]


def accumulator(cta, columns=64, dtype=DataType.Float):
    return cta.fragment("accumulator", cta.tiled_mma(warpgroups=1), columns, dtype)


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        (lambda cta: cta.mma(accumulator(cta), tile(64, 64), tile(32, 64)), "cannot multiply"),
        (lambda cta: cta.mma(accumulator(cta), tile(64, 32), tile(64, 64)), "cannot multiply"),
        (lambda cta: cta.mma(accumulator(cta, 24), tile(64, 64), tile(24, 64)), "cannot multiply"),
        (lambda cta: cta.mma(accumulator(cta, dtype=BF16), tile(64, 64), tile(64, 64)), "accumulates in FP32"),
        (lambda cta: cta.mma(accumulator(cta), accumulator(cta, 32), tile(64, 32, DataType.Float)), "another layout"),
        (lambda cta: cta.mma(accumulator(cta), tile(64, 64), tile(64, 128).T.window(16, rows=64)), "multiple of 64"),
        (lambda cta: cta.as_operand("a", accumulator(cta), DataType.Float8_e4m3fn), "another layout"),
        (lambda cta: cta.copy(HOPPER.tma_store, BOX, tile(4, 64)), "cannot copy from global to shared"),
        (lambda cta: cta.copy(HOPPER.stmatrix, accumulator(cta).window(ZERO, as_index(32), 32), tile(16, 32)), "whole"),
        (lambda cta: cta.fill(accumulator(cta), constant(0, BF16)), "holds Float, and cannot take BFloat16"),
    ],
)
def test_operands_must_suit_the_atom(cta, mistake, reason):
    with pytest.raises(TileError, match=reason):
        mistake(cta)


@pytest.mark.parametrize(("columns", "panel"), [(96, 32), (80, 16), (128, 64), (64, 64)])
def test_a_transposed_tile_is_the_same_memory(columns, panel):
    _, stages = allocate_stages("tiles", 2, TileShape(BF16, 64, 64), TileShape(BF16, 48, columns, panel=panel))
    one, row, column = as_index(1), 16, columns - panel
    window = stages[one].window(row, column, rows=32, columns=panel)
    assert window.offset.value == 2 * 64 * 64 + 48 * columns + column * 48 + row * panel
    assert stages.T[one].window(column, row, rows=panel, columns=32) == window.T
    assert window.T.offset is window.offset and window == window.T.T
    assert (window.T.swizzle_rows, window.T.swizzle_columns) == (panel, 48)


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        (lambda: tile(64, 80), "do not divide into panels of 64"),
        (lambda: tile(64, 96, panel=48), "32, 64 or 128 bytes wide"),
        (lambda: tile(128, 128, swizzle_rows=64).T, "no layout is its transpose"),
    ],
)
def test_a_tile_must_have_a_layout(mistake, reason):
    with pytest.raises(ValueError, match=reason):
        mistake()


def test_each_operand_of_an_mma_has_its_own_layout(cta):
    cta.mma(accumulator(cta, 80), tile(128, 64).T, tile(128, 96, panel=32).T.window(rows=80))
    cta.mma(accumulator(cta), tile(64, 32), tile(64, 64).window(columns=32))
    kernel = select_instructions(Kernel(Schedule((), ""), cta.emitted, {}))
    assert [each.function for each in statements(kernel.body) if isinstance(each, Effect)] == [
        "wgmma_ss<80, MNMajor<64, 128>, MNMajor<32, 128>>",
        "wgmma_ss<64, KMajor<64>, KMajor<128>>",
    ]


def test_a_barrier_expects_the_bytes_of_the_loads_in_its_body(cta):
    with Mbarriers(cta, "full", 1, arrivals=1)[ZERO].expecting() as barrier:
        cta.copy(HOPPER.tma_load, BOX, tile(4, 64), barrier, Multicast(2))
        for _ in cta.unrolled("box", 3):
            cta.copy(HOPPER.tma_load, BOX, tile(4, 64), barrier)
    (expect,) = (each for each in statements(cta.emitted) if isinstance(each, Effect))
    assert expect.arguments[-1].value == (2 + 3) * 512


def test_a_load_that_may_not_happen_cannot_be_expected(cta):
    expecting = Mbarriers(cta, "full", 1, arrivals=1)[ZERO].expecting()
    with pytest.raises(TileError, match="as many bytes"), expecting as barrier, cta.when(less(cta.lane, 1)):
        cta.copy(HOPPER.tma_load, BOX, tile(4, 64), barrier)


def test_a_shared_tile_that_is_read_must_be_written(cta):
    cta.mma(accumulator(cta), tile(64, 64), tile(64, 64))
    with pytest.raises(TileError, match="tiles is read, but never written"):
        check_shared_memory(Kernel(Schedule((), ""), cta.emitted, {}))


def test_nested_loops_of_one_name_have_their_own_indices(cta):
    pairs = [(outer, inner) for outer in cta.unrolled("m", 2) for inner in cta.unrolled("m", 2)]
    assert len(set(*pairs)) == 2
