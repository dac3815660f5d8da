"""No automatic plan asks for more shared memory than its device has."""

from dataclasses import replace

import pytest
import torch
from support import close

from fusion import DataType, FusionDefinition, ops
from fusion.runtime import Executor
from fusion.scheduler.device import H100

CONSUMER_BYTES = 99 << 10
"""What a block can have on sm_86, sm_89 and sm_120."""


def column_sums(y, xs):
    return [ops.sum(ops.cast(ops.mul(x, y), DataType.Double), [0]) for x in xs]


def column_variances(y, xs):
    return [ops.var(ops.mul(x, y), [0]) for x in xs[:5]]


def sums_both_ways(y, xs):
    return [ops.sum(y, [1]), *(ops.sum(ops.mul(x, y), [0]) for x in xs[:7])]


def block_maxima(y, xs):
    def blocks(x, shape, dim):
        return ops.max(ops.reshape(ops.cast(x, DataType.Double), shape), [dim])

    rows, columns = y.shape()
    tall, wide = [ops.div(rows, 128), 128, columns], [rows, ops.div(columns, 128), 128]
    return [blocks(y, wide, 2), *(blocks(ops.add(x, y), tall, 1) for x in xs[:8])]


def define(program, backend):
    with FusionDefinition(backend=backend) as fd:
        y, *xs = (fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.BFloat16) for _ in range(16))
        for result in program(ops.cast(y, DataType.Float), [ops.cast(x, DataType.Float) for x in xs]):
            fd.add_output(result)
    return fd


def on_device_with(limit, monkeypatch):
    monkeypatch.setattr("fusion.backends.cuda.archs.H100", replace(H100, shared_bytes=limit))


def shared_bytes(program, inputs):
    plan = Executor(define(program, "emulator").fusion._recording.graph(), "emulator").plan(inputs)
    return max(launch.code.shared_bytes for launch in plan.launches)


@pytest.mark.parametrize("program", [column_sums, column_variances, sums_both_ways, block_maxima])
@pytest.mark.parametrize("limit", [H100.shared_bytes, CONSUMER_BYTES])
@pytest.mark.parametrize("shape", [(8192, 8192), (65536, 128)])
def test_large_plans_fit(program, limit, shape, monkeypatch):
    on_device_with(limit, monkeypatch)
    inputs = [torch.zeros(shape, dtype=torch.bfloat16)] * 16
    assert shared_bytes(program, inputs) <= limit


@pytest.mark.parametrize("program", [column_sums, sums_both_ways, block_maxima])
def test_a_plan_that_had_to_shrink_is_right(program, monkeypatch):
    inputs = list(torch.randn(16, 256, 128).bfloat16())
    on_device_with(shared_bytes(program, inputs) - 1, monkeypatch)
    for actual, expected in zip(define(program, "emulator").execute(inputs), define(program, "aten").execute(inputs)):
        close(actual, expected.double(), scale=16)
