"""The names of DeepGEMM's Mega MoE, which some programs require to exist. A call of any of them raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

__all__ = [
    "NVFP4SymmBuffer",
    "SymmBuffer",
    "bf16_mega_moe",
    "fp4_fp4_mega_moe",
    "fp8_fp4_mega_moe",
    "get_block_m_for_mega_moe",
    "get_block_m_for_nvfp4_mega_moe",
    "get_symm_buffer_for_mega_moe",
    "mega_moe_pre_dispatch",
    "nvfp4_mega_moe",
    "relayout_fp4_weights_for_sm90_mega_moe",
    "requantize_fp8_weights_for_sm90_mega_moe",
    "transform_fp4_sf_for_sm90_mega_moe",
    "transform_fp8_block_sf_for_sm90_mega_moe",
    "transform_weights_for_mega_moe",
]


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(
        f"fusion does not provide {name}. Mega MoE is one kernel that exchanges tokens among several GPUs through "
        "symmetric memory, and it was made for Blackwell. Exchange the tokens with a collective instead, and call "
        "m_grouped_fp8_fp4_gemm_nt_contiguous or m_grouped_fp8_fp4_gemm_nt_masked"
    )


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        _refuse(name)

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


class SymmBuffer:
    """Mega MoE's buffer in symmetric memory. Programs name it in annotations, so it is a class."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        _refuse(type(self).__name__)


class NVFP4SymmBuffer(SymmBuffer):
    """The same buffer, for NVFP4 tokens."""


bf16_mega_moe = _refusing("bf16_mega_moe")
fp4_fp4_mega_moe = _refusing("fp4_fp4_mega_moe")
fp8_fp4_mega_moe = _refusing("fp8_fp4_mega_moe")
get_block_m_for_mega_moe = _refusing("get_block_m_for_mega_moe")
get_block_m_for_nvfp4_mega_moe = _refusing("get_block_m_for_nvfp4_mega_moe")
get_symm_buffer_for_mega_moe = _refusing("get_symm_buffer_for_mega_moe")
mega_moe_pre_dispatch = _refusing("mega_moe_pre_dispatch")
nvfp4_mega_moe = _refusing("nvfp4_mega_moe")
relayout_fp4_weights_for_sm90_mega_moe = _refusing("relayout_fp4_weights_for_sm90_mega_moe")
requantize_fp8_weights_for_sm90_mega_moe = _refusing("requantize_fp8_weights_for_sm90_mega_moe")
transform_fp4_sf_for_sm90_mega_moe = _refusing("transform_fp4_sf_for_sm90_mega_moe")
transform_fp8_block_sf_for_sm90_mega_moe = _refusing("transform_fp8_block_sf_for_sm90_mega_moe")
transform_weights_for_mega_moe = _refusing("transform_weights_for_mega_moe")
