"""Views keep their storage offsets, and writes reach every argument that shares the memory."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import agree, check, compiled, explained, trained
from torch.utils.checkpoint import checkpoint

from fusion.frontend.dynamo.running.overlap import _writes_overlap

on_one_backend = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
pytestmark = [on_one_backend, pytest.mark.filterwarnings("ignore:fusion leaves a graph to ATen")]


@torch.library.custom_op("view_tests::count", mutates_args=["x"])
def count(x: torch.Tensor) -> None:
    x += torch.arange(x.numel(), device=x.device).view(x.shape)


def on_views(backend, function, *cuts, memory=None, **settings):
    """Calls one compiled function with each cut in turn. A cut makes the arguments from one tensor."""
    ours, memory = compiled(backend, function, **settings), torch.randn(8, 12) if memory is None else memory
    for cut in cuts:
        agree(backend, lambda x: ours(*cut(x)), lambda x: function(*cut(x)), memory)  # noqa: B023


@pytest.mark.parametrize("trains", [False, True])
def test_a_view_of_a_written_argument_under_dynamic_shapes(backend, trains):
    def update(x):
        x[:, 1] *= 3
        return x[x.shape[0] // 2 :].t(), x.sum(0)

    cuts = [lambda x, n=n: [(x * 1)[n:, 1::2]] for n in (2, 3)]
    on_views(backend, update, *cuts, memory=torch.randn(8, 12, requires_grad=trains), dynamic=True)


def test_views_of_arguments_that_overlap(backend):
    def update(whole, part):
        whole[1:].add_(1)
        return part[1], part * 2, whole.t()

    on_views(backend, update, lambda x: (x, x[3:]), lambda x: (x, x[5:]), lambda x: (x[1:], x[:3].detach()))


def test_arguments_that_overlap_only_in_a_later_call(backend):
    def update(a, b):
        return a.mul_(2) + b

    on_views(backend, update, lambda x: (x[:3], x[3:6].clone()), lambda x: (x[:3], x[1:4]), lambda x: (x[4:7], x[:3]))


def test_arguments_that_overlap_in_another_type(backend):
    on_views(backend, lambda a, b: (a.neg_().sum(), b >> 31), lambda x: (x, x.view(torch.int32)[2]))


def test_arguments_that_overlap_in_storages_of_their_own(backend):
    def cut(x):
        return x[0], torch.from_dlpack(x[0, 1:])

    on_views(backend, lambda a, b: a.add_(1).sum() + b, cut)


def test_gradients_pass_through_arguments_that_overlap(backend):
    def cut(x):
        y = x.sin()
        return y[1:], y[:-1]

    on_views(backend, lambda a, b: a.mul_(2).sum(0) * b.sum(0), cut, memory=trained(4, 3))


def test_interleaved_arguments_are_written_by_kernels(backend):
    def update(keys, values):
        keys.mul_(2)
        values.add_(keys)

    on_views(backend, update, *(lambda x, n=n: (x[:, n : n + 3], x[:, n + 3 : n + 6]) for n in (0, 5)))
    memory = torch.randn(8, 12)
    report = explained(backend, update, memory[:, :3], memory[:, 3:6])
    assert report.kernels and not report.fallbacks


def test_a_graph_that_is_left_to_aten_says_so(backend):
    update, x = lambda a, b: a.add_(1) * b, torch.randn(9, device=backend.device)
    assert ["overlaps another" in each.reason for each in explained(backend, update, x[1:], x[:-1]).fallbacks] == [True]
    with pytest.warns(RuntimeWarning, match="overlaps another"):
        compiled(backend, update)(x[1:], x[:-1])


def test_overlap_is_found_exactly(backend):
    draw, memory = random.Random(0), torch.arange(6 * 7 * 8, device=backend.device).view(6, 7, 8)

    def view():
        cuts = tuple(slice(start := draw.randrange(n), draw.randint(start, n), draw.randint(1, 3)) for n in (6, 7, 8))
        return memory[cuts].permute(draw.sample(range(3), 3))

    pairs = list(itertools.combinations([view() for _ in range(60)], 2))
    expected = [bool({*a.flatten().tolist()} & {*b.flatten().tolist()}) for a, b in pairs]
    assert any(expected) and [_writes_overlap(pair, (True, False)) for pair in pairs] == expected
    assert not _writes_overlap((memory, memory[1]), (False, False))


def test_a_write_to_an_argument_that_overlaps_itself(backend):
    cuts = (lambda x: [x[2].unfold(0, 4, 2)], lambda x: [x[2].expand(3, 12)])
    on_views(backend, lambda x: x[0].add_(1) + x.sum(0), *cuts, dynamic=False)


WRITTEN_VIEWS = {
    "windows with gaps": lambda x: x.unfold(1, 2, 5),
    "windows that overlap": lambda x: x.unfold(1, 3, 2)[:, 1],
    "windows that tile": lambda x: x.unfold(1, 3, 3)[:, 1],
    "one of many repeats": lambda x: x.expand(2, -1, -1)[1],
    "as_strided": lambda x: x.as_strided((2, 2), (5, 1), 3),
    "as_strided of a view": lambda x: x[1:, ::2].as_strided((2, 2), (5, 1)),
}


@pytest.mark.parametrize("name", WRITTEN_VIEWS)
def test_a_write_changes_only_the_elements_of_its_view(backend, name):
    def update(x):
        y = x + 1
        WRITTEN_VIEWS[name](y).mul_(3)
        return y

    check(backend, update, torch.randn(4, 12))


WRITES = {
    "elementwise": lambda x: x.add_(1),
    "fill": lambda x: x.masked_fill_(x > 0, 2),
    "flag": lambda x: F.leaky_relu(x, inplace=True),
    "indices": lambda x: x.__setitem__(torch.arange(2, device=x.device), 5),
    "foreach": lambda x: torch._foreach_mul_([x], 2),
    "through a transpose": lambda x: x.t().cumsum_(0),
    "out": lambda x: torch.neg(x.t().contiguous().t(), out=x) if x.is_contiguous() else None,
}


@pytest.mark.parametrize(("name", "trains"), [*((name, False) for name in WRITES), ("fill", True)])
def test_a_written_tensor_keeps_its_strides(backend, name, trains):
    def update(*xs):
        for x in xs:
            WRITES[name](x)
        return [each for x in xs for each in (x.contiguous(), x.t().reshape(-1), x * 2)]

    cut = lambda x: [(x * 1)[:3, :8:2], (x * 1).t(), x * 1]  # noqa: E731
    on_views(backend, update, cut, memory=torch.randn(4, 9, requires_grad=trains))


def test_a_cache_with_gaps_is_updated_without_a_copy(backend):
    def update(cache, new, at):
        return F.scaled_dot_product_attention(new, cache.index_copy_(2, at, new * 2), cache)

    arguments = torch.randn(2, 2, 512, 8)[:, :, :256], torch.randn(2, 2, 2, 8), torch.tensor([5, 6])
    check(backend, update, *arguments)
    assert 0 < sum(each.bytes_moved for each in explained(backend, update, *arguments).kernels) < 2048


AS_STRIDED = {
    "from the view": lambda x: x.as_strided((2, 3), (5, 2)) * 2,
    "from the storage": lambda x: x.as_strided((2, 3), (5, 2), 30) * 2,
    "of a result": lambda x: (x * 2)[1:].as_strided((2, 3), (5, 2), 1) + 1,
    "after a write": lambda x: x.mul_(2).as_strided((2, 3), (5, 2), 30) + 1,
    "of a write": lambda x: x.as_strided((2, 3), (20, 2), 3).mul_(2) + 1,
}


@pytest.mark.parametrize("name", AS_STRIDED)
def test_as_strided_at_several_offsets(backend, name):
    on_views(backend, AS_STRIDED[name], lambda x: [x[2:5]], lambda x: [x[1:4]])


def test_the_gradient_of_as_strided_at_several_offsets(backend):
    on_views(backend, AS_STRIDED["from the storage"], lambda x: [x[2:5]], lambda x: [x[1:4]], memory=trained(8, 12))


def test_a_custom_op_writes_a_view_at_several_offsets(backend):
    def update(x, y):
        count(x[1, ::2])
        y[0] = 5
        count(y.t()[2])

    on_views(backend, update, lambda x: (x[2:4], x[5:7]), lambda x: (x[:2], x[3:5]))


IDLE_DROPOUTS = {
    "off": lambda x: F.dropout(x, 0.2, False),
    "no chance": lambda x: torch.dropout(input=x, p=0.0, train=True),
    "module": torch.nn.Dropout().eval(),
    "of channels": lambda x: F.dropout1d(x, training=False),
    "in a checkpoint": lambda x: checkpoint(lambda x: F.dropout(x * 1, 0.0).sin(), x, use_reentrant=False),
}


@pytest.mark.parametrize("name", IDLE_DROPOUTS)
def test_an_idle_dropout_returns_its_argument(backend, name):
    def update(x):
        y = IDLE_DROPOUTS[name](x)
        x.add_(1)
        return y, y * 2

    check(backend, update, torch.randn(3, 4))


def test_an_idle_dropout_of_an_argument_with_gaps(backend):
    def update(x):
        y = F.dropout(x, training=False)
        return y.flatten(), y.mul_(2).contiguous()

    on_views(backend, update, lambda x: [(x * 1)[1:4, 2:7]], memory=trained(8, 12))


def test_an_idle_dropout_in_a_branch(backend):
    def doubled(x):
        y = F.dropout(x, training=False) + 1
        F.dropout(y, training=False).mul_(2)
        return y

    program = compiled(backend, lambda x: torch.cond(x.sum() > 0, doubled, lambda x: -x, (x,)))
    assert program(torch.ones(2, device=backend.device)).tolist() == [4, 4]


def test_native_dropout_copies_even_when_idle(backend):
    check(backend, lambda x: torch.native_dropout(x, 0.5, False)[0].add_(1), torch.randn(3, 4))


def test_an_argument_with_gaps_and_a_gradient_is_copied_and_split_as_in_eager(backend):
    def update(x):
        before = x.flatten(), x.contiguous()
        x.mul_(2)
        return *before, x.chunk(2, 1)[1], x.split(2)[0], x.unbind(dim=1)[2]

    on_views(backend, update, lambda x: [(x * 1)[1:4, 2:7]], memory=trained(8, 12))


def test_a_detached_argument_takes_the_gradient_of_what_is_written_to_it(backend):
    check(backend, lambda buffer, x: buffer.detach().copy_(x)[1:], torch.randn(4), trained(4))


def test_detached_views_of_a_result(backend):
    def program(x):
        y, z = x.tanh().t(), x.sin()
        return y, y.detach(), z, z.detach()[1:]

    check(backend, program, trained(4, 4))


REINTERPRETED = {
    "fill_diagonal_": lambda x: x.fill_diagonal_(3) + x[1:].fill_diagonal_(4).sum(),
    "smaller elements": lambda x: x.view(torch.int16)[x.shape[0] - 2 :],
    "set_": lambda x: (x * 2).set_(x).add_(1),
}


@pytest.mark.parametrize("name", REINTERPRETED)
def test_other_ways_to_address_an_argument(backend, name):
    on_views(backend, REINTERPRETED[name], lambda x: [x[2:5]], lambda x: [x[1:5]])


def test_the_gradient_of_a_result_that_repeats_elements(backend):
    check(backend, lambda x: (x.sin().unfold(1, 3, 1), x.cos().expand(2, 4, 6)), trained(4, 6))


def test_a_foreach_op_sees_its_own_earlier_writes(backend):
    a, b = torch.tensor([1.0, 2.0]), torch.tensor([10.0, 20.0])
    check(backend, lambda a, b: torch._foreach_add_([a, b], [b, a]) and None, a, b)
    check(backend, lambda a, b: torch._foreach_mul_([a, b, a], 3) and None, a, b)


def test_as_strided_past_the_end_of_a_view_of_a_written_tensor(backend):
    def beyond(x):
        y = x * 2
        window = y[1].as_strided((2, 2), (2, 1))
        y[:, 0] += 1
        return window

    check(backend, beyond, torch.randn(5, 2, requires_grad=True))


def test_the_caller_may_write_a_reshaped_result_that_needs_a_gradient(backend):
    x = torch.randn(3, 4, device=backend.device, requires_grad=True)
    compiled(backend, lambda x: (x * x).t().reshape(-1))(x).mul_(3).sum().backward()
    torch.testing.assert_close(x.grad, 6 * x)
