"""Runs the text of a CUDA kernel on CPU tensors, and traps what a GPU would let pass."""

from fusion.backends.emulator.compiler import compile_library, compile_runtime, toolchain
from fusion.backends.emulator.kernel import EmulatedKernel, Trap

__all__ = ["EmulatedKernel", "Trap", "compile_library", "compile_runtime", "toolchain"]
