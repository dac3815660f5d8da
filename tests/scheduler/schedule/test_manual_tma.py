"""Manual schedules that copy by TMA, swizzle, and lay out shared memory."""

import re

import pytest
import torch
from support import close

from examples.tma_schedule import define_column_sum
from fusion import DataType, FusionDefinition, LoadStoreOpType, MemoryType
from fusion import ParallelType as P
from fusion.frontend.builder.pytorch_utils import torch_dtype_to_nvfuser_dtype
from fusion.scheduler.schedule.nest import ScheduleError

TMA = LoadStoreOpType.tma
on_kernel_backends = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


def run(backend, fd, *inputs):
    fd.explain(inputs, backend="cuda", manual=True)  # NVRTC must accept what the emulator runs.
    return [result.cpu() for result in fd.manual_execute(backend.move_all(inputs))]


def source_of(fd, *inputs):
    return fd.explain(inputs, backend="cuda", manual=True).kernels[0].source


def shared(tensor):
    tensor.set_memory_type(MemoryType.shared)
    return tensor


def bind(tensor, *bindings):
    for axis, binding in zip(tensor.get_loop_domain(), bindings, strict=True):
        axis.parallelize(binding)


def tiled(tensor, rows, columns):
    """[tiles, rows, columns], of the last two dims."""
    return tensor.split(-1, columns).split(-3, rows).reorder({-2: -3}).merge(-4, -3)


@on_kernel_backends
@pytest.mark.hopper_only("TMA in schedules by hand")
class TestResults:
    def test_tma_loads_a_swizzle_and_a_grid_reduction(self, backend):
        fd, x = define_column_sum(backend.name), torch.randn(700, 72)
        (total,) = run(backend, fd, x)
        close(total, x.double().sum(0), scale=700**0.5)
        assert torch.equal(*run(backend, fd, x), total)
        first, second = fd.explain([x], backend="cuda", manual=True).kernels
        assert (first.grid, second.grid) == ((3, 3, 1), (1, 3, 1))
        assert "tma_load(" in first.source and " ^ " in first.source and "in0[" not in first.source

    @pytest.mark.long
    @pytest.mark.parametrize("shape", [(1, 32), (65, 4), (300, 1000), (0, 32), (5, 0)])
    def test_the_column_sum_at_other_sizes(self, backend, shape):
        x = torch.randn(shape)
        close(*run(backend, define_column_sum(backend.name), x), x.double().sum(0), scale=shape[0] ** 0.5)

    @pytest.mark.long
    def test_rows_with_gaps_between_them(self, backend):
        with backend.define() as fd:
            x = fd.define_tensor([-1, -1], contiguity=[False, True])
            fd.add_output(y := fd.ops.neg(x))
            bind(tiled(shared(x.cache_after(TMA)), 8, 24), P.grid_x, P.tma, P.tma)
            bind(tiled(y, 8, 24), P.grid_x, P.block_y, P.block_x)
        x = torch.randn(21, 64)[:, 4:41]
        close(*run(backend, fd, x), -x)

    def test_a_transpose_through_a_swizzled_load_and_a_store(self, backend):
        with backend.define() as fd:
            x = fd.define_tensor([-1, -1], contiguity=True)
            fd.add_output(y := fd.ops.stride_order(fd.ops.permute(x, [1, 0]), [1, 0]))
            loaded, staged = shared(x.cache_after(TMA)), shared(y.cache_before(TMA))
            held = staged.cache_before()
            tiled(y, 32, 32).axis(0).parallelize(P.grid_x)
            fd.sched.bounded_transform_backward(y, -1, [x], propagate_parallel_type=True)
            bind(y, P.grid_x, P.tma, P.tma)
            staged.set_allocation_domain(staged.get_loop_domain(), True)
            for each, lanes in ((staged, P.unroll), (held, P.vectorize)):
                bind(each.split(1, 4).merge(1, 3), P.grid_x, P.block_x, lanes)
            bind(loaded.reorder({2: 1}).split(2, 4).split(1, 8).swizzle(2, 3), P.grid_x, *[P.tma] * 4)
        x = torch.randn(44, 100)
        assert torch.equal(*run(backend, fd, x), x.T)
        assert all(name in source_of(fd, x) for name in ("tma_load(", "load_vector<4>(", "tma_store("))

    @pytest.mark.long
    @pytest.mark.parametrize("inlined", [False, True])
    @pytest.mark.parametrize("issuer", [P.serial, P.unroll, P.block_x])
    def test_two_flat_loads_and_a_store_of_several_boxes_each(self, backend, issuer, inlined):
        with backend.define() as fd:
            a, b = (fd.define_tensor([-1, -1, -1], contiguity=True) for _ in range(2))
            fd.add_output(y := fd.ops.add(a, b))
            copies, staged = [shared(a.cache_after(TMA)), shared(b.cache_after(TMA)), y], shared(y.cache_before(TMA))
            fd.sched.transform_like(y.merge(0, 1).merge(0, 1).split(0, 64).split(0, 3).split(0, 2))
            for each in copies:
                bind(each, P.grid_x, P.serial, issuer, P.tma)
            bind(staged, P.grid_x, P.serial, P.serial if issuer is P.block_x else issuer, P.block_x)
            if inlined:
                fd.sched.inline_most()
        a, b = torch.randn(2, 5, 7, 36)
        close(*run(backend, fd, a, b), a.double() + b)
        assert re.search(r"tma_load\(tensor1.*mbarrier_wait\(tensor0", source_of(fd, a, b), re.DOTALL)

    @pytest.mark.long
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.uint8])
    @pytest.mark.parametrize(("pieces", "swizzles"), [(2, True), (4, True), (8, True), (3, False), (8, False)])
    def test_each_swizzle_and_none_on_loads_and_stores(self, backend, dtype, pieces, swizzles):
        vector = 16 // dtype.itemsize
        with backend.define() as fd:
            x = fd.define_tensor([-1, -1, -1], contiguity=True, dtype=torch_dtype_to_nvfuser_dtype(dtype))
            fd.add_output(y := fd.ops.set(x))
            loaded, staged = shared(x.cache_after(TMA)), shared(y.cache_before(TMA))
            fd.sched.transform_like(tiled(y, 16, pieces * vector))
            bind(y, P.grid_y, P.grid_x, P.tma, P.tma)
            for each in (loaded, staged):
                each.split(3, vector).split(2, 8).split(3, 8 // pieces if swizzles else 1)
                if swizzles:
                    each.swizzle(3, 5)
            bind(loaded, P.grid_y, P.grid_x, *[P.tma] * 5)
            bind(staged, P.grid_y, P.grid_x, P.serial, P.block_y, P.serial, P.block_x, P.vectorize)
        x = (torch.rand(2, 21, 144) * 200).to(dtype)
        assert torch.equal(*run(backend, fd, x), x)

    @pytest.mark.long
    def test_a_box_of_more_than_256_contiguous_elements_takes_two_dims(self, backend):
        with backend.define() as fd:
            x = fd.define_tensor([2560], contiguity=True)
            fd.add_output(y := fd.ops.neg(x))
            bind(shared(x.cache_after(TMA)).split(0, 256).split(0, 4), P.grid_x, P.tma, P.tma)
            bind(y.split(0, 256).split(0, 4), P.grid_x, P.serial, P.block_x)
        x = torch.randn(2560)
        close(*run(backend, fd, x), -x)

    @pytest.mark.long
    def test_a_reduction_across_the_grid_is_stored_by_tma(self, backend):
        with backend.define() as fd:
            x = fd.define_tensor([-1, -1], contiguity=True)
            fd.add_output(y := fd.ops.max(x, [0]))
            staged = shared(y.cache_before(TMA))
            bind(y.split(0, 32), P.grid_x, P.tma)
            bind(staged.split(1, 32).split(0, 8), P.grid_y, P.serial, P.grid_x, P.block_x)
        x = -torch.rand(30, 76)
        close(*run(backend, fd, x), x.amax(0))


@pytest.mark.long
@on_kernel_backends
@pytest.mark.parametrize("allocation", ["loops", "swizzled", "logical"])
def test_threads_transpose_through_shared_memory_in_any_layout(backend, allocation):
    with backend.define() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(y := fd.ops.neg(x))
        tile = tiled(shared(x.cache_after()), 16, 16)
        if allocation == "swizzled":
            tile.swizzle(1, 2)
        if allocation != "loops":
            axes = tile.get_loop_domain() if allocation == "swizzled" else tile.get_logical_domain()[::-1]
            tile.set_allocation_domain(axes, True)
        bind(tile, P.grid_x, P.block_y, P.block_x)
        bind(tiled(y, 16, 16), P.grid_x, P.block_x, P.block_y)
    x = torch.randn(21, 37)
    close(*run(backend, fd, x), -x)
    written = re.search(r"tensor0\[(.*)\] =", source_of(fd, x))[1]
    assert set(written.split(" + ")) == ({"tx * 16", "ty"} if allocation == "logical" else {"ty * 16", "tx"})


@pytest.mark.long
@on_kernel_backends
def test_a_swizzle_of_the_grid_and_of_reduced_axes_changes_no_result(backend):
    with backend.define() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.Int)
        fd.add_output(y := fd.ops.sum(x, [1]))
        bind(y.split(1, 8).swizzle(1, 2).split(0, 4).swizzle(0, 1), P.grid_x, P.grid_y, P.serial, P.block_x)
    x = torch.randint(-99, 99, (22, 77))
    close(*run(backend, fd, x), x.sum(1))


def define_load(schedule, shape=(-1, -1), **declared):
    """`-x`, of which a block computes each tile of 16 x 32. `schedule` is given the tile that TMA loads."""
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape, **declared or {"contiguity": True})
        fd.add_output(y := fd.ops.neg(x))
        bind(tiled(y, 16, 32), P.grid_x, P.block_y, P.block_x)
        schedule(tiled(shared(x.cache_after(TMA)), 16, 32), y)
    return fd


def whole(tile, y=None):
    bind(tile, P.grid_x, *[P.tma] * (len(tile.get_loop_domain()) - 1))


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (lambda tile, y: None, "none of its axes is bound"),
        (lambda tile, y: (whole(tile), whole(y)), "TMA does not copy its tensor"),
        (lambda tile, y: (whole(tile), tile.set_memory_type(MemoryType.local)), "not from global to local"),
        (lambda tile, y: tile.cache_after(TMA), "loads only inputs"),
        (lambda tile, y: tile.cache_before(TMA), "stores only outputs"),
        (lambda tile, y: whole(tile.reorder({2: 1})), "not contiguous in global memory"),
        (lambda tile, y: whole(tile.swizzle(1, 2)), "The only swizzle"),
        (lambda tile, y: bind(tile.split(1, 2), P.grid_x, P.tma, P.serial, P.tma), "skip elements"),
        (lambda tile, y: bind(tile.split(2, 16), P.grid_x, P.tma, P.serial, P.tma), "row by row with no gaps"),
        (lambda tile, y: bind(tile.split(2, 2), P.grid_x, P.serial, P.serial, P.tma), "multiple of 16 bytes"),
        (lambda tile, y: bind(tile.split(2, 8), P.grid_x, P.serial, P.serial, P.tma), "multiple of 128 bytes"),
        (lambda tile, y: bind(tile.split(1, 3), P.grid_x, P.serial, P.tma, P.tma), "reach into the next tile"),
        (lambda tile, y: whole(tile.split(1, 300)), "at most 256"),
    ],
)
def test_a_copy_that_tma_cannot_do_is_refused(schedule, reason):
    with pytest.raises(ScheduleError, match=reason):
        define_load(schedule).manual_execute([torch.zeros(40, 64)])


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (torch.zeros(40, 66), "strides are not positive multiples of 16 bytes"),
        (torch.zeros(40, 68)[:, 1:65], "address is not a multiple of 16 bytes"),
        (torch.zeros(40, 128)[:, ::2], "not contiguous in global memory"),
    ],
)
def test_a_layout_that_tma_cannot_address_is_refused(x, reason):
    with pytest.raises(ScheduleError, match=f"TMA cannot copy in0: .*{reason}"):
        define_load(whole, contiguity=False).manual_execute([x])


@pytest.mark.parametrize("arch", ["sm_80"], indirect=True)
def test_tma_is_refused_on_other_gpus(arch):
    with pytest.raises(ScheduleError, match="needs a Hopper GPU, which NVIDIA A100 is not"):
        source_of(define_load(whole), torch.zeros(40, 64))
