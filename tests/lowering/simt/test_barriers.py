from dataclasses import replace

from lowering.simt.sketches import CACHED, IN, OUT

from fusion import ParallelType as P
from fusion.ir.index import less
from fusion.ir.scalar import variable
from fusion.lowering.simt.barriers import insert_barriers
from fusion.lowering.simt.kernel import BARRIER, Assign, For, If, Kernel
from fusion.scheduler.schedule.buffers import SHARED, load
from fusion.scheduler.schedule.stages import Schedule

TX, STEP = variable("tx", 32), variable("step", 4)
FIRST, SECOND = (replace(CACHED, name=name, memory=SHARED) for name in ("first", "second"))


def fill(buffer):
    return Assign((load(buffer, TX),), (load(IN, TX),))


def drain(buffer):
    return Assign((load(OUT, TX),), (load(buffer, 31 - TX),))


def repeated(*body):
    return For(STEP, P.serial, body)


def protected(*body):
    return insert_barriers(Kernel(Schedule((), "a sketch"), body, {P.block_x: TX})).body


def test_a_read_waits_for_the_write():
    assert protected(fill(FIRST), drain(FIRST)) == (fill(FIRST), BARRIER, drain(FIRST))


def test_a_write_waits_for_the_read():
    assert protected(drain(FIRST), fill(FIRST)) == (drain(FIRST), BARRIER, fill(FIRST))


def test_registers_and_separate_buffers_need_no_barrier():
    body = fill(CACHED), drain(CACHED), fill(FIRST), drain(SECOND)
    assert protected(*body) == body


def test_one_barrier_serves_all_earlier_writes():
    fills, drains = (fill(FIRST), fill(SECOND)), (drain(FIRST), drain(SECOND), drain(FIRST))
    assert protected(*fills, *drains) == (*fills, BARRIER, *drains)


def test_a_barrier_stays_out_of_loops_that_only_write_or_only_read():
    writing, reading = repeated(fill(FIRST)), repeated(drain(FIRST))
    assert protected(writing, reading) == (writing, BARRIER, reading)


def test_the_next_iteration_waits_before_it_overwrites():
    assert protected(repeated(fill(FIRST), drain(FIRST))) == (repeated(fill(FIRST), BARRIER, drain(FIRST), BARRIER),)


def test_a_barrier_goes_in_front_of_a_guard_and_never_under_it():
    writing, reading = (If(less(TX, 5), (each,)) for each in (fill(FIRST), drain(FIRST)))
    assert protected(writing, reading) == (writing, BARRIER, reading)
