"""Under `torch.compile`, and in CUDA graphs."""

import copy

import pytest
import torch
from layers import RECIPES, compiled, expect_near, expect_same, expert_mlp, trained, under
from support import long

import fusion
from fusion import nn

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def batch(device, sizes, hidden=32):
    splits, rows = torch.tensor(sizes, device=device), sum(sizes)
    x = torch.randn(rows, hidden, device=device, dtype=BF16)
    return [x, splits, torch.rand(rows, device=device), splits], torch.randn_like(x)


@pytest.mark.parametrize(
    ("name", "compiler"),
    [
        *((name, "fusion") for name in ("delayed", "block")),
        long("plain", "fusion"),
        long("delayed", "aot_eager"),
        ("current", "eager"),
        *(long(name, "inductor") for name in ("delayed", "mxfp8")),
    ],
)
def test_training_steps_break_no_graph_and_match_eager(anywhere, name, compiler):
    mlp = expert_mlp(3, 32, 16, device=anywhere, dtype=BF16)
    twin = copy.deepcopy(mlp)

    def forward(*inputs):
        with under(RECIPES[name]):
            return mlp(*inputs)

    step = compiled(forward, anywhere, compiler)
    for sizes in ([5, 0, 14], [9, 9, 1], [0, 19, 0]):
        inputs, dy = batch(anywhere, sizes)
        expect_near(trained(mlp, inputs, dy, call=step), trained(twin, inputs, dy, RECIPES[name]), 5e-3)


@pytest.mark.parametrize("name", ["block", long("nvfp4")])
def test_rows_may_vary(anywhere, name):
    recipe = nn.NVFP4BlockScaling(disable_stochastic_rounding=True) if name == "nvfp4" else RECIPES[name]
    mlp = expert_mlp(3, 32, 16, device=anywhere, dtype=BF16, single_grouped_weight=True, bias=False)
    step = compiled(mlp, anywhere, dynamic=True)
    for stance, sizes in (("default", [5, 0, 14]), ("fail_on_recompile", [100, 90, 7])):
        inputs, dy = batch(anywhere, sizes)
        with torch.compiler.set_stance(stance):
            actual = trained(mlp, inputs, dy, recipe, step)
        expect_near(actual, trained(mlp, inputs, dy, recipe), 5e-3)


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_a_fusion_group_fuses_with_its_neighbours(backend):
    device = backend.device
    model = nn.Sequential(nn.RMSNorm(128, device=device, dtype=BF16), nn.Linear(128, 64, device=device, dtype=BF16))
    nn.quantize_weights(model, RECIPES["block"])

    @torch.no_grad()
    def forward(x, residual):
        with under(RECIPES["block"]):
            return model(x * 2 + 1).relu() + residual

    inputs = torch.randn(40, 128, device=device, dtype=BF16), torch.randn(40, 64, device=device, dtype=BF16)
    report = fusion.explain(forward, *inputs, backend="cuda")
    assert [kernel.scheduler for kernel in report.kernels] == ["inner", "matmul"] and not report.fallbacks
    with fusion.gemm.backend("aten"):
        expected = forward(*inputs)
    expect_near(
        [torch.compile(forward, backend="fusion", options={"backend": backend.name})(*inputs)], [expected], 0.01
    )


@pytest.mark.parametrize("single", [True, False])
def test_main_grad(anywhere, single):
    op = nn.GroupedLinear(2, 32, 32, device=anywhere, accumulate_into_main_grad=True, single_grouped_weight=single)
    weights = [each for name, each in op.named_parameters() if "weight" in name]
    (x, splits, *_), dy = batch(anywhere, [3, 4])
    totals = []
    for call in (op, compiled(op, anywhere)):
        for weight in weights:
            weight.main_grad = torch.ones_like(weight)
        call(x, splits).backward(dy.float())
        totals.append([weight.main_grad for weight in weights])
    expect_near(*totals, 1e-6)
    assert all(weight.grad is None and (weight.main_grad != 1).any() for weight in weights)


def test_a_delayed_weight_gradient_breaks_the_graph_and_is_right(anywhere):
    op = nn.GroupedLinear(2, 32, 32, device=anywhere, delay_wgrad_compute=True)
    (x, splits, *_), dy = batch(anywhere, [3, 4])
    torch.compile(op, backend="aot_eager")(x, splits).backward(dy.float())
    assert op.weight0.grad is None
    op.backward_dw()
    expect_near([op.weight0.grad], [dy[:3].double().T @ x[:3].double()], 1e-6)


def test_splits_are_checked_when_the_graph_runs():
    op, x = nn.GroupedLinear(2, 32, 32, device="cpu"), torch.randn(7, 32)
    step = compiled(op, x.device)
    step(x, torch.tensor([3, 4]))
    for sizes in ([3, 3], [8, -1], [2**63 - 1, 2**63 - 1]):
        with pytest.raises(RuntimeError, match="split sizes of GroupedLinear must not be negative"):
            step(x, torch.tensor(sizes))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", ["plain", "delayed", "block"])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_step_never_waits_and_replays_with_other_splits(device, name, compiles):
    mlp = expert_mlp(3, 256, 128, device=device, dtype=BF16)
    twin, call = copy.deepcopy(mlp), compiled(mlp, device) if compiles else None
    twin_call = compiled(twin, device) if compiles else None
    inputs, dy = batch(device, [100, 0, 200], hidden=256)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for step in range(3):
            torch.cuda.set_sync_debug_mode("error" if step == 2 else "default")
            try:
                trained(mlp, inputs, dy, RECIPES[name], call)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            trained(twin, inputs, dy, RECIPES[name], twin_call)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = trained(mlp, inputs, dy, RECIPES[name], call)
    for sizes in ([1, 298, 1], [300, 0, 0]):
        inputs[1].copy_(torch.tensor(sizes))
        graph.replay()
        expect_same(results, trained(twin, inputs, dy, RECIPES[name], twin_call))


@pytest.mark.parametrize("compiles", [False, True])
def test_tied_weights_both_add_to_main_grad(anywhere, compiles):
    first, second = (nn.BasicLinear(32, 32, device=anywhere, accumulate_into_main_grad=True) for _ in range(2))
    weight = second.weight = first.weight
    weight.main_grad = torch.zeros_like(weight)
    model, x = nn.Sequential(first, nn.GELU(), second), torch.randn(4, 32, device=anywhere)
    (compiled(model, anywhere) if compiles else model)(x).sum().backward()
    exact = weight.detach().double().requires_grad_()
    (torch.nn.functional.gelu(x.double() @ exact.T, approximate="tanh") @ exact.T).sum().backward()
    expect_near([weight.main_grad], [exact.grad], 1e-5)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_layer_that_runs_twice_notes_the_largest_of_both_inputs(anywhere, compiles):
    layer, x = nn.BasicLinear(32, 32, device=anywhere), torch.eye(32, device=anywhere) * 7
    model = nn.Sequential(layer, nn.GELU(), layer)
    with under(RECIPES["delayed"]):
        (compiled(model, anywhere) if compiles else model)(x)
    assert layer.scaling["input"].scale.item() == 448 / 7
