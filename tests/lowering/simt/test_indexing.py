from dataclasses import replace

import pytest
from lowering.simt.sketches import CACHED, IN, OUT, N, copy, every, lowered, nest, offset, once_each, writes

from fusion import ParallelType as P
from fusion.ir.scalar import ZERO, find
from fusion.lowering.simt.indexing import index_accesses
from fusion.lowering.simt.kernel import Assign, For, scalars
from fusion.scheduler.schedule.buffers import SHARED, load, read
from fusion.scheduler.schedule.computes import Define, Store
from fusion.scheduler.schedule.nest import ScheduleError
from fusion.scheduler.schedule.stages import Stage


def indexed(*stages):
    return lowered(*stages, through=index_accesses)


def handed_over(buffer, producer, reader, *point, position=0):
    """The kernel, the place that the producer writes, and the one that the reader reads."""
    kernel = indexed(
        Stage(producer, (Define(buffer, load(IN, offset(producer))),), position=position),
        Stage(reader, (Store(OUT, offset(reader), read(buffer, *point)),)),
    )
    define, store = every(Assign, kernel.body)
    return kernel, define.places[0], store.values[0]


def test_a_split_becomes_a_sum_of_loop_and_thread_indices():
    kernel = indexed(copy(nest(N).split_and_bind(0, P.grid_x, (P.block_x, 32), (P.unroll, 4))))
    (loop,) = kernel.body
    assert loop.body[0].places[0].args[0] is kernel.launch[P.grid_x] * 128 + kernel.launch[P.block_x] * 4 + loop.index


def test_merging_contiguous_axes_leaves_no_division():
    (loop,) = indexed(copy(nest(N, 7).merge(0, 1))).body
    assert loop.body[0].places[0].args[0] is loop.index


@pytest.mark.parametrize(
    "loops",
    [
        nest(4, 6).merge(1, 0),
        nest(4, 6).split(1, 3, inner=False).reorder([2, 0, 1]),
        nest(4, 6).split(1, 2).merge(2, 0).split(0, 4).bind(1, P.block_x),
    ],
)
def test_transforms_that_divide_visit_each_element_once(loops):
    assert writes(indexed(copy(loops))) == once_each(24)


def test_registers_are_addressed_by_the_loops_that_are_not_shared():
    loops = nest(N).split_and_bind(0, P.serial, (P.block_x, 32), (P.unroll, 4))
    kernel, written, taken = handed_over(CACHED, loops, loops, position=1)
    assert written is taken
    assert (written.args[0], written.attr.size.value) == (every(For, kernel.body)[-1].index, 4)
    assert not find("read", scalars(kernel.body))


def test_a_fully_inlined_value_is_one_register():
    _, written, taken = handed_over(CACHED, nest(N), nest(N), position=1)
    assert written is taken
    assert (written.args[0], written.attr.size.value) == (ZERO, 1)


def test_a_reader_may_name_another_point():
    loops = nest(8)
    _, _, taken = handed_over(CACHED, loops, loops, 7 - loops.roots[0].index)
    assert taken.args[0] is 7 - loops.roots[0].index


def test_threads_trade_values_in_shared_memory_and_never_in_registers():
    rows_first = nest(8, 8).bind(0, P.block_y).bind(1, P.block_x)
    columns_first = nest(8, 8).bind(0, P.block_x).bind(1, P.block_y)
    kernel, written, taken = handed_over(replace(CACHED, memory=SHARED), rows_first, columns_first)
    tx, ty = kernel.launch[P.block_x], kernel.launch[P.block_y]
    assert (written.args[0], taken.args[0]) == (ty * 8 + tx, tx * 8 + ty)
    with pytest.raises(ScheduleError, match="another block_y"):
        handed_over(CACHED, rows_first, columns_first)
