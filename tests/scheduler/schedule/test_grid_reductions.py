"""A manual schedule may bind a reduced axis to the grid. Each such reduction ends a kernel."""

import pytest
import torch
from support import close, need_clusters

from fusion import DataType, MemoryType
from fusion import ParallelType as P

pytestmark = [pytest.mark.long, pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)]


def run(backend, fd, *inputs, kernels):
    assert len(fd.explain(inputs, backend="cuda", manual=True).kernels) == kernels
    return [result.cpu() for result in fd.manual_execute(backend.move_all(inputs))]


def bind(tensor, *bindings):
    for axis, binding in zip(tensor.get_loop_domain(), bindings, strict=True):
        axis.parallelize(binding)


@pytest.mark.parametrize("op", ["sum", "max"])
@pytest.mark.parametrize(
    "bindings",
    [
        (P.grid_x, P.serial, P.block_x),
        (P.grid_x, P.grid_y, P.grid_z),
        (P.serial, P.grid_z, P.unroll),
        (P.grid_y, P.block_y, P.block_x),
        (P.grid_x, P.cluster, P.block_x),
    ],
)
def test_a_whole_tensor_is_reduced_with_blocks_that_have_no_element(backend, bindings, op):
    if P.cluster in bindings:
        need_clusters()
    with backend.define() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.Int)
        fd.add_output(y := getattr(fd.ops, op)(x, [0, 1]))
        bind(y.merge(0, 1).split(0, 8).split(0, 4), *bindings)
    x = torch.randint(-1000, -1, (29, 11))
    close(*run(backend, fd, x, kernels=2), getattr(x, op)())


@pytest.mark.parametrize("factored", [[2], [1], [1, 2]])
def test_an_rfactor_on_either_side_of_the_grid(backend, factored):
    with backend.define() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.BFloat16)
        total = fd.ops.sum(x, [1])
        fd.add_output(fd.ops.cast(total, DataType.BFloat16))
        bind(total.split(1, 32).split(1, 3), P.grid_y, P.grid_x, P.serial, P.block_x)
        total.rfactor(factored)
    x = torch.randn(3, 1000, dtype=torch.bfloat16)
    close(*run(backend, fd, x, kernels=2), x.double().sum(1), scale=30)


@pytest.mark.parametrize("memory", [MemoryType.local, MemoryType.shared])
def test_a_softmax_whose_rows_span_blocks_takes_three_kernels(backend, memory):
    with backend.define() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        most = fd.ops.max(x, [1])
        weights = fd.ops.exp(fd.ops.sub(x, fd.ops.broadcast(most, [False, True])))
        total = fd.ops.sum(weights, [1])
        y = fd.ops.div(weights, fd.ops.broadcast(total, [False, True]))
        for each in (y, weights, most):
            fd.add_output(each)
        for each in (x.cache_after(), most, weights, total, y):
            bind(each.split(1, 32), P.grid_y, P.grid_x, P.block_x)
        total.set_memory_type(memory)
    x = torch.randn(3, 150)
    y, weights, most = run(backend, fd, x, kernels=3)
    close(y, x.double().softmax(1))
    close(weights, (x.double() - x.amax(1, keepdim=True)).exp())
    close(most, x.amax(1))


def test_empty_rows_sum_to_zero(backend):
    with backend.define() as fd:
        fd.add_output(y := fd.ops.sum(fd.define_tensor([-1, -1], contiguity=True), [1]))
        bind(y.split(1, 32), P.grid_y, P.grid_x, P.block_x)
    close(*run(backend, fd, torch.empty(3, 0), kernels=2), torch.zeros(3))
