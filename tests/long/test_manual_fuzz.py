"""Random manual schedules with TMA, swizzles, layouts and grid reductions are either refused or right."""

import random

import pytest
import torch

from fusion import DataType, LoadStoreOpType, MemoryType
from fusion import ParallelType as P
from fusion.scheduler.schedule.nest import ScheduleError

pytestmark = pytest.mark.long

SCHEDULES = 12


def scramble(rng, tensor, first):
    """Transforms the loops from `first` on at random. A transform that is refused is left out."""
    for _ in range(rng.choice([0, 0, 1, 2, 3])):
        a, b = (rng.randrange(first, len(tensor.get_loop_domain())) for _ in range(2))
        steps = {
            tensor.split: (a, rng.choice([2, 3, 4, 8]), rng.random() < 0.8),
            tensor.merge: (a, b),
            tensor.swizzle: (a, b),
            tensor.reorder: ({a: b},),
        }
        step, arguments = rng.choice(list(steps.items()))
        try:
            step(*arguments)
        except ScheduleError:
            continue


def bind_some(rng, axes, bindings):
    for axis, binding in zip(rng.sample(axes, len(axes)), bindings):
        if rng.random() < 0.7:
            axis.parallelize(binding)


def copy_by_tma(rng, tensor):
    scramble(rng, tensor, 3)
    axes = tensor.get_loop_domain()[3:]
    outside = rng.randrange(len(axes)) if rng.random() < 0.4 else 0
    bind_some(rng, axes[:outside], [rng.choice([P.block_x, P.block_y, P.unroll])])
    for axis in axes[outside:]:
        axis.parallelize(P.tma)


def compute_in_threads(rng, tensor):
    scramble(rng, tensor, 3)
    bind_some(rng, tensor.get_loop_domain()[3:], [P.block_x, P.block_y])


def schedule(rng, fd, reduced):
    """Tiles `-x`, or its sum along the dim `reduced`, as [row blocks, column blocks, tiles, rows, columns]."""
    x = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.Int)
    y = fd.ops.neg(x) if reduced is None else fd.ops.sum(fd.ops.neg(x), [reduced])
    fd.add_output(y)
    by_tma = rng.random() < 0.7
    loaded = x.cache_after(LoadStoreOpType.tma if by_tma else LoadStoreOpType.set)
    staged = y.cache_before(LoadStoreOpType.tma) if reduced is None and rng.random() < 0.6 else None
    y.split(1, rng.choice([4, 6, 16, 32])).split(0, rng.choice([1, 4, 8, 12])).split(0, 2).reorder({3: 1})
    fd.sched.transform_like(y)
    bind_some(rng, y.get_loop_domain()[:3], [P.grid_x, P.grid_y])
    fd.sched.parallelize_like(y)
    for tile in filter(None, (loaded, staged)):
        tile.set_memory_type(MemoryType.shared)
        if rng.random() < 0.7:
            tile.set_allocation_domain(rng.choice([tile.get_loop_domain, tile.get_logical_domain])(), True)
    (copy_by_tma if by_tma else compute_in_threads)(rng, loaded)
    compute_in_threads(rng, staged or y)
    if staged:
        copy_by_tma(rng, y)
    fd.sched.inline_at(y, rng.randrange(4))


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.hopper_only("TMA in schedules by hand")
def test_a_random_schedule_is_refused_or_right(backend, seed):
    ran = 0
    for number in range(seed * SCHEDULES, (seed + 1) * SCHEDULES):
        rng = random.Random(number)
        reduced, x = (
            rng.choice([None, None, 0, 1]),
            torch.randint(-999, 999, (rng.randint(1, 50), 2 * rng.randint(1, 25))),
        )
        with backend.define() as fd:
            schedule(rng, fd, reduced)
        try:
            (result,) = fd.manual_execute([backend.move(x)])
        except ScheduleError:
            continue
        assert torch.equal(result.cpu(), -x if reduced is None else -x.sum(reduced)), f"schedule {number}"
        ran += 1
    assert ran
