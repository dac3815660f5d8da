"""DeepGEMM's interface, for `import fusion.gemm as deep_gemm`. Each function builds IR, and none holds a kernel."""

from fusion.gemm.calls import explain
from fusion.gemm.dense import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    cublaslt_gemm_nn,
    cublaslt_gemm_nt,
    cublaslt_gemm_tn,
    cublaslt_gemm_tt,
)
from fusion.gemm.einsums import einsum
from fusion.gemm.prenorm import tf32_hc_prenorm_gemm
from fusion.gemm.settings import backend, get_num_sms, get_tc_util, init, set_num_sms, set_tc_util

__all__ = [
    "backend",
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "cublaslt_gemm_nn",
    "cublaslt_gemm_nt",
    "cublaslt_gemm_tn",
    "cublaslt_gemm_tt",
    "einsum",
    "explain",
    "get_num_sms",
    "get_tc_util",
    "init",
    "set_num_sms",
    "set_tc_util",
    "tf32_hc_prenorm_gemm",
]
