"""The activations and the other operations that follow a linear layer, alone and fused, against FP64."""

import functools
import itertools

import pytest
import torch
from layers import (
    ACTIVATIONS,
    GATES,
    RECIPES,
    compiled,
    expect_near,
    expect_same,
    fill,
    grid,
    one_by_one,
    reference,
    rounded,
    tolerances,
    trained,
    under,
)
from support import long

from fusion import gemm, nn

BF16 = torch.bfloat16
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": BF16}
OPS = {
    **{kind.__name__: kind for kind in (*ACTIVATIONS, *GATES, nn.ScaledSReLU, nn.L2Normalization, nn.Identity)},
    "Dropout": lambda: nn.Dropout(0.5),
    "Reshape": lambda: nn.Reshape((-1, 2, 16)),
}
GRID = {
    **OPS,
    **{kind.__name__: kind for kind in (nn.SwiGLU, nn.ClampedSwiGLU, nn.ScaledSwiGLU, nn.ScaledClampedQGeGLU)},
    **{kind.__name__: functools.partial(kind, 64) for kind in (nn.Bias, nn.LayerNorm, nn.RMSNorm)},
    "ConstantScale": lambda: nn.ConstantScale(0.3),
    "AddExtraInput": nn.AddExtraInput,
}
"""The operations that are held to Transformer Engine's tolerances under each recipe, alone and after a linear layer."""
UNFUSED = ("Bias", "LayerNorm", "RMSNorm")
"""No rule joins these to a linear layer that has a bias."""
PRODUCTS = ("SReLU", "ScaledSReLU", "GEGLU", "QGEGLU", "ReGLU", "SReGLU")
PRODUCTS += ("SwiGLU", "ClampedSwiGLU", "ScaledSwiGLU", "ScaledClampedQGeGLU")
OUT_OF_REACH = [
    *itertools.product(PRODUCTS, ["fp16"], ["plain"]),
    *itertools.product(["L2Normalization", "LayerNorm", "RMSNorm"], ["fp16", "bf16"], ["plain"]),
    *itertools.product(["LayerNorm"], DTYPES, [name for name in RECIPES if name != "plain"]),
]
"""The cases that miss after a linear layer even in exact arithmetic, as the layer's operands and result are rounded."""
BY_CHANCE = [*itertools.product(["SReGLU", "RMSNorm", "Dropout"], DTYPES, ["nvfp4"])]
"""The cases in which exact arithmetic on the layer's FP4 operands misses for some draws of the inputs."""


class Rounded(torch.nn.Module):
    """Rounds a value and its gradient to a dtype, as they are between two operations."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        return x.to(self.dtype).double()


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def on(*names):
    return pytest.mark.parametrize("backend", names, indirect=True)


def cases(*axes, default):
    """The whole grid, of which only the `default` cases are not long."""
    return [each if each in default else long(*each) for each in itertools.product(*axes)]


def seeded(function):
    def call(*inputs):
        torch.manual_seed(7)
        return function(*inputs)

    return call


def case(name, *shape, low=0.0, **place):
    """The operation, and its extra inputs for an input of this shape. A dropout gets the mask that `seeded` draws."""
    op = fill(GRID[name]().to(**place))
    if name == "Dropout":
        op.mask = seeded(op)(torch.ones(shape, **place)) != 0
    return op, [grid(*(shape if name == "AddExtraInput" else shape[:-1]), low=low, **place)] * op.num_extra_inputs


def gradient_for(model, inputs):
    with torch.no_grad():
        y = model(*inputs)
    return grid(*y.shape, device=y.device, dtype=y.dtype)


def expect_each_element(actual, expected, rtol, atol):
    torch.testing.assert_close([each.double().cpu() for each in actual], expected, rtol=rtol, atol=atol)


@on("aten", "cuda")
@pytest.mark.parametrize(
    ("name", "dtype", "recipe"), cases(GRID, DTYPES, RECIPES, default=[(name, "fp32", "plain") for name in OPS])
)
def test_alone(device, name, dtype, recipe):
    """Under a recipe the input and its gradient are quantised, and the reference starts from the rounded input.

    Stochastic rounding may move one element by half its size, so it is off.
    """
    chosen = nn.NVFP4BlockScaling(disable_stochastic_rounding=True) if recipe == "nvfp4" else RECIPES[recipe]
    place = {"device": device, "dtype": DTYPES[dtype]}
    op, extras = case(name, 2, 16, 64, low=-1, **place)
    x = grid(2, 16, 64, low=-1, **place)
    model, dy = nn.Sequential(nn.Quantize(backward=True), op), gradient_for(op, [x, *extras])
    with under(chosen), torch.no_grad():
        x = nn.maybe_dequantize(model[0](x))
    actual = trained(model, [x, *extras], dy, chosen, seeded(model))
    rtol, atol, _ = (1.3e-6, 1e-5, 0) if (dtype, recipe) == ("fp32", "plain") else tolerances(recipe, place["dtype"])
    expect_each_element(actual, reference(model, [x, *extras], dy), rtol, atol)


def after_a_linear_layer(name, **place):
    op, extras = case(name, 2, 16, 64, **place)
    model = nn.Sequential(fill(nn.Linear(32, 64, **place), high=0.25), op)
    inputs = [grid(2, 16, 32, **place), *extras]
    return model, inputs, gradient_for(model, inputs)


@on("aten", "cuda")
@pytest.mark.parametrize(
    ("name", "dtype", "recipe"),
    cases(GRID, DTYPES, RECIPES, default=[("ReLU", "bf16", "delayed"), ("Dropout", "bf16", "plain")]),
)
def test_after_a_linear_layer(request, device, name, dtype, recipe):
    model, inputs, dy = after_a_linear_layer(name, device=device, dtype=DTYPES[dtype])
    actual = trained(model, inputs, dy, RECIPES[recipe], seeded(model))
    with under(RECIPES[recipe]), gemm.backend("aten"):
        assert len(nn.explain(model, *inputs).windows) == (2 if name in UNFUSED else 1)
    if (name, dtype, recipe) in (*OUT_OF_REACH, *BY_CHANCE):  # Each device draws other numbers for NVFP4.
        reason = "exact arithmetic misses too"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=recipe != "nvfp4"))
    expect_each_element(actual, reference(model, inputs, dy), *tolerances(recipe, DTYPES[dtype])[:2])


@on("aten", long("cpu"), long("emulator"), "cuda")
@pytest.mark.parametrize(
    ("name", "dtype", "recipe"), [each if each[0] == "SReGLU" else long(*each) for each in OUT_OF_REACH]
)
def test_a_miss_after_a_linear_layer_comes_only_from_the_formats(device, name, dtype, recipe):
    """FP64 that rounds only to the layer's formats misses the tolerance, and our results agree with it."""
    model, inputs, dy = after_a_linear_layer(name, device=device, dtype=DTYPES[dtype])
    rtol, atol, whole = tolerances(recipe, DTYPES[dtype])
    chosen = RECIPES[recipe]
    if recipe == "nvfp4":  # The reference draws no random numbers.
        chosen = nn.NVFP4BlockScaling(disable_rht=True, disable_stochastic_rounding=True)
    best = reference(nn.Sequential(model[0], Rounded(DTYPES[dtype]), model[1]), inputs, dy, chosen)
    with pytest.raises(AssertionError, match="not close"):
        expect_each_element([each.to(DTYPES[dtype]) for each in best], reference(model, inputs, dy), rtol, atol)
    actual = trained(model, inputs, dy, chosen)
    if name in UNFUSED:  # In a norm's gradient, one near-tie that is rounded the other way can exceed atol.
        expect_near(actual, best, whole)
    else:
        expect_each_element(actual, best, rtol, atol)


def mlp(name, rows=40, width=128, **place):
    """The operation between two linear layers, with random values of both signs."""
    op, extras = case(name, rows, width, **place)
    features = op(torch.ones(rows, width, **place), *extras).shape[-1]
    model = nn.Sequential(nn.Linear(width, width, **place), op, nn.Linear(features, width, **place))
    inputs = [torch.randn(rows, width, **place), *extras]
    return model, inputs, torch.randn_like(gradient_for(model, inputs))


@on("emulator", "cuda")
@pytest.mark.parametrize(("name", "recipe"), cases(OPS, ["plain", "block"], default=[]))
def test_the_kernels_agree_with_aten(device, name, recipe):
    with gemm.backend("aten"):
        model, inputs, dy = mlp(name, device=device, dtype=BF16)
        expected = trained(model, inputs, dy, RECIPES[recipe], seeded(model))
    # FP8 tensor cores add with fewer bits. Each sign that this flips before a ReLU moves a gradient by 2% of its norm.
    bound = 0.04 if (name, recipe) == ("ReLU", "block") else 0.02
    expect_near(trained(model, inputs, dy, RECIPES[recipe], seeded(model)), expected, bound)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in OPS if name not in ("L2Normalization", "Reshape", "Identity")])
def test_both_passes_run_in_the_epilogues_of_gemms(name):
    """The other kernels quantise the input, the output's gradient and the transposed weights."""
    with gemm.backend("aten"):
        model, (x, *extras), _ = mlp(name, 256, 256, device="cpu", dtype=BF16)
        nn.quantize_weights(model, RECIPES["block"])
    with gemm.backend("cuda"), under(RECIPES["block"]):
        (report,) = nn.explain(model.requires_grad_(False), x.requires_grad_(), *extras).windows
    for each, of_weights in ((report.forward, ["block_quantize"] * 2), (report.backward, [])):
        assert [kernel.scheduler for kernel in each.kernels] == ["inner", "matmul", "matmul", *of_weights]
        assert not each.fallbacks


@pytest.mark.parametrize(("name", "recipe"), cases(OPS, ["plain", "delayed", "block"], default=[]))
def test_under_torch_compile_and_checkpoint(anywhere, name, recipe):
    def results(wrap):
        torch.manual_seed(0)
        model, inputs, dy = mlp(name, 8, 32, device=anywhere)
        return trained(model, inputs, dy, RECIPES[recipe], seeded(wrap(model)))

    def checkpointed(model):
        return lambda *inputs: nn.checkpoint(model, *inputs)

    eager, in_graph = results(lambda model: model), results(lambda model: compiled(model, anywhere))
    expect_same(results(checkpointed), eager)
    expect_near(results(lambda model: compiled(checkpointed(model), anywhere)), in_graph, 1e-5)
    if name != "Dropout":  # A graph draws other numbers than eager.
        expect_near(in_graph, eager, 1e-5 if recipe == "plain" else 5e-3)


@pytest.mark.parametrize("compiler", [None, "fusion", long("aot_eager"), long("inductor")])
def test_dropout_draws_a_new_mask_each_time_and_repeats_it_for_the_gradient(anywhere, compiler):
    op, x = nn.Dropout(0.25), torch.ones(64, 64, device=anywhere)

    def twice(x):
        return torch.stack([op(x), op(x)])

    call = compiled(twice, anywhere, compiler) if compiler else twice
    (y, dx), (again, _) = (trained(op, [x], torch.stack([x, x * 4]), call=call) for _ in range(2))
    expect_near([y.unique(), dx], [torch.tensor([0, 4 / 3]), y[0] + y[1] * 4], 1e-6)
    for other, chance in ((x, 1 / 4), (y[1], 3 / 8), (again[0], 3 / 8)):
        assert ((y[0] == 0) != (other == 0)).float().mean().item() == pytest.approx(chance, abs=0.04)


def test_dropout_at_its_limits_and_what_it_saves(anywhere):
    x, saved = torch.randn(16, 16, device=anywhere), []
    assert nn.Dropout(0.5).eval()(x) is x
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        expect_same(trained(nn.Dropout(0), [x], x), [x, x])
    assert [each.shape for each in saved] == [()]
    assert not any(each.any() for each in trained(nn.Dropout(1), [x], x))


def heads(**place):
    """Rows are split into heads and joined again, and then pairs of rows are joined."""
    return nn.Sequential(
        *(nn.Reshape((-1, 8)), nn.Linear(8, 12, **place), nn.Reshape((-1, 3, 4)), nn.L2Normalization()),
        *(nn.Reshape((-1, 24)), nn.Linear(24, 6, **place), nn.Identity(), nn.AddExtraInput(), nn.Reshape([-1])),
    )


@pytest.mark.parametrize(
    ("backend", "compiles"),
    [("aten", False), long("aten", True), long("cpu", False), long("emulator", False), ("cuda", False), ("cuda", True)],
    indirect=["backend"],
)
def test_reshapes_inside_a_fusion_group(device, compiles):
    model = heads(device=device)
    call = compiled(model, device, dynamic=True) if compiles else model
    for rows in (5, 7):
        inputs, dy = [torch.randn(rows, size, device=device) for size in (16, 6)], torch.randn(rows * 6, device=device)
        expect_near(trained(model, inputs, dy, call=call), reference(model, inputs, dy), 1e-5)
    with gemm.backend("aten"):
        assert len(nn.explain(model, *inputs).windows) == 1


@pytest.mark.parametrize("backend", [long("emulator"), "cuda"], indirect=True)
@pytest.mark.parametrize("recipe", ["plain", "block"])
def test_heads_are_normalised_after_a_projection(device, recipe):
    layer = nn.Linear(128, 256, device=device, dtype=BF16)
    model = nn.Sequential(layer, nn.Reshape((-1, 2, 128)), nn.L2Normalization(), nn.Reshape((-1, 256)), nn.Quantize())
    x, dy = (torch.randn(70, size, device=device, dtype=BF16) for size in (128, 256))
    expect_near(
        trained(model, [x], dy, RECIPES[recipe]), reference(model, [x], dy), 0.01 if recipe == "plain" else 0.08
    )


def test_a_reshape_alone_is_a_view():
    x = torch.arange(6)
    assert nn.Sequential(nn.Identity(), nn.Reshape((2, -1)))(x)._base is x


def test_split_sizes_are_checked_on_both_sides_of_a_reshape():
    first, second = (nn.GroupedLinear(2, size, 8, device="cpu") for size in (8, 4))
    step = compiled(nn.Sequential(first, nn.ReLU(), nn.Reshape((-1, 4)), second), torch.device("cpu"), "aot_eager")
    with gemm.backend("aten"), torch.no_grad(), pytest.raises(RuntimeError, match="must add up to its input's rows"):
        step(torch.ones(4, 8), splits := torch.tensor([1, 3]), splits)


@pytest.mark.parametrize("recipe", ["plain", "current", long("block")])
@pytest.mark.parametrize("compiles", [False, long(True)])
def test_0d_inputs(anywhere, recipe, compiles):
    ops = nn.SiLU(), nn.ScaledSReLU(), nn.ConstantScale(3), nn.AddExtraInput(), nn.Quantize(backward=True)
    model, (dy, *inputs) = nn.Sequential(nn.Quantize(backward=True), *ops), grid(4, low=0.5, device=anywhere)
    actual = trained(model, inputs, dy, RECIPES[recipe], compiled(model, anywhere) if compiles else None)
    expect_near(actual, reference(model, inputs, dy), 0.07 if recipe == "block" else 1e-5)


@pytest.mark.parametrize("kind", [nn.ReLU, nn.SReLU])
def test_a_rectifier_hides_no_nan_and_has_no_slope_at_zero(anywhere, kind):
    x = torch.tensor([torch.nan, -torch.inf, 0], device=anywhere)
    y, dx = trained(kind(), [x], torch.ones_like(x))
    assert y[0].isnan() and not y[1:].any() and not dx[1:].any()


@pytest.mark.parametrize("kind", [nn.ScaledSReLU, long(nn.ScaledSwiGLU), long(nn.ScaledClampedQGeGLU)])
def test_a_recomputed_activation_is_not_saved(anywhere, kind):
    def run(recomputes):
        torch.manual_seed(0)
        first, second = (nn.GroupedLinear(2, *sizes, device=anywhere) for sizes in ((8, 32), (width, 8)))
        model, saved = nn.Sequential(first, kind(activation_recompute_in_mlp=recomputes), second), []
        x, splits = torch.randn(10, 8, device=anywhere), torch.tensor([3, 7], device=anywhere)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            return trained(model, [x, splits, x[:, 0], splits], x), sum(each.numel() for each in saved)

    width = 32 if kind is nn.ScaledSReLU else 16
    (expected, all_saved), (actual, fewer) = run(False), run(True)
    expect_near(actual, expected, 1e-6)
    assert all_saved - fewer == 10 * width


@pytest.mark.parametrize("compiler", [None, long("fusion"), long("aot_eager")])
@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_sum_in_place_lands_in_the_extra_input(anywhere, compiler, is_leaf):
    layer = nn.Linear(8, 8, device=anywhere, dtype=BF16)
    model = nn.Sequential(layer, nn.AddExtraInput(in_place=True))
    x, source, dy = torch.randn(3, 8, 8, device=anywhere)
    expected, source = reference(model, [x, source.T], dy), source.clone().T.requires_grad_()
    residual = source if is_leaf else source * 1
    y = (compiled(model, anywhere, compiler) if compiler else model)(x.requires_grad_(), residual)
    assert (compiler or y.data_ptr() == residual.data_ptr()) and y.dtype == torch.float32
    expect_near([y, *torch.autograd.grad(y, [x, source, *layer.parameters()], dy)], expected, 0.01)
    expect_same(residual, y)


def test_a_sum_in_place_into_a_saved_tensor_is_caught(anywhere):
    x = torch.randn(4, 8, device=anywhere)
    y = nn.Sequential(nn.Linear(8, 8, device=anywhere), nn.AddExtraInput(in_place=True))(x, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_extra_output_in_place_gives_the_same_gradient():
    x, dy = torch.randn(2, 4, 8)
    outputs = nn.MakeExtraOutput(in_place=True)(x.requires_grad_())
    expect_same(torch.autograd.grad(outputs, x, [dy, dy])[0], dy * 2)


@pytest.mark.parametrize("name", ["current", *(long(name) for name in ("delayed", "block", "mxfp8"))])
def test_quantize_gives_a_quantised_gradient(anywhere, name):
    x, dy = torch.randn(2, 2, 3, 40, device=anywhere)
    _, dx = trained(nn.Quantize(False, True), [x], dy, RECIPES[name])
    assert nn.is_quantized_tensor(dx)
    expect_near([dx], [rounded(dy.cpu().flatten(0, 1), RECIPES[name], "gradient").view(dy.shape)], 1e-6)


@pytest.mark.parametrize("reader", ["torch", "fusion.nn", long("compiled")])
def test_any_backward_pass_reads_a_quantised_gradient(anywhere, reader):
    def plain(x):
        return (x.T @ x).T[1:].sin().t().flatten(0)[:12].view(3, 4) + 1

    function = {"torch": plain, "fusion.nn": nn.SiLU(), "compiled": compiled(plain, anywhere)}[reader]
    x, dy = torch.randn(2, 3, 4, device=anywhere)
    quantized = nn.Quantizer(RECIPES["current"], "gradient")(dy)
    expect_near(*(trained(nn.Identity(), [x], each, call=function) for each in (quantized, quantized + 0)), 1e-5)


@pytest.mark.parametrize("source", ["parameter", "view", "reentrant checkpoint"])
def test_gradients_for_a_parameter_or_through_a_view_add_up_without_more_rounding(anywhere, source):
    x, *gradients = torch.randn(3, 3, 4, device=anywhere)
    leaf = torch.nn.Parameter(x) if source == "parameter" else x.flatten().requires_grad_()
    op = nn.Quantize(False, True)
    if source == "reentrant checkpoint":
        op = functools.partial(torch.utils.checkpoint.checkpoint, op, use_reentrant=True)
    for dy in gradients:
        with under(RECIPES["current"]):
            op(leaf if source == "parameter" else leaf.view(3, 4)).backward(dy)
    expected = sum(rounded(dy.cpu(), RECIPES["current"], "gradient") for dy in gradients)
    expect_near([leaf.grad.view(3, 4)], [expected], 1e-6)


def test_a_leaf_adds_up_quantised_gradients(anywhere):
    x = torch.randn(4, 8, device=anywhere, requires_grad=True)
    for _ in range(2):
        with under(RECIPES["current"]):
            nn.Quantize(False, True)(x).backward(x.detach())
    expect_near([x.grad], [x.detach() * 2], 0.1)
    (optimizer := torch.optim.AdamW([x])).step()
    optimizer.zero_grad(set_to_none=False)
    assert not x.grad.any()


def test_fused_and_unfused_dropout_draw_alike(anywhere):
    model = nn.Sequential(nn.Linear(8, 8, device=anywhere), nn.Dropout(0.5), nn.AddExtraInput(), nn.Dropout(0.1))
    x = torch.randn(5, 8, device=anywhere)
    fused, unfused = (trained(model, [x, x], x, call=seeded(call)) for call in (model, one_by_one(model)))
    expect_near(fused, unfused, 1e-6)
