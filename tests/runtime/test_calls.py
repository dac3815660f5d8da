"""A cached call checks, allocates and isolates as much as the first one."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from runtime.programs import define_layers, define_scale, define_update, on_kernel_backends
from support import close

pytestmark = on_kernel_backends


def test_many_threads_share_one_new_definition(backend):
    fd, start = define_scale(backend.name), threading.Barrier(8)
    inputs = [backend.move(torch.randn(6 + number % 3, 40)) for number in range(8)]

    def work(number):
        start.wait()
        return [fd.execute([inputs[number], number + step / 64])[0] for step in range(40)]

    with ThreadPoolExecutor(8) as pool:
        for number, results in enumerate(pool.map(work, range(8))):
            close(torch.stack(results), torch.stack([inputs[number] * (number + step / 64) for step in range(40)]))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: [x],
        lambda x: [x, 2.0, 2.0],
        lambda x: [2.0, x],
        lambda x: [x, x],
        lambda x: [x, "2"],
        lambda x: [None, 2.0],
        lambda x: [x[0], 2.0],
        lambda x: [x.int(), 2.0],
        lambda x: [x.T.contiguous().T, 2.0],
        lambda x: [x.to("meta"), 2.0],
        lambda x: [x.to_sparse(), 2.0],
        lambda x: [torch.nested.nested_tensor(list(x)), 2.0],
    ],
)
def test_a_bad_call_after_a_good_one_raises_and_does_no_harm(backend, spoil):
    fd, x = define_scale(backend.name), backend.move(torch.randn(6, 40))
    for _ in range(2):
        for _ in range(3):  # From the third call on, the latest signature has a test of its own.
            fd.execute([x, 2.0])
        with pytest.raises((RuntimeError, TypeError), match="input"):
            fd.execute(spoil(x))
    close(*fd.execute([x, 3.0]), x * 3)


def test_sizes_that_must_agree_are_checked_on_each_call(backend):
    fd, x = define_update(backend.name), backend.move(torch.zeros(6, 40))
    for _ in range(3):
        fd.execute([x, torch.ones_like(x)])
    with pytest.raises(RuntimeError, match=r"5.*6|6.*5"):
        fd.execute([x, torch.ones_like(x[:5])])
    close(x, torch.full((6, 40), 3.0))


def test_the_same_sizes_at_another_alignment(backend):
    fd, memory = define_scale(backend.name), backend.move(torch.randn(244))
    for start in (0, 0, 0, 1, 1, 1, 4):
        x = memory[start : start + 240].view(6, 40)
        close(*fd.execute([x, 2.0]), x * 2)


def test_each_call_has_its_own_outputs_and_keeps_no_tensor(backend):
    fd, x = define_scale(backend.name), backend.move(torch.randn(6, 40))
    (doubled,), (tripled,) = fd.execute([x, 2.0]), fd.execute([x, 3.0])
    close(doubled, x * 2)
    references = [weakref.ref(each) for each in (x, doubled, tripled)]
    del x, doubled, tripled
    assert [each() for each in references] == [None] * 3


def test_temporaries_are_freed_at_their_last_use(backend, monkeypatch):
    made, alive = [], []

    def allocate(*args, empty_strided=torch.empty_strided, **kwargs):
        tensor = empty_strided(*args, **kwargs)
        made.append(weakref.ref(tensor))
        alive.append(sum(each() is not None for each in made))
        return tensor

    monkeypatch.setattr(torch, "empty_strided", allocate)
    define_layers(backend.name, 5).execute(backend.move_all([torch.randn(8, 8), torch.randn(8, 8)]))
    assert alive == [1] * 5


def test_autocast_and_autograd_stay_outside(backend):
    x, weight = (each.requires_grad_() for each in backend.move_all([torch.randn(8, 8), torch.randn(8, 8)]))
    with torch.autocast(backend.device.type, torch.bfloat16):
        (y,) = define_layers(backend.name, 1).execute([x, weight])
        assert torch.is_autocast_enabled(backend.device.type) and torch.is_grad_enabled()
    assert (y.dtype, y.requires_grad) == (torch.float32, False)
    close(y, (x.double() @ weight.double()).tanh())


@pytest.mark.parametrize("overlapping", [False, True])
def test_a_write_in_place_is_seen_by_autograd(backend, overlapping):
    fd, x = define_update(backend.name), backend.move(torch.ones(6, 40))
    y = x if overlapping else torch.ones_like(x)
    for _ in range(2):
        loss = (torch.ones_like(x, requires_grad=True) * x).sum()
        fd.execute([x, y])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert overlapping or y._version == 0


def test_inputs_that_overlap_only_on_a_later_call(backend):
    fd, before = define_update(backend.name), torch.randn(7, 40)
    fd.execute(backend.move_all([before[1:].clone(), before[:-1].clone()]))
    memory = backend.move(before.clone())
    fd.execute([memory[1:], memory[:-1]])
    close(memory[1:], before[1:] + before[:-1])


def test_a_write_in_place_under_inference_mode(backend):
    with torch.inference_mode():
        x = torch.ones(6, 40, device=backend.device)
        define_update(backend.name).execute([x, x + 1])
    close(x, torch.full((6, 40), 3.0))
