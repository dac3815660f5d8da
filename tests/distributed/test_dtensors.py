"""`execute_with_dtensors` takes its shardings from DTensors, and gives DTensors back."""

import functools

import pytest
import torch
from distributed.programs import Mlp, annotate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fusion import FusionDefinition, execute_with_dtensors, ops
from fusion.multidevice import DeviceMesh


@functools.cache
def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def spread(whole, mesh, *placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def define(function, *wholes):
    with FusionDefinition("aten") as fd:
        fd.add_output(function(*(fd.define_tensor([-1] * x.dim()) for x in wholes)))
    return fd


def an_mlp_takes_uneven_shards_on_a_square():
    wholes, whole = Mlp.inputs(even=False), Replicate()
    layouts = (Shard(0), Shard(1)), (whole, Shard(0)), (whole, Shard(0)), (whole, Shard(1)), (whole, whole)
    inputs = [spread(x, square(), *layout) for x, layout in zip(wholes, layouts)]
    fd = define(functools.partial(Mlp.define, ops), *wholes)

    (result,) = execute_with_dtensors(fd, inputs)

    assert (result.device_mesh, result.placements) == (square(), layouts[0])
    torch.testing.assert_close(result.full_tensor(), Mlp.reference(*wholes))
    assert [each.kind for each in fd.explain(inputs).collectives] == ["all_gather", "reduce_scatter"]


def one_definition_takes_many_placements():
    whole = torch.randn(5, 3)
    fd = define(lambda x: ops.sum(ops.exp(x), [1]), whole)
    for mesh, given, expected in (
        (square(), (Shard(0), Shard(0)), (Shard(0), Shard(0))),
        (square(), (Shard(1), Shard(0)), (Replicate(), Shard(0))),
        (square()["tensor"], (Shard(1),), (Replicate(),)),
        (square()["data"], (Shard(-1),), (Replicate(),)),
    ):
        (result,) = execute_with_dtensors(fd, [spread(whole, mesh, *given)])
        assert (result.device_mesh, result.placements) == (mesh, expected)
        torch.testing.assert_close(result.full_tensor(), whole.exp().sum(1))


def partial_and_plain_inputs_mix():
    mesh, term, plain = square()["tensor"], torch.randn(3), torch.randn(3)
    fd = define(lambda x, y: ops.exp(ops.add(x, y)), term, plain)

    (result,) = execute_with_dtensors(fd, [DTensor.from_local(term, mesh, [Partial()]), plain])

    torch.testing.assert_close(result.to_local(), (2 * term + plain).exp())
    with pytest.raises(RuntimeError, match="redistribute it first"):
        execute_with_dtensors(fd, [DTensor.from_local(term, mesh, [Partial("avg")]), plain])


def blocks_become_strided_shards():
    from torch.distributed.tensor.placement_types import _StridedShard

    whole, placements = torch.randn(8, 3), (_StridedShard(0, split_factor=2), Shard(0))
    given = spread(whole, square(), *placements)

    (same,) = execute_with_dtensors(define(ops.neg, whole), [given])
    (running,) = execute_with_dtensors(define(lambda x: ops.cumsum(x, 0), whole), [given])

    assert same.placements == placements
    torch.testing.assert_close(same.to_local(), -given.to_local())
    torch.testing.assert_close(running.full_tensor(), whole.cumsum(0))


def annotations_must_match_the_placements():
    whole, mesh = torch.randn(4, 2), DeviceMesh([[0, 1], [2, 3]])
    fd = define(lambda x: annotate(ops.neg(annotate(x, mesh, "x.")), mesh, ".y"), whole)

    (result,) = execute_with_dtensors(fd, [spread(whole, square(), Replicate(), Shard(0))])

    assert result.placements == (Shard(1), Replicate())
    torch.testing.assert_close(result.full_tensor(), -whole)
    with pytest.raises(RuntimeError, match="but the definition has it as"):
        execute_with_dtensors(fd, [spread(whole, square(), Shard(0), Replicate())])
    with pytest.raises(AssertionError, match="name their dims alike"):
        execute_with_dtensors(fd, [spread(whole, square()[name], Replicate()) for name in ("data", "tensor")])


@pytest.mark.parametrize(
    "case",
    [
        an_mlp_takes_uneven_shards_on_a_square,
        one_definition_takes_many_placements,
        partial_and_plain_inputs_mix,
        blocks_become_strided_shards,
        annotations_must_match_the_placements,
    ],
)
def test_on_a_square(four, case):
    four.run(case)
