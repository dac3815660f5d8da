"""The builder's ops. Each records into the definition whose `with` block is open on this thread."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fusion.frontend.builder.ops import complex_ops as _complex_ops
from fusion.frontend.builder.ops.attention import sdpfa_bwd, sdpfa_fwd
from fusion.frontend.builder.ops.complex_ops import complex
from fusion.frontend.builder.ops.elementwise import (
    addcmul,
    cast,
    clamp,
    frac,
    imag,
    isinf,
    isneginf,
    isposinf,
    isreal,
    lerp,
    mod,
    real,
    reciprocal,
    relu,
    segment_set,
    set,
    silu,
    threshold,
    truediv,
)
from fusion.frontend.builder.ops.factories import full, iota
from fusion.frontend.builder.ops.indexing import embedding_fwd, gather, index_select, scatter, select, take_along_axis
from fusion.frontend.builder.ops.matmul import linear, matmul
from fusion.frontend.builder.ops.quantization import (
    nv_block_quantize,
    nv_grouped_block_quantize,
    preprocess_grouped_matmul_input_sf,
)
from fusion.frontend.builder.ops.random import normal, rand_like, randn_like, uniform
from fusion.frontend.builder.ops.reductions import max, min, prod, sum, var, var_mean, welford
from fusion.frontend.builder.ops.scaled_mm import cutlass_nvfp4_grouped_mm, grouped_mm, scaled_mm
from fusion.frontend.builder.ops.scans import cummax, cummin, cumprod, cumsum
from fusion.frontend.builder.ops.shapes import (
    broadcast,
    broadcast_in_dim,
    expand,
    permute,
    reshape,
    shape,
    size,
    squeeze,
    stride_order,
)
from fusion.frontend.builder.ops.slicing import cat, pad, slice, triu
from fusion.frontend.builder.ops.sorting import argsort, topk
from fusion.frontend.builder.ops.table import TABLE_OPS as _TABLE_OPS

__all__ = [
    "addcmul",
    "argsort",
    "broadcast",
    "broadcast_in_dim",
    "cast",
    "cat",
    "clamp",
    "complex",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "cutlass_nvfp4_grouped_mm",
    "embedding_fwd",
    "expand",
    "frac",
    "full",
    "gather",
    "grouped_mm",
    "imag",
    "index_select",
    "iota",
    "isinf",
    "isneginf",
    "isposinf",
    "isreal",
    "lerp",
    "linear",
    "matmul",
    "max",
    "min",
    "mod",
    "normal",
    "nv_block_quantize",
    "nv_grouped_block_quantize",
    "pad",
    "permute",
    "preprocess_grouped_matmul_input_sf",
    "prod",
    "rand_like",
    "randn_like",
    "real",
    "reciprocal",
    "relu",
    "reshape",
    "scaled_mm",
    "scatter",
    "sdpfa_bwd",
    "sdpfa_fwd",
    "segment_set",
    "select",
    "set",
    "shape",
    "silu",
    "size",
    "slice",
    "squeeze",
    "stride_order",
    "sum",
    "take_along_axis",
    "threshold",
    "topk",
    "triu",
    "truediv",
    "uniform",
    "var",
    "var_mean",
    "welford",
]

# Each row of the op table is also a builder op.
globals().update(_TABLE_OPS)
__all__ += list(_TABLE_OPS)
globals().update({name: _complex_ops.with_complex_operands(globals()[name]) for name in _complex_ops.RULES})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
