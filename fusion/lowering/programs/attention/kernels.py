"""Picks the attention program that a schedule's configuration is for."""

from __future__ import annotations

from fusion.lowering.programs.attention.backward import build_backward
from fusion.lowering.programs.attention.forward import build_forward
from fusion.lowering.programs.attention.query_gradient import build_query_gradient
from fusion.lowering.simt.kernel import Kernel
from fusion.scheduler.attention.config import AttentionSchedule, BackwardConfig, ForwardConfig


def build_attention(schedule: AttentionSchedule) -> Kernel:
    match config := schedule.config:
        case ForwardConfig():
            return build_forward(schedule, config)
        case BackwardConfig():
            return build_backward(schedule, config)
    return build_query_gradient(schedule, config)
