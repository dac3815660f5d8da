"""The RNG tracker, and the small helpers."""

import pytest
import torch

from fusion import nn
from fusion.nn import utils


def test_a_fork_keeps_its_progress_and_restores_the_outer_state():
    device, tracker = utils.canonicalize_device(None), nn.CudaRNGStatesTracker()
    outer = torch.rand(3, device=device)
    torch.manual_seed(7)
    inner = [torch.rand(3, device=device) for _ in range(2)]
    torch.manual_seed(0)
    tracker.add("own", 7)
    for expected in inner:
        with pytest.raises(MemoryError), tracker.fork("own"):
            assert torch.rand(3, device=device).equal(expected)
            raise MemoryError
    assert torch.rand(3, device=device).equal(outer)
    for name, seed in (("own", 8), ("other", 7)):
        with pytest.raises(RuntimeError, match="already"):
            tracker.add(name, seed)
    with pytest.raises(KeyError, match="model-parallel-rng"), tracker.fork():
        pass
    for function, error in ((3, AssertionError), (object, AssertionError), (lambda: 1 / 0, RuntimeError)):
        with pytest.raises(error):
            nn.validate_rng_states_func(function)
    with pytest.raises(ValueError, match="context manager"):
        nn.validate_rng_states_func(lambda: tracker)


def test_initializers():
    x = torch.empty(100_000)
    assert (utils.init_method_constant(2)(x) == 2).all()
    assert utils.scaled_init_method_normal(1, 8)(x).std().item() == pytest.approx(0.25, rel=0.02)
    assert utils.get_default_init_method()(x).std().item() == pytest.approx(0.023, rel=0.02)


def test_sizes():
    assert (utils.divide(6, 3), utils.round_up_to_nearest_multiple(7, 4)) == (2, 8)
    assert [utils.check_dim_for_fp8_exec(torch.empty(x)) for x in ((8, 16), (8, 8), (2, 4, 16))] == [True, False, False]
    utils.assert_dim_for_fp8_exec(torch.empty(2, 4, 16))
    with pytest.raises(ValueError, match=r"shape \[4, 16\]"):
        utils.assert_dim_for_fp8_exec(torch.empty(4, 16))
    with pytest.raises(AssertionError, match="4 does not divide 6"):
        utils.split_tensor_along_dim(torch.empty(6), 0, 4)
    assert [x.stride() for x in utils.split_tensor_along_dim(torch.empty(2, 6), 1, 2, True)] == [(3, 1)] * 2


def test_tensors(capsys):
    x = torch.ones(3, requires_grad=True)
    with torch.no_grad():
        assert utils.requires_grad(None, utils.cast_if_needed(x, torch.half)) and not utils.requires_grad(None)
    assert utils.attention_mask_func(torch.ones(2), torch.tensor([True, False])).tolist() == [-10_000, 1]
    with pytest.raises(AssertionError, match="is a view"):
        utils.safely_set_viewless_tensor_data(x[:1], x)
    utils.compare_tensors(x, torch.tensor([1, 3.5, 1]))
    assert capsys.readouterr().out == "The largest error is 2.5, at [1]\n"
    utils.clear_tensor_data(None, x)
    assert x.untyped_storage().nbytes() == 0


def test_devices_and_ranges(monkeypatch):
    assert utils.devices_match("cpu", "cpu:0") and not utils.devices_match("cpu", "meta")
    with torch.autocast("cpu", torch.half):
        assert nn.maybe_autocast_dtype(device_type="cpu", default_dtype=torch.bfloat16) is torch.half
    assert nn.maybe_autocast_dtype(device_type="cpu") is torch.float32
    utils.nvtx_range_pop()
    monkeypatch.setenv("NVTE_NVTX_ENABLED", "1")
    utils.nvtx_range_push("outer")
    with pytest.raises(ValueError, match="is 'outer', not 'inner'"):
        utils.nvtx_range_pop("inner")
    utils.nvtx_range_pop("outer")
    with pytest.raises(RuntimeError, match="no NVTX range is open"):
        utils.nvtx_range_pop()
