"""Any layout gives the answer that a contiguous tensor does, and in-place outputs see the inputs as they were."""

import pytest
import torch
from support import close

from fusion import DataType

ROWS, COLUMNS = 20, 48


def pointwise(ops, x):
    return ops.add(ops.mul(x, 3.0), ops.abs(x))


def softmax(ops, x):
    weights = ops.exp(ops.sub(x, ops.max(x, [-1], keepdim=True)))
    return ops.div(weights, ops.sum(weights, [-1], keepdim=True))


GRAPHS = {
    "pointwise": (pointwise, lambda x: x * 3 + x.abs()),
    "row sum": (lambda ops, x: ops.sum(x, [-1]), lambda x: x.sum(-1)),
    "column sum": (lambda ops, x: ops.sum(x, [0]), lambda x: x.sum(0)),
    "softmax": (softmax, lambda x: x.softmax(-1)),
}


def inference_tensor():
    with torch.inference_mode():
        return torch.randn(ROWS, COLUMNS)


# These have one shape, so that nothing but the layout can tell a cache that they differ.
MATRICES = {
    "contiguous": lambda: torch.randn(ROWS, COLUMNS),
    "transposed": lambda: torch.randn(COLUMNS, ROWS).T,
    "stepped": lambda: torch.randn(2 * ROWS, 3 * COLUMNS)[::2, ::3],
    "misaligned": lambda: torch.randn(ROWS * COLUMNS + 1)[1:].view(ROWS, COLUMNS),
    "odd row pitch": lambda: torch.randn(ROWS, COLUMNS + 1)[:, :-1],
    "expanded rows": lambda: torch.randn(COLUMNS).expand(ROWS, COLUMNS),
    "expanded columns": lambda: torch.randn(ROWS, 1).expand(ROWS, COLUMNS),
    "overlapping": lambda: torch.randn(ROWS + COLUMNS - 1).unfold(0, COLUMNS, 1),
    "parameter": lambda: torch.nn.Parameter(torch.randn(ROWS, COLUMNS)),
    "inference mode": inference_tensor,
    "negative view": lambda: torch._neg_view(torch.randn(ROWS, COLUMNS)),
    "imaginary part of a conjugate": lambda: torch.randn(ROWS, COLUMNS, dtype=torch.complex64).conj().imag,
}
LAYOUTS = {
    **MATRICES,
    "one row": lambda: torch.randn(COLUMNS).as_strided((1, COLUMNS), (7, 1)),
    "one column": lambda: torch.randn(ROWS).as_strided((ROWS, 1), (1, 1001)),
    "channels last": lambda: torch.randn(3, 8, 5, 6).contiguous(memory_format=torch.channels_last),
}


def define(backend, build, rank):
    with backend.define() as fd:
        fd.add_output(build(fd.ops, fd.define_tensor([-1] * rank)))
    return fd


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("graph", GRAPHS)
def test_layout(backend, graph, layout):
    (build, reference), x = GRAPHS[graph], LAYOUTS[layout]()
    (result,) = backend.run(define(backend, build, x.dim()), [x])
    close(result, reference(x.double()))
    assert not result.requires_grad


@pytest.mark.parametrize("graph", GRAPHS)
def test_one_definition_takes_layout_after_layout(backend, graph):
    build, reference = GRAPHS[graph]
    fd = define(backend, build, rank=2)
    for layout in [*MATRICES, *reversed(MATRICES)]:
        x = MATRICES[layout]()
        close(fd.execute([backend.move(x)])[0], reference(x.double()))


def test_one_definition_takes_size_after_size(backend):
    fd = define(backend, softmax, rank=2)
    for shape in [(ROWS, COLUMNS), (ROWS + 4, COLUMNS), (ROWS, 1), (0, COLUMNS), (3, 33), (5, 35), (4, 37)]:
        x = torch.randn(shape)
        close(backend.run(fd, [x])[0], x.double().softmax(-1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_moving_keeps_the_layout(backend, layout):
    x = LAYOUTS[layout]()
    moved = backend.move(x)
    assert moved.device == backend.device
    assert torch.equal(moved.cpu(), x)
    for fact in ("stride", "storage_offset", "is_neg", "is_inference"):
        assert getattr(moved, fact)() == getattr(x, fact)()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int32])
def test_new_tensors_are_poisoned(backend, dtype):
    torch.zeros(8, 8, device=backend.device)  # Leaves zeros for the allocator to hand out again.
    fresh = torch.empty_strided((8, 8), (1, 8), dtype=dtype, device=backend.device).cpu()
    assert (fresh.float().isnan() if dtype.is_floating_point else fresh == torch.iinfo(dtype).max).all()


def test_zero_dims(backend):
    x = torch.randn(5)[3]
    close(backend.run(define(backend, pointwise, rank=0), [x])[0], x.double() * 3 + x.abs())


@pytest.mark.parametrize("graph", GRAPHS)
def test_cpu_scalar_tensor_beside_device_tensors(backend, graph):
    build, reference = GRAPHS[graph]
    with backend.define() as fd:
        fd.add_output(build(fd.ops, fd.ops.mul(fd.define_tensor([-1, -1]), fd.define_tensor([], is_cpu=True))))
    x = torch.randn(ROWS, COLUMNS)
    for factor in (0.5, -2.0):
        close(backend.execute(fd, [backend.move(x), torch.tensor(factor)])[0], reference(x.double() * factor))


@pytest.mark.parametrize("graph", GRAPHS)
def test_same_tensor_twice(backend, graph):
    build, reference = GRAPHS[graph]
    with backend.define() as fd:
        fd.add_output(build(fd.ops, fd.ops.add(fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1]))))
    x, y = torch.randn(2, ROWS, COLUMNS)
    for other in (x, y):
        close(backend.run(fd, [x, other])[0], reference(x.double() + other.double()))


def accumulate(backend, rank):
    """`target += addend`."""
    with backend.define() as fd:
        target, addend = fd.define_tensor([-1] * rank), fd.define_tensor([-1] * rank)
        fd.add_output(fd.ops.add(target, addend), target)
    return fd


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "stepped", "misaligned", "negative view"])
def test_in_place_writes_the_target_and_nothing_around_it(backend, layout):
    target, addend = backend.move_all([MATRICES[layout](), torch.randn(ROWS, COLUMNS)])
    memory = torch.empty(0, device=backend.device).set_(target.untyped_storage())
    expected = memory.clone()
    view = expected.as_strided(target.shape, target.stride(), target.storage_offset())
    view += -addend if target.is_neg() else addend
    assert backend.execute(accumulate(backend, rank=2), [target, addend]) == []
    assert torch.equal(memory, expected)


def test_in_place_with_the_target_passed_twice(backend):
    x = backend.move(torch.randn(ROWS, COLUMNS))
    expected = x * 2
    backend.execute(accumulate(backend, rank=2), [x, x])
    assert torch.equal(x, expected)


@pytest.mark.parametrize("shift", [4, -4])
def test_in_place_with_overlapping_views(backend, shift):
    fd, length = accumulate(backend, rank=1), 20_000
    # A plan made for separate tensors must not be taken as safe for overlapping ones.
    backend.execute(fd, backend.move_all([torch.randn(length), torch.randn(length)]))
    memory = backend.move(torch.randn(length + 8))
    target, addend = memory[4:][:length], memory[4 + shift :][:length]
    expected = target + addend
    backend.execute(fd, [target, addend])
    assert torch.equal(target, expected)


@pytest.mark.parametrize("add_one", [True, False])
def test_in_place_with_a_transposed_read_of_the_target(backend, add_one):
    with backend.define() as fd:
        x = fd.define_tensor([96, 96], contiguity=True)
        transposed = fd.ops.permute(x, [1, 0])
        fd.add_output(fd.ops.add(transposed, 1.0) if add_one else transposed, x)
    x = backend.move(torch.randn(96, 96))
    expected = x.T + add_one
    backend.execute(fd, [x])
    assert torch.equal(x, expected)


def test_in_place_swap(backend):
    with backend.define() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(fd.ops.set(b), a)
        fd.add_output(fd.ops.set(a), b)
    first, second = torch.randn(5000), torch.randn(5000)
    a, b = backend.move_all([first.clone(), second.clone()])
    backend.execute(fd, [a, b])
    assert torch.equal(a.cpu(), second) and torch.equal(b.cpu(), first)


def test_in_place_normalisation_is_returned_if_asked_for(backend):
    with backend.define() as fd:
        x = fd.define_tensor([-1, -1])
        result = softmax(fd.ops, x)
        fd.add_output(result, x)
        fd.add_output(result)
        fd.add_output(fd.ops.sum(x, [0]))
    x = backend.move(torch.randn(ROWS, COLUMNS))
    before = x.double()
    returned, sums = backend.execute(fd, [x])
    close(x, before.softmax(-1))
    close(returned, before.softmax(-1))
    close(sums, before.sum(0))


def test_in_place_refuses_an_expanded_target(backend):
    fd = accumulate(backend, rank=2)
    target, addend = backend.move_all([MATRICES["expanded rows"](), torch.randn(ROWS, COLUMNS)])
    before = target.clone()
    with pytest.raises(RuntimeError, match="input 0"):
        fd.execute([target, addend])
    assert torch.equal(target, before)


def test_output_takes_the_stride_order_asked_for(backend):
    with backend.define() as fd:
        x = fd.define_tensor([-1] * 4, dtype=DataType.Half)
        fd.add_output(fd.ops.stride_order(x, [3, 0, 2, 1]))
    x = torch.randn(8, 5, 6).half().expand(3, 8, 5, 6)
    (result,) = backend.run(fd, [x])
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(result, x)
