"""Checkpointing and compiling change no result, random draw or scaling step."""

import contextlib
import functools
import weakref

import pytest
import torch
import torch.utils.checkpoint
from layers import RECIPES, expect_near, expect_same, expert_mlp, under
from support import long

from fusion import gemm, nn

DELAYED = RECIPES["delayed"]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def plain(function, *args):
    return function(*args)


CHECKPOINTS = {
    "ours": nn.checkpoint,
    "ours, reentrant": functools.partial(nn.checkpoint, use_reentrant=True),
    "torch's": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    "torch's, reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
}


def compiler(device, backend="fusion"):
    options = {"options": {"backend": "aten"}} if backend == "fusion" and device.type == "cpu" else {}
    return functools.partial(torch.compile, backend=backend, fullgraph=True, **options)


def train(device, recipe, wrap, shape, *, inside, whole=None, part=None, dropout=0.25, steps=(1, 8, 0.5)):
    """Every output, gradient and state of a few steps, with two micro-batches in flight and one block used twice.

    `wrap` calls a function. `autocast` is entered `inside` the block or around all. `whole` compiles the forward pass,
    and `part` only the block.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32, device=device), nn.GELU(), nn.Linear(32, 32, device=device))
    own, other = functools.partial(under, recipe), contextlib.nullcontext
    inner, outer = (own, other) if inside else (other, own)

    def block(x):
        with inner():
            return torch.nn.functional.dropout(model(x), dropout).sin() * 3

    block = part(block) if part else block

    def forward(x):
        with outer():
            if shape == "nested":
                return wrap(lambda x: wrap(block, wrap(block, x)), x)
            return wrap(block, wrap(block, x)) if shape == "in turn" else wrap(lambda x: block(block(x)), x)

    forward, seen = whole(forward) if whole else forward, []
    for size in steps:
        inputs = [(torch.randn(8, 32, device=device) * size * each).requires_grad_() for each in (1, 3)]
        for x, y in zip(inputs, [forward(x) for x in inputs]):
            model.zero_grad()
            y.backward(torch.randn_like(y) * size)
            seen += [y.detach(), x.grad, *(each.grad for each in model.parameters())]
            seen += [each.table() for op in model.modules() for each in getattr(op, "scaling", {}).values()]
    return [*seen, torch.rand(4, device=device)]


@pytest.mark.parametrize("inside", [False, True], ids=["autocast outside", "autocast inside"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [*((name, "nested") for name in RECIPES), ("delayed", "in turn"), ("delayed", "together")],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpointing_changes_nothing(anywhere, name, shape, inside):
    run = functools.partial(train, anywhere, RECIPES[name], shape=shape, inside=inside)
    run = run if name == "delayed" else functools.partial(run, steps=[1])
    expected = run(plain)
    for wrap in CHECKPOINTS.values():
        expect_same(run(wrap), expected)


@pytest.mark.parametrize(
    ("backend_name", "inside"),
    [long("fusion", True), long("fusion", False), ("aot_eager", True), long("aot_eager", False), long("eager", False)],
)
def test_compiling_changes_no_scaling_step(anywhere, backend_name, inside):
    run = functools.partial(train, anywhere, DELAYED, plain, "together", inside=inside, dropout=0)
    expected, compile = run(), compiler(anywhere, backend_name)
    expect_near(run(part=compile), expected, 2e-2 if anywhere.type == "cuda" else 1e-5)
    torch.compiler.reset()
    expect_near(run(whole=compile), expected, 2e-2 if anywhere.type == "cuda" else 1e-5)


@pytest.mark.parametrize(
    ("name", "shape", "inside", "backend_name"),
    [
        ("delayed", "in turn", True, "fusion"),
        long("delayed", "nested", True, "fusion"),
        long("delayed", "in turn", False, "fusion"),
        long("delayed", "together", True, "fusion"),
        long("delayed", "nested", True, "aot_eager"),
        long("delayed", "in turn", True, "inductor"),
        *(long(name, "nested", True, "fusion") for name in RECIPES if name != "delayed"),
    ],
)
def test_checkpointing_changes_nothing_inside_a_compiled_function(anywhere, name, shape, inside, backend_name):
    whole = compiler(anywhere, backend_name)
    run = functools.partial(train, anywhere, RECIPES[name], shape=shape, inside=inside, whole=whole, steps=(1, 8))
    # Where AOTAutograd saves a generator's state, it checks the version of what the other micro-batch has written.
    run = functools.partial(run, dropout=0) if backend_name == "aot_eager" else run
    expect_same(run(nn.checkpoint), run(plain))


@pytest.mark.parametrize(("inside", "backend_name"), [(False, "fusion"), long(True, "fusion"), long(True, "aot_eager")])
def test_a_checkpoint_around_compiled_code_changes_nothing_or_says_what_to_use(anywhere, inside, backend_name):
    part = compiler(anywhere, backend_name)
    run = functools.partial(train, anywhere, DELAYED, shape="nested", inside=inside, part=part)
    expect_same(run(nn.checkpoint), run(plain))
    for kind in ("torch's", "torch's, reentrant"):
        with pytest.raises(RuntimeError, match=r"use fusion\.nn\.checkpoint"):
            run(CHECKPOINTS[kind])


@pytest.mark.parametrize("kind", ["torch's", long("torch's, reentrant")])
def test_torchs_checkpoint_recomputes_compiled_code_with_its_recipe(anywhere, kind):
    run = functools.partial(train, anywhere, RECIPES["current"], shape="in turn", inside=False, dropout=0, steps=[1])
    expect_same(run(CHECKPOINTS[kind], part=compiler(anywhere)), run(plain, part=compiler(anywhere)))


def test_a_compiled_backward_pass_adds_to_main_grad_for_each_micro_batch_in_flight(anywhere):
    layer = nn.BasicLinear(16, 16, device=anywhere, accumulate_into_main_grad=True)
    layer.weight.main_grad = torch.zeros_like(layer.weight)

    def block(x):  # ATen draws these numbers, so the graph also saves the generator's state.
        return layer(x + 0 * torch.poisson(x))

    call = compiler(anywhere)(lambda x: nn.checkpoint(block, x))
    for y in [call(torch.ones(4, 16, device=anywhere)) for _ in range(2)]:
        y.sum().backward()
    assert (layer.weight.main_grad == 8).all()


def test_selective_checkpointing_changes_nothing(anywhere):
    contexts = functools.partial(
        torch.utils.checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.sin.default]
    )
    run = functools.partial(train, anywhere, DELAYED, shape="in turn", inside=True)
    expect_same(run(functools.partial(nn.checkpoint, context_fn=contexts)), run(plain))


def test_one_compiled_graph_serves_every_layer(anywhere):
    layers = [nn.BasicLinear(16, 16, device=anywhere) for _ in range(4)]
    call = compiler(anywhere)(lambda layer, x: layer(x))
    x = torch.full((2, 16), 2.0, device=anywhere, requires_grad=True)
    with under(DELAYED):
        results = [call(layers[0], x)]
        with torch.compiler.set_stance("fail_on_recompile"):
            results += [call(layer, x) for layer in layers[1:]]
    sum(results).sum().backward()
    assert {(each.scaling["input"].scale.item(), each.scaling["gradient"].scale.item()) for each in layers} == {
        (224, 57344)
    }


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_dropout_in_a_trackers_fork_keeps_its_mask(anywhere, kind):
    def run(wrap):
        tracker, x = nn.CudaRNGStatesTracker(), torch.ones(64, device=anywhere, requires_grad=True)
        tracker.add("model-parallel-rng", 3)

        def dropped(x):
            with tracker.fork():
                return torch.nn.functional.dropout(x).square()

        wrap(dropped, wrap(dropped, x)).sum().backward()
        return x.grad, tracker.get_states()

    expect_same(run(CHECKPOINTS[kind]), run(plain))


def test_it_frees_activations_and_passes_keywords_on(anywhere):
    mlp, x = expert_mlp(2, 32, 32, device=anywhere), torch.randn(5, 32, device=anywhere)
    splits, activations = torch.tensor([2, 3], device=anywhere), []

    def function(*, x, function):
        hidden = mlp(x, splits, x[:, 0], splits).exp()
        activations.append(weakref.ref(hidden))
        return {"y": function(hidden), "backend": gemm.settings.BACKEND.get()}

    with under(DELAYED), gemm.backend("aten"):
        result = nn.checkpoint(function, x=x, function=torch.sin, use_reentrant=True, preserve_rng_state=True)
    assert result["backend"] == "aten" and activations[0]() is None
    result["y"].sum().backward()
    assert len(activations) == 2 and mlp[0].weight0.grad.any()
    with pytest.raises(TypeError, match="checkpoint takes a function first, but was given a Tensor"):
        nn.checkpoint(x, x)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.filterwarnings("error:fusion runs a graph without CUDA graphs")
def test_replayed_cuda_graphs_still_update_every_scale(device):
    layer = nn.BasicLinear(32, 32, device=device)
    call = torch.compile(layer, backend="fusion", fullgraph=True, options={"cuda_graphs": True})
    for size in (1, 2, 4, 8, 16):
        x = torch.full((16, 32), float(size), device=device, requires_grad=True)
        torch.compiler.cudagraph_mark_step_begin()
        layer.zero_grad()
        with under(DELAYED):
            y = call(x)
        y.backward(x.detach())
        assert [layer.scaling[role].scale.item() for role in ("input", "gradient")] == [448 / size, 57344 / size]


@pytest.mark.parametrize("inside", [False, True], ids=["autocast outside", "autocast inside"])
def test_a_selective_checkpoint_changes_nothing(anywhere, inside):
    saved = [torch.ops.aten.sin.default, torch.ops.aten.cat.default]
    contexts = functools.partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, saved)

    def steps(wrap):
        torch.manual_seed(0)
        layer = nn.Linear(32, 32, device=anywhere)

        def block(x):
            with under(DELAYED) if inside else contextlib.nullcontext():
                return layer(torch.cat([layer(x).sin(), x]))

        for size in (1, 8):
            with contextlib.nullcontext() if inside else under(DELAYED):
                y = wrap(block, (torch.randn(8, 32, device=anywhere) * size).requires_grad_())
            y.square().sum().backward()
        return [y.detach(), layer.weight.grad, *layer.state_dict().values()]

    expect_same(steps(functools.partial(nn.checkpoint, context_fn=contexts)), steps(plain))
