"""What each rank does in the tests of `fusion.nn`."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layers import expect_near, expect_same, reference, trained
from torch.distributed.tensor import DTensor

from fusion import gemm, nn


def _mlp(**options):
    modes = ("column", "row") if options else (None, None)
    first, second = (
        nn.Linear(*sizes, device="cpu", tensor_parallel_mode=mode, **options)
        for sizes, mode in zip(((8, 12), (12, 8)), modes)
    )
    return nn.Sequential(first, nn.GELU(), second)


def parallel_mlp(by_sequence, compiles):
    def shard(x, dim):
        return x if dim is None else x.chunk(dist.get_world_size(), dim)[dist.get_rank()]

    whole, sharded = _mlp(), _mlp(sequence_parallel=by_sequence)
    dims, rows = (0, 0, 1, None), 0 if by_sequence else None
    with torch.no_grad():
        for full, own, dim in zip(whole.parameters(), sharded.parameters(), dims, strict=True):
            own.copy_(shard(full.normal_(), dim))
    x, dy = torch.randn(2, 6, 5, 8)
    call = torch.compile(sharded, backend="fusion", options={"backend": "aten"}, fullgraph=True) if compiles else None
    with gemm.backend("aten"):
        actual = trained(sharded, [shard(x, rows)], shard(dy, rows), call=call)
    expect_near(actual, [*map(shard, reference(whole, [x], dy), (rows, rows, *dims))], 1e-5)
    with pytest.raises(ValueError, match="out_features is 7, but 2 tensor-parallel ranks must share it evenly"):
        nn.Linear(8, 7, tensor_parallel_mode="column")


def uneven_sequence():
    layer = nn.Linear(8, 8, device="cpu", tensor_parallel_mode="column", sequence_parallel=True)
    with gemm.backend("aten"):
        layer(torch.ones(3, 8))
        with pytest.raises(ValueError, match="needs equal shards on all ranks"):
            layer(torch.ones(3 + dist.get_rank(), 8))
        for mode, by_sequence, width in (("row", True, 4), ("row", False, 4), ("column", False, 8)):
            other = nn.Linear(8, 8, device="cpu", tensor_parallel_mode=mode, sequence_parallel=by_sequence)
            with pytest.raises(ValueError, match="needs equal shards on all ranks"):
                other(torch.ones(*((2, 4), (4, 2))[dist.get_rank()], width, requires_grad=True))
        return len(layer(torch.ones(4, 8)))


def resume(folder):
    """From a distributed checkpoint, from this rank's own file, and from plain shards."""
    torch.manual_seed(dist.get_rank())
    saved, x, file = _mlp(sequence_parallel=True), torch.randn(2, 8), io.BytesIO()
    with gemm.backend("aten"):
        trained(saved, [x], x, nn.DelayedScaling())
        dcp.save(saved.state_dict(), checkpoint_id=folder)
        dcp.load(distributed := _mlp(sequence_parallel=True).state_dict(), checkpoint_id=folder)
        torch.save(saved.state_dict(), file)
        own = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        plain = {key: each.to_local() if isinstance(each, DTensor) else each for key, each in own.items()}
        expected = trained(saved, [x], x, nn.DelayedScaling())
        for state in (distributed, own, plain):
            resumed = _mlp(sequence_parallel=True)
            resumed.load_state_dict(state)
            expect_same(trained(resumed, [x], x, nn.DelayedScaling()), expected)


def checkpointed(compiles):
    """The recomputation repeats the layers' collectives and the update's."""

    def steps(wrap):
        torch.manual_seed(dist.get_rank())
        model, x = _mlp(sequence_parallel=True), torch.randn(2, 8)

        def block(x):
            with nn.autocast():
                return model(x).sin()

        def forward(x):
            return wrap(block, wrap(block, x))

        call = torch.compile(forward, backend="fusion", options={"backend": "aten"}, fullgraph=True)
        for size in (1, 4):
            (call if compiles else forward)(x * size).sum().backward()
        return [each.grad for each in model.parameters()]

    torch.compiler.reset()
    with gemm.backend("aten"):
        expect_same(steps(nn.checkpoint), steps(lambda function, x: function(x)))


def scales(reduces):
    op, x = nn.BasicLinear(8, 8, device="cpu"), torch.full((2, 8), 1.0 + dist.get_rank())
    with gemm.backend("aten"):
        trained(op, [x], x, nn.DelayedScaling(reduce_amax=reduces))
    return op.scaling["input"].scale.item(), op.scaling["gradient"].scale.item()


def masks():
    """One for a tensor that is sharded, and one for a replica."""
    tracker, ones = nn.CudaRNGStatesTracker(), torch.ones(64, device=nn.utils.canonicalize_device(None))
    tracker.add("model-parallel-rng", 100 + dist.get_rank())
    with tracker.fork():
        of_shard = torch.nn.functional.dropout(ones)
    return of_shard.tolist(), torch.nn.functional.dropout(ones).tolist()


def state_without_a_process_group():
    layer = nn.Linear(8, 8, device="cpu", tensor_parallel_mode="column")
    dist.destroy_process_group()
    expect_same([layer.state_dict()["basic_ops.0.weight"]], [layer.weight.detach()])
