"""Independent pointwise updates share one launch."""

import re
import struct

import pytest
import torch
from runtime.programs import on_kernel_backends
from support import close, unpoisoned

from fusion import DataType, FusionDefinition
from fusion.backends import job_table
from fusion.backends.cuda import nvrtc
from fusion.backends.emulator import EmulatedKernel, Trap
from fusion.backends.job_table import JobTable

RAGGED = [(5, 7), (3,), (1031,), (2, 3, 128), (512,), (2,), (9, 64)]


def declare(fd, x):
    return fd.define_tensor([-1] * x.ndim, contiguity=True if x.ndim else [], dtype=DataType.from_torch(x.dtype))


def adam_inputs(shapes, make=torch.rand):
    return [make(shape) for shape in shapes for _ in range(4)]


def define_adam(fd, inputs, rate=0.5):
    ops, handles = fd.ops, [declare(fd, x) for x in inputs]
    for parameter, grad, mean, square in zip(*[iter(handles)] * 4, strict=True):
        new_mean = ops.add(ops.mul(mean, 0.75), grad)
        new_square = ops.add(square, ops.mul(grad, grad))
        fd.add_output(ops.sub(parameter, ops.mul(ops.div(new_mean, ops.sqrt(new_square)), rate)), parameter)
        fd.add_output(new_mean, mean)
        fd.add_output(new_square, square)


def adam(inputs, rate=0.5):
    for parameter, grad, mean, square in zip(*[(x.double() for x in inputs)] * 4, strict=True):
        mean, square = mean * 0.75 + grad, square + grad * grad
        yield from (parameter - mean / square.sqrt() * rate, grad, mean, square)


def define_doubling(fd, inputs):
    for x in [declare(fd, x) for x in inputs]:
        fd.add_output(fd.ops.cast(fd.ops.add(x, x), x.dtype()), x)


def jobs(fd, inputs):
    return [kernel.jobs for kernel in fd.explain(inputs).kernels]


def check_in_place(backend, fd, inputs, expected):
    """Runs, compares the last inputs with `expected`, and returns the jobs of each launch."""
    inputs = backend.move_all(inputs)
    backend.execute(fd, inputs)
    for actual, wanted in zip(inputs[-len(expected) :], expected, strict=True):
        close(actual, wanted, scale=1)
    return jobs(fd, inputs)


@on_kernel_backends
def test_ragged_and_empty_parameters_of_any_rank_take_one_launch(backend):
    inputs = adam_inputs([*RAGGED[:3], (0, 4), *RAGGED[3:]])
    with backend.define() as fd:
        define_adam(fd, inputs)
    assert check_in_place(backend, fd, inputs, list(adam(inputs))) == [len(RAGGED)]
    report = fd.explain(backend.move_all(inputs))
    assert report.kernels[0].bytes_moved == sum(x.nbytes for x in inputs) // 4 * 7
    assert "and 6 more jobs" in str(report)


@on_kernel_backends
def test_a_shared_scalar_tensor_does_not_join_parameters(backend):
    inputs, rate = adam_inputs([(4,), (4,), (4,), (2, 2), (600,), (1,), (1,)]), torch.tensor(0.25)
    with backend.define() as fd:
        define_adam(fd, inputs, fd.ops.sqrt(declare(fd, rate)))
    assert check_in_place(backend, fd, [rate, *inputs], list(adam(inputs))) == [5, 2]


@on_kernel_backends
def test_misaligned_members_are_batched_by_their_misalignment(backend):
    skews = [0, 1, 3, 1, 0, 1]
    bases = backend.move_all([torch.rand(700 + number) for number in range(len(skews))])
    expected = [base.cpu().double() for base in bases]
    for wanted, skew in zip(expected, skews, strict=True):
        wanted[skew:-2] *= 2
    inputs = [base[skew:-2] for base, skew in zip(bases, skews, strict=True)]
    with backend.define() as fd:
        define_doubling(fd, inputs)
    assert check_in_place(backend, fd, inputs, [x.double() * 2 for x in inputs]) == [2, 3, 1]
    for base, wanted in zip(bases, expected, strict=True):
        close(base, wanted)


@on_kernel_backends
def test_each_dtype_has_a_batch_of_its_own(backend):
    inputs = [torch.rand(shape).to([torch.float32, torch.bfloat16][n % 2]) for n, shape in enumerate(RAGGED)]
    with backend.define() as fd:
        define_doubling(fd, inputs)
    assert check_in_place(backend, fd, inputs, [x.double() * 2 for x in inputs]) == [4, 3]


@on_kernel_backends
def test_each_job_has_its_own_run_time_scalars(backend):
    tensors = [torch.rand(shape) for shape in RAGGED]
    with backend.define() as fd:
        for x in [declare(fd, x) for x in tensors]:
            fd.add_output(fd.ops.mul(x, fd.define_scalar()))
    for factors in torch.randn(2, len(tensors)).tolist():
        for output, x, factor in zip(backend.run(fd, [*tensors, *factors]), tensors, factors, strict=True):
            close(output, x.double() * factor)
    assert jobs(fd, backend.move_all([*tensors, *factors])) == [len(tensors)]


@on_kernel_backends
def test_dependent_steps_are_not_batched(backend):
    inputs = [torch.rand(shape) for shape in RAGGED[:3]]
    with backend.define() as fd:
        for x in [declare(fd, x) for x in inputs]:
            fd.add_output(fd.ops.sin(fd.ops.segment_set(fd.ops.sin(fd.ops.segment_set(fd.ops.sin(x))))))
    for output, x in zip(backend.run(fd, inputs), inputs, strict=True):
        close(output, x.double().sin().sin().sin())
    assert jobs(fd, backend.move_all(inputs)) == [3, 3, 3]


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_a_batch_waits_for_the_results_of_blockwise_reductions(backend):
    inputs = [torch.rand(rows, 256) for rows in (256, 384)]
    with backend.define() as fd:
        for x in inputs:
            blocks = fd.ops.reshape(fd.from_pytorch(x, static_sizes=True), [len(x) // 128, 128, 256])
            maxima = fd.ops.max(blocks, [1], keepdim=True)
            scaled = fd.ops.reshape(fd.ops.div(blocks, maxima), list(x.shape))
            fd.add_output(fd.ops.stride_order(fd.ops.cast(scaled, DataType.Float8_e4m3fn), [0, 1]))
            fd.add_output(fd.ops.sin(fd.ops.segment_set(maxima)))
    for x, sines in zip(inputs, backend.run(fd, inputs)[1::2], strict=True):
        close(sines, x.double().view(-1, 128, 256).amax(1, keepdim=True).sin())
    kernels = fd.explain(backend.move_all(inputs)).kernels
    assert [each.scheduler for each in kernels] == ["block_quantize", "block_quantize", "pointwise"]


@on_kernel_backends
def test_an_update_waits_for_the_readers_of_its_target(backend):
    a, b, total = torch.rand(3, 5), torch.rand(6, 6), torch.rand(6, 6)
    with backend.define() as fd:
        x, y, z = (declare(fd, each) for each in (a, b, total))
        fd.add_output(fd.ops.add(x, x), x)
        fd.add_output(fd.ops.sub(z, fd.ops.matmul(y, y)), z)
        fd.add_output(fd.ops.add(y, y), y)
    expected = [a.double() * 2, b.double() * 2, total.double() - b.double() @ b.double()]
    assert check_in_place(backend, fd, [a, b, total], expected) == [1, 2]


@on_kernel_backends
def test_updates_that_follow_their_own_library_calls_are_batched_after_the_last(backend):
    inputs = [torch.rand(shape) for size in (3, 4, 5) for shape in [(size, size)] * 2]
    with backend.define() as fd:
        for x, factor in zip(*[iter([declare(fd, x) for x in inputs])] * 2, strict=True):
            fd.add_output(fd.ops.sub(x, fd.ops.matmul(factor, factor)), x)
    pairs = zip(*[(x.double() for x in inputs)] * 2, strict=True)
    assert check_in_place(backend, fd, inputs, [y for x, factor in pairs for y in (x - factor @ factor, factor)]) == [3]


@on_kernel_backends
def test_more_jobs_than_a_table_holds_take_several_launches_of_one_kernel(backend, monkeypatch):
    monkeypatch.setattr(job_table, "CAPACITIES", (8,))
    inputs = [torch.rand(2 + 61 * number) for number in range(17)]
    with backend.define() as fd:
        define_doubling(fd, inputs)
    assert check_in_place(backend, fd, inputs, [x.double() * 2 for x in inputs]) == [8, 8, 1]
    assert len({kernel.source for kernel in fd.explain(backend.move_all(inputs)).kernels}) == 1


@on_kernel_backends
def test_tensors_that_come_to_overlap_are_noticed(backend):
    inputs = backend.move_all([torch.rand(64), torch.rand(64)])
    with backend.define() as fd:
        define_doubling(fd, inputs)
    for given in (inputs, inputs, [inputs[0], inputs[0]]):
        assert check_in_place(backend, fd, given, [x.double() * 2 for x in given]) == [2]


@pytest.mark.parametrize(("rows", "expected"), [(64, [3]), (1 << 16, [1, 1, 1])])
def test_large_temporaries_are_not_held_for_a_batch(rows, expected):
    with unpoisoned():
        weight, *inputs = torch.empty(256, 2), *(torch.empty(rows, 256) for _ in range(3))
    with FusionDefinition(backend="cuda") as fd:
        w = declare(fd, weight)
        for x in inputs:
            fd.add_output(fd.ops.matmul(fd.ops.sin(declare(fd, x)), w))
    assert jobs(fd, [weight, *inputs]) == expected


@pytest.mark.parametrize(("longest", "index_type"), [(1 << 29, "i32"), (1 << 31, "i64")])
def test_the_longest_job_decides_the_width_of_indices(longest, index_type):
    with unpoisoned():
        inputs = [torch.empty(size, dtype=torch.bool) for size in (100, longest, *[1 << 29] * 4)]
    with FusionDefinition(backend="cuda") as fd:
        for x in [declare(fd, x) for x in inputs]:
            fd.add_output(fd.ops.logical_not(x), x)
    (kernel,) = fd.explain(inputs).kernels
    assert f"using index_t = {index_type};" in kernel.source


def test_the_table_is_read_in_place_and_vectors_are_loaded_before_any_is_stored():
    inputs = adam_inputs(RAGGED * 5)
    with FusionDefinition(backend="cuda") as fd:
        define_adam(fd, inputs)
    (kernel,) = fd.explain(inputs).kernels
    ptx = nvrtc.compile_ptx(kernel.source, "sm_90")
    assert ".local" not in ptx
    assert re.findall(r"\b(ld|st)\.global(?:\.nc)?\.v4\.[a-z]32", ptx) == ["ld"] * 4 + ["st"] * 3


def test_refilling_a_template_gives_the_rows_of_the_whole_table():
    layout = JobTable(8, ("x", "flag", "scale", "length", "first_block"), "P?diI", fixed=2)
    varying, fixed = [4096, 8192, True, False, 0.5, -2.0], [700, 3, 0, 2]
    template, refill = layout.template(fixed)
    struct.pack_into(refill, filled := bytearray(template), 0, *varying)
    assert struct.unpack("2P48x2?6x2d48x2i24x8I", filled) == (*varying, *fixed, *[2**32 - 1] * 6)


def test_the_emulator_checks_each_job_against_its_own_tensors(monkeypatch):
    inputs = [torch.rand(size) for size in (40, 20, 60)]
    with FusionDefinition(backend="emulator") as fd:
        define_doubling(fd, inputs)
    launch = EmulatedKernel.launch

    def with_a_short_tensor(kernel, grid, arguments, maps):
        launch(kernel, grid, [x[:-1] if x is inputs[1] else x for x in arguments], maps)

    monkeypatch.setattr(EmulatedKernel, "launch", with_a_short_tensor)
    with pytest.raises(Trap, match="out-of-bounds access to in0 of job 1"):
        fd.execute(inputs)


@on_kernel_backends
def test_updates_that_share_a_reduced_scalar_take_one_launch_after_it(backend):
    loss, inputs = torch.rand(50) / 50, adam_inputs([*RAGGED, (50,)])
    with backend.define() as fd:
        define_adam(fd, inputs, fd.ops.sum(declare(fd, loss), [0]))
    assert check_in_place(backend, fd, [loss, *inputs], list(adam(inputs, loss.double().sum()))) == [1, 8]
