"""Ops that only some families of models use: `histc` in routers, weight norms in speech, `grid_sample` in detection."""

import math

import pytest
import torch
from compiled import check, table
from support import long

on_kernels = pytest.mark.parametrize("backend", ["cpu", long("emulator"), "cuda"], indirect=True)
MODES = [
    (mode, padding) for mode in ("bilinear", "nearest", "bicubic") for padding in ("zeros", "border", "reflection")
]


@pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
def test_a_histogram_has_eagers_edges_and_drops_what_is_outside(backend):
    x = torch.cat([torch.arange(-2.0, 10), torch.randn(187) * 4, torch.tensor([math.nan, math.inf])]).view(3, -1).t()
    check(backend, table("x.histc(8, 0, 7); x.histc(700, -1.5, 5.25); x[:0].histc(3, 0, 1)"), {"x": x})


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_gpu_counts_integers(backend):
    x = torch.randint(-3, 70, (5000,), dtype=torch.int32)
    check(backend, table("x.histc(64, 0, 63); x.long().histc(7, -1, 50); x.histc(600, 0, 63)"), {"x": x})


@on_kernels
def test_a_histogram_over_the_range_of_its_data_runs_in_aten(backend):
    check(backend, ["x.histc(5)"], {"x": torch.randn(9)}, falls_back=["aten.histc.default"])


@on_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, long(torch.float32)])
def test_a_weight_norm_trains_in_kernels(backend, dtype):
    shapes = {"v": (4, 3, 5), "first": (4, 1, 1), "last": (1, 1, 5)}
    inputs = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    check(backend, table("torch._weight_norm(v, first, 0); torch._weight_norm(v, last, 2)"), inputs, backward=True)


def image_and_grid(height, width):
    """The grid reaches beyond the image, far enough to be reflected twice."""
    return {"x": torch.randn(2, height, width, 3).permute(0, 3, 1, 2), "grid": torch.randn(2, 4, 7, 2) * 1.5}


@on_kernels
@pytest.mark.parametrize(("mode", "padding"), [MODES[0], *(long(*each) for each in MODES[1:])])
@pytest.mark.parametrize("align_corners", [False, long(True)])
def test_grid_sample_trains_in_kernels(backend, monkeypatch, mode, padding, align_corners):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Torch gives one of these cases to cuDNN.
    case = f"F.grid_sample(x, grid, {mode!r}, {padding!r}, {align_corners})"
    check(backend, [case], image_and_grid(5, 6), backward=True)


@pytest.mark.long
@on_kernels
def test_grid_sample_takes_dynamic_sizes(backend):
    case = "F.grid_sample(x, grid, padding_mode='reflection', align_corners=True)"
    check(backend, [case], image_and_grid(5, 6), image_and_grid(9, 8), backward=True)
