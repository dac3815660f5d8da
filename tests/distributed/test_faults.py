"""A mistake on one rank is an error on all, and no rank is left waiting."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
from distributed.programs import annotate
from distributed.ranks import Ranks

from fusion import FusionDefinition, ops
from fusion.multidevice import Communicator, DeviceMesh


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


def lose_a_rank():
    has_run = total()
    has_run.execute([torch.ones(2)])
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
    with pytest.raises(RuntimeError):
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
