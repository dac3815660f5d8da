"""Loads and launches kernels through the CUDA driver, on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fusion.backends.code import KernelCode, TensorMapLayout
from fusion.backends.interface import Geometry, Grid, KernelCall, MapGeometry
from fusion.backends.torch_internals import current_stream
from fusion.scheduler.device import LINE_BYTES

_DEFAULT_SHARED_LIMIT = 48 << 10
_MAP_BYTES = _MAP_ALIGNMENT = 128
_NOT_ENCODED = -1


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
        _adopt_context(self.device)
        encoded = list(map(_TensorMap, maps))
        parameters = _Parameters(self.code, len(sizes), encoded)
        config = _driver().CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = self.code.block
        config.sharedMemBytes = self.code.shared_bytes
        if self.code.starts_early:
            config.attrs, config.numAttrs = [_early_start()], 1
        pointers = ctypes.addressof(parameters.pointers)
        start = functools.partial(_driver().cuLaunchKernelEx, config, self._function, pointers, 0)
        device, name, data_ptr, lock = self.device, self.code.name, torch.Tensor.data_ptr, threading.Lock()
        fill, stream = parameters.fill, 0
        prepared = grid, sizes, [(each.start_bytes, each.extents, each.stride_bytes) for each in maps]
        current: Geometry | None = None

        def launch(tensors: Sequence[torch.Tensor], values: Sequence[Any], geometry: Geometry = prepared) -> None:
            nonlocal stream, current
            with lock:  # The driver copies the arguments during the call, and until then they must stay as filled.
                if geometry is not current:
                    current, ((config.gridDimX, config.gridDimY, config.gridDimZ), extents, views) = None, geometry
                    parameters.resize(extents)
                    for each, view in zip(encoded, views):
                        each.resize(view)
                    current = geometry
                fill(*map(data_ptr, tensors), *values)
                for each in encoded:
                    if (address := data_ptr(tensors[each.tensor])) != each.address:
                        each.point_at(address, device)
                if (wanted := current_stream(device)) != stream:
                    config.hStream = stream = wanted
                if start()[0]:
                    _retry(f"launching {name}", lambda: start()[0], device)

        return launch


class _Parameters:
    """The bytes of a kernel's parameters, and the array of pointers to them and to its tensor maps."""

    def __init__(self, code: KernelCode, sizes: int, maps: Sequence[_TensorMap]) -> None:
        formats, self._table = code.parameters, code.table
        if code.table is not None:
            template, varying = code.table.template([0] * sizes)
            offsets, size = [0], len(template)
        else:
            offsets = [struct.calcsize(formats[: n + 1]) - struct.calcsize(formats[n]) for n in range(len(formats))]
            varying, size = formats[: len(formats) - sizes], struct.calcsize(formats)
            self._sizes = struct.Struct(f"{struct.calcsize(varying)}x{formats[len(varying) :]}")
        self._bytes = ctypes.create_string_buffer(size + 1)
        addresses: list[Any] = [
            *(ctypes.addressof(self._bytes) + offset for offset in offsets),
            *(each.map for each in maps),
        ]
        self.pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self.fill = functools.partial(struct.Struct(varying).pack_into, self._bytes, 0)
        """Writes the tensors' addresses and the values."""

    def resize(self, sizes: Sequence[int]) -> None:
        """Writes the sizes, and clears what `fill` writes."""
        if self._table is None:
            self._sizes.pack_into(self._bytes, 0, *sizes)
        else:
            self._bytes.raw = self._table.template(sizes)[0]


class _TensorMap:
    """A `CUtensorMap`. It is encoded again only if its sizes change, as replacing its address costs less."""

    def __init__(self, layout: TensorMapLayout) -> None:
        driver, rank = _driver(), len(layout.extents)
        self.tensor, self.address = layout.tensor, _NOT_ENCODED
        self._geometry: MapGeometry = (0, (), ())
        self._bytes = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
        self.map = ctypes.c_void_p(-(-ctypes.addressof(self._bytes) // _MAP_ALIGNMENT) * _MAP_ALIGNMENT)
        self._start, dims = ctypes.c_void_p(), (ctypes.c_uint64 * (2 * rank))()
        self._set_dims = functools.partial(struct.Struct(f"{2 * rank - 1}Q").pack_into, dims, 0)
        self._promotion = ctypes.c_int()
        kind = "TFLOAT32" if layout.rounds_to_tf32 else f"UINT{8 * layout.itemsize}"
        row_bytes = layout.box[0] * layout.itemsize
        swizzle = f"{row_bytes}B" if layout.is_swizzled and 16 < row_bytes <= 128 else "NONE"
        self._encode = functools.partial(
            _library().cuTensorMapEncodeTiled,
            self.map,
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}").value,
            rank,
            self._start,
            ctypes.byref(dims),
            ctypes.byref(dims, 8 * rank),
            ctypes.byref((ctypes.c_uint32 * rank)(*layout.box)),
            ctypes.byref((ctypes.c_uint32 * rank)(*[1] * rank)),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}").value,
            self._promotion,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
        )
        self._move = functools.partial(_library().cuTensorMapReplaceAddress, self.map, self._start)

    def resize(self, geometry: MapGeometry) -> None:
        if geometry != self._geometry:
            self._set_dims(*geometry[1], *geometry[2])
            self._promotion.value = _l2_promotion(math.gcd(LINE_BYTES, *geometry[2]))
            self._geometry, self.address = geometry, _NOT_ENCODED

    def point_at(self, address: int, device: int) -> None:
        """Makes the map describe the tensor that starts at `address`."""
        update, self.address = self._encode if self.address == _NOT_ENCODED else self._move, _NOT_ENCODED
        self._start.value = address + self._geometry[0]
        if update():
            _retry("encoding a tensor map", update, device)
        self.address = address


@functools.cache
def _l2_promotion(row_alignment: int) -> int:
    """The granularity at which TMA fetches into L2. Rows that straddle cache lines load slower with the widest."""
    size = 256 if row_alignment == LINE_BYTES else 128
    return int(getattr(_driver().CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{size}B").value)


def _adopt_context(device: int) -> None:
    """Gives a thread that has no context yet, such as autograd's, that of torch's current device for good."""
    if not int(_call("cuCtxGetCurrent")) and torch.cuda.current_device() == device:
        _call("cuCtxSetCurrent", _primary_context(device))


def _retry(action: str, call: Callable[[], int], device: int) -> None:
    """Repeats a call that failed, as its thread may have no context or another's. Asking first would tax every call."""
    with _context(device):
        _check(action, _driver().CUresult(call()))


def _load_module(binary: bytes) -> Any:
    try:
        return _call("cuModuleLoadData", binary)
    except torch.OutOfMemoryError:
        torch.cuda.empty_cache()  # Torch may be holding memory that no tensor uses.
        return _call("cuModuleLoadData", binary)


def _early_start() -> Any:
    """The launch attribute that allows programmatic dependent launch."""
    attribute = _driver().CUlaunchAttribute()
    attribute.id = _driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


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


@functools.cache
def _library() -> ctypes.CDLL:
    """The driver itself. A new size encodes tensor maps, which takes several times as long through cuda-bindings."""
    return ctypes.CDLL("libcuda.so.1")
