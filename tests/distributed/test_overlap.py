"""Under `torch.compile`, collectives start early and are awaited late, in one order on all ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from distributed.test_compile import ROWS, WIDTH, Block, sequence_parallel, tensor_parallel
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh

import fusion


def events(function, *arguments):
    """For each graph, its starts, waits and matmuls in order, as in "c0 mm w0"."""
    graphs = []
    for line in fusion.explain(function, *arguments, backend="aten").plan:
        match line.replace(":", "").split():
            case [_, "graph", _]:
                graphs.append([])
            case ["start", name, *_]:
                graphs[-1].append(name)
            case ["wait", "for", name]:
                graphs[-1].append(name.replace("c", "w"))
            case ["aten.mm.default" | "aten.addmm.default"]:
                graphs[-1].append("mm")
    return list(map(" ".join, graphs))


def events_and_check(function, *arguments):
    torch.compiler.reset()
    options = {"backend": "aten", "strict": True}
    torch.testing.assert_close(
        torch.compile(function, backend="fusion", options=options)(*arguments), function(*arguments)
    )
    return events(function, *arguments)


def of_a_parallel_block(parallelize):
    return events(parallelize(Block(), init_device_mesh("cpu", (2,))), torch.randn(ROWS, WIDTH))


@pytest.mark.parametrize(
    ("parallelize", "passes"),
    [
        (tensor_parallel, ["mm mm c0 w0", "mm mm c0 mm mm w0"]),
        pytest.param(sequence_parallel, ["c0 w0 mm mm c1 w1", "c0 w0 mm mm c1 mm mm w1"], marks=pytest.mark.long),
    ],
)
def test_an_input_gradient_is_in_flight_while_the_weight_gradients_are_computed(two, parallelize, passes):
    assert two.run(of_a_parallel_block, parallelize) == [passes] * 2


def gathered(shard):
    return collectives.wait_tensor(
        torch.ops._c10d_functional.all_gather_into_tensor(shard, 2, dist.group.WORLD.group_name)
    )


def of_sharded_weights():
    def layers(x, shards):
        for shard in shards:
            x = (x @ gathered(shard)).tanh()
        return x.sum() + (x @ x.t()).sum() * (len(x) > 2)

    # The second rank's activations set its peak at the very end, which leaves room for every weight before that.
    x = torch.randn([2, 256][dist.get_rank()], 32)
    return events_and_check(layers, x, [torch.randn(16, 32) + dist.get_rank() for _ in range(4)])


def test_weights_are_gathered_as_far_ahead_as_each_rank_has_memory_for(two):
    tight, roomy = two.run(of_sharded_weights)
    assert tight == ["c0 c1 w0 mm c2 w1 mm c3 w2 mm w3 mm mm"]
    assert roomy == ["c0 c1 c2 c3 w0 mm w1 mm w2 mm w3 mm mm"]


@torch.library.custom_op("test_overlap::summed", mutates_args=())
def summed(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(total := x.clone())
    return total


summed.register_fake(torch.empty_like)


def of_a_hidden_collective():
    def function(x, shard):
        return summed(x @ x) @ x @ gathered(shard)

    return events_and_check(function, torch.randn(8, 8), torch.randn(4, 8))


def test_no_collective_passes_a_custom_op_that_could_make_its_own(two):
    assert two.run(of_a_hidden_collective) == [["mm c0 mm w0 mm"]] * 2


def of_a_wait_whose_result_is_dropped():
    def function(x, weight):
        total = torch.ops._c10d_functional.all_reduce(x, "sum", dist.group.WORLD.group_name)
        turned, squared = total.t(), weight @ weight
        collectives.wait_tensor(total)
        return gathered(turned @ weight)[4:] @ squared

    return events_and_check(function, torch.randn(8, 8), torch.randn(8, 8))


def test_a_wait_stays_ahead_of_work_that_reads_its_operand(two):
    assert two.run(of_a_wait_whose_result_is_dropped) == [["c0 mm w0 mm c1 w1 mm"]] * 2


class Wide(nn.Module):
    """Three layers, each of which fills a bucket."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def regions_left_at_each_bucket():
    """How many regions of the backward pass have yet to run when DDP starts each all-reduce."""
    torch.compiler.reset()
    reference = Wide()
    model, x, counts = (
        nn.parallel.DistributedDataParallel(copy.deepcopy(reference), bucket_cap_mb=1),
        torch.randn(4, 512),
        [],
    )

    def hook(group, bucket):
        counts.append(fusion.stats().memory_hits)
        return allreduce_hook(group, bucket)

    model.register_comm_hook(None, hook)
    compiled = torch.compile(model, backend="fusion", options={"strict": True})
    for _ in range(2):  # DDP lays its buckets out after the first step.
        model.zero_grad()
        counts.clear()
        compiled(x.chunk(2)[dist.get_rank()]).mean().backward()
    reference(x).mean().backward()
    torch.testing.assert_close(*([each.grad for each in module.parameters()] for module in (model, reference)))
    return [fusion.stats().memory_hits - count for count in counts]


@pytest.mark.long
def test_ddp_reduces_a_bucket_while_later_graphs_run(two):
    first, second = two.run(regions_left_at_each_bucket)
    assert first == second and first[0] > first[-1] == 0


def of_fsdp():
    from torch.distributed.fsdp import fully_shard

    model, mesh = nn.Sequential(Block(), Block()), init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return events(model, torch.randn(ROWS, WIDTH))


@pytest.mark.long
def test_fsdp_has_its_collectives_between_the_graphs(two):
    assert two.run(of_fsdp) == [["mm mm", "mm mm mm mm"] * 2] * 2
