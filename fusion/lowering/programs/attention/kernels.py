"""Picks the attention program that a schedule's configuration is for."""

from __future__ import annotations

from fusion.lowering.programs.attention import backward, forward, query_gradient
from fusion.lowering.programs.attention.multistage import backward as multistage_backward
from fusion.lowering.programs.attention.multistage import forward as multistage_forward
from fusion.lowering.programs.attention.multistage import query_gradient as multistage_query_gradient
from fusion.lowering.simt.kernel import Kernel
from fusion.scheduler.attention.config import AttentionSchedule, BackwardConfig, ForwardConfig


def build_attention(schedule: AttentionSchedule) -> Kernel:
    has_tma = schedule.config.atoms.has_tma
    match config := schedule.config:
        case ForwardConfig():
            return (forward if has_tma else multistage_forward).build_forward(schedule, config)
        case BackwardConfig():
            return (backward if has_tma else multistage_backward).build_backward(schedule, config)
    return (query_gradient if has_tma else multistage_query_gradient).build_query_gradient(schedule, config)
