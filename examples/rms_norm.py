"""Fuses an RMSNorm into one kernel, checks it against FP64, and prints the plan, the kernel and a timing."""

import statistics
import time

import torch

from fusion import DataType, FusionDefinition

EPS = 1e-5


def define_rms_norm(backend: str) -> FusionDefinition:
    with FusionDefinition(backend=backend) as fd:
        ops = fd.ops
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.BFloat16)
        weight = fd.define_tensor([-1], contiguity=True, dtype=DataType.BFloat16)

        values = ops.cast(x, DataType.Float)
        mean_square = ops.div(ops.sum(ops.mul(values, values), [1], keepdim=True), x.size(1))
        normal = ops.mul(values, ops.rsqrt(ops.add(mean_square, EPS)))
        fd.add_output(ops.cast(ops.mul(normal, ops.cast(weight, DataType.Float)), DataType.BFloat16))
    return fd


def check(y: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> float:
    """Requires every element to be within one BF16 ulp of the FP64 result, and returns the relative RMS error."""
    x, y = x.double(), y.double()
    reference = x * torch.rsqrt(x.square().mean(1, keepdim=True) + EPS) * weight.double()
    torch.testing.assert_close(y, reference, rtol=2**-7, atol=1e-6)
    return ((y - reference).norm() / reference.norm()).item()


def microseconds(fd: FusionDefinition, inputs: list[torch.Tensor], calls: int) -> float:
    """The time of one call, as the median of five batches."""
    wait = torch.cuda.synchronize if inputs[0].is_cuda else torch.cpu.synchronize
    times = []
    for _ in range(5):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            fd.execute(inputs)
        wait()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, rows, width = ("cuda", 16384, 4096) if on_gpu else ("cpu", 2048, 4096)

    torch.manual_seed(0)
    x = torch.randn(rows, width, dtype=torch.bfloat16, device=device)
    weight = torch.randn(width, dtype=torch.bfloat16, device=device)
    fd = define_rms_norm(device)
    (y,) = fd.execute([x, weight])
    error = check(y, x, weight)

    report = fd.explain([x, weight])
    print(f"The plan:\n\n{report}\n\nThe kernel:\n\n{report.kernels[0].source}\n")
    print(f"RMSNorm of {rows}x{width} in BF16 matches FP64, with a relative RMS error of {error:.1e}.")

    elapsed = microseconds(fd, [x, weight], calls=100 if on_gpu else 10)
    bandwidth = (x.nbytes + weight.nbytes + y.nbytes) / elapsed / 1e3
    print(f"A call takes {elapsed:.1f} us on {report.device}, which is {bandwidth:.0f} GB/s.")


if __name__ == "__main__":
    main()
