"""A schedule changes loops and storage, never the result. One that cannot run is refused with a reason."""

import re

import pytest
import torch
from support import close

from examples.manual_schedule import define_row_sum
from examples.rms_norm import define_rms_norm
from fusion import DataType, FusionDefinition, MemoryType
from fusion import ParallelType as P
from fusion.runtime import kernels
from fusion.scheduler.schedule.nest import ScheduleError

on_kernel_backends = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


def matrix(fd, dtype=DataType.Float):
    return fd.define_tensor([-1, -1], contiguity=True, dtype=dtype)


def output(fd, value):
    fd.add_output(value)
    return value


def run(backend, fd, *inputs):
    fd.explain(inputs, backend="cuda", manual=True)  # NVRTC must accept what the emulator runs.
    return [result.cpu() for result in fd.manual_execute(backend.move_all(inputs))]


def kernel_of(fd, *inputs):
    (kernel,) = fd.explain(inputs, backend="cuda", manual=True).kernels
    return kernel


def spread(fd, reference, **bindings):
    """Binds axes of the reference, and schedules all else like it."""
    fd.sched.transform_like(reference)
    for name, axis in bindings.items():
        reference.axis(axis).parallelize(P[name])
    fd.sched.parallelize_like(reference)


@on_kernel_backends
class TestResults:
    def test_the_row_sum_on_ragged_sizes(self, backend):
        fd = define_row_sum(backend.name)
        for shape in [(3, 1024), (5, 1027), (2, 3), (1, 515), (4, 1), (7, 2050)]:
            x = torch.randn(shape)
            close(*run(backend, fd, x), x.double().sum(1), scale=shape[1] ** 0.5)

    def test_no_schedule_is_one_serial_thread(self, backend):
        with backend.define() as fd:
            fd.add_output(fd.ops.neg(fd.ops.max(fd.ops.abs(matrix(fd)), [0])))
        x = torch.randn(5, 7)
        close(*run(backend, fd, x), -x.abs().amax(0))
        assert (kernel_of(fd, x).grid, kernel_of(fd, x).block) == ((1, 1, 1), (1, 1, 1))

    @pytest.mark.parametrize("unrolled", ["unroll", "unswitch"])
    def test_a_merged_unrolled_and_vectorised_pointwise_kernel(self, backend, unrolled):
        with backend.define() as fd:
            x = matrix(fd)
            y = output(fd, fd.ops.mul(x, x))
            loaded, computed = x.cache_after(), y.cache_before()
            y.merge(0, 1).split(0, 4).split(0, 32).split(0, 2)
            spread(fd, y, grid_x=0, block_x=2, **{unrolled: 1})
            for moved in (loaded, y):
                moved.axis(3).parallelize(P.vectorize)
            fd.sched.inline_at(y, 3, selected_tensors=[loaded, computed])
        x = torch.randn(13, 47)
        close(*run(backend, fd, x), x.double() ** 2)
        kernel = kernel_of(fd, x)
        assert (kernel.grid, kernel.block) == ((3, 1, 1), (32, 1, 1))
        # Only unswitching gives a copy whose loads need not mind the tensor's end.
        loading = "load_vector<4>" if unrolled == "unswitch" else "load_clipped<4>"
        assert loading in kernel.source and "store_vector<4>" in kernel.source

    @pytest.mark.parametrize("bounded", [False, True])
    def test_a_tensor_that_is_first_named_after_propagation_has_been_reached(self, backend, bounded):
        with backend.define() as fd:
            x = matrix(fd)
            doubled = fd.ops.mul(x, 2.0)
            y = output(fd, fd.ops.neg(doubled)).merge(0, 1).split(0, 4).split(0, 32)
            if bounded:
                bound(bound(y, 0, P.grid_x), 1, P.block_x)
                fd.sched.bounded_transform_backward(**{"from": y}, pos=-1, to=[x], propagate_parallel_type=True)
            else:
                spread(fd, y, grid_x=0, block_x=1)
            fd.sched.inline_at(y, 2)
            doubled.axis(2).parallelize(P.unroll)
            assert len(x.get_loop_domain()) == (2 if bounded else 3)
        x = torch.randn(13, 47)
        close(*run(backend, fd, x), -2 * x)
        assert "Registers<float, 4>" in kernel_of(fd, x).source

    def test_a_variance_follows_the_schedule_of_its_operand(self, backend):
        with backend.define() as fd:
            x = matrix(fd)
            fd.add_output(fd.ops.var(x, [1]))
            spread(fd, x.split(1, 32), grid_x=0, block_x=2)
        x = torch.randn(3, 150)
        close(*run(backend, fd, x), x.double().var(1))
        assert (kernel_of(fd, x).grid, kernel_of(fd, x).block) == ((3, 1, 1), (32, 1, 1))

    def test_an_outer_split_and_a_reorder(self, backend):
        with backend.define() as fd:
            total = output(fd, fd.ops.sum(matrix(fd), [0]))
            total.outer_split(1, 3).outer_split(0, 5).reorder({2: 0, -1: 1})
            assert [axis.is_reduction() for axis in total.get_loop_domain()] == [False, False, True, True]
            total.rfactor([3])
            spread(fd, total, grid_y=0, block_y=2)
        x = torch.randn(23, 10)
        close(*run(backend, fd, x), x.double().sum(0), scale=5)
        assert (kernel_of(fd, x).grid, kernel_of(fd, x).block) == ((1, 3, 1), (1, 5, 1))

    def test_a_block_follows_a_symbolic_extent(self, backend):
        with backend.define() as fd:
            spread(fd, output(fd, fd.ops.sum(matrix(fd), [1])), grid_x=0, block_x=1)
        for width in (64, 37, 5):
            x = torch.randn(3, width)
            close(*run(backend, fd, x), x.double().sum(1), scale=8)
            assert kernel_of(fd, x).block == (width, 1, 1)

    def test_a_block_wider_than_an_axis(self, backend):
        with backend.define() as fd:
            narrow, wide = output(fd, fd.ops.sum(matrix(fd), [1])), output(fd, fd.ops.neg(matrix(fd)))
            for each in (narrow, wide):
                each.axis(0).parallelize(P.grid_x)
                each.axis(1).parallelize(P.block_x)
        x, y = torch.randn(6, 5), torch.randn(4, 64)
        total, negated = run(backend, fd, x, y)
        close(total, x.double().sum(1), scale=2)
        close(negated, -y)

    def test_a_transpose_through_a_shared_tile(self, backend):
        with backend.define() as fd:
            x = matrix(fd)
            y = output(fd, fd.ops.neg(fd.ops.permute(x, [1, 0])))
            tile = x.cache_after()
            tile.set_memory_type(MemoryType.shared)
            for each, blocks in ((tile, (P.grid_x, P.grid_y)), (y, (P.grid_y, P.grid_x))):
                each.split(1, 8).split(0, 8).reorder({2: 1})
                for axis, binding in enumerate((*blocks, P.block_y, P.block_x)):
                    each.axis(axis).parallelize(binding)
        x = torch.randn(19, 27)
        close(*run(backend, fd, x), -x.T)
        source = kernel_of(fd, x).source
        assert source.count("barrier()") == 1 and "shared<float>(0, 64)" in source

    def test_inline_most_keeps_one_element_at_a_time(self, backend):
        with backend.define() as fd:
            x = matrix(fd)
            fd.add_output(fd.ops.sum(fd.ops.abs(x), [1]))
            x.cache_after().cache_after()
            fd.sched.inline_most()
        x = torch.randn(4, 50)
        close(*run(backend, fd, x), x.double().abs().sum(1))
        assert "Registers<" not in kernel_of(fd, x).source

    @pytest.mark.parametrize("threads", [1, 32, 64])
    def test_a_normalisation_holds_its_row_until_the_sum_is_whole(self, backend, threads):
        with backend.define() as fd:
            x = matrix(fd)
            total = fd.ops.sum(x, [1], keepdim=True)
            y = output(fd, fd.ops.div(x, total))
            x.cache_after()
            y.split(1, threads)
            spread(fd, y, grid_x=0, block_x=2)
            fd.sched.inline_most()
        x = torch.rand(3, 150)
        close(*run(backend, fd, x), x.double() / x.double().sum(1, keepdim=True))
        assert kernel_of(fd, x).source.count("in0[") == 1

    @pytest.mark.parametrize("keepdim", [False, True])
    def test_a_half_sum_accumulates_in_float(self, backend, keepdim):
        with backend.define() as fd:
            total = output(fd, fd.ops.sum(matrix(fd, DataType.Half), [1], keepdim=keepdim))
            partial = total.split(1, 32).rfactor([1])
            spread(fd, partial, grid_x=0, block_x=2)
        x = torch.rand(3, 5000).half()
        close(*run(backend, fd, x), x.double().sum(1, keepdim=keepdim))

    def test_an_output_in_place_is_written_after_its_input_is_read(self, backend):
        with backend.define() as fd:
            x = matrix(fd)
            y = fd.ops.add(x, fd.ops.permute(x, [1, 0]))
            fd.add_output(y, alias_input=x)
            spread(fd, y, grid_x=0, block_x=1)
        before = torch.randn(9, 9)
        x = backend.move(before.clone())
        assert fd.manual_execute([x]) == []
        close(x, before + before.T)

    def test_a_cached_value_whose_dim_of_one_is_merged_is_read_at_the_right_place(self, backend):
        with backend.define() as fd:
            x = matrix(fd)
            negated = fd.ops.neg(fd.ops.sum(x, [0], keepdim=True))
            fd.add_output(fd.ops.add(x, negated))
            negated.merge(0, 1).split(0, 4)
        x = torch.randn(5, 9)
        close(*run(backend, fd, x), x.double() - x.double().sum(0), scale=3)

    def test_empty_tensors(self, backend):
        fd = define_row_sum(backend.name)
        for shape in [(0, 8), (3, 0), (0, 0)]:
            close(*run(backend, fd, torch.empty(shape)), torch.zeros(shape[0]))


def test_manual_and_automatic_schedules_take_one_lowering(monkeypatch):
    seen = []
    monkeypatch.setattr(
        kernels, "lower", lambda schedule, passes, lower=kernels.lower: seen.append(schedule) or lower(schedule, passes)
    )
    # No other test has this width, so neither kernel has been lowered before.
    x = torch.randn(2, 1208)
    manual = kernel_of(define_row_sum("cuda"), x)
    (automatic,) = define_rms_norm("cuda").explain([x.bfloat16(), x[0].bfloat16()]).kernels
    assert (manual.scheduler, automatic.scheduler) == ("manual", "inner")
    assert [schedule.summary for schedule in seen] == [manual.schedule, automatic.schedule]


def bound(tensor, axis, binding):
    tensor.axis(axis).parallelize(binding)
    return tensor


def inlined(fd, tensor):
    fd.sched.inline_most([tensor])
    return tensor


def define_sum_of_negated(schedule, backend="emulator"):
    with FusionDefinition(backend=backend) as fd:
        x = matrix(fd)
        negated = fd.ops.neg(x)
        schedule(fd, x, negated, output(fd, fd.ops.sum(negated, [1])))
    return fd


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (lambda fd, x, a, total: a.split(0, 0), "must be positive"),
        (lambda fd, x, a, total: a.outer_split(0, -2), "must be positive"),
        (lambda fd, x, a, total: a.split(2, 4), "range"),
        (lambda fd, x, a, total: bound(a, 0, P.grid_x).split(0, 2), "bound to grid_x"),
        (lambda fd, x, a, total: inlined(fd, a).split(0, 2), "is inlined"),
        (lambda fd, x, a, total: a.merge(1, -1), "with itself"),
        (lambda fd, x, a, total: total.merge(0, 1), "only one of them is reduced"),
        (lambda fd, x, a, total: a.reorder({0: 1, 1: 1}), "one position"),
        (lambda fd, x, a, total: a.rfactor([1]), "reduced ones"),
        (lambda fd, x, a, total: total.split(1, 4).rfactor([0]), "reduced ones"),
        (lambda fd, x, a, total: total.rfactor([1]), "not all"),
        (lambda fd, x, a, total: x.cache_before(), "an input"),
        (lambda fd, x, a, total: total.cache_after(), "no user"),
        (lambda fd, x, a, total: inlined(fd, a).cache_after(), "inlined"),
        (lambda fd, x, a, total: inlined(fd, a).cache_before(), "inlined"),
        (lambda fd, x, a, total: x.set_memory_type(MemoryType.local), "an input or an output"),
        (lambda fd, x, a, total: total.set_memory_type(MemoryType.shared), "an input or an output"),
        (lambda fd, x, a, total: fd.ops.abs(x).split(0, 2), "no output needs"),
        (lambda fd, x, a, total: fd.sched.transform_like(a.merge(0, 1)), "mix its axes"),
    ],
)
def test_a_bad_step_is_refused_at_once(schedule, reason):
    with pytest.raises(RuntimeError, match=reason):
        define_sum_of_negated(schedule)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda fd, x, a, total: a.split(0, 2.0),
        lambda fd, x, a, total: a.axis(0).parallelize("block_x"),
        lambda fd, x, a, total: a.set_memory_type("shared"),
        lambda fd, x, a, total: fd.sched.inline_most([3]),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_type_error(schedule):
    with pytest.raises(TypeError):
        define_sum_of_negated(schedule)


def test_printing_the_kernel_leaves_the_schedule_as_it_was():
    def define(prints):
        with FusionDefinition() as fd:
            total = fd.ops.sum(matrix(fd), [1])
            y = output(fd, fd.ops.neg(total))
            if prints:
                assert "void fusion_manual" in fd.fusion.print_kernel()
            bound(output(fd, total).split(0, 4), 0, P.grid_x)
        return fd, y

    x, ((plain, _), (printed, y)) = torch.ones(8, 3), map(define, (False, True))
    assert kernel_of(printed, x).grid == kernel_of(plain, x).grid == (2, 1, 1) and len(y.get_loop_domain()) == 1


def test_a_refused_propagation_changes_no_tensor():
    def schedule(fd, x, a, total):
        before = x.get_loop_domain()
        with pytest.raises(ScheduleError, match="mix its axes"):
            fd.sched.transform_like(a.merge(0, 1))
        assert x.get_loop_domain() == before

    define_sum_of_negated(schedule)


def three_shared_copies(fd, x, a, total):
    for each in (x.cache_after(), a, a.cache_after()):
        each.set_memory_type(MemoryType.shared)


@pytest.mark.parametrize(
    ("schedule", "shape", "reason"),
    [
        (lambda fd, x, a, total: bound(total, 1, P.block_x), (2, 1025), "too large"),
        (lambda fd, x, a, total: bound(total, 0, P.grid_y), (65536, 2), "at most 65535 blocks"),
        (lambda fd, x, a, total: bound(total, 1, P.cluster), (2, 40), "a cluster has 40 blocks"),
        (lambda fd, x, a, total: bound(a, 1, P.block_x), (4, 4), "needed at another block_x"),
        (lambda fd, x, a, total: x.cache_after(), (512, 512), "do not fit"),
        (three_shared_copies, (150, 150), "bytes of shared memory"),
        (lambda fd, x, a, total: fd.add_output(a.split(0, 2)), (4, 4), "add all the outputs first"),
    ],
)
def test_a_schedule_that_cannot_run_is_refused_before_it_is_compiled(schedule, shape, reason):
    fd = define_sum_of_negated(schedule)
    with pytest.raises(ScheduleError, match=reason):
        fd.manual_execute([torch.zeros(shape)])


def test_a_matmul_cannot_be_scheduled():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.matmul(matrix(fd), matrix(fd)))
    with pytest.raises(ScheduleError, match="matmul"):
        fd.manual_execute([torch.ones(2, 2)] * 2)


def test_a_back_end_without_kernels_is_refused():
    with pytest.raises(ScheduleError, match="not aten"):
        define_row_sum("aten").manual_execute([torch.ones(2, 2)])


@pytest.mark.parametrize(("first", "second"), [("execute", "manual_execute"), ("manual_execute", "execute")])
def test_execute_and_manual_execute_do_not_mix(first, second):
    fd, x = define_row_sum("emulator"), torch.ones(3, 1024)
    getattr(fd, first)([x])
    with pytest.raises(AssertionError, match=f"run by {first}"):
        getattr(fd, second)([x])
    close(*getattr(fd, first)([x]), torch.full((3,), 1024.0))


def test_short_serial_loops_do_not_unroll_into_thousands_of_copies():
    with FusionDefinition() as fd:
        x = fd.define_tensor([32, 32, 4], contiguity=True)
        output(fd, fd.ops.neg(x))
        x.cache_after()
    loops = re.findall(r"#pragma unroll\n\s*for \(.* < (\d+);", kernel_of(fd, torch.empty(32, 32, 4)).source)
    assert loops == ["32", "4"] * 2
