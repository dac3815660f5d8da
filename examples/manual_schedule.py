"""Schedules a row sum by hand, step by step, from one serial thread to a block of 16-byte loads for each row."""

import torch

from fusion import DataType, FusionDefinition, ParallelType, PythonProfiler, SchedulerType, TensorView

THREADS = 128
VECTOR = 4


def one_thread(fd: FusionDefinition, x: TensorView, total: TensorView) -> None:
    """With no schedule, both loops are serial."""


def a_thread_for_each_row(fd: FusionDefinition, x: TensorView, total: TensorView) -> None:
    """Parallel, but neighbouring threads read a whole row apart."""
    total.split(0, THREADS)
    total.axis(0).parallelize(ParallelType.grid_x)
    total.axis(1).parallelize(ParallelType.block_x)


def a_block_for_each_row(fd: FusionDefinition, x: TensorView, total: TensorView) -> None:
    """Neighbouring threads read neighbouring elements."""
    # [rows, width] becomes [rows, iterations, THREADS].
    total.split(1, THREADS)
    # Each thread sums over its own iterations, and `total` then sums across the threads.
    partial = total.rfactor([1])
    partial.axis(0).parallelize(ParallelType.grid_x)
    partial.axis(2).parallelize(ParallelType.block_x)
    fd.sched.parallelize_like(partial)


def with_vectors(fd: FusionDefinition, x: TensorView, total: TensorView) -> None:
    """Each load brings 16 bytes."""
    loaded = x.cache_after()

    # [rows, width] becomes [rows, iterations, THREADS, VECTOR].
    total.split(1, VECTOR)
    total.split(1, THREADS)
    partial = total.rfactor([1, 3])
    fd.sched.transform_like(partial)

    partial.axis(0).parallelize(ParallelType.grid_x)
    partial.axis(2).parallelize(ParallelType.block_x)
    fd.sched.parallelize_like(partial)
    loaded.axis(3).parallelize(ParallelType.vectorize)

    # Loading inside the serial loop keeps one vector at a time in a thread's registers.
    fd.sched.inline_at(partial, 3, selected_tensors=[loaded])


def the_schedulers_own_with_an_edit(fd: FusionDefinition, x: TensorView, total: TensorView) -> None:
    """The automatic scheduler also unrolls, so that several loads are in flight."""
    params = fd.sched.compute_heuristics(fd.fusion, SchedulerType.reduction, [torch.empty(1024, 3000)])
    params.lparams.bdimx = THREADS
    fd.sched.schedule(fd.fusion, SchedulerType.reduction, params)


SCHEDULES = (one_thread, a_thread_for_each_row, a_block_for_each_row, with_vectors, the_schedulers_own_with_an_edit)


def define_row_sum(backend: str | None, schedule=with_vectors) -> FusionDefinition:
    with FusionDefinition(backend=backend) as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.Float)
        total = fd.ops.sum(x, [1])
        fd.add_output(total)
        schedule(fd, x, total)
    return fd


def main() -> None:
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        print("No GPU was found, so the CUDA kernels run on the emulator, and are not timed.\n")

    torch.manual_seed(0)
    x = torch.randn(8192 if on_gpu else 32, 3000, device="cuda" if on_gpu else "cpu")
    for schedule in SCHEDULES:
        fd = define_row_sum(None, schedule)
        (total,) = fd.manual_execute([x])
        torch.testing.assert_close(total.double(), x.double().sum(1), rtol=1e-5, atol=1e-3)
        (kernel,) = fd.explain([x], manual=True).kernels
        print(f"{schedule.__name__}: grid {kernel.grid}, block {kernel.block}")
        if on_gpu:
            with PythonProfiler(auto_scheduled=False) as profiler:
                fd.manual_execute([x])
            print(profiler.profile, end="\n\n")

    print(f"\nThe kernel with vectors:\n\n{define_row_sum(None).explain([x], manual=True).kernels[0].source}\n")
    print(f"All sums of {x.shape[0]} rows of {x.shape[1]} match FP64.")


if __name__ == "__main__":
    main()
