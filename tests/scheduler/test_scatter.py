"""Scatters that add, the loops that scatters run in, and scatters straight into an input."""

import pytest
import torch
from graphs import Compiled
from support import Backend, close, target_gpu

from fusion.ir import DataType, primitives
from fusion.ir.graph import Output
from fusion.ir.passes.verify import MalformedGraph
from fusion.ir.scalar import as_index, constant

EMULATOR = Backend("emulator")


def scatter_add(dim):
    return lambda x, positions, updates: [primitives.scatter(x, positions, updates, dim, "sum")]


@pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.float32, 0), (torch.float64, 1), (torch.int32, 1), (torch.int64, 0)], ids=str
)
def test_updates_to_one_element_add_up(backend, dtype, dim):
    x, updates = ((torch.randn(shape) * 100).to(dtype) for shape in ((13, 37), (11, 35)))
    positions = torch.randint(5, updates.shape)
    compiled = Compiled(backend, scatter_add(dim), x, positions, updates)
    close(*compiled(x, positions, updates), x.double().scatter_add(dim, positions, updates.double()), scale=300)
    if backend.generates_kernels:
        assert "atomic_add" in compiled.kernels(x, positions, updates)[-1].source


def test_transposed_updates_are_each_added_once(backend):
    x, positions, updates = torch.randn(9, 70), torch.randint(9, (50, 70)), torch.randn(70, 50).T
    (result,) = Compiled(backend, scatter_add(0), x, positions, updates)(x, positions, updates)
    close(result, x.double().scatter_add(0, positions, updates.double()))


def test_narrow_floats_cannot_be_added():
    x = torch.zeros(4, dtype=torch.bfloat16)
    with pytest.raises(MalformedGraph, match="a scatter cannot reduce BFloat16"):
        Compiled(EMULATOR, scatter_add(0), x, x.long(), x)


@pytest.mark.parametrize("backend", ["aten", "emulator", "replay"], indirect=True)
def test_a_bad_index_is_an_error(backend):
    inputs = torch.zeros(4), torch.tensor([1, 4]), torch.ones(2)
    with pytest.raises(RuntimeError, match="index 4 is out of"):
        Compiled(backend, scatter_add(0), *inputs)(*inputs)


def embedding_backward(tokens, gradient):
    zero = constant(0, DataType.Float)
    positions = primitives.broadcast(tokens, gradient.shape, [0])
    is_padding = primitives.pointwise("eq", positions, constant(0, DataType.Int))
    updates = primitives.pointwise("where", is_padding, zero, primitives.cast(gradient, DataType.Float))
    table = primitives.full((as_index(7), gradient.shape[1]), zero)
    return [primitives.cast(primitives.scatter(table, positions, updates, 0, "sum"), gradient.dtype)]


@pytest.mark.parametrize("width", [256, 301])
def test_embedding_backward(backend, width):
    tokens, gradient = torch.randint(7, (33,)), torch.randn(33, width).bfloat16()
    compiled = Compiled(backend, embedding_backward, tokens, gradient)
    expected = torch.zeros(7, width).double().index_add(0, tokens, gradient.double() * (tokens != 0)[:, None])
    close(*compiled(tokens, gradient), expected)
    if backend.generates_kernels:
        _, adding, _ = compiled.kernels(tokens, gradient)
        is_vector = width == 256 and target_gpu().has_vector_atomics
        assert ("atomic_add_vector<4>" in adding.source) if is_vector else ("x 1 elements" in adding.schedule)


def updated(cache, positions, new, op=None):
    return primitives.scatter(cache, primitives.broadcast(positions, new.shape, [2]), new, 2, op)


def cache_inputs(dtype=torch.bfloat16):
    cache, new = torch.randn(2, 3, 20, 32).to(dtype), torch.randn(2, 5, 3, 32).to(dtype).transpose(1, 2)
    return cache, torch.randperm(20)[:5], new


def test_a_cache_is_updated_where_it_is_with_vector_stores(backend):
    inputs = cache_inputs()
    compiled = Compiled(backend, lambda *given: [Output(updated(*given), target=0)], *inputs)
    expected = inputs[0].index_copy(2, *inputs[1:])
    moved = backend.move_all(inputs)
    assert compiled.run(*moved)[0] is moved[0]
    assert moved[0].cpu().equal(expected)
    if backend.generates_kernels:
        (kernel,) = compiled.kernels(*inputs)
        assert "store_vector<8>(out0" in kernel.source


def test_later_work_reads_the_updated_input_in_its_own_layout(backend):
    def build(*given):
        cache = updated(*given, op="sum")
        return [Output(cache, target=0, returned=False), cache, primitives.reduce("sum", cache, [2])]

    _, positions, new = cache_inputs(torch.float32)
    whole = backend.move(torch.randn(2, 3, 20, 35))
    expected = whole.cpu().double()
    expected[..., 1:33].index_add_(2, positions, new.double())
    inputs = whole[..., 1:33], *backend.move_all([positions, new])
    copy, total = Compiled(backend, build, *inputs).run(*inputs)
    close(whole, expected)
    whole.zero_()
    close(copy, expected[..., 1:33])
    close(total, expected[..., 1:33].sum(2))


@pytest.mark.parametrize("old", [lambda x: x, lambda x: primitives.pointwise("neg", x)], ids=["returned", "read"])
def test_other_readers_see_the_old_contents(backend, old):
    inputs = backend.move_all(cache_inputs(torch.float32))
    before = inputs[0].clone()
    compiled = Compiled(backend, lambda *given: [Output(updated(*given), target=0), old(given[0])], *inputs)
    after, seen = compiled.run(*inputs)
    assert after.equal(before.index_copy(2, *inputs[1:]))
    assert seen.abs().equal(before.abs())


def test_an_input_can_be_scattered_into_itself(backend):
    x, positions = backend.move_all([torch.randn(300), torch.randperm(300)])
    expected = x.scatter(0, positions, x)
    Compiled(backend, lambda x, at: [Output(primitives.scatter(x, at, x, 0), target=0)], x, positions).run(x, positions)
    assert x.equal(expected)


def test_one_of_a_row_of_updates_to_one_element_is_kept(backend):
    def build(x, positions, updates):
        return [primitives.scatter(x, primitives.broadcast(positions, updates.shape, [0]), updates, 1)]

    inputs = torch.zeros(3, 4), torch.tensor([2, 0, 3]), torch.rand(3, 301) + 1
    (result,) = Compiled(backend, build, *inputs)(*inputs)
    assert (result.sum(1, keepdim=True) == inputs[2]).any(1).all()
    assert result.argmax(1).equal(inputs[1])
