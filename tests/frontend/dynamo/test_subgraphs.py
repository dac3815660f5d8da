"""The bodies of higher-order ops are compiled."""

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import agree, check, compiled, explained, trained
from support import long
from torch._higher_order_ops import foreach_map, scan, while_loop
from torch._higher_order_ops import map as map_rows
from torch.compiler import nested_compile_region
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.parametrize("backend", ["cpu", long("emulator"), "cuda"], indirect=True)
both_shapes = pytest.mark.parametrize("dynamic", [False, long(True)])


@nested_compile_region
def layer(x, w):
    return x + (x @ w).tanh().softmax(-1)


def three_layers(x, a, b):
    return layer(layer(layer(x, a), b), a)


def left_to_aten(report):
    return {each.op for each in report.fallbacks} - {"aten.mm.default"}


def lines(report, start):
    return [line.strip() for line in report.plan if line.strip().startswith(start)]


@both_shapes
def test_a_nested_region_is_compiled_once_for_each_pass(backend, dynamic):
    ours = compiled(backend, three_layers, dynamic=dynamic)
    for rows in (5, 7)[: 1 + dynamic]:
        agree(backend, ours, three_layers, trained(rows, 8), trained(8, 8), trained(8, 8))
    report = explained(backend, three_layers, trained(5, 8), trained(8, 8), trained(8, 8))
    assert lines(report, "body") == ["body 0:", "body 0 again", "body 0 again"] * 2
    assert len(report.kernels) >= 6 and not left_to_aten(report)


@pytest.mark.parametrize("wrap", ["plain", long("checkpoint"), long("checkpoint inside")])
def test_each_call_of_a_region_draws_its_own_mask_and_its_gradient_uses_it(backend, wrap):
    def drop(x):
        return F.dropout(x, 0.5)

    inner = (lambda x: checkpoint(drop, x, use_reentrant=False)) if wrap == "checkpoint inside" else drop
    region = nested_compile_region(inner)
    call = (lambda x: checkpoint(region, x, use_reentrant=False)) if wrap == "checkpoint" else region
    run, x = compiled(backend, lambda x: call(x) + 2 * call(x)), torch.ones(256, device=backend.device)
    torch.manual_seed(0)
    y = run(x.requires_grad_())
    assert y.unique().tolist() == [0, 2, 4, 6] and torch.autograd.grad(y.sum(), x)[0].equal(y)
    assert not run(x).equal(y)
    if wrap == "plain":  # Torch refuses draws in a checkpoint that has no gradient.
        torch.manual_seed(0)
        assert run(x.detach()).equal(y)


@pytest.mark.long
def test_a_region_that_writes_to_an_argument_is_inlined(backend):
    @nested_compile_region
    def append(x, cache):
        cache[1] = x
        return x.sin()

    def decode(x, first, second):
        return append(append(x, first), second)

    arguments = torch.randn(8), torch.randn(4096, 8), torch.randn(4096, 8)
    check(backend, decode, *arguments)
    assert sum(each.bytes_moved for each in explained(backend, decode, *arguments).kernels) < 4096 * 8 * 4


@pytest.mark.long
def test_a_region_saves_the_old_value_of_an_argument_that_is_written_later(backend):
    region = nested_compile_region(lambda x, shift: (x + shift).sin())

    def step(x, shift):
        y = region(region(x, shift), shift)
        shift.add_(1)
        return y

    check(backend, step, trained(8), torch.randn(8))


@pytest.mark.long
def test_regions_in_regions(backend):
    pair = nested_compile_region(lambda x, w: layer(layer(x, w), w) * 2)
    check(backend, lambda x, w: pair(pair(x, w), w), trained(5, 8), trained(8, 8))


@both_shapes
def test_cond(backend, dynamic):
    def choose(x, w):
        return torch.cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x.softmax(-1), (x * 2,))

    ours = compiled(backend, choose, dynamic=dynamic)
    for sign, rows in ((1, 5), (-1, 5 + dynamic)):
        agree(backend, ours, choose, (sign * torch.rand(rows, 8)).requires_grad_(), trained(8, 8))
    report = explained(backend, choose, trained(5, 8), trained(8, 8))
    assert lines(report, ("cond", "body")) == ["cond:", "body 0:", "body 1:"] * 2 and not left_to_aten(report)


@pytest.mark.long
@both_shapes
def test_while_loop(backend, dynamic):
    def iterate(x, w, count):
        return while_loop(lambda i, x: i < count, lambda i, x: (i + 1, (x * w).sin()), (torch.zeros_like(count), x))[1]

    def by_python(x, w, count):
        for _ in range(count):
            x = (x * w).sin()
        return x.clone()

    ours = compiled(backend, iterate, dynamic=dynamic)
    agree(backend, ours, by_python, trained(5, 8), trained(8), torch.tensor(3))
    for count in (0, 2):
        agree(backend, ours, by_python, torch.randn(5 + dynamic, 8), torch.randn(8), torch.tensor(count))
    assert not explained(backend, iterate, torch.randn(5, 8), torch.randn(8), torch.tensor(2)).fallbacks


@pytest.mark.long
def test_a_loop_with_no_iteration_hands_the_gradient_on(backend):
    def iterate(x, w, count):
        return while_loop(lambda i, x: i < count, lambda i, x: (i + 1, (x * w).sin()), (torch.zeros_like(count), x))[1]

    agree(backend, compiled(backend, iterate), lambda x, w, _: x + 0 * w, trained(5, 8), trained(8), torch.tensor(0))


def in_a_branch(body):
    return lambda x: torch.cond(x.sum() >= 0, body, torch.neg, (x,))


def in_a_loop(body):
    return lambda x: while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, body(x)), (x.new_zeros(()).long(), x))[1]


def for_each_row(body):
    return lambda x: map_rows(body, x)


def noisy_dropout(x):
    """It is linear in `x`. Its gradient needs only the second draw, which must not take the place of the first."""
    noise = torch.rand_like(x).floor()
    return F.dropout(x, 0.5) + noise


def drawn_by_aten(x):
    noise = torch.poisson(torch.ones_like(x)).clamp(max=0)
    return x * torch.poisson(torch.ones_like(x)) + noise


@pytest.mark.parametrize(
    "function",
    [
        in_a_branch(noisy_dropout),
        long(in_a_loop(noisy_dropout)),
        long(for_each_row(noisy_dropout)),
        long(in_a_branch(drawn_by_aten)),
        long(for_each_row(in_a_branch(noisy_dropout))),
    ],
    ids=["cond", "while_loop", "map", "aten", "nested"],
)
def test_the_gradient_of_a_body_uses_the_draws_of_its_forward_pass(backend, function):
    run, x = compiled(backend, function), torch.ones(3, 64, device=backend.device, requires_grad=True)
    torch.manual_seed(0)
    y, later = run(x), run(x)
    assert torch.autograd.grad(y.sum(), x)[0].equal(y)
    third = run(x)
    assert not (y[0].equal(y[1]) or y.equal(later) or third.equal(later))
    torch.manual_seed(0)
    assert all(run(x).equal(each) for each in (y, later, third))


@pytest.mark.long
def test_while_loop_that_carries_an_integer(backend):
    def iterate(x):
        count, x = while_loop(lambda i, x: x.sum() < 100, lambda i, x: (i + 1, x * 2 + i), (0, x))
        return x + count

    check(backend, iterate, torch.rand(4))


@both_shapes
def test_scan(backend, dynamic):
    def recur(h, xs, w):
        def step(h, x):
            h = (h @ w + x).tanh()
            return h, h * 2

        return scan(step, h, xs)

    def by_python(h, xs, w):
        states = [h := (h @ w + x).tanh() for x in xs]
        return h, torch.stack(states) * 2

    ours = compiled(backend, recur, dynamic=dynamic)
    for length in (3, 6)[: 1 + dynamic]:
        agree(backend, ours, by_python, trained(2, 4), trained(length, 2, 4), trained(4, 4))
    assert not left_to_aten(explained(backend, recur, trained(2, 4), trained(3, 2, 4), trained(4, 4)))


@pytest.mark.long
def test_map_and_foreach_map(backend):
    def rows(x, w):
        return map_rows(lambda row, w: (row * w).softmax(0), x, w), foreach_map(lambda a: a.sin() + 1, [x, w])

    agree(
        backend,
        compiled(backend, rows),
        lambda x, w: ((x * w).softmax(1), [x.sin() + 1, w.sin() + 1]),
        trained(3, 8),
        trained(8),
    )
    assert not explained(backend, rows, torch.randn(3, 8), torch.randn(8)).fallbacks


def recurrence(a, b):
    """`h[t] = a[t] * h[t - 1] + b[t]`, with so many copies of `b` that its gradient needs the tree."""

    def combine(*xs):
        return [xs[0] * xs[5], *(x * xs[5] + y for x, y in zip(xs[1:5], xs[6:]))]

    return torch.ops.higher_order.associative_scan(combine, [a, *(b.clone() for _ in range(4))], ())[1]


def recurrence_by_steps(a, b):
    states = [b[0]]
    for decay, x in zip(a[1:], b[1:]):
        states.append(decay * states[-1] + x)
    return torch.stack(states)


@pytest.mark.long
@pytest.mark.parametrize(("lengths", "dynamic"), [([1, 3, 4, 16, 37], False), ([3, 5, 2, 63, 64, 65, 300], None)])
def test_associative_scan_as_a_tree(backend, lengths, dynamic):
    ours = compiled(backend, recurrence, dynamic=dynamic)
    for length in lengths:
        a, b = torch.rand(length, 6, dtype=torch.float64), trained(length, 6, dtype=torch.float64)
        agree(backend, ours, recurrence_by_steps, a.requires_grad_(), b)


@pytest.mark.long
def test_the_padding_of_an_associative_scan_gives_no_nan_gradient(backend):
    def product(x):
        copies = [x.clone() for _ in range(5)]  # So many need the tree.
        return torch.ops.higher_order.associative_scan(lambda *xs: [xs[n] * xs[n + 5] for n in range(5)], copies, ())[0]

    ours = compiled(backend, product)
    for length in (9, 13):  # The second length is dynamic.
        x = torch.ones(length, 2)
        x[0], x[-1] = 1e15, 1e15
        agree(backend, ours, lambda x: x.cumprod(0), x.requires_grad_())


@pytest.mark.long
def test_associative_scan_moves_linear_bytes_in_both_passes(backend):
    short, longer = (explained(backend, recurrence, trained(n, 8), trained(n, 8)) for n in (64, 256))
    assert sum(x.bytes_moved for x in longer.kernels) < 5 * sum(x.bytes_moved for x in short.kernels)
    assert not longer.fallbacks


@pytest.mark.long
def test_an_associative_sum_is_one_scan_kernel(backend):
    def total(x):
        return torch.ops.higher_order.associative_scan(lambda a, b: [a + b], [x], ())[0]

    x = torch.arange(300, dtype=torch.int32).view(100, 3)
    agree(backend, compiled(backend, total), lambda x: x.cumsum(0).int(), x)
    assert len(explained(backend, total, x).kernels) == 1


def test_the_log_has_the_report_of_each_graph(backend, monkeypatch, capsys):
    def function(x):
        return x.exp().sort().values

    check(backend, function, trained(4))
    assert not capsys.readouterr().err
    torch.compiler.reset()
    monkeypatch.setenv("FUSION_EXPLAIN", "1")
    check(backend, function, trained(4))
    forward, backward = capsys.readouterr().err.split("fusion: the ")[1:]
    assert (
        forward.startswith(f"forward graph of function ({__file__}")
        and "aten.sort.default: sorting runs in ATen" in forward
    )
    assert "backward graph:" in backward and "launch" in backward


@pytest.mark.long
def test_a_region_with_constants_numbers_and_unused_results(backend):
    @nested_compile_region
    def block(x, index, rows):
        scale = torch.tensor([1.0, 2.0], device=x.device).sum()
        return (x * scale).t()[:rows].sin(), x[index].argmax(-1), None

    def function(x, index):
        first, chosen, _ = block(x, index, x.size(0) - 1)
        return first, block(x + 1, chosen, x.size(0) - 1)[0]

    check(backend, function, trained(6, 6), torch.tensor([1, 4]), dynamic=True)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["autocast", "inference"])
def test_a_region_under_a_mode(backend, mode):
    with (
        torch.autocast(torch.device(backend.device).type, torch.bfloat16, enabled=mode == "autocast"),
        torch.inference_mode(mode == "inference"),
    ):
        given = [torch.randn(8, 8, device=backend.device) / 4 for _ in range(3)]
        torch.testing.assert_close(compiled(backend, three_layers)(*given), three_layers(*given), atol=0.02, rtol=0.02)


@pytest.mark.long
def test_a_region_that_writes_to_a_temporary(backend):
    @nested_compile_region
    def bump(x):
        x[0] += 1
        return x.sum(0)

    def function(x):
        y = x * 2
        return bump(y) + bump(y), y

    with torch.no_grad():
        check(backend, function, torch.randn(4096, 8) / 64)


def test_cuda_graphs_record_regions_but_not_branches(backend):
    if backend.name != "cuda":
        pytest.skip("it needs a GPU")
    recorded = torch.compile(three_layers, backend="fusion", mode="reduce-overhead")
    for _ in range(4):
        agree(backend, recorded, three_layers, trained(5, 8), trained(8, 8), trained(8, 8))

    def choose(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    unrecorded = torch.compile(choose, backend="fusion", mode="reduce-overhead")
    with pytest.warns(RuntimeWarning, match="cond reads its predicate on the host"):
        for sign in (1, 1, 1, -1):
            agree(backend, unrecorded, choose, sign * torch.rand(8))
