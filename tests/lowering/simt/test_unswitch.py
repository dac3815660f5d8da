import pytest
from lowering.simt.sketches import CACHED, IN, OUT, N, copy, every, guards, lowered, nest, once_each, writes

from fusion import ParallelType as P
from fusion.ir.arithmetic import all_of
from fusion.ir.index import less
from fusion.ir.scalar import node, symbol, variable
from fusion.lowering.simt.kernel import BARRIER, Assign, For, If, Kernel
from fusion.lowering.simt.unswitch import merge_tests, unswitch
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.stages import Schedule

TX, STEP = variable("tx", 32), variable("step", 4)
AT = STEP * 32 + TX
STORE = Assign((load(OUT, AT),), (load(IN, AT),))


def unswitched(*body, kind=P.unswitch):
    return unswitch(Kernel(Schedule((), "a sketch"), (For(STEP, kind, body),), {P.block_x: TX})).body


def test_the_fast_copy_has_no_guard_and_the_guarded_one_stays_rolled():
    body = If(less(AT, N), (STORE,))
    (branch,) = unswitched(body)
    assert branch.body == (For(STEP, P.unswitch, (STORE,)),)
    assert branch.otherwise == (For(STEP, P.serial, (body,)),)


def test_the_test_is_of_the_last_iteration_of_each_thread():
    (branch,) = unswitched(If(less(AT, N), (STORE,)))
    assert branch.test is less(96 + TX, N)


def test_a_lower_bound_is_tested_at_the_first_iteration():
    (branch,) = unswitched(If(less(N, AT), (STORE,)))
    assert branch.test is less(N, TX)


def test_a_guarded_copy_that_indexes_registers_is_unrolled():
    (branch,) = unswitched(If(less(AT, N), (Assign((load(CACHED, STEP),), (load(IN, AT),)),)))
    assert branch.otherwise[0].kind is P.unroll


def test_constant_offsets_merge_to_the_tightest():
    assert merge_tests([TX - N + 3, TX - N + 7, TX - N - 2]) == [TX - N + 7]


def test_run_time_offsets_are_all_kept():
    a, b = symbol("a"), symbol("b")
    (branch,) = unswitched(*(If(less(AT + shift, N), (STORE,)) for shift in (0, 2, a, a + 1, b)))
    assert set(branch.test.args) == {less(96 + TX + shift, N) for shift in (2, a + 1, b)}
    assert not guards(branch.body)


def test_an_invariant_test_moves_out_without_a_second_copy():
    assert unswitched(If(less(TX, N), (STORE,))) == (If(less(TX, N), (For(STEP, P.unswitch, (STORE,)),)),)


@pytest.mark.parametrize("kind", [P.serial, P.unroll])
def test_other_loops_are_not_copied(kind):
    inside = If(less(AT, N), (STORE,))
    body = unswitched(If(all_of([less(TX, 5), inside.test]), (STORE,)), kind=kind)
    assert body == (If(less(TX, 5), (For(STEP, kind, (inside,)),)),)


def test_a_nest_that_no_thread_passes_whole_gets_no_fast_copy():
    body = If(less(AT, 70), (STORE,))
    assert unswitched(body) == (For(STEP, P.unswitch, (body,)),)


SHUFFLE = Assign((load(CACHED, STEP),), (node("warp_reduce", (load(CACHED, STEP),), CACHED.dtype, ("sum", 32, 1)),))


@pytest.mark.parametrize("together", [BARRIER, SHUFFLE], ids=["barrier", "shuffle"])
def test_threads_are_never_branched_around_what_they_do_together(together):
    body = If(less(AT, N), (STORE,)), together
    assert unswitched(*body) == (For(STEP, P.unswitch, body),)


def test_after_a_merge_the_last_iteration_is_not_the_worst():
    # Three steps through rows of four can pass the ragged end of one row, and stop at the start of the next.
    loops = nest(N, 3).split(1, 4).merge(0, 2).split(0, 3).bind(1, P.unswitch)
    kernel = lowered(copy(loops), through=unswitch)
    for n in range(1, 8):
        assert writes(kernel, n) == once_each(3 * n)


@pytest.mark.parametrize("inner", [P.unroll, P.vectorize])
def test_both_copies_together_write_each_element_once(inner):
    kernel = lowered(
        copy(nest(N).split_and_bind(0, P.grid_x, (P.unswitch, 2), (P.block_x, 3), (inner, 4))), through=unswitch
    )
    branch = every(If, kernel.body)[0]
    assert branch.otherwise and not guards(branch.body)
    for n in range(1, 52):
        assert writes(kernel, n) == once_each(n)
