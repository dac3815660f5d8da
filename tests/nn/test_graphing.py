"""`make_graphed_callables`. Without a GPU, a graph is a recording of ATen calls that runs no Python of the module."""

import contextlib
import copy

import pytest
import torch
from layers import RECIPES, expect_same, under
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusion import nn
from fusion.nn import graphing


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                if isinstance(old, torch.Tensor) and not op.is_view and old is not new:
                    old.data.copy_(new)


class RecordingCapturer:
    warming_up = contextlib.nullcontext

    def __init__(self, pool, tensors):
        pass

    def capture(self, function):
        with Recording() as recording:
            return recording.replay, function()


@pytest.fixture
def gpu(anywhere, monkeypatch):
    if anywhere.type == "cpu":
        monkeypatch.setattr(graphing, "Capturer", RecordingCapturer)
    return anywhere


def layer(device, **options):
    return nn.Sequential(nn.Linear(32, 32, device=device, **options), nn.GELU())


def sample(device):
    return (torch.randn(16, 32, device=device, requires_grad=True),)


def results(model, recipe, device):
    """The state after two steps of two micro-batches each, with all outputs and the inputs' gradients."""
    torch.manual_seed(0)
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    for step in range(4):
        (x,) = sample(device)
        with under(recipe):
            y = model(x * 2**step)
        y.square().mean().backward()
        found += [y.detach(), x.grad]
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return found, model.state_dict()


@pytest.mark.parametrize(
    ("name", "quantized"),
    [("delayed", False), *(pytest.param(*x, marks=pytest.mark.long) for x in [("plain", False), ("block", True)])],
)
def test_graphed_modules_train_as_eager_ones_do(gpu, name, quantized):
    recipe = RECIPES[name]
    with nn.quantized_model_init(quantized, recipe):
        model = torch.nn.Sequential(layer(gpu), layer(gpu))
    twin, samples = copy.deepcopy(model), (sample(gpu), sample(gpu))
    with under(recipe):
        graphed = nn.make_graphed_callables(tuple(model), samples, 1, enabled=recipe is not None, recipe=recipe)
    assert graphed == tuple(model)
    expect_same(model.state_dict(), twin.state_dict())
    expect_same(results(model, recipe, gpu), results(twin, recipe, gpu))
    with torch.no_grad(), under(recipe):
        expect_same(model.eval()(x := torch.randn(3, 32, device=gpu)), twin(x))


def test_micro_batches_in_flight_add_to_main_grad_as_megatron_calls_them(gpu):
    def step(first, second):
        ys = [first(inputs[0]), second(inputs[1])]
        return [torch.autograd.grad(y.square().sum(), x) for y, x in zip(ys, inputs)]

    model, inputs = layer(gpu, accumulate_into_main_grad=True), [*sample(gpu), *sample(gpu)]
    twin, recipe = copy.deepcopy(model), RECIPES["delayed"]
    for weight in (model[0].weight, twin[0].weight):
        weight.main_grad, weight.grad_added_to_main_grad = torch.ones_like(weight), False
    options = {"fp8_enabled": (True,), "fp8_recipe": recipe, "fp8_weight_caching": True, "_order": [1, 1, -1, -1]}
    first, second = nn.make_graphed_callables((model,), [sample(gpu)] * 2, 1, _num_layers_per_chunk=[1], **options)
    assert not model[0].weight.grad_added_to_main_grad
    with under(recipe):
        found = step(lambda x: first(x, is_first_microbatch=True), second)
    with under(recipe):
        expected = step(twin, twin)
    assert model[0].weight.grad_added_to_main_grad
    expect_same(*([x, y[0].weight.main_grad, y.state_dict()] for x, y in ((found, model), (expected, twin))))


def test_a_call_that_a_replay_would_get_wrong_raises(gpu):
    first, second = nn.make_graphed_callables((layer(gpu), layer(gpu)), (sample(gpu), sample(gpu)), 1)
    (x,) = sample(gpu)
    for y in (lambda: first(x) + first(x), lambda: first(second(x))):
        with pytest.raises(RuntimeError, match="have been overwritten"):
            y().sum().backward()
    with pytest.raises(ValueError, match="needs arguments like its sample"):
        first(x[:1])
    with pytest.raises(RuntimeError, match="a checkpoint must be inside it"):
        nn.checkpoint(first, x)
    first[0].weight.data = first[0].weight.data.clone()
    with pytest.raises(RuntimeError, match="moved, replaced or frozen"):
        first(x)


def test_a_replaced_buffer_a_copy_and_a_bare_sample_raise(gpu):
    with pytest.raises(TypeError, match="must be a tuple"):
        nn.make_graphed_callables(layer(gpu), *sample(gpu))
    model = layer(gpu)
    model.register_buffer("table", torch.ones(1, device=gpu))
    nn.make_graphed_callables(model, sample(gpu), 1, cache_quantized_params=True)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)
    model.table = model.table + 1
    with pytest.raises(RuntimeError, match="moved, replaced or frozen"):
        model(*sample(gpu))


def test_a_submodule_that_has_switched_to_eval_is_not_replayed(gpu):
    model = nn.make_graphed_callables(layer(gpu).append(nn.Dropout(0.5)), inputs := sample(gpu), 1)
    model[2].eval()
    expect_same(model(*inputs), model[:2](*inputs))


def test_a_graphed_operation_keeps_its_recipe_inside_a_sequential(gpu):
    op, inputs = nn.Linear(32, 32, device=gpu), sample(gpu)
    with under(RECIPES["delayed"]):
        model = nn.Sequential(nn.make_graphed_callables(op, inputs, 1, enabled=False))
        found = model(*inputs)
    expect_same(found, op(*inputs))


def test_a_write_into_an_argument_reaches_the_callers_tensor(gpu):
    op = nn.make_graphed_callables(nn.AddExtraInput(in_place=True), sample(gpu) + sample(gpu), 1)
    x, residual = sample(gpu) + sample(gpu)
    expected = x + residual
    y = op(x, residual)
    expect_same([y, residual, *torch.autograd.grad(y, [x, residual], expected)], [expected] * 4)


def test_a_retained_graph_runs_backward_twice(gpu):
    model = nn.make_graphed_callables(layer(gpu), sample(gpu), 1, retain_graph_in_backward=True)
    loss = model(*(inputs := sample(gpu))).sum()
    expect_same(torch.autograd.grad(loss, inputs, retain_graph=True), torch.autograd.grad(loss, inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "reads only tensors on a GPU"),
        ({"enabled": True, "fp8_enabled": True}, "under its older name too"),
        ({"num_warmup_iters": 0}, "must be at least 1"),
        ({"_order": [-1, 1]}, "before its forward pass"),
        ({"_order": [1, 1, -1]}, "as many forward and backward passes"),
        ({"_order": [1, -1, -1.5]}, "as integers"),
        ({"_order": [1, -1, 1, -1]}, "need 2 samples"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nn.make_graphed_callables((layer("cpu"),), (sample("cpu"),), **options)
