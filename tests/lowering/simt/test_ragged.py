"""Vectors that straddle the ends of a row: loaded whole, and with their arithmetic outside the guard."""

import pytest
from lowering.simt.sketches import IN, OUT, N, every, once_each, writes

from fusion import DataType
from fusion import ParallelType as P
from fusion.ir.arithmetic import in_range
from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import TRUE, as_index, find, node, variable
from fusion.lowering.simt.fission import split_ragged_vectors
from fusion.lowering.simt.kernel import Assign, For, If, Kernel, Move, scalars
from fusion.lowering.simt.unswitch import unswitch
from fusion.lowering.simt.vectorize import vectorize
from fusion.scheduler.schedule.buffers import LOCAL, Buffer, load
from fusion.scheduler.schedule.intrinsics import checked
from fusion.scheduler.schedule.stages import Schedule

TX, LANE = variable("tx", 8), variable("lane", 4)
COLUMN = TX * 4 + LANE - 3
CACHED = load(Buffer("cached", DataType.Float, LOCAL, as_index(4)), LANE)
IN_ROW = in_range(COLUMN, as_index(18))


def vector(place, value, *, test=IN_ROW, ragged=True):
    loop = For(LANE, P.vectorize, (If(test, (Assign((place,), (value,)),)),))
    return Kernel(Schedule((), "a sketch", ragged=ragged), (loop,), {P.block_x: TX})


def exp(x):
    return node("exp", (x,), x.dtype)


def test_loads_and_stores_keep_the_guard_and_arithmetic_loses_it():
    kernel = split_ragged_vectors(vector(load(OUT, COLUMN), exp(load(IN, COLUMN))))
    loads, arithmetic, stores = every(For, kernel.body)
    assert [branch.test for branch in every(If, (loads, stores))] == [IN_ROW, IN_ROW]
    assert not every(If, (arithmetic,)) and not find("exp", scalars((loads, stores)))
    assert {x.attr.memory for x in find("load", scalars((arithmetic,)))} == {LOCAL}
    assert writes(kernel) == once_each(18)


def test_a_vector_stays_whole_where_splitting_would_not_pay_or_would_read_garbage():
    position = load(Buffer("in1", DataType.Int, IN.memory, N), COLUMN)
    for kernel in (
        vector(load(OUT, COLUMN), exp(load(IN, COLUMN)), ragged=False),
        vector(load(OUT, COLUMN), load(IN, COLUMN)),
        vector(load(OUT, COLUMN), exp(load(IN, COLUMN)), test=in_range(TX, N)),
        vector(CACHED, exp(load(IN, COLUMN))),
        vector(load(OUT, COLUMN), exp(load(IN, checked(position, N, TRUE)))),
    ):
        assert split_ragged_vectors(kernel).body == kernel.body


def threads_without_guards(kernel, n):
    (branch,) = unswitch(kernel).body
    assert not every(If, branch.body)
    return [tx for tx in range(8) if Evaluator({N: n, TX: tx})(branch.test)]


@pytest.mark.parametrize(("row_start", "n"), [(19, 99), (0, 99), (19, 37)], ids=["middle row", "first row", "last row"])
def test_a_vector_that_touches_the_row_is_loaded_whole_as_far_as_its_tensor_goes(row_start, n):
    kernel = vector(CACHED, load(IN, COLUMN + row_start))
    assert threads_without_guards(kernel, n) == list(range(6))
    (move,) = every(Move, vectorize(unswitch(kernel)).body)
    assert move.clipped and move.width == 4


def test_a_vector_is_stored_whole_only_inside_the_row():
    assert threads_without_guards(vector(load(OUT, COLUMN + 19), CACHED), 99) == [1, 2, 3, 4]
