import math

import pytest
import torch

from fusion import DataType, ops


def test_scans(check):
    cases = {
        "cumsum": (lambda x: ops.cumsum(x, 1), lambda x: x.cumsum(1)),
        "cumprod": (lambda x: ops.cumprod(x, -1), lambda x: x.cumprod(1)),
        "cummax": (lambda x: ops.cummax(x, 1), lambda x: x.cummax(1).values),
        "cummin": (lambda x: ops.cummin(x, dim=1), lambda x: x.cummin(1).values),
    }
    x = torch.randn(3, 37)
    x[1, 20] = math.nan
    check(cases, x)


@pytest.mark.parametrize("backend", ["aten", "cpu", "cuda"], indirect=True)
def test_a_scan_keeps_its_type_and_starts_from_init(backend, define):
    def program(counts, halves, first):
        return ops.cumsum(counts, 0, first), ops.cummax(counts, 0, first), ops.cumsum(halves, 0)

    inputs = torch.tensor([1, 5, 2], dtype=torch.int32), torch.ones(3000).half(), 3
    sums, largest, halves = backend.run(define(program, *inputs), inputs)
    assert (sums.dtype, sums.tolist(), largest.tolist()) == (torch.int32, [4, 9, 11], [3, 5, 5])
    assert (halves.dtype, halves[-1].item()) == (torch.float16, 3000)


def test_sorting(check):
    cases = {
        "argsort": (lambda x, k: ops.argsort(x, 0, stable=True), lambda x, k: x.argsort(dim=0, stable=True)),
        "falling": (lambda x, k: ops.argsort(ops.neg(x), -1, True, True), lambda x, k: x.argsort(dim=1, stable=True)),
        "largest": (lambda x, k: ops.topk(x, k, sorted=True)[0], lambda x, k: x.topk(k).values),
        "smallest": (lambda x, k: ops.topk(x, k, 0, False, True)[1], lambda x, k: x.topk(k, 0, False).indices),
    }
    check(cases, torch.randn(9, 6).T, 3, also=[(torch.randn(9, 6).T, 0)])


@pytest.mark.parametrize("backend", ["aten"], indirect=True)
@pytest.mark.parametrize(
    ("x", "order"),
    [
        (torch.tensor([2**63, 1, 2**64 - 1], dtype=torch.uint64), [1, 0, 2]),
        (torch.tensor([True, False, True]), [1, 0, 2]),
        (torch.tensor([2.0, -1.0, math.nan]).to(torch.float8_e4m3fn), [1, 0, 2]),
        (torch.tensor(5.0), 0),
    ],
)
def test_every_type_sorts(backend, define, x, order):
    assert backend.run(define(lambda x: [ops.argsort(x, 0, stable=True)], x), [x])[0].tolist() == order


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_explain_says_that_aten_sorts_and_k_is_checked_on_each_run(backend):
    with backend.define() as fd:
        fd.add_output(ops.topk(fd.define_tensor([-1]), fd.define_scalar(DataType.Int))[1])
    assert [each.op for each in fd.explain([torch.ones(4), 2]).fallbacks] == ["topk"]
    with pytest.raises(RuntimeError, match="topk: k must be from 0 to 4, the size of dim 0, but is 5"):
        fd.execute([torch.ones(4), 5])
