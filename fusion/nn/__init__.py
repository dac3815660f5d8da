"""Transformer Engine's fusible operations, recipes and quantised tensors. The compiler does the fusing."""

from fusion.nn import utils
from fusion.nn.checkpointing import checkpoint
from fusion.nn.context import autocast, fp8_autocast, fp8_model_init, quantized_model_init
from fusion.nn.explaining import explain
from fusion.nn.format_quantizers import (
    DType,
    Float8BlockQuantizer,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    MXFP8Quantizer,
    NVFP4Quantizer,
)
from fusion.nn.graphing import make_graphed_callables
from fusion.nn.migrations import register_moved_modules as _register_moved_modules
from fusion.nn.modules.activations import (
    GEGLU,
    GELU,
    GLU,
    QGEGLU,
    QGELU,
    ClampedSwiGLU,
    ReGLU,
    ReLU,
    ScaledClampedQGeGLU,
    ScaledSReLU,
    ScaledSwiGLU,
    SiLU,
    SReGLU,
    SReLU,
    SwiGLU,
)
from fusion.nn.modules.base import BasicOperation, FusedOperation, FusibleOperation
from fusion.nn.modules.collectives import AllGather, AllReduce, ReduceScatter
from fusion.nn.modules.custom import OperationContext
from fusion.nn.modules.grouped import GroupedLinear
from fusion.nn.modules.grouped_mlp import GroupedMLP, fuse_grouped_mlp_ops, validate_grouped_mlp_dims
from fusion.nn.modules.linear import BasicLinear, Bias, Linear
from fusion.nn.modules.norms import L2Normalization, LayerNorm, RMSNorm
from fusion.nn.modules.parameterless import (
    AddExtraInput,
    ConstantScale,
    Dropout,
    Identity,
    MakeExtraOutput,
    Quantize,
    Reshape,
)
from fusion.nn.modules.sequential import Sequential
from fusion.nn.quantized import QuantizedTensor, is_quantized_tensor, maybe_dequantize
from fusion.nn.quantizers import Quantizer, get_fp8_meta_from_fp8_tensor, quantize_weights
from fusion.nn.recipes import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Recipe,
    get_default_recipe,
)
from fusion.nn.rng import CudaRNGStatesTracker, validate_ctx_manager, validate_rng_states_func
from fusion.nn.utils import maybe_autocast_dtype
from fusion.nn.utils.devices import (
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from fusion.nn.utils.tensors import get_dummy_wgrad

__all__ = [
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "AddExtraInput",
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "BasicOperation",
    "Bias",
    "ClampedSwiGLU",
    "ConstantScale",
    "CudaRNGStatesTracker",
    "DType",
    "DelayedScaling",
    "Dropout",
    "Float8BlockQuantizer",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Format",
    "FusedOperation",
    "FusibleOperation",
    "GroupedLinear",
    "GroupedMLP",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "Linear",
    "MXFP8BlockScaling",
    "MXFP8Quantizer",
    "MakeExtraOutput",
    "NVFP4BlockScaling",
    "NVFP4Quantizer",
    "OperationContext",
    "Quantize",
    "QuantizedTensor",
    "Quantizer",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "Recipe",
    "ReduceScatter",
    "Reshape",
    "SReGLU",
    "SReLU",
    "ScaledClampedQGeGLU",
    "ScaledSReLU",
    "ScaledSwiGLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
    "autocast",
    "checkpoint",
    "explain",
    "fp8_autocast",
    "fp8_model_init",
    "fuse_grouped_mlp_ops",
    "get_default_recipe",
    "get_dummy_wgrad",
    "get_fp8_meta_from_fp8_tensor",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "is_quantized_tensor",
    "make_graphed_callables",
    "maybe_autocast_dtype",
    "maybe_dequantize",
    "quantize_weights",
    "quantized_model_init",
    "utils",
    "validate_ctx_manager",
    "validate_grouped_mlp_dims",
    "validate_rng_states_func",
]

_register_moved_modules()
