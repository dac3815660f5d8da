"""Schedules a column sum by hand, with TMA loads into swizzled shared memory and a reduction across the grid."""

import torch

from fusion import DataType, FusionDefinition, LoadStoreOpType, MemoryType, ParallelType

ROWS, COLUMNS = 64, 32
"""The sides of a tile. A row of 32 floats is 128 bytes, which is the widest that TMA swizzles."""
TILES = 4
"""The number of tiles that each block sums, one after another."""


def define_column_sum(backend: str | None = None) -> FusionDefinition:
    with FusionDefinition(backend=backend) as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.Float)
        total = fd.ops.sum(x, [0])
        fd.add_output(total)

        tile = x.cache_after(LoadStoreOpType.tma)
        tile.set_memory_type(MemoryType.shared)

        # [rows, columns] becomes [row blocks, column blocks, TILES, ROWS, COLUMNS].
        total.split(1, COLUMNS).split(0, ROWS).split(0, TILES).reorder({3: 1})
        fd.sched.transform_like(total)
        total.axis(0).parallelize(ParallelType.grid_x)  # A reduced axis, so this sum is across the grid.
        total.axis(1).parallelize(ParallelType.grid_y)
        fd.sched.parallelize_like(total)

        # The box becomes [ROWS / 8, 8, 8, 4]. Each row's eight pieces of 16 bytes are swizzled by the row's number.
        tile.split(4, 4).split(3, 8).swizzle(4, 5)
        for axis in tile.get_loop_domain()[3:]:
            axis.parallelize(ParallelType.tma)

        # A warp reads one row at a time. Each thread sums 16 rows of each tile, and then the four warps meet.
        total.split(3, 4)
        total.axis(4).parallelize(ParallelType.block_y)
        total.axis(5).parallelize(ParallelType.block_x)
        fd.sched.inline_at(total, 3, selected_tensors=[tile])
    return fd


def main() -> None:
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        print("No GPU was found, so the CUDA kernels run on the emulator.\n")

    torch.manual_seed(0)
    x = torch.randn(100_000 if on_gpu else 700, 72, device="cuda" if on_gpu else "cpu")
    fd = define_column_sum()
    (total,) = fd.manual_execute([x])
    torch.testing.assert_close(total.double(), x.double().sum(0), rtol=1e-5, atol=1e-3)
    for kernel in fd.explain([x], manual=True).kernels:
        print(f"Grid {kernel.grid}, block {kernel.block}:\n\n{kernel.source}")
    print(f"All sums of {x.shape[1]} columns of {x.shape[0]} match FP64.")


if __name__ == "__main__":
    main()
