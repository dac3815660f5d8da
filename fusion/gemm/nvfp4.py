"""GEMMs of NVFP4 operands. Hopper has no instruction for them, but BF16 holds a value times its scale exactly."""

from __future__ import annotations

import torch
from torch import Tensor

from fusion import ir
from fusion.gemm.calls import Runner, compiled
from fusion.gemm.checks import Pair, checked_pair, expect_dtype, expect_rows, matched_sizes
from fusion.gemm.custom_ops import writes
from fusion.gemm.dense import NT
from fusion.gemm.encodings import FP4, Encoding
from fusion.gemm.graphs import Constants, constants_of, contract, declare
from fusion.gemm.problems import Addend, adding, call_gemm, empty_gemm, expect_result
from fusion.gemm.utils import ceil_div
from fusion.ir import DataType
from fusion.ir.formats.bitwise import unpack_e2m1
from fusion.ir.formats.quantization import NVFP4_BLOCK, dequantize
from fusion.ir.formats.scale_layouts import TILE
from fusion.ir.primitives import bitcast, cast, permute, reshape

_IN_TILE = {"x": 32, "y": 4, "z": 4}


@writes
def cublaslt_nvfp4_gemm_nt(a: Pair, b: Pair, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a @ b.T`, for FP4 pairs with an E4M3 scale for each 16 values, in cuBLASLt's tiles."""
    call_gemm(_prepare, (), (a, b), d, c)


def _prepare(addend: Addend, a: Pair, b: Pair, d: Tensor, c: Tensor | None = None) -> Runner:
    a, b = checked_pair("a", a), checked_pair("b", b)
    sizes = matched_sizes(a=(a[0], "mK"), b=(b[0], "nK"), d=(d, "mn"), c=(d if c is None else c, "mn"))
    expect_result(d, c)
    for name, (data, scales), rows in (("a", a, sizes["m"]), ("b", b, sizes["n"])):
        expect_dtype(name, data, *FP4)
        expect_rows(name, data)
        expect_dtype(f"sf{name}", scales, torch.uint8, torch.float8_e4m3fn)
        shape = [ceil_div(rows, TILE[0]), ceil_div(sizes["k"], TILE[1] * NVFP4_BLOCK), *_IN_TILE.values()]
        if list(scales.shape) != shape:
            raise RuntimeError(f"sf{name} has shape {list(scales.shape)}, but in cuBLASLt's tiles it must be {shape}")
    if 0 in sizes.values():
        return empty_gemm(addend, d)
    return compiled(_graph, tuple(x.dtype for x in (*a, *b, d)), constants_of(sizes, "nk"), addend)


def _graph(dtypes: tuple[torch.dtype, ...], constants: Constants, addend: Addend) -> ir.Graph:
    def operand(rows: str, data: torch.dtype, scales: torch.dtype) -> tuple[ir.Tensor, ir.Tensor]:
        block = TILE[0], TILE[1] * NVFP4_BLOCK, 1, 1, 1
        tiles = declare(f"{rows}kxyz", scales, (*constants, *_IN_TILE.items()), block)
        return declare(f"{rows}k", data, constants, (1, 2)), tiles

    a, b, d = operand("m", *dtypes[:2]), operand("n", *dtypes[2:4]), Encoding(NT.d, dtypes[4]).declare(constants)
    return adding(contract(NT, _in_bf16(*a), _in_bf16(*b)), (*a, *b), d, addend)


def _in_bf16(pairs: ir.Tensor, tiles: ir.Tensor) -> ir.Tensor:
    scales = reshape(permute(tiles, (0, 3, 2, 1, 4)), [count * side for count, side in zip(tiles.shape, TILE)])
    values = unpack_e2m1(pairs, 1, DataType.Float)
    return cast(dequantize(values, bitcast(scales, DataType.Float8_e4m3fn), (1, NVFP4_BLOCK)), DataType.BFloat16)
