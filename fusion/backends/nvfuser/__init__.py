"""Replays an optimised graph into an `nvfuser_direct` definition, which generates and caches the kernels."""

from fusion.backends.nvfuser.program import NvFuserProgram

__all__ = ["NvFuserProgram"]
