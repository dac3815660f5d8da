"""Blocks of a transformer as definitions, each with a plain PyTorch twin, and a way to compare the two across ranks."""

import math
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

import fusion
from fusion import DataType, DistributedTensor, ParallelType
from fusion.distributed.transforms import Transform
from fusion.multidevice import DeviceMesh

MESH_TYPES = {"x": ParallelType.mesh_x, "y": ParallelType.mesh_y}
HEAD = 4
"""The features of one head."""


def world_mesh():
    """Four ranks form a square."""
    size = dist.get_world_size()
    return DeviceMesh([[0, 1], [2, 3]] if size == 4 else range(size))


def cuts(mesh, layout):
    """A layout has a letter for each dim: the dim of the mesh that cuts it, or a dot. A flat mesh has no `y`."""
    axes = dict(zip("xy", reversed(range(len(mesh.shape)))))
    return [(dim, name, axes[name]) for dim, name in enumerate(layout) if name in axes]


def annotate(tv, mesh, layout):
    tv.set_device_mesh(mesh)
    for dim, name, axis in reversed(cuts(mesh, layout)):
        tv.outer_split(dim, mesh.shape[axis]).axis(dim).parallelize(MESH_TYPES[name])
    return tv


def chunk(whole, mesh, layout):
    """This rank's part, as `torch.chunk` cuts it."""
    place = torch.unravel_index(torch.tensor(dist.get_rank()), mesh.shape)
    for dim, _, axis in cuts(mesh, layout):
        chunks = whole.chunk(mesh.shape[axis], dim)
        whole = chunks[place[axis]] if place[axis] < len(chunks) else whole.narrow(dim, 0, 0)
    return whole.clone(memory_format=torch.contiguous_format)


def distributed(whole, mesh, layout, device="cpu"):
    tensor = DistributedTensor(chunk(whole, mesh, layout).to(device), mesh, whole.shape)
    for dim, name, _ in cuts(mesh, layout):
        tensor.set_axis_is_sharded_on(dim, MESH_TYPES[name])
    return tensor


def softmax(ops, x):
    weights = ops.exp(ops.sub(x, ops.max(x, [-1], keepdim=True)))
    return ops.div(weights, ops.sum(weights, [-1], keepdim=True))


class Mlp:
    @staticmethod
    def inputs(even):
        batch, length, width, hidden = (4, 6, 8, 12) if even else (3, 5, 8, 7)
        shapes = (batch, length, width), (hidden, width), (hidden,), (width, hidden), (width,)
        return [torch.randn(shape) for shape in shapes]

    @staticmethod
    def define(ops, x, up, up_bias, down, down_bias):
        return ops.add(x, ops.linear(ops.silu(ops.linear(x, up, up_bias)), down, down_bias))

    @staticmethod
    def reference(x, up, up_bias, down, down_bias):
        return x + F.linear(F.silu(F.linear(x, up, up_bias)), down, down_bias)


class Attention:
    """Uneven shards have three heads on two ranks, so the weights have a dim of heads."""

    @staticmethod
    def inputs(even):
        batch, length, width, heads = (4, 6, 8, 4) if even else (3, 5, 8, 3)
        shapes = (batch, length, width), *[(heads, HEAD, width)] * 3, (width, heads, HEAD)
        return [torch.randn(shape) / 2 for shape in shapes]

    @staticmethod
    def define(ops, x, *weights):
        (batch, length, width), heads = x.shape(), weights[0].size(0)
        features = ops.mul(heads, HEAD)
        flat = (ops.linear(x, ops.reshape(each, [features, width])) for each in weights[:3])
        q, k, v = (ops.permute(ops.reshape(each, [batch, length, heads, HEAD]), [0, 2, 1, 3]) for each in flat)
        scores = ops.mul(ops.matmul(q, ops.permute(k, [0, 1, 3, 2])), HEAD**-0.5)
        is_past = ops.le(ops.iota(length), ops.broadcast(ops.iota(length), [False, True]))
        mixed = ops.matmul(softmax(ops, ops.where(is_past, scores, -math.inf)), v)
        mixed = ops.reshape(ops.permute(mixed, [0, 2, 1, 3]), [batch, length, features])
        return ops.linear(mixed, ops.reshape(weights[3], [width, features]))

    @staticmethod
    def reference(x, *weights):
        q, k, v = (torch.einsum("bsw,hfw->bhsf", x, each) for each in weights[:3])
        return torch.einsum("bhsf,whf->bsw", F.scaled_dot_product_attention(q, k, v, is_causal=True), weights[3])


class CrossEntropy:
    @staticmethod
    def inputs(even):
        rows, vocabulary = (6, 10) if even else (5, 11)
        return [torch.randn(rows, vocabulary) * 5, torch.randperm(vocabulary)[:rows]]

    @staticmethod
    def define(ops, logits, labels):
        shifted = ops.sub(logits, ops.max(logits, [1], keepdim=True))
        chosen = ops.squeeze(ops.gather(shifted, ops.broadcast(labels, [False, True]), 1), [1])
        return ops.sub(ops.log(ops.sum(ops.exp(shifted), [1])), chosen)

    @staticmethod
    def reference(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none")


class Norm:
    @staticmethod
    def inputs(even):
        rows, width = (4, 10) if even else (1, 9)  # On a square, two ranks then have no row.
        return [torch.randn(rows, width) + 3, torch.randn(width)]

    @staticmethod
    def define(ops, x, weight):
        variance, mean = ops.var_mean(x, [1], correction=0, keepdim=True)
        return ops.mul(ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, 1e-5))), weight)

    @staticmethod
    def reference(x, weight):
        return F.layer_norm(x, weight.shape, weight)


class Scale:
    @staticmethod
    def inputs(even):
        return [torch.randn((4, 6, 8) if even else (3, 1, 5))]

    @staticmethod
    def define(ops, x):
        return ops.mul(x, 2.0)

    @staticmethod
    def reference(x):
        return x * 2


CASES = {
    "data-parallel MLP": (Mlp, "xy. .. . .. .", "xy.", []),
    "tensor-parallel MLP": (Mlp, "y.. x. x .x .", "y..", ["all_reduce"]),
    "sequence-parallel MLP": (Mlp, "yx. x. x .x .", "yx.", ["all_gather", "reduce_scatter"]),
    "data-parallel attention": (Attention, "x.. ... ... ... ...", "x..", []),
    "tensor-parallel attention": (Attention, "y.. x.. x.. x.. .x.", "y..", ["all_reduce"]),
    "sequence-parallel attention": (Attention, "yx. x.. x.. x.. .x.", "yx.", ["all_gather", "reduce_scatter"]),
    "cross-entropy": (CrossEntropy, "yx y", "y", ["all_reduce"] * 3),
    # The sum, and at once the two extremes that tell a constant row. Then the squares.
    "norm": (Norm, "yx x", "yx", ["all_reduce"] * 4),
    "all-to-all": (Scale, "yx.", "y.x", ["all_to_all"]),
    "pointwise": (Scale, "y.x", "y.x", []),
}
"""The program, the layout of each input and of the output, and the collectives that it needs."""


def define(program, wholes, mesh, layouts, result_layout, backend):
    with fusion.FusionDefinition(backend) as fd:
        types = [DataType.Float if x.is_floating_point() else DataType.Int for x in wholes]
        inputs = [fd.define_tensor([-1] * x.dim(), True, dtype) for x, dtype in zip(wholes, types)]
        fd.add_output(result := program.define(fd.ops, *inputs))
        for tv, layout in zip([*inputs, result], [*layouts, result_layout], strict=True):
            annotate(tv, mesh, layout)
    return fd


def sending_to_itself(case, *arguments):
    """Keeps the collectives of a lone rank, which is the only way to reach NCCL with one GPU."""
    with mock.patch.object(Transform, "is_idle", False):
        return case(*arguments)


def check_case(name, even, backend, device="cpu", communicates=True):
    """Even shards are passed as plain tensors."""
    (program, layouts, result_layout, collectives), mesh = CASES[name], world_mesh()
    wholes, layouts = program.inputs(even), layouts.split()
    fd = define(program, wholes, mesh, layouts, result_layout, backend)
    inputs = [distributed(whole, mesh, layout, device) for whole, layout in zip(wholes, layouts)]
    inputs = [x.local for x in inputs] if even else inputs

    (result,) = fd.execute(inputs)

    expected = program.reference(*(x.double() if x.is_floating_point() else x for x in wholes))
    torch.testing.assert_close(result.cpu().double(), chunk(expected, mesh, result_layout), rtol=1e-4, atol=1e-4)
    report = fd.explain(inputs)
    if result.numel() or dist.get_world_size() < 4:  # Ranks that share nothing but empty tensors skip a collective.
        assert [each.kind for each in report.collectives] == collectives * communicates, report
    assert backend in ("aten", "nvfuser") or report.kernels or not result.numel(), report
