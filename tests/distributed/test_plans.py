"""What one rank would run. `explain` needs no other process for that."""

import pytest
import torch
import torch.distributed as dist
from distributed.programs import Mlp, annotate

import fusion
from examples.parallel_block import HEAD, SHARDED_DIMS, define_block, weight_shapes
from fusion import DataType, DistributedTensor, FusionDefinition, ParallelType, ops
from fusion.multidevice import Communicator, DeviceMesh, shard_tensor

MESH = DeviceMesh([0, 1])


def define(function, shapes, layouts, result_layout=None, dtype=DataType.Float, mesh=MESH):
    with FusionDefinition("aten") as fd:
        inputs = [
            annotate(fd.define_tensor(shape, True, dtype), mesh, layout)
            for shape, layout in zip(shapes, layouts.split())
        ]
        fd.add_output(result := function(*inputs))
        if result_layout is not None:
            annotate(result, mesh, result_layout)
    return fd


def explain(fd, backend=None):
    wholes = [
        (torch.zeros([size._value.value for size in x.shape()], dtype=x.dtype().torch_dtype), x)
        for x in fd.fusion.inputs()
    ]
    return fd.explain([shard_tensor(*each) for each in wholes], backend=backend)


def collectives(report):
    return [(each.kind, each.bytes_moved) for each in report.collectives]


def steps(report):
    """The regions, starts and waits, in order."""
    return [line.split(":")[0] for line in report.plan[1:] if not line.startswith(" ")]


def test_a_sum_of_partial_matmuls_is_reduced_once_where_it_is_smallest():
    def function(a, b, c, d):
        both = ops.sub(ops.mul(ops.matmul(a, b), 0.5), ops.matmul(c, d))
        return ops.sum(ops.permute(ops.reshape(both, [2, 4, 6]), [2, 0, 1]), [0])

    report = explain(define(function, [[8, 4], [4, 6]] * 2, ".x x. .x x."))

    assert collectives(report) == [("all_reduce", 8 * 4)]
    assert "all_reduce (sum) of 32 bytes among ranks [0, 1]" in str(report)


def test_a_narrow_matmul_is_reduced_before_it_is_widened():
    fd = define(lambda a, b: ops.exp(ops.matmul(a, b)), [[8, 4], [4, 6]], ".x x.", dtype=DataType.BFloat16)
    assert collectives(explain(fd)) == [("all_reduce", 8 * 6 * 2)]


def test_a_partial_sum_is_reduced_before_it_is_broadcast():
    fd = define(lambda x: ops.mul(x, ops.sum(x, [1], keepdim=True)), [[8, 6]], ".x")
    assert collectives(explain(fd)) == [("all_reduce", 8 * 4)]


def test_a_stack_of_weights_with_one_on_each_rank_needs_no_collective():
    assert collectives(explain(define(ops.linear, [[3, 8], [2, 5, 8], [2, 5]], ".. x.. x.", "x.."))) == []


def test_a_flattened_sequence_stays_sharded():
    def function(x, weight):
        return ops.reshape(ops.linear(ops.reshape(x, [12, 8]), weight), [3, 4, 5])

    assert collectives(explain(define(function, [[3, 4, 8], [5, 8]], ".x. ..", ".x."))) == []


@pytest.mark.parametrize("size", [8, 1024])
@pytest.mark.parametrize(
    ("sequence_parallel", "kinds"), [(False, ["all_reduce"]), (True, ["all_gather", "reduce_scatter"])]
)
def test_the_example_block_needs_the_same_collectives_at_any_scale(size, sequence_parallel, kinds):
    width, hidden = HEAD * size, size
    fd = define_block(DeviceMesh(range(size)), width, hidden, DataType.Float, sequence_parallel=sequence_parallel)
    shapes = zip(
        [(1, size, width), *weight_shapes(width, hidden).values()],
        [1 if sequence_parallel else None, *SHARDED_DIMS.values()],
    )
    inputs = [torch.empty([n // size if at == dim else n for at, n in enumerate(shape)]) for shape, dim in shapes]

    assert collectives(fd.explain(inputs, backend="aten")) == [(kind, size * width * 4) for kind in kinds * 2]


def test_work_between_collectives_is_fused_and_only_on_shards():
    shapes = [[64, 32], [96, 32], [96], [32, 96], [32]]
    report = explain(define(lambda *inputs: Mlp.define(ops, *inputs), shapes, "x. x. x .x .", "x."), "cuda")

    assert steps(report) == ["start c0", "wait for c0", "region 0", "start c1", "wait for c1", "region 1"]
    assert len(report.kernels) == 2
    assert "48" in report.graph
    assert "96" not in report.graph


def test_independent_work_runs_while_a_collective_is_under_way():
    def function(x, a, b):
        return ops.add(ops.exp(ops.sum(x, [1])), ops.matmul(a, b))

    report = explain(define(function, [[8, 6], [8, 4], [4]], ".x .. ."))
    assert steps(report) == ["region 0", "start c0", "region 1", "wait for c0", "region 2"]


def test_a_gathered_weight_is_fetched_one_layer_ahead():
    def function(x, *weights):
        for weight in weights:
            x = ops.tanh(ops.linear(x, annotate(ops.set(weight), MESH, "..")))
        return x

    order = steps(explain(define(function, [[8, 6]] + [[6, 6]] * 4, "x. x. x. x. x.")))

    assert order[:4] == ["start c0", "start c1", "wait for c0", "region 0"]
    under_way = [
        sum(each.startswith("start") - each.startswith("wait") for each in order[:end]) for end in range(len(order))
    ]
    assert max(under_way) == 2


def streamed(layouts, result_layout, rows=12):
    with FusionDefinition("aten") as fd:
        a, b = (
            annotate(fd.define_tensor(shape, True), MESH, layout) for shape, layout in zip([[rows, 4], [4, 6]], layouts)
        )
        fd.add_output(product := annotate(ops.matmul(a, b), MESH, result_layout))
        axis = int(result_layout[0] == "x")
        product.outer_split(axis, 3).axis(axis).parallelize(ParallelType.stream)
    return fd


def test_each_piece_of_a_matmul_is_multiplied_as_soon_as_it_is_gathered():
    order = steps(explain(streamed(["x.", ".x"], ".x")))
    assert order[1:] == [
        *(f"start c{n}" for n in range(3)),
        *(x for n in range(3) for x in (f"wait for c{n}", f"region {n + 1}")),
    ]


def test_each_piece_of_a_matmul_is_reduced_while_the_next_is_multiplied():
    report = explain(streamed([".x", "x."], "x."))

    assert steps(report)[:7] == [*(x for n in range(3) for x in (f"region {n}", f"start c{n}")), "wait for c0"]
    assert collectives(report) == [("reduce_scatter", 4 * 6 * 4)] * 3


def test_a_matmul_that_cannot_be_cut_says_so():
    report = explain(streamed([".x", "x."], "x.", rows=13))

    assert len(report.collectives) == 1
    assert "not cut for overlap" in str(report)


def test_new_batch_sizes_share_kernels():
    fd = define(lambda x: ops.exp(ops.sum(ops.reshape(x, [-1, 4, 16]), [2])), [[-1, 64]], "x.", "..")
    sources = [
        {each.source for each in fd.explain([torch.zeros(rows, 64)], backend="cuda").kernels} for rows in (5, 7, 9, 11)
    ]

    assert sources[1] == sources[2] == sources[3] != set()


def test_a_tensor_with_an_empty_mesh_is_plain():
    with FusionDefinition("aten") as fd:
        fd.add_output(ops.neg(fd.define_tensor([-1])))
    tensor = DistributedTensor(torch.ones(3), DeviceMesh([]))

    assert fd.execute([tensor])[0].tolist() == [-1] * 3
    assert (tensor.mesh.size, tensor.axis_sharded_on(ParallelType.mesh_x), fd.fec.get_output_shardings()) == (0, -1, [])
    assert not dist.is_initialized()


def test_mesh_x_is_the_last_dim_of_a_mesh():
    tensor = DistributedTensor(torch.ones(2, 3), mesh := DeviceMesh(torch.arange(6).view(3, 2)))
    tensor.set_axis_is_sharded_on(-1, ParallelType.mesh_y)
    with FusionDefinition("aten") as fd:
        fd.add_output(ops.sum(fd.define_tensor([-1, -1]), [1]))

    assert (mesh.size, mesh.shape, tensor.mesh) == (6, (3, 2), mesh)
    assert [tensor.axis_sharded_on(each) for each in (ParallelType.mesh_x, ParallelType.mesh_y)] == [-1, 1]
    assert [each.ranks for each in fd.explain([tensor]).collectives] == [(0, 2, 4)]


@pytest.mark.parametrize(
    ("splits", "bound", "expected"),
    [
        (lambda x: x.outer_split(0, 2), {0: "mesh_x"}, [6, 7, 8, 9, 10, 11]),
        (lambda x: x.inner_split(0, 6), {0: "mesh_x"}, [6, 7, 8, 9, 10, 11]),
        (lambda x: x.inner_split(0, 2), {1: "mesh_x"}, [1, 3, 5, 7, 9, 11]),
        (lambda x: x.outer_split(0, 3).outer_split(1, 2), {1: "mesh_x"}, [2, 3, 6, 7, 10, 11]),
        (lambda x: x.outer_split(0, 2).outer_split(1, 2), {0: "mesh_y", 1: "mesh_x"}, [3, 4, 5]),
        (lambda x: x.outer_split(0, 2).outer_split(1, 2), {0: "mesh_x", 1: "mesh_y"}, [6, 7, 8]),
    ],
)
def test_shard_tensor_follows_nested_splits(monkeypatch, splits, bound, expected):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with FusionDefinition() as fd:
        (x := fd.define_tensor([-1], dtype=DataType.Int)).set_device_mesh(DeviceMesh([[0, 1], [2, 3]]))
        splits(x)
        for axis, name in bound.items():
            x.axis(axis).parallelize(ParallelType[name])

    assert shard_tensor(torch.arange(12), x).tolist() == expected
    assert DeviceMesh([3, 2, 1]).shard_tensor(torch.arange(5), 0).tolist() == [4]


@pytest.mark.parametrize(
    "names",
    [
        "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
        "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE",
        "SLURM_PROCID SLURM_NTASKS SLURM_LOCALID SLURM_NTASKS_PER_NODE",
    ],
)
def test_the_position_comes_from_the_launcher(monkeypatch, names):
    for name, value in zip(names.split(), "5814"):
        monkeypatch.setenv(name, value)
    at = Communicator()
    assert (at.rank(), at.size(), at.local_rank(), at.local_size()) == (5, 8, 1, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: DeviceMesh([0, 1, 1]), RuntimeError, "1 is repeated"),
        (lambda: DeviceMesh([-1]), RuntimeError, "negative"),
        (lambda: DeviceMesh([0.5]), TypeError, "sequence of ints"),
        (lambda: DeviceMesh([[0, 1], [2]]), TypeError, "rectangular"),
        (lambda: DeviceMesh([[[[0]]]]), RuntimeError, "1 to 3 dims"),
        (lambda: DistributedTensor([1], MESH), TypeError, "torch.Tensor"),
        (lambda: DistributedTensor(torch.ones(1), [0, 1]), TypeError, "DeviceMesh"),
        (
            lambda: DistributedTensor(torch.ones(1), MESH).set_axis_is_sharded_on(0, ParallelType.mesh_y),
            RuntimeError,
            "no dim mesh_y",
        ),
        (
            lambda: DistributedTensor(torch.ones(1), MESH).set_axis_is_sharded_on(1, ParallelType.mesh_x),
            RuntimeError,
            "out of range",
        ),
        (
            lambda: fusion.execute_with_dtensors(define(ops.neg, [[2]], "x"), [torch.ones(1)]),
            RuntimeError,
            "none of the inputs",
        ),
        (lambda: define(ops.neg, [[2]], "x").manual_execute([torch.ones(1)]), RuntimeError, "one device"),
        (lambda: define(ops.neg, [[2]], "x").validate([torch.ones(1)]), RuntimeError, "needs reference_outputs"),
        (
            lambda: define(ops.neg, [[5]], "x").explain([torch.ones(2)]),
            RuntimeError,
            r"shape \[2\], but it must be \[3\]",
        ),
        (
            lambda: define(ops.neg, [[4]], "x").explain([DistributedTensor(torch.ones(2), MESH)]),
            RuntimeError,
            "the definition has it as",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("mesh", "loop", "binding", "message"),
    [
        (MESH, lambda x: x.outer_split(0, 3), "mesh_x", "extent 3 bound to mesh_x"),
        (MESH, lambda x: x.inner_split(0, 5), "mesh_x", "do not divide dim 0"),
        (MESH, lambda x: x.merge(0, 1), "mesh_x", "merged axis"),
        (MESH, lambda x: x, "mesh_y", "has no such dim"),
        (DeviceMesh(), lambda x: x, "mesh_x", "no mesh: call set_device_mesh"),
    ],
)
def test_bad_annotations(mesh, loop, binding, message):
    with FusionDefinition("aten") as fd:
        fd.add_output(ops.neg(x := fd.define_tensor([6, 4])))
        x.set_device_mesh(mesh)
        loop(x).axis(0).parallelize(ParallelType[binding])

    with pytest.raises(RuntimeError, match=message):
        fd.explain([torch.ones(3, 4)])
