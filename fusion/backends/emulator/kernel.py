"""Loads a compiled kernel and launches it on CPU tensors."""

import ctypes
import functools
import math
import re
import struct
import sys
from collections.abc import Sequence
from dataclasses import replace

import torch

from fusion._forks import fork_safe_lock
from fusion.backends.code import KernelCode, TensorMapLayout
from fusion.backends.emulator import tensor_maps
from fusion.backends.emulator.previous_launch import PreviousLaunch
from fusion.backends.host import load_library
from fusion.backends.job_table import JobTable
from fusion.ir.values import Pointer, Value, span_bytes
from fusion.scheduler.device import H100, MAX_GRID, MAX_THREADS, Device

MAX_BLOCK = (1024, 1024, 64)
MAX_CLUSTER = 16
"""The most blocks in a cluster, on a GPU that has clusters."""

# The runtime keeps the state of a launch in globals.
_launch_lock = fork_safe_lock()
_previous_launch = PreviousLaunch()


class Trap(RuntimeError):
    """A kernel, or its launch, did something that is an error or undefined on a GPU."""


class _Argument(ctypes.Structure):
    _fields_ = (
        ("bits", ctypes.c_uint64),
        ("span_bytes", ctypes.c_int64),
        ("name", ctypes.c_char_p),
        ("is_steady", ctypes.c_bool),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(_Argument)),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("cluster_blocks", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("starts_early", ctypes.c_bool),
    )


class EmulatedKernel:
    """A kernel, from the results of `compile_library(code)` and `compile_runtime()`."""

    def __init__(self, binary: bytes, code: KernelCode, runtime: bytes, device: Device = H100) -> None:
        self.code, self._device = code, device
        self._runtime = _load_runtime(runtime)
        self._library = load_library(binary)
        self._entry = ctypes.cast(self._library.emulator_entry, ctypes.c_void_p)
        self._names = _parameter_names(code)

    def launch(
        self, grid: tuple[int, int, int], arguments: Sequence[Value], maps: Sequence[TensorMapLayout] = ()
    ) -> None:
        """Runs the grid to its end, or raises `Trap` at the first fault."""
        code = self.code
        records: list[_Argument] = []
        jobs = 1 if code.table is None else max(len(arguments) // len(code.table.names), 1)
        written = [x for n, x in enumerate(arguments) if n // jobs in code.written and isinstance(x, torch.Tensor)]
        if code.table is not None:
            arguments = [_encode(code.table, arguments, records)]
        if len(arguments) != len(code.parameters):
            raise TypeError(f"kernel {code.name} takes {len(code.parameters)} arguments, but got {len(arguments)}")
        if len(maps) != code.maps:
            raise TypeError(f"kernel {code.name} takes {code.maps} tensor maps, but got {len(maps)}")
        if (problem := _exceeded_limit(code, grid, self._device)) is not None:
            raise Trap(f"kernel {code.name} cannot be launched: {problem}")
        packed = list(map(_pack, self._names, code.parameters, arguments))
        for position, (record, x) in enumerate(zip(packed, arguments)):
            if position in code.steady and isinstance(x, torch.Tensor):
                record.is_steady = not _previous_launch.wrote(x)
                record.name += b"" if record.is_steady else b", which the previous launch wrote,"
        tensors = [each for each, kind in zip(packed, code.parameters) if kind == "P"]
        encoded = [self._encode_map(*each, tensors) for each in zip(self._names[len(packed) :], maps)]
        packed += (_Argument(ctypes.addressof(each), ctypes.sizeof(each), each.name) for each in encoded)
        shape = tuple(grid), tuple(code.block), code.cluster, code.shared_bytes
        request = _Launch(self._entry, (_Argument * len(packed))(*packed), *shape, code.starts_early)
        _previous_launch.record(written)
        with _launch_lock:
            fault = self._runtime.emulator_launch(ctypes.byref(request))
        if fault is not None:
            raise Trap(f"kernel {code.name}, {fault.decode(errors='replace')}")

    def _encode_map(self, name: str, layout: TensorMapLayout, tensors: Sequence[_Argument]) -> tensor_maps.TensorMap:
        tensor = tensors[layout.tensor]
        if (problem := tensor_maps.find_problem(layout, tensor.bits, tensor.span_bytes)) is not None:
            raise Trap(f"kernel {self.code.name} cannot be launched: {name} {problem}")
        return tensor_maps.encode(name, layout, tensor.bits, tensor.span_bytes, is_steady=tensor.is_steady)


def _exceeded_limit(code: KernelCode, grid: tuple[int, int, int], device: Device) -> str | None:
    for shape, sizes, limits in (("grid", grid, MAX_GRID), ("block", code.block, MAX_BLOCK)):
        for axis, size, limit in zip("xyz", sizes, limits, strict=True):
            if not 1 <= size <= limit:
                return f"{shape} {axis} is {size}, outside 1 to {limit}"
    if math.prod(code.block) > MAX_THREADS:
        return f"a block has {math.prod(code.block)} threads, over {MAX_THREADS}"
    if not 1 <= code.cluster <= (most := MAX_CLUSTER if device.max_cluster > 1 else 1):
        return f"a cluster has {code.cluster} blocks, outside 1 to {most}"
    if (code.maps and not device.has_wgmma) or (code.starts_early and not device.has_dependent_launch):
        return f"it uses {'TMA' if code.maps else 'dependent launch'}, which kernels for {device.arch} do not"
    if grid[0] % code.cluster:
        return f"grid x is {grid[0]}, not a multiple of the cluster's {code.cluster} blocks"
    if not 0 <= code.shared_bytes <= device.shared_bytes:
        return f"a block has {code.shared_bytes} bytes of shared memory, outside 0 to {device.shared_bytes}"
    return None


def _encode(table: JobTable, arguments: Sequence[Value], records: list[_Argument]) -> bytes:
    """A table whose pointers lead to records of the tensors' bounds. `records` must outlive the launch."""
    jobs = len(arguments) // len(table.names)
    cells = list(arguments)
    for position, cell in enumerate(cells):
        if isinstance(cell, torch.Tensor):
            records.append(_pack(f"{table.names[position // jobs]} of job {position % jobs}", "P", cell))
            cells[position] = replace(Pointer.to(cell), address=ctypes.addressof(records[-1]))
    return table.encode(table.columns(cells))


def _pack(name: str, kind: str, value: Value) -> _Argument:
    if kind == "s" and isinstance(value, bytes):
        return _Argument(ctypes.cast(ctypes.c_char_p(value), ctypes.c_void_p).value, len(value), name.encode())
    if kind == "P":
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, but is {value!r}")
        if value.device.type != "cpu":
            raise ValueError(f"{name} is on {value.device}, but the emulator runs on CPU tensors")
        return _Argument(value.data_ptr(), span_bytes(value), name.encode())
    try:
        return _Argument(int.from_bytes(struct.pack(kind, value), sys.byteorder), 0, None)
    except struct.error as error:
        raise TypeError(f"{name} has the format {kind!r}, which cannot hold {value!r}") from error


def _parameter_names(code: KernelCode) -> list[str]:
    """What to call each parameter in a message: its position, and its name if the signature is plain enough."""
    signature = re.search(rf"\bvoid\s+{re.escape(code.name)}\s*\(([^()]*\))", code.source)
    names = re.findall(r"(\w+)\s*[,)]", signature[1]) if signature else []
    count = len(code.parameters) + code.maps
    if len(names) != count:
        return [f"parameter {position}" for position in range(count)]
    return [f"parameter {position} ({name})" for position, name in enumerate(names)]


@functools.cache
def _load_runtime(binary: bytes) -> ctypes.CDLL:
    runtime = load_library(binary)
    runtime.emulator_launch.argtypes = (ctypes.POINTER(_Launch),)
    runtime.emulator_launch.restype = ctypes.c_char_p
    return runtime
