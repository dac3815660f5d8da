"""Scaled and grouped matmuls, written straight in the IR."""

import torch
from lowering.programs.matmuls import working_kernels
from support import close, nvrtc_arch

from fusion.backends.cuda import nvrtc
from fusion.ir import DataType, Graph, Output, matmuls
from fusion.ir.primitives import cast
from fusion.ir.scalar import as_index
from fusion.ir.tensor import Grouping, Input
from fusion.runtime import Executor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def executor(program, inputs, backend, targets=()):
    """The program's first results are written into the inputs at `targets`."""
    declared = [
        Input((), tuple(map(as_index, x.shape)), DataType.from_torch(x.dtype), tuple(range(x.dim()))) for x in inputs
    ]
    values = program(*declared)
    outputs = (Output(x, *targets[number : number + 1]) for number, x in enumerate(values))
    return Executor(Graph(tuple(declared), tuple(outputs)), backend, matmul="fusion")


def check(backend, program, inputs, expected, targets=(), alone=True):
    """Runs the program as one GEMM kernel that neither spills nor serialises, and gives that kernel."""
    work, moved = executor(program, inputs, backend.name, targets), backend.move_all(inputs)
    report = work.explain(moved)
    (kernel,) = (each for each in report.kernels if each.scheduler == "matmul")
    assert (len(working_kernels(report)) == 1, report.fallbacks) == (alone, ()), str(report)
    usage = nvrtc.resource_usage(kernel.source, nvrtc_arch())
    assert (usage.spill_bytes, usage.serializes_wgmma) == (0, False), kernel.schedule
    for actual, wanted in zip(work.run(moved), expected, strict=True):
        close(actual, wanted, scale=8)
    return kernel


def operand(*shape, dtype=E4M3):
    """A random K-major FP8 matrix. Sums of 128 products are exact, even at the tensor cores' precision for FP8."""
    memory = torch.full((*shape[:-1], -(-shape[-1] // 16) * 16), torch.nan).to(dtype)
    return memory[..., : shape[-1]].copy_(torch.randint(-2, 3, shape) / 4)


def scales(x, rows, block):
    return torch.randint(1, 8, (*x.shape[:-2], -(-x.size(-2) // rows), -(-x.size(-1) // block))) / 4


def dequantized(x, scale, rows, block):
    each = scale.repeat_interleave(rows, -2).repeat_interleave(block, -1)
    return x.double() * each[..., : x.size(-2), : x.size(-1)]


def transposed(x):
    return matmuls.primitives.permute(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def scaled(a, b, a_scale, b_scale, recipe=(1, 128, 128), groups=None):
    """`a @ b.mT`."""
    left = matmuls.repeat_interleave(a_scale, a.rank - 2, recipe[0], a.shape[-2])
    right = matmuls.repeat_interleave(b_scale, b.rank - 2, recipe[1], b.shape[-2])
    return matmuls.matmul(a, transposed(b), matmuls.Scales(left, transposed(right), recipe[2]), groups)


def groups(cut, *bounds, run=1):
    return matmuls.Groups(Grouping(cut, run), bounds)


def narrow(x):
    return cast(x, DataType.BFloat16)
