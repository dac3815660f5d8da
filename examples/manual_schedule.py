"""Schedules a row sum by hand: a block for each row, in which every thread sums a share of 16-byte vectors."""

import torch

from fusion import DataType, FusionDefinition, ParallelType

THREADS = 128
VECTOR = 4


def define_row_sum(backend: str) -> FusionDefinition:
    with FusionDefinition(backend=backend) as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.Float)
        total = fd.ops.sum(x, [1])
        fd.add_output(total)

        loaded = x.cache_after()

        # [rows, width] becomes [rows, steps, THREADS, VECTOR].
        total.split(1, VECTOR)
        total.split(1, THREADS)
        # Each thread sums its own steps and vectors, which leaves `total` the sum across the threads.
        partial = total.rfactor([1, 3])
        fd.sched.transform_like(partial)

        partial.axis(0).parallelize(ParallelType.grid_x)
        partial.axis(2).parallelize(ParallelType.block_x)
        fd.sched.parallelize_like(partial)
        loaded.axis(3).parallelize(ParallelType.vectorize)

        # Loading inside the loop over steps keeps one vector at a time in a thread's registers.
        fd.sched.inline_at(partial, 3, selected_tensors=[loaded])
    return fd


def main() -> None:
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        print("No GPU was found, so the CUDA kernel runs on the emulator.\n")

    torch.manual_seed(0)
    x = torch.randn(32, 3000, device="cuda" if on_gpu else "cpu")
    fd = define_row_sum("cuda" if on_gpu else "emulator")
    (total,) = fd.manual_execute([x])
    torch.testing.assert_close(total.double(), x.double().sum(1), rtol=1e-5, atol=1e-4)

    report = fd.explain([x], manual=True)
    print(f"The plan:\n\n{report}\n\nThe kernel:\n\n{report.kernels[0].source}\n")
    print(f"The sums of {x.shape[0]} rows of {x.shape[1]} match FP64.")


if __name__ == "__main__":
    main()
