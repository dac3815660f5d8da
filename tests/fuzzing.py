"""Differential fuzzing. Hypothesis makes each choice of a program and its schedule, and shrinks a failure."""

import contextlib
import copy
import math
import random
from unittest import mock

import hypothesis
import torch
from hypothesis import HealthCheck, strategies
from hypothesis.internal.conjecture import providers
from random_programs import RandomProgram, Value, replaced

import fusion
from fusion import DataType, MemoryType, ParallelType
from fusion.scheduler.schedule.nest import ScheduleError

ATTEMPTS = 10
CALLS = (
    [(2, False)],
    [(2, True)],
    [(1, False)],
    [(2, True), (0, False)],
    [(2, False), (2, False), (2, False), (2, True)],  # The third row length is the first that is a kernel argument.
)
"""Series of calls: the shortest size of each, and whether its inputs are dense."""


class Program(RandomProgram):
    """With scans, sorting, random numbers, masks and small integers too."""

    def choices(self, steps):
        exact = (self.sort, self.small_integers, self.noise, self.any_or_all) * self.exact
        return [*steps, self.scan, self.scan, self.triu, self.select, self.take_along, *exact]

    def scan(self, x):
        name = self.random.choice(("cumsum", "cumsum", "cummax", "cummin"))
        wide = self.ops.cast(x.handle, x.handle.dtype().compute_type)
        return Value(getattr(self.ops, name)(wide, self.axis(x)), x.shape, math.inf if name == "cumsum" else x.bound)

    def sort(self, x):
        order = self.ops.argsort(x.handle, self.axis(x), self.random.random() < 0.5, stable=True)
        return Value(order, x.shape, math.inf)

    def triu(self, x):
        result = self.ops.triu(x.handle, self.random.randint(-2, 2)) if len(x.shape) > 1 else self.ops.set(x.handle)
        return Value(result, x.shape, x.bound)

    def select(self, x):
        axis, position = self.axis(x), self.fd.define_scalar(self.random.choice((0, -1)))
        return Value(self.ops.select(x.handle, position, axis), replaced(x.shape, axis), x.bound)

    def take_along(self, x):
        """Reverses a dim."""
        axis = self.axis(x)
        backwards = self.ops.iota(x.handle.size(axis), -1, -1)
        index = self.ops.broadcast(backwards, [each != axis for each in range(len(x.shape))])
        return Value(self.ops.take_along_axis(x.handle, index, axis), x.shape, x.bound)

    def small_integers(self, x):
        dtype, name = self.random.choice((DataType.Char, DataType.Byte)), self.random.choice(("mul", "bitwise_xor"))
        wrapped = getattr(self.ops, name)(self.ops.cast(self.ops.cast(x.handle, DataType.Int32), dtype), 37)
        return Value(self.ops.cast(wrapped, DataType.Int32), x.shape, 256)

    def noise(self, x):
        seed, offset = (self.fd.define_scalar(self.random.randrange(100)) for _ in range(2))
        draw = self.ops.uniform(0.0, 1.0, x.handle.shape(), rng_seed=seed, rng_offset=offset)
        return Value(self.ops.where(self.ops.lt(draw, 0.5), x.handle, 0), x.shape, x.bound)

    def any_or_all(self, x):
        axis, name = self.axis(x), self.random.choice(("max", "min"))
        found = getattr(self.ops, name)(self.ops.gt(x.handle, self.random.choice((-4, 0, 3))), [axis], True)
        return Value(self.ops.where(found, x.handle, 1), x.shape, x.bound + 1)


class ScheduledProgram(Program):
    """A program that can be one kernel, with a schedule that may or may not be legal."""

    BINDINGS = ("grid_x", "grid_y", "block_x", "block_y", "unroll", "unswitch", "vectorize")

    def choices(self, steps):
        return [
            step for step in super().choices(steps) if step not in (self.scan, self.sort, self.scatter, self.matmul)
        ]

    def finish(self):
        sched, choose, sometimes = self.fd.sched, self.random.choice, lambda: self.random.random() < 0.5
        calls = (each.definition() for each in self.fd.fusion.vals())
        tensors = [call.output(0) for call in calls if call and call.name in ("sum", "max", "min")]
        reference, kept = choose([*tensors, *tensors, *self.fd.fusion.outputs()]), []
        with contextlib.suppress(ScheduleError):
            for x in (x.handle for x in self.values if sometimes() and sometimes()):
                kept.append(x.cache_after() if sometimes() else x.cache_before())
        with contextlib.suppress(ScheduleError):
            reference = self.transformed(reference)
            sched.transform_like(reference)
            self.bind(reference)
            sched.parallelize_like(reference)
            for x in kept:
                x.set_memory_type(choose((MemoryType.local, MemoryType.shared)))
            if sometimes():
                sched.inline_most()
            elif sometimes():
                sched.inline_at(reference, self.random.randint(0, len(reference.get_loop_domain())))

    def execute(self, inputs):
        with contextlib.suppress(ScheduleError):
            return self.fd.manual_execute(inputs)

    def transformed(self, x):
        for _ in range(self.random.randint(1, 4) * bool(x.get_loop_domain())):
            axes = range(len(x.get_loop_domain()))
            first, second, kind = self.random.choice(axes), self.random.choice(axes), self.random.random()
            if kind < 0.55:
                x.split(first, self.random.choice((2, 3, 4, 8, 32)), inner_split=kind < 0.45)
            elif kind < 0.8 and first != second and x.axis(first).is_reduction() == x.axis(second).is_reduction():
                x.merge(first, second)
            else:
                x.reorder({first: second})
        reduced = [position for position, axis in enumerate(x.get_loop_domain()) if axis.is_reduction()]
        if len(reduced) > 1 and self.random.random() < 0.6:
            return x.rfactor(self.random.sample(reduced, self.random.randrange(1, len(reduced))))
        return x

    def bind(self, x):
        unused = list(self.BINDINGS)
        for axis in x.get_loop_domain():
            names = [name for name in unused if not (axis.is_reduction() and name.startswith("grid"))]
            if names and self.random.random() < 0.7:
                unused.remove(name := self.random.choice(names))
                axis.parallelize(ParallelType[name])

    def draw_sizes(self, rng, *, shortest):
        """Small, as a poor schedule computes a value many times over."""
        sizes = {name: max(rng.choice((1, 2, 3, 4, 7, 8, 17, 33)), shortest) for name in "abc"}
        sizes[rng.choice("abc")] *= bool(shortest)
        return sizes if self.largest(sizes) <= 4096 else None


def replayed(source, builder=fusion, **settings):
    """The program of a definition's `repr`, in another definition."""
    scope = {"FusionDefinition": builder.FusionDefinition, "DataType": builder.DataType}
    exec(source, scope)
    with builder.FusionDefinition(**settings) as other:
        scope["nvfuser_fusion"](other)
    return other


def on_aten(fd, inputs):
    return replayed(repr(fd), backend="aten").execute(inputs)


def check_program(backend, program, rng, reference):
    """Returns whether any call was compared. One that `reference` refuses, as a gather from an empty dim, is not."""
    compared = False
    torch.manual_seed(rng.randrange(1 << 16))
    for shortest, dense in rng.choice(CALLS):
        if (sizes := program.draw_sizes(rng, shortest=shortest)) is None:
            continue
        try:
            inputs = program.draw_inputs(rng, sizes, dense=dense)
            expected = reference(program.fd, theirs := copy.deepcopy(inputs))
        except RuntimeError:
            continue
        try:
            ours = backend.move_all(inputs)
            if (actual := program.execute(ours)) is None:
                continue
            tolerance = 0 if program.exact else 1e-8
            for got, wanted in zip([*actual, *ours], [*expected, *theirs], strict=True):
                if torch.is_tensor(got):
                    torch.testing.assert_close(got.cpu(), wanted.cpu(), rtol=tolerance, atol=tolerance, equal_nan=True)
        except Exception:
            hypothesis.note(program.fd.repro_script_for(inputs))
            raise
        compared = True
    return compared


def fuzz(backend, seed, programs, *, kind=Program, reference=on_aten, shrinks=True):
    """Returns how many distinct programs were compared, which is `programs` unless most were refused."""
    passed, failed = set(), []

    def agrees(choices):
        program = kind(choices, backend.define(matmul=kind.MATMUL))
        text = program.fd.repro_script_for()
        # Hypothesis often repeats a program, which is worth a compilation only while it shrinks a failure.
        if failed or (text not in passed and len(passed) < programs):
            try:
                if check_program(backend, program, random.Random(f"{seed} {len(passed)}"), reference):
                    passed.update([] if failed else [text])
            except Exception:
                failed.append(text)
                raise

    settings = hypothesis.settings(
        max_examples=2 * programs,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrinks],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    given = hypothesis.given(strategies.randoms(use_true_random=False))
    # Hypothesis also draws numbers that it finds in the imported source, with which a seed would not repeat.
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        for attempt in range(ATTEMPTS):
            if len(passed) < programs:
                hypothesis.seed(f"{seed} {attempt}")(settings(given(agrees)))()
    return len(passed)
