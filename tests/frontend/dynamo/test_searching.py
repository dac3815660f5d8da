"""Binary searches, `repeat_interleave` and `logcumsumexp`."""

import math

import pytest
import torch
from compiled import check, compiled, table

import fusion

on_generating_backends = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)

CASES = table("""
    torch.bucketize(x, edges); torch.bucketize(x.t(), edges, right=True, out_int32=True); torch.bucketize(0.5, edges)
    torch.searchsorted(rows, x, side="right"); torch.searchsorted(shuffled, x, sorter=order)
    torch.bucketize(counts, edges.bfloat16() * 2); x.repeat_interleave(3, 1)
    x.repeat_interleave(counts, 0, output_size=2 * len(counts))
""")


def tensors(length=5, width=6):
    """The values have ties with the boundaries, infinities and NaN."""
    x, shuffled = torch.randint(-8, 9, (length, 7)) / 2, torch.randint(-6, 7, (length, width)) / 2
    x[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    rows, order = shuffled.sort()
    counts = torch.randint(1, length, (2 * length,)).bincount(minlength=length)
    return {"x": x, "edges": rows[0].clone(), "rows": rows, "shuffled": shuffled, "order": order, "counts": counts}


@pytest.mark.filterwarnings("ignore:torch.searchsorted")
@pytest.mark.parametrize(
    "backend", ["aten", "cpu", pytest.param("emulator", marks=pytest.mark.long), "cuda"], indirect=True
)
def test_searches_agree_with_eager(backend):
    check(backend, CASES, tensors())


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_one_graph_searches_any_number_of_boundaries(backend):
    later = [tensors(width=width) for width in (2, 15, 16, 255)]
    check(backend, ["torch.searchsorted(rows, x)"], tensors(), *later)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_each_number_of_boundaries_has_its_own_probes(backend):
    x = torch.arange(-2, 20) / 2
    found = compiled(lambda x, edges: [torch.bucketize(x, edges[:n]) for n in range(10)], backend)(x, torch.arange(9.0))
    assert [each.tolist() for each in found] == [x.ceil().clamp(0, n).tolist() for n in range(10)]


def test_a_search_is_logarithmic_and_fuses():
    report = fusion.explain(lambda x, edges: torch.bucketize(x * 2, edges).sum(1), torch.ones(8, 64), torch.ones(4095))
    (kernel,) = report.kernels
    assert not report.fallbacks and kernel.source.count(">= t") == 12


def test_positions_are_searched_once_for_a_whole_row():
    def repeat(x, counts):
        return x.repeat_interleave(counts, 0, output_size=128)

    report = fusion.explain(repeat, torch.ones(64, 256), torch.full((64,), 2), backend="cuda")
    assert [kernel.scheduler for kernel in report.kernels] == ["scan", "pointwise", "pointwise"]


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize(("counts", "message"), [([2, -1, 3], "negative"), ([1, 1, 1], "size")])
def test_bad_counts_are_refused(backend, counts, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(lambda counts: torch.repeat_interleave(counts, output_size=4), backend)(torch.tensor(counts))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_size_that_depends_on_the_counts_is_left_to_aten(backend):
    check(backend, ["x.repeat_interleave(counts, 0) + 1"], tensors(), falls_back=["aten.repeat_interleave.Tensor"])


@pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
def test_logcumsumexp_and_its_gradient(backend):
    check(backend, ["x.logcumsumexp(1)"], {"x": torch.randn(3, 300) * 3}, backward=True)


@on_generating_backends
def test_logcumsumexp_keeps_its_range(backend):
    inf = math.inf
    x = torch.tensor([[-inf, -inf, -1e30, 0, -20, 1e30], [1, inf, inf, -inf, 2, math.nan], [-200, -100, 100, 99, 0, 0]])
    found = compiled(lambda x: x.logcumsumexp(1), backend)(x.to(backend.device))
    torch.testing.assert_close(found.cpu(), x.double().logcumsumexp(1).float(), rtol=3e-6, atol=0, equal_nan=True)
