"""With `batch_invariant`, a row's bits depend neither on how many rows there are, nor on where among them it is."""

import pytest
import torch
from support import close

from fusion import DataType, FusionDefinition

on_kernel_backends = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


def row_sum(ops, x, other):
    return ops.sum(x, [-1])


def rms_norm(ops, x, other):
    return ops.mul(x, ops.rsqrt(ops.add(ops.div(ops.sum(ops.mul(x, x), [-1], True), x.size(-1)), 1e-5)))


def layer_norm(ops, x, other):
    variance, mean = ops.var_mean(x, [-1], 0, True)
    return ops.add(ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, 1e-5))), other)


def softmax(ops, x, other):
    weights = ops.exp(ops.sub(x, ops.max(x, [-1], True)))
    return ops.div(weights, ops.sum(weights, [-1], True))


def cross_entropy(ops, x, other):
    largest = ops.max(x, [-1], True)
    total = ops.add(ops.log(ops.sum(ops.exp(ops.sub(x, largest)), [-1], True)), largest)
    targets = ops.cast(ops.gt(ops.sum(other, [-1], True), 0), DataType.Int)
    return ops.sub(total, ops.gather(x, targets, -1))


def norm_backward(ops, x, grad):
    """Also records the weight's gradient, which reduces across the rows."""
    mean = ops.div(ops.sum(ops.mul(x, grad), [-1], True), x.size(-1))
    return ops.sub(grad, ops.mul(x, mean)), ops.sum(ops.mul(x, grad), list(range(x.ndim - 1)))


PROGRAMS = [row_sum, rms_norm, layer_norm, softmax, cross_entropy, norm_backward]


def define(backend, program, rank=2, *, batch_invariant=True):
    with FusionDefinition(backend, batch_invariant=batch_invariant) as fd:
        outputs = program(fd.ops, *(fd.define_tensor([-1] * rank) for _ in range(2)))
        for output in outputs if isinstance(outputs, tuple) else [outputs]:
            fd.add_output(output)
    return fd


def draw(*shape):
    return [torch.randn(shape), torch.randn(shape)]


def differing(backend, fd, inputs, whole, parts, copy=torch.Tensor.contiguous):
    """The parts of the batch whose results, computed apart, are not those in `whole`."""
    return [part for part in parts if not backend.run(fd, [copy(x[part]) for x in inputs])[0].equal(whole[part])]


def fresh(x):
    return x.clone(memory_format=torch.contiguous_format)


PARTS = [slice(5, 6), slice(1, 3), slice(2, 9)]


@on_kernel_backends
@pytest.mark.parametrize(("rows", "width"), [(300, 7), (300, 333), (300, 1024), (9, 70001)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_any_batch_gives_the_same_bits(backend, program, rows, width):
    fd, inputs = define(backend.name, program), draw(rows, width)
    whole = backend.run(fd, inputs)[0]
    reference = define("aten", program, batch_invariant=False).execute(inputs)[0]
    close(whole, reference, scale=width**0.5)
    assert not differing(backend, fd, inputs, whole, PARTS, fresh)


@on_kernel_backends
@pytest.mark.parametrize("width", [333, 1026])
@pytest.mark.parametrize("program", [layer_norm, norm_backward])
def test_a_view_that_starts_at_any_row(backend, program, width):
    fd, inputs = define(backend.name, program), draw(20, width)
    assert not differing(backend, fd, inputs, backend.run(fd, inputs)[0], PARTS)


@on_kernel_backends
@pytest.mark.parametrize("width", [333, 1024])
@pytest.mark.parametrize("program", [softmax, norm_backward])
def test_batches_of_sequences(backend, program, width):
    fd, inputs = define(backend.name, program, rank=3), draw(5, 30, width)
    parts = [(slice(2, 3), slice(7, 8)), (slice(1, 2),), (slice(None), slice(3, 4)), (slice(1, 3), slice(4, 11))]
    assert not differing(backend, fd, inputs, backend.run(fd, inputs)[0], parts, fresh)


@on_kernel_backends
@pytest.mark.parametrize("program", [row_sum, layer_norm, norm_backward])
def test_the_order_in_which_sizes_are_seen_does_not_matter(backend, program):
    inputs = draw(300, 1100)
    whole = backend.run(define(backend.name, program), inputs)[0]
    fd = define(backend.name, program)
    for width in (64, 200):
        fd.explain(backend.move_all(draw(2, width)))
    assert not differing(backend, fd, inputs, whole, [*PARTS, slice(None)], fresh)


@on_kernel_backends
@pytest.mark.parametrize("program", [row_sum, softmax])
def test_rows_that_lie_across_memory(backend, program):
    def across(x):
        return fresh(x.T).T

    fd, inputs = define(backend.name, program), draw(300, 333)
    whole = backend.run(fd, [across(x) for x in inputs])[0]
    # A lone row keeps the batch's strides. Packed, it would be a contiguous row, which is another layout.
    assert not differing(backend, fd, [across(x) for x in inputs], whole, PARTS[:1], torch.Tensor.detach)
    assert not differing(backend, fd, inputs, whole, [*PARTS[1:], slice(0, 64)], across)


@on_kernel_backends
def test_without_the_option_some_bits_differ(backend):
    fd, inputs = define(backend.name, rms_norm, batch_invariant=False), draw(300, 1333)
    assert differing(backend, fd, inputs, backend.run(fd, inputs)[0], PARTS, fresh)


def test_a_back_end_that_cannot_promise_it_refuses():
    with pytest.raises(RuntimeError, match="batch_invariant needs the cuda or the emulator back end, not aten"):
        define("aten", row_sum).execute(draw(2, 8))
