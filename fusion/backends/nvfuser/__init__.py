"""Replays an optimised graph into an `nvfuser_direct` definition, which generates and caches the kernels."""

from fusion.backends.nvfuser.program import NvFuserProgram
from fusion.backends.nvfuser.translate import runs_in_aten

__all__ = ["NvFuserProgram", "runs_in_aten"]
