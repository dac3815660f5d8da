"""Definitions that the runtime's tests share, and ways to watch what running them costs."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import fusion
from fusion import DataType, FusionDefinition

on_kernel_backends = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


def matrix(fd, dtype=DataType.Float):
    return fd.define_tensor([-1, -1], contiguity=True, dtype=dtype)


def define_scale(backend):
    """`x * factor`, for a run-time factor."""
    with FusionDefinition(backend=backend) as fd:
        fd.add_output(fd.ops.mul(matrix(fd), fd.define_scalar()))
    return fd


def define_update(backend):
    """`x += y`."""
    with FusionDefinition(backend=backend) as fd:
        x = matrix(fd)
        fd.add_output(fd.ops.add(x, matrix(fd)), alias_input=x)
    return fd


def define_layers(backend, count):
    """`x = tanh(x @ weight)`, `count` times over."""
    with FusionDefinition(backend=backend) as fd:
        x, weight = matrix(fd), matrix(fd)
        for _ in range(count):
            x = fd.ops.tanh(fd.ops.matmul(x, weight))
        fd.add_output(x)
    return fd


def define_centre(backend):
    """`x - x.amax()`, which is several kernels if `x` is large."""
    with FusionDefinition(backend=backend) as fd:
        x = matrix(fd)
        fd.add_output(fd.ops.sub(x, fd.ops.max(x, [0, 1])))
    return fd


@contextmanager
def no_new_kernels():
    """Counts those from the disk too, which another test may have left there."""
    before = fusion.stats()
    yield
    after = fusion.stats()
    assert (after.compiled, after.disk_hits) == (before.compiled, before.disk_hits)


def in_new_process(program, **variables):
    root = Path(__file__).parents[2]
    paths = os.pathsep.join(filter(None, [str(root), str(root / "tests"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths} | variables
    return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=300)
