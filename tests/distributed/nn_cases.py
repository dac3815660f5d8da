"""What each rank does in the tests of `fusion.nn`."""

import pytest
import torch
import torch.distributed as dist
from layers import expect_near, reference, trained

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
