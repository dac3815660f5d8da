"""Dense linear layers, on one device or tensor-parallel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from fusion.nn import op_defs
from fusion.nn.launching import TensorOrList
from fusion.nn.modules.base import CompiledOperation, FusedOperation, checked_dtype, expect_positive
from fusion.nn.modules.parts import Part
from fusion.nn.modules.weights import LinearBase
from fusion.nn.parallel import Collectives, Sharding, shard_size
from fusion.nn.quantized import encoded, unrounded
from fusion.nn.schemes import Encoding, Scheme
from fusion.nn.utils import canonicalize_device


class BasicLinear(LinearBase):
    """`x @ weight.T`, with no bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: dist.ProcessGroup | None = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        userbuffers_options: dict[str, Any] | None = None,
    ) -> None:
        expect_positive("Linear", in_features=in_features, out_features=out_features)
        if userbuffers_options:
            raise ValueError(
                "BasicLinear cannot honour userbuffers_options, as its collectives run in torch.distributed and "
                "overlap no GEMM; pass None, or turn off tp_comm_overlap in Megatron-LM"
            )
        if (mode := tensor_parallel_mode) not in (None, "column", "row"):
            raise ValueError(f'tensor_parallel_mode of Linear must be None, "column" or "row", but is {mode!r}')
        device, dtype, group = canonicalize_device(device), checked_dtype("Linear", dtype), tensor_parallel_group
        super().__init__(1, device, rng_state_tracker_function, accumulate_into_main_grad)
        self.in_features, self.out_features = in_features, out_features
        self.local_in_features = shard_size("in_features", in_features, group) if mode == "row" else in_features
        self.local_out_features = shard_size("out_features", out_features, group) if mode == "column" else out_features
        self.tensor_parallel_mode, self.tensor_parallel_group = mode, group
        self.sequence_parallel = sequence_parallel and mode is not None
        if mode is not None:
            self.shardings = {"weight": Sharding(group, 0 if mode == "column" else 1)}
        self.weight = Parameter(
            torch.empty(self.local_out_features, self.local_in_features, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._init_weights(self.in_features)

    def parts(self) -> Sequence[Part]:
        if self.tensor_parallel_mode is None:
            return [self]
        collectives = Collectives(self.tensor_parallel_group, self.sequence_parallel)
        return [collectives.replicate, self] if self.tensor_parallel_mode == "column" else [self, collectives.reduce]

    def op_def(self) -> op_defs.OpDef:
        outputs, inputs = self.weight.shape
        return op_defs.Linear("Linear", inputs, outputs)

    def weights(self) -> TensorOrList:
        return self.weight

    def tensors(self, *extra_inputs: Tensor) -> dict[str, TensorOrList]:
        return self._weight_tensors()

    def quantize_weights(self, scheme: Scheme) -> None:
        self.weight = Parameter(encoded(unrounded(self.weight), Encoding(scheme)), self.weight.requires_grad)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"


class Bias(CompiledOperation):
    """Adds a bias along the last dim."""

    sequence_group: Collectives | None = None
    """Under sequence parallelism, the collectives that sum the bias's gradient over the ranks' shards."""

    def __init__(
        self,
        size: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel: bool = False,
        tensor_parallel_group: dist.ProcessGroup | None = None,
    ) -> None:
        expect_positive("Bias", size=size)
        device, dtype = canonicalize_device(device), checked_dtype("Bias", dtype)
        super().__init__(device=device)
        self.size = size
        self.local_size = shard_size("size", size, tensor_parallel_group) if tensor_parallel else size
        if tensor_parallel:
            self.shardings = {"bias": Sharding(tensor_parallel_group, 0)}
        self.bias = Parameter(torch.zeros(self.local_size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.bias)

    def op_def(self) -> op_defs.OpDef:
        return op_defs.Bias("Bias")

    def tensors(self, *extra_inputs: Tensor) -> dict[str, TensorOrList]:
        return {"bias": self.bias if self.sequence_group is None else self.sequence_group.replicate(self.bias)}

    def extra_repr(self) -> str:
        return str(self.size)


class Linear(FusedOperation):
    """`x @ weight.T + bias`, as a `BasicLinear` followed by a `Bias`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: dist.ProcessGroup | None = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
    ) -> None:
        linear = BasicLinear(
            in_features,
            out_features,
            device=device,
            dtype=dtype,
            tensor_parallel_mode=tensor_parallel_mode,
            tensor_parallel_group=tensor_parallel_group,
            sequence_parallel=sequence_parallel,
            rng_state_tracker_function=rng_state_tracker_function,
            accumulate_into_main_grad=accumulate_into_main_grad,
        )
        super().__init__([linear])
        self.in_features, self.out_features = in_features, out_features
        if bias:
            is_split, group = tensor_parallel_mode == "column", tensor_parallel_group
            add = Bias(out_features, device=device, dtype=dtype, tensor_parallel=is_split, tensor_parallel_group=group)
            if sequence_parallel and tensor_parallel_mode == "row":
                add.sequence_group = Collectives(group, sequence_parallel=False)
            self.basic_ops.append(add)

    @property
    def weight(self) -> Any:
        return self.basic_ops[0].weight

    @property
    def bias(self) -> Any:
        return self.basic_ops[1].bias if len(self.basic_ops) > 1 else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "bias" and len(self.basic_ops) == 1:
            raise ValueError("this Linear was made with bias=False, so it cannot be given one")
        if name in ("weight", "bias"):
            setattr(self.basic_ops[name == "bias"], name, value)
        else:
            super().__setattr__(name, value)
