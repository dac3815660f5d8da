"""Names and behaviours of nvFuser that its callers rely on, and options that could change a result."""

import pytest
import torch
from support import close, target_gpu

import fusion
from examples.manual_schedule import define_row_sum
from examples.tma_schedule import define_column_sum
from fusion import CompileParams, DataType, FusionDefinition, KernelExecutor, SchedulerType, ops

on_each_device = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)


@on_each_device
def test_a_size_of_floating_type_is_truncated(backend):
    with backend.define() as fd:
        x, count = fd.define_tensor([-1], contiguity=True), fd.define_scalar(DataType.Int)
        fd.add_output(ops.reshape(x, [2, ops.mul(8, ops.reciprocal(fd.define_scalar(2)))]))
        fd.add_output(ops.reshape(x, [-1, ops.mul(count, 0.5)]))
    x = torch.arange(8.0)
    for count, width in ((4, 2), (9, 4)):
        fixed, chosen = backend.run(fd, [x, count])
        assert torch.equal(fixed, x.view(2, 4)) and torch.equal(chosen, x.view(-1, width))


@pytest.mark.parametrize("size", [float("nan"), float("inf"), -2.5])
def test_a_floating_size_that_is_no_size_is_refused(size):
    with FusionDefinition(backend="aten") as fd:
        fd.add_output(ops.reshape(fd.define_tensor([-1]), [fd.define_scalar(DataType.Double)]))
    with pytest.raises(RuntimeError, match=r"cannot be converted to Int|reshape: "):
        fd.execute([torch.ones(4), size])


@pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)
def test_take_along_axis_takes_labels_that_a_floating_zero_has_promoted(backend):
    x, labels = torch.randn(3, 1000), torch.tensor([777, -100, 2])
    with backend.define() as fd:
        source, index = map(fd.from_pytorch, (x, labels))
        index = ops.where(ops.ne(index, -100), index, fd.define_scalar(0, DataType.Float))
        fd.add_output(ops.take_along_axis(source, ops.broadcast_in_dim(index, [-1, 1], [0]), dim=1))
    assert torch.equal(*backend.run(fd, [x, labels]), x.gather(1, labels.clamp(min=0)[:, None]))


@on_each_device
@pytest.mark.parametrize("value", [2.0, 2j])
def test_a_cpu_scalar_that_is_returned_unchanged_stays_on_the_cpu(backend, value):
    x, scalar = torch.randn(4, device=backend.device), torch.tensor(value)
    with backend.define() as fd:
        handles = fd.from_pytorch(x), fd.from_pytorch(scalar)
        fd.add_output(ops.mul(*handles))
        fd.add_output(handles[1])
    product, same = fd.execute([x, scalar])
    assert same is scalar
    torch.testing.assert_close(product, x * value)


@pytest.mark.parametrize("backend", ["aten", "cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("has_bias", [False, True])
def test_attention_keeps_the_memory_order_of_its_operands(backend, has_bias):
    q, k, v = (torch.randn(2, 5, 3, 8).bfloat16().transpose(1, 2) for _ in range(3))
    inputs = [q, k.contiguous(), v, torch.randn(2, 1, 5, 5).bfloat16()]
    with backend.define(matmul="aten") as fd:
        *qkv, bias = map(fd.from_pytorch, inputs)
        output, sums, seed, offset = ops.sdpfa_fwd(*qkv, bias=bias if has_bias else None)
        fd.add_output(output)
        for each in () if has_bias else ops.sdpfa_bwd(output, *qkv, output, sums, None, None, seed, offset, None):
            fd.add_output(each)
    results = fd.execute(backend.move_all(inputs))
    wide = [x.double().requires_grad_() for x in inputs]
    expected = torch.nn.functional.scaled_dot_product_attention(*wide[:3], wide[3] if has_bias else None)
    gradients = torch.autograd.grad(expected, wide[:3], expected)
    for result, reference in zip(results, (expected, *gradients)):
        torch.testing.assert_close(result.cpu().double(), reference, rtol=5e-2, atol=5e-2)
    followed = (q, *inputs[:3])[: len(results) if backend.generates_kernels else 1]
    assert [x.stride() for x in results[: len(followed)]] == [x.stride() for x in followed]


@on_each_device
def test_disabling_fma_rounds_each_product(backend):
    with backend.define() as fd:
        a, b, c = (fd.define_tensor([-1], contiguity=True) for _ in range(3))
        fd.add_output(ops.sub(ops.mul(a, b), c))
    a, b = torch.randn(2, 64)
    inputs = backend.move_all([a, b, a * b])
    assert not fd.execute(inputs, _disable_options=["fma"])[0].any()
    assert backend.name == "cpu" or fd.execute(inputs)[0].any()  # Not every CPU has an FMA.


def test_a_declared_size_may_be_any_object_that_is_an_index():
    """With symbolic values, Thunder passes its proxy of a size that is 1."""

    class Proxy:
        def __index__(self):
            return 1

    with FusionDefinition() as fd:
        assert str(fd.define_tensor([Proxy(), 4])) == "Float[1, 4]"
    assert "[1, 4]" in repr(fd)


def test_the_device_of_compile_params_is_honoured():
    executor, x = KernelExecutor(), torch.ones(2, 4)
    executor.compile(define_row_sum(None).fusion)
    with pytest.raises(RuntimeError, match="the requested device is cuda:1"):
        executor.run([x], compile_params=CompileParams(device=1))


def test_a_run_keeps_the_device_and_the_constraints_that_compile_was_given():
    executor, x = KernelExecutor(), torch.ones(2, 4)
    executor.compile(define_row_sum(None).fusion, compile_params=CompileParams(device=1))
    with pytest.raises(RuntimeError, match="the requested device is cuda:1"):
        executor.run([x])
    executor.compile(define_row_sum(None).fusion, launch_constraints=fusion.LaunchParams(bdimx=7))
    with pytest.raises(RuntimeError, match="the launch is constrained"):
        executor.run([x])


def test_a_kernel_is_launched_early_with_or_without_tma():
    executor = KernelExecutor()
    assert not executor.is_programmatic_dependent_launch_enabled()
    for define in (define_column_sum, define_row_sum):
        executor.compile(define(None).fusion)
        assert executor.is_programmatic_dependent_launch_enabled() == target_gpu().has_dependent_launch


def test_the_scheduler_types_can_be_listed_as_in_pybind11():
    entries = getattr(SchedulerType, "__entries")
    assert {name: value for name, (value, _) in entries.items()} == dict(SchedulerType.__members__)


@on_each_device
def test_a_profile_names_the_device_and_the_stream(backend, monkeypatch):
    monkeypatch.setattr("fusion.frontend.builder.execution.profiler.peak_bandwidth", lambda device: 1.0)
    with backend.define() as fd:
        fd.add_output(ops.neg(fd.define_tensor([-1])))
    stream, x = torch.cuda.Stream() if backend.name == "cuda" else None, torch.ones(4)
    with torch.cuda.stream(stream), fusion.PythonProfiler() as profiler:
        close(*backend.run(fd, [x]), -x)
    (kernel,) = profiler.profile.kernel_profiles
    assert (kernel.device, kernel.stream) == ((-1, 0) if stream is None else (0, stream.stream_id))


def test_saved_inputs_come_back_as_fake_tensors():
    x = torch.ones(4, 6).T
    with FusionDefinition(backend="aten") as fd:
        fd.add_output(ops.mul(fd.from_pytorch(x), fd.define_scalar()))
    fd.execute([x, 2.0], save_repro_inputs=True)
    fake, number = fd.fake_inputs
    assert (type(fake).__name__, fake.shape, fake.stride(), fake.device) == ("FakeTensor", x.shape, (1, 6), x.device)
    assert number == 2.0
