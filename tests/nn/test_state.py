"""Delayed scaling, and state dicts."""

import copy
import io
import pathlib
import struct

import pytest
import torch
import torch.distributed.checkpoint as dcp
from layers import expect_near, expect_same, expert_mlp, trained, under
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from fusion import gemm, nn

SAMPLE = pathlib.Path(__file__).with_name("state_v1.pt")


def step(op, x, dy, recipe):
    trained(op, [x], dy, recipe)
    return op.scaling


@pytest.mark.parametrize(
    "algorithm", ["max", "most_recent", lambda history: history.sum(0)], ids=["max", "last", "own"]
)
def test_scales_follow_the_history(anywhere, algorithm):
    recipe = nn.DelayedScaling(margin=1, amax_history_len=3, amax_compute_algo=algorithm)
    op, ones = nn.BasicLinear(16, 16, device=anywhere), torch.ones(4, 16, device=anywhere)
    history = [0, 0, 0]
    for amax in (8, 2, 4, 1, 0.5):
        history[0] = amax
        largest = {"max": max(history), "most_recent": amax}.get(algorithm, sum(history))
        history = [0, history[2], amax]
        state = step(op, ones * -amax, ones * amax * 2, recipe)
        assert state["input"].amax_history.flatten().tolist() == history
        assert state["input"].scale.item() == pytest.approx(448 / largest / 2)
        assert state["gradient"].scale.item() == pytest.approx(57344 / largest / 4)


def test_a_cast_uses_the_old_scale_and_saturates(anywhere):
    op, x = nn.Quantize(), torch.full((2, 16), 2.0, device=anywhere)
    for given, expected in ((x, 2), (x * 4, 2), (x * 4, 8), (x * 0, 0), (x * 8, 8)):
        with under(nn.DelayedScaling(amax_history_len=1)):
            assert op(given).dequantize().flatten().tolist() == pytest.approx([expected] * 32)


def test_only_the_outermost_autocast_updates_and_only_with_gradients_on(anywhere):
    op, x = nn.BasicLinear(16, 16, device=anywhere), torch.full((2, 16), 2.0, device=anywhere)
    with torch.no_grad(), nn.autocast():
        op(x)
    with nn.fp8_autocast(False):
        with nn.autocast():
            op(x / 2)
        assert (op.scaling["input"].scale.item(), op.scaling["input"].amax.item()) == (1, 2)
        assert not nn.is_quantized_tensor(nn.Quantize()(x))
    assert (op.scaling["input"].scale.item(), op.scaling["input"].amax.item()) == (224, 0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_calibrating_learns_scales_and_quantises_nothing(anywhere, mode):
    op, x = nn.BasicLinear(16, 16, device=anywhere), torch.randn(5, 16, device=anywhere)
    with mode(), nn.autocast(enabled=False, calibrating=True):
        y = op(x)
    expect_same(y, op(x))
    assert op.scaling["input"].scale.item() == pytest.approx(448 / x.abs().max().item())
    assert step(op, x * 2, x, nn.DelayedScaling())["input"].scale.item() == pytest.approx(224 / x.abs().max().item())


def test_each_group_has_scales_of_its_own_and_an_empty_one_keeps_them(anywhere):
    op = nn.GroupedLinear(3, 16, 16, device=anywhere)
    x = torch.tensor([1.0, 2, 64], device=anywhere)[:, None].expand(3, 16)
    trained(op, [x, torch.tensor([2, 0, 1], device=anywhere)], x, nn.DelayedScaling())
    assert op.scaling["input"].scale.tolist() == [224, 1, 7]
    assert op.scaling["gradient"].scale.tolist() == [28672, 1, 896]


def test_a_failed_call_changes_no_state(anywhere):
    class Failing(torch.nn.Module):
        def forward(self, x):
            raise MemoryError

    first, x = nn.Linear(16, 16, device=anywhere), torch.randn(4, 16, device=anywhere)
    trained(first, [x], x, nn.DelayedScaling())
    before = copy.deepcopy(first.state_dict())
    for rest, error in (([nn.Linear(8, 8, device=anywhere)], ValueError), ([Failing()], MemoryError)):
        with pytest.raises(error), nn.autocast():
            nn.Sequential(first, *rest)(x * 9)
        expect_same(first.state_dict(), before)


def test_keys_are_transformer_engines():
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.GroupedLinear(2, 4, 4))
    assert list(model.state_dict()) == [
        *("0.weight", "0.bias", "0._extra_state"),
        *("1.basic_ops.0.weight", "1.basic_ops.0._extra_state", "1.basic_ops.1.bias", "1.basic_ops.1._extra_state"),
        *("2._extra_state", "3.weight0", "3.weight1", "3.bias0", "3.bias1", "3._extra_state"),
    ]
    assert all(x.shape == (0,) and x.dtype is torch.uint8 for key, x in model.state_dict().items() if "extra" in key)


def _model(device):
    ops = nn.RMSNorm(16, device=device), nn.Quantize(True, True), nn.Linear(16, 16, device=device)
    return nn.Sequential(*ops, *expert_mlp(2, 16, 16, device=device))


def _train(model, seeds, device):
    splits = torch.tensor([3, 5], device=device)
    for seed in seeds:
        x = (torch.randn(8, 16, generator=torch.Generator().manual_seed(seed)) * 2**-seed).to(device)
        gradients = trained(model, [x, splits, x[:, 0], splits], x, nn.DelayedScaling(amax_history_len=4))[3:]
        with torch.no_grad():
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter -= 0.1 * gradient
    return model.state_dict()


def test_a_reloaded_state_dict_resumes_bit_for_bit(anywhere):
    model, resumed, forgetful, file = _model(anywhere), _model(anywhere), _model(anywhere), io.BytesIO()
    torch.save(_train(model, range(3), anywhere), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(state)
    forgetful.load_state_dict({key: x[:0] if "extra" in key else x for key, x in state.items()})
    expected = _train(model, range(3, 6), anywhere)
    expect_same(_train(resumed, range(3, 6), anywhere), expected)
    assert not _train(forgetful, range(3, 6), anywhere)["3.weight0"].equal(expected["3.weight0"])


def _save_async(state, checkpoint_id):
    dcp.async_save(state, checkpoint_id=checkpoint_id).result()


def _save_async_with_writer(state, checkpoint_id):
    dcp.async_save(state, storage_writer=dcp.FileSystemWriter(checkpoint_id)).result()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("save", [dcp.save, _save_async, _save_async_with_writer])
@pytest.mark.parametrize(("saved_steps", "own_steps"), [(3, 0), (0, 2)])
def test_a_distributed_checkpoint_resumes_in_another_model(anywhere, tmp_path, save, saved_steps, own_steps):
    model, resumed = _model(anywhere), _model(anywhere)
    save({"model": _train(model, range(saved_steps), anywhere)}, checkpoint_id=tmp_path)
    _train(resumed, range(own_steps), anywhere)
    dcp.load(state := {"model": get_model_state_dict(resumed)}, checkpoint_id=tmp_path)
    set_model_state_dict(resumed, state["model"])
    expect_same(_train(resumed, range(3, 5), anywhere), _train(model, range(3, 5), anywhere))


def test_quantised_tensors_that_an_earlier_release_pickled_load_whole():
    """The file holds a `Quantizer`'s result for each of two recipes, with the values that it stood for."""
    saved = torch.load(SAMPLE.with_name("quantized_v1.pt"), weights_only=False)
    (delayed, _), (mxfp8, _) = saved["delayed"], saved["mxfp8"]
    for q, values in saved.values():
        expect_same([q.dequantize()], [values])
    assert mxfp8.encoding == nn.Quantizer(nn.MXFP8BlockScaling(), columnwise=True)(torch.ones(4, 32)).encoding
    meta, slot = nn.get_fp8_meta_from_fp8_tensor(delayed)
    assert meta["scaling_fwd"].scale[slot] == 1
    expect_near([meta["scaling_fwd"].amax_history[0, slot]], [saved["delayed"][1].abs().max()], 2**-4)


def test_a_model_and_quantizers_that_an_earlier_release_pickled_load_and_run():
    """The file holds the objects, an input, and what each made of that input on the aten back end."""
    saved = torch.load(SAMPLE.with_name("objects_v1.pt"), weights_only=False)
    x = saved["x"]
    with gemm.backend("aten"), torch.no_grad():
        expect_near([saved["model"](x, x)[0]], [saved["y"]], 2**-18)
        expect_same([each(x).dequantize() for each in saved["quantizers"]], saved["quantized"])


def test_the_sample_of_format_1_opens_whole():
    """It holds `_model` after `_train(model, range(3), "cpu")`."""
    state, model = torch.load(SAMPLE, weights_only=True), _model("cpu")
    model.load_state_dict(state)
    expect_same(model.state_dict(), state)
    gradients = model[5].scaling["gradient"]
    draws = [torch.randn(8, 16, generator=torch.Generator().manual_seed(seed)) * 2**-seed for seed in range(3)]
    seen = torch.tensor([[part.abs().max() for part in x.split([3, 5])] for x in draws])
    expect_near([gradients.amax_history, gradients.scale], [torch.cat([seen[:1] * 0, seen]), 57344 / seen[0]], 1e-6)


def test_the_sample_of_format_1_loads_into_quantised_weights(anywhere):
    state, plain = torch.load(SAMPLE, weights_only=True), _model(anywhere)
    with nn.quantized_model_init():
        model = _model(anywhere)
    for each in (model, plain):
        each.load_state_dict(state)
    nn.quantize_weights(plain, nn.DelayedScaling())
    expect_same(model.state_dict(), plain.state_dict())
    assert model[3].weight0.master is None and model[5].scaling["gradient"].past.any()


def test_format_2_is_as_documented(anywhere):
    with nn.quantized_model_init():
        op = nn.GroupedLinear(2, 16, 16, device=anywhere, dtype=torch.bfloat16)
    assert op.get_extra_state().numel() == 0
    op.weight1.data.add_(1)
    assert bytes(op.get_extra_state().tolist()) == b"FUSN" + struct.pack("<II IIQ IIQ", 2, 2, 0, 0, 0, 1, 0, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:-4], "is damaged"),
        (lambda x: x[:10], "is damaged"),
        (lambda x: torch.cat([x, x[:4]]), "is damaged"),
        (lambda x: x.flip(0), "was not saved by fusion.nn"),
        (lambda x: x.index_fill(0, torch.tensor(4), 3), "has format 3, but this release reads up to 2"),
        (lambda x: x.index_fill(0, torch.tensor(4), 2), "is damaged"),
        (lambda x: x.float(), "must be a uint8 tensor"),
    ],
)
def test_bad_extra_state_is_refused_and_changes_nothing(change, message):
    state, model = torch.load(SAMPLE, weights_only=True), _model("cpu")
    model.load_state_dict(state)
    with pytest.raises(ValueError, match=f"_extra_state of GroupedLinear {message}"):
        model[3].set_extra_state(change(state["5._extra_state"]))
    expect_same(model.state_dict(), state)


def test_scaling_state_stays_fp32_and_follows_the_module(anywhere):
    op = nn.BasicLinear(16, 16, device="meta").to_empty(device=anywhere).bfloat16()
    op.reset_parameters()
    x = torch.full((2, 16), 3.0, device=anywhere, dtype=torch.bfloat16)
    assert step(op, x, x, nn.DelayedScaling())["input"].scale.item() == pytest.approx(448 / 3, rel=1e-6)
