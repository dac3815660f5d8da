"""DeepGEMM's helpers: quantisation, exact conversions, and the layouts of scales."""

from fusion.gemm.settings import get_mk_alignment_for_contiguous_layout, set_mk_alignment_for_contiguous_layout
from fusion.gemm.utils.casts import (
    cast_to_nvfp4,
    ceil_to_ue8m0,
    per_block_cast_to_fp8,
    per_channel_cast_to_fp8,
    per_token_cast_to_fp4,
    per_token_cast_to_fp8,
)
from fusion.gemm.utils.conversions import (
    cast_back_from_fp4,
    convert_nvfp4_to_bf16,
    convert_to_fp8,
    to_cublaslt_vec16_sf_layout,
)
from fusion.gemm.utils.difference import calc_diff
from fusion.gemm.utils.layouts import (
    get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_tensor,
    transform_sf_into_required_layout,
)
from fusion.gemm.utils.sizes import align, ceil_div, get_tma_aligned_size

__all__ = [
    "align",
    "calc_diff",
    "cast_back_from_fp4",
    "cast_to_nvfp4",
    "ceil_div",
    "ceil_to_ue8m0",
    "convert_nvfp4_to_bf16",
    "convert_to_fp8",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_tma_aligned_size",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "set_mk_alignment_for_contiguous_layout",
    "to_cublaslt_vec16_sf_layout",
    "transform_sf_into_required_layout",
]
