"""Repro scripts: a recording's source, random inputs like those of a call, and that call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch

from fusion._version import VERSION
from fusion.distributed.sharding import REPLICATED, Shard
from fusion.frontend.builder.multidevice.dtensors import is_dtensor, local_and_spec
from fusion.frontend.builder.multidevice.meshes import MESH_TYPES
from fusion.frontend.builder.multidevice.running import is_distributed
from fusion.frontend.builder.recording import Recording
from fusion.frontend.builder.repro.source import function_source, literal
from fusion.frontend.builder.scheduling.params import LaunchParams
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.values import span_bytes
from fusion.scheduler.schedule.manual.tuning import Tuning


def script(recording: Recording, call: Sequence[str] = ()) -> str:
    """A whole script that records the program, followed by the lines `call` that run it."""
    settings = ", ".join(f"{name}={value!r}" for name, value in recording.settings._asdict().items())
    lines = [
        f"# fusion {VERSION}, torch {torch.__version__}, CUDA {torch.version.cuda}",
        "import torch",
        "from fusion import DataType, FusionDefinition",
        "\n",
        function_source(recording, with_schedule=True) + "\n",
        f"with FusionDefinition({settings}) as fd:",
        "    nvfuser_fusion(fd)",
        *(["", *call] if call else []),
    ]
    return "\n".join(lines) + "\n"


def automatic_call(inputs: Sequence[Any], device: torch.device | None = None, **options: Sequence[str]) -> list[str]:
    """The lines of a script that call `execute` on random inputs like these."""
    given: Mapping[str, object] = {"device": device and str(device), **{key: [*x] for key, x in options.items()}}
    keywords = "".join(f", {key}={value!r}" for key, value in given.items() if value)
    return [*_inputs(inputs), f"outputs = fd.execute(inputs{keywords})"]


def manual_call(inputs: Sequence[Any], tuning: Tuning | None) -> list[str]:
    """The lines of a script that call `manual_execute` on random inputs like these."""
    if tuning is None:
        return [*_inputs(inputs), "outputs = fd.manual_execute(inputs)"]
    of_launch = [each.name for each in fields(LaunchParams)]
    return [
        "from fusion import SchedulerType",
        *_inputs(inputs),
        f"params = fd.sched.compute_heuristics(fd.fusion, {literal(tuning.kind)}, inputs)",
        *(f"params.{'lparams.' * (name in of_launch)}{name} = {literal(value)}" for name, value in tuning.edits),
        "outputs = fd.manual_execute(inputs, params)",
    ]


def _inputs(inputs: Sequence[Any]) -> Iterator[str]:
    """The lines that make random inputs with the same layouts and shardings. No tensor's data is copied."""
    parts = [
        local_and_spec(x) if is_dtensor(x) else (x.local, x._spec()) if is_distributed(x) else (x, None) for x in inputs
    ]
    if any(given for _, given in parts):
        yield "from fusion import DistributedTensor, ParallelType, multidevice"
    yield from ("inputs = [", *(f"    {_example(x) if torch.is_tensor(x) else literal(x)}," for x, _ in parts), "]")
    for position, (_, given) in enumerate(parts):
        if given is None:
            continue
        name, mesh = f"inputs[{position}]", given.sharding.mesh
        yield f"{name} = DistributedTensor({name}, {literal(mesh)}, {given.shape})"
        for binding, placement in zip(MESH_TYPES, reversed(given.sharding.placements)):
            if isinstance(placement, Shard) and placement == Shard(placement.dim):
                yield f"{name}.set_axis_is_sharded_on({placement.dim}, {literal(binding)})"
            elif placement != REPLICATED:
                raise RuntimeError(f"a script can only shard in plain chunks, but input {position} is {placement}")


def _example(x: torch.Tensor) -> str:
    """An expression for a random tensor with the dtype, sizes, strides and misalignment of `x`."""
    offset = x.data_ptr() % VECTOR_BYTES // x.itemsize
    count, device = span_bytes(x) // x.itemsize + offset, f"device={str(x.device)!r}"
    if x.dtype is torch.float4_e2m1fn_x2:
        memory = f"torch.randint(256, ({count},), dtype=torch.uint8, {device}).view({x.dtype})"
    elif x.is_floating_point() or x.is_complex():
        memory = f"torch.randn({count}, {'dtype=torch.complex128, ' * x.is_complex()}{device}).to({x.dtype})"
    else:  # Integers may be indices or offsets, so they keep to the range that they had.
        low, high = (int(x.long().min()), int(x.long().max())) if x.numel() else (0, 0)
        bounds = f"{min(low, 2**63 - 2)}, {min(high + 1, 2**63 - 1)}"
        memory = f"torch.randint({bounds}, ({count},), {device}).to({x.dtype})"
    return f"{memory}.as_strided({tuple(x.shape)}, {x.stride()}, {offset})"
