"""Checks on data: they fire for any element of the tensor, and for nothing else."""

import pytest
import torch
from graphs import Compiled
from runtime.programs import in_new_process
from support import close

from fusion.ir import DataType, Output, primitives
from fusion.ir.primitives import pointwise, reduce, require
from fusion.ir.scalar import as_index, constant

MESSAGE = 'x must be "positive"??/\n100%s \\ é'
ZERO = constant(0, DataType.Float)


def positive(x):
    """Masked loads and unused registers hold zeros, which would fail this."""
    return require(x, pointwise("gt", x, ZERO), MESSAGE)


def padded(x):
    return primitives.pad(x, *[[as_index(1), as_index(3)]] * 2, ZERO)


PROGRAMS = {
    "pad": (lambda x: padded(positive(x)), lambda x: torch.nn.functional.pad(x, (3, 3, 1, 1))),
    "cat": (lambda x: primitives.cat([x, positive(x)], 1), lambda x: torch.cat([x, x], 1)),
    "transpose": (lambda x: primitives.copy(primitives.permute(positive(x), [1, 0]), [0, 1]), torch.t),
    "column sums": (lambda x: reduce("sum", positive(x), [0]), lambda x: x.sum(0)),
    "scan": (lambda x: primitives.scan("max", positive(x), 1), lambda x: x.cummax(1).values),
    "row totals": (
        lambda x: pointwise("div", x, primitives.broadcast(positive(reduce("min", x, [1])), x.shape, [0])),
        lambda x: x / x.amin(1, keepdim=True),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_real_elements_are_checked(backend, name):
    (build, reference), x = PROGRAMS[name], torch.rand(67, 131) + 1
    compiled = Compiled(backend, lambda x: [build(x)], x)
    close(compiled(x)[0], reference(x))
    if backend.name != "cuda":
        x[-1, -1] = 0
        with pytest.raises(RuntimeError) as raised:
            compiled(x)
        assert MESSAGE in str(raised.value)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("uniform", [False, True])
def test_a_constant_condition_is_dropped_only_if_it_holds(backend, uniform):
    def checking(holds):
        def build(x):
            value = primitives.full(x.shape, ZERO) if uniform else x
            return [require(value, primitives.full(x.shape, constant(holds, DataType.Bool)), "never")]

        return Compiled(backend, build, torch.ones(5))

    assert "asserted" not in checking(True).kernels(torch.ones(5))[0].source
    assert "asserted" in checking(False).kernels(torch.ones(5))[0].source
    with pytest.raises(RuntimeError, match="never"):
        checking(False)(torch.ones(5))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("op", ["div", "fmod", "remainder"])
def test_only_a_cpu_refuses_a_zero_divisor(backend, op):
    def build(a, b):
        return [primitives.pad(pointwise(op, a, b), [as_index(2)], [as_index(2)], constant(0, a.dtype))]

    a, b = torch.tensor([6, 7]), torch.tensor([3, 1])
    compiled = Compiled(backend, build, a, b)
    assert compiled(a, b)[0].tolist() == [0, 0, *([2, 7] if op == "div" else [0, 0]), 0, 0]
    assert "asserted" not in compiled.kernels(a, b)[0].source
    with pytest.raises(RuntimeError, match="divided by zero"):
        compiled(a, b - 1)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_call_that_fails_on_a_cpu_writes_nothing_in_place(backend):
    def build(x, y):
        return [Output(pointwise("neg", y), 1), Output(pointwise("neg", positive(x)), 0)]

    x, y = torch.tensor([1.0] * 99 + [0.0]), torch.ones(7)
    with pytest.raises(RuntimeError, match="positive"):
        Compiled(backend, build, x, y).run(x, y)
    assert (x.sum(), y.sum()) == (99, 7)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_failure_on_a_gpu_is_a_device_side_assertion(backend):
    # The assertion ruins its process's CUDA context.
    done = in_new_process("""
import torch
from graphs import Compiled
from support import Backend
from fusion.ir import primitives
holds = torch.ones(5, dtype=torch.bool)
compiled = Compiled(Backend("cuda"), lambda x: [primitives.require(x, x, "all must be true")], holds)
print(compiled(holds)[0].sum().item(), flush=True)
compiled(~holds)
""")
    assert done.returncode != 0 and done.stdout.split()[:1] == ["5"], done.stderr
    assert "device-side assert" in done.stderr and "all must be true" in done.stdout + done.stderr
