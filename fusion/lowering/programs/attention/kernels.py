"""Picks the attention program that a schedule's configuration is for."""

from __future__ import annotations

from fusion.lowering.programs.attention.backward import build_backward
from fusion.lowering.programs.attention.forward import build_forward
from fusion.lowering.programs.attention.multistage.backward import build_multistage_backward
from fusion.lowering.programs.attention.multistage.forward import build_multistage_forward
from fusion.lowering.programs.attention.multistage.query_gradient import build_multistage_query_gradient
from fusion.lowering.programs.attention.query_gradient import build_query_gradient
from fusion.lowering.simt.kernel import Kernel
from fusion.scheduler.attention.config import AttentionSchedule, BackwardConfig, ForwardConfig


def build_attention(schedule: AttentionSchedule) -> Kernel:
    has_tma = schedule.config.atoms.has_tma
    match config := schedule.config:
        case ForwardConfig():
            return (build_forward if has_tma else build_multistage_forward)(schedule, config)
        case BackwardConfig():
            return (build_backward if has_tma else build_multistage_backward)(schedule, config)
    return (build_query_gradient if has_tma else build_multistage_query_gradient)(schedule, config)
