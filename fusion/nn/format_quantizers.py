"""Transformer Engine's quantiser for each format. Each call reads their attributes, so a change of one takes effect."""

from __future__ import annotations

import copy
import enum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusion.ir import DataType
from fusion.ir.formats.quantization import MX_BLOCK, NVFP4_BLOCK, NVFP4_MAX
from fusion.ir.scaled_mm import BLOCK
from fusion.nn.launching import TensorOrList
from fusion.nn.quantized import as_plain
from fusion.nn.quantizers import Quantizer
from fusion.nn.recipes import Recipe, checked_epsilon
from fusion.nn.schemes import Scheme
from fusion.nn.tape import INPUT
from fusion.nn.utils import canonicalize_device

_SIGN_AND_EXPONENT = -1 << 23


class DType(enum.Enum):
    """The element types, as Transformer Engine's extension names them. A quantiser also takes torch's own."""

    kFloat8E4M3 = torch.float8_e4m3fn
    kFloat8E5M2 = torch.float8_e5m2
    kFloat4E2M1 = torch.float4_e2m1fn_x2


class _FormatQuantizer(Quantizer):
    """A quantiser without a recipe, and so without an amax history."""

    def __init__(self, dtype: DType | torch.dtype, rowwise: bool, columnwise: bool) -> None:
        self.dtype, self.rowwise_usage, self.columnwise_usage = dtype, rowwise, columnwise
        self.recipe, self._scaling = Recipe(), {}
        self.encoding()  # Bad settings are refused at once.

    def _checked_dtype(self, *allowed: DType) -> torch.dtype:
        for each in allowed:
            if self.dtype is each.value or getattr(self.dtype, "name", None) == each.name:
                return each.value
        names = " or ".join(f"DType.{each.name}" for each in allowed)
        raise ValueError(f"the element type of {type(self).__name__} must be {names}, but is {self.dtype!r}")

    def _fp8_dtype(self) -> DataType:
        return DataType.from_torch(self._checked_dtype(DType.kFloat8E4M3, DType.kFloat8E5M2))

    def _checked_scalar(self, name: str) -> Tensor:
        x = getattr(self, name)
        if not isinstance(x, Tensor) or x.dtype is not torch.float32 or x.numel() != 1:
            raise ValueError(f"the {name} of {type(self).__name__} must be an FP32 tensor of one element")
        return x.detach().view(1)


class _ReducingQuantizer(_FormatQuantizer):
    """A quantiser whose scale for the whole tensor may come from the largest magnitude over several ranks."""

    with_amax_reduction: bool
    amax_reduction_group: dist.ProcessGroup | None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "amax_reduction_group": None}  # A process group cannot be pickled.

    def __deepcopy__(self, memo: dict[int, object]) -> Quantizer:
        """Shares the process group. Without it, the copy would reduce over all ranks."""
        memo[id(self.amax_reduction_group)] = self.amax_reduction_group
        twin = self.copy()
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _reduced(self, amax: Tensor) -> Tensor:
        if self.with_amax_reduction:
            dist.all_reduce(amax, dist.ReduceOp.MAX, self.amax_reduction_group)
        return amax


class Float8Quantizer(_FormatQuantizer):
    """Multiplies a tensor by the caller's `scale`, and raises the caller's `amax` to its largest magnitude."""

    def __init__(
        self,
        scale: Tensor,
        amax: Tensor,
        fp8_dtype: DType | torch.dtype,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        self.scale, self.amax = scale, amax
        super().__init__(fp8_dtype, rowwise, columnwise)

    def scheme(self) -> Scheme:
        return Scheme("delayed", self._fp8_dtype().name)

    def calibrate(self, tensor: Tensor) -> None:
        """Sets `amax` to the tensor's largest magnitude."""
        self._checked_scalar("amax").copy_(_finite_amax(tensor))

    def _scaling_tensors(self, tensor: Tensor) -> dict[str, TensorOrList]:
        return {f"{INPUT}.{name}": self._checked_scalar(name) for name in ("scale", "amax")}


class Float8CurrentScalingQuantizer(_ReducingQuantizer):
    """Takes one scale from the tensor's largest magnitude, and leaves the two in `scale` and `amax`."""

    def __init__(
        self,
        fp8_dtype: DType | torch.dtype,
        device: torch.device | str | int | None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        use_existing_amax: bool = False,
        with_amax_reduction: bool = False,
        amax_reduction_group: dist.ProcessGroup | None = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
        scale: Tensor | None = None,
        amax: Tensor | None = None,
    ) -> None:
        self.scale = torch.ones(1, dtype=torch.float32, device=canonicalize_device(device)) if scale is None else scale
        self.amax = torch.zeros_like(self.scale) if amax is None else amax
        self.use_existing_amax, self.with_amax_reduction = use_existing_amax, with_amax_reduction
        self.amax_reduction_group = amax_reduction_group
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, amax_epsilon
        super().__init__(fp8_dtype, rowwise, columnwise)

    def scheme(self) -> Scheme:
        least = checked_epsilon(self.amax_epsilon)
        return Scheme("current", self._fp8_dtype().name, power_of_two=self.force_pow_2_scales, least_amax=least)

    def _scaling_tensors(self, tensor: Tensor) -> dict[str, TensorOrList]:
        scale, amax = self._checked_scalar("scale"), self._checked_scalar("amax")
        if not self.use_existing_amax:
            amax.copy_(_finite_amax(tensor))
        most = torch.finfo(self._fp8_dtype().torch_dtype).max
        scale.copy_(_factor_to(most, self._reduced(amax).clamp(min=self.amax_epsilon)))
        if self.force_pow_2_scales:
            scale.view(torch.int32).bitwise_and_(_SIGN_AND_EXPONENT)
        return {f"{INPUT}.scale": scale}


class Float8BlockQuantizer(_FormatQuantizer):
    """Takes a scale for each 128 x 128 block, or for each 1 x 128 block if `block_scaling_dim` is 1."""

    def __init__(
        self,
        fp8_dtype: DType | torch.dtype,
        *,
        rowwise: bool,
        columnwise: bool,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        self.amax_epsilon, self.force_pow_2_scales = amax_epsilon, force_pow_2_scales
        self.block_scaling_dim = block_scaling_dim
        super().__init__(fp8_dtype, rowwise, columnwise)

    @property
    def block_len(self) -> int:
        return BLOCK

    def scheme(self) -> Scheme:
        if self.block_scaling_dim not in (1, 2):
            raise ValueError(f"block_scaling_dim must be 1 or 2, but is {self.block_scaling_dim!r}")
        rows, least = BLOCK if self.block_scaling_dim == 2 else 1, checked_epsilon(self.amax_epsilon)
        return Scheme("block", self._fp8_dtype().name, rows, BLOCK, self.force_pow_2_scales, least)


class MXFP8Quantizer(_FormatQuantizer):
    """Takes a power-of-two scale for each 32 elements."""

    def __init__(self, fp8_dtype: DType | torch.dtype, *, rowwise: bool = True, columnwise: bool = True) -> None:
        super().__init__(fp8_dtype, rowwise, columnwise)

    def scheme(self) -> Scheme:
        return Scheme("mxfp8", self._fp8_dtype().name, block_k=MX_BLOCK)


class NVFP4Quantizer(_ReducingQuantizer):
    """Gives E2M1 values, with an E4M3 scale for each 16 of them, or each 16 x 16, and one FP32 factor."""

    def __init__(
        self,
        fp4_dtype: DType | torch.dtype = DType.kFloat4E2M1,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: dist.ProcessGroup | None = None,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_2d_quantization: bool = False,
        stochastic_rounding: bool = False,
        with_random_sign_mask: bool = True,
    ) -> None:
        self.with_amax_reduction, self.amax_reduction_group = with_amax_reduction, amax_reduction_group
        self.with_rht, self.with_post_rht_amax = with_rht, with_post_rht_amax
        self.with_2d_quantization, self.stochastic_rounding = with_2d_quantization, stochastic_rounding
        self.with_random_sign_mask = with_random_sign_mask
        super().__init__(fp4_dtype, rowwise, columnwise)

    def scheme(self) -> Scheme:
        self._checked_dtype(DType.kFloat4E2M1)
        if self.with_rht and self.columnwise_usage:  # Only the columnwise encoding is transformed.
            if not self.with_post_rht_amax:
                raise ValueError("with_rht needs with_post_rht_amax, as the transformed values set their own scale")
            if not self.with_random_sign_mask:
                raise ValueError("with_rht needs with_random_sign_mask, as all operands of a GEMM share one transform")
            if self.with_amax_reduction:
                raise ValueError("with_rht excludes with_amax_reduction, as the transformed values are never stored")
        rows = NVFP4_BLOCK if self.with_2d_quantization else 1
        return Scheme(
            "nvfp4", block_rows=rows, block_k=NVFP4_BLOCK, stochastic=self.stochastic_rounding, hadamard=self.with_rht
        )

    def _scaling_tensors(self, tensor: Tensor) -> dict[str, TensorOrList]:
        if not self.with_amax_reduction:
            return {}
        return {f"{INPUT}.scale": _factor_to(NVFP4_MAX, self._reduced(_finite_amax(tensor)))}


def _finite_amax(x: Tensor) -> Tensor:
    """The largest finite magnitude, as an FP32 tensor of one element."""
    if x.numel() == 0:
        return torch.zeros(1, dtype=torch.float32, device=x.device)
    return as_plain(x.detach()).nan_to_num(0, 0, 0).abs_().amax().float().view(1)


def _factor_to(most: float, amax: Tensor) -> Tensor:
    """The finite factor `most / amax`, or 1 if `amax` is 0 or not finite."""
    factor = (torch.full_like(amax, most) / amax).clamp(max=torch.finfo(torch.float32).max)
    return torch.where((amax > 0) & amax.isfinite(), factor, 1)
