"""`fusion.schedule`, which is also `fd.sched`: the functions that schedule a program by hand."""

from fusion.frontend.builder.scheduling.heuristics import (
    can_schedule,
    compute_heuristics,
    find_compatible_schedulers,
    schedule,
)
from fusion.frontend.builder.scheduling.propagation import (
    bounded_transform_backward,
    inline_at,
    inline_most,
    parallelize_like,
    transform_like,
    warp_specialize,
)

__all__ = [
    "bounded_transform_backward",
    "can_schedule",
    "compute_heuristics",
    "find_compatible_schedulers",
    "inline_at",
    "inline_most",
    "parallelize_like",
    "schedule",
    "transform_like",
    "warp_specialize",
]
