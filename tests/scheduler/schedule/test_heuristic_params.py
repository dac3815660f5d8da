"""An automatic scheduler can be named, and its parameters changed. A change shapes the kernel or is refused."""

import pytest
import torch
from support import close

from fusion import (
    CompileParams,
    DataType,
    FusionDefinition,
    GemmTile,
    KernelExecutor,
    LaunchParams,
    ParallelType,
    ops,
    schedule,
)
from fusion import SchedulerType as S

on_kernel_backends = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)

PROGRAMS = {
    "negate": (ops.neg, torch.neg),
    "row sums": (lambda x: ops.sum(x, [1]), lambda x: x.sum(1)),
    "column sums": (lambda x: ops.sum(x, [0]), lambda x: x.sum(0)),
    "centre rows": (lambda x: ops.sub(x, ops.max(x, [1], True)), lambda x: x - x.amax(1, True)),
    "centre columns": (lambda x: ops.sub(x, ops.max(x, [0], True)), lambda x: x - x.amax(0, True)),
}


def define(program, backend=None, dtype=DataType.Float):
    with FusionDefinition(backend=backend) as fd:
        fd.add_output(program(fd.define_tensor([-1, -1], contiguity=True, dtype=dtype)))
    return fd


def edited(params, **edits):
    for name, value in edits.items():
        setattr(params.lparams if "dim" in name[1:4] else params, name, value)
    return params


@pytest.mark.parametrize(
    ("program", "kinds"),
    [
        (ops.neg, [S.pointwise]),
        (lambda x: ops.pad(x, [1, 1]), [S.resize, S.pointwise]),
        (lambda x: ops.stride_order(x, [0, 1]), [S.transpose, S.pointwise]),
        (PROGRAMS["row sums"][0], [S.reduction]),
        (PROGRAMS["column sums"][0], [S.reduction]),
        (PROGRAMS["centre rows"][0], [S.inner_persistent]),
        (PROGRAMS["centre columns"][0], [S.outer_persistent]),
        (lambda x: ops.matmul(x, x), [S.expr_eval, S.matmul]),
        (lambda x: ops.permute(x, [1, 0]), [S.no_op]),
        (lambda x: ops.neg(ops.segment_set(ops.neg(x))), []),
        (lambda x: ops.cumsum(x, 1), []),
    ],
)
def test_which_schedulers_take_a_program(program, kinds):
    fusion, inputs = define(program, dtype=DataType.BFloat16).fusion, [torch.empty(128, 128).bfloat16()]
    assert schedule.find_compatible_schedulers(fusion, inputs) == kinds


def test_a_scheduler_that_declines_says_why():
    fusion, inputs = define(PROGRAMS["row sums"][0]).fusion, [torch.empty(8, 8)]
    reason = "SchedulerType.pointwise cannot schedule the program, as it is work for the inner scheduler"
    assert schedule.can_schedule(fusion, S.pointwise, inputs) == (False, reason)
    with pytest.raises(RuntimeError, match=reason):
        schedule.compute_heuristics(fusion, S.pointwise, inputs)


@on_kernel_backends
@pytest.mark.parametrize(
    ("name", "kind", "edits", "block", "summary"),
    [
        ("negate", S.pointwise, {"vectorization_factor": 2, "unroll_factor_inner": 3, "bdimx": 48}, 48, "3 x 2"),
        ("row sums", S.reduction, {"persistent_kernel": False, "bdimx": 24, "bdimy": 2}, 24, "stream a row"),
        ("centre rows", S.inner_persistent, {"vectorize_inner_reduction": False, "bdimx": 64}, 64, "4 x 1"),
        ("column sums", S.reduction, {"unroll_factor_iter_dom": 2, "bdimx": 8, "bdimy": 3}, 8, "2 results each"),
    ],
)
def test_an_edit_shapes_the_kernel_and_holds_at_other_sizes(backend, name, kind, edits, block, summary):
    (program, reference), x = PROGRAMS[name], backend.move(torch.randn(37, 200))
    fd = define(program, backend.name)
    params = edited(schedule.compute_heuristics(fd.fusion, kind, [x]), **edits)
    assert schedule.schedule(fd.fusion, kind, params) is None
    (kernel,) = fd.explain([x], manual=True).kernels
    assert kernel.block[0] == block and summary in kernel.schedule
    for given in (x, backend.move(torch.randn(70, 333))):
        close(*fd.manual_execute([given]), reference(given.double()), scale=20)


def test_parameters_passed_to_a_run_are_read_at_each():
    fd, x = define(ops.neg), torch.randn(37, 200)
    params, same = (schedule.schedule(fd.fusion, S.pointwise, [x]) for _ in range(2))
    assert (params, params.hash(), params.scheduler_type) == (same, same.hash(), S.pointwise)
    close(*fd.manual_execute([x], params), -x)
    params.break_point = 1
    with pytest.raises(RuntimeError, match=r"break_point cannot be changed: .* takes vectorization_factor"):
        fd.manual_execute([x], params)
    with pytest.raises(AttributeError):
        params.vectorisation_factor = 2
    assert params != same


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"bdimx": 8, "batches_per_block_inner_reduction": 3}, "8 threads with 3 x 4 elements each cannot cache a row"),
        ({"unroll_factor_inner_reduction": 3}, "must be a power of two of at most 4, but is 3"),
        ({"bdimx": 0}, "bdimx must be from 1 to 1024, but is 0"),
        ({"bdimx": 512, "bdimy": 16}, "too large"),
        ({"gdimx": 1000}, "gdimx cannot be changed"),
        ({"cparams": CompileParams(maxrregcount=32)}, "maxrregcount cannot be set"),
    ],
)
def test_an_edit_that_cannot_be_met_is_refused(edits, message):
    fd, x = define(PROGRAMS["centre rows"][0]), torch.randn(37, 200)
    params = edited(schedule.compute_heuristics(fd.fusion, S.inner_persistent, [x]), **edits)
    with pytest.raises(RuntimeError, match=message):
        fd.manual_execute([x], params)


def test_a_schedule_by_hand_is_not_dropped_for_a_scheduler():
    with FusionDefinition() as fd:
        fd.add_output(y := ops.neg(fd.define_tensor([-1])))
        y.split(0, 4)
    params = schedule.compute_heuristics(fd.fusion, S.pointwise, [x := torch.ones(8)])
    with pytest.raises(RuntimeError, match="cannot have both"):
        fd.manual_execute([x], params)


def test_a_kernel_executor_checks_its_launch():
    with FusionDefinition() as fd:
        fd.add_output(y := ops.neg(fd.define_tensor([-1], contiguity=True)))
        y.split(0, 32).axis(1).parallelize(ParallelType.block_x)
    executor, x = KernelExecutor(), torch.randn(70)
    assert not executor.is_compiled()
    executor.compile(fd.fusion, [x], LaunchParams(bdimx=32), CompileParams())
    close(*executor.run([x]), -x)
    with pytest.raises(RuntimeError, match=r"the schedule needs .*bdimx=32"):
        executor.run([x], LaunchParams(-1, -1, -1, 64, -1, -1))


@on_kernel_backends
def test_an_edit_of_a_matmul_picks_among_the_tilings_that_fit(backend):
    fd = define(lambda x: ops.linear(x, x), backend.name, DataType.BFloat16)
    x = backend.move(torch.randn(72, 512).bfloat16())
    params = schedule.compute_heuristics(fd.fusion, S.matmul, [x])
    params.tile_sizes.cta_tile, params.splitk_factor = GemmTile(128, 48), 1
    params.circular_buffer_options.smem_circular_buffer_stage = 3
    schedule.schedule(fd.fusion, S.matmul, heuristic_params=params)
    (kernel,) = fd.explain([x], manual=True).kernels
    assert "128 x 48 tiles" in kernel.schedule and "3 stages" in kernel.schedule
    close(*fd.manual_execute([x]), x.double() @ x.double().T, scale=30)
    params.tile_sizes.cta_tile.n = 50
    with pytest.raises(RuntimeError, match=r"no tiling that fits has 50 for tile_sizes.cta_tile.n; .* have \[8, 16"):
        fd.manual_execute([x], params)


def on_an_a100(program, *inputs):
    with FusionDefinition("emulator", arch="sm_80") as fd:
        fd.add_output(program(*map(fd.from_pytorch, inputs)))
    return fd


def test_a_split_matmul_has_its_own_parameters_and_not_those_of_the_kernel_that_zeroes_its_counters():
    inputs = [torch.randn(rows, 8192).bfloat16() for rows in (32, 64)]
    params = schedule.compute_heuristics(on_an_a100(ops.linear, *inputs).fusion, S.matmul, inputs)
    assert params.splitk_factor > 1 and params.lparams.gdimx % params.splitk_factor == 0


@pytest.mark.long
def test_an_epilogue_shrinks_with_the_stages_whose_room_it_takes():
    inputs = [*torch.randint(-1, 2, (2, 256, 512)).bfloat16(), *torch.randn(3, 256, 256)]
    fd = on_an_a100(lambda x, w, c, d, e: ops.add(ops.mul(ops.linear(x, w), c), ops.mul(d, e)), *inputs)
    params = schedule.compute_heuristics(fd.fusion, S.matmul, inputs)
    params.tile_sizes.cta_tile, params.splitk_factor = GemmTile(128, 64), 1
    params.circular_buffer_options.smem_circular_buffer_stage = 3
    x, w, c, d, e = (each.double() for each in inputs)
    close(*fd.manual_execute(inputs, params), (x @ w.T).bfloat16() * c + d * e, scale=30)
