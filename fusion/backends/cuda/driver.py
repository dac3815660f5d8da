"""Loads and launches kernels through the CUDA driver, on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fusion.backends.code import KernelCode, TensorMapLayout
from fusion.backends.interface import Grid, KernelCall
from fusion.backends.torch_internals import current_stream

_DEFAULT_SHARED_LIMIT = 48 << 10
_PLACEHOLDER_ADDRESS = 1 << 20


class CudaKernel:
    """A kernel on one device. Its module stays loaded, as a captured CUDA graph may launch it at any later time."""

    def __init__(self, binary: bytes, code: KernelCode, device: int) -> None:
        self.code, self.device = code, device
        with _context(device):
            module = _load_module(binary)
            self._function = _call("cuModuleGetFunction", module, code.name.encode())
            if code.shared_bytes > _DEFAULT_SHARED_LIMIT:
                limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _call("cuFuncSetAttribute", self._function, limit, code.shared_bytes)

    def launch(self, grid: Grid, arguments: Sequence[Any], maps: Sequence[TensorMapLayout] = ()) -> None:
        """Launches the kernel once. `arguments` are all its parameters but the tensor maps, in order."""
        tensors = list(itertools.takewhile(torch.is_tensor, arguments))
        rest = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments[len(tensors) :]]
        self.prepare(grid, (), maps)(tensors, rest)

    def prepare(self, grid: Grid, sizes: Sequence[int], maps: Sequence[TensorMapLayout] = ()) -> KernelCall:
        template, refill, offsets = _argument_layout(self.code, sizes)
        buffer = ctypes.create_string_buffer(template)
        encoded = [_TensorMap(layout, self.device) for layout in maps]
        addresses = [*(ctypes.addressof(buffer) + offset for offset in offsets), *(x.map.getPtr() for x in encoded)]
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        fill = functools.partial(struct.Struct(refill).pack_into, buffer, 0)
        config = _driver().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self.code.block
        config.sharedMemBytes = self.code.shared_bytes
        if maps:
            config.attrs, config.numAttrs = [_early_start()], 1
        start = functools.partial(_driver().cuLaunchKernelEx, config, self._function, ctypes.addressof(pointers), 0)
        device, name, data_ptr, lock = self.device, self.code.name, torch.Tensor.data_ptr, threading.Lock()
        stream = 0

        # `start` holds only the address of `pointers`, so the default argument keeps it alive.
        def launch(tensors: Sequence[torch.Tensor], values: Sequence[Any], _alive: object = pointers) -> None:
            nonlocal stream
            with lock:  # The driver copies the arguments during the call, and until then they must stay as filled.
                fill(*map(data_ptr, tensors), *values)
                for each in encoded:
                    each.point_at(tensors)
                if (wanted := current_stream(device)) != stream:
                    config.hStream = stream = wanted
                if start()[0]:
                    # This thread has no context yet, or another device's. Asking first would tax every call.
                    with _context(device):
                        _check(f"launching {name}", start()[0])

        return launch


def _load_module(binary: bytes) -> Any:
    try:
        return _call("cuModuleLoadData", binary)
    except torch.OutOfMemoryError:
        torch.cuda.empty_cache()  # Torch may be holding memory that no tensor uses.
        return _call("cuModuleLoadData", binary)


class _TensorMap:
    """A `CUtensorMap`. It is encoded once, as replacing its address costs far less than encoding it again."""

    def __init__(self, layout: TensorMapLayout, device: int) -> None:
        driver, self.layout, self.device, self.address = _driver(), layout, device, 0
        kind = "TFLOAT32" if layout.rounds_to_tf32 else f"UINT{8 * layout.itemsize}"
        row_bytes = layout.box[0] * layout.itemsize
        swizzle = f"{row_bytes}B" if 16 < row_bytes <= 128 else "NONE"
        with _context(device):
            self.map = _call(
                "cuTensorMapEncodeTiled",
                getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
                len(layout.extents),
                _PLACEHOLDER_ADDRESS,
                list(map(driver.cuuint64_t, layout.extents)),
                list(map(driver.cuuint64_t, layout.stride_bytes or [0])),
                list(map(driver.cuuint32_t, layout.box)),
                [driver.cuuint32_t(1) for _ in layout.box],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        self._move = functools.partial(driver.cuTensorMapReplaceAddress, self.map)

    def point_at(self, tensors: Sequence[torch.Tensor]) -> None:
        address = tensors[self.layout.tensor].data_ptr() + self.layout.start_bytes
        if address != self.address and self._move(address)[0]:
            with _context(self.device):
                _check("cuTensorMapReplaceAddress", self._move(address)[0])
        self.address = address


def _early_start() -> Any:
    """The launch attribute that allows programmatic dependent launch."""
    attribute = _driver().CUlaunchAttribute()
    attribute.id = _driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _argument_layout(code: KernelCode, sizes: Sequence[int]) -> tuple[bytes, str, list[int]]:
    """The parameter bytes with only the sizes filled in, the format that writes the rest, and each one's offset."""
    if code.table is not None:
        return *code.table.template(sizes), [0]
    formats, varying = code.parameters, len(code.parameters) - len(sizes)
    offsets = [struct.calcsize(formats[: n + 1]) - struct.calcsize(formats[n]) for n in range(len(formats))]
    return struct.pack(formats, *itertools.repeat(0, varying), *sizes), formats[:varying], offsets


@contextmanager
def _context(device: int) -> Iterator[None]:
    _call("cuCtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


@functools.cache
def _primary_context(device: int) -> Any:
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device))


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), function)(*arguments)
    _check(function, status)
    return results[0] if results else None


def _check(action: str, status: Any) -> None:
    if status:
        kind = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"{action} failed with {status.name}: {_driver().cuGetErrorString(status)[1].decode()}")


def has_bindings() -> bool:
    """True if cuda-bindings is installed. Many platforms have no wheel of it."""
    try:
        _driver()
    except ImportError:
        return False
    return True


@functools.cache
def _driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")
