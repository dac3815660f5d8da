"""An inf or a NaN reaches every result that depends on it, and no later scale."""

import copy

import pytest
import torch
from layers import RECIPES, expect_near, expect_same, expert_mlp, reference, trained, under
from support import long

from fusion import nn

QUANTISING = {name: recipe for name, recipe in RECIPES.items() if recipe is not None} | {
    "delayed E4M3": nn.DelayedScaling(fp8_format=nn.Format.E4M3),
    "current, powers of two": nn.Float8CurrentScaling(use_power_2_scales=True, amax_epsilon=1e-3),
    "block E5M2": nn.Float8BlockScaling(nn.Format.HYBRID, use_f32_scales=True),
    "mxfp8 E5M2": nn.MXFP8BlockScaling(fp8_format=nn.Format.HYBRID),
}


def check_each_place(device, recipe, grouped, width):
    """Plants each bad value in the input, a weight and the gradient. FP64 says which results it must reach."""
    place = {"device": device, "dtype": torch.bfloat16}
    model = expert_mlp(2, width, width, **place) if grouped else nn.Linear(width, width, **place)
    x, dy = torch.randn(2, 20, width, **place) * 1e-2
    splits = torch.tensor([7, 13], device=device)
    inputs = [x, *[splits, torch.rand(20, **place), splits] * grouped]
    for target in (x, next(model.parameters()).data, dy):
        for value in (torch.inf, -torch.inf, torch.nan):
            old, target[3, 5] = target[3, 5].clone(), value
            actual, expected = trained(model, inputs, dy, recipe), reference(model, inputs, dy)
            target[3, 5] = old
            for ours, exact in zip(actual, expected, strict=True):
                assert not ours.cpu()[~exact.isfinite()].isfinite().any()
                assert ours.isfinite().all() == exact.isfinite().all()


@pytest.mark.parametrize("name", QUANTISING)
@pytest.mark.parametrize("grouped", [False, True])
def test_inf_and_nan_reach_the_results(anywhere, name, grouped):
    check_each_place(anywhere, QUANTISING[name], grouped, 128 if anywhere.type == "cuda" else 32)


@pytest.mark.parametrize(
    ("backend", "name"),
    [long(backend, name) for backend in ("emulator", "cpu") for name in RECIPES if name != "plain"],
    indirect=["backend"],
)
def test_inf_and_nan_pass_through_the_kernels(device, name):
    check_each_place(device, RECIPES[name], True, 128)


@pytest.mark.parametrize("name", QUANTISING)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_one_bad_row_leaves_the_others_as_accurate(anywhere, name, value):
    x = torch.randn(4, 32, device=anywhere) * (1 if "delayed" in name else 1e-4)
    x[0, 0] = value
    found = nn.Quantizer(QUANTISING[name])(x).dequantize()
    assert found[0, 0].isnan()
    expect_near([found[1:]], [x[1:]], 0.15 if name == "nvfp4" else 0.05)


def test_a_gradient_scaler_skips_the_step_that_overflowed(anywhere):
    layer = nn.BasicLinear(32, 32, device=anywhere)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler(anywhere.type, 2.0**20)
    before = layer.weight.detach().clone()
    with nn.autocast(), torch.autocast(anywhere.type, torch.float16):
        y = layer(torch.randn(8, 32, device=anywhere))
    scaler.scale(y.float().sum()).backward()
    scaler.step(optimizer)
    expect_same(layer.weight.detach(), before)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_delayed_scaling_forgets_a_tensor_that_is_not_finite(anywhere, value):
    op, x = nn.Quantize(True, True), torch.randn(4, 32, device=anywhere)
    trained(op, [x], x, RECIPES["delayed"])
    twin, bad = copy.deepcopy(op), x * 1e30
    bad[0, 0] = value
    trained(op, [bad], bad, RECIPES["delayed"])
    for each, inputs in ((op, [x * 9, bad]), (twin, [x * 9])):
        with under(RECIPES["delayed"]):
            for given in inputs:
                each(given)
    expect_same(op.state_dict(), twin.state_dict())


def test_a_loaded_history_that_holds_nan_does_not_freeze_the_scale(anywhere):
    op, x = nn.Quantize(), torch.ones(4, 32, device=anywhere)
    trained(op, [x], x, RECIPES["delayed"])
    op.scaling["input"].past[-1] = torch.nan
    trained(op, [x * 4], x, RECIPES["delayed"])
    assert op.scaling["input"].scale.item() == 112
