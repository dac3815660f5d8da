"""However a layer writes a few rows of one tensor that holds the caches of all layers, that tensor is not copied."""

import pytest
import torch
from frontend.dynamo.against_eager import compiled, usual_kernels
from support import close, long
from torch._higher_order_ops import triton_kernel_wrap

pytestmark = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
LAYERS, ROWS, WIDTH, NEW = 3, 4096, 16, 32


def _store(keys: torch.Tensor, values: torch.Tensor, x: torch.Tensor, at: torch.Tensor) -> None:
    keys.index_copy_(0, at, x[:NEW])
    values.index_copy_(0, at, -x[:NEW])


_STORE = torch.library.custom_op("cache_write_tests::store", _store, mutates_args=["keys", "values"])


def custom_op(keys, values, x, at):
    _STORE(keys, values, x, at)


class _StoreKernel:
    """Takes the place of a Triton kernel in torch's table, so that tracing treats it as one where Triton is absent."""

    arg_names = "keys", "values", "x", "at"

    def __getitem__(self, grid):
        return _store


_KERNEL = _StoreKernel()


@torch.compiler.allow_in_graph
def triton_kernel(keys, values, x, at):
    table = triton_kernel_wrap.kernel_side_table
    triton_kernel_wrap.triton_kernel_wrapper_mutation(
        kernel_idx=table.add_kernel(_KERNEL),
        constant_args_idx=table.add_constant_args({}),
        grid=[(1, 1, 1)],
        tma_descriptor_metadata={},
        kwargs={"keys": keys, "values": values, "x": x, "at": at},
    )


@pytest.fixture(autouse=True)
def known_writes(monkeypatch):
    monkeypatch.setattr(triton_kernel_wrap, "get_mutated_tensors", lambda *_, **__: ["keys", "values"])


def by_indexing(keys, values, x, at):
    keys[at], values[at] = x[:NEW], -x[:NEW]


def by_pages(keys, values, x, at):
    keys.view(-1, 16, WIDTH)[at // 16, at % 16] = x[:NEW]
    values.index_add_(0, at, x[:NEW])


def halves_of_each_layer(write, cache, x, at):
    for layer in range(LAYERS):
        write(cache[layer, 0], cache[layer, 1], x, at)
        x = (cache[layer, 0, :NEW] + 2 * cache[layer, 1, 1 : NEW + 1]).tanh()
    return x


def unbound(write, cache, x, at):
    for layer in cache.unbind():
        keys, values = layer.unbind()
        write(keys, values, x, at)
        x = (keys[:NEW] - values[:NEW]).tanh()
    return x


def reshaped(write, cache, x, at):
    halves = cache.view(2 * LAYERS, ROWS, WIDTH)
    for layer in range(LAYERS):
        write(halves[layer], halves[LAYERS + layer], x, at)
        x = (halves[layer, :NEW] - halves[LAYERS + layer, :NEW]).tanh()
    return x


def interleaved(write, cache, x, at):
    old = cache[0, 0, :NEW] * 2
    for layer in cache.view(LAYERS, ROWS, 2, WIDTH):
        write(layer[:, 1], layer[:, 0], x, at)
        x = layer[:NEW].sum(1).tanh()
    return x + old


def from_another_layer(write, cache, x, at):
    write(cache[1, 0], cache[1, 1], cache[0, 0], at)
    return x + cache[1, 1, :NEW]


def keeping_the_old_cache(write, cache, x, at):
    write(cache[0, 0], cache[0, 1], x, at)
    old = cache.clone()
    write(cache[1, 0], cache[1, 1], x, at)
    return (cache - old)[1, :, :64]


def largest_allocation(function, *arguments):
    with (
        usual_kernels(),  # On a GPU, ATen's deterministic writes copy a strided target.
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile,
    ):
        function(*arguments)
    return max(max(each.cpu_memory_usage, each.device_memory_usage) for each in profile.events())


def checked(backend, step, write, *, dynamic=False):
    """Compares a step with eager, and returns it compiled, with its arguments."""
    cache, x = torch.randn(LAYERS, 2, ROWS, WIDTH), torch.randn(NEW, WIDTH)
    cache, expected, x, at = backend.move_all([cache, cache.clone(), x, torch.randperm(64)[:NEW]])
    ours = compiled(backend, lambda *arguments: step(write, *arguments), dynamic=dynamic)
    close(ours(cache, x, at), step(write, expected, x, at))
    close(cache, expected)
    return ours, cache, x, at


@pytest.mark.parametrize("write", [triton_kernel, *map(long, (custom_op, by_indexing, by_pages))])
@pytest.mark.parametrize(
    ("step", "dynamic"),
    [
        (halves_of_each_layer, False),
        *(long(step, False) for step in (unbound, reshaped, interleaved)),
        *(long(step, True) for step in (halves_of_each_layer, unbound, reshaped, interleaved)),
    ],
)
def test_nothing_of_a_layers_size_is_allocated(backend, step, write, dynamic):
    ours, cache, *others = checked(backend, step, write, dynamic=dynamic)
    assert largest_allocation(ours, cache, *others) < cache[0, 0].nbytes / 4


@pytest.mark.long
@pytest.mark.parametrize("write", [triton_kernel, custom_op, by_indexing, by_pages])
def test_a_cache_of_a_gigabyte_takes_no_large_allocation(backend, write):
    cache = torch.zeros(LAYERS, 2, 3 << 20, WIDTH, device=backend.device)
    x, at = backend.move_all([torch.randn(NEW, WIDTH), torch.randperm(64)[:NEW]])
    ours = compiled(backend, lambda *arguments: halves_of_each_layer(write, *arguments), dynamic=False)
    ours(cache, x, at)
    assert cache[0, 0, at].equal(x)
    assert largest_allocation(ours, cache, x, at) < 1 << 20


@pytest.mark.long
@pytest.mark.parametrize("write", [triton_kernel, custom_op])
@pytest.mark.parametrize("step", [from_another_layer, keeping_the_old_cache])
def test_what_is_still_read_is_not_overwritten(backend, step, write):
    checked(backend, step, write)
