from dataclasses import replace

import pytest
from lowering.simt.sketches import (
    CACHED,
    IN,
    OUT,
    TOTAL,
    N,
    copy,
    every,
    guards,
    lowered,
    nest,
    offset,
    once_each,
    row_sum,
    writes,
)

from fusion import ParallelType as P
from fusion.ir import DataType
from fusion.ir.index import less
from fusion.ir.scalar import as_index, constant, symbol
from fusion.lowering.simt.kernel import Assign, If
from fusion.lowering.simt.predicates import add_predicates
from fusion.scheduler.schedule.buffers import SHARED, load, read
from fusion.scheduler.schedule.computes import Define, Store
from fusion.scheduler.schedule.stages import Stage

OTHER = replace(OUT, name="out1")


def predicated(*stages):
    return lowered(*stages, through=add_predicates)


def guards_of(kernel, buffer):
    """The tests in front of the writes to one buffer."""
    return guards([each for each in every(If, kernel.body) if each.body[0].places[0].attr.name == buffer.name])


class TestBounds:
    @pytest.mark.parametrize("extent", [64, symbol("n", low=8, multiple_of=8), N * 8])
    def test_a_split_that_divides_needs_no_test(self, extent):
        assert not guards(predicated(copy(nest(extent).split(0, 8))).body)

    def test_splits_of_the_outer_axis_share_one_test(self):
        kernel = predicated(copy(nest(N).split_and_bind(0, P.grid_x, (P.block_x, 8), (P.unroll, 4))))
        (store,) = every(Assign, kernel.body)
        assert guards(kernel.body) == {less(store.places[0].args[0], N)}

    @pytest.mark.parametrize(
        "loops",
        [
            nest(N).split(0, 4),
            nest(N).split(0, 4, inner=False),
            nest(N).split(0, 5).split(1, 3),
            nest(N).split(0, 2).split(0, 3, inner=False).split(1, 2),
            nest(N).split(0, 3).merge(1, 0).split(0, 4),
            nest(N).widen(0, N + 3, as_index(2)).split(0, 4),
        ],
    )
    def test_each_element_is_written_once_at_any_size(self, loops):
        kernel = predicated(copy(loops))
        for n in range(1, 20):
            assert writes(kernel, n) == once_each(n)

    def test_registers_may_be_filled_past_the_end_but_not_from_memory(self):
        loops = nest(N).split(0, 4)
        for value, count in ((constant(1, DataType.Float), 0), (load(IN, offset(loops)), 1)):
            fill = Stage(loops, (Define(CACHED, value),), position=1)
            kernel = predicated(fill, Stage(loops, (Store(OUT, offset(loops), read(CACHED)),)))
            assert (len(guards_of(kernel, CACHED)), len(guards_of(kernel, OUT))) == (count, 1)

    def test_a_sum_skips_what_is_past_the_end_and_every_thread_starts_one(self):
        kernel = predicated(*row_sum(nest(N).split_and_bind(0, P.serial, (P.block_x, 8))))
        assert sum(writes(kernel, 13, TOTAL).values()) == 8 + 13


class TestThreads:
    def test_only_the_narrower_axis_is_guarded(self):
        kernel = predicated(copy(nest(5).bind(0, P.block_x)), copy(nest(32).bind(0, P.block_x), target=OTHER))
        assert guards_of(kernel, OUT) == {less(kernel.launch[P.block_x], 5)}
        assert not guards_of(kernel, OTHER)

    def test_spare_threads_do_not_repeat_the_next_tile(self):
        tiled = nest(N).split_and_bind(0, P.grid_x, (P.block_x, 3))
        kernel = predicated(copy(tiled), copy(nest(4, 8).bind(0, P.grid_x).bind(1, P.block_x), target=OTHER))
        for n in (1, 7, 20):
            assert (writes(kernel, n), writes(kernel, n, OTHER)) == (once_each(n), once_each(32))


class TestRedundantWrites:
    WIDE = copy(nest(3, 4).bind(0, P.grid_x).bind(1, P.block_x), target=OTHER)

    def test_one_thread_of_the_grid_writes_global_memory(self):
        kernel = predicated(self.WIDE, copy(nest(5)))
        assert guards_of(kernel, OUT) == {less(index, 1) for index in kernel.launch.values()}
        assert writes(kernel) == once_each(5)

    def test_one_thread_of_each_block_writes_shared_memory(self):
        shared = replace(CACHED, memory=SHARED)
        kernel = predicated(self.WIDE, Stage(nest(5), (Define(shared, load(IN, offset(nest(5)))),)))
        assert guards_of(kernel, shared) == {less(kernel.launch[P.block_x], 1)}

    def test_every_thread_writes_its_own_registers(self):
        kernel = predicated(self.WIDE, Stage(nest(5), (Define(CACHED, load(IN, offset(nest(5)))),)))
        assert writes(kernel, buffer=CACHED) == dict.fromkeys(range(5), 12)


def test_registers_are_not_read_past_their_end():
    whole, ragged, second = nest(5), nest(5).split(0, 4), replace(CACHED, name="second")
    kernel = predicated(
        Stage(whole, (Define(CACHED, load(IN, offset(whole))),)), Stage(ragged, (Define(second, read(CACHED)),))
    )
    assert writes(kernel, buffer=second) == once_each(5)


def test_a_spare_block_does_not_read_shared_memory_that_it_never_wrote():
    loops, shared = nest(3).bind(0, P.grid_x), replace(CACHED, name="tile", memory=SHARED)
    fill, drain = (
        Stage(loops, (Define(shared, load(IN, offset(loops))),)),
        Stage(loops, (Define(CACHED, read(shared)),)),
    )
    kernel = predicated(copy(nest(8).bind(0, P.grid_x)), fill, drain)
    assert writes(kernel, buffer=CACHED) == {0: 3}
