"""A tensor- and sequence-parallel transformer block, checked against one device. Run it with

torchrun --standalone --nproc-per-node 2 examples/parallel_block.py
"""

import torch
import torch.nn.functional as F
from fusion.pytorch_utils import torch_dtype_to_nvfuser_dtype

from fusion import DataType, FusionDefinition, ParallelType, multidevice

HEAD, EPS = 64, 1e-5

SHARDED_DIMS = {"norm1": None, "q": 0, "k": 0, "v": 0, "out": 1, "norm2": None, "gate": 0, "up": 0, "down": 1}
"""Each rank has some heads of the attention, and some hidden features of the MLP."""


def weight_shapes(width: int, hidden: int) -> dict[str, tuple[int, ...]]:
    others = {
        "norm1": (width,),
        "norm2": (width,),
        "gate": (hidden, width),
        "up": (hidden, width),
        "down": (width, hidden),
    }
    return {name: others.get(name, (width, width)) for name in SHARDED_DIMS}


def shard(tensor, mesh: multidevice.DeviceMesh, dim: int | None) -> None:
    tensor.set_device_mesh(mesh)
    if dim is not None:
        tensor.outer_split(dim, mesh.size)
        tensor.axis(dim).parallelize(ParallelType.mesh_x)


def define_block(
    mesh: multidevice.DeviceMesh, width: int, hidden: int, dtype: DataType, *, sequence_parallel: bool = True
) -> FusionDefinition:
    """The math is that of one device, in global shapes. The last lines say how the tensors are sharded."""
    with FusionDefinition() as fd:
        ops = fd.ops
        x = fd.define_tensor([-1, -1, width], True, dtype)
        w = {name: fd.define_tensor(shape, True, dtype) for name, shape in weight_shapes(width, hidden).items()}

        def rms_norm(x, weight):
            mean_square = ops.div(ops.sum(ops.mul(x, x), [-1], keepdim=True), width)
            return ops.cast(ops.mul(ops.mul(x, ops.rsqrt(ops.add(mean_square, EPS))), weight), dtype)

        def heads(x):
            return ops.permute(ops.reshape(x, [x.size(0), x.size(1), width // HEAD, HEAD]), [0, 2, 1, 3])

        normal = rms_norm(x, w["norm1"])
        mixed = ops.sdpfa_fwd(*(heads(ops.linear(normal, w[name])) for name in "qkv"), is_causal=True)[0]
        y = ops.add(x, ops.linear(ops.reshape(ops.permute(mixed, [0, 2, 1, 3]), x.shape()), w["out"]))
        normal = rms_norm(y, w["norm2"])
        gated = ops.mul(ops.silu(ops.linear(normal, w["gate"])), ops.linear(normal, w["up"]))
        result = ops.cast(ops.add(y, ops.linear(ops.cast(gated, dtype), w["down"])), dtype)
        fd.add_output(result)

        for tensor in (x, y, result):
            shard(tensor, mesh, 1 if sequence_parallel else None)
        for name, dim in SHARDED_DIMS.items():
            shard(w[name], mesh, dim)
    return fd


def reference_block(x: torch.Tensor, w: dict[str, torch.Tensor]) -> torch.Tensor:
    normal = F.rms_norm(x, x.shape[-1:], w["norm1"], EPS)
    q, k, v = (F.linear(normal, w[name]).unflatten(-1, (-1, HEAD)).transpose(1, 2) for name in "qkv")
    y = x + F.linear(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2), w["out"])
    normal = F.rms_norm(y, x.shape[-1:], w["norm2"], EPS)
    return y + F.linear(F.silu(F.linear(normal, w["gate"])) * F.linear(normal, w["up"]), w["down"])


def random_weights(width: int, hidden: int) -> dict[str, torch.Tensor]:
    shapes = weight_shapes(width, hidden)
    return {name: torch.randn(shape) * shape[-1] ** -0.5 + (len(shape) == 1) for name, shape in shapes.items()}


def main() -> None:
    communicator = multidevice.Communicator.instance()
    mesh = multidevice.DeviceMesh(range(communicator.size()))
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    width, hidden, length = 2 * HEAD * mesh.size, 256 * mesh.size, 32 * mesh.size
    fd = define_block(mesh, width, hidden, torch_dtype_to_nvfuser_dtype(dtype))

    torch.manual_seed(0)  # Every rank makes the same whole tensors, and keeps its shard.
    x, *weights = (each.to(dtype) for each in (torch.randn(2, length, width), *random_weights(width, hidden).values()))
    inputs = [multidevice.shard_tensor(*each).to(device) for each in zip((x, *weights), fd.fusion.inputs())]
    (y,) = fd.execute(inputs)

    whole = reference_block(x.double(), {name: each.double() for name, each in zip(SHARDED_DIMS, weights)})
    expected = mesh.shard_tensor(whole, 1)
    error = ((y.cpu() - expected).norm() / expected.norm()).item()
    assert error < 16 * torch.finfo(dtype).eps, f"the relative error is {error}"
    if communicator.rank() == 0:
        report = fd.explain(inputs)
        print(f"Rank 0 of {mesh.size} has {list(y.shape)} of {list(whole.shape)}, within {error:.1e} of FP64.")
        print(
            f"It runs {len(report.kernels)} generated kernels, and these collectives:", *report.collectives, sep="\n  "
        )


if __name__ == "__main__":
    main()
