"""Outputs and gradients against FP64."""

import pytest
import torch
from layers import RECIPES, expect_near, expert_mlp, fill, grid, one_by_one, reference, tolerances, trained
from support import long

from fusion import gemm, nn

BF16 = torch.bfloat16
SPLITS = [70, 0, 131, 3]
ROWS = sum(SPLITS)


def on(*names):
    return pytest.mark.parametrize("backend", names, indirect=True)


SIMPLE = {
    "LayerNorm": lambda **place: nn.LayerNorm(48, **place),
    "LayerNorm over two dims": lambda **place: nn.LayerNorm((5, 48), zero_centered_gamma=True, eps=0.3, **place),
    "RMSNorm": lambda **place: nn.RMSNorm(48, zero_centered_gamma=True, **place),
    "Bias": lambda **place: nn.Bias(48, **place),
    "GELU": lambda **place: nn.GELU(),
    "SwiGLU": lambda **place: nn.SwiGLU(),
    "ClampedSwiGLU": lambda **place: nn.ClampedSwiGLU(limit=0.75, glu_interleave_size=8),
    "ScaledSwiGLU": lambda **place: nn.ScaledSwiGLU(3),
    "ScaledClampedQGeGLU": lambda **place: nn.ScaledClampedQGeGLU(limit=0.5, alpha=2.0, glu_linear_offset=0.25),
    "ConstantScale": lambda **place: nn.ConstantScale(-0.3),
}


@on("aten", "cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
@pytest.mark.parametrize("name", SIMPLE)
def test_norms_and_activations(device, name, dtype):
    place = {"device": device, "dtype": dtype}
    op = fill(SIMPLE[name](**place))
    inputs = [grid(3, 5, 48, low=-1, **place), *[grid(3, 5, **place)] * op.num_extra_inputs]
    dy = grid(*op(*inputs).shape, **place)
    rtol = {torch.float32: 1.3e-6, torch.float16: 1e-3, BF16: 1.6e-2}[dtype]
    for actual, expected in zip(trained(op, inputs, dy), reference(op, inputs, dy), strict=True):
        assert actual.dtype == dtype
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=rtol, atol=1e-5)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("shape", [(5, 3), (6, 1), (1, 6), (2, 3, 4), (6,)])
def test_a_norm_takes_an_input_without_batch_dims(anywhere, kind, shape):
    model = fill(nn.Sequential(nn.GELU(), kind(shape, device=anywhere), nn.Bias(shape[-1], device=anywhere)))
    x, dy = torch.randn(2, *shape, device=anywhere)
    expect_near(trained(model, [x], dy), reference(model, [x], dy), 1e-5)


@on("aten", "cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("fused", [True, False])
def test_linear(device, name, dtype, fused):
    place = {"device": device, "dtype": dtype}
    op, x, dy = fill(nn.Linear(160, 96, **place)), grid(2, 80, 160, **place), grid(2, 80, 96, **place)
    actual, expected = trained(op, [x], dy, RECIPES[name], None if fused else one_by_one(op)), reference(op, [x], dy)
    rtol, atol, whole = tolerances(name, dtype)
    torch.testing.assert_close([each.cpu().double() for each in actual], expected, rtol=rtol, atol=atol)
    expect_near(actual, expected, whole)


@on("aten", "cuda")
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("grouped", [False, True])
def test_each_gemm_quantises_as_its_recipe_says(device, name, grouped):
    """Against a reference that rounds the same operands, so that a wrong block or format shows."""
    recipe = (
        nn.NVFP4BlockScaling(disable_rht=True, disable_stochastic_rounding=True) if name == "nvfp4" else RECIPES[name]
    )
    op = (
        nn.GroupedLinear(4, 144, 160, scale_bias=True, device=device) if grouped else nn.Linear(144, 160, device=device)
    )
    x, dy = (torch.randn(ROWS, size, device=device) * 2 ** torch.randn(size, device=device) for size in (144, 160))
    inputs = [x, *[torch.tensor(SPLITS, device=device), torch.rand(ROWS, device=device)] * grouped]
    bound = 2e-3 if device.type == "cuda" or name == "nvfp4" else 1e-5
    expect_near(trained(op, inputs, dy, recipe), reference(op, inputs, dy, recipe), bound)


def _expert_case(device, dtype=BF16, hidden=128, inner=128, **options):
    place = {"device": device, "dtype": dtype}
    mlp, splits = (
        fill(expert_mlp(4, hidden, inner, **place, **options), -0.25, 0.25),
        torch.tensor(SPLITS, device=device),
    )
    probs = grid(ROWS, **place)
    x, dy = (grid(ROWS, hidden, low=-0.25, high=0.25, **place) for _ in range(2))
    return mlp, [x, splits, probs, splits, *[probs] * mlp[2].scale_bias], dy


@on("aten", "cuda")
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"run": 32, "scale_bias": True, "single_grouped_weight": True, "single_grouped_bias": True}],
    ids=["halves", "interleaved"],
)
def test_expert_mlp(device, name, fused, options):
    mlp, inputs, dy = _expert_case(device, **options)
    actual, expected = (
        trained(mlp, inputs, dy, RECIPES[name], None if fused else one_by_one(mlp)),
        reference(mlp, inputs, dy),
    )
    loosening = 2 if name == "nvfp4" else 1
    wide = [each.cpu().double() for each in actual]
    torch.testing.assert_close(wide, expected, rtol=0.125 * loosening, atol=0.25 * loosening)
    expect_near(actual, expected, {"plain": 0.01, "nvfp4": 0.35}.get(name, 0.12))


@on("emulator", "cuda")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        long("plain", {"clamped": True, "bias": False}),
        ("block", {"scale_bias": True}),
        ("mxfp8", {"run": 32, "bias": False}),
    ],
)
def test_the_kernels_of_an_expert_mlp_agree_with_aten(device, name, options):
    mlp, inputs, dy = _expert_case(device, **options)
    actual = trained(mlp, inputs, dy, RECIPES[name])
    with gemm.backend("aten"):
        expect_near(actual, trained(mlp, inputs, dy, RECIPES[name]), 0.01)


def block(**place):
    ops = nn.RMSNorm(128, **place), nn.Linear(128, 256, **place), nn.SwiGLU(), nn.Linear(128, 128, **place)
    return nn.Sequential(*ops, nn.ConstantScale(0.5), nn.AddExtraInput())


@pytest.mark.parametrize(
    ("backend", "name"),
    [("cpu", "block"), ("emulator", "delayed"), *((each, name) for each in ("aten", "cuda") for name in RECIPES)],
    indirect=["backend"],
)
def test_a_transformer_mlp(device, name):
    model = block(device=device, dtype=BF16)
    x, dy = (torch.randn(2, 37, 128, device=device, dtype=BF16) for _ in range(2))
    bound = {"plain": 0.01, "nvfp4": 0.35}.get(name, 0.15)
    expect_near(trained(model, [x, x], dy, RECIPES[name]), reference(model, [x, x], dy), bound)


@pytest.mark.parametrize("name", RECIPES)
def test_no_rows(anywhere, name):
    mlp, splits = expert_mlp(2, 32, 32, device=anywhere), torch.zeros(2, dtype=torch.int32, device=anywhere)
    x = torch.empty(0, 32, device=anywhere)
    y, *gradients = trained(mlp, [x, splits, x[:, 0], splits], x, RECIPES[name])
    assert y.shape == (0, 32)
    assert not any(each.any() for each in gradients)


@pytest.mark.parametrize("op", [nn.GELU(cache_quantized_input=True), nn.SwiGLU(cache_quantized_input=True)], ids=str)
def test_an_activation_can_save_its_input_in_fp8(anywhere, op):
    x, saved = torch.randn(40, 64, device=anywhere), []
    dy = torch.randn_like(op(x))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        actual = trained(op, [x], dy)
    assert sum(each.nbytes for each in saved) == x.numel() + 4
    expected = reference(op, [x], dy)
    expect_near(actual[:1], expected[:1], 1e-5)
    expect_near(actual[1:], expected[1:], 0.05)


def test_stochastic_rounding_has_no_bias(anywhere):
    x = torch.randn(1, 32, device=anywhere).expand(4096, 32)
    draws = nn.Quantizer(nn.NVFP4BlockScaling(), "gradient")(x).dequantize()
    nearest = nn.Quantizer(nn.NVFP4BlockScaling())(x).dequantize()
    errors = [(each.mean(0) - x[0]).abs().median() for each in (draws, nearest)]
    assert errors[0] < errors[1] / 10


def test_torch_autocast_sets_the_dtype(anywhere):
    model, x = block(device=anywhere), torch.randn(9, 128, device=anywhere)
    with torch.autocast(anywhere.type, BF16):
        actual = trained(model, [x, x], x)
    assert [each.dtype for each in actual] == [BF16] + [torch.float32] * (len(actual) - 1)
    expect_near(actual, reference(model, [x, x], x), 0.015)
    assert model[0](x.half()).dtype == torch.float32
    assert nn.GELU()(x.half()).dtype == torch.float16
