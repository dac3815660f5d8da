"""Transformer Engine's quantiser classes, and the arguments of recipes."""

import copy
import pickle
import types

import pytest
import torch
import torch.distributed as dist
from layers import RECIPES, expect_near, expect_same, rounded, trained

from fusion import nn
from fusion.backends.cuda import driver
from fusion.backends.cuda.backend import why_unsupported

E4M3, E5M2 = nn.DType.kFloat8E4M3, nn.DType.kFloat8E5M2
BOTH = {"rowwise": True, "columnwise": True}


def scalar(value, device):
    return torch.full((1,), float(value), device=device)


QUANTIZERS = {
    ("delayed", "input"): lambda device: nn.Float8Quantizer(scalar(1, device), scalar(0, device), E4M3),
    ("current", "input"): lambda device: nn.Float8CurrentScalingQuantizer(torch.float8_e4m3fn, device),
    ("current", "gradient"): lambda device: nn.Float8CurrentScalingQuantizer(E5M2, device),
    ("block", "input"): lambda _: nn.Float8BlockQuantizer(E4M3, **BOTH, block_scaling_dim=1),
    ("block", "weight"): lambda _: nn.Float8BlockQuantizer(E4M3, **BOTH),
    ("mxfp8", "input"): lambda _: nn.MXFP8Quantizer(E4M3),
    ("nvfp4", "input"): lambda _: nn.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True),
    ("nvfp4", "weight"): lambda _: nn.NVFP4Quantizer(with_2d_quantization=True),
}


@pytest.mark.parametrize(("name", "role"), QUANTIZERS)
def test_a_quantiser_rounds_as_its_recipe_does(anywhere, name, role):
    x, quantizer = torch.randn(20, 160, device=anywhere) * 3, QUANTIZERS[name, role](anywhere)
    q, empty = quantizer(x), quantizer.make_empty(x.shape, device=anywhere)
    assert isinstance(quantizer, nn.Quantizer) and quantizer.quantize(x, out=empty) is empty
    assert q.encoding == nn.Quantizer(RECIPES[name], role, columnwise=True).encoding()
    expect_near([q.dequantize(), empty.dequantize()], [rounded(x.cpu(), RECIPES[name], role)] * 2, 1e-6)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
@pytest.mark.parametrize("name", ["delayed", "current", "block", "mxfp8"])
def test_a_layer_reads_a_quantisers_result_as_it_is(device, name):
    op, x = nn.BasicLinear(160, 160, device=device), torch.randn(70, 160, device=device)
    quantizer, twin = QUANTIZERS[name, "input"](device), pickle.loads(pickle.dumps(op))
    expect_same(trained(op, [x], x, RECIPES[name], lambda x: op(quantizer(x))), trained(twin, [x], x, RECIPES[name]))


def test_the_callers_scale_is_used_and_its_amax_raised(anywhere):
    quantizer = nn.Float8Quantizer(scalar(64, anywhere), scalar(3, anywhere)[0], E4M3)
    x = torch.tensor([[1.0, -8]], device=anywhere)
    assert quantizer(x / 8).tolist() == [[0.125, -1]] and quantizer.amax == 3
    assert (q := quantizer(x)).tolist() == [[1, -7]] and quantizer.amax == 8
    quantizer.scale.fill_(2)
    assert quantizer.update_quantized(x, q, noop_flag=scalar(1, anywhere)).tolist() == [[1, -7]]
    assert quantizer.update_quantized(x, q, noop_flag=scalar(0, anywhere)).tolist() == [[1, -8]]
    quantizer.calibrate(x / 4)
    assert quantizer.amax == 2


@pytest.mark.parametrize(
    ("options", "amax", "scale"),
    [
        ({}, 2, 224),
        ({"force_pow_2_scales": True}, 2, 128),
        ({"amax_epsilon": 4.0}, 2, 112),
        ({"use_existing_amax": True}, 7, 64),
    ],
)
def test_current_scaling_honours_its_options(anywhere, options, amax, scale):
    quantizer = nn.Float8CurrentScalingQuantizer(E4M3, anywhere, amax=scalar(7, anywhere), **options)
    values = quantizer(torch.tensor([[-2, torch.inf]], device=anywhere)).arrays[0].float()
    assert (quantizer.amax, quantizer.scale, values[0, 0]) == (amax, scale, -2 * scale) and values[0, 1].isnan()


@pytest.mark.parametrize("name", ["current", "nvfp4"])
def test_a_reduced_amax_gives_a_shard_the_values_that_it_has_in_the_whole(anywhere, monkeypatch, name):
    x, quantizer = torch.randn(32, 32, device=anywhere), QUANTIZERS[name, "input"](anywhere)
    x[-1, -1], quantizer.with_rht = 50, False
    expected = quantizer(x).dequantize()[:16]
    monkeypatch.setattr(dist, "all_reduce", lambda amax, op, group: amax.clamp_(min=group))
    quantizer.with_amax_reduction, quantizer.amax_reduction_group = True, 50
    expect_same(quantizer.copy()(x[:16]).dequantize(), expected)


def test_usage_can_change():
    quantizer = nn.MXFP8Quantizer(E4M3)
    (twin := quantizer.copy()).set_usage(columnwise=False)
    assert twin.get_usages() == {"rowwise": True, "columnwise": False}
    assert quantizer.encoding().has_columnwise and not twin.encoding().has_columnwise


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.DelayedScaling(fp8_dpa=True), "fp8_dpa must be False"),
        (lambda: nn.Float8CurrentScaling(fp8_mha=True), "fp8_mha must be False"),
        (lambda: nn.Float8BlockScaling(fp8_dpa=True), "fp8_dpa must be False"),
        (lambda: nn.NVFP4BlockScaling(fp8_mha=True), "fp8_mha must be False"),
        (lambda: nn.MXFP8BlockScaling(backward_override="dequantized"), "backward_override must be None"),
        (lambda: nn.NVFP4BlockScaling(fp4_format=nn.Format.E4M3), "fp4_format must be"),
        (lambda: nn.DelayedScaling(fp8_format=nn.Format.E2M1), "fp8_format must be"),
        (lambda: nn.Float8CurrentScaling(amax_epsilon=-1), "amax_epsilon must be"),
        (lambda: nn.MXFP8Quantizer(nn.DType.kFloat4E2M1), "must be DType.kFloat8E4M3 or DType.kFloat8E5M2"),
        (lambda: nn.MXFP8Quantizer(E4M3, rowwise=False), "rowwise=False needs"),
        (lambda: nn.Float8BlockQuantizer(E4M3, **BOTH, block_scaling_dim=3), "must be 1 or 2"),
        (lambda: nn.NVFP4Quantizer(with_rht=True), "needs with_post_rht_amax"),
        (lambda: nn.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True, with_random_sign_mask=False), "sign_mask"),
        (lambda: nn.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True, with_amax_reduction=True), "excludes"),
        (lambda: nn.Float8Quantizer(torch.ones(2), torch.ones(1), E4M3)(torch.ones(2, 2)), "of one element"),
        (lambda: nn.MXFP8Quantizer(E4M3).quantize(torch.ones(2, 2), dtype=torch.half), "has its input's dtype"),
        (lambda: nn.MXFP8Quantizer(E4M3).update_quantized(torch.ones(2), torch.ones(2)), "can only update"),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_recipes_take_what_megatron_passes():
    class Configured(nn.DelayedScaling):
        def __init__(self):
            super().__init__(margin=0, fp8_format=nn.Format.HYBRID, fp8_dpa=False, fp8_mha=False)

    assert Configured().schemes() == nn.get_default_recipe().schemes() and Configured().float8_per_tensor_scaling()
    assert (nn.Format.HYBRID.value.max_fwd, nn.Format.HYBRID.value.max_bwd) == (448, 57344)
    assert nn.Format(("Float8_e4m3fn", "Float8_e5m2")) is nn.Format.HYBRID  # As the first release pickled it.


def test_calibrating_updates_scales_without_gradients_even_while_quantising(anywhere):
    x, op = torch.full((2, 16), 2.0, device=anywhere), nn.Quantize()
    with torch.no_grad(), nn.autocast(calibrating=True):
        assert nn.is_quantized_tensor(op(x))
    assert op.scaling["input"].scale == 224


def test_availability_and_dummy_gradients():
    checks = nn.is_fp8_available, nn.is_mxfp8_available, nn.is_nvfp4_available, nn.is_bf16_available
    assert all(each() is True and each(return_reason=True) == (True, "") for each in checks)
    first = nn.get_dummy_wgrad([2, 3], torch.half).fill_(1)
    second = nn.get_dummy_wgrad([2, 3], torch.half, zero=True)
    assert (second.shape, second.dtype, second.data_ptr()) == ((2, 3), torch.half, first.data_ptr())
    assert not second.any()


@pytest.mark.parametrize(("major", "reason"), [(7, "sm_80"), (9, "cuda-bindings")])
def test_no_recipe_is_available_on_a_gpu_that_gets_no_kernels(monkeypatch, request, major, reason):
    gpu = types.SimpleNamespace(name="A GPU", major=major, minor=0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(driver, "has_bindings", lambda: False)
    why_unsupported.cache_clear()
    request.addfinalizer(why_unsupported.cache_clear)
    assert nn.is_fp8_available() is False and reason in nn.is_nvfp4_available(return_reason=True)[1]


def test_a_deep_copy_has_its_own_scale_and_the_same_process_group():
    quantizer = nn.Float8CurrentScalingQuantizer(torch.float8_e4m3fn, "cpu", amax_reduction_group=object())
    twin = copy.deepcopy(quantizer)
    assert twin.amax_reduction_group is quantizer.amax_reduction_group and twin.scale is not quantizer.scale
