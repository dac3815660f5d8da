"""What surrounds a program: its source, its validation, its caches and its profile."""

import contextlib
import math
import unittest
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from support import close

import fusion
from examples.manual_schedule import define_row_sum
from fusion import DataType, Fusion, FusionDefinition, FusionExecutorCache, FusionGuard, ParallelType, ops


def define_scale(factor=2.0, **settings):
    with FusionDefinition(**{"backend": "cpu"} | settings) as fd:
        fd.add_output(ops.mul(fd.define_tensor([-1, -1], contiguity=True), factor))
    return fd


def define_everything():
    """One of each kind of argument and of result."""
    with FusionDefinition(backend="aten") as fd:
        x = fd.from_pytorch(torch.empty(6, 4).T)
        sizes = [x.size(1), *x.shape()[:1]]
        moved = ops.reshape(ops.clamp(x, -math.inf, numpy.float32(0.5)), sizes)
        sizes.clear()
        target, extents = fd.define_tensor([], dtype=DataType.Int), fd.define_vector(2)
        variance, _ = ops.var_mean(moved, dims=range(1), keepdim=True)
        fd.add_output(ops.stride_order(ops.broadcast_in_dim(variance, [extents[0], 1, -1], (1, 2)), [0, 1, 2]))
        fd.add_output(ops.mul(ops.mul(x, complex(-0.0, 1)), fd.define_scalar(3, DataType.Float)))
        fd.add_output(ops.add(target, extents[1]), alias_input=target)
    return fd


def everything_inputs():
    return [torch.randn(6, 4, generator=torch.Generator().manual_seed(0)).T, torch.tensor(5), [3, 7]]


def test_repr_records_the_same_program():
    again = replayed(fd := define_everything())
    ours, theirs = everything_inputs(), everything_inputs()
    for a, b in zip(fd.execute(ours), again.execute(theirs), strict=True):
        assert a.equal(b) and a.stride() == b.stride()
    assert ours[1] == theirs[1] == 12 and again.fusion == fd.fusion and repr(again) == repr(fd)


def test_a_repro_script_runs_on_inputs_of_the_same_layouts():
    fd, inputs = define_everything(), everything_inputs()
    with pytest.raises(AssertionError, match="save_repro_inputs=True"):
        fd.last_repro_script()
    results = fd.execute(inputs, save_repro_inputs=True)
    assert fd.last_repro_script() == fd.repro_script_for(everything_inputs()) and "execute" not in fd.repro_script_for()
    exec(fd.last_repro_script(), scope := {})
    assert (scope["inputs"][0].stride(), scope["inputs"][2:]) == ((1, 4), [3, 7])
    assert [(x.shape, x.dtype) for x in scope["outputs"]] == [(x.shape, x.dtype) for x in results]


def replayed(fd):
    scope = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), scope)
    with FusionDefinition(backend="aten") as again:
        scope["nvfuser_fusion"](again)
    return again


def test_repr_has_extents_and_caches_as_operands_and_leaves_a_spare_declaration_spare():
    with FusionDefinition(backend="aten") as fd:
        x, _ = fd.define_tensor([-1, -1]), fusion.define_tensor([3])
        fd.add_output(ops.neg(x))
        columns, four = x.axis(1).extent(), x.split(0, 4).axis(1).extent()
        fd.add_output(ops.reshape(x.cache_after(), [columns, four, -1]))
    x = torch.randn(8, 3)
    assert "split" not in repr(fd) and replayed(fd).execute([x])[1].equal(x.view(3, 4, 2))


def test_repr_shards_as_the_definition_does():
    mesh = fusion.multidevice.DeviceMesh([[0, 1], [3, 2]])
    with FusionDefinition(backend="aten") as fd:
        x = fd.define_tensor([8, 12], contiguity=True)
        fd.add_output(total := ops.sum(x, [1]))
        for each in (x, total):
            each.set_device_mesh(mesh)
        inner, outer = x.outer_split(1, 2).axis(1), x.outer_split(0, 2).axis(0)
        inner.parallelize(ParallelType.mesh_x)
        outer.parallelize(ParallelType.mesh_y)
    again, shard = replayed(fd), torch.zeros(4, 6)
    assert [each.kind for each in again.explain([shard]).collectives] == ["all_reduce", "all_gather"]
    assert str(again.explain([shard])) == str(fd.explain([shard])) and repr(again) == repr(fd)


def test_a_repro_script_says_how_its_inputs_lie_and_keeps_the_options():
    fd, mesh = define_scale(), fusion.multidevice.DeviceMesh([[0, 1], [2, 3]])
    x = fusion.DistributedTensor(torch.zeros(3, 4), mesh, [5, 4])
    x.set_axis_is_sharded_on(0, ParallelType.mesh_y)
    exec(fd.repro_script_for([x]).replace("fd.execute(inputs)", "None"), scope := {})
    assert (repr(scope["inputs"][0]), scope["inputs"][0].global_shape) == (repr(x), (5, 4))
    fd.execute([x.local], device="cpu", save_repro_inputs=True, _enable_options=["fuse_matmul"])
    assert "fd.execute(inputs, device='cpu', _enable_options=['fuse_matmul'])" in fd.last_repro_script()


def test_a_repro_script_runs_the_kernel_that_was_scheduled():
    def kernel_of_script(fd, x):
        exec(fd.repro_script_for([x]), scope := {})
        close(*scope["outputs"], scope["inputs"][0].double().sum(1), scale=30)
        return scope["fd"].ke._latest.get_cuda_kernel([x])

    x, by_hand = torch.randn(3, 1024), define_row_sum("emulator")
    assert kernel_of_script(by_hand, x) == by_hand.explain([x], backend="cuda", manual=True).kernels[0].source
    with FusionDefinition() as fd:
        fd.add_output(ops.sum(fd.from_pytorch(x), [1]))
    params = fd.sched.compute_heuristics(fd.fusion, fusion.SchedulerType.reduction, [x])
    params.lparams.bdimx = 96
    fd.manual_execute([x], params)
    assert kernel_of_script(fd, x) == fd.ke._latest.get_cuda_kernel([x])


def test_flags_may_be_ints_and_lists_may_be_arrays():
    with FusionDefinition(backend="aten") as fd:
        x = ops.slice(fd.define_tensor([4, 6]), [0, 0], [2, 3], manual_normalization=0)
        x = ops.permute(ops.cat([x, x], dim=-1, manual_padding=0), numpy.array([1, 0]))
        fd.add_output(ops.mul(ops.sum(x, [1], keepdim=1), numpy.True_))
    x = torch.randn(4, 6)
    for each in (fd, replayed(fd)):
        close(*each.execute([x]), x[:2, :3].double().sum(0).repeat(2)[:, None])


def test_a_fusion_can_be_built_without_a_definition():
    graph = Fusion()
    guard = FusionGuard(graph)
    scale, x = fusion.define_scalar(DataType.Double), fusion.define_tensor([-1, -1], contiguity=True)
    graph.add_input(x)
    graph.add_input(scale)
    graph.add_output(y := ops.mul(x, scale))
    with pytest.raises(RuntimeError, match="add_input: an input must come from define_tensor or define_scalar"):
        graph.add_input(y)
    del guard
    with pytest.raises(RuntimeError, match="outside"):
        ops.neg(x)
    assert (graph.inputs(), graph.outputs(), graph.vals()) == ([x, scale], [y], [scale, x, y])
    cache, inputs = FusionExecutorCache(graph), [torch.randn(6, 40), 3.0]
    assert not cache.is_compiled(inputs)
    close(*cache.execute(inputs), inputs[0] * 3)
    assert cache.is_compiled(inputs) and cache.fusion() is graph
    assert cache.get_most_recent_scheduled_ir() == cache.get_scheduled_ir(inputs)
    assert "for " in cache.get_scheduled_ir(inputs, tensor_transforms=True)
    assert cache.get_cuda_kernel(inputs, intrinsic_code=True).endswith(source := cache.get_cuda_kernel(inputs))
    assert "void fusion_pointwise_mul(" in source


def test_values_know_their_ops(fd):
    x = fd.define_tensor([-1])
    y = ops.broadcast(x, [True, False])
    z = ops.add(y, x)
    assert x.definition() is None and x.uses() == [y.definition(), z.definition()]
    assert type(y.definition()) is fusion.BroadcastOp
    assert (z.definition().input(0), z.definition().input(1), z.definition().output(0)) == (y, x, z)
    with pytest.raises(RuntimeError, match="index 2 is out of range for an op with 2 inputs"):
        z.definition().input(2)


def test_equal_programs_share_a_cache_and_the_least_recent_goes():
    cache = fusion.LRUCache(max_fusions=2)
    first, second = (cache.cache_compile(define_scale(factor).fusion) for factor in (0.0, -0.0))
    assert first is not second and cache.cache_compile(define_scale(0.0).fusion) is first
    assert cache.cache_compile(define_scale(0.0, backend="aten").fusion) not in (first, second)
    assert cache.cache_compile(define_scale(0.0).fusion) is first
    assert cache.cache_compile(define_scale(-0.0).fusion) is not second
    assert (cache.num_fusions(), cache.stats()) == (2, "2 of at most 2 fusions; 2 hits in 6 lookups")


def test_a_scheduled_program_equals_only_itself():
    def define(binding):
        with FusionDefinition() as fd:
            fd.add_output(y := ops.neg(fd.define_tensor([64], contiguity=True)))
            y.axis(0).parallelize(binding)
        return fd.fusion

    on_threads = define(ParallelType.block_x)
    assert on_threads == on_threads != define(ParallelType.grid_x)
    assert "void fusion_manual_neg(" in on_threads.print_kernel()


def test_a_definition_runs_on_an_assigned_cache_alone():
    cached, x = fusion.LruFusionCache(max_fusions=4)(define_scale), torch.randn(6, 40)
    fd, again = cached(), cached()
    text = repr(fd)
    del fd._fusion
    close(*fd.execute([x]), x * 2)
    assert (fd.fec, repr(fd), cached.num_fusions()) == (again.fec, text, 1) and again.fec.is_compiled([x])


@pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
def test_the_profile_has_each_kernel_and_call(backend):
    with backend.define() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(ops.argsort(ops.mul(x, 2.0), 1))
    x = backend.move(torch.randn(6, 40))
    fusion.reset_profiler()
    with fusion.PythonProfiler() as profiler:
        for read in (fusion.get_fusion_profile, lambda: profiler.profile):
            with pytest.raises(RuntimeError, match="there is no profile"):
                read()
        close(*fd.execute([x]), x.argsort(1))
    fd.execute([x])
    profile = profiler.profile
    assert profile is fusion.get_fusion_profile() and (profile.input_bytes, profile.output_bytes) == (960, 1920)
    steps = [(x.name, x.scheduler, x.input_bytes, x.output_bytes) for x in profile.kernel_profiles]
    assert steps == [("fusion_pointwise_mul", "pointwise", 960, 960), ("argsort", "expr_eval", 960, 1920)]
    kernel = profile.kernel_profiles[0]
    assert 0 < kernel.time_ms < profile.kernel_time_ms and (kernel.registers > 0) == (backend.name != "cpu")
    assert kernel.percentage_peak_bandwidth == pytest.approx(0.192 / kernel.time_ms / profile.peak_bandwidth_gbs)
    assert [line.split()[0] for line in str(profile).splitlines()] == ["Kernel", kernel.name, "argsort", "All"]


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_torchs_profiler_sees_kernels_by_name(backend):
    fd, x = define_scale(backend=backend.name), backend.move(torch.randn(6, 40))
    with torch.profiler.profile() as profile:
        fd.execute([x])[0].cpu()
    assert "fusion_pointwise_mul" in {event.name for event in profile.events()}


def test_the_options_that_ask_for_generated_gemms(monkeypatch):
    with FusionDefinition(backend="emulator") as fd:
        x = fd.define_tensor([64, 64], contiguity=True, dtype=DataType.BFloat16)
        fd.add_output(ops.matmul(x, x))
    x = torch.randint(-2, 3, (64, 64)).bfloat16()
    for options, scheduler in (({}, "expr_eval"), ({"_enable_options": ["fuse_matmul"]}, "matmul")):
        monkeypatch.setattr("fusion.backends.cuda.backend._registers", lambda *_: 0)
        with fusion.PythonProfiler() as profiler:
            close(*fd.execute([x], **options), x.double() @ x.double())
        assert [each.scheduler for each in profiler.profile.kernel_profiles] == [scheduler]


@pytest.mark.filterwarnings("error::UserWarning")
def test_dynamo_does_not_trace_into_a_definition():
    torch.compiler.reset()
    fd, graphs = define_scale(), []

    def function(x):
        return fd.execute([x + 1])[0] - 1

    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
    for rows in (6, 6, 6, 7):
        x = torch.randn(rows, 40)
        close(compiled(x), (x + 1) * 2 - 1)
    called = {node.target.__name__ for graph in graphs for node in graph.graph.nodes if node.op == "call_function"}
    assert called == {"add", "sub"}


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_definition_can_be_recorded_inside_a_compiled_function():
    def function(x):
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.neg(fd.from_pytorch(x)))
        return fd.execute([x])[0] + 1

    torch.compiler.reset()
    x = torch.randn(5)
    close(torch.compile(function, backend="eager")(x), 1 - x)


@pytest.mark.parametrize(
    ("failures", "outcome"), [(1, contextlib.nullcontext()), (2, pytest.raises(unittest.SkipTest))]
)
def test_a_test_that_runs_out_of_memory_has_a_second_try(failures, outcome):
    test = mock.Mock(side_effect=[*[torch.OutOfMemoryError()] * failures, "passed"])
    with outcome:
        assert fusion.pytorch_utils.retry_on_oom_or_skip_test(test)() == "passed"


def test_the_devices_properties():
    properties = fusion.pytorch_utils.DEVICE_PROPERTIES
    assert properties["gpu_peak_bandwidth_gbps"] > 50 if torch.cuda.is_available() else properties is None


def test_the_manual_names_every_op_and_gives_the_status_of_every_other_name():
    manual = (Path(__file__).parents[3] / "docs" / "builder.md").read_text()
    table = manual.partition("## Differences from nvFuser")[2]
    assert [name for name in fusion.__all__ if f"`{name}`" not in table] == ["alias", "explain", "gemm", "ops", "stats"]
    assert [name for name in fusion.ops.__all__ if f"`{name}`" not in manual] == []
    assert len(fusion.ops.__all__) == 135
