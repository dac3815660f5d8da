"""The target of each kind of GPU, which the `cuda` back end and the emulator share."""

from __future__ import annotations

import functools

from fusion.backends.cuda.printer import print_kernel, print_siblings
from fusion.backends.interface import CodegenTarget
from fusion.lowering import GPU_PASSES, SM80_PASSES
from fusion.scheduler import gemm, gemv
from fusion.scheduler.atoms import HOPPER
from fusion.scheduler.attention import scheduler as attention
from fusion.scheduler.cost_model import HOPPER_COSTS
from fusion.scheduler.device import Device
from fusion.scheduler.gpu import (
    block_quantize,
    inner,
    inner_outer,
    mixed_layouts,
    outer,
    pointwise,
    scan,
    segmented,
    transpose,
)


@functools.cache
def gpu_target(device: Device) -> CodegenTarget:
    """Only Hopper has tensor-core kernels, as they are built on `wgmma`, which no other generation runs."""
    is_hopper = device.capability == (9, 0)
    return CodegenTarget(
        device=device,
        simt_schedulers=(
            segmented,
            scan,
            transpose,
            pointwise,
            block_quantize,
            mixed_layouts,
            outer,
            inner,
            inner_outer,
        ),
        tensor_core_schedulers=(gemm, gemv) if is_hopper else (),
        attention_scheduler=attention if is_hopper else None,
        atoms=HOPPER if is_hopper else None,
        costs=HOPPER_COSTS if is_hopper else None,
        simt_passes=GPU_PASSES if device.capability >= (9, 0) else SM80_PASSES,
        printer=print_kernel,
        siblings_printer=print_siblings,
    )
