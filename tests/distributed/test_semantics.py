"""Sharded calls mean what calls on one device mean: types, special values, randomness, memory and meshes."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed.programs import annotate, chunk, distributed, world_mesh
from fusion.pytorch_utils import torch_dtype_to_nvfuser_dtype

from fusion import DataType, FusionDefinition, ParallelType, ops
from fusion.multidevice import Communicator, DeviceMesh, MultiDeviceExecutor, shard_tensor


def declare(fd, whole):
    dtype = DataType.UInt64 if whole.dtype is torch.uint64 else torch_dtype_to_nvfuser_dtype(whole.dtype)
    return fd.define_tensor([-1] * whole.dim(), dtype=dtype)


def run(function, wholes, layouts, result_layout, backend="aten", device="cpu"):
    """This rank's result, and the kinds of the collectives. Only the arguments say how they are sharded."""
    mesh = world_mesh()
    with FusionDefinition(backend) as fd:
        fd.add_output(annotate(function(*(declare(fd, x) for x in wholes)), mesh, result_layout))
    inputs = [distributed(whole, mesh, layout, device) for whole, layout in zip(wholes, layouts.split())]
    return fd.execute(inputs)[0].cpu(), [each.kind for each in fd.explain(inputs).collectives]


def expect(actual, whole, layout):
    torch.testing.assert_close(actual, chunk(whole, world_mesh(), layout), equal_nan=True)


def every_type_travels(backend="aten", device="cpu"):
    for dtype in (torch.float8_e4m3fn, torch.bfloat16, torch.bool, torch.int32, torch.complex64):
        whole = (torch.randn(3, 5) * 3).round().add(0.0).to(dtype)
        for layout in ("..", ".x"):
            result, _ = run(ops.set, [whole], "x.", layout, backend, device)
            assert result.view(torch.uint8).equal(chunk(whole, world_mesh(), layout).view(torch.uint8))


def a_value_equals_the_maximum_of_an_earlier_region(backend="cpu", device="cpu"):
    """Only the first region has a second use for the product, so only the second could contract it."""

    def hits(x):
        scores = ops.add(square := ops.mul(x, x), 0.3)
        is_greatest = ops.eq(scores, ops.max(scores, [1], keepdim=True))
        return ops.logical_and(is_greatest, ops.gt(ops.sum(square, [1], keepdim=True), 0))

    x = torch.randn(64, 10)
    expect(run(hits, [x], ".x", ".x", backend, device)[0], x.abs() == x.abs().amax(1, keepdim=True), ".x")


def test_a_value_has_one_set_of_bits_across_regions(two):
    two.run(a_value_equals_the_maximum_of_an_earlier_region)


def reductions_keep_special_values(backend="aten", device="cpu"):
    x = torch.tensor([[math.nan, 1, 2], [1, 2, math.nan], [-math.inf] * 3, [3, 1, math.inf]])
    for layout in (".", "x"):
        expect(run(lambda x: ops.max(x, [1]), [x], ".x", layout, backend, device)[0], x.amax(1), layout)
        expect(run(lambda x: ops.min(x, [1]), [x], ".x", layout, backend, device)[0], x.amin(1), layout)
    expect(run(lambda x: ops.prod(x, [1]), [x], ".x", ".", backend, device)[0], x.prod(1), ".")
    flags = torch.tensor([[True, True, True], [True, True, False]])
    expect(run(lambda x: ops.min(x, [1]), [flags], ".x", ".", backend, device)[0], flags.all(1), ".")
    unsigned = torch.tensor([[1, 2, 2**63 + 1]], dtype=torch.uint64)
    assert run(lambda x: ops.max(x, [1]), [unsigned], ".x", ".", backend, device)[0].tolist() == [2**63 + 1]


def constants_are_added_once():
    x = torch.randn(3, 5)
    expect(run(lambda x: ops.sum(ops.sub(2.0, ops.sum(x, [1]))), [x], ".x", "")[0], (2 - x.sum(1)).sum(), "")


def a_mean_weighs_uneven_shards_by_their_sizes():
    assert run(lambda x: ops.div(ops.sum(x, [0]), x.size(0)), [torch.arange(5.0)], "x", "")[0].item() == 2
    assert run(lambda x: ops.var_mean(x, [0], 0)[1], [torch.arange(5.0)], "x", "")[0].item() == 2


def an_embedding_table_stays_sharded():
    table, tokens = torch.randn(7, 4), torch.tensor([[6, 0, 3], [4, 4, 1]])
    result, kinds = run(ops.embedding_fwd, [tokens, table], ".. x.", "...")
    expect(result, table[tokens], "...")
    assert kinds == ["all_reduce"]
    with pytest.raises(RuntimeError, match="out of range"):
        run(ops.embedding_fwd, [tokens + 1, table], ".. x.", "...")


def a_scatter_stays_sharded():
    x, index, updates = torch.randn(3, 7), torch.tensor([[6], [0], [4]]), torch.randn(3, 1)
    result, kinds = run(lambda *inputs: ops.scatter(*inputs, 1), [x, index, updates], ".x .. ..", ".x")
    expect(result, x.scatter(1, index, updates), ".x")
    assert kinds == []


def extern_calls_run_on_shards():
    q, k, v = torch.randn(3, 2, 3, 6, 8)
    whole = F.scaled_dot_product_attention(q, k, v)
    for layout, expected in ((".x..", []), ("..x.", ["all_to_all"] * 3)):
        result, kinds = run(lambda *inputs: ops.sdpfa_fwd(*inputs)[0], [q, k, v], f"{layout} " * 3, ".x..")
        expect(result, whole, ".x..")
        assert kinds == expected
    result, kinds = run(lambda x: ops.argsort(x, -1), [q], ".x..", ".x..")
    expect(result, q.argsort(-1), ".x..")
    assert kinds == []


def a_scaled_matmul_is_cut_between_blocks_of_scales():
    a, b = (torch.randn(rows, 256).to(torch.float8_e4m3fn) for rows in (4, 8))
    left, right = torch.rand(4, 2), torch.rand(2, 8)
    result, kinds = run(
        lambda *x: ops.scaled_mm(*x, dtype=DataType.Float)[0], [a, b.T, left, right], ".x x. .x x.", ".."
    )
    whole = (a.float() * left.repeat_interleave(128, 1)) @ (b.T.float() * right.repeat_interleave(128, 0))
    torch.testing.assert_close(result, whole, rtol=1e-4, atol=1e-4)
    assert kinds == ["all_reduce"]


def pieces_of_a_matmul_join_up(backend="aten", device="cpu"):
    mesh, wholes = world_mesh(), [torch.randn(shape) for shape in ((2, 20, 4), (6, 4), (4, 6))]
    with FusionDefinition(backend) as fd:
        x, up, down = (annotate(declare(fd, x), mesh, layout) for x, layout in zip(wholes, (".x.", "x.", ".x")))
        hidden = ops.linear(x, up)
        fd.add_output(y := annotate(ops.linear(ops.relu(hidden), down), mesh, ".x."))
        hidden.outer_split(1, 3).axis(1).parallelize(ParallelType.stream)
        y.outer_split(2, 4).axis(2).parallelize(ParallelType.stream)
    inputs = [shard_tensor(*each).to(device) for each in zip(wholes, fd.fusion.inputs())]

    (result,) = fd.execute(inputs, _enable_options=["host_ir_lowering"])

    expect(result.cpu(), (wholes[0] @ wholes[1].T).relu() @ wholes[2].T, ".x.")
    assert [each.kind for each in fd.explain(inputs).collectives] == ["all_gather"] * 3 + ["reduce_scatter"] * 4


def a_joint_projection_is_cut_in_blocks():
    mesh, x, weight = world_mesh(), torch.randn(3, 4), torch.randn(12, 4)
    with FusionDefinition("aten") as fd:
        both = ops.linear(fd.define_tensor([3, 4]), w := fd.define_tensor([12, 4]))
        fd.add_output(ops.mul(ops.slice(both, [0, 0], [3, 6]), ops.slice(both, [0, 6], [3, 12])))
        w.set_device_mesh(mesh)
        w.outer_split(0, 2).outer_split(1, 2).axis(1).parallelize(ParallelType.mesh_x)
    inputs = [x, shard_tensor(weight, w)]

    fd.validate(inputs, [chunk(torch.mul(*(x @ weight.T).chunk(2, 1)), mesh, ".x")])

    (sharding,) = fd.fec.get_output_shardings()
    assert (sharding.mesh, sharding.axis_sharded_on(ParallelType.mesh_x), sharding.global_shape) == (mesh, 1, (3, 6))
    assert fd.explain(inputs).collectives == ()


def an_rfactor_may_spell_out_the_partial_matmul():
    mesh, a, b = world_mesh(), torch.randn(3, 4), torch.randn(4, 5)
    with FusionDefinition("aten") as fd:
        inputs = [annotate(declare(fd, x), mesh, layout) for x, layout in ((a, ".x"), (b, "x."))]
        fd.add_output(product := ops.matmul(*inputs))
        product.set_device_mesh(mesh)
        partial = product.outer_split(-1, 2).rfactor([-1])
        partial.set_device_mesh(mesh)
        partial.axis(-2).parallelize(ParallelType.mesh_x)

    expect(MultiDeviceExecutor(fd.fusion).run([*map(shard_tensor, (a, b), inputs)])[0], a @ b, "..")


def outputs_have_memory_and_orders_of_their_own():
    mesh, whole = world_mesh(), torch.randn(4, 3, 2)
    with FusionDefinition("aten") as fd:
        total = annotate(ops.sum(x := annotate(declare(fd, whole), mesh, "x.."), [0]), mesh, "..")
        for output in (total, ops.permute(total, [1, 0]), annotate(ops.stride_order(x, [0, 1, 2]), mesh, "...")):
            fd.add_output(output)
        fd.add_output(ops.sub(x, total), x)
    local = shard_tensor(whole, x)

    results = fd.execute([local])

    torch.testing.assert_close(results, [whole.sum(0), whole.sum(0).T, whole])
    expect(local, whole - whole.sum(0), "x..")
    assert len({each.untyped_storage().data_ptr() for each in (*results, local)}) == 4
    assert results[2].stride() == (1, 4, 12)


def sizes_may_change_between_calls(backend="aten", device="cpu"):
    mesh = world_mesh()
    with FusionDefinition(backend) as fd:
        x, scale = annotate(fd.define_tensor([-1, 6]), mesh, "x."), fd.define_scalar(dtype=DataType.Double)
        fd.add_output(ops.sub(x, ops.div(ops.mul(ops.sum(x, [0]), scale), x.size(0))))
    for number, rows in enumerate((4, 7, 1, 0, 7, 10)):
        whole = torch.randn(rows, 6)
        (result,) = fd.execute([distributed(whole, mesh, "x.", device), float(number)])
        expect(result.cpu(), whole - whole.mean(0) * number, "x.")


@pytest.mark.parametrize(
    "case",
    [
        every_type_travels,
        reductions_keep_special_values,
        constants_are_added_once,
        a_mean_weighs_uneven_shards_by_their_sizes,
        an_embedding_table_stays_sharded,
        a_scatter_stays_sharded,
        extern_calls_run_on_shards,
        a_scaled_matmul_is_cut_between_blocks_of_scales,
        pieces_of_a_matmul_join_up,
        a_joint_projection_is_cut_in_blocks,
        an_rfactor_may_spell_out_the_partial_matmul,
        outputs_have_memory_and_orders_of_their_own,
        sizes_may_change_between_calls,
    ],
)
def test_on_two_ranks(two, case):
    two.run(case)


def dropout_is_that_of_the_first_rank_on_one_device(backend="aten", device="cpu"):
    """So it differs across shards and agrees across replicas, although each rank has a seed of its own."""

    def dropout(x):
        return ops.where(ops.lt(ops.rand_like(x), 0.5), x, 0.0)

    whole = torch.ones(5, 64)
    with FusionDefinition(backend) as single:
        single.add_output(dropout(declare(single, whole)))
    torch.manual_seed(7)
    expected = single.execute([whole.to(device)])[0].cpu()

    torch.manual_seed(7 + dist.get_rank())
    layout = "x." if dist.get_world_size() == 4 else ".."
    result, kinds = run(dropout, [whole], layout, layout, backend, device)

    expect(result, expected, layout)
    assert kinds == []
    return result.flatten()[:64].tolist()


def test_dropout_differs_across_shards_and_agrees_across_replicas(four):
    masks = four.run(dropout_is_that_of_the_first_rank_on_one_device)
    assert masks[0] == masks[2] != masks[1] == masks[3]


def between_meshes(source, target, device="cpu"):
    whole, rank = torch.arange(15.0).view(5, 3), Communicator.instance().rank()
    with FusionDefinition("aten") as fd:
        x = annotate(fd.define_tensor([5, 3]), DeviceMesh(source), "x.")
        fd.add_output(y := annotate(ops.neg(x), DeviceMesh(target), ".x"))
    inputs = [shard_tensor(whole, x).to(device)]

    (result,) = fd.execute(inputs)

    assert result.cpu().equal(shard_tensor(-whole, y) if rank in target else torch.empty(0))
    return [each.kind for each in fd.explain(inputs).collectives]


def test_tensors_move_between_meshes(four):
    """The ranks make different numbers of groups on the way."""
    assert four.run(between_meshes, [0, 1], [3, 2]) == [["send_recv"]] * 4
    assert four.run(between_meshes, [1], [0, 1]) == [["send_recv"]] * 2 + [[]] * 2
    assert four.run(between_meshes, [2, 1], [2]) == [[], ["send_recv"], ["send_recv"], []]
