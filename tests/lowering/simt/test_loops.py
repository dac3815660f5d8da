import pytest
from lowering.simt.sketches import CACHED, IN, OUT, N, copy, every, lowered, nest, offset, row_sum

from fusion import ParallelType as P
from fusion.ir.evaluate import Evaluator
from fusion.lowering.simt.kernel import Assign, BlockReduce, Declare, For
from fusion.scheduler.schedule.buffers import load, read
from fusion.scheduler.schedule.computes import Define, Store
from fusion.scheduler.schedule.nest import ScheduleError
from fusion.scheduler.schedule.stages import Stage


def through_registers(loops, position, reader=None):
    producer = Stage(loops, (Define(CACHED, load(IN, offset(loops))),), position=position)
    return producer, Stage(reader or loops, (Store(OUT, offset(loops), read(CACHED)),))


def test_only_loops_that_a_thread_repeats_are_in_the_tree():
    kernel = lowered(copy(nest(N, 1).split_and_bind(0, P.grid_x, (P.unroll, 2), (P.block_x, 32))))
    assert [(loop.kind, loop.index.args[0].value) for loop in every(For, kernel.body)] == [(P.unroll, 2)]
    assert kernel.extent(P.block_x).value == 32
    assert Evaluator({N: 65})(kernel.extent(P.grid_x)) == 2


def test_a_dimension_is_as_wide_as_its_widest_axis():
    kernel = lowered(*(copy(nest(width).bind(0, P.block_x)) for width in (8, 48, 20)))
    assert kernel.extent(P.block_x).value == 48


@pytest.mark.parametrize(("position", "size", "loops"), [(0, 15, 4), (1, 5, 3), (2, 1, 2)])
def test_inlining_shares_loops_and_shrinks_the_buffer(position, size, loops):
    kernel = lowered(*through_registers(nest(3, 5), position))
    (declared,) = every(Declare, kernel.body)
    assert declared.buffer.size.value == size
    assert len(every(For, kernel.body)) == loops


def test_a_sum_starts_just_outside_its_first_reduced_loop():
    (rows,) = lowered(*row_sum(nest(3, N), position=1)).body
    assert [type(each) for each in rows.body] == [Declare, Assign, For, Assign]
    assert rows.body[1].initializes
    assert rows.body[1].values[0].value == 0


def test_a_sum_across_threads_ends_in_one_block_reduction_after_its_loop():
    kernel = lowered(*row_sum(nest(N).split_and_bind(0, P.serial, (P.block_x, 32))))
    assert [type(each) for each in kernel.body] == [Declare, Assign, For, BlockReduce, Assign]


@pytest.mark.parametrize(
    ("stages", "reason"),
    [
        ([copy(nest(4, 4).bind(0, P.block_x).bind(1, P.block_x))], "two axes"),
        ([copy(nest(64, 32).bind(0, P.block_y).bind(1, P.block_x))], "too large"),
        ([copy(nest(65).bind(0, P.block_z))], "too large"),
        ([copy(nest(4).bind(0, P.mesh_x))], "mesh_x"),
        ([copy(nest(N).bind(0, P.unroll))], "constant extent"),
        (row_sum(nest(N).bind(0, P.grid_x)), "cannot reduce together"),
        (through_registers(nest(3, 5), 1, reader=nest(3, 5).reorder([1, 0])), "differ"),
        (through_registers(nest(1 << 20), 0), "do not fit"),
    ],
)
def test_impossible_nests_are_refused(stages, reason):
    with pytest.raises(ScheduleError, match=reason):
        lowered(*stages)
