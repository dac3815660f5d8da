"""A small write to a large tensor costs no copy of that tensor."""

import random

import pytest
import torch
from frontend.dynamo.against_eager import agree, check, compiled, explained, trained
from support import long

from fusion.frontend.dynamo.passes import in_place

pytestmark = pytest.mark.parametrize("backend", ["cpu", long("emulator"), "cuda"], indirect=True)
ROWS, WIDTH = 4096, 8
BYTES = ROWS * WIDTH * 4


@torch.library.custom_op("in_place_tests::append", mutates_args=["cache"])
def append(cache: torch.Tensor, x: torch.Tensor) -> None:
    cache[0].add_(x)
    GIVEN.append(cache.data_ptr())


GIVEN = []


def two_rows(cache, x, at):
    cache[3] = x.sin()
    cache[9] = x.cos()


def old_value_is_read(cache, x, at):
    old = cache[3] * 2
    cache[3] += x
    return old + cache[3]


def shifted(cache, x, at):
    cache[1:5] = cache[:4].clone()
    cache[at] = cache[2].clone()


def layers_in_one_tensor(cache, x, at):
    for layer in cache.view(2, -1, WIDTH):
        layer.index_copy_(0, at, x[None])
        x = layer[:8].sum(0).tanh()
    return x


def unbound_halves(cache, x, at):
    keys, values = cache.view(-1, 2, WIDTH).unbind(1)
    keys.index_copy_(0, at, x[None])
    values.index_copy_(0, at, -x[None])


def pages(cache, x, at):
    cache.view(-1, 16, WIDTH)[at, at + 1] = x
    return cache[:64].sum()


def transposed(cache, x, at):
    cache.t()[:, at] += x[:, None]


def diagonal(cache, x, at):
    cache.diagonal().add_(x)


def window(cache, x, at):
    cache[5:7, 2:4] = x[:2]


def as_bytes(cache, x, at):
    cache.view(torch.uint8).index_copy_(0, at, x.view(torch.uint8)[None])
    cache.view(torch.int32)[5] = 0
    return cache[:8].sum(0)


def moved(report):
    return sum(each.bytes_moved for each in report.kernels)


def arguments():
    return torch.randn(ROWS, WIDTH), torch.randn(WIDTH), torch.tensor([3])


@pytest.mark.parametrize(
    "function",
    [
        old_value_is_read,
        layers_in_one_tensor,
        *map(long, (two_rows, unbound_halves, shifted, pages, transposed, diagonal, window, as_bytes)),
    ],
)
def test_writes_to_an_argument(backend, function):
    check(backend, function, *arguments())
    report = explained(backend, function, *arguments())
    assert moved(report) < BYTES / 4
    assert [each.op for each in report.fallbacks] == ["aten.index_put_.default"] * (function is pages)


@pytest.mark.long
def test_a_write_as_another_type_in_inference_mode(backend):
    with torch.inference_mode():
        check(backend, as_bytes, *arguments())


def test_interleaved_arguments_are_not_copied(backend):
    def write(keys, values, x, at):
        keys.index_copy_(0, at, x[None])
        values.index_copy_(0, at, -x[None])

    cache, x, at = (each.to(backend.device) for each in arguments())
    halves, ours = cache.view(-1, 2, WIDTH).unbind(1), compiled(backend, write)
    agree(backend, ours, write, *halves, x, at)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours(*halves, x, at)
    assert "aten::copy_" not in {each.name for each in profile.events()}


@pytest.mark.long
def test_writes_with_dynamic_sizes(backend):
    def step(cache, x, n):
        cache[n : n + 2] += x
        cache[0] = x
        return cache[: n + 2].sum(0)

    ours = compiled(backend, step, dynamic=True)
    for rows, n in ((40, 5), (50, 7)):
        agree(backend, ours, step, torch.randn(rows, WIDTH), torch.randn(WIDTH), n)


@pytest.mark.long
def test_an_old_value_that_is_needed_later_is_not_overwritten(backend):
    def keep(cache, x, at):
        new = cache.index_copy(0, at, x[None]).index_copy(0, at + 1, x[None])
        difference = (new - cache).sum(0)
        cache.copy_(new)
        return difference, new

    def only_a_temporary(cache, x, at):
        for step in range(5):
            cache = cache.index_add(0, at + step, x[None])
        return cache

    check(backend, keep, *arguments())
    check(backend, only_a_temporary, *arguments())


def test_a_custom_op_is_given_the_argument_itself(backend):
    def twice(cache, x):
        old = cache[0] * 2
        append(cache, x)
        append(cache[1:], old)
        return cache[:2] + old

    cache, x, _ = (each.to(backend.device) for each in arguments())
    ours = compiled(backend, twice)
    agree(backend, ours, twice, cache, x)
    ours(cache, x)
    assert GIVEN[-2:] == [cache.data_ptr(), cache[1:].data_ptr()]
    agree(backend, ours, twice, torch.randn(ROWS + 1, WIDTH)[1:], x)


@pytest.mark.long
def test_a_loop_that_fills_a_tensor_moves_linear_bytes(backend):
    def recur(x, w, steps):
        states = torch.zeros(steps, *x.shape, device=x.device)
        for step in range(1, steps):
            states[step] = (states[step - 1].clone() @ w + x).tanh()
        return states

    x, w = trained(1024, WIDTH, dtype=torch.float32), torch.randn(WIDTH, WIDTH) / 4
    check(backend, recur, x, w, 8)
    short, longer = (moved(explained(backend, recur, x.detach(), w, steps)) for steps in (8, 16))
    assert longer < 2.5 * short


@pytest.mark.long
def test_a_branch_that_writes(backend):
    def write(x, cache):
        cache[2] = x
        return x + 1

    def choose(cache, x):
        return torch.cond(x.sum() > 0, write, lambda x, _: x - 1, (x, cache))

    if torch.__version__ < "2.13":
        pytest.skip("torch refuses a branch that writes")
    cache, x, _ = arguments()
    with torch.no_grad():
        ours = compiled(backend, choose)
        agree(backend, ours, lambda cache, x: write(x, cache), cache, x.abs())
        agree(backend, ours, lambda cache, x: x - 1, cache, -x.abs())
        assert moved(explained(backend, choose, cache, x)) < BYTES / 4


@pytest.mark.long
def test_a_call_that_fails_adds_only_once(backend):
    if backend.name != "cpu":
        pytest.skip("only a CPU raises")

    def add_then_index(cache, at):
        cache[0] += 1
        return cache[at]

    cache = torch.zeros(ROWS, WIDTH)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(backend, add_then_index)(cache, torch.tensor([ROWS]))
    assert cache[0].eq(1).all()


WRITES = (
    "{a}[{i}] = {b}[{j}].clone().sin()",
    "{a}[:, {i}] += {b}[{j}] * 1",
    "{a}[{i} : {i} + 2] = {b}[{j} : {j} + 2].clone()",
    "{a}.t()[{i}].mul_(0.5)",
    "{a}.narrow(0, {i}, 2)[1, 1:3].zero_()",
    "{a}[1:].index_copy_(0, at, {b}[{j}][None].clone())",
    "{a}.index_add_(1, at, {b}[:, {j}, None] * 2)",
    "{a}[at, at + {i}] = {b}[0, {j}] * 1",
    "{a}.diagonal().sub_({b}[{j}] * 1)",
    "{a} = {a}.index_copy(0, at, {b}[{j}][None] * 1)",
    "{a} = {a}.select_scatter({b}[{j}], 0, {i})",
    "results.append({a}[{i}] - {b}[{j}])",
    "results.append({a}.tanh() @ {b}[{i}].clone())",
    "kept = kept + {a}.clone().cos()",
)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(24))
def test_random_writes(backend, monkeypatch, seed):
    """Every update that may be made in place is, however small its tensor."""
    monkeypatch.setattr(in_place, "LEAST_BYTES", 0)
    monkeypatch.setattr(in_place, "LONG_CHAIN", 1)
    draw = random.Random(seed)
    lines = [
        draw.choice(WRITES).format(
            a=draw.choice("xxyzz"), b=draw.choice("xyzw"), i=draw.randrange(5), j=draw.randrange(5)
        )
        for _ in range(10)
    ]
    returned = f"return *results, kept * 2, {draw.choice(('z', 'z.sum(0)', 'x * z', 'y[1]'))}"
    if trains := seed % 4 == 0:  # AOTAutograd loses the gradient of an argument that only a write gives one.
        lines.insert(0, "x, y = x.clone(), y.clone()")
    source = "\n    ".join(["def f(x, y, w, at):", "z, kept, results = w * 2, x + 1, []", *lines, returned])
    exec(source, names := {})
    w = torch.randn(8, 8, requires_grad=trains)
    check(backend, names["f"], torch.randn(8, 8), torch.randn(8, 8).t(), w, torch.tensor([2]), dynamic=seed % 8 == 7)
