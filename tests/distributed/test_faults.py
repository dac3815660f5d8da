"""A mistake on one rank is an error on all, and no rank is left waiting."""

import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist
from distributed.programs import annotate, world_mesh
from distributed.ranks import Ranks

from fusion import DataType, FusionDefinition, ops
from fusion.multidevice import Communicator, DeviceMesh
from fusion.runtime.sharded import handshakes


def total(ranks=(0, 1), size=-1, reduce=ops.sum):
    with FusionDefinition("aten") as fd:
        fd.add_output(reduce(annotate(fd.define_tensor([size]), DeviceMesh(ranks), "x")))
    return fd


MISTAKES = {
    "names rank 2, but the world has only 2": lambda rank: total((0, 1, 2)).execute([torch.ones(2)]),
    "names rank 5": lambda rank: total((0, 1, 5) if rank else (0, 1)).execute([torch.ones(2)]),
    r"local shape \[3\], but it must be \[2\]": lambda rank: total(size=5).execute([torch.ones(3)]),
    r"are \[4\] on rank 0, but \[6\] on rank 1": lambda rank: total().execute([torch.ones(2 + rank)]),
    "has dtype torch.int64": lambda rank: total().execute([torch.ones(2, dtype=torch.float if rank else torch.long)]),
    "has 1 inputs, but 0": lambda rank: total().execute([torch.ones(2)] * rank),
    "different definitions": lambda rank: total(reduce=ops.sum if rank else ops.neg).execute([torch.ones(2)]),
    "shard them differently": lambda rank: total((rank, 1 - rank)).execute([torch.ones(2)]),
}


def make_mistake(message):
    with pytest.raises(RuntimeError, match=message):
        MISTAKES[message](dist.get_rank())
    return total().execute([torch.ones(2)])[0].item()


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_on_every_rank_and_the_next_call_works(two, message):
    assert two.run(make_mistake, message) == [4, 4]


def fail_at_a_later_size(culprit):
    fd = total()
    fd.execute([torch.ones(2)])
    with pytest.raises(RuntimeError, match="has rank 2"):
        fd.execute([torch.ones([3] * (1 + (dist.get_rank() == culprit)))])
    return fd.execute([torch.ones(3)])[0].item()


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_mistake_at_a_new_size_raises_on_every_rank(two, culprit):
    assert two.run(fail_at_a_later_size, culprit) == [6, 6]


PROGRAMS = {
    "mean": (lambda x: ops.div(ops.sum(x, [0]), x.size(0)), lambda size, rank: torch.ones(())),
    "gathered": (lambda x: annotate(ops.set(x), world_mesh(), "."), lambda size, rank: torch.ones(2 * size)),
    "share": (lambda x: ops.div(x, x.size(0)), lambda size, rank: torch.full([size], 0.5 / size)),
    "positions": (
        lambda x: ops.mul(x, ops.iota(x.size(0))),
        lambda size, rank: torch.arange(rank * size, (rank + 1) * size).float(),
    ),
}
"""Programs of a sharded vector of ones, each with its result for a shard's size. The last two need no collective."""


def disagree_after_any_shapes(name):
    (program, result), rank = PROGRAMS[name], dist.get_rank()
    with FusionDefinition("aten") as fd:
        fd.add_output(program(annotate(fd.define_tensor([-1]), world_mesh(), "x")))
    for sizes in ((4, 4), (3, 3), (4, 3), (3, 4), (4, 4), (4, 5), (6, 3), (5, 5), (3, 3)):
        if sizes[0] == sizes[1]:
            torch.testing.assert_close(fd.execute([torch.ones(sizes[rank])])[0], result(sizes[rank], rank))
            continue
        with pytest.raises(RuntimeError, match=rf"are \[{2 * sizes[0]}\] on rank 0, but \[{2 * sizes[1]}\] on rank 1"):
            fd.execute([torch.ones(sizes[rank])])


@pytest.mark.parametrize("name", PROGRAMS)
def test_shards_that_disagree_raise_whichever_shapes_ran_before(two, name):
    two.run(disagree_after_any_shapes, name)


def fail_while_the_other_rank_repeats_a_call(culprit):
    is_culprit, good = dist.get_rank() == culprit, torch.ones(2)
    fixed, other = total(size=4), total(reduce=ops.max)
    with FusionDefinition("aten") as pairs:
        pairs.add_output(ops.sum(annotate(pairs.define_tensor([4], dtype=DataType.ComplexFloat), world_mesh(), "x")))
    mistakes = [
        ("local shape", lambda: fixed.execute([torch.ones(3)]), lambda: fixed.execute([good])),
        ("has dtype", lambda: fixed.validate([good.long()], [good]), lambda: fixed.execute([good])),
        ("different definitions", lambda: other.execute([good]), lambda: fixed.execute([good])),
        ("has dtype", lambda: pairs.execute([good]), lambda: pairs.execute([good.cfloat()])),
    ]
    other.execute([good])
    for message, bad_call, good_call in mistakes:
        good_call()
        with pytest.raises(RuntimeError, match=message):
            (bad_call if is_culprit else good_call)()
        assert good_call()[0] == 4


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_mistake_raises_on_a_rank_whose_call_is_cached(two, culprit):
    two.run(fail_while_the_other_rank_repeats_a_call, culprit)


def disagree_on_two_machines(folder):
    handshakes.SHARED_FOLDER = folder
    disagree_after_any_shapes("mean")
    fail_while_the_other_rank_repeats_a_call(1)


def test_ranks_that_share_no_memory_agree_over_gloo(tmp_path):
    ranks = Ranks(2)
    ranks.run(disagree_on_two_machines, str(tmp_path / "missing"))
    ranks.close()


def one_of_four_disagrees():
    fd, rank = total(range(4)), dist.get_rank()
    for size in (2, 3):
        fd.execute([torch.ones(size)])
    time.sleep(0.01 * rank)  # Long enough for the earlier ranks to stop polling.
    with pytest.raises(RuntimeError, match=r"but \[12\] on rank 2"):
        fd.execute([torch.ones(2 + (rank == 2))])
    return [fd.execute([torch.ones(2 + turn % 2)])[0].item() for turn in range(6)]


def test_one_rank_of_four_disagrees(four):
    assert four.run(one_of_four_disagrees) == [[8, 12] * 3] * 4


def lose_a_rank():
    has_run = total()
    has_run.execute([torch.ones(2)])
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
    with pytest.raises(RuntimeError, match=r"ranks \[1\] have ended"):
        has_run.execute([torch.ones(2)])
    with pytest.raises(RuntimeError, match=r"ranks \[1\] did not answer within 1 seconds"):
        total().execute([torch.ones(2)])

    dist.destroy_process_group()
    communicator = Communicator.instance()
    return communicator.rank(), communicator.size(), total([0]).execute([torch.ones(3)])[0].item()


def test_a_rank_outlives_another_and_can_start_a_group_of_its_own():
    ranks = Ranks(2)
    assert ranks.run(lose_a_rank) == [(0, 1, 3), None]
    ranks.close()


def validate_a_sum_of_rounded_parts():
    x, weight = torch.randn(2, 128, 256).bfloat16()
    with FusionDefinition("aten") as fd:
        operands = [annotate(fd.define_tensor([128, 256], dtype=DataType.BFloat16), world_mesh(), ".x") for _ in "xw"]
        fd.add_output(y := ops.linear(*operands))
        y.set_device_mesh(world_mesh())
    shards, right = [each.chunk(2, 1)[dist.get_rank()] for each in (x, weight)], x @ weight.T
    fd.validate(shards, [right])
    with pytest.raises(AssertionError, match="output 0 differs"):
        fd.validate(shards, [right * 1.05])


def test_validate_allows_for_the_rounding_of_each_ranks_part(two):
    two.run(validate_a_sum_of_rounded_parts)
