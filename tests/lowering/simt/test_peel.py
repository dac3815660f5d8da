from lowering.simt.sketches import IN, OUT, N, every, guards, once_each, writes

from fusion import ParallelType as P
from fusion.ir.arithmetic import all_of, in_range
from fusion.ir.index import less
from fusion.ir.scalar import as_index, variable
from fusion.lowering.simt.kernel import BARRIER, Assign, For, If, Kernel
from fusion.lowering.simt.peel import MAX_RANGES, peel
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.stages import Schedule

TX, STEP = variable("tx", 32), variable("step", 6)
AT = STEP * 32 + TX


def copy_if(test, at=AT):
    return If(test, (Assign((load(OUT, at),), (load(IN, at),)),))


def looped(*body, kind=P.unroll):
    return Kernel(Schedule((), "a sketch"), (For(STEP, kind, body),), {P.block_x: TX})


def test_only_the_ends_of_a_shifted_row_keep_a_guard():
    kernel = peel(looped(copy_if(in_range(AT - 3, as_index(170)), AT - 3)))
    assert [len(guards((each,))) for each in kernel.body] == [1, 0, 1]
    assert writes(kernel) == once_each(170)


def test_iterations_past_the_end_are_dropped():
    kernel = peel(looped(copy_if(less(AT, 96))))
    (loop,) = kernel.body
    assert loop.index.args[0].value == 3 and not every(If, kernel.body)
    assert writes(kernel) == once_each(96)


def test_a_test_that_ranges_cannot_decide_stays_in_each_range():
    kernel = peel(looped(copy_if(all_of([less(AT, 170), less(AT, N)]))))
    assert len(kernel.body) == 2
    assert all(writes(kernel, n) == once_each(min(n, 170)) for n in (1, 159, 161, 200))


def test_what_peeling_would_not_help_or_would_break_is_left():
    guarded = copy_if(less(AT, 170))
    many_ranges = [copy_if(less(AT, 32 * (each + 1))) for each in range(MAX_RANGES)]
    for kernel in (
        looped(copy_if(less(AT, N))),
        looped(guarded, kind=P.serial),
        looped(guarded, BARRIER),
        looped(*many_ranges),
    ):
        assert peel(kernel).body == kernel.body
