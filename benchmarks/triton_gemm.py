"""A GEMM in Triton that is kept from `wgmma`, as a rival for the kernels that are built on `mma.sync`.

Every size and stride is compiled in, and Triton's own tuner takes the fastest of a few tiles for each shape.
"""

import os

import triton
import triton.language as tl
from torch import Tensor

os.environ["DISABLE_MMA_V3"] = "1"

# The tile's M, N and K, the warps, and the stages.
TILES = ((128, 256, 64, 8, 3), (256, 128, 64, 8, 3), (128, 128, 64, 4, 3), (128, 128, 32, 4, 4), (64, 64, 128, 4, 3))
CONFIGS = [
    triton.Config({"TILE_M": m, "TILE_N": n, "TILE_K": k}, num_warps=warps, num_stages=stages)
    for m, n, k, warps, stages in TILES
]


@triton.jit
def _gemm(
    a,
    b,
    d,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A_M: tl.constexpr,
    A_K: tl.constexpr,
    B_K: tl.constexpr,
    B_N: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
):
    # Consecutive blocks go down a band of eight rows of tiles, so that they share operands in L2.
    tile_m, tile_n = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.cdiv(M, TILE_M), tl.cdiv(N, TILE_N), 8)
    rows = (tile_m * TILE_M + tl.arange(0, TILE_M))[:, None]
    columns = (tile_n * TILE_N + tl.arange(0, TILE_N))[None, :]
    has_row, has_column = (rows < M) | (M % TILE_M == 0), (columns < N) | (N % TILE_N == 0)
    k = tl.arange(0, TILE_K)
    left, right = a + rows * A_M + k[None, :] * A_K, b + k[:, None] * B_K + columns * B_N
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, K, TILE_K):
        has_k = (k < K - start) | (K % TILE_K == 0)
        x, y = tl.load(left, has_row & has_k[None, :], 0.0), tl.load(right, has_k[:, None] & has_column, 0.0)
        sums = tl.dot(x, y, sums)
        left, right = left + TILE_K * A_K, right + TILE_K * B_K
    tl.store(d + rows * N + columns, sums.to(d.dtype.element_ty), has_row & has_column)


_tuned = triton.autotune(CONFIGS, key=["M", "N", "K", "A_M", "B_K"])(_gemm)


def gemm(a: Tensor, b: Tensor, d: Tensor) -> None:
    """Writes `a @ b` into the contiguous `d`."""
    (m, k), n = a.shape, b.size(1)

    def grid(tile: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(n, tile["TILE_N"]), triton.cdiv(m, tile["TILE_M"])

    if "wgmma" in _tuned[grid](a, b, d, m, n, k, *a.stride(), *b.stride()).asm["ptx"]:
        raise RuntimeError("this release of Triton uses wgmma although DISABLE_MMA_V3 is set")
