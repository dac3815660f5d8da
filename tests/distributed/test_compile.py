"""`torch.compile` trains as one device does under DDP, FSDP2 and DTensor's tensor parallelism."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import fusion

ROWS, WIDTH = 8, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def under_ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model)


def under_fsdp(model, mesh):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh, layout=None):
    from torch.distributed.tensor import parallel

    plan = {
        "up": parallel.ColwiseParallel(input_layouts=layout),
        "down": parallel.RowwiseParallel(output_layouts=layout),
    }
    return parallel.parallelize_module(
        model, mesh, plan | ({"norm": parallel.SequenceParallel(sequence_dim=0)} if layout else {})
    )


def sequence_parallel(model, mesh):
    return tensor_parallel(model, mesh, Shard(0))


PARALLELISMS = [under_ddp, under_fsdp, tensor_parallel, sequence_parallel]


def train_step(parallelize, device="cpu"):
    """Compares the result and each gradient with those of the plain model on the whole batch."""
    torch.compiler.reset()
    mesh, rank, size = init_device_mesh(device, (dist.get_world_size(),)), dist.get_rank(), dist.get_world_size()
    reference, x = Block().to(device), torch.randn(ROWS, WIDTH, device=device)
    model = parallelize(copy.deepcopy(reference), mesh)
    own = slice(None) if parallelize is tensor_parallel else slice(rank * ROWS // size, (rank + 1) * ROWS // size)
    before = fusion.stats()

    y = torch.compile(model, backend="fusion", options={"strict": True})(x[own])
    # Data parallelism averages the gradients of the ranks.
    (y.square().sum() * (size if parallelize in (under_ddp, under_fsdp) else 1)).backward()

    expected = reference(x)
    expected.square().sum().backward()
    torch.testing.assert_close(y + 0, expected[own])
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        actual, wanted = ours.grad, theirs.grad
        if isinstance(actual, DTensor):
            placements = [Replicate() if each.is_partial() else each for each in actual.placements]
            actual = actual.redistribute(placements=placements).to_local()
            wanted = distribute_tensor(wanted, mesh, placements, src_data_rank=None).to_local()
        torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-4)
    assert fusion.stats() != before, "none of our kernels ran"


@pytest.mark.parametrize("parallelize", PARALLELISMS)
def test_a_training_step_matches_one_device(two, parallelize):
    two.run(train_step, parallelize)


def explain_forward(parallelize):
    model = parallelize(Block(), init_device_mesh("cpu", (2,)))
    with torch.no_grad():
        report = fusion.explain(model, torch.randn(ROWS, WIDTH), backend="aten")
    assert not [each for each in report.fallbacks if "c10d" in each.op]
    return [(each.kind, each.bytes_moved, each.ranks) for each in report.collectives]


def test_explain_lists_the_collectives_of_a_compiled_module(two):
    whole = 2 * ROWS * WIDTH * 4
    expected = [("all_gather", whole, (0, 1)), ("reduce_scatter", whole, (0, 1))]
    assert two.run(explain_forward, sequence_parallel) == [expected] * 2
