"""Which tensors share memory, what is written in place, in which order, and when memory is freed."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import (
    agree,
    check,
    compiled,
    explained,
    on_all_backends,
    on_kernel_backends,
    trained,
)

CALLS = []


@torch.library.custom_op("memory_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


@torch.library.custom_op("memory_tests::watched", mutates_args=())
def watched(x: torch.Tensor, label: int) -> torch.Tensor:
    """Notes its label, and which of the tensors that earlier calls took or gave are still alive."""
    result = x + label
    alive = [name for _, _, seen in CALLS for name, memory in seen.items() if memory() is not None]
    seen = {f"operand {label}": x, f"result {label}": result}
    CALLS.append((label, alive, {name: weakref.ref(each.untyped_storage()) for name, each in seen.items()}))
    return result


watched.register_fake(lambda x, label: torch.empty_like(x))
watched.register_autograd(lambda context, gradient: (watched(gradient, 0), None))


@pytest.fixture
def calls():
    CALLS.clear()
    return CALLS


@on_all_backends
def test_a_simplification_creates_no_alias(backend):
    def copies(x):
        y = x.exp()
        zeros = torch.zeros_like(x), torch.zeros_like(x)
        return x + 0, x * 1, x.clone(), x + x, x + x, y, y.clone(), (x * 3)[1:], (x * 3)[1:], *zeros, x @ x, x @ x

    check(backend, copies, torch.randn(4, 4))


@on_kernel_backends
def test_equal_results_stay_apart_in_training(backend):
    check(backend, lambda x: (x.exp(), x.exp(), x.exp().clone(), (x * 3)[1:], (x * 3)[1:]), trained(4, 4))


@on_kernel_backends
def test_equal_results_of_a_library_stay_apart(backend):
    check(backend, lambda x: (x.sort().values, x.sort().values, x.max(0).values, x.max(0).values), torch.randn(4, 4))


@on_kernel_backends
@pytest.mark.parametrize("trains", [False, True])
def test_views_share_memory_as_in_eager(backend, trains):
    def views(x):
        y = x * 2
        return x, x.t(), x[1:, ::2], x.detach(), x.contiguous(), y, y, y[1], y.view(-1), y.diagonal(), *y.sin().chunk(2)

    check(backend, views, torch.randn(4, 6, requires_grad=trains))


@on_kernel_backends
def test_a_result_can_be_changed_in_place_before_the_backward_pass(backend):
    def shifted(x):
        return (x.t() + 1).unsqueeze(0) * 2

    ours = compiled(backend, shifted)
    agree(backend, lambda x: ours(x).mul_(3), lambda x: shifted(x).mul_(3), trained(4, 6))


@on_kernel_backends
def test_a_write_does_not_race_with_reads(backend):
    def step(s, x):
        s += 1
        return x + s

    assert (check(backend, step, torch.tensor(1.0), torch.zeros(1_000_000)) == 2).all()


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def write_views(a, b):
    a[1:3].mul_(2)
    a.t()[0] = b[1]
    b.diagonal().zero_()
    return a[1], b


def read_around_a_write(a, b):
    before = a * 2
    a.add_(b)
    product = a @ b
    a.mul_(0.5)
    return before, product, a.sum(0)


def shift_and_turn(a, b):
    a[1:] = a[:-1].clone()
    b.copy_(b.t().clone())


def write_through_a_custom_op(a, b):
    before = a * 2
    accumulate(a, b + 1)
    private = b.exp()
    accumulate(private[1], a[0])
    return before, a + 1, private


def write_with_out(a, b):
    torch.add(a, b, out=b)
    torch.mm(b, b, out=a)


@on_all_backends
@pytest.mark.parametrize("function", [swap, write_views, read_around_a_write, shift_and_turn])
def test_inputs_are_written_as_in_eager(backend, function):
    check(backend, function, torch.randn(5, 5).t(), torch.randn(5, 10)[:, ::2])


@on_kernel_backends
@pytest.mark.parametrize("function", [write_through_a_custom_op, write_with_out])
def test_inputs_are_written_by_calls(backend, function):
    check(backend, function, torch.randn(5, 5), torch.randn(5, 5))


@on_kernel_backends
def test_kernels_and_aten_both_write_inputs(backend):
    def exchange(a, b, c):
        old = a.clone()
        a.copy_(b)
        b.copy_(c)
        c.copy_(old)
        return old + 1

    check(backend, exchange, torch.rand(9) * 99, torch.arange(9, dtype=torch.uint8), torch.rand(9) * 99)


@on_kernel_backends
@pytest.mark.parametrize("parts", [(slice(8), slice(8)), (slice(8), slice(2, 10)), (slice(8), slice(8, 16))])
def test_written_inputs_may_share_memory(backend, parts):
    def update(a, b):
        a.add_(1)
        b.mul_(2)
        return a + b

    ours, memory = compiled(backend, update), torch.randn(16)
    agree(backend, lambda x: ours(x[parts[0]], x[parts[1]]), lambda x: update(x[parts[0]], x[parts[1]]), memory)


@on_kernel_backends
def test_the_shape_of_an_input_is_changed_in_place(backend):
    check(backend, lambda x: x.t_().unsqueeze_(0).mul_(2) + 1, torch.randn(3, 4), fullgraph=False)


@on_kernel_backends
def test_a_write_to_an_input_that_has_a_gradient(backend):
    def update(x, weight):
        return x.mul_(weight).sin()

    ours = compiled(backend, update)
    agree(backend, lambda x, w: ours(x + 1, w), lambda x, w: update(x + 1, w), trained(6), trained(6))


@on_kernel_backends
def test_the_backward_pass_sees_what_a_buffer_held_before(backend):
    def step(x, scale):
        y = x * (scale + 1)
        scale.mul_(2)
        return y

    check(backend, step, trained(6), torch.randn(6))


@on_kernel_backends
def test_the_backward_pass_writes_an_input(backend):
    class Tracking(torch.autograd.Function):
        @staticmethod
        def forward(context, x, largest):
            context.save_for_backward(largest)
            return x * 2

        @staticmethod
        def backward(context, gradient):
            context.saved_tensors[0].copy_(gradient.max())
            return gradient * 2, None

    x, largest = backend.move(torch.ones(4)).requires_grad_(), backend.move(torch.zeros(()))
    compiled(backend, lambda x, largest: Tracking.apply(x, largest) * 3)(x, largest).sum().backward()
    assert largest.item() == 3


@on_kernel_backends
def test_autograd_notices_a_write(backend):
    x = torch.randn(4, device=backend.device, requires_grad=True)
    y = x.exp()
    compiled(backend, lambda y: y.add_(1))(y.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_kernel_backends
def test_batch_norm_updates_its_buffers(backend):
    eager = torch.nn.BatchNorm2d(3).to(backend.device)
    module = copy.deepcopy(eager)
    ours = compiled(backend, module)
    for trains in (True, True, False):
        module.train(trains), eager.train(trains)
        agree(backend, ours, eager, trained(4, 3, 5, 5))
        torch.testing.assert_close(module.state_dict(), eager.state_dict())


def attend_after(update):
    def attend(cache, new, at):
        update(cache, new * 2, at)
        return F.scaled_dot_product_attention(new, cache, cache)

    return attend


CACHE_UPDATES = {
    "index_copy_": lambda cache, new, at: cache.index_copy_(2, at, new),
    "indices": lambda cache, new, at: cache.__setitem__((slice(None), slice(None), at), new),
    "slice": lambda cache, new, at: cache[:, :, 5:7].copy_(new),
    "position": lambda cache, new, at: cache[:, :, 5].copy_(new[:, :, 0]),
    "two slices": lambda cache, new, at: cache[:1, :, 5:7].copy_(new[:1]),
}


@on_kernel_backends
@pytest.mark.parametrize("spelling", CACHE_UPDATES)
def test_a_cache_is_updated_without_a_copy(backend, spelling):
    attend = attend_after(CACHE_UPDATES[spelling])
    cache, new, at = torch.randn(2, 2, 256, 8), torch.randn(2, 2, 2, 8), torch.tensor([5, 6])
    check(backend, attend, cache, new, at)
    assert 0 < sum(each.bytes_moved for each in explained(backend, attend, cache, new, at).kernels) < cache.nbytes / 8


@on_kernel_backends
def test_windows_of_every_shape(backend):
    def fill(stepped, last, nested, inside, constant, new):
        stepped[:, 1:6:3] = new.long()
        last[:, -1] = new[0, 0]
        nested[:, :5][:, -2:] = new
        inside[1:, 3:5] = new[1:]
        constant[:2, 2:4] = 0.5
        return stepped, last[0], nested.sum(0)

    check(backend, fill, *(torch.randn(3, 8) for _ in range(5)), torch.randn(3, 2) * 9)


@on_all_backends
def test_a_cache_that_is_also_read_before_its_update(backend):
    def update(cache, other, new, at):
        before = cache @ new.t()
        cache.index_copy_(0, at, new)
        other[1:3] = other[:2] + 1
        return before, cache.clone(), cache.sum(0), other @ new.t()

    check(backend, update, torch.randn(6, 4), torch.randn(6, 4), torch.randn(2, 4), torch.tensor([4, 1]))


@on_kernel_backends
def test_calls_run_in_program_order(backend, calls):
    def program(x):
        first, second, third = watched(x, 1), watched(x.exp(), 2), watched(x, 3)
        return watched(third * second, 4) + first

    compiled(backend, program)(torch.randn(8, device=backend.device))
    assert [label for label, *_ in calls] == [1, 2, 3, 4]


@on_kernel_backends
def test_memory_is_freed_at_its_last_use(backend, calls):
    def program(x):
        first = watched(x * 2, 1)
        second = watched(first.exp(), 2)
        return watched(watched(second.sin(), 3) + first, 4)

    compiled(backend, program)(torch.randn(8, device=backend.device))
    assert [alive for _, alive, _ in calls] == [[], ["result 1"], ["result 1"], []]


@on_kernel_backends
def test_the_backward_pass_frees_what_was_saved_as_it_goes(backend, calls):
    x = torch.randn(8, device=backend.device, requires_grad=True)
    loss = compiled(backend, lambda x: watched(watched(x, 1).sin(), 2).sin().sum())(x)
    loss.backward()
    assert [alive for _, alive, _ in calls[2:]] == [["operand 1", "result 1"], ["operand 1"]]
