"""`scatter_reduce`, `EmbeddingBag`, upsampling's gradient, `topk` and small integers, in generated kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import agree, check, compiled, copies, explained, trained, usual_kernels

from benchmarks.op_cases import indexing as cases
from benchmarks.op_cases.base import Inputs
from fusion.frontend.dynamo.ops import indexing

long = pytest.mark.long
on_a_gpu = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
everywhere = pytest.mark.parametrize("backend", ["aten", "cpu", "emulator", "cuda"], indirect=True)
in_kernels = pytest.mark.parametrize("backend", [pytest.param("cpu", marks=long), "emulator", "cuda"], indirect=True)
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


@pytest.fixture(autouse=True)
def eager_scatters():
    with usual_kernels():
        yield


def schedulers(backend, function, *arguments):
    report = explained(backend, function, *arguments)
    assert not report.fallbacks
    return [kernel.scheduler for kernel in report.kernels]


@in_kernels
def test_a_scattered_extreme_takes_both_signs_and_keeps_every_nan(backend):
    def extremes(x, positions, updates):
        return [x.scatter_reduce(0, positions, updates, how) for how in ("amax", "amin")]

    x, updates = torch.randn(40), torch.randn(120)
    x[:4] = updates[4:8] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf])
    check(backend, extremes, x, torch.arange(120) % 40, updates)


@long
@everywhere
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("how", REDUCTIONS)
def test_scatter_reduce_of_whole_rows_and_its_gradients(backend, how, include_self):
    def aggregate(x, targets, messages):
        return x.scatter_reduce(0, targets[:, None].expand_as(messages), messages, how, include_self=include_self)

    given = trained(7, 8), torch.tensor([0, 5, 5, 2, 0, 5]), trained(6, 8)
    check(backend, aggregate, *given)
    check(backend, aggregate, *(x.detach().mul(9).long() if x.requires_grad else x for x in given))
    if backend.generates_kernels:
        assert schedulers(backend, aggregate, *given)


@long
@everywhere
def test_the_gradient_of_a_scattered_maximum_finds_its_rounded_source(backend):
    def aggregate(x, targets):
        return x.new_zeros(4, 8).index_reduce(0, targets, (x * 1.37).exp(), "amax", include_self=False)

    check(backend, aggregate, trained(12, 8, dtype=torch.bfloat16), torch.arange(12) % 3)


@long
@on_a_gpu
def test_deterministic_algorithms_leave_only_float_sums_and_products_to_aten(backend, monkeypatch):
    monkeypatch.setattr(indexing, "is_deterministic", lambda: True)
    given = torch.randn(4), torch.tensor([0, 0, 3]), torch.randn(3)
    reports = {how: explained(backend, lambda x, i, u: x.scatter_reduce(0, i, u, how), *given) for how in REDUCTIONS}  # noqa: B023
    assert [how for how, report in reports.items() if report.fallbacks] == ["sum", "prod", "mean"]


def bags():
    """Empty bags, a bag of padding alone, and one that takes several chunks."""
    ids = torch.cat([torch.tensor([2, 2]), torch.randint(9, (28,))])
    return ids, torch.tensor([0, 0, 2, 3, 22, 22, 29])


@pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
def test_a_bag_is_one_kernel(backend):
    def pool(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode="mean", padding_idx=2).relu()

    given = torch.randn(9, 16), *bags()
    check(backend, pool, *given)
    assert schedulers(backend, pool, *given) == ["segmented"]


@long
@everywhere
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_bags_and_their_gradients(backend, mode, dynamic):
    def pool(table, ids, offsets, weights):
        options = {"mode": "sum", "per_sample_weights": weights} if mode == "weighted" else {"mode": mode}
        return F.embedding_bag(ids, table, offsets, padding_idx=2, **options)

    ours = compiled(backend, pool, dynamic=dynamic)
    agree(backend, ours, pool, trained(9, 12), *bags(), trained(30))
    agree(backend, ours, pool, trained(7, 11).T, *(x.int() for x in bags()), trained(30))


@long
@everywhere
def test_a_large_narrow_table_sums_its_gradient_in_fp32(backend):
    table, ids = trained(2000, 8, dtype=torch.bfloat16), torch.tensor([[7, 7, 1999]] * 300)
    table, ids = copies([table, ids], backend.device)
    compiled(backend, lambda table, ids: F.embedding_bag(ids, table, mode="sum"))(table, ids).sum().backward()
    assert table.grad.equal(ids.flatten().bincount()[:, None].expand_as(table).bfloat16())


@long
@everywhere
def test_a_nan_wins_a_bag_only_if_it_comes_first(backend):
    table = torch.tensor([[1.0, -math.inf], [math.nan, -math.inf], [3, -math.inf]], requires_grad=True)
    check(
        backend, lambda table, ids: F.embedding_bag(ids, table, mode="max"), table, torch.tensor([[0, 1, 2], [1, 2, 0]])
    )


@long
@pytest.mark.parametrize("backend", ["cpu", "emulator"], indirect=True)
@pytest.mark.parametrize(("ids", "offsets"), [([0, 3], [0, 1]), ([0, -1], [0, 1]), ([0, 1], [1, 1]), ([0, 1], [0, 3])])
def test_a_bad_index_or_offset_is_an_error(backend, ids, offsets):
    pool = compiled(backend, lambda table, ids, offsets: F.embedding_bag(ids, table, offsets))
    with pytest.raises(RuntimeError, match=r"out of|offsets must"):
        pool(torch.randn(3, 4), torch.tensor(ids), torch.tensor(offsets))


@pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
def test_the_gradient_of_upsampling(backend):
    check(backend, lambda x: F.interpolate(x, (6, 7), mode="bilinear"), trained(1, 2, 3, 4))


RESIZINGS = [
    {"scale_factor": 2},
    {"scale_factor": (3, 0.6)},
    {"scale_factor": 1.7},
    {"size": (1, 13)},
    {"size": (100, 7)},
    {"size": (9, 1), "align_corners": True},
    {"size": (10, 19), "align_corners": True},
    {"size": (3, 7), "align_corners": True},
]


@long
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("options", RESIZINGS, ids=str)
def test_upsampling_in_each_mode(backend, mode, options):
    options = {name: x for name, x in options.items() if name != "align_corners" or "nearest" not in mode}
    resize = lambda x: F.interpolate(x, mode=mode, **options).add_(1)  # noqa: E731
    ours = compiled(backend, resize)
    agree(backend, ours, resize, trained(2, 3, 5, 7))
    agree(backend, ours, resize, trained(2, 4, 6, 3).movedim(-1, 1))  # Its sizes are dynamic.


@long
@on_a_gpu
def test_the_gradient_of_upsampling_has_no_atomics(backend):
    def resize(x):
        return F.interpolate(x, (4, 5, 8), mode="trilinear")

    check(backend, resize, x := trained(1, 2, 1, 3, 4))
    report = explained(backend, resize, x)
    assert not report.fallbacks and not any("atomic" in kernel.source for kernel in report.kernels)


def route(logits):
    weights, experts = logits.softmax(-1).topk(3)
    return weights / weights.sum(-1, keepdim=True), experts


@on_a_gpu
def test_a_router_is_one_kernel(backend):
    check(backend, route, logits := torch.randn(9, 24))
    assert schedulers(backend, route, logits) == ["inner"]


@long
@everywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize(("dim", "largest"), [(1, True), (0, False)])
def test_topk_ranks_as_a_stable_sort_does(backend, dtype, dim, largest):
    x = torch.randint(-3, 3, (11, 13), device=backend.device).to(dtype)
    x[1], x[:, 1] = (
        [-math.inf, math.inf] if dtype.is_floating_point else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    )
    if dtype.is_floating_point:
        x[2, 3:9], x[2:, 4] = math.nan, -math.nan
    actual = compiled(backend, lambda x: x.topk(5, dim, largest))(x)
    expected = (each.narrow(dim, 0, 5) for each in x.cpu().sort(dim=dim, descending=largest, stable=True))
    torch.testing.assert_close([each.cpu() for each in actual], list(expected), rtol=0, atol=0, equal_nan=True)


@long
@everywhere
def test_a_router_trains_at_any_number_of_tokens(backend):
    ours = compiled(backend, route)
    for tokens in (5, 70, 1):
        agree(backend, ours, route, trained(2, tokens, 24))


@long
@on_a_gpu
def test_a_large_k_runs_in_aten(backend):
    (fallback,) = explained(backend, lambda x: x.topk(9), torch.randn(3, 20)).fallbacks
    assert "select up to 8" in fallback.reason


def wrapping(a, b):
    return a * b + 100, -a, a // 3, a % 7, ~a >> 1, a.abs(), a < 300, a.maximum(b), a.sum(-1), a.amax(0), a * 0.5


@pytest.mark.parametrize("backend", ["cpu", pytest.param("emulator", marks=long), "cuda"], indirect=True)
def test_small_integers_wrap_and_promote(backend):
    a, b, c = (torch.randint(-(2**15), 2**15, (40,)).to(dtype) for dtype in (torch.uint8, torch.int8, torch.int16))
    check(backend, lambda a, b, c: (a * a + 100, -b // 3, a * b, c * c - a, ~c >> 2, (c * 0.5).short(), a > b), a, b, c)


@long
@everywhere
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16], ids=str)
def test_small_integers_in_each_kind_of_kernel(backend, dtype):
    def mixture(a, b, ids):
        moved = a.T.contiguous(), a[ids], a.index_add(0, ids, b[:3]), F.pad(a, (1, 2), value=7)
        return *wrapping(a, b), *moved, a.cumsum(1, dtype=dtype), a.prod(1, dtype=dtype), a.argmin(1), a**3

    a, b = torch.randint(-(2**15), 2**15, (2, 40, 72)).to(dtype)
    check(backend, mixture, a, b, torch.tensor([3, 3, 1]))


@on_a_gpu
def test_an_8_bit_adamw_is_one_launch_with_no_checks(backend):
    (kernel,) = explained(backend, cases.adamw_8bit, *cases.optimizer_state(Inputs("cpu", small=True))).kernels
    assert "checked_index" not in kernel.source


@long
@everywhere
def test_an_8_bit_adamw_agrees_with_eager(backend):
    given = cases.optimizer_state(Inputs(str(backend.device), small=True))
    ours, theirs = copies(given, backend.device), copies(given, backend.device)
    compiled(backend, cases.adamw_8bit)(*ours), cases.adamw_8bit(*theirs)
    for actual, expected in zip(ours, theirs, strict=True):
        if actual.dtype is torch.uint8:  # The last bit of a moment can decide between two levels.
            assert (actual != expected).float().mean() < 1e-3
        else:
            torch.testing.assert_close(actual, expected)


@long
@on_a_gpu
@pytest.mark.parametrize("shape", [(3, 8192), (40, 48), (2, 100_000)], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_scale_that_its_whole_row_reads_is_updated_in_place(backend, shape, dim):
    def rescale(x, scale):
        y = x * scale
        scale.copy_(y.amax(dim, keepdim=True))
        return y - scale

    x = torch.randn(shape) if dim else torch.randn(shape[::-1])
    check(backend, rescale, x, torch.rand_like(x.sum(dim, keepdim=True)))


@long
@on_a_gpu
def test_a_topk_is_the_epilogue_of_a_routers_matmul(backend):
    def select(x, weight):
        return (x @ weight.T).topk(3)

    x, weight = (torch.randint(-2, 3, (rows, 64), device=backend.device).bfloat16() for rows in (70, 64))
    expected = [each[:, :3] for each in (x @ weight.T).sort(descending=True, stable=True)]
    torch.testing.assert_close(list(compiled(backend, select, matmul="fusion")(x, weight)), expected, rtol=0, atol=0)
