"""The helpers that DeepGEMM keeps in `utils.math`: casts, conversions, and the rounding of sizes."""

from fusion.gemm.utils.casts import (
    cast_to_nvfp4,
    ceil_to_ue8m0,
    per_block_cast_to_fp8,
    per_channel_cast_to_fp8,
    per_custom_dims_cast_to_fp8,
    per_token_cast_to_fp4,
    per_token_cast_to_fp8,
)
from fusion.gemm.utils.conversions import (
    cast_back_from_fp4,
    convert_nvfp4_to_bf16,
    convert_to_fp8,
    pack_ue8m0_to_int,
    to_cublaslt_vec16_sf_layout,
    transpose_packed_fp4,
    unpack_ue8m0_from_int,
)
from fusion.gemm.utils.sizes import align, ceil_div

__all__ = [
    "align",
    "cast_back_from_fp4",
    "cast_to_nvfp4",
    "ceil_div",
    "ceil_to_ue8m0",
    "convert_nvfp4_to_bf16",
    "convert_to_fp8",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "to_cublaslt_vec16_sf_layout",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
]
