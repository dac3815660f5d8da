"""Replays an optimised graph into an `nvfuser_direct` definition, which generates and caches the kernels."""

from fusion.backends.interface import ReplayBackend
from fusion.backends.nvfuser.program import NvFuserProgram
from fusion.backends.nvfuser.translate import runs_in_aten

NVFUSER = ReplayBackend(
    name="nvfuser",
    requires=("GPU", "nvFuser"),
    needs_gpu=True,
    runs_all_ops=False,
    compile=NvFuserProgram,
    runs_in_aten=runs_in_aten,
)
