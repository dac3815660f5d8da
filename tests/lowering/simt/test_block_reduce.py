import pytest
from lowering.simt.sketches import N, every, guards, lowered, nest, row_sum, writes

from fusion import ParallelType as P
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import less
from fusion.ir.scalar import find
from fusion.lowering.simt.block_reduce import lower_block_reductions
from fusion.lowering.simt.kernel import BARRIER, BlockReduce, Effect, For, If, scalars
from fusion.lowering.simt.signature import signature_of


def reduced(loops, **options):
    kernel = lowered(*row_sum(loops, **options), through=lower_block_reductions)
    assert not every(BlockReduce, kernel.body)
    return kernel


def across(threads):
    return nest(N).split_and_bind(0, P.serial, (P.block_x, threads))


def shuffles(block):
    """The number of lanes, and their stride, of each kind of shuffle."""
    return [x.attr[1:] for x in find("warp_reduce", scalars(block))]


def test_one_warp_only_shuffles():
    kernel = reduced(across(32))
    assert shuffles(kernel.body) == [(32, 1)]
    assert not every(Effect, kernel.body)
    assert not signature_of(kernel).shared


def test_rows_that_share_a_warp_shuffle_among_their_own_lanes():
    assert shuffles(reduced(nest(4, 8).bind(0, P.block_y).bind(1, P.block_x)).body) == [(8, 1)]
    assert shuffles(reduced(nest(4, 8).bind(0, P.block_x).bind(1, P.block_y)).body) == [(8, 4)]


@pytest.mark.parametrize(("threads", "slots", "shuffled"), [(128, 4, True), (1024, 32, True), (48, 48, False)])
def test_each_partial_result_has_one_slot_and_one_writer(threads, slots, shuffled):
    kernel = reduced(across(threads))
    (partials,) = signature_of(kernel).shared
    assert writes(kernel, 1, partials) == dict.fromkeys(range(slots), 1)
    assert partials.size.value == slots
    assert bool(shuffles(kernel.body)) == shuffled
    assert every(Effect, kernel.body) == [BARRIER]


def test_no_thread_is_branched_around_a_barrier_or_a_shuffle():
    kernel = reduced(
        nest(N, 200).split_and_bind(1, P.serial, (P.block_x, 64)).split_and_bind(0, P.grid_x, (P.block_y, 4))
    )
    branches = every(If, kernel.body)
    assert branches and BARRIER in kernel.body and shuffles(kernel.body)
    assert not every(Effect, branches) and not shuffles(branches)


def test_iterations_alternate_between_two_sets_of_slots():
    kernel = reduced(nest(3, 64).bind(1, P.block_x), position=1)
    (partials,) = signature_of(kernel).shared
    assert writes(kernel, buffer=partials) == {0: 2, 1: 2, 2: 1, 3: 1}
    assert every(Effect, every(For, kernel.body)[0].body) == [BARRIER]


def test_only_the_first_warp_collects_for_a_leader():
    kernel = reduced(across(128), leader_only=True)
    first_warp = less(kernel.launch[P.block_x] // 32, 1)
    assert first_warp in guards(kernel.body)
    assert first_warp not in guards(reduced(across(128)).body)


def test_a_cluster_has_started_before_any_block_writes_to_another():
    kernel = reduced(nest(N).split_and_bind(0, P.serial, (P.cluster, 4), (P.block_x, 64)))
    calls = [effect.function for effect in every(Effect, kernel.body)]
    assert calls == ["open_mailbox", "cluster_arrive_relaxed", "cluster_wait", "send", "receive"]


def test_iterations_alternate_between_two_mailboxes_that_open_once():
    kernel = reduced(nest(5, 256).split_and_bind(1, P.cluster, (P.block_x, 64)), position=1)
    (rows,) = (each for each in kernel.body if isinstance(each, For))
    inside = every(Effect, rows.body)
    outside = [effect.function for effect in every(Effect, kernel.body) if effect not in inside]
    assert outside == ["open_mailbox", "open_mailbox", "cluster_arrive_relaxed", "cluster_wait"]
    send, receive = inside
    _, box, phase, expected_bytes, _ = receive.arguments
    phases = [(Evaluator({rows.index: row})(box), Evaluator({rows.index: row})(phase)) for row in range(5)]
    assert phases == [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2)] and send.arguments[1] is box
    assert expected_bytes.value == 4 * 2 * 4, "a float from each of two warps in each of four blocks"
