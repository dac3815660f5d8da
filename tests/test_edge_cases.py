"""Kinds of fault that tensor compilers are prone to, each with a small input that shows it."""

import math

import pytest
import torch
from support import close, unpoisoned

from fusion import DataType

INF, NAN = math.inf, math.nan


def define(backend, build, *examples):
    """A definition with one input of any size and layout for each example, and the outputs that `build` returns."""
    with backend.define() as fd:
        inputs = [fd.define_tensor([-1] * x.dim(), dtype=DataType.from_torch(x.dtype)) for x in examples]
        for output in build(fd.ops, *inputs):
            fd.add_output(output)
    return fd


def run(backend, build, *inputs):
    return backend.run(define(backend, build, *inputs), inputs)


def same_numbers(actual, expected):
    """Equal, with NaN equal to itself and the two zeros apart."""
    return list(map(repr, actual.double().tolist())) == list(map(repr, expected.double().tolist()))


def test_in_place_write_does_not_race_with_reads(backend):
    with backend.define() as fd:
        s, x = fd.define_tensor([]), fd.define_tensor([-1], contiguity=True)
        incremented = fd.ops.add(s, 1.0)
        fd.add_output(incremented, s)
        fd.add_output(fd.ops.add(x, incremented))
    s, x = backend.move_all([torch.tensor(1.0), torch.zeros(1_000_000)])
    (result,) = backend.execute(fd, [s, x])
    assert result.shape == x.shape and (result == 2).all()
    assert s.item() == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_simplification_creates_no_alias(backend, dtype):
    def build(ops, x):
        return [ops.add(x, 0), ops.mul(x, 1), ops.neg(ops.neg(x)), ops.add(x, x), ops.add(x, x)]

    x = backend.move(torch.arange(6, dtype=dtype))
    results = backend.execute(define(backend, build, x), [x])
    for result in results:
        result += 100
    assert x.tolist() == list(range(6))
    assert [(result - 100).tolist() for result in results] == [x.tolist()] * 3 + [(x * 2).tolist()] * 2


def test_expanded_input_counts_in_full(backend):
    total, product = run(backend, lambda ops, x: [ops.sum(x), ops.prod(ops.add(x, 1.0))], torch.ones(1).expand(6))
    assert (total.item(), product.item()) == (6, 64)


def test_dim_expanded_in_the_graph_counts_in_full(backend):
    (total,) = run(backend, lambda ops, x: [ops.sum(ops.broadcast_in_dim(x, [6], []))], torch.tensor(1.0))
    assert total.item() == 6


def test_empty_sums(backend):
    rows, columns = run(backend, lambda ops, x: [ops.sum(x, [1]), ops.sum(x, [0])], torch.empty(5, 0).bfloat16())
    assert rows.dtype == columns.dtype == torch.bfloat16
    assert rows.tolist() == [0] * 5
    assert columns.shape == (0,)


def test_empty_reductions_give_their_identity(backend):
    def build(ops, x, counts):
        return [ops.prod(x, [1]), ops.max(x, [1]), ops.min(x, [1]), ops.max(counts, [1])]

    results = run(backend, build, torch.empty(2, 0), torch.empty(2, 0, dtype=torch.int32))
    assert [result.tolist() for result in results] == [[1, 1], [-INF, -INF], [INF, INF], [-(2**31)] * 2]


def test_empty_operands_of_pad_and_cat(backend):
    def build(ops, empty, x):
        return [ops.pad(empty, [1, 2], 7.0), ops.cat([empty, x, empty]), ops.exp(empty)]

    results = run(backend, build, torch.empty(0), torch.tensor([1.0, 2.0]))
    assert [result.tolist() for result in results] == [[7, 7, 7], [1, 2], []]


def test_values_are_not_computed_in_the_index_width(backend):
    def build(ops, x):
        return [ops.mul(ops.iota(4), 1_000_000_000), ops.add(x, ops.mul(ops.cast(x.size(0), DataType.Int), 10**9))]

    steps, scaled = run(backend, build, torch.zeros(3, dtype=torch.int64))
    assert steps.tolist() == [0, 1_000_000_000, 2_000_000_000, 3_000_000_000]
    assert scaled.tolist() == [3_000_000_000] * 3


def test_strided_offsets_beyond_32_bits(backend):
    pitch = 2**30 + 16
    with unpoisoned():
        x = torch.empty(2 * pitch + 8, dtype=torch.bool, device=backend.device).as_strided((3, 8), (pitch, 1))
    x.copy_(torch.arange(24).view(3, 8) % 5 == 0)
    fd = define(backend, lambda ops, x: [ops.logical_not(x), ops.sum(x, [1])], x)
    # The plan for small strides may use 32-bit offsets, and must not serve the large ones.
    small = torch.zeros(3, 32, dtype=torch.bool, device=backend.device)[:, :8]
    for given in (small, x):
        inverted, counts = backend.execute(fd, [given])
        assert torch.equal(inverted, ~given)
        assert torch.equal(counts, given.sum(1))


@pytest.mark.parametrize("backend", ["cuda", "nvfuser"], indirect=True)
def test_dense_offsets_beyond_32_bits(backend):
    x = torch.zeros(2**31 + 24, dtype=torch.bfloat16, device=backend.device)
    x[-1] = 5
    fd = define(backend, lambda ops, x: [ops.cast(ops.add(x, 1.0), DataType.BFloat16), ops.max(x)], x)
    result, largest = backend.execute(fd, [x])
    assert (result[-1].item(), largest.item()) == (6, 5)
    assert (result[:-1] == 1).all()


def test_algebra_respects_infinities_nan_and_negative_zero(backend):
    def build(ops, x):
        return [ops.mul(x, 0.0), ops.sub(x, x), ops.div(x, x), ops.add(x, 0.0), ops.sub(0.0, x), ops.eq(x, x)]

    x = torch.tensor([INF, -INF, NAN, -0.0, 0.0, -2.0, 2.0])
    expected = [x * 0, x - x, x / x, x + 0, 0 - x, x == x]
    for result, reference in zip(run(backend, build, x), expected, strict=True):
        assert same_numbers(result, reference), f"{result} is not {reference}"


def test_bounds_keep_infinities_and_nan(backend):
    def build(ops, x):
        return [ops.clamp(x, 0.0, None), ops.clamp(x, None, 0.0), ops.relu(x), ops.maximum(x, 1.0), ops.max(x)]

    x = torch.tensor([INF, -INF, NAN, -2.0, 2.0])
    expected = [x.clamp(min=0), x.clamp(max=0), x.relu(), x.clamp(min=1), x.max()]
    for result, reference in zip(run(backend, build, x), expected, strict=True):
        close(result, reference)


def test_bounds_beyond_an_integer_type_do_not_wrap(backend):
    with backend.define() as fd:
        x, given = fd.define_tensor([4], dtype=DataType.Int32), fd.define_scalar(DataType.Int)
        for low, high in ((-(2**40), 2**40), (-INF, INF), (0, given), (-2.0, 2**31)):
            fd.add_output(fd.ops.clamp(x, low, high))
        fd.add_output(fd.ops.threshold(x, given, 7))
    low, high = -(2**31), 2**31 - 1
    results = [each.tolist() for each in backend.run(fd, [torch.tensor([low, -3, 5, high]).int(), 2**32 + 1])]
    assert results == [*[[low, -3, 5, high]] * 2, [0, 0, 5, high], [-2, -2, 5, high], [7] * 4]


@pytest.mark.parametrize("length", [300, 70_000])
def test_softmax_keeps_its_range(backend, length):
    def build(ops, x):
        shifted = ops.sub(x, ops.max(x, [1], keepdim=True))
        total = ops.sum(ops.exp(shifted), [1], keepdim=True)
        return [ops.div(ops.exp(shifted), total), ops.sub(shifted, ops.log(total))]

    x = torch.randn(5, length)
    x[0], x[1], x[2], x[3, :-7], x[4] = -1e9, torch.finfo(x.dtype).min, torch.finfo(x.dtype).max, -INF, -INF
    weights, logs = run(backend, build, x)
    close(weights, x.double().softmax(1))
    close(logs, x.double().log_softmax(1))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_division_rounds_as_each_op_says(backend, dtype):
    def build(ops, a, b):
        return [ops.div(ops.sub(a, ops.remainder(a, b)), b), ops.remainder(a, b), ops.div(a, b), ops.fmod(a, b)]

    results = run(backend, build, torch.tensor([-7, 7, -7, 7], dtype=dtype), torch.tensor([2, -2, -2, 2], dtype=dtype))
    floored, remainder, truncated, fmod = (result.tolist() for result in results)
    assert (floored, remainder) == ([-4, -4, 3, 3], [1, -1, -1, 1])
    assert (truncated, fmod) == ([-3, -3, 3, 3], [-1, 1, -1, 1])


def test_division_of_negative_positions(backend):
    def build(ops):
        positions = ops.iota(4, -7, 4)
        return [ops.div(positions, 2), ops.remainder(positions, 2), ops.fmod(positions, 2)]

    assert [result.tolist() for result in run(backend, build)] == [[-3, -1, 0, 2], [1, 1, 1, 1], [-1, -1, 1, 1]]


def test_integer_power_with_a_negative_exponent(backend):
    bases, exponents = torch.tensor([2, 1, -1, -1, -3, 3]), torch.tensor([-1, -5, -3, -2, -2, 4])
    assert run(backend, lambda ops, a, b: [ops.pow(a, b)], bases, exponents)[0].tolist() == [0, 1, -1, 1, 0, 81]


def test_argmax_takes_the_first_of_ties_and_of_nans(backend):
    def build(ops, x):
        wins = ops.logical_or(ops.eq(x, ops.max(x, [1], keepdim=True)), ops.isnan(x))
        return [ops.min(ops.where(wins, ops.iota(4), 4), [1])]

    x = torch.tensor([[1, 3, 3, 0], [1, 9, NAN, NAN], [-INF] * 4])
    assert run(backend, build, x)[0].tolist() == [1, 2, 0]


def test_variance_with_no_degrees_of_freedom(backend):
    results = run(
        backend, lambda ops, x: [ops.var(x, [0], correction) for correction in (1, 2, 3)], torch.tensor([1.0, 2])
    )
    assert [result.item() for result in results] == [0.5, INF, INF]


def test_variance_of_values_far_from_zero(backend):
    x = torch.randn(3, 500) + 10_000
    (result,) = run(backend, lambda ops, x: [ops.var(x, [1])], x)
    # The mean is good to about 1e-3, which moves a two-pass variance by its square. A sum of squares is off by 8.
    torch.testing.assert_close(result.double(), x.double().var(1), rtol=1e-3, atol=0)


def test_fp8_overflow(backend):
    def build(ops, x):
        return [ops.cast(x, DataType.Float8_e4m3fn), ops.cast(x, DataType.Float8_e5m2)]

    e4m3, e5m2 = run(backend, build, torch.tensor([500, -500, INF, NAN, 61439, -61440]))
    assert (e4m3.dtype, e5m2.dtype) == (torch.float8_e4m3fn, torch.float8_e5m2)
    assert same_numbers(e4m3, torch.tensor([448, -448, 448, NAN, 448, -448]))
    assert same_numbers(e5m2, torch.tensor([512, -512, INF, NAN, 57344, -INF]))


def test_explicit_rounding_is_kept(backend):
    x = torch.randn(100)
    (error,) = run(backend, lambda ops, x: [ops.sub(x, ops.cast(x, DataType.BFloat16))], x)
    assert torch.equal(error, x - x.bfloat16().float())


def test_narrow_sums_accumulate_in_fp32(backend):
    (total,) = run(backend, lambda ops, x: [ops.sum(x)], torch.ones(3000, dtype=torch.float16))
    assert (total.dtype, total.item()) == (torch.float16, 3000)


def test_blocks_of_run_time_extents_with_the_batch_innermost(backend):
    with backend.define() as fd:
        x = fd.define_tensor([2, -1, -1])
        halves = (fd.ops.div(x.size(dim), 2) for dim in (1, 2))
        fd.add_output(fd.ops.max(fd.ops.reshape(x, [2, next(halves), 2, next(halves), 2]), [2, 4]))
    for order in ((2, 0, 1), (2, 1, 0)):
        for side in (16, 32, 48):  # The third is a kernel argument.
            x = torch.randn(side, side + 16, 2).permute(order)
            assert backend.run(fd, [x])[0].equal(torch.max_pool2d(x, 2))
