"""The target of each kind of GPU, which the `cuda` back end and the emulator share."""

from __future__ import annotations

import functools

from fusion.backends.cuda.printer import print_kernel, print_siblings
from fusion.backends.interface import CodegenTarget
from fusion.lowering import GPU_PASSES, SM80_PASSES
from fusion.scheduler import gemm, gemv
from fusion.scheduler.atoms import ADA, AMPERE, HOPPER
from fusion.scheduler.attention import scheduler as attention
from fusion.scheduler.cost_model import AMPERE_COSTS, HOPPER_COSTS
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
    """Hopper's tensor-core kernels are built on `wgmma`. Those of every other generation are built on `mma.sync`."""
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
        tensor_core_schedulers=(gemm, gemv),
        attention_scheduler=attention,
        atoms=HOPPER if device.has_wgmma else ADA if device.has_fp8 else AMPERE,
        costs=HOPPER_COSTS if device.has_wgmma else AMPERE_COSTS,
        is_timed=device.has_wgmma,
        simt_passes=GPU_PASSES if device.has_dependent_launch else SM80_PASSES,
        printer=print_kernel,
        siblings_printer=print_siblings,
    )
